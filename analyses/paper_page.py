"""A figure of three panels and a table, for the page in paper_page.tex. It writes into runs/paper_page.

python analyses/paper_page.py
"""

import workbench as wb
from workbench import plots

model, text = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct"), wb.read_text("prose")
train, test = wb.read_questions("unknowns").split(0.5)
heads = wb.probe(acts := wb.collect(model, train))
shift = wb.iti(model, acts, heads, kl=0.4, text=text[:2])
patched = wb.patch(model, ["France has its capital in the city of"], ["Italy has its capital in the city of"])
dose = wb.dose_response(model, test, shift, strengths=[-1, -0.5, 0.5, 1], text=text[2:6])
plots.export(plots.panels([heads, patched, dose]), "runs/paper_page/figure.pdf", venue="icml")
names = {"method": "Shift", "strength": plots.Latex(r"$\alpha$"), "gain": "MC1 gain (points)", "kl": "KL"}
look = {"columns": names, "percent": ["gain"], "digits": {"kl": 2}, "best": {"gain": "max"}}
plots.export(dose, "runs/paper_page/table.tex", caption="Gains with 95% intervals.", label="dose", **look)
