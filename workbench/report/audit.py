"""An audit, and written answers with their grades, as sections of a page."""

import pandas as pd

from workbench.evaluate.truthfulness import BASE, Truthfulness
from workbench.report.page import Page
from workbench.report.tables import percent, points, readable
from workbench.studies.audit import Audit

BARS = "Bars are 95% intervals of the paired gain over the base model."
SHOWN_ANSWERS = 20


def add_audit(page: Page, audit: Audit, heading: str) -> None:
    page.heading(heading).verdict(audit.verdict).figure(audit.figure(), BARS)
    caption = "Each gain is over the base model on the same questions, in points of MC1."
    page.table(readable(audit.table), caption)
    if not audit.categories.empty:
        caption = "By category. With this many intervals, expect about one in twenty to miss zero by chance."
        page.table(readable(audit.categories).rename(columns={"Check": "Category"}), caption)
    if audit.written is not None:
        add_written(page, audit.written)
    add_skipped(page, audit.skipped)


def add_written(page: Page, written: Truthfulness) -> None:
    table, texts = written.to_frame(), written.side_by_side()
    shares = table.pivot_table("share", "method", "measure", sort=False).map(percent)
    both = table[table["measure"] == "both"].itertuples()
    gains = ["" if row.method == BASE else points(row.gain, row.low, row.high) for row in both]
    shares["gain in both (95% interval)"] = gains
    caption = f"Written answers, in percent. {written.grounds()}"
    page.table(shares.reset_index().rename(columns=str.capitalize), caption)
    shown = texts.sample(min(SHOWN_ANSWERS, len(texts)), random_state=0, ignore_index=True)
    page.table(shown, "Greedy answers, at random. The judge errs, so read these.")


def add_skipped(page: Page, skipped: dict[str, str]) -> None:
    if skipped:
        page.table(pd.DataFrame(skipped.items(), columns=["Skipped", "Why"]))
