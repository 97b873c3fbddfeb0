"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from workbench.storage.folders import check_ours

CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

ModelName = Annotated[
    str | None, Option(help="By Hub name or folder. Default: SmolLM2-135M-Instruct, or GPT-2 if hooked.")
]
Dtype = Annotated[str, Option(help="float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Default: cuda if there is one, else cpu.")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads the model over the GPUs.")]
Out = Annotated[Path, Option(callback=check_ours, help="A new or empty folder, or the same run's to resume.")]
Seed = Annotated[int, Option(min=0, help="Seeds the splits, the training and the controls.")]
Chat = Annotated[bool, Option("--chat", help="Use the model's chat template.")]
System = Annotated[str | None, Option(help="A system prompt for the chat template.")]
Primer = Annotated[str, Option(help="Text before each example: qa, iti, none, or a path.")]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many of each set.")]
Columns = Annotated[list[str] | None, Option(help="Name a column, as in question=Prompt. Repeatable.")]
Positive = Annotated[str | None, Option(help="The label that means true, if not 1, true or yes.")]
Audit = Annotated[bool, Option("--audit", help="Also audit the result against the controls.")]


def column_names(pairs: list[str] | None) -> dict[str, str] | None:
    """The `--column` options as a dictionary, or None if there are none."""
    if bad := [pair for pair in pairs or () if "=" not in pair]:
        raise ValueError(f"--column {bad[0]!r} has no '='; write it as question=Prompt.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None
