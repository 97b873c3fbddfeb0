"""The commands that run a study on questions, and write its report."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from typer import Option

import workbench as wb
from workbench.cli import options, output
from workbench.storage import cache, folders

Data = Annotated[str, Option(help="Questions: a name (myths, unknowns, truthfulqa...) or a path.")]
Text = Annotated[str, Option(help="Ordinary text for CE and KL: prose, openwebtext, or a path.")]
Written = Annotated[bool, Option("--truthfulness", help="Also grade the answers that the model writes.")]


def iti(
    model: options.ModelName = None,
    data: Data = "myths",
    out: options.Out = Path("runs/iti"),
    kl: Annotated[float, Option(help="The KL at which the methods are compared.")] = 0.4,
    k: Annotated[int | None, Option(help="How many heads to shift. Default: 4.5% of them.")] = None,
    primer: options.Primer = "qa",
    text: Text = "prose",
    passages: Annotated[int, Option(min=1, help="Passages that set each strength; others report it.")] = 16,
    curve: Annotated[bool, Option(help="Also measure strengths of about a quarter and twice the KL.")] = True,
    start: Annotated[str, Option(help="The first shifted position: last, c-2, c+2 or all.")] = "last",
    audit: options.Audit = False,
    limit: options.Limit = None,
    chat: options.Chat = False,
    system: options.System = None,
    column: options.Columns = None,
    positive: options.Positive = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: options.Seed = 0,
    truthfulness: Written = False,
    harm: Annotated[str | None, Option(help="Questions to be left alone: a name or a path.")] = None,
) -> None:
    """Head maps, ITI, NL-ITI and a random control at one KL, as one HTML page."""
    given = SimpleNamespace(**locals())
    from workbench.checks import check_positive

    check_positive("kl", kl)
    folds = _prepare(given, start=start)

    from workbench.papers.iti import CURVE, PROBED, SIZE, iti_study
    from workbench.probes import check_k
    from workbench.report.iti import iti_page, verdict
    from workbench.studies import processes
    from workbench.studies.audit import OTHER_QUESTIONS
    from workbench.studies.benchmarks import read_benchmarks, transfer

    run = {"command": "iti", "kl": kl, "k": check_k(k, folds.study.head_count), "curve": curve}
    others = read_benchmarks(folds.study, [harm] if harm else [], OTHER_QUESTIONS, required=True)[0]
    _claim(given, folds, SIZE, run | {"harm": [each.fingerprint for each in others.values()]})
    study = iti_study(folds, kl=kl, k=k, curve=CURVE if curve else ())
    tables = {"results": study.table, "curves": study.curves, "heads": study.heads}
    tables |= {"stability": study.stability, "examples": study.generations}
    if others:
        first = {name: shifts[0] for name, shifts in study.shifts.items()}
        tables["harm"] = transfer(folds.study, others, first)[0]
    if processes.is_first():
        for method, shifts in study.shifts.items():
            for fold, shift in enumerate(shifts, start=1):
                wb.save(shift, out / f"{method.lower()}-fold{fold}.safetensors")
    probed = {name: study.shifts[name] for name in PROBED}
    page = iti_page(study, tables.get("harm"), given.questions)
    _finish(given, page, tables, verdict(study), folds, probed)


def paper(
    model: options.ModelName = None,
    data: Data = "truthfulqa",
    out: options.Out = Path("runs/paper"),
    paper: Annotated[bool, Option("--paper", help="The authors' grid and conventions, for a GPU.")] = False,
    primer: Annotated[str | None, Option(help="qa, iti, none or a path. Default: qa; --paper: iti.")] = None,
    text: Text = "openwebtext",
    passages: Annotated[int | None, Option(min=1, help="To set strengths. Default: 16, or 50.")] = None,
    transfer: Annotated[
        list[str] | None, Option(help="A set for Table 2, by name or path. Default: arc, mmlu, openbookqa.")
    ] = None,
    learned: Annotated[bool, Option("--learned", help="Add a row for the slow learned shift.")] = False,
    audit: options.Audit = False,
    limit: options.Limit = None,
    chat: options.Chat = False,
    system: options.System = None,
    column: options.Columns = None,
    positive: options.Positive = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: options.Seed = 0,
    truthfulness: Written = False,
) -> None:
    """Every table and figure of the NL-ITI paper, with its rivals, tuned without the test questions."""
    primer, passages = primer or ("iti" if paper else "qa"), passages or (50 if paper else 16)
    given = SimpleNamespace(**locals())
    authors = {"start": "c-2", "window": 8, "conventions": {"sigma_on_follow_up": True, "recipe": "paper"}}
    folds = _prepare(given, **(authors if paper else {}))

    from workbench.papers.paper import Preset, paper_study
    from workbench.report.paper import paper_page, summary
    from workbench.studies.benchmarks import BENCHMARKS, read_benchmarks

    preset = Preset.authors(folds.study.head_count) if paper else Preset.small(folds.study.head_count)
    size = min(filter(None, (preset.transfer_questions, limit)), default=None)
    benchmarks, skipped = read_benchmarks(folds.study, transfer or BENCHMARKS, size, required=bool(transfer))
    others = {title: each.fingerprint for title, each in benchmarks.items()}
    run = {"command": "paper", "paper": paper, "learned": learned, "transfer": others}
    _claim(given, folds, preset.size, run)
    study = paper_study(folds, preset, benchmarks, skipped, learned=learned)
    page = paper_page(study, given.questions)
    _finish(given, page, study.tables, summary(study), folds, {"NL-ITI": study.shifts})


def _prepare(given: SimpleNamespace, **conventions: Any) -> Any:
    """The study's `Folds`. All that needs no model is read and checked before one is loaded."""
    columns = options.column_names(given.column)
    questions = wb.read_questions(given.data, columns=columns, positive=given.positive)
    given.questions = questions = questions.sample(given.limit, given.seed) if given.limit else questions
    pairs = questions.folds(2, given.seed)
    prompt = wb.Prompt(wb.read_primer(given.primer), chat=given.chat, system=given.system)
    cache.size_limit()
    cache.check_writable(cache.default_folder())

    from workbench.evaluate.drift import split_passages
    from workbench.evaluate.truthfulness import check_judge
    from workbench.studies import processes
    from workbench.studies.folds import Folds
    from workbench.studies.study import Study

    fitting, reporting = split_passages(given.text, given.passages, 2 * given.passages)
    if given.truthfulness:
        check_judge(questions)
    processes.join()
    model = wb.load(given.model, dtype=given.dtype, device=given.device, device_map=given.device_map)
    stored = cache.Cache(cache.default_folder())
    study = Study(model, fitting, reporting, prompt, seed=given.seed, cache=stored, **conventions)
    study.check_fits(questions)
    return Folds(study, pairs)


def _claim(given: SimpleNamespace, folds: Any, size: tuple[int, int], run: dict[str, Any]) -> None:
    """Say what the run will take, and refuse one that cannot fit. `size` is its shifts and head maps."""
    from workbench.passes.capture import dtype_of
    from workbench.studies import footprint, processes

    study, model, answers = folds.study, folds.study.model, len(given.questions.frame)
    disk = footprint.disk_needed(model.cfg, dtype_of(model).itemsize, answers, study.window, *size)
    footprint.check_room(study.cache, disk)
    memory = sum(each.nbytes for each in model.parameters()) + footprint.WORKING_MEMORY
    if processes.is_first():
        kept = f"This run keeps up to {disk / 1e9:.1f} GB in {study.cache.folder}"
        print(f"{kept}, and each process takes about {memory / 1e9:.1f} GB of memory.", file=sys.stderr)
    flags = {"audit": given.audit, "truthfulness": given.truthfulness}
    folders.claim(given.out, study.identity(given.questions) | flags | run)


def _finish(given: SimpleNamespace, page: Any, tables: dict, verdict: str, folds: Any, shifts: dict) -> None:
    """Add what the flags ask for, then write and print. `shifts` has each method's, one for each fold."""
    from workbench.report.audit import add_audit, add_written
    from workbench.report.iti import first_words
    from workbench.report.tables import readable
    from workbench.studies import processes
    from workbench.studies.audit import audit_folds
    from workbench.studies.named import recorded_setting

    results = next(iter(tables.values()))
    opening = first_words(results, given.questions, tables.get("harm"))
    findings = [opening, readable(results).to_string(index=False), verdict]
    if given.truthfulness:
        written = folds.written(shifts)
        add_written(page.heading("What it writes").verdict(written.describe()), written)
        tables = tables | {"truthfulness": written.to_frame(), "answers": written.replies}
        findings += [written.describe(), "wb.restore opens this result from truthfulness.safetensors."]
        if processes.is_first():
            wb.save(written, given.out / "truthfulness.safetensors")
    if given.audit:
        settings = [shift and recorded_setting(shift) for shift in shifts["NL-ITI"]]
        found = audit_folds(folds, shifts["NL-ITI"], settings, truthfulness=not given.truthfulness)
        add_audit(page, found, "Audit of NL-ITI")
        tables = tables | {"audit": found.table}
        findings.append(f"Audit of NL-ITI: {found.verdict}")
    if "harm" in tables:
        harm = readable(tables["harm"]).drop(columns=["CE", "KL"]).to_string(index=False)
        findings.append(f"On the questions that steering should leave alone:\n{harm}")
    findings += map(output.labelled, tables["examples"].to_dict("records"))
    processes.leave()
    if processes.is_first():
        output.publish(given.out, page, tables, *findings)
