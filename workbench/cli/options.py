"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

ModelName = Annotated[
    str | None,
    Option(
        "--model",
        help="A model or adapter, by Hub name or folder. Default: SmolLM2-135M-Instruct, or GPT-2 if hooked.",
    ),
]
SavedIntervention = Annotated[Path, Argument(help="A saved intervention, direction, cone or detector.")]
ItsModel = Annotated[
    str | None, Option("--model", help="A model or adapter, by Hub name or folder. Default: the file's own.")
]
Reading = Annotated[
    Literal["ablation", "addition"] | None, Option("--as", help="How a direction, cone or detector acts.")
]
Dtype = Annotated[str, Option(help="float32, bfloat16 or float16.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. Default: cuda if there is one, else cpu.")]
DeviceMap = Annotated[str | None, Option(help="'auto' spreads the model over the GPUs.")]
Out = Annotated[Path, Option(help="A new or empty folder, or one in which to resume the same run.")]
Seed = Annotated[int, Option(min=0, help="Seeds the splits, the probes and the controls.")]
Chat = Annotated[bool, Option("--chat", help="Use the model's chat template.")]
System = Annotated[str | None, Option(help="A system prompt, with --chat.")]
Columns = Annotated[
    list[str] | None, Option("--column", help="Name one of your columns, as in question=Prompt. Repeatable.")
]
Positive = Annotated[str | None, Option(help="The label that means true, if not 1, true or yes.")]
Audit = Annotated[bool, Option("--audit", help="Also audit the result against the controls.")]


def column_names(pairs: list[str] | None) -> dict[str, str] | None:
    """The `--column` options as a dictionary, or None if there are none."""
    if not pairs:
        return None
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--column {bad[0]!r} has no '='; write it as question=Prompt.")
    return dict(pair.split("=", 1) for pair in pairs)
