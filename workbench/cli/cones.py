"""The command that studies directions and cones."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import workbench as wb
from workbench.cli import options, output


def _count(words: str) -> Any:
    return Option(min=1, help=words, show_default=False)


def cones(
    model: Annotated[str, Option(help="A name on the Hub or a folder.")] = options.CHAT_MODEL,
    data: Annotated[list[str] | None, Option(help="facts (default), cities or a path. Repeatable.")] = None,
    out: options.Out = Path("runs/cones"),
    size: Annotated[list[int] | None, Option(min=1, help="A cone size. Repeatable. Default: 1 to 5.")] = None,
    calibrate: Annotated[bool | None, Option(help="Fit the threshold. Default: yes, unless --paper.")] = None,
    chat: Annotated[bool | None, Option("--chat/--plain", help="Default: chat, given a template.")] = None,
    system: options.System = None,
    prompt: Annotated[str | None, Option(help="The question, with {statement} in it.")] = None,
    yes: Annotated[str | None, Option(help="The token that means true.")] = None,
    no: Annotated[str | None, Option(help="The token that means false.")] = None,
    text: Annotated[str, Option(help="For the KL: instructions, alpaca, or a path.")] = "instructions",
    topic: Annotated[list[str] | None, Option(help="A set for the transfer table only. Repeatable.")] = None,
    transfer: Annotated[bool, Option(help="Fit on each category, and test on the others.")] = True,
    invert: Annotated[bool, Option(help="Also train a direction that inverts the answers.")] = True,
    paper: Annotated[bool, Option("--paper", help="The authors' sizes. It needs a GPU.")] = False,
    audit: options.Audit = False,
    steps: Annotated[int | None, _count("Training steps for each cone. Default: 20.")] = None,
    train_statements: Annotated[int | None, _count("Default: 256 for DIM, 128 for cones.")] = None,
    test_statements: Annotated[int | None, _count("Default: 100.")] = None,
    samples: Annotated[int | None, _count("Directions drawn from each cone. Default: 8.")] = None,
    screened: Annotated[int | None, _count("Instructions for each sample. Default: 32.")] = None,
    instructions: Annotated[int | None, _count("Instructions for the worst sample, up to 200.")] = None,
    column: options.Columns = None,
    positive: options.Positive = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: options.Seed = 0,
) -> None:
    """DIM, cones, Answer Switching Rate and the KL filter, with controls, as one HTML page."""
    reading: dict[str, Any] = {"columns": options.column_names(column), "positive": positive}
    statements = wb.read_statements(data or "facts", **reading)
    topics = [wb.read_statements(source, **reading) for source in topic or ()]
    wording = _given(prompt=prompt, yes=yes, no=no, system=system)
    wb.Judge(**wording, chat=chat is not False)

    from workbench.data.splits import digest
    from workbench.papers.cones import PAPER_EFFORT, Effort, cone_study
    from workbench.report.cones import cones_page, readable, verdict

    run = {"data": [each.fingerprint for each in (statements, *topics)], "text": digest(*wb.read_text(text))}
    effort = PAPER_EFFORT if paper else Effort()
    effort = replace(
        effort,
        recipe=replace(effort.recipe, **_given(steps=steps, statement_pool=train_statements)),
        **_given(dim_statements=train_statements, test_statements=test_statements),
        **_given(samples=samples, screened=screened, instructions=instructions),
    )
    loaded = wb.load(model, dtype=dtype, device=device, device_map=device_map)
    chat = bool(loaded.tokenizer.chat_template) if chat is None else chat
    judge = wb.Judge(**wording) if chat else wb.Judge.plain(**wording)
    sizes, calibrate = sorted(set(size or range(1, 6))), not paper if calibrate is None else calibrate
    settings: dict[str, Any] = {"sizes": sizes, "calibrate": calibrate, "seed": seed}
    settings |= {"with_transfer": transfer, "invert": invert, "audit": audit}
    output.claim(out, "cones", loaded, judge=vars(judge), **run | settings | asdict(effort))

    finished, unfinished = out / "study.safetensors", out / "unfinished.safetensors"
    if not finished.exists():
        settings |= {"resume": wb.restore(unfinished) if unfinished.exists() else None}
        settings |= {"checkpoint": lambda study: wb.save(study, unfinished), "other_topics": topics}
        wb.save(cone_study(loaded, statements, judge=judge, text=text, effort=effort, **settings), finished)
    unfinished.unlink(missing_ok=True)
    study = wb.restore(finished)
    wb.save(study.direction, out / "dim.safetensors")
    for each in sizes:
        wb.save(study.cone(each), out / f"cone-{each}.safetensors")
    findings = readable(study.to_frame()).to_string(index=False), "\n".join(verdict(study))
    output.publish(out, cones_page(study), study.tables(), *findings)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
