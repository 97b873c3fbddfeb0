"""What the commands print and write."""

from pathlib import Path
from typing import Any

from workbench.storage import folders, store


def printable(text: str) -> str:
    """Control characters written out as escapes, so that another person's text cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def labelled(row: dict[Any, str]) -> str:
    return "\n".join(f"{name + ':':10}{printable(text)}" for name, text in row.items())


def claim(out: Path, command: str, model: Any, **settings: Any) -> None:
    from workbench.model.identity import model_fingerprint

    folders.claim(out, {"command": command, "model": model_fingerprint(model), **settings})


def publish(out: Path, page: Any, tables: dict[str, Any], *findings: str) -> None:
    """Write the report and its tables, and print the findings."""
    from workbench.report.tables import write_tables

    write_tables(out, tables)
    store.write_text(out / "report.html", page.html())
    text = "\n\n".join([*findings, f"The report is {out / 'report.html'}"])
    print(*map(printable, text.split("\n")), sep="\n")
