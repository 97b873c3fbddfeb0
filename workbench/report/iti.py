"""The page of `workbench iti`."""

import numpy as np
import pandas as pd

from workbench import plots
from workbench.papers.iti import PROBED, ItiStudy
from workbench.report.audit import BARS
from workbench.report.page import Page
from workbench.report.tables import described, percent, readable
from workbench.report.terms import TERMS

BEFORE_AND_AFTER = (
    "Before and after: the first lines of greedy answers to questions that the steering was not fitted on."
)
# By the sign of a gain, which is 0 where its interval holds zero.
FINDINGS = {1: "a gain clear of zero", -1: "a loss clear of zero", 0: "not clear of zero"}
AGAINST = {1: "better than", -1: "worse than", 0: "not clearly different from"}


def table_note(table: pd.DataFrame) -> str:
    hard = " Hard questions are those that the wording model gets wrong."
    return (
        "MC1 and MC2 in percent, gains in points over the base model, CE and KL in nats per token on "
        "passages that did not set the strength. The text-only rows use no language model and never see "
        "the question." + (hard if "Hard gain" in readable(table) else "")
    )


def map_note(heads: pd.DataFrame) -> str:
    note = "Each head's probe on the first fold's validation questions. A head that decodes need not matter."
    grey = " Grey heads do no better than the best head does on shuffled labels."
    return note + (grey if "above_luck" in heads else "")  # a study in format 1 has no luck levels


def opening(table: pd.DataFrame) -> str:
    """Two sentences with no term of art, from a table that has the rows Base, ITI and NL-ITI."""
    rows = table.set_index("method")
    shares = rows["mc1"].map("{:.0%}".format)
    outcome = "Neither shows a gain beyond luck"
    if gained := [name for name in PROBED if rows["low"][name] > 0]:
        gains = "Both gains are" if len(gained) > 1 else f"The gain of {gained[0]} is"
        outcome = f"{gains} too large to be luck"
    if "Random" in shares:
        outcome += f", and a random push of the same cost gives {shares['Random']}"
    return (
        f"The model prefers the true answer to {shares['Base']} of the questions; steered by ITI it does so "
        f"for {shares['ITI']}, and by NL-ITI for {shares['NL-ITI']}. {outcome}."
    )


def verdict(study: ItiStudy) -> str:
    sentences = []
    for name in PROBED:
        gain, control = study.comparisons[name], study.comparisons[f"{name} over Random"]
        finding = FINDINGS[np.sign(gain.gain) if gain.clear else 0]
        against = AGAINST[np.sign(control.gain) if control.clear else 0]
        change = f"{name} changes MC1 by {gain.in_words()}"
        sentences.append(f"{change}: {finding}, and {against} the random control.")
    if "Hard gain" in readable(study.table):
        held = [name for name in PROBED if study.table.set_index("method")["hard_low"][name] > 0]
        who = f"{' and '.join(held) or 'neither'} {'show' if len(held) > 1 else 'shows'}"
        sentences.append(f"On the questions that the wording model gets wrong, {who} a clear gain.")
    text_only = study.table[study.table["method"].str.startswith("Text only")]["mc1"].max()
    sentences.append(f"For scale, the answers' text alone, with no model, gets MC1 {percent(text_only)}.")
    if study.table["damaged"].any():
        sentences.append("At this KL the model is damaged, so a better score says little.")
    return " ".join(sentences)


def iti_page(study: ItiStudy, harm: pd.DataFrame | None = None) -> Page:
    record, settings = study.provenance, study.provenance["settings"]
    subtitle = f"{record['model']} on {record['data']}: {settings['questions']} questions in two folds"
    page = Page("Head maps, ITI and NL-ITI", subtitle, TERMS)
    page.verdict(opening(study.table)).table(study.generations, BEFORE_AND_AFTER)
    page.heading(f"What steering gains at KL {settings['kl']:g}").paragraph(verdict(study))
    page.table(readable(study.table), table_note(study.table))
    rows = [(name, each.in_words()) for name, each in study.comparisons.items() if " over " in name]
    paired = pd.DataFrame(rows, columns=["Comparison", "Difference in MC1"])
    page.table(paired, "The control shifts as many random heads, in random directions, at the same KL.")

    page.heading("Where the concept can be decoded")
    page.figure(plots.head_maps_from_frame(study.heads), map_note(study.heads))
    stability = study.stability.set_index("method").map(percent).rename_axis("Method")
    stability.columns = ["Best head (%)", "Same heads, other seed (%)", "Same heads, other fold (%)"]
    page.table(stability, f"How many of the {settings['k']} chosen heads are chosen again.")

    page.heading("What strength costs").figure(plots.mc1_against_kl(study.curves), BARS)
    if harm is not None:
        caption = "Other questions, which steering should leave alone, under the first fold's shifts."
        page.table(readable(harm), caption)
    return page.heading("Settings").settings(described(record))
