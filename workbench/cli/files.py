"""`workbench check` and `workbench show`, which look at a file and need no model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from workbench.cli import options

if TYPE_CHECKING:
    from workbench.hooks import Intervention

LONGEST_LINE = 300


def check(
    source: Annotated[str, Argument(help="A file of questions or statements, or a set's name.")],
    column: options.Columns = None,
    positive: options.Positive = None,
) -> None:
    """Say what a data file holds, what is wrong with it, and how far its wording gives the labels away."""
    from workbench import data

    report = data.check(source, options.column_names(column), positive).report()
    print(*map(printable, report.split("\n")), sep="\n")


def show(file: Annotated[Path, Argument(help="A file written by wb.save or by a command.")]) -> None:
    """Print a saved file's kind, its format version, and the model, data and settings that made it."""
    from workbench.shipping import saving
    from workbench.storage import store

    thing = saving.restore(file)
    lines = [f"kind: {type(thing).__name__}"]
    if saving.is_gguf(file):
        lines.append("format: GGUF control vector")
    else:
        header = store.read_header(file)
        lines.append(f"format version: {header['format_version']}")
        lines.append(f"written by: workbench {header.get('written_by')}")
    try:
        lines += _record(thing)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its fields do not fit its kind; save it again.") from error
    for line in map(printable, lines):
        print(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}...")


def _record(thing: Any) -> list[str]:
    import pandas as pd

    from workbench.data import Prompt
    from workbench.hooks import Combined
    from workbench.record import SKETCHES, brief

    if isinstance(thing, Prompt):
        return [f"{key}: {value}" for key, value in vars(thing).items()]
    if isinstance(thing, Combined):
        return [
            line
            for number, part in enumerate(thing.parts, start=1)
            for line in (f"part {number}: {type(part).__name__}", *(f"  {own}" for own in _record(part)))
        ]
    if isinstance(thing, pd.DataFrame):  # a sweep, whose columns pass for attributes
        fields, summary = thing.attrs, f"{len(thing)} rows; {thing.attrs['gain'].describe()}"
    else:
        fields, summary = vars(thing), thing.describe()
    shown: dict[str, Any] = {"summary": summary} | ({"start": fields["start"]} if "start" in fields else {})
    shown |= {"model": "not recorded", "data": fields.get("name", "not recorded")}
    shown |= fields.get("provenance", {})
    settings = shown.pop("settings", {})
    shown["settings"] = "" if settings else "not recorded"
    shown |= {f"  {key}": value for key, value in settings.items()}
    return [
        f"{key}: {value if isinstance(value, str) else brief(value)}".rstrip()
        for key, value in shown.items()
        if key not in SKETCHES
    ]


def printable(text: str) -> str:
    """Control characters written out as escapes, so that another person's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def saved_intervention(file: Path, model: str | None, reading: Any) -> "tuple[Intervention, str]":
    """The intervention in `file`, and the model to use: the one given, or else the one that made it."""
    from workbench.hooks import as_intervention, direction_of
    from workbench.shipping.saving import restore

    thing = restore(file)
    try:
        thing = as_intervention(thing, reading)
    except ValueError as error:
        option = " Choose with --as." if hasattr(direction_of(thing), "ablation") else ""
        raise ValueError(f"{file}: {error}{option}") from error
    recorded = [part.provenance.get("model") for part in thing.parts]
    if not (name := model or next(filter(None, recorded), None)):
        raise ValueError(f"{file} does not say which model it is for; name one with --model.")
    return thing, str(name)
