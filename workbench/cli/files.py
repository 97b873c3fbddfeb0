"""`workbench check` and `workbench show`, which look at a file and need no model."""

from pathlib import Path
from types import SimpleNamespace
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
    from workbench.hooks import Combined
    from workbench.shipping import saving
    from workbench.storage import store

    thing = saving.restore(file)
    header = store.read_header(file)
    lines = [
        f"kind: {type(thing).__name__}",
        f"format version: {header['format_version']}",
        f"written by: workbench {header.get('written_by')}",
    ]
    try:
        if isinstance(thing, Combined):
            for number, part in enumerate(thing.parts, start=1):
                lines += [f"part {number}: {type(part).__name__}", *(f"  {line}" for line in _record(part))]
        else:
            lines += _record(thing)
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: its fields do not fit its kind; save it again.") from error
    for line in map(printable, lines):
        print(line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}...")


def _record(thing: Any) -> list[str]:
    import pandas as pd

    from workbench.data import Prompt

    if isinstance(thing, Prompt):
        return [f"{key}: {value}" for key, value in vars(thing).items()]
    if isinstance(thing, pd.DataFrame):  # a sweep, whose columns pass for attributes
        summary = f"{len(thing)} rows; {thing.attrs['gain'].describe()}"
        thing = SimpleNamespace(describe=lambda: summary, provenance=thing.attrs.get("provenance", {}))
    provenance = dict(getattr(thing, "provenance", {}))
    provenance = {key: value for key, value in provenance.items() if not key.startswith("model_sketch")}
    settings = provenance.pop("settings", {})
    lines = [f"summary: {thing.describe()}"]
    if hasattr(thing, "start"):
        lines.append(f"start: {thing.start}")
    provenance = {"model": "not recorded", "data": getattr(thing, "name", "not recorded")} | provenance
    lines += [f"{key}: {_brief(value)}" for key, value in provenance.items()]
    lines.append("settings:" if settings else "settings: not recorded")
    return lines + [f"  {key}: {_brief(value)}" for key, value in settings.items()]


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{key}={_brief(item)}" for key, item in value.items() if not key.startswith("model_sketch")
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_brief, value))}]"
    if hasattr(value, "shape"):
        return f"{type(value).__name__} of shape {list(value.shape)}"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def printable(text: str) -> str:
    """Control characters written out as escapes, so that another person's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def saved_intervention(file: Path, model: str | None) -> "tuple[Intervention, str]":
    """The intervention in `file`, and the model to use: the one given, or else the one that made it."""
    from workbench.hooks import Intervention
    from workbench.shipping.saving import restore

    thing = restore(file)
    if not isinstance(thing, Intervention):
        raise ValueError(f"{file} holds a {type(thing).__name__}, not an intervention; give a saved shift.")
    recorded = [part.provenance.get("model") for part in thing.parts]
    if not (name := model or next(filter(None, recorded), None)):
        raise ValueError(f"{file} does not say which model it is for; name one with --model.")
    return thing, str(name)
