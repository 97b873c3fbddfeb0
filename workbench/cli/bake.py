"""`workbench bake`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from workbench.cli import options
from workbench.cli.files import printable, saved_intervention


def bake(
    file: options.SavedIntervention,
    out: Annotated[Path, Option(help="A new or empty folder for the model.")],
    model: options.ItsModel = None,
    reading: options.Reading = None,
    strength: Annotated[float, Option(help="Multiplies the saved intervention.")] = 1.0,
) -> None:
    """Write a plain Hugging Face model with a saved shift, addition or ablation in its weights."""
    from workbench.shipping import baking

    baking.check_unused(out)
    shift, name = saved_intervention(file, model, reading)
    baking.bake(name, shift if strength == 1 else shift * strength, out)
    print(f"Wrote {printable(name)} with the intervention at every position to {out}")
    print("Reloaded with plain transformers, it has the hooks' logits. Read its README.md before serving it.")
