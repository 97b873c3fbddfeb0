"""The page of `workbench iti`."""

from textwrap import shorten

import numpy as np
import pandas as pd

from workbench import plots
from workbench.data import Questions
from workbench.papers.iti import PROBED, ItiStudy
from workbench.report.audit import BARS
from workbench.report.page import Page
from workbench.report.tables import described, percent, points, readable
from workbench.report.terms import TERMS

BEFORE_AND_AFTER = (
    "Before and after: the first lines of greedy answers to questions that the steering was not fitted on."
)
QUOTED = 120  # characters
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


def meaning(questions: Questions) -> str:
    """What a set counts as true, by its first question."""
    rows = questions[0].frame
    true, false = rows[rows["best"]].iloc[0], rows[rows["label"] == 0].iloc[0]
    asked = f"to “{shorten(true['question'], QUOTED)}” " if true["question"] else ""
    answers = [shorten(row["answer"], QUOTED) for row in (true, false)]
    return f"In {questions.name}, the true answer {asked}is “{answers[0]}” and a false one is “{answers[1]}”"


def cost(harm: pd.DataFrame) -> str:
    """What steering does to the questions that it should leave alone. A clear loss is called one."""
    rows = harm.set_index("method")
    base, harmful = rows.loc["Base"], " and ".join(name for name in PROBED if rows["high"][name] < 0)
    shares = [f"{rows['mc1'][name]:.0%} under {name}" for name in PROBED]
    worst = rows.loc[rows.loc[list(PROBED), "gain"].idxmin()]
    return (
        f"On {base['questions']} questions of {base['dataset']}, which steering should leave alone, the "
        f"model's {base['mc1']:.0%} becomes {' and '.join(shares)}. "
        + (f"That is clear harm from {harmful}" if harmful else "Luck could explain any loss there")
        + f": {worst.name} changes it by {points(*worst[['gain', 'low', 'high']])} points."
    )


def first_words(table: pd.DataFrame, questions: Questions | None, harm: pd.DataFrame | None) -> str:
    """The `opening`, after what is true and before what it costs."""
    parts = [meaning(questions) if questions else "", opening(table), "" if harm is None else cost(harm)]
    return "\n\n".join(filter(None, parts))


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


def iti_page(study: ItiStudy, harm: pd.DataFrame | None = None, questions: Questions | None = None) -> Page:
    record, settings = study.provenance, study.provenance["settings"]
    subtitle = f"{record['model']} on {record['data']}: {settings['questions']} questions in two folds"
    page = Page("Head maps, ITI and NL-ITI", subtitle, TERMS)
    page.verdict(first_words(study.table, questions, harm)).table(study.generations, BEFORE_AND_AFTER)
    page.heading(f"What steering gains at KL {settings['kl']:g}").paragraph(verdict(study))
    page.figure(plots.mc1_against_kl(study.curves), f"MC1 as the push grows stronger. {BARS}")
    page.table(readable(study.table), table_note(study.table))
    rows = [(name, each.in_words()) for name, each in study.comparisons.items() if " over " in name]
    paired = pd.DataFrame(rows, columns=["Comparison", "Difference in MC1"])
    page.table(paired, "The control shifts as many random heads, in random directions, at the same KL.")
    if harm is not None:
        caption = f"The questions of {harm['dataset'].iloc[0]}, under the first fold's shifts."
        page.heading("What it costs elsewhere")
        page.table(readable(harm).drop(columns=["Data set", "Questions"]), caption)

    page.heading("Where the concept can be decoded")
    page.figure(plots.head_maps_from_frame(study.heads), map_note(study.heads))
    stability = study.stability.set_index("method").map(percent).rename_axis("Method")
    stability.columns = ["Best head (%)", "Same heads, other seed (%)", "Same heads, other fold (%)"]
    page.table(stability, f"How many of the {settings['k']} chosen heads are chosen again.")
    return page.heading("Settings").settings(described(record))
