"""More tiny families for `tiny`, and a way to make a pass give way to the next."""

import pytest
import tiny

from workbench.passes import families

PYTHIA = {key: size for key, size in tiny.SHAPE.items() if key != "num_key_value_heads"} | {
    "num_attention_heads": 4,
    "rotary_pct": 0.5,
}
KINDS = ["sliding_attention", "full_attention", "sliding_attention"]
WINDOWED = tiny.SHAPE | dict(head_dim=6, sliding_window=6, layer_types=KINDS)
OPT = dict(
    hidden_size=32, ffn_dim=48, num_hidden_layers=3, num_attention_heads=4, max_position_embeddings=256
)
for name, config in {
    "pythia": ("gpt_neox", PYTHIA),
    "serial_pythia": ("gpt_neox", PYTHIA | dict(use_parallel_residual=False)),
    "gemma1": ("gemma", tiny.SHAPE | dict(head_dim=6)),
    "capped": ("gemma2", WINDOWED | dict(attn_logit_softcapping=0.5, query_pre_attn_scalar=2)),
    "windowed": ("gemma3_text", WINDOWED | dict(query_pre_attn_scalar=2)),
    "narrow_opt": ("opt", OPT | dict(word_embed_proj_dim=16, do_layer_norm_before=False)),
}.items():
    tiny.CONFIGS.setdefault(name, config)

ON_THE_BRIDGE = ["qwen3", "mistral", "serial_pythia", "gemma1", "capped", "windowed"]
FAST = [*tiny.FAMILIES, "pythia", *([] if tiny.HOOKED else ON_THE_BRIDGE)]
SLOW = [] if tiny.HOOKED else ["granite", "narrow_opt"]


def without_the_fast_pass(monkeypatch: pytest.MonkeyPatch):
    monkeypatch.setattr(families, "FAMILIES", {})


def _output_projections(plain, known=tiny.output_projections):
    if hasattr(plain, "gpt_neox"):
        return [layer.attention.dense for layer in plain.gpt_neox.layers]
    if plain.config.model_type == "opt":
        return [layer.self_attn.out_proj for layer in plain.model.decoder.layers]
    return known(plain)


tiny.output_projections = _output_projections
