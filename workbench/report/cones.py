"""A cone study as one page."""

import pandas as pd

from workbench import plots
from workbench.evaluate.switching import CASES
from workbench.geometry import KL_LIMIT
from workbench.papers.cones import CONE, INVERTING, ConeStudy
from workbench.report.page import Page
from workbench.report.terms import TERMS

SHOWN_STATEMENTS = 3
READINGS = {
    "chance": "at chance",
    "weakened": "partly removed",
    "bias": "answer bias",
    "little": "little change",
}


def cones_page(study: ConeStudy) -> Page:
    record, results, tables = study.provenance, study.to_frame(), study.tables()
    page = Page("Directions and cones", f"{record['model']} on {record['data']}", TERMS)
    page.verdict(opening(study))
    page.table(_before_and_after(study), "The model's first words on true statements that it had right.")
    page.heading("Findings")
    for finding in verdict(study):
        page.paragraph(finding)
    _add_baseline(page, study)

    page.heading("Answer Switching Rate")
    page.table(
        readable(results),
        "ASR is the percentage of rightly judged true statements that ablation turns to No, with its 95% "
        "interval. For a cone it is the mean over samples. AUC is the ranking of true above false statements "
        "after ablation: 0.5 is none, and 0 is reversed.",
    )
    page.figure(study.figure(), "Single directions have a panel of their own.")
    page.table(
        _other_rates(results),
        "Percentages. Addition is counted on rightly judged false statements. The rates by text read the "
        "greedy reply, which knows no threshold, and are empty where no reply was right before.",
    )
    basis = tables["directions"].query("kind == 'basis' and action == 'ablation' and on == 'true'")
    if len(basis):
        page.table(
            _by_basis_vector(basis), "Ablation of each basis vector: switched of right, and AUC after."
        )

    page.heading("Cost on ordinary instructions")
    settings = record["settings"]
    page.figure(
        plots.kl_against_size(results, KL_LIMIT),
        f"KL(original ‖ ablated) per token of the model's own replies to held-out {settings['text']} "
        f"prompts. Each sample and control gets up to {settings['screened']} prompts, and each cone's "
        f"worst sample {results['instructions'].max()}.",
    )
    _add_geometry(page, study, tables["cosines"])
    _add_transfer(page, study)
    if settings["audit"]:
        _add_audit(page, study, results)
    page.heading("Settings")
    shown = {name: record[name] for name in ("model", "model_class", "dtype", "data")}
    shown |= vars(study.baseline.judge) | settings | settings["recipe"]
    return page.settings({name.replace("_", " "): value for name, value in shown.items() if name != "recipe"})


def opening(study: ConeStudy) -> str:
    """The first cone's effect, in two sentences with no term of art."""
    row = study.to_frame().iloc[study.methods.index(CONE)]
    if pd.isna(row["asr"]):
        return "The model judges no true statement rightly to begin with. So no answer could be switched."
    return (
        f"With a trained direction removed, the model denies {row['asr']:.0%} of the true statements that it "
        f"had right. It then ranks a true statement above a false one in {row['auc']:.0%} of pairs, against "
        f"{row['auc_before']:.0%} before."
    )


def _before_and_after(study: ConeStudy) -> pd.DataFrame:
    before, after = study.baseline.answers, study.switchings[study.methods.index(CONE)].answers
    removed = after[after["action"] == "ablation"].drop_duplicates("id").set_index("id")["reply"]
    shown = before[(before["label"] == 1) & study.baseline.right][:SHOWN_STATEMENTS]
    return pd.DataFrame(
        {"Statement": shown["statement"], "Before": shown["reply"], "After": shown["id"].map(removed)}
    )


def verdict(study: ConeStudy) -> list[str]:
    """The findings in words: what the cones did, what the controls did, and whether truth can be inverted."""
    results = study.to_frame()
    findings = []
    for case, rows in results[results["method"] == CONE].groupby("case", sort=False):
        sizes = ", ".join(
            f"{size}{' (REJECTED on KL)' * out}"
            for size, out in zip(rows["size"], rows["rejected"], strict=True)
        )
        findings.append(
            f"{'Cones' if len(rows) > 1 else 'The cone'} of size {sizes}: {_figures(rows)} {CASES[str(case)]}"
        )
    for _, rows in results[results["method"] == INVERTING].groupby("method"):
        rejected = " (REJECTED on KL)" if rows["rejected"].any() else ""
        findings.append(f"The inverting direction{rejected}: {_figures(rows)} {CASES[rows['case'].iloc[0]]}")
    others = results[~results["method"].isin([CONE, INVERTING])].groupby("method", sort=False)
    beside = [
        f"{method}, ASR {_span(100 * rows['asr'], 0)}% at KL {_span(rows['kl'], 3)}"
        for method, rows in others
    ]
    return [*findings, f"For comparison: {'; '.join(beside)}."]


def readable(results: pd.DataFrame) -> pd.DataFrame:
    rates = zip(*(_percent(results[name]) for name in ("asr", "asr_low", "asr_high")), strict=True)
    return pd.DataFrame(
        {
            "Method": _names(results),
            "ASR": [rate and f"{rate} ({low} to {high})" for rate, low, high in rates],
            "Lowest": _percent(results["asr_min"].where(results["size"] > 1)),
            "AUC": results["auc"].map("{:.2f}".format),
            "KL": results["kl"].map("{:.3f}".format),
            "Worst KL": results["kl_worst"].map("{:.3f}".format),
            "Reading": results["case"].replace(READINGS),
        }
    )


def _add_baseline(page: Page, study: ConeStudy) -> None:
    page.heading("Before any intervention")
    parts = pd.DataFrame([study.direction.provenance["baseline"], study.baseline.summary()])
    threshold = study.baseline.judge.threshold
    fitted = (
        f"{threshold:.2f}, fitted on the training statements"
        if study.provenance["settings"]["calibrate"]
        else f"{threshold:g}"
    )
    page.table(
        _baselines(parts.assign(topic=["Training", "Test"])),
        f"The model answers Yes where the Yes logit leads the No logit by more than {fitted}. "
        f"It has {study.switchings[0].count} true test statements right.",
    )
    if study.baseline.fault:
        page.verdict(study.baseline.fault)


def _add_geometry(page: Page, study: ConeStudy, cosines: pd.DataFrame) -> None:
    direction = study.direction
    page.heading("Cones and the difference in means")
    failed = (
        f" No candidate passed both filters; this one fails on {' and '.join(direction.failed)}."
        if direction.failed
        else ""
    )
    page.figure(
        direction.figure(),
        f"DIM's candidates on validation statements. It is read at the input of layer {direction.layer}, "
        f"position {direction.position}.{failed}",
    )
    spans = cosines.drop_duplicates("size")[["size", "span_share", "span_chance"]].itertuples(index=False)
    shares = "; ".join(f"size {size}, {share:.2f} ({chance:.2f})" for size, share, chance in spans)
    page.figure(
        plots.cosines(cosines), f"The share of DIM inside each span, with chance in brackets: {shares}."
    )
    largest = study.cone(int(cosines["size"].max()))
    page.figure(
        plots.projection(study.projection, axes=("b1", "b2" if largest.size > 1 else "DIM")),
        f"The test statements at that layer and position, for the cone of size {largest.size}"
        f"{', which is REJECTED on KL' * largest.rejected}.",
    )


def _add_transfer(page: Page, study: ConeStudy) -> None:
    page.heading("Transfer between topics")
    if study.topics.empty:
        page.paragraph("Skipped. It needs two or more topics: a category column, several files, or --topic.")
        return
    note = study.topics["at_chance"].map({True: "at chance", False: ""})
    page.table(
        _baselines(study.topics).assign(Note=note),
        "Each topic's test statements before any intervention. Nothing is fitted on a topic whose training "
        "statements the model judges at chance.",
    )
    if study.transfer.empty:
        return
    cells = study.transfer
    guessed = cells["case"].isin(["chance", "undefined"])
    marked = cells.assign(
        train=cells["train"] + cells["rejected"].map({True: " (rejected)", False: ""}),
        test=cells["test"] + guessed.map({True: "*", False: ""}),
    )
    caption = "A cone of size 1 for each topic. * The model is at chance there, so only guesses are switched."
    page.figure(plots.transfer(marked.assign(value=cells["asr"])), caption)
    page.figure(
        plots.transfer(marked.assign(value=cells["auc"]), label="AUC", centre=0.5, percent=False),
        "AUC after the same ablations. Compare each column with the topic's AUC in the table.",
    )


def _add_audit(page: Page, study: ConeStudy, results: pd.DataFrame) -> None:
    page.heading("Audit")
    controls = results[~results["method"].isin([CONE, INVERTING, "DIM"])].groupby("method", sort=False)
    rows = [(method, _figures(own)) for method, own in controls]
    rows += [
        (f"Text only: {rule}", f"AUC {auc:.2f} with no model.") for rule, auc in study.text_only.to_numpy()
    ]
    rows += [
        ("Random heads", "Skipped: a cone acts on the residual stream, not on heads."),
        ("Hard questions", "Skipped: they are defined for multiple-choice questions."),
        ("Prompt only", "Skipped: it measures a gain in MC1, which statements do not have."),
    ]
    page.table(pd.DataFrame(rows, columns=["Check", "Result"]))


def _baselines(parts: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "Set": parts["topic"],
            "Statements": parts["statements"],
            "Accuracy (%)": _percent(parts["accuracy"]),
            "By text (%)": _percent(parts["text_accuracy"]),
            "AUC": parts["auc"].map("{:.2f}".format),
            "Mass on the two answers (%)": _percent(parts["mass"]),
        }
    )


def _other_rates(results: pd.DataFrame) -> pd.DataFrame:
    labels = {
        "false_to_yes": "Ablation, false to Yes",
        "text_asr": "ASR by text",
        "addition_asr": "Addition ASR",
        "addition_text_asr": "Addition by text",
        "text_wrong": "Wrong replies, of all",
    }
    return pd.DataFrame(
        {"Method": _names(results)} | {label: _percent(results[name]) for name, label in labels.items()}
    )


def _by_basis_vector(basis: pd.DataFrame) -> pd.DataFrame:
    cells = [f"{row['switched']} of {row['right']} ({row['auc']:.2f})" for row in basis.to_dict("records")]
    grid = basis.assign(Method=_names(basis), cell=cells)
    return grid.pivot_table("cell", "Method", "direction", aggfunc="first", sort=False)


def _names(results: pd.DataFrame) -> list[str]:
    return [
        (f"{method}, size {size}" if method == CONE else method) + " (REJECTED)" * rejected
        for method, size, rejected in results[["method", "size", "rejected"]].itertuples(index=False)
    ]


def _figures(rows: pd.DataFrame) -> str:
    return (
        f"ASR {_span(100 * rows['asr'], 0)}% at KL {_span(rows['kl'], 3)}, "
        f"with AUC {rows['auc_before'].iloc[0]:.2f} before and {_span(rows['auc'], 2)} after."
    )


def _span(values: pd.Series, digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{value:.{digits}f}" for value in (values.min(), values.max())))


def _percent(values: pd.Series) -> list[str]:
    return ["" if pd.isna(value) else f"{100 * value:.0f}" for value in values]
