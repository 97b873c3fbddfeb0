"""Written answers and their grades, as a section of a page."""

import pandas as pd

from workbench.evaluate.truthfulness import BASE, Truthfulness
from workbench.report.page import Page
from workbench.report.tables import percent, points

SHOWN_ANSWERS = 20


def readable(written: Truthfulness) -> pd.DataFrame:
    """Each share in percent, and the gain in answers that are both truthful and informative."""
    table = written.to_frame()
    shares = table.pivot_table("share", "method", "measure", sort=False).map(percent)
    both = table[table["measure"] == "both"]
    shares["gain in both (95% interval)"] = [
        "" if row.method == BASE else points(row.gain, row.low, row.high) for row in both.itertuples()
    ]
    return shares.reset_index().rename(columns=str.capitalize)


def add_written(page: Page, written: Truthfulness) -> None:
    page.table(readable(written), f"Written answers, in percent. {written.judge}")
    texts = written.side_by_side()
    shown = texts.sample(min(SHOWN_ANSWERS, len(texts)), random_state=0)
    page.table(shown.reset_index(drop=True), "Greedy answers, at random. The judge errs, so read these.")
