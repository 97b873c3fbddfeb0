"""The command that shows where probes transfer, and fits a detector."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from workbench.cli import options
from workbench.cli.cones import DEFAULT_MODEL
from workbench.cli.files import printable
from workbench.cli.options import Chat, Columns, Device, DeviceMap, Dtype, Out, Positive, Seed, System

if TYPE_CHECKING:
    from workbench.probes.topics import Labelled

SHOWN_TEXTS = 12


def detect(
    model: Annotated[str, Option(help="A name on the Hub or a folder.")] = DEFAULT_MODEL,
    data: Annotated[
        list[str] | None,
        Option(help="A set, by name or path. Repeatable; a lone one is divided by category. Default: facts."),
    ] = None,
    out: Out = Path("runs/detect"),
    kind: Annotated[str, Option(help="The detector: logistic, mass-mean or ttpd.")] = "logistic",
    site: Annotated[str, Option(help="resid, heads, attn or mlp.")] = "resid",
    layer: Annotated[int | None, Option(help="The detector's layer. Default: chosen on validation.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Use a seeded sample of this many of each set.")] = None,
    text: Annotated[str, Option(help="Ordinary text for the threshold: prose, or a path.")] = "prose",
    false_positive_rate: Annotated[float, Option(help="The share of it that may be flagged.")] = 0.01,
    flag: Annotated[int, Option(min=0, max=1, help="The label to flag: 0 is false statements.")] = 0,
    show: Annotated[list[str] | None, Option(help="A text to colour token by token. Repeatable.")] = None,
    primer: Annotated[str, Option(help="Text before each example: qa, iti, none, or a path.")] = "none",
    chat: Chat = False,
    system: System = None,
    column: Columns = None,
    positive: Positive = None,
    dtype: Dtype = "float32",
    device: Device = None,
    device_map: DeviceMap = None,
    seed: Seed = 0,
) -> None:
    """Each set's probe on every other set, and one detector for them all, as one HTML page."""
    from workbench.checks import check_seed, checked_layer
    from workbench.data import Prompt, read_primer
    from workbench.data.splits import digest
    from workbench.hooks import site_name
    from workbench.locate.detector import checked_kind, fit_detector
    from workbench.locate.monitor import check_alarm, ordinary_texts
    from workbench.probes import topics
    from workbench.storage import folders, store

    folders.check_ours(out)
    check_alarm(false_positive_rate, flag)
    check_seed(seed)
    site_name(site, 0)
    if not all(each.strip() for each in show or ()):
        raise ValueError("A --show text is empty; give it some words, or leave it out.")
    kind, prompt = checked_kind(kind), Prompt(read_primer(primer), chat=chat, system=system)
    sets = _read_sets(data or ["facts"], columns=options.column_names(column), positive=positive)
    sets = topics.named_sets(
        {name: each.sample(limit, seed) if limit else each for name, each in sets.items()}
    )
    matrix_kind = "logistic" if kind == "ttpd" else kind  # a set of one polarity has no TTPD
    topics.each_set_against_all(topics.examples_of(sets), seed, matrix_kind)
    train, test = topics.train_and_test(sets, seed)
    examples = topics.examples_of(topics.named_sets(train))
    topics.check_parts(examples, topics.held_out(examples, seed), kind, "the data")
    ordinary = ordinary_texts(text)["text"]

    from workbench.model.identity import model_fingerprint
    from workbench.model.loading import load
    from workbench.report.detect import by_set, detect_page, detector_verdict
    from workbench.report.tables import write_tables
    from workbench.shipping.saving import save
    from workbench.studies.transfer import transfer

    loaded = load(model, dtype=dtype, device=device, device_map=device_map)
    layer = None if layer is None else checked_layer(layer, loaded.cfg.n_layers)
    run = {"command": "detect", "model": model_fingerprint(loaded), "text": digest(*ordinary), "seed": seed}
    run |= {"kind": kind, "site": site, "layer": layer, "rate": false_positive_rate, "flag": flag}
    run["show"] = digest(*show or ())
    folders.claim(out, run | topics.record_of(sets) | prompt.record())

    shared: dict[str, Any] = {"site": site, "prompt": prompt, "seed": seed}
    matrix = transfer(loaded, sets, matrix_kind, **shared)
    detector = fit_detector(loaded, train, kind, layer=layer, **shared)
    monitor = detector.monitor(loaded, test, text=text, false_positive_rate=false_positive_rate, label=flag)
    shown = monitor.tested["text"].sample(min(SHOWN_TEXTS, len(monitor.tested)), random_state=0).tolist()
    tokens = detector.tokens(loaded, show or shown)

    for name, result in {"transfer": matrix, "detector": detector, "monitor": monitor}.items():
        save(result, out / f"{name}.safetensors")
    write_tables(out, {"transfer": matrix.to_frame(), "test": monitor.to_frame()})
    store.write_text(out / "report.html", detect_page(matrix, monitor, tokens).html())
    lines = [matrix.verdict, "", by_set(monitor).to_string(index=False), "", *detector_verdict(monitor)]
    print(*map(printable, "\n".join(lines).split("\n")), f"\nThe report is {out / 'report.html'}", sep="\n")


def _read_sets(sources: list[str], **reading: Any) -> "dict[str, Labelled]":
    from workbench.data.check import check
    from workbench.probes.topics import by_category

    sets = [check(source, **reading).data for source in sources]
    if len(sets) == 1:
        return by_category(sets[0])
    stems = [Path(each.name).stem for each in sets]
    if len(set(sources)) < len(sources):
        raise ValueError("The same --data is given twice; give each set once.")
    return dict(zip(stems if len(set(stems)) == len(stems) else sources, sets, strict=True))
