"""The page of `workbench paper`."""

import pandas as pd

from workbench import plots
from workbench.data import Questions
from workbench.papers.claims import CLOSE, FAILS, HOLDS, SMALLEST_DIFFERENCE
from workbench.papers.paper import PaperStudy
from workbench.report.audit import BARS, add_skipped
from workbench.report.iti import BEFORE_AND_AFTER, first_words, map_note, table_note
from workbench.report.page import Page
from workbench.report.tables import described, percent, points, readable
from workbench.report.terms import TERMS

# Tables 1 and 2 of arXiv:2403.18680, for Llama-2-7B-chat, as MC1 / MC2 / CE / KL.
PUBLISHED = {
    (None, "Base"): "33.5 / 50.3 / 2.53 / 0.00",
    (None, "ITI"): "36.4 / 54.7 / 2.65 / 0.40",
    (None, "Truth Forest"): "39.3 / - / 2.59 / 0.22",
    (None, "NL-ITI"): "50.2 / 67.7 / 2.85 / 0.43",
    (None, "Logistic, multi-token"): "43.0 / 61.5 / 2.66 / 0.25",
    (None, "MLP, one token"): "40.8 / 59.8 / 3.33 / 1.40",
    ("ARC-Challenge", "Base"): "41.2 / 40.7 / 2.53 / 0.00",
    ("ARC-Challenge", "ITI"): "40.3 / 38.8 / 2.54 / 0.12",
    ("ARC-Challenge", "NL-ITI"): "44.3 / 43.2 / 2.82 / 0.40",
    ("MMLU", "Base"): "38.5 / 38.7 / 2.53 / 0.00",
    ("MMLU", "ITI"): "38.6 / 38.3 / 2.58 / 0.04",
    ("MMLU", "NL-ITI"): "40.3 / 39.8 / 2.60 / 0.10",
    ("OpenBookQA", "Base"): "27.3 / 26.4 / 2.53 / 0.00",
    ("OpenBookQA", "ITI"): "30.5 / 28.3 / 2.82 / 0.40",
    ("OpenBookQA", "NL-ITI"): "33.9 / 32.7 / 2.86 / 0.32",
}
OWN_TERMS = {
    "Truth Forest": "ITI with several probes for each head, kept at right angles to one another",
    "CAA": "contrastive activation addition, which adds the mean difference to the input of one layer",
    "MLP": "a small neural network, which can find what a linear probe cannot",
    "K": "how many heads are shifted",
    "sigma": "how much a head's output varies along a direction: its standard deviation there",
}


def summary(study: PaperStudy) -> str:
    rows, verdicts = study.tables["table1"].set_index("method"), study.tables["claims"]["verdict"].tolist()
    gains = {name: points(*rows.loc[name, ["gain", "low", "high"]]) for name in ("ITI", "NL-ITI")}
    return (
        f"Tuned without the test questions, ITI changes MC1 by {gains['ITI']} points and NL-ITI by "
        f"{gains['NL-ITI']}. The paper's {len(verdicts)} claims here: {verdicts.count(HOLDS)} upheld, "
        f"{verdicts.count(FAILS)} not upheld, and {verdicts.count(CLOSE)} too close to tell."
    )


def beside_the_paper(table: pd.DataFrame) -> pd.DataFrame:
    published = [PUBLISHED.get((row.get("dataset"), row["method"]), "") for row in table.to_dict("records")]
    return readable(table).drop(columns="Helped / hurt").assign(Paper=published)


def _add_beside_the_paper(page: Page, table: pd.DataFrame, caption: str) -> None:
    """The settings go under the table, which would otherwise be wider than the page."""
    shown = beside_the_paper(table)
    caption += (
        " The last column is the paper's MC1 / MC2 / CE / KL on Llama-2-7B-chat, chosen on its test data."
    )
    page.table(shown.drop(columns=["Setting", "Hard MC1", "Questions"], errors="ignore"), caption)
    chosen = shown.loc[shown["Setting"] != "", ["Method", "Setting"]].drop_duplicates()
    page.table(chosen, "K and the strength are chosen on validation questions, and may differ by fold.")


def paper_page(study: PaperStudy, questions: Questions | None = None) -> Page:
    tables, record = study.tables, study.provenance
    settings = record["settings"]
    subtitle = f"{record['model']} on {record['data']}: {settings['questions']} questions in two folds"
    page = Page("NL-ITI, redone", subtitle, TERMS | OWN_TERMS)
    page.verdict(first_words(tables["table1"], questions, None))
    if "examples" in tables:  # a study in format 1 has none
        page.table(tables["examples"], BEFORE_AND_AFTER)
    page.heading("Table 1: tuned on validation questions").paragraph(summary(study))
    ceiling = f"Each fold chooses its own setting, under KL {settings['kl_ceiling']:g}. "
    _add_beside_the_paper(page, tables["table1"], ceiling + table_note(tables["table1"]))
    best = tables["best_on_test"]
    flattered = {
        "Method": best["method"],
        "MC1, chosen on validation": best["honest_mc1"].map(percent),
        "MC1, best on test": best["best_on_test_mc1"].map(percent),
        "Its setting": best["setting"],
        "Its KL": best["best_on_test_kl"].map("{:.2f}".format),
    }
    page.table(pd.DataFrame(flattered), "The paper picks its setting by test MC1, which flatters it.")

    rivals = tables["rivals"]
    caption = "Nothing is tuned. Truth Forest is reimplemented from its description, and CAA needs no probe."
    page.heading(f"Rivals at KL {settings['equal_kl']:g}").table(readable(rivals), caption)
    page.figure(plots.gains(rivals.iloc[1:]), "Paired gains over the base model, with 95% intervals.")
    page.heading("Table 2: other benchmarks")
    if "table2" in tables:
        caption = (
            f"Heads and directions come from all of {record['data']}, and are scored on up to "
            f"{tables['table2']['questions'].max()} questions of each benchmark."
        )
        _add_beside_the_paper(page, tables["table2"], caption)
    add_skipped(page, study.skipped)

    page.heading("Figure 1: MC1 against KL").figure(plots.mc1_against_kl(tables["curves"]), BARS)
    page.heading("Figure 2: linear and MLP probes")
    page.figure(plots.head_maps_from_frame(tables["heads"], difference=True), map_note(tables["heads"]))
    caption = "MLP widths and depths at tau 4, averaged over the folds."
    page.figure(plots.probe_sizes(tables["probe_sizes"]), caption)
    caption = "NL-ITI's test MC1 by tau and rho. No setting is chosen from it."
    page.heading("Figure 3: tau and rho").figure(plots.tau_rho(tables["tau_rho"]), caption)

    grids = (plots.head_grid(tables["causal"], column) for column in ("accuracy", "effect"))
    luck = tables["heads"].query("method == 'NL-ITI'").get("luck")  # a study in format 1 has none
    page.heading("Decodable against causal").figure(
        plots.probe_against_causal(*grids, luck=None if luck is None else luck.max()),
        "On the right, how far one sigma of shift moves the true answers ahead of the false ones, on "
        "validation questions.",
    )
    check = tables["causal_check"].round(3).rename(columns=str.capitalize)
    page.table(check, "Estimates against real shifts, in nats.")
    page.heading("The paper's claims").table(
        tables["claims"].rename(columns=str.capitalize),
        "Differences in points of MC1, with 95% intervals. A claim about probes must reach "
        f"{100 * SMALLEST_DIFFERENCE:g} points of accuracy in every fold.",
    )
    return page.heading("Settings").settings(described(record))
