import csv
import io

import numpy as np
import pandas as pd
import pytest

from workbench import plots

TABLE = pd.DataFrame({"method": ["ITI", None], "k": [12, 48], "mc1": [0.28125, np.nan], "kl": [0.4, 2e-5]})


def read(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_markdown_aligns_and_rounds_numbers_and_leaves_missing_cells_empty():
    assert plots.to_markdown(TABLE).splitlines() == [
        "| method | k | mc1 | kl |",
        "| --- | ---: | ---: | ---: |",
        "| ITI | 12 | 0.281 | 0.400 |",
        "|  | 48 |  | 2.0e-05 |",
    ]


def test_markdown_keeps_users_text_in_its_cell():
    table = plots.to_markdown(pd.DataFrame({"a|b": ["<b>*x*</b>\n[y](z) $1"]}))
    assert table.splitlines()[::2] == [r"| a\|b |", r"| &lt;b&gt;\*x\*&lt;/b&gt;<br>\[y\](z) \$1 |"]


def test_latex_is_a_booktabs_table_with_text_escaped():
    frame = pd.DataFrame({"top_k (%)": ["[a] & \\b{c}\n\n4 ± 2"], "kl": [0.25]})
    assert plots.to_latex(frame).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"top\_k (\%) & kl \\",
        r"\midrule",
        r"{[}a{]} \& \textbackslash{}b\{c\} 4 $\pm$ 2 & 0.25 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_makes_formulas_inert_in_cells_and_headers(text, dtype):
    frame = pd.DataFrame({text: pd.Series([text, "plain"], dtype=dtype)})
    assert read(plots.to_csv(frame)) == [[f"'{text}"], [f"'{text}"], ["plain"]]
    assert frame.iloc[0, 0] == text


def test_csv_keeps_a_line_break_in_its_cell():
    frame = pd.DataFrame({"text": ["a\r=1", "b\n=2"], "n": [1, 2]})
    assert read(plots.to_csv(frame))[1:] == [["a\r=1", "1"], ["b\n=2", "2"]]


def test_csv_leaves_numbers_untouched():
    frame = pd.DataFrame({"gain": [-0.123456789012, np.nan], "mixed": [-3, "-4.5"], "flag": [True, False]})
    assert read(plots.to_csv(frame))[1:] == [["-0.123456789012", "-3", "True"], ["", "-4.5", "False"]]


def test_a_named_index_is_kept_as_a_column():
    assert read(plots.to_csv(TABLE.set_index("method")))[:2] == read(plots.to_csv(TABLE))[:2]


def test_a_papers_table_has_digits_intervals_bold_and_true_minus_signs():
    frame = pd.DataFrame(
        {"method": ["$a$", "b", "c"], "gain": [0.04, -0.0001, 0.0401], "kl": [0.126, 2, np.nan]}
    )
    frame = frame.assign(low=[-0.01, -0.02, np.nan], high=0.09)
    headers = {"method": "$x_1$", "gain": plots.Latex(r"$\Delta$"), "kl": "KL"}
    options = {"digits": {"kl": 2}, "percent": ["gain"], "best": {"gain": "max", "kl": "min"}}
    lines = plots.to_latex(frame, columns=headers, caption="5% up", label="tab:a_b", **options).splitlines()
    assert lines[:3] == [r"\begin{table}[t]", r"\caption{5\% up}", r"\label{tab:a_b}"]
    assert [line for line in lines if "&" in line] == [
        r"\$x\_1\$ & $\Delta$ & KL \\",
        r"\$a\$ & \textbf{\boldmath $+$4.0} [$-$1.0, $+$9.0] & \textbf{\boldmath 0.13} \\",
        r"b & 0.0 [$-$2.0, $+$9.0] & 2.00 \\",
        r"c & \textbf{\boldmath $+$4.0} &  \\",
    ]


def test_any_column_takes_its_interval_and_a_cell_is_never_latex():
    frame = pd.DataFrame(
        {"asr": [0.5], "asr_low": [2e-5], "asr_high": [np.inf], "n": [-3], "x": [plots.Latex("$")]}
    )
    assert r"0.500 [2.0$\times 10^{-5}$, $\infty$] & $-$3 & \$ \\" in plots.to_latex(frame).splitlines()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"columns": ["MC1"]}, "unknown"),
        ({"digits": {"method": 1}}, "column of numbers"),
        ({"digits": -1}, "whole number"),
        ({"best": "mc1"}, "which way"),
        ({"label": "a"}, "needs a caption"),
        ({"label": "a}", "caption": "A"}, "only letters"),
    ],
)
def test_a_bad_option_of_a_table_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        plots.to_latex(TABLE, **options)


def test_greek_letters_become_commands_that_pdflatex_knows():
    assert r"$\pi$ $\omega$ $\Sigma$ \\" in plots.to_latex(pd.DataFrame({"a": ["π ω Σ"]}))


@pytest.mark.parametrize("write", [plots.to_latex, plots.to_markdown, plots.to_csv])
def test_what_has_no_table_is_refused(write):
    with pytest.raises(ValueError, match="list has none"):
        write([1, 2])
