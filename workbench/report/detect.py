"""The page of `workbench detect`."""

import pandas as pd

from workbench.locate.monitor import Monitor, TokenScores
from workbench.report.page import Page
from workbench.report.tables import described, percent
from workbench.report.terms import TERMS
from workbench.studies.transfer import Transfer


def detect_page(matrix: Transfer, monitor: Monitor, tokens: TokenScores) -> Page:
    """Where each set's probe works and fails, then one detector for all the sets."""
    detector, cells = monitor.detector, matrix.at()
    worst = cells.loc[cells["auc"].idxmin(), "train"]
    page = Page("Where the probes work, and where they fail", matrix.provenance["model"], TERMS)
    page.verdict(_opening(cells, monitor))
    shown = monitor.tested.groupby("label").head(2)
    read = {"Text": shown["text"], "Its label": shown["label"], "Read as": (shown["score"] > 0).astype(int)}
    page.table(pd.DataFrame(read), "The first test texts of each label, and what the detector makes of them.")

    page.heading("Each probe on each set").paragraph(matrix.verdict).figure(
        matrix.figure(),
        "AUC in percent: 50 is chance, and near 0 the order is upside down. No probe is tested on its "
        "training rows or their twins. In brackets is a model of the words alone; the last row ranks the "
        "texts by the language model's own probability of them.",
    )
    page.figure(matrix.figure(measure="accuracy"), "Accuracy, which also needs the threshold to carry over.")
    page.figure(matrix.curves(worst), "By layer, the probe that has the lowest cell above.")
    page.heading(f"The examples at layer {matrix.layer}")
    if "truth" in matrix.points:
        page.figure(
            matrix.plane("truth"),
            "Across, the direction on which statements and negations agree; upwards, the one on which they "
            "are opposite. Each point is placed by directions fitted without it. Hover to read it.",
        )
    page.figure(matrix.plane("pca"), "Each set is centred on its own mean. These axes use no labels.")

    page.heading("One detector for all the sets").verdict("\n".join(detector_verdict(monitor)))
    page.figure(detector.figure(), "How the layer was chosen. The test rows played no part.")
    page.table(by_set(monitor), "In percent. Validation chose the layer; the test rows were scored once.")
    page.heading("Token by token").tokens(
        tokens.frame,
        "Each token has the score of the text if it ended there. Only whole texts were fitted on. "
        "The model's first token is unlike all others, so scores that rest on it are uncoloured.",
    )
    return page.heading("Settings").settings(described(detector.provenance))


def _opening(cells: pd.DataFrame, monitor: Monitor) -> str:
    right = _right(monitor.tested).mean()
    found = f"A detector that looks inside the model labels {right:.0%} of new texts rightly"
    if monitor.detector.above_luck is False:
        found += ", but in validation it did no better than luck"
    across = cells["outcome"][cells["train"] != cells["test"]]
    if across.empty:
        return f"{found}. It was tried on one set only, and may fail on any other."
    return (
        f"{found}. Fitted on one set and tried on another, it works in {across.eq('works').sum()} of "
        f"{len(across)} cases, and is upside down in {across.eq('inverted').sum()}."
    )


def detector_verdict(monitor: Monitor) -> list[str]:
    """Sentences on the detector and on its alarm."""
    right = _right(monitor.tested)
    return [
        f"The detector is {monitor.detector.describe()}.",
        f"It gets {right.sum()} of {len(right)} test rows right ({right.mean():.0%}).",
        f"As a monitor it {monitor.describe()}.",
    ]


def by_set(monitor: Monitor) -> pd.DataFrame:
    """Each set's validation accuracy, test accuracy and recall, as people read them."""
    tested, validation = monitor.tested, monitor.detector.validation.set_index("set")["accuracy"]
    flagged = tested["flagged"].astype(float).where(tested["label"] == monitor.label)
    shares = {
        "Validation accuracy": validation,
        "Test accuracy": _right(tested).groupby(tested["set"]).mean(),
        f"Recall of label {monitor.label}": flagged.groupby(tested["set"]).mean(),
    }
    table = pd.DataFrame(shares).reindex(validation.index).map(percent)
    table.insert(1, "Test rows", tested["set"].value_counts().reindex(validation.index, fill_value=0))
    return table.rename_axis("Set").reset_index()


def _right(tested: pd.DataFrame) -> pd.Series:
    return (tested["score"] > 0) == (tested["label"] == 1)
