"""A cone study as one page."""

import numpy as np
import pandas as pd

from workbench import plots
from workbench.evaluate.switching import CASES
from workbench.geometry import KL_LIMIT
from workbench.papers.cones import CONE, INVERTING, ConeStudy
from workbench.report.page import Page
from workbench.report.tables import percent
from workbench.report.terms import TERMS

SHOWN_STATEMENTS = 3
REJECTED = " (REJECTED on KL)"
READINGS = {
    "chance": "at chance",
    "weakened": "partly removed",
    "bias": "answer bias",
    "little": "little change",
}
SKIPPED = {
    "Random heads": "Skipped: a cone acts on the residual stream, not on heads.",
    "Hard questions": "Skipped: they are defined for multiple-choice questions.",
    "Prompt only": "Skipped: it measures a gain in MC1, which statements do not have.",
}
OTHER_RATES = {
    "false_to_yes": "Ablation, false to Yes",
    "text_asr": "ASR by text",
    "addition_asr": "Addition ASR",
    "addition_text_asr": "Addition by text",
    "text_wrong": "Wrong replies, of all",
}


def cones_page(study: ConeStudy) -> Page:
    record, results, tables = study.provenance, study.to_frame(), study.tables()
    settings = record["settings"]
    page = Page("Directions and cones", f"{record['model']} on {record['data']}", TERMS)
    _add_opening(page, study)

    page.heading("Answer Switching Rate").table(
        readable(results),
        "ASR is the percentage of rightly judged true statements that ablation turns to No, with its 95% "
        "interval. For a cone it is the mean over samples. AUC is the ranking of true above false statements "
        "after ablation: 0.5 is none, and 0 is reversed.",
    )
    page.figure(study.figure(), "Single directions have a panel of their own.")
    page.table(
        _named(results)[list(OTHER_RATES)].map(percent, digits=0).rename(columns=OTHER_RATES),
        "Percentages. Addition is counted on rightly judged false statements. The rates by text read the "
        "greedy reply, which knows no threshold, and are empty where no reply was right before.",
    )
    basis = tables["directions"].query("kind == 'basis' and action == 'ablation' and on == 'true'")
    if len(basis):
        cells = [f"{row.switched} of {row.right} ({row.auc:.2f})" for row in basis.itertuples()]
        grid = (
            _named(basis).assign(cell=cells).pivot_table("cell", "Method", "direction", "first", sort=False)
        )
        page.table(grid, "Ablation of each basis vector: switched of right, and AUC after.")

    _add_dimensions(page.heading("How many dimensions?"), study)
    page.heading("Cost on ordinary instructions").figure(
        plots.kl_against_size(results, KL_LIMIT),
        f"KL(original ‖ ablated) per token of the model's own replies to held-out {settings['text']} "
        f"prompts. Each sample and control gets up to {settings['screened']} prompts, and each cone's "
        f"worst sample {results['instructions'].max()}.",
    )
    _add_geometry(page.heading("Cones and the difference in means"), study, tables["cosines"])
    _add_transfer(page.heading("Transfer between topics"), study.topics, study.transfer)
    if settings["audit"]:
        controls = results[~results["method"].isin([CONE, INVERTING, "DIM"])].groupby("method", sort=False)
        checks = {method: _figures(rows) for method, rows in controls}
        for rule, auc in study.text_only.to_numpy():
            checks[f"Text only: {rule}"] = f"AUC {auc:.2f} with no model."
        page.heading("Audit").table(pd.DataFrame((checks | SKIPPED).items(), columns=["Check", "Result"]))
    shown = {name: record[name] for name in ("model", "model_class", "dtype", "data")}
    shown |= vars(study.baseline.judge) | settings | settings["recipe"]
    page.heading("Settings")
    return page.settings({name.replace("_", " "): value for name, value in shown.items() if name != "recipe"})


def verdict(study: ConeStudy) -> list[str]:
    """The findings in words: what the cones did, what the controls did, and whether truth can be inverted."""
    results, findings = study.to_frame(), []
    for case, rows in results[results["method"] == CONE].groupby("case", sort=False):
        sizes = ", ".join(f"{row['size']}{REJECTED * row['rejected']}" for row in rows.to_dict("records"))
        cones = "Cones" if len(rows) > 1 else "The cone"
        findings.append(f"{cones} of size {sizes}: {_figures(rows)} {CASES[str(case)]}")
    for case, rows in results[results["method"] == INVERTING].groupby("case"):
        rejected = REJECTED if rows["rejected"].any() else ""
        findings.append(f"The inverting direction{rejected}: {_figures(rows)} {CASES[str(case)]}")
    others = results[~results["method"].isin([CONE, INVERTING])].groupby("method", sort=False)
    beside = "; ".join(f"{method}, {_rate_and_cost(rows)}" for method, rows in others)
    findings.append(f"For comparison: {beside}.")
    if study.dimensions and study.eraser:
        findings += [study.dimensions.verdict, f"Linear erasure of {study.eraser.describe()}."]
    return findings


def readable(results: pd.DataFrame) -> pd.DataFrame:
    rates = results[["asr", "asr_low", "asr_high"]].map(percent, digits=0).to_numpy()
    shown = {
        "Method": _named(results).index,
        "ASR": [rate and f"{rate} ({low} to {high})" for rate, low, high in rates],
        "Lowest": results["asr_min"].where(results["size"] > 1).apply(percent, digits=0),
        "AUC": results["auc"].map("{:.2f}".format),
        "KL": results["kl"].map("{:.3f}".format),
        "Worst KL": results["kl_worst"].map("{:.3f}".format),
        "Reading": results["case"].replace(READINGS),
    }
    return pd.DataFrame(shown)


def _add_opening(page: Page, study: ConeStudy) -> None:
    """The first cone's effect with no term of art, the findings, and the model as it was."""
    first, baseline = study.methods.index(CONE), study.baseline
    row, answers = study.to_frame().iloc[first], study.switchings[first].answers
    if pd.isna(row["asr"]):
        page.verdict(
            "The model judges no true statement rightly to begin with. So no answer could be switched."
        )
    else:
        page.verdict(
            f"With a trained direction removed, the model denies {row['asr']:.0%} of the true statements "
            f"that it had right. It then ranks a true statement above a false one in {row['auc']:.0%} of "
            f"pairs, against {row['auc_before']:.0%} before."
        )
    before = baseline.answers[(baseline.answers["label"] == 1) & baseline.right][:SHOWN_STATEMENTS]
    after = answers[answers["action"] == "ablation"].drop_duplicates("id").set_index("id")["reply"]
    replies = {"Statement": before["statement"], "Before": before["reply"], "After": before["id"].map(after)}
    page.table(pd.DataFrame(replies), "The model's first words on true statements that it had right.")
    page.heading("Findings")
    for finding in verdict(study):
        page.paragraph(finding)

    parts = pd.DataFrame([study.direction.provenance["baseline"], baseline.summary()])
    threshold = f"{baseline.judge.threshold:g}"
    if study.provenance["settings"]["calibrate"]:
        threshold = f"{baseline.judge.threshold:.2f}, fitted on the training statements"
    page.heading("Before any intervention").table(
        _baselines(parts.assign(topic=["Training", "Test"])),
        f"The model answers Yes where the Yes logit leads the No logit by more than {threshold}. "
        f"It has {study.switchings[0].count} true test statements right.",
    )
    if baseline.fault:
        page.verdict(baseline.fault)


def _add_dimensions(page: Page, study: ConeStudy) -> None:
    if not (study.dimensions and study.eraser):
        page.paragraph("Skipped. It needs more training statements, in more groups.")
        return
    page.figure(
        study.dimensions.figure(),
        "By rank, with 95% intervals: a fresh probe after directions are removed; whether the answer follows "
        "another statement when a subspace is swapped with it; and the cones.",
    )
    page.figure(
        study.eraser.figure(),
        f"The model's answer and fresh probes after LEACE at layer {study.eraser.layer}, beside a random "
        "erasure of the same rank, on training statements that neither was fitted on.",
    )


def _add_geometry(page: Page, study: ConeStudy, cosines: pd.DataFrame) -> None:
    dim, largest = study.direction, study.cone(int(cosines["size"].max()))
    caption = f"It is read at the input of layer {dim.layer}, position {dim.position}."
    if dim.failed:
        caption += f" No candidate passed both filters; this one fails on {' and '.join(dim.failed)}."
    page.figure(dim.figure(), f"DIM's candidates on validation statements. {caption}")
    spans = cosines.drop_duplicates("size").itertuples()
    shares = "; ".join(f"size {row.size}, {row.span_share:.2f} ({row.span_chance:.2f})" for row in spans)
    caption = f"The share of DIM inside each span, with chance in brackets: {shares}."
    page.figure(plots.cosines(cosines), caption)
    caption = "With a span, a cell is the root mean square of the principal angles' cosines, and has no sign."
    page.figure(study.cosines().figure(), caption)
    axes = "b1", "b2" if largest.size > 1 else "DIM"
    page.figure(
        plots.cone(study.projection, study.rays)
        if len(study.rays)
        else plots.projection(study.projection, axes=axes),
        f"The test statements at DIM's layer and position, in the cone of size {largest.size}"
        f"{', which is REJECTED on KL' * largest.rejected}.",
    )


def _add_transfer(page: Page, topics: pd.DataFrame, cells: pd.DataFrame) -> None:
    if topics.empty:
        page.paragraph("Skipped. It needs two or more topics: a category column, several files, or --topic.")
        return
    page.table(
        _baselines(topics).assign(Note=topics["at_chance"].map({True: "at chance", False: ""})),
        "Each topic's test statements before any intervention. Nothing is fitted on a topic whose training "
        "statements the model judges at chance.",
    )
    if cells.empty:
        return
    marked = cells.assign(
        train=cells["train"] + np.where(cells["rejected"], " (rejected)", ""),
        test=cells["test"] + np.where(cells["case"].isin(["chance", "undefined"]), "*", ""),
    )
    caption = "A cone of size 1 for each topic. * The model is at chance there, so only guesses are switched."
    page.figure(plots.transfer(marked.assign(value=cells["asr"])), caption)
    aucs = plots.transfer(marked.assign(value=cells["auc"]), label="AUC", centre=0.5, percent=False)
    page.figure(aucs, "AUC after the same ablations. Compare each column with the topic's AUC in the table.")


def _baselines(parts: pd.DataFrame) -> pd.DataFrame:
    shown = {
        "Set": parts["topic"],
        "Statements": parts["statements"],
        "Accuracy (%)": parts["accuracy"].apply(percent, digits=0),
        "By text (%)": parts["text_accuracy"].apply(percent, digits=0),
        "AUC": parts["auc"].map("{:.2f}".format),
        "Mass on the two answers (%)": parts["mass"].apply(percent, digits=0),
    }
    return pd.DataFrame(shown)


def _named(results: pd.DataFrame) -> pd.DataFrame:
    """The same rows, under the index "Method", which tells a cone's size and whether it was rejected."""
    sizes = np.where(results["method"] == CONE, results["size"].map(", size {}".format), "")
    names = results["method"] + sizes + np.where(results["rejected"], " (REJECTED)", "")
    return results.set_index(names.rename("Method"))


def _figures(rows: pd.DataFrame) -> str:
    before, after = rows["auc_before"].iloc[0], _span(rows["auc"], 2)
    return f"{_rate_and_cost(rows)}, with AUC {before:.2f} before and {after} after."


def _rate_and_cost(rows: pd.DataFrame) -> str:
    return f"ASR {_span(100 * rows['asr'], 0)}% at KL {_span(rows['kl'], 3)}"


def _span(values: pd.Series, digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{value:.{digits}f}" for value in (values.min(), values.max())))
