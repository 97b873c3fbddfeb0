"""The `workbench` command. Each command imports what it needs when it runs, so that help is instant."""

import io
import sys
import warnings

import typer

from workbench.cli import cones, detect, files, output, steer, studies

app = typer.Typer(
    help="Find where a concept lives in a language model, steer it, and see whether the effect is real.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
STUDIES = (studies.iti, studies.paper, steer.steer, cones.cones, detect.detect)
ON_FILES = (files.check, files.generate, files.bake, files.show, files.cache)
for command in (*STUDIES, *ON_FILES):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app(prog_name="workbench")
    except (ValueError, OSError) as error:
        print(output.printable(str(error)), file=sys.stderr)  # messages quote from files
        sys.exit(2)
