"""An audit as a section of a page."""

import pandas as pd

from workbench.report.page import Page
from workbench.report.tables import readable
from workbench.report.written import add_written
from workbench.studies.audit import Audit


def add_audit(page: Page, audit: Audit, heading: str) -> None:
    page.heading(heading).verdict(audit.verdict)
    page.figure(audit.figure(), "Bars are 95% intervals of the paired gain over the base model.")
    page.table(
        readable(audit.table), "Each gain is over the base model on the same questions, in points of MC1."
    )
    if not audit.categories.empty:
        caption = "By category. With this many intervals, expect about one in twenty to miss zero by chance."
        page.table(readable(audit.categories).rename(columns={"Check": "Category"}), caption)
    if audit.written is not None:
        add_written(page, audit.written)
    add_skipped(page, audit.skipped)


def add_skipped(page: Page, skipped: dict[str, str]) -> None:
    if skipped:
        page.table(pd.DataFrame(skipped.items(), columns=["Skipped", "Why"]))
