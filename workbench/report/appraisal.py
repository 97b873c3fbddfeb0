"""The page of `workbench steer`."""

import pandas as pd

from workbench.evaluate.arms import BASE
from workbench.evaluate.generations import side_by_side
from workbench.report.audit import add_skipped
from workbench.report.page import Page
from workbench.report.tables import described, percent, points
from workbench.report.terms import TERMS
from workbench.studies.appraisal import MARKS, STEERED, Appraisal

FIRST_REPLIES = 3


def readable(appraisal: Appraisal) -> pd.DataFrame:
    """The table in percent and points."""
    table = appraisal.table
    shown = table[["method", "setting"]].copy()
    if not appraisal.unchecked:
        shown[["answers kept", "kept with the trait"]] = table[["kept", "both"]].map(percent)
    shown[["trait", "on topic", "fluent", "all three"]] = table[MARKS].map(percent)
    name = "lead" if appraisal.unchecked else "both_lead"
    lead = table[name].mask(table["method"] == STEERED)
    shown["steering's lead"] = list(map(points, lead, table[f"{name}_low"], table[f"{name}_high"]))
    return shown.rename(columns=str.capitalize)


def appraisal_page(appraisal: Appraisal) -> Page:
    texts, record = appraisal.side_by_side(), appraisal.provenance
    wanted = record["settings"]["instruction"] or record["settings"]["trait"]
    page = Page("Steering what the model writes", f"{record['model']}: {wanted}", TERMS)
    headline, *others = appraisal.findings
    page.verdict(headline)
    replies = texts[["Prompt", BASE, STEERED]]
    page.table(replies[:FIRST_REPLIES], "Before and after, on the first prompts.")
    page.heading("Steering and its rivals").paragraph("\n".join(others))
    page.table(
        readable(appraisal),
        "In percent. Answers kept are of the quiz questions that the base model has right; the other "
        "columns are of the unseen prompts. Leads are in points, with 95% intervals: in answers kept with "
        "the trait, or where the quiz cannot check, in all three.",
    )
    caption = "Faint markers are the settings that were tried, on the replies that chose among them."
    page.figure(appraisal.figure(), f"The top right is best. {caption}")
    if appraisal.quiz is not None:
        marked = appraisal.quiz.assign(reply=appraisal.quiz["outcome"] + ": " + appraisal.quiz["reply"])
        page.heading("The quiz").table(side_by_side(marked, "question")[["Question", BASE, STEERED]])
    page.heading("Every reply").table(replies, "Greedy replies. The scorers are small models, so read these.")
    page.heading("What the rivals wrote").table(texts.drop(columns=[BASE, STEERED]))
    add_skipped(page, appraisal.skipped)
    return page.heading("Settings").settings(described(record))
