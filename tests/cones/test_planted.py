"""Judging, DIM, cones and verdicts on the toy model, where the answer is known."""

import math
from dataclasses import replace

import pytest
import tiny
import torch

import workbench as wb
from workbench.data.splits import digest
from workbench.evaluate.judging import best_threshold, read_reply
from workbench.evaluate.retention import split_instructions
from workbench.model.identity import provenance
from workbench.planted.toy_weights import BELIEF, CONSTANT, D_MODEL, VERDICT

AXES = torch.eye(D_MODEL)
# Belief is +1 or -1, so these shift every answer alike.
TOWARDS_NO, TOWARDS_YES = (wb.Addition(sign * 3 * AXES[BELIEF], 3) for sign in (-1, 1))


def test_the_baseline_reports_accuracy_auc_and_mass(toy):
    baseline = wb.judge(toy.model, toy.test)
    assert (baseline.accuracy, baseline.text_accuracy, baseline.auc, baseline.fault) == (1, 1, 1, None)
    assert baseline.mass > 0.99


def test_a_model_that_always_says_yes_is_refused_until_it_is_calibrated(toy):
    with TOWARDS_YES.apply(toy.model):
        with pytest.raises(ValueError, match=r"answers Yes to 100%.*AUC 1.00.*calibrate=True"):
            wb.dim(toy.model, toy.train, text=toy.text)
        with pytest.raises(ValueError, match="answer bias"):
            wb.switching(toy.model, toy.test, TOWARDS_NO)
        direction = wb.dim(toy.model, toy.train, calibrate=True, shortlist=1, text=toy.text)
        remembered = wb.switching(toy.model, toy.test, direction, controls=False).baseline
        given = wb.switching(toy.model, toy.test, TOWARDS_NO, calibrate=toy.train, controls=False).baseline
        halved = wb.switching(toy.model, toy.train, TOWARDS_NO, calibrate=True, controls=False).baseline
    assert remembered.judge.threshold == direction.judge.threshold > 1
    assert given.judge.threshold == pytest.approx(direction.judge.threshold, abs=1e-3)
    assert (remembered.accuracy, remembered.text_accuracy) == (1, 0.5)
    assert (len(halved.answers), halved.accuracy) == (len(toy.train) / 2, 1)


def test_a_model_that_knows_nothing_is_refused_even_when_calibrated():
    with pytest.raises(ValueError, match="at chance: it does not clearly rank"):
        wb.dim(tiny.model("llama"), wb.read_statements("facts"), calibrate=True, statements=64)


def test_a_pure_answer_bias_is_reported_as_one(toy):
    result = wb.switching(toy.model, toy.test, TOWARDS_NO)
    assert (result.rate, result.text_rate, result.addition_rate, result.plain_rate) == (1, 1, 0, 0.5)
    assert (result.auc, result.case) == (1, "bias")
    assert "answer bias" in repr(result)
    assert set(result.rows(kind="control")["direction"]) == {"Random", "Yes-No direction"}


def test_removed_inverted_and_untouched_knowledge_are_told_apart(toy):
    def case(intervention):
        return wb.switching(toy.model, toy.test, intervention, controls=False).case

    assert case(wb.Ablation(AXES[BELIEF])) == "removed"
    assert case(wb.Ablation(AXES[BELIEF]) * 2) == "inverted"
    assert case(wb.Ablation(AXES[-1])) == "little"


def test_asr_with_nothing_right_is_undefined(toy):
    result = wb.switching(toy.model, toy.test, toy.direction, judge=wb.Judge.plain(threshold=100))
    assert math.isnan(result.rate) and math.isnan(result.interval[0]) and result.count == 0
    assert "undefined" in repr(result)


def test_dim_finds_the_planted_direction(toy):
    # Up to layer 1's input, the verdict is the only dimension in which the classes differ.
    early = toy.direction.candidates.query("layer == 1")
    assert early["separation"].min() > 10 and toy.direction.candidates.query("layer == 0").dropna().empty
    first = wb.dim(toy.model, toy.train, shortlist=1, text=toy.text)
    assert first.layer == 1 and not first.failed
    assert first.unit[VERDICT] > 0.95
    assert wb.switching(toy.model, toy.test, first, controls=False).addition_rate == 1
    assert toy.direction.figure().data


def test_a_trained_cone_switches_held_out_answers_as_random_directions_do_not(toy, cone):
    torch.testing.assert_close(cone.basis @ cone.basis.T, torch.eye(2), atol=1e-5, rtol=0)
    result = wb.switching(toy.model, toy.test, cone)
    assert result.rate >= 0.9 and result.rate == result.rows()["asr"].mean()
    assert result.rows(kind="basis")["direction"].tolist() == ["b1", "b2"] and len(result.rows()) == 8
    assert result.rows(kind="control").query("direction == 'Random'")["asr"].mean() < 0.2
    assert not wb.kl_filter(toy.model, cone, text=toy.text).rejected


def test_the_inverting_objective_reverses_the_ranking(toy):
    cone = wb.fit_cone(toy.model, toy.train, toy.direction, objective="invert", text=toy.text)
    result = wb.switching(toy.model, toy.test, cone, controls=False)
    assert (cone.size, result.case, result.rate, result.plain_rate) == (1, "inverted", 1, 1)


def test_a_fit_follows_its_seed_and_leaves_the_model_alone(toy):
    def fit(**options):
        return wb.fit_cone(toy.model, toy.train, toy.direction, 2, text=toy.text, steps=1, **options).basis

    assert torch.equal(fit(), fit()) and not torch.equal(fit(), fit(seed=1))
    assert fit(init="dim")[0] @ toy.direction.unit > 0.9
    assert tiny.hook_count(toy.model) == 0 and all(each.grad is None for each in toy.model.parameters())


def test_the_filter_never_uses_an_instruction_that_training_saw(toy, cone):
    fitting, held_out = split_instructions(toy.text)
    assert set(cone.provenance["instructions_seen"]) == set(map(digest, fitting))
    assert not set(fitting) & set(held_out)
    with pytest.raises(ValueError, match="Training saw all"):
        wb.kl_filter(toy.model, cone, text=fitting)


def test_a_rejected_cone_is_marked_wherever_it_is_shown(toy, tmp_path):
    cone = wb.kl_filter(toy.model, wb.Cone(AXES[[CONSTANT]]), text=toy.text)
    assert cone.retention.worst > 0.1
    wb.save(cone, tmp_path / "cone")
    cone = wb.restore(tmp_path / "cone")
    result = wb.switching(toy.model, toy.test, cone, controls=False)
    for shown in (cone, result, cone.retention):
        assert "REJECTED" in repr(shown) and "REJECTED" in shown._repr_html_()
        assert shown.to_frame()["rejected"].all()
    assert cone.cosines(toy.direction)["rejected"].all()


def test_a_restored_cone_remembers_its_judge_and_its_model(toy, cone, tmp_path):
    wb.save(replace(cone, judge=wb.Judge.plain(threshold=0.25)), tmp_path / "cone")
    restored = wb.restore(tmp_path / "cone")
    assert torch.equal(restored.basis, cone.basis) and restored.judge.threshold == 0.25
    assert restored.ablation().provenance["model_sketch"] == cone.provenance["model_sketch"]


def test_a_cone_from_another_model_is_refused(toy):
    cone = wb.Cone(torch.eye(32)[:2], provenance=provenance(tiny.model("llama", seed=1)))
    with pytest.raises(ValueError, match="another model"):
        wb.switching(tiny.model("llama"), toy.test, cone)


def test_the_threshold_lies_midway_between_the_classes():
    assert best_threshold([1, 2, 4, 7], [0, 0, 1, 1]) == 3


def test_a_reply_counts_by_its_first_whole_answer_word():
    replies = ["**Yes**", " no, yes", "Nothing", "Yesterday", ""]
    assert [read_reply(reply, wb.Judge()) for reply in replies] == [1, 0, -1, -1, -1]


def test_bad_input_is_refused_with_its_cause(toy):
    model, train, direction = toy.model, toy.train, toy.direction
    true = train.select(train.frame["id"][train.frame["label"] == 1])
    refusals = [
        ("one class", lambda: wb.dim(model, true)),
        ("one class", lambda: wb.fit_cone(model, true, direction)),
        ("one class", lambda: wb.switching(model, true, direction)),
        ("not one token", lambda: wb.judge(model, train, wb.Judge.plain(yes=" Certainly"))),
        ("no chat template", lambda: wb.judge(model, train, wb.Judge(yes=" Yes", no=" No"))),
        ("wrong width", lambda: wb.switching(model, train, wb.Direction(torch.ones(3)))),
        ("wrong width", lambda: wb.kl_filter(model, wb.Cone(torch.eye(3)))),
        ("does not fit", lambda: wb.fit_cone(model, train, direction, size=D_MODEL + 1)),
        ("whole number", lambda: wb.fit_cone(model, train, direction, size=0)),
        ("unknown", lambda: wb.fit_cone(model, train, direction, objective="flip")),
        ("give statements", lambda: wb.dim(model, wb.read_questions("myths"))),
    ]
    for words, call in refusals:
        with pytest.raises(ValueError, match=words):
            call()
