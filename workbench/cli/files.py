"""The commands that take a file: `check`, `show`, `generate` and `bake`; and `cache`."""

import shutil
import textwrap
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import workbench as wb
from workbench.cli import options
from workbench.cli.output import printable
from workbench.record import SKETCHES, brief
from workbench.storage import folders, store
from workbench.storage.cache import KINDS, Cache, default_folder

LONGEST_LINE = 300
STRENGTHS = [0.5, 1.0, 2.0]
NARROWEST_COLUMN, GUTTER = 22, 2

Saved = Annotated[Path, Argument(help="A saved intervention, direction, cone or detector.")]
ItsModel = Annotated[str | None, Option(help="By Hub name or folder. Default: the file's own.")]
Reading = Annotated[Literal["ablation", "addition"] | None, Option("--as", help="How a direction acts.")]


def check(
    source: Annotated[str, Argument(help="A file of questions or statements, or a set's name.")],
    column: options.Columns = None,
    positive: options.Positive = None,
) -> None:
    """Say what a data file holds, what is wrong with it, and how far its wording gives the labels away."""
    report = wb.check(source, options.column_names(column), positive).report()
    print(*map(printable, report.split("\n")), sep="\n")


def show(file: Annotated[Path, Argument(help="A file written by wb.save or by a command.")]) -> None:
    """Print a saved file's kind, its format version, and the model, data and settings that made it."""
    thing = wb.restore(file)
    lines = [f"kind: {type(thing).__name__}"]
    if file.suffix.lower() == ".gguf":
        lines.append("format: GGUF control vector")
    else:
        header = store.read(file)[0]
        lines.append(f"format version: {header['format_version']}")
        lines.append(f"written by: workbench {header.get('written_by')}")
    try:
        lines += _record(thing)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its fields do not fit its kind; save it again.") from error
    for line in map(printable, lines):
        print(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}...")


def _record(thing: Any) -> list[str]:
    if isinstance(thing, wb.Prompt):
        return [f"{key}: {value}" for key, value in vars(thing).items()]
    if isinstance(thing, wb.Combined):
        lines = []
        for number, part in enumerate(thing.parts, start=1):
            lines += [f"part {number}: {type(part).__name__}", *(f"  {own}" for own in _record(part))]
        return lines
    if type(thing).__name__ == "Sweep":  # a table, whose columns pass for attributes
        fields, summary = thing.attrs, f"{len(thing)} rows; {thing.attrs['gain'].describe()}"
    else:
        fields, summary = vars(thing), thing.describe()
    shown: dict[str, Any] = {"summary": summary} | ({"start": fields["start"]} if "start" in fields else {})
    shown |= {"model": "not recorded", "data": fields.get("name", "not recorded")}
    shown |= {key: value for key, value in fields.get("provenance", {}).items() if key not in SKETCHES}
    settings = shown.pop("settings", {})
    shown["settings"] = "" if settings else "not recorded"
    shown |= {f"  {key}": value for key, value in settings.items()}
    return [
        f"{key}: {each if isinstance(each, str) else brief(each)}".rstrip() for key, each in shown.items()
    ]


def generate(
    file: Saved,
    prompt: Annotated[list[str] | None, Argument(help="Texts to continue, or with --chat to answer.")] = None,
    prompts: Annotated[Path | None, Option(help="A text file or a table of more prompts.")] = None,
    strength: Annotated[
        list[float] | None, Option(help="A multiplier. Repeatable. Default: 0.5, 1, 2; for an ablation, 1.")
    ] = None,
    model: ItsModel = None,
    reading: Reading = None,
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
    form = wb.Prompt(chat=chat, system=system, thinking=thinking)
    if not (texts := [*(prompt or []), *(wb.read_text(prompts) if prompts else [])]):
        raise ValueError("There is no prompt; give one after the file, or a file of them with --prompts.")
    intervention, name = _saved_intervention(file, model, reading)
    additive = all(isinstance(part, wb.HeadShift | wb.Addition) for part in intervention.parts)
    variants: dict[str, Any] = {"base": None}
    for factor in strength or (STRENGTHS if additive else [1.0]):
        variants[f"strength {factor:g}"] = intervention if factor == 1 else intervention * factor
    loaded = wb.load(name, dtype=dtype, device=device, device_map=device_map)
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "temperature": temperature, "seed": seed}
    columns = wb.generate_many(loaded, texts, list(variants.values()), prompt=form, stop=stop, **settings)
    for text, *replies in zip(texts, *columns, strict=True):
        shown = [f"Thought: {each.thought}\n\n{each}" if each.thought else each for each in replies]
        table = side_by_side(dict(zip(variants, shown, strict=True)), shutil.get_terminal_size().columns)
        print(f"Prompt: {printable(text)}\n\n{table}\n")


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


def bake(
    file: Saved,
    out: Annotated[Path, Option(callback=folders.check_unused, help="A new or empty folder for the model.")],
    model: ItsModel = None,
    reading: Reading = None,
    strength: Annotated[float, Option(help="Multiplies the saved intervention.")] = 1.0,
) -> None:
    """Write a plain Hugging Face model with a saved shift, addition or ablation in its weights."""
    shift, name = _saved_intervention(file, model, reading)
    wb.bake(name, shift if strength == 1 else shift * strength, out)
    print(f"Wrote {printable(name)} with the intervention at every position to {out}")
    print("Reloaded with plain transformers, it has the hooks' logits. Read its README.md before serving it.")


def _saved_intervention(file: Path, model: str | None, reading: Any) -> "tuple[wb.Intervention, str]":
    """The intervention in `file`, and the model to use: the one given, or else the one that made it."""
    from workbench.hooks import as_intervention, direction_of

    thing = wb.restore(file)
    try:
        thing = as_intervention(thing, reading)
    except ValueError as error:
        option = " Choose with --as." if hasattr(direction_of(thing), "ablation") else ""
        raise ValueError(f"{file}: {error}{option}") from error
    recorded = [part.provenance.get("model") for part in thing.parts]
    if not (name := model or next(filter(None, recorded), None)):
        raise ValueError(f"{file} does not say which model it is for; name one with --model.")
    return thing, str(name)


def cache(action: Annotated[Literal["list", "clear"], Argument(help="list or clear")] = "list") -> None:
    """List or clear the activations and finished cells that the commands keep. WORKBENCH_CACHE moves them."""
    stored = Cache(default_folder())
    files = stored.files()
    for kind in KINDS:
        if own := [path for path in files if path.parent.name == kind]:
            megabytes = sum(files[path].st_size for path in own) / 1e6
            print(f"{kind:12} {len({path.stem for path in own}):6} entries {megabytes:10.1f} MB")
    if action == "clear":
        stored.clear()
    print(f"{'Removed' if action == 'clear' else 'Found'} {len(files)} files in {stored.folder}")
