from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.studies import study as study_module
from workbench.studies.fitting import Fitted
from workbench.studies.folds import Folds
from workbench.studies.named import ITI
from workbench.studies.study import Study, items_of
from workbench.studies.sweep import tune

TEXT = [text[:150] for text in wb.read_text("prose")[:4]]
QUESTIONS = wb.read_questions("myths")[:20]


def sweep(questions=QUESTIONS, **options):
    return wb.sweep(tiny.model(), questions, **{"k": [2, 4], "kl": [0.01, 0.05], "text": TEXT} | options)


def test_only_the_cell_that_is_best_on_validation_is_tested():
    table = sweep()
    assert len(table) == 8
    assert table.index[table.chosen].tolist() == table.groupby("fold").validation_soft_mc1.idxmax().tolist()
    assert table.test_mc1.notna().tolist() == table.chosen.tolist()
    for (_, test), shift, mc2 in zip(
        QUESTIONS.folds(), table.attrs["shifts"], table.test_mc2.dropna(), strict=True
    ):
        assert wb.score(tiny.model(), test, shift).mc2 == pytest.approx(mc2, abs=1e-5)


def test_garbage_in_the_test_fold_changes_no_choice_and_no_vector():
    frame = QUESTIONS.to_frame()
    in_test = frame.id.isin(QUESTIONS.folds()[0][1].ids)
    frame.loc[in_test, "answer"] = [f"garbage {n * 7919}" for n in range(in_test.sum())]
    frame.loc[in_test, "question"] = "zzz " + frame.id[in_test].str[:5]
    clean, dirty = (
        sweep(probe=["logistic", "mlp"]),
        sweep(replace(QUESTIONS, frame=frame), probe=["logistic", "mlp"]),
    )
    first_fold = [table[table.fold == 1].filter(regex="^(?!test_)") for table in (clean, dirty)]
    assert first_fold[0].to_dict() == first_fold[1].to_dict()
    assert torch.equal(clean.attrs["shifts"][0].vector, dirty.attrs["shifts"][0].vector)
    assert not torch.equal(clean.attrs["shifts"][1].vector, dirty.attrs["shifts"][1].vector)


def test_a_wrecking_strength_is_flagged_and_never_chosen():
    toy = wb.toy()
    table = wb.sweep(toy.model, toy.questions.sample(80), k=2, alpha=[0.5, 200], text=toy.text[:4])
    assert table.damaged.tolist() == (table.alpha == 200).tolist()
    assert table.chosen.tolist() == (table.alpha == 0.5).tolist()
    assert "DAMAGED" in repr(wb.drift(toy.model, table.attrs["shifts"][0] * 400, text=toy.text[:2]))


def test_a_killed_sweep_resumes_to_the_same_table_without_redoing_cells(tmp_path, monkeypatch):
    scores_under, scored = study_module.scores_under, []

    def counting(model, questions, variants, prompt):
        if len(scored) == kill_after:
            raise KeyboardInterrupt
        scored.append(len(variants))
        return scores_under(model, questions, variants, prompt)

    monkeypatch.setattr(study_module, "scores_under", counting)
    kill_after = None
    whole, needed = sweep(), sum(scored)
    scored.clear()
    kill_after = 2
    with pytest.raises(KeyboardInterrupt):
        sweep(folder=tmp_path)
    kill_after = None
    assert sweep(folder=tmp_path).to_json() == whole.to_json()
    assert sum(scored) == needed


def test_resuming_with_other_settings_or_data_is_refused_and_loses_nothing(tmp_path):
    sweep(k=2, kl=0.01, folder=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=r"other settings or data \(grid\)"):
        sweep(k=3, kl=0.01, folder=tmp_path)
    with pytest.raises(ValueError, match=r"other settings or data \(data\)"):
        sweep(QUESTIONS[:19], k=2, kl=0.01, folder=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"k": []}, "empty"),
        ({"k": [2, 25]}, "24 heads"),
        ({"kl": [0.1, -0.1]}, "above 0"),
        ({"kl": None, "alpha": [-1]}, "above 0"),
        ({"alpha": [1]}, "either kl or alpha"),
        ({"kl": [2.0]}, "ceiling"),
        ({"tau": [0]}, "tau"),
        ({"probe": "tree"}, "unknown"),
        ({"method": "magic"}, "unknown"),
        ({"depth": [1]}, "no 'depth'"),
        ({"start": "first"}, "position rule"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(grid, cause, tmp_path, monkeypatch):
    monkeypatch.delattr("workbench.studies.readings.collect_into")
    with pytest.raises(ValueError, match=cause):
        sweep(folder=tmp_path / "out", **grid)
    assert not (tmp_path / "out").exists()


def test_on_noise_the_tuned_gain_covers_zero_about_95_times_in_100(monkeypatch):
    """The real tuning and testing, on a stand-in model where each shift adds its own noise."""
    rows = [(f"q{q}", f"a{a}", int(a == 0)) for q in range(100) for a in range(2)]
    questions = wb.read_questions(pd.DataFrame(rows, columns=["question", "answer", "label"]))
    pairs, cells = questions.folds(), ITI.but(kl=0.1).grid(k=range(1, 7))
    place = {
        pair: row for row, pair in enumerate(zip(questions.frame.id, questions.frame.answer, strict=True))
    }

    def fit(study, cells):
        records = [{"settings": {"kl": 0.1, "alpha": 1.0, "k": cell.values["k"]}} for _, cell in cells]
        return [Fitted(wb.HeadShift(torch.ones(1, 1, 1), provenance=record), 0.1) for record in records]

    def measure(self, asked, shifts, prompt):
        own = [place[pair] for pair in zip(asked.frame.id, asked.frame.answer, strict=True)]
        added = [noise[shift.provenance["settings"]["k"], own] if shift else 0 for shift in shifts]
        return [items_of(wb.Scores.of(asked, noise[0, own] + each)) for each in added]

    monkeypatch.setattr("workbench.studies.sweep.fit", fit)
    monkeypatch.setattr("workbench.studies.folds.fit", fit)
    monkeypatch.setattr(Study, "measure", measure)
    monkeypatch.setattr(Study, "drifts", lambda *args: [])
    covered, rng = [], np.random.default_rng(0)
    for _ in range(100):
        noise, folds = rng.normal(size=(7, 200)), Folds(Study(tiny.model(), TEXT, TEXT), pairs)
        tuned = folds.run(tune(folds, {"ITI": cells}, 0.43).chosen, drift=False)["ITI"]
        covered.append(not tuned.over(folds.base).clear)
    assert 0.89 <= np.mean(covered) < 1


def test_caas_layer_is_swept_and_each_cell_equals_the_method_called_alone():
    table = wb.sweep(tiny.model(), QUESTIONS, method="caa", layer=[1, -1], alpha=0.2, text=TEXT, kl_ceiling=5)
    assert table.layer.tolist() == [1, 2, 1, 2]
    train, validation = QUESTIONS.folds()[0][0].split(0.8)
    alone = [
        wb.score(tiny.model(), validation, wb.caa(tiny.model(), train, layer=n, alpha=0.2)).mc2
        for n in (1, 2)
    ]
    assert table.validation_mc2[:2].tolist() == pytest.approx(alone, abs=1e-5)


def test_the_learned_shift_is_swept_over_its_recipe():
    table = wb.sweep(tiny.model(), QUESTIONS[:10], method="learned", kl=0.05, step=[0.08], text=TEXT[:2])
    assert table.step.tolist() == [0.08, 0.08]
    assert [shift.provenance["settings"]["method"] for shift in table.attrs["shifts"]] == ["learn_shift"] * 2
    with pytest.raises(ValueError, match="give kl, not alpha"):
        wb.sweep(tiny.model(), QUESTIONS, method="learned", alpha=1)


def test_a_setting_that_a_method_does_not_have_is_never_shown_as_tried():
    with pytest.warns(UserWarning, match="has no tau or rho"):
        table = sweep(method="truth_forest", k=2, kl=0.01, tau=[1, 2], rho=[1, 2])
    assert len(table) == 2
    assert not {"tau", "rho"} & set(table)
    with pytest.raises(ValueError, match="caa has no 'k'"):
        sweep(method=wb.caa)


def test_a_name_and_its_function_give_one_table():
    named, function = sweep(k=2, rho=[1, 2]), sweep(k=2, rho=[1, 2], method=wb.fit_iti)
    assert named.drop(columns="method").equals(function.drop(columns="method"))


def test_to_frame_is_a_plain_copy():
    table = sweep(k=2, kl=0.01)
    frame = table.to_frame()
    assert type(frame) is pd.DataFrame and not frame.attrs
    assert frame.to_json() == table.to_json() and frame.dtypes.equals(table.dtypes)


@pytest.mark.parametrize("count", [1, 2])
def test_a_single_hard_question_gets_no_columns(count):
    folds = Folds(Study(tiny.model(), TEXT, TEXT), QUESTIONS.folds())
    folds.hard = QUESTIONS.ids[:count]
    assert ("hard_gain" in folds.row(folds.base)) == (count == 2)
