"""The command that shows where probes transfer, and fits a detector."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import workbench as wb
from workbench.cli import options, output

SHOWN_TEXTS = 12


def detect(
    model: Annotated[str, Option(help="A name on the Hub or a folder.")] = options.CHAT_MODEL,
    data: Annotated[
        list[str] | None, Option(help="A name or path. Repeatable; one is split by category. Default: facts.")
    ] = None,
    out: options.Out = Path("runs/detect"),
    kind: Annotated[str, Option(help="The detector: logistic, mass-mean or ttpd.")] = "logistic",
    site: Annotated[str, Option(help="resid, heads, attn or mlp.")] = "resid",
    layer: Annotated[int | None, Option(help="The detector's layer. Default: chosen on validation.")] = None,
    limit: options.Limit = None,
    text: Annotated[str, Option(help="Ordinary text for the threshold: prose, or a path.")] = "prose",
    false_positive_rate: Annotated[float, Option(help="The share of it that may be flagged.")] = 0.01,
    flag: Annotated[int, Option(min=0, max=1, help="The label to flag: 0 is false statements.")] = 0,
    show: Annotated[list[str] | None, Option(help="A text to colour token by token. Repeatable.")] = None,
    primer: options.Primer = "none",
    chat: options.Chat = False,
    system: options.System = None,
    column: options.Columns = None,
    positive: options.Positive = None,
    dtype: options.Dtype = "float32",
    device: options.Device = None,
    device_map: options.DeviceMap = None,
    seed: options.Seed = 0,
) -> None:
    """Each set's probe on every other set, and one detector for them all, as one HTML page."""
    from workbench.checks import checked_layer
    from workbench.data.splits import digest
    from workbench.locate.detector import checked_kind
    from workbench.locate.monitor import check_alarm, ordinary_texts
    from workbench.probes import topics
    from workbench.report.detect import by_set, detect_page, detector_verdict

    check_alarm(false_positive_rate, flag)
    if not all(each.strip() for each in show or ()):
        raise ValueError("A --show text is empty; give it some words, or leave it out.")
    kind, prompt = checked_kind(kind), wb.Prompt(wb.read_primer(primer), chat=chat, system=system)
    sources = data or ["facts"]
    if len(set(sources)) < len(sources):
        raise ValueError("The same --data is given twice; give each set once.")
    read = [wb.check(source, options.column_names(column), positive).data for source in sources]
    stems = [Path(each.name).stem for each in read]
    names = stems if len(set(stems)) == len(stems) else sources
    sets = topics.by_category(read[0]) if len(read) == 1 else dict(zip(names, read, strict=True))
    sets = topics.named_sets({name: own.sample(limit, seed) if limit else own for name, own in sets.items()})
    train, test = topics.train_and_test(sets, seed)
    examples = topics.examples_of(topics.named_sets(train))
    topics.check_parts(examples, topics.held_out(examples, seed), kind, "the data")
    ordinary = ordinary_texts(text)["text"]

    loaded = wb.load(model, dtype=dtype, device=device, device_map=device_map)
    layer = None if layer is None else checked_layer(layer, loaded.cfg.n_layers)
    run = {"kind": kind, "site": site, "layer": layer, "rate": false_positive_rate, "flag": flag}
    run |= {"text": digest(*ordinary), "show": digest(*show or ()), "seed": seed}
    output.claim(out, "detect", loaded, **run | topics.record_of(sets) | prompt.record())

    shared: dict[str, Any] = {"site": site, "prompt": prompt, "seed": seed}
    matrix_kind = "logistic" if kind == "ttpd" else kind  # a set of one polarity has no TTPD
    matrix = wb.transfer(loaded, sets, matrix_kind, **shared)
    detector = wb.fit_detector(loaded, train, kind, layer=layer, **shared)
    monitor = detector.monitor(loaded, test, text=text, false_positive_rate=false_positive_rate, label=flag)
    shown = monitor.tested["text"].sample(min(SHOWN_TEXTS, len(monitor.tested)), random_state=0).tolist()
    tokens = detector.tokens(loaded, show or shown)

    for name, result in {"transfer": matrix, "detector": detector, "monitor": monitor}.items():
        wb.save(result, out / f"{name}.safetensors")
    tables = {"transfer": matrix.to_frame(), "test": monitor.to_frame()}
    findings = matrix.verdict, by_set(monitor).to_string(index=False), "\n".join(detector_verdict(monitor))
    output.publish(out, detect_page(matrix, monitor, tokens), tables, *findings)
