"""`workbench generate`."""

import shutil
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from workbench.cli import options
from workbench.cli.files import printable, saved_intervention

STRENGTHS = [0.5, 1.0, 2.0]
NARROWEST_COLUMN = 22
GUTTER = 2


def generate(
    file: options.SavedIntervention,
    prompt: Annotated[list[str] | None, Argument(help="Texts to continue, or with --chat to answer.")] = None,
    prompts: Annotated[Path | None, Option(help="A text file or a table of more prompts.")] = None,
    strength: Annotated[
        list[float] | None,
        Option(help="Multiplies the intervention. Repeatable. Default: 0.5, 1 and 2; for an ablation, 1."),
    ] = None,
    model: options.ItsModel = None,
    reading: options.Reading = None,
    chat: options.Chat = False,
    system: options.System = None,
    thinking: Annotated[bool, Option("--thinking", help="Let a thinking model think, and show it.")] = False,
    stop: Annotated[list[str] | None, Option(help="A reply ends before this text. Repeatable.")] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest continuation.")] = 48,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    seed: Annotated[int, Option(min=0, help="Seeds the sampling; all strengths get the same draws.")] = 0,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
) -> None:
    """Show base and steered text side by side, for a saved intervention at several strengths."""
    from workbench.data import Prompt, read_text
    from workbench.hooks import Addition, HeadShift
    from workbench.model import loading
    from workbench.passes import generation

    form = Prompt(chat=chat, system=system, thinking=thinking)
    if not (texts := [*(prompt or []), *(read_text(prompts) if prompts else [])]):
        raise ValueError("There is no prompt; give one after the file, or a file of them with --prompts.")
    intervention, name = saved_intervention(file, model, reading)
    additive = all(isinstance(part, HeadShift | Addition) for part in intervention.parts)
    steered = {
        f"strength {factor:g}": intervention if factor == 1 else intervention * factor
        for factor in strength or (STRENGTHS if additive else [1.0])
    }
    loaded = loading.load(name, dtype=dtype, device=device, device_map=device_map)
    intervention.check(loaded)
    variants = {"base": None, **steered}
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    replies = generation.generate_many(
        loaded, texts, list(variants.values()), prompt=form, stop=stop, **settings
    )
    columns = {
        heading: [f"Thought: {each.thought}\n\n{each}" if each.thought else each for each in own]
        for heading, own in zip(variants, replies, strict=True)
    }
    width = shutil.get_terminal_size().columns
    for number, text in enumerate(texts):
        print(f"Prompt: {printable(text)}\n")
        print(
            side_by_side({heading: column[number] for heading, column in columns.items()}, width), end="\n\n"
        )


def side_by_side(texts: dict[str, str], width: int) -> str:
    """Texts under their headings. Those that do not fit `width` go into further tables, beside the first."""
    first, *others = texts
    fitting = min(len(others), max(1, (width + GUTTER) // (NARROWEST_COLUMN + GUTTER) - 1))
    column = max(10, (width + GUTTER) // (fitting + 1) - GUTTER)

    def lines(heading: str) -> list[str]:
        paragraphs = (texts[heading].strip() or "(nothing)").split("\n")
        wrapped = [line for each in paragraphs for line in textwrap.wrap(printable(each), column) or [""]]
        return [heading, "-" * column, *wrapped]

    def table(headings: list[str]) -> str:
        rows = zip_longest(*map(lines, headings), fillvalue="")
        return "\n".join("".join(cell.ljust(column + GUTTER) for cell in row).rstrip() for row in rows)

    return "\n\n".join(table([first, *others[at : at + fitting]]) for at in range(0, len(others), fitting))
