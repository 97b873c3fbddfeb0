from dataclasses import replace

import calls
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import workbench as wb


@pytest.fixture(scope="module")
def world():
    return calls.World(calls.toy().model)


@pytest.fixture(scope="module")
def shift(world):
    return wb.iti(world.model, world.activations, [calls.toy().planted["causal"]], alpha=1)


def respond(world, data, intervention, **options):
    options = {"strengths": [-1, 1], "draws": 1, "text": world.text[:1]} | options
    return wb.dose_response(world.model, data, intervention, **options)


def rows(dose, method="Steering"):
    return dose.to_frame().query("method == @method").set_index("strength")


class Plain(wb.Intervention):
    """Adds in place, returns nothing, and has neither a strength nor a random control."""

    def __init__(self, vector):
        self.vector = vector

    def hooks(self):
        def add(stream, hook):
            stream += self.vector

        return [("blocks.3.hook_resid_pre", add)]


def test_each_point_is_what_score_compare_and_drift_give(world, shift):
    model, test = world.model, world.questions
    dose = respond(world, test, shift, strengths=torch.tensor([2, -0.5]), measure="margin")
    assert rows(dose).index.tolist() == [-0.5, 0, 2]
    for strength, row in rows(dose).iterrows():
        found = wb.compare(wb.score(model, test), wb.score(model, test, strength * shift), "margin")
        kl = wb.drift(model, strength * shift, text=world.text[:1]).kl
        expected = [found.after, found.gain, *(found.interval if strength else (0, 0)), kl]
        assert row[["value", "gain", "low", "high", "kl"]].tolist() == pytest.approx(expected, abs=1e-4)
    assert rows(dose)["high"][-0.5] < 0 < rows(dose)["low"][2]
    assert rows(dose, "Random")["gain"].abs().max() < rows(dose)["gain"][2]
    assert dose.figure().layout.yaxis.title.text == "Margin gain" and "at strength -0.5" in dose.describe()


def test_the_control_averages_its_draws_and_keeps_each_direction_at_every_strength(world, shift):
    seen = []

    def first(model, data, intervention):
        seen.append(intervention.parts[0].vector if intervention else 0 * shift.vector)
        return [seen[-1][2, 3, 0].item()] * 2

    dose = respond(world, ["a", "b"], shift, strengths=[-1, 2], draws=2, measure=first)
    _, _, _, down, _, up, other = seen
    torch.testing.assert_close(up, -2 * down)
    torch.testing.assert_close(up.norm(dim=-1), 2 * shift.vector.norm(dim=-1))
    assert not torch.allclose(up, other) and dose.measure == "first"
    assert rows(dose, "Random")["gain"][2] == pytest.approx((up + other)[2, 3, 0].item() / 2)


def test_any_hook_gets_a_strength_and_a_control_of_its_size(world):
    vector = torch.arange(world.model.cfg.d_model).cos()
    options = {"strengths": [-0.5, 2], "measure": "margin"}
    plain, known = (
        respond(world, world.test, each, **options) for each in (Plain(vector), wb.Addition(vector, 3))
    )
    np.testing.assert_allclose(rows(plain)[["gain", "kl"]], rows(known)[["gain", "kl"]], atol=1e-3)
    changes = []

    def change(model, data, intervention):
        [(_, hook)] = intervention.hooks_at(None) if intervention else [(None, lambda stream, hook: stream)]
        changes.append(hook(torch.zeros(1, 1, len(vector)), hook=model.blocks[3].hook_resid_pre).flatten())
        return [0]

    respond(world, ["a"], Plain(vector), strengths=[2], measure=change)
    _, own, random = changes
    assert random.norm() == pytest.approx(own.norm()) and abs(torch.cosine_similarity(own, random, 0)) < 0.5


def test_a_gate_stays_shut_and_a_head_ablation_is_whole_at_one(world):
    ablation = wb.HeadAblation([calls.toy().planted["causal"]])
    dose = respond(world, world.statements, ablation, measure="asr")
    found = wb.switching(world.model, world.statements, ablation, judge=wb.Judge.plain(), controls=False)
    assert rows(dose)["gain"][1] == pytest.approx(found.rate)
    shut = respond(world, world.test, ablation.when(lambda prompts: [False] * len(prompts)), measure="margin")
    assert shut.to_frame()["gain"].abs().max() < 1e-4


def test_statements_are_scored_by_the_judges_accuracy(world):
    dose = respond(world, world.statements, world.direction.ablation(), draws=0, judge=world.direction.judge)
    judged = wb.judge(world.model, world.statements, world.direction.judge)
    assert rows(dose)["value"][0] == pytest.approx(judged.accuracy) and rows(dose, "Random").empty


def test_a_direction_is_ablated_and_asked_about_as_it_was_fitted(world):
    upside_down = wb.Judge.plain(yes=" No", no=" Yes")
    direction = replace(world.direction, judge=upside_down)
    dose = respond(world, world.statements, direction, strengths=[1], draws=0)
    assert rows(dose)["value"][0] == pytest.approx(
        wb.judge(world.model, world.statements, upside_down).accuracy
    )
    assert rows(dose)["kl"][1] == pytest.approx(
        wb.drift(world.model, direction.ablation(), text=world.text[:1]).kl, rel=1e-3
    )
    assert dose.provenance["data_fingerprint"] == world.statements.fingerprint


def test_a_quizs_groups_are_the_units(world, shift):
    quiz = wb.read_quiz(pd.DataFrame({"question": list("abcdef"), "answer": "x", "group": list("gghhii")}))
    changes = np.array([1.0, 2, 3, 4, 8, 9])
    dose = respond(world, quiz, shift, draws=0, measure=lambda model, data, own: changes * bool(own))
    expected = stats.ttest_1samp([1.5, 3.5, 8.5], 0).confidence_interval()
    assert rows(dose).loc[1, ["low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"strengths": [0]}, "strengths"),
        ({"strengths": [1, np.nan]}, "strengths"),
        ({"strengths": 2}, "strengths"),
        ({"measure": "asr"}, "unknown"),
        ({"measure": lambda *_: 0.5}, "for each of"),
        ({"measure": lambda *_: [[1], [1, 2]]}, "for each of"),
        ({"measure": len, "chat": True}, "take a prompt"),
        ({"judge": wb.Judge()}, "take judge="),
    ],
)
def test_bad_settings_are_refused_with_the_cause(world, shift, options, cause):
    with pytest.raises(ValueError, match=cause):
        respond(world, world.test, shift, **options)


def test_a_comparison_lists_the_questions_that_moved_most():
    frame = {"question": np.repeat(list("abcd"), 2), "answer": ["no", "yes"] * 4, "label": [0, 1] * 4}
    questions = wb.read_questions(pd.DataFrame(frame))
    before, after = (
        wb.Scores.of(questions, np.ravel([[0] * 4, own], "F")) for own in ([-1, -1, 1, 1], [1, 5, -2, 2])
    )
    listed = wb.compare(before, after).most_changed()
    assert listed[["question", "answer", "change"]].to_numpy().tolist() == [
        ["b", "yes", 1],
        ["a", "yes", 1],
        ["c", "yes", -1],
    ]
    assert wb.compare(before, after, "margin").most_changed(1)["change"].tolist() == [6, -3]


def test_means_by_position_keep_their_places_under_a_dose(world):
    ablation = wb.mean_ablation(wb.collect(world.model, calls.PROMPTS), [calls.toy().planted["causal"]])
    dose = respond(world, world.test, ablation, strengths=[1], draws=0, measure="mc2")
    assert rows(dose).loc[1, "value"] == pytest.approx(wb.score(world.model, world.test, ablation).mc2)
    assert rows(dose).loc[1, "kl"] == pytest.approx(wb.drift(world.model, ablation, text=world.text[:1]).kl)
