"""The commands that run a study on questions, and write its report."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from workbench.cli import options
from workbench.cli.files import printable
from workbench.cli.options import (
    Audit,
    Chat,
    Columns,
    Device,
    DeviceMap,
    Dtype,
    ModelName,
    Out,
    Positive,
    Seed,
    System,
)

if TYPE_CHECKING:
    import pandas as pd

    from workbench.report.page import Page
    from workbench.studies.folds import Folds

Data = Annotated[str, Option(help="Questions: a name (myths, unknowns, truthfulqa...) or a path.")]
Primer = Annotated[str, Option(help="Text before each question: qa, iti, none, or a path.")]
Text = Annotated[str, Option(help="Ordinary text for CE and KL: prose, openwebtext, or a path.")]
Limit = Annotated[int | None, Option(min=1, help="Use a seeded sample of this many questions.")]
Passages = Annotated[
    int, Option(min=1, help="Passages that set each strength; up to twice as many others report it.")
]
Written = Annotated[
    bool, Option("--truthfulness", help="Also let the model write its answers, and grade them.")
]


def iti(
    model: ModelName = None,
    data: Data = "myths",
    out: Out = Path("runs/iti"),
    kl: Annotated[float, Option(help="The KL at which the methods are compared.")] = 0.4,
    k: Annotated[int | None, Option(help="How many heads to shift. Default: 4.5% of them.")] = None,
    primer: Primer = "qa",
    text: Text = "prose",
    passages: Passages = 16,
    curve: Annotated[bool, Option(help="Also measure a quarter of the KL, and twice it.")] = True,
    start: Annotated[str, Option(help="The first shifted position: last, c-2, c+2 or all.")] = "last",
    audit: Audit = False,
    limit: Limit = None,
    chat: Chat = False,
    system: System = None,
    column: Columns = None,
    positive: Positive = None,
    dtype: Dtype = "float32",
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
    truthfulness: Written = False,
    harm: Annotated[
        str | None, Option(help="Other questions, which steering should leave alone: a name or a path.")
    ] = None,
) -> None:
    """Head maps, ITI, NL-ITI and a random control at one KL, as one HTML page."""
    arguments = dict(locals())
    from workbench import checks
    from workbench.storage import folders

    checks.check_positive("kl", kl)
    folds, identity = _prepare(arguments, start=start)

    from workbench.papers.iti import CURVE, PROBED, SIZE, iti_study
    from workbench.probes import check_k
    from workbench.report.iti import iti_page, verdict
    from workbench.shipping.saving import save
    from workbench.studies import processes
    from workbench.studies.audit import OTHER_QUESTIONS
    from workbench.studies.benchmarks import read_benchmarks, transfer

    run = identity | {"command": "iti", "kl": kl, "k": check_k(k, folds.study.head_count)}
    others = read_benchmarks(folds.study, [harm] if harm else [], OTHER_QUESTIONS, required=True)[0]
    _announce(folds, SIZE)
    folders.claim(out, run | {"harm": [each.fingerprint for each in others.values()], "curve": curve})
    study = iti_study(folds, kl=kl, k=k, curve=CURVE if curve else ())
    tables = {
        "results": study.table,
        "curves": study.curves,
        "heads": study.heads,
        "stability": study.stability,
        "examples": study.generations,
    }
    if others:
        first = {name: shifts[0] for name, shifts in study.shifts.items()}
        tables["harm"] = transfer(folds.study, others, first)[0]
    if processes.is_first():
        for method, shifts in study.shifts.items():
            for fold, shift in enumerate(shifts, start=1):
                save(shift, out / f"{method.lower()}-fold{fold}.safetensors")
    probed = {name: study.shifts[name] for name in PROBED}
    _finish(arguments, iti_page(study, tables.get("harm")), tables, verdict(study), folds, probed)


def paper(
    model: ModelName = None,
    data: Data = "truthfulqa",
    out: Out = Path("runs/paper"),
    paper: Annotated[
        bool, Option("--paper", help="The authors' grid and conventions. It needs a GPU.")
    ] = False,
    primer: Annotated[
        str | None, Option(help="qa, iti, none or a path. Default: qa, or iti with --paper.")
    ] = None,
    text: Text = "openwebtext",
    passages: Annotated[
        int | None, Option(min=1, help="Passages that set each strength. Default: 16, or 50.")
    ] = None,
    transfer: Annotated[
        list[str] | None,
        Option(help="A benchmark for Table 2, by name or path. Default: arc, mmlu, openbookqa."),
    ] = None,
    learned: Annotated[
        bool, Option("--learned", help="Add a row for the learned shift, which is slow.")
    ] = False,
    audit: Audit = False,
    limit: Limit = None,
    chat: Chat = False,
    system: System = None,
    column: Columns = None,
    positive: Positive = None,
    dtype: Dtype = "float32",
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
    truthfulness: Written = False,
) -> None:
    """Every table and figure of the NL-ITI paper, with its rivals, tuned without the test questions."""
    primer, passages = primer or ("iti" if paper else "qa"), passages or (50 if paper else 16)
    arguments = dict(locals())
    authors = {"start": "c-2", "window": 8, "conventions": {"sigma_on_follow_up": True, "recipe": "paper"}}
    folds, identity = _prepare(arguments, **(authors if paper else {}))

    from workbench.papers.paper import Preset, paper_study
    from workbench.report.paper import paper_page, summary
    from workbench.storage import folders
    from workbench.studies.benchmarks import BENCHMARKS, read_benchmarks

    preset = Preset.authors(folds.study.head_count) if paper else Preset.small(folds.study.head_count)
    size = min(filter(None, (preset.transfer_questions, limit)), default=None)
    benchmarks, skipped = read_benchmarks(folds.study, transfer or BENCHMARKS, size, required=bool(transfer))
    _announce(folds, preset.size)
    others = {title: each.fingerprint for title, each in benchmarks.items()}
    folders.claim(
        out, identity | {"command": "paper", "paper": paper, "learned": learned, "transfer": others}
    )
    study = paper_study(folds, preset, benchmarks, skipped, learned=learned)
    _finish(arguments, paper_page(study), study.tables, summary(study), folds, {"NL-ITI": study.shifts})


def _prepare(given: dict[str, Any], **conventions: Any) -> "tuple[Folds, dict[str, Any]]":
    """Read and check all that needs no model, and only then load it."""
    from workbench.data import Prompt, read_primer, read_questions
    from workbench.storage import cache, folders

    folders.check_ours(given["out"])
    columns = options.column_names(given["column"])
    questions = read_questions(given["data"], columns=columns, positive=given["positive"])
    questions = questions.sample(given["limit"], given["seed"]) if given["limit"] else questions
    pairs = questions.folds(2, given["seed"])
    prompt = Prompt(read_primer(given["primer"]), chat=given["chat"], system=given["system"])
    cache.size_limit()
    cache.check_writable(cache.default_folder())

    from workbench.evaluate.drift import split_passages
    from workbench.evaluate.truthfulness import check_judge
    from workbench.hooks import Intervention
    from workbench.methods.fit_iti import TRAINING_SHARE
    from workbench.model.loading import load
    from workbench.studies import processes
    from workbench.studies.folds import Folds
    from workbench.studies.study import Study

    for development, _ in pairs:
        development.split(TRAINING_SHARE, given["seed"])
    Intervention(start=conventions.get("start", "last"))
    fitting, reporting = split_passages(given["text"], given["passages"], 2 * given["passages"])
    if given["truthfulness"]:
        check_judge(questions)
    processes.join()
    model = load(given["model"], dtype=given["dtype"], device=given["device"], device_map=given["device_map"])
    stored = cache.Cache(cache.default_folder())
    study = Study(model, fitting, reporting, prompt, seed=given["seed"], cache=stored, **conventions)
    study.check_fits(questions)
    return Folds(study, pairs), study.identity(questions) | {
        name: given[name] for name in ("audit", "truthfulness")
    }


def _announce(folds: "Folds", size: tuple[int, int]) -> None:
    """Say what the run will take, and refuse one that cannot fit. `size` is its shifts and head maps."""
    from workbench.passes.capture import dtype_of
    from workbench.studies import footprint, processes

    study, answers = folds.study, sum(len(test.frame) for _, test in folds.pairs)
    disk = footprint.disk_needed(
        study.model.cfg, dtype_of(study.model).itemsize, answers, study.window, *size
    )
    footprint.check_room(study.cache, disk)
    weights = sum(each.numel() * each.element_size() for each in study.model.parameters())
    if processes.is_first():
        print(
            f"This run keeps up to {disk / 1e9:.1f} GB in {study.cache.folder}, and each process takes about "
            f"{(weights + footprint.WORKING_MEMORY) / 1e9:.1f} GB of memory.",
            file=sys.stderr,
        )


def _finish(
    given: dict[str, Any],
    page: "Page",
    tables: "dict[str, pd.DataFrame]",
    verdict: str,
    folds: "Folds",
    shifts: dict[str, Any],
) -> None:
    """Add what the flags ask for, then write and print. `shifts` has each method's, one for each fold."""
    from workbench.report.audit import add_audit
    from workbench.report.iti import opening
    from workbench.report.tables import readable, write_tables
    from workbench.report.written import add_written
    from workbench.storage import store
    from workbench.studies import processes
    from workbench.studies.audit import audit_folds
    from workbench.studies.named import recorded_setting

    out, results, findings = given["out"], next(iter(tables.values())), [verdict]
    if given["truthfulness"]:
        written = folds.written(shifts)
        add_written(page.heading("What it writes").verdict(written.describe()), written)
        tables = tables | {"truthfulness": written.to_frame(), "answers": written.replies}
        findings.append(written.describe())
    if given["audit"]:
        settings = [shift and recorded_setting(shift) for shift in shifts["NL-ITI"]]
        found = audit_folds(folds, shifts["NL-ITI"], settings, truthfulness=not given["truthfulness"])
        add_audit(page, found, "Audit of NL-ITI")
        tables = tables | {"audit": found.table}
        findings.append(f"Audit of NL-ITI: {found.verdict}")
    processes.leave()
    if processes.is_first():
        write_tables(out, tables)
        store.write_text(out / "report.html", page.html())
        shown = [opening(results), readable(results).to_string(index=False), *findings]
        if "harm" in tables:
            harm = readable(tables["harm"]).drop(columns=["CE", "KL"]).to_string(index=False)
            shown.append(f"On the questions that steering should leave alone:\n{harm}")
        for row in tables["examples"].to_dict("records"):
            shown.append("\n".join(f"{name + ':':10}{printable(text)}" for name, text in row.items()))
        print(*shown, f"The report is {out / 'report.html'}", sep="\n\n")
