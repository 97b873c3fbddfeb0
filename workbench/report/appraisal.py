"""The page of `workbench steer`."""

import pandas as pd

from workbench.report.audit import add_skipped
from workbench.report.page import Page
from workbench.report.tables import described, percent, points
from workbench.report.terms import TERMS
from workbench.studies.appraise import BASE, KNOWN, PROMPTED, STEERED, Appraisal

FIRST_REPLIES = 3


def readable(appraisal: Appraisal) -> pd.DataFrame:
    """The table in percent and points."""
    table = appraisal.table
    shown = table[["method", "setting"]].join(table[["trait", "answers", "fluent", "success"]].map(percent))
    leads = map(points, table["lead"].mask(table["method"] == STEERED), table["lead_low"], table["lead_high"])
    shown["steering's lead"] = list(leads)
    shown["known answers"] = [f"{share * len(KNOWN):g} of {len(KNOWN)}" for share in table["correct"]]
    return shown.rename(columns=str.capitalize)


def appraisal_page(appraisal: Appraisal) -> Page:
    texts, record = appraisal.side_by_side(), appraisal.provenance
    wanted = record["settings"]["instruction"] or record["settings"]["trait"]
    page = Page("Steering what the model writes", f"{record['model']}: {wanted}", TERMS)
    success = appraisal.table.set_index("method")["success"].map("{:.0%}".format)
    asking = f"Just asking for it gives {success[PROMPTED]}" if PROMPTED in success else "No prompt was tried"
    page.verdict(
        f"Steered, the model writes as wanted and still answers on {success[STEERED]} of "
        f"{len(texts)} new prompts, against {success[BASE]} before. {asking}."
    )
    replies = texts[["Prompt", BASE, STEERED]]
    page.table(replies[:FIRST_REPLIES], "Before and after, on the first prompts.")
    page.heading("Steering and its rivals").paragraph(appraisal.verdict)
    page.table(
        readable(appraisal),
        "Percent of the unseen prompts. A reply answers if its own prompt is the nearest to it in meaning, "
        "and succeeds if it has the trait, answers and is fluent. Leads are in points, with 95% intervals.",
    )
    caption = "Faint markers are the settings that were tried, on the prompts that chose among them."
    page.figure(appraisal.figure(), f"The top right is best. {caption}")
    page.heading("Every reply").table(replies, "Greedy replies. The scorers are small models, so read these.")
    page.heading("What the rivals wrote").table(texts.drop(columns=[BASE, STEERED]))
    add_skipped(page, appraisal.skipped)
    return page.heading("Settings").settings(described(record))
