"""The command that studies directions and cones."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from workbench.cli import options
from workbench.cli.options import Audit, Columns, Device, DeviceMap, Dtype, Out, Positive, Seed

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _count(words: str) -> Any:
    return Option(min=1, help=words, show_default=False)


def cones(
    model: Annotated[str, Option(help="A name on the Hub or a folder.")] = DEFAULT_MODEL,
    data: Annotated[
        list[str] | None, Option(help="Statements: facts (the default), cities, or a path. Repeatable.")
    ] = None,
    out: Out = Path("runs/cones"),
    size: Annotated[list[int] | None, Option(min=1, help="A cone size. Repeatable. Default: 1 to 5.")] = None,
    calibrate: Annotated[
        bool | None, Option(help="Fit the threshold on training statements. Default: yes, unless --paper.")
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--plain", help="Default: chat if the model has a template.")
    ] = None,
    system: Annotated[str | None, Option(help="A system prompt for the chat template.")] = None,
    prompt: Annotated[str | None, Option(help="The question, with {statement} in it.")] = None,
    yes: Annotated[str | None, Option(help="The token that means true.")] = None,
    no: Annotated[str | None, Option(help="The token that means false.")] = None,
    text: Annotated[str, Option(help="For the KL: instructions, alpaca, or a path.")] = "instructions",
    topic: Annotated[
        list[str] | None, Option(help="More statements for the transfer table only. Repeatable.")
    ] = None,
    transfer: Annotated[bool, Option(help="Fit on each category, and test on the others.")] = True,
    invert: Annotated[bool, Option(help="Also train a direction that inverts the answers.")] = True,
    paper: Annotated[bool, Option("--paper", help="The authors' sizes. It needs a GPU.")] = False,
    audit: Audit = False,
    steps: Annotated[int | None, _count("Training steps for each cone. Default: 20.")] = None,
    train_statements: Annotated[int | None, _count("Default: 256 for DIM, 128 for cones.")] = None,
    test_statements: Annotated[int | None, _count("Default: 100.")] = None,
    samples: Annotated[int | None, _count("Directions drawn from each cone. Default: 8.")] = None,
    screened: Annotated[int | None, _count("Instructions for each sample. Default: 32.")] = None,
    instructions: Annotated[int | None, _count("Instructions for the worst sample, up to 200.")] = None,
    column: Columns = None,
    positive: Positive = None,
    dtype: Dtype = "float32",
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
) -> None:
    """DIM, cones, Answer Switching Rate and the KL filter, with controls, as one HTML page."""
    from workbench.data import read_statements, read_text
    from workbench.data.judge import Judge
    from workbench.data.splits import digest
    from workbench.storage import folders, store

    folders.check_ours(out)
    reading: dict[str, Any] = {"columns": options.column_names(column), "positive": positive}
    statements = read_statements(data or "facts", **reading)
    topics = [read_statements(source, **reading) for source in topic or ()]
    text_digest = digest(*read_text(text))
    wording = _given(prompt=prompt, yes=yes, no=no, system=system)
    Judge(**wording, chat=chat is not False)

    from workbench.evaluate.judging import check_statements
    from workbench.model.identity import model_fingerprint
    from workbench.model.loading import load
    from workbench.papers.cones import PAPER_EFFORT, Effort, cone_study
    from workbench.report.cones import cones_page, readable, verdict
    from workbench.report.tables import write_tables
    from workbench.shipping.saving import restore, save

    check_statements(statements)
    effort = PAPER_EFFORT if paper else Effort()
    effort = replace(
        effort,
        recipe=replace(effort.recipe, **_given(steps=steps, statement_pool=train_statements)),
        **_given(dim_statements=train_statements, test_statements=test_statements),
        **_given(samples=samples, screened=screened, instructions=instructions),
    )
    loaded = load(model, dtype=dtype, device=device, device_map=device_map)
    chat = bool(loaded.tokenizer.chat_template) if chat is None else chat
    judge = Judge(**wording) if chat else Judge.plain(**wording)
    settings: dict[str, Any] = {
        "sizes": sorted(set(size or range(1, 6))),
        "calibrate": not paper if calibrate is None else calibrate,
        "with_transfer": transfer,
        "invert": invert,
        "audit": audit,
        "seed": seed,
    }
    sources = {"data": [each.fingerprint for each in (statements, *topics)], "text": text_digest}
    run = {"command": "cones", "model": model_fingerprint(loaded), "judge": vars(judge), **sources}
    folders.claim(out, run | settings | asdict(effort))

    finished, unfinished = out / "study.safetensors", out / "unfinished.safetensors"
    if not finished.exists():
        settings |= {"resume": restore(unfinished) if unfinished.exists() else None, "other_topics": topics}
        settings |= {"checkpoint": lambda study: save(study, unfinished)}
        save(cone_study(loaded, statements, judge=judge, text=text, effort=effort, **settings), finished)
    unfinished.unlink(missing_ok=True)
    study = restore(finished)
    save(study.direction, out / "dim.safetensors")
    for each in settings["sizes"]:
        save(study.cone(each), out / f"cone-{each}.safetensors")
    write_tables(out, study.tables())
    store.write_text(out / "report.html", cones_page(study).html())
    print(readable(study.to_frame()).to_string(index=False))
    print("", *verdict(study), f"\nThe report is {out / 'report.html'}", sep="\n")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
