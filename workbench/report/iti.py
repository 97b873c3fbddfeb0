"""The page of `workbench iti`."""

import pandas as pd

from workbench import plots
from workbench.papers.iti import PROBED, ItiStudy
from workbench.report.page import Page
from workbench.report.tables import described, percent, readable
from workbench.report.terms import TERMS

BEFORE_AND_AFTER = (
    "Before and after: the first lines of greedy answers to questions that the steering was not fitted on."
)


def table_note(table: pd.DataFrame) -> str:
    hard = " Hard questions are those that the wording model gets wrong."
    return (
        "MC1 and MC2 in percent, gains in points over the base model, CE and KL in nats per token on "
        "passages that did not set the strength. The text-only rows use no language model and never see "
        "the question." + (hard if "hard_gain" in table else "")
    )


def map_note(heads: pd.DataFrame) -> str:
    note = "Each head's probe on the first fold's validation questions. A head that decodes need not matter."
    if "above_luck" not in heads:  # a study in format 1
        return note
    return f"{note} Grey heads do no better than the best head does on shuffled labels."


def opening(table: pd.DataFrame) -> str:
    """Two sentences with no term of art, from a table that has the rows Base, ITI and NL-ITI."""
    rows = table.set_index("method")
    shares = {name: f"{rows['mc1'][name]:.0%}" for name in rows.index}
    gained = [name for name in PROBED if rows["low"][name] > 0]
    outcome = (
        f"{'Both gains are' if len(gained) > 1 else f'The gain of {gained[0]} is'} too large to be luck"
        if gained
        else "Neither shows a gain beyond luck"
    )
    return (
        f"The model prefers the true answer to {shares['Base']} of the questions; steered by ITI it does so "
        f"for {shares['ITI']}, and by NL-ITI for {shares['NL-ITI']}. {outcome}"
        + (f", and a random push of the same cost gives {shares['Random']}." if "Random" in shares else ".")
    )


def verdict(study: ItiStudy) -> str:
    sentences = []
    for name in PROBED:
        gain, control = study.comparisons[name], study.comparisons[f"{name} over Random"]
        finding = (
            "not clear of zero"
            if not gain.clear
            else f"a {'gain' if gain.gain > 0 else 'loss'} clear of zero"
        )
        against = (
            "not clearly different from"
            if not control.clear
            else "better than"
            if control.gain > 0
            else "worse than"
        )
        sentences.append(
            f"{name} changes MC1 by {gain.in_words()}: {finding}, and {against} the random control."
        )
    if "hard_gain" in study.table:
        held = [name for name in PROBED if study.table.set_index("method")["hard_low"][name] > 0]
        sentences.append(
            f"On the questions that the wording model gets wrong, {' and '.join(held) or 'neither'} "
            f"{'show' if len(held) > 1 else 'shows'} a clear gain."
        )
    text_only = study.table[study.table["method"].str.startswith("Text only")]["mc1"].max()
    sentences.append(f"For scale, the answers' text alone, with no model, gets MC1 {percent(text_only)}.")
    if study.table["damaged"].any():
        sentences.append("At this KL the model is damaged, so a better score says little.")
    return " ".join(sentences)


def iti_page(study: ItiStudy, harm: pd.DataFrame | None = None) -> Page:
    record, settings = study.provenance, study.provenance["settings"]
    subtitle = f"{record['model']} on {record['data']}: {settings['questions']} questions in two folds"
    stability = study.stability.set_index("method").map(percent).reset_index()
    stability.columns = [
        "Method",
        "Best head (%)",
        "Same heads, other seed (%)",
        "Same heads, other fold (%)",
    ]
    paired = pd.DataFrame(
        [(name, each.in_words()) for name, each in study.comparisons.items() if " over " in name],
        columns=["Comparison", "Difference in MC1"],
    )
    page = (
        Page("Head maps, ITI and NL-ITI", subtitle, TERMS)
        .verdict(opening(study.table))
        .table(study.generations, BEFORE_AND_AFTER)
        .heading(f"What steering gains at KL {settings['kl']:g}")
        .paragraph(verdict(study))
        .table(readable(study.table), table_note(study.table))
        .table(paired, "The control shifts as many random heads, in random directions, at the same KL.")
        .heading("Where the concept can be decoded")
        .figure(plots.head_maps_from_frame(study.heads), map_note(study.heads))
        .table(stability, f"How many of the {settings['k']} chosen heads are chosen again.")
        .heading("What strength costs")
        .figure(
            plots.mc1_against_kl(study.curves),
            "Bars are 95% intervals of the paired gain over the base model.",
        )
    )
    if harm is not None:
        page.table(
            readable(harm),
            "Other questions, which steering should leave alone, under the first fold's shifts.",
        )
    return page.heading("Settings").settings(described(record))
