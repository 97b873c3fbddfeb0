"""The places in a block that are read and changed, by their TransformerLens names."""

import re

from workbench.checks import check_choice

SITES = {"heads": "attn.hook_z", "resid": "hook_resid_pre", "attn": "hook_attn_out", "mlp": "hook_mlp_out"}
RESIDUAL_WRITES = re.compile(r"blocks\.\d+\.hook_(resid_pre|attn_out|mlp_out)")


def site_name(site: str, layer: int) -> str:
    """The hook point of one of the `SITES` in block `layer`."""
    check_choice("site", site, SITES)
    return f"blocks.{layer}.{SITES[site]}"


def z_site(layer: int) -> str:
    """The heads' outputs, before the output projection."""
    return site_name("heads", layer)


def residual_site(layer: int) -> str:
    """The residual stream as it enters a block."""
    return site_name("resid", layer)
