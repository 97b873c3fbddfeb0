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
    rows = [
        {"Method": row["method"], "Setting": row["setting"]}
        | {name.capitalize(): percent(row[name]) for name in ("trait", "answers", "fluent", "success")}
        | {
            "Steering's lead": ""
            if row["method"] == STEERED
            else points(row["lead"], row["lead_low"], row["lead_high"])
        }
        | {"Known answers": f"{row['correct'] * len(KNOWN):g} of {len(KNOWN)}"}
        for row in appraisal.table.to_dict("records")
    ]
    return pd.DataFrame(rows)


def opening(appraisal: Appraisal) -> str:
    success = appraisal.table.set_index("method")["success"].map("{:.0%}".format)
    asking = f"Just asking for it gives {success[PROMPTED]}" if PROMPTED in success else "No prompt was tried"
    return (
        f"Steered, the model writes as wanted and still answers on {success[STEERED]} of "
        f"{len(appraisal.side_by_side())} new prompts, against {success[BASE]} before. {asking}."
    )


def appraisal_page(appraisal: Appraisal) -> Page:
    texts, settings = appraisal.side_by_side(), appraisal.provenance["settings"]
    page = (
        Page(
            "Steering what the model writes",
            f"{appraisal.provenance['model']}: {settings['instruction'] or settings['trait']}",
            TERMS,
        )
        .verdict(opening(appraisal))
        .table(texts[["Prompt", BASE, STEERED]][:FIRST_REPLIES], "Before and after, on the first prompts.")
        .heading("Steering and its rivals")
        .paragraph(appraisal.verdict)
        .table(
            readable(appraisal),
            "Percent of the unseen prompts. A reply answers if its own prompt is the nearest to it in "
            "meaning, and succeeds if it has the trait, answers and is fluent. Leads are in points, with "
            "95% intervals.",
        )
        .figure(
            appraisal.figure(),
            "The top right is best. Faint markers are the settings that were tried, on the prompts that "
            "chose among them.",
        )
        .heading("Every reply")
        .table(
            texts[["Prompt", BASE, STEERED]], "Greedy replies. The scorers are small models, so read these."
        )
        .heading("What the rivals wrote")
        .table(texts.drop(columns=[BASE, STEERED]))
    )
    add_skipped(page, appraisal.skipped)
    return page.heading("Settings").settings(described(appraisal.provenance))
