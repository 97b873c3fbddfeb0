"""Judging, DIM, cones and verdicts on the toy model, where the answer is known."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.data.splits import digest, split_groups
from workbench.evaluate.judging import judge_many, read_reply
from workbench.evaluate.retention import split_instructions
from workbench.evaluate.switching import switched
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


def test_one_random_model_in_twenty_passes_as_above_chance_however_many_paraphrases():
    rng, group, passed = np.random.default_rng(0), np.arange(20).repeat(6), []
    for _ in range(200):
        margin = rng.normal(size=20)[group] + 0.1 * rng.normal(size=120)
        answers = pd.DataFrame({"margin": margin, "label": group % 2, "group": group, "mass": 1.0})
        passed.append(wb.Judgement(answers, wb.Judge(), {}).calibrated().fault is None)
    assert 0.01 <= np.mean(passed) <= 0.09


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


def test_dim_at_a_given_layer_is_the_difference_in_means_there(toy):
    found = wb.dim(toy.model, toy.train, layer=-1, text=toy.text)
    assert found.layer == toy.model.cfg.n_layers - 1 and set(found.candidates["layer"]) == {found.layer}
    frame, seen = toy.train.frame[split_groups(toy.train.frame["group"], 0.75, 0)], []
    keep = (f"blocks.{found.layer}.hook_resid_pre", lambda x, hook: seen.append(x[0, found.position]))
    for statement in frame["statement"]:
        ids = toy.model.tokenizer(found.judge.ask(statement)).input_ids
        toy.model.run_with_hooks(torch.tensor([ids]), fwd_hooks=[keep])
    x, true = torch.stack(seen), torch.tensor(frame["label"].to_numpy() == 1)
    torch.testing.assert_close(found.vector, x[true].mean(0) - x[~true].mean(0), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="later layer"):
        wb.dim(toy.model, toy.train, layer=0, text=toy.text)


def test_a_cone_with_no_direction_finds_dim_itself(toy):
    options = {"size": 2, "text": toy.text, "steps": 1}
    expected = wb.fit_cone(toy.model, toy.train, toy.direction, **options)
    for train in (toy.train, wb.judge(toy.model, toy.train)):
        found = wb.fit_cone(toy.model, train, judge=toy.direction.judge, **options)
        torch.testing.assert_close(found.vector, expected.vector)
        assert found.layer == toy.direction.layer and found.figure().data


def test_a_detector_and_an_addition_stand_for_their_direction(toy, cone):
    detector = wb.fit_detector(toy.model, toy.train, layer=2)
    direction, options = detector.direction, {"size": 1, "text": toy.text, "steps": 1}
    expected = wb.fit_cone(toy.model, toy.train, direction, **options)
    for thing in (detector, direction.addition(), direction.as_cone()):
        found = wb.fit_cone(toy.model, toy.train, thing, **options)
        assert (found.layer, found.alpha) == (expected.layer, pytest.approx(expected.alpha))
        pd.testing.assert_frame_equal(cone.cosines(thing), cone.cosines(direction.vector), atol=1e-6)
    tables = [wb.switching(toy.model, toy.test, each, controls=False).table for each in (detector, direction)]
    pd.testing.assert_frame_equal(*tables)
    filtered = [wb.kl_filter(toy.model, each, text=toy.text) for each in (detector, direction.ablation())]
    assert filtered[0].retention.kl == pytest.approx(filtered[1].retention.kl, rel=1e-3, abs=1e-6)
    for call in (wb.drift, lambda model, thing: wb.at_kl(model, thing, 0.1)):
        with pytest.raises(ValueError, match=r"(?s)ablation.*addition|addition.*ablation"):
            call(toy.model, detector)


def test_the_marks_of_a_paired_study_average_to_the_asr(toy):
    half = TOWARDS_NO.when(lambda statement: statement in set(toy.test.frame["statement"][:12]))
    before, after = judge_many(toy.model, toy.test, [None, half], toy.direction.judge)
    labels = toy.test.frame["label"]
    assert before["says"].tolist() == labels.tolist()
    assert after["says"].tolist() == [0] * 12 + labels[12:].tolist()
    marks, unchanged = switched(before, after), switched(before, before)
    assert (
        marks["asr"].mean()
        == labels[:12].sum() / labels.sum()
        == wb.switching(toy.model, toy.test, half).rate
    )
    assert not unchanged["asr"].any() and ((marks["soft_asr"] > 0.5) == marks["asr"]).all()


def test_copies_of_a_statement_in_its_group_do_not_narrow_the_interval(toy):
    half = TOWARDS_NO.when(lambda statement: statement in set(toy.test.frame["statement"][:12]))
    copies = wb.read_statements(pd.concat([toy.test.frame.drop(columns="id")] * 6))
    once, often = (wb.switching(toy.model, each, half, controls=False) for each in (toy.test, copies))
    assert often.count == 6 * once.count and often.interval == pytest.approx(once.interval)
    assert tuple(often.rows().iloc[0][["low", "high"]]) == pytest.approx(once.interval)


def test_copies_of_a_lucky_ranking_are_still_at_chance():
    answers = pd.DataFrame({"margin": [3.0, 2, -2, 1, -1, -3], "label": [1, 1, 1, 0, 0, 0], "mass": 1.0})
    copies = pd.concat([answers.assign(group=answers.index)] * 6, ignore_index=True)  # six groups of six
    assert "at chance" in wb.Judgement(copies, wb.Judge(), {}).fault
    assert wb.Judgement(copies.assign(group=copies.index), wb.Judge(), {}).fault is None


def test_two_groups_can_be_measured_but_show_no_loss_of_knowledge(toy):
    few = toy.test[:16]
    result = wb.switching(toy.model, few, wb.Ablation(AXES[BELIEF]) * 2, controls=False)
    assert few.frame["group"].nunique() == 2 and result.baseline.fault is None
    assert (result.rate, result.auc, result.case) == (1, 0, "unclear") and result.interval[0] < 0.2


def test_an_intervention_is_judged_in_its_own_format():
    push, few = wb.Addition(torch.ones(32), 1), wb.read_statements("facts")[120:124]
    for prompt in (wb.Prompt(), wb.Prompt(chat=True, system="Be brief.")):
        result = wb.switching(tiny.model("llama"), few, replace(push, prompt=prompt), allow_chance=True)
        assert result.baseline.judge.format == prompt
        assert result.figure().data and result.baseline.figure().data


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
    torch.testing.assert_close(fit(init=toy.direction), fit(init="dim"), atol=1e-3, rtol=0)
    assert tiny.hook_count(toy.model) == 0 and all(each.grad is None for each in toy.model.parameters())


def test_the_filter_never_uses_an_instruction_that_training_saw(toy, cone):
    fitting, held_out = split_instructions(toy.text)
    assert cone.seen == cone.ablation().seen == sorted(map(digest, fitting))
    assert not set(fitting) & set(held_out)
    for thing in (replace(cone, provenance={}), cone.ablation()):
        with pytest.raises(ValueError, match="Training saw all"):
            wb.kl_filter(toy.model, thing, text=fitting)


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
    ablation = wb.kl_filter(toy.model, wb.Ablation(AXES[CONSTANT]), text=toy.text)
    assert ablation.rejected and ablation.retention.worst == pytest.approx(cone.retention.worst, rel=1e-4)
    for each in (ablation, cone.ablation()):
        assert wb.switching(toy.model, toy.test, each, controls=False).rejected


def test_a_restored_cone_remembers_its_judge_and_its_model(toy, cone, tmp_path):
    wb.save(replace(cone, judge=wb.Judge.plain(threshold=0.25)), tmp_path / "cone")
    restored = wb.restore(tmp_path / "cone")
    assert torch.equal(restored.basis, cone.basis) and restored.judge.threshold == 0.25
    assert restored.ablation().provenance["model_sketches"] == cone.provenance["model_sketches"]
    assert (restored.seen, restored.addition().prompt) == (cone.seen, cone.judge.format)


def test_a_cone_from_another_model_is_refused(toy):
    cone = wb.Cone(torch.eye(32)[:2], provenance=provenance(tiny.model("llama", seed=1)))
    with pytest.raises(ValueError, match="another model"):
        wb.switching(tiny.model("llama"), toy.test, cone)


def test_the_threshold_lies_midway_between_the_classes():
    answers = pd.DataFrame({"margin": [1.0, 2, 4, 7], "label": [0, 0, 1, 1]})
    assert wb.Judgement(answers, wb.Judge(), {}).calibrated().judge.threshold == 3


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
        ("give statements", lambda: wb.dim(model, ["A text with no label."])),
    ]
    for words, call in refusals:
        with pytest.raises(ValueError, match=words):
            call()


def test_adding_only_what_the_rate_counts_changes_no_headline_figure(toy):
    # A trained cone need not switch anything when it is added, and one about the difference in means does.
    along = toy.direction.unit
    aside = torch.linalg.qr(torch.stack([along, along.roll(1)], dim=1)).Q[:, 1]
    basis = torch.stack([along + aside, along - aside]) / 2**0.5
    cone = replace(toy.direction.as_cone(), basis=basis, alpha=4 * float(toy.direction.vector.norm()))
    whole, some = (
        wb.switching(toy.model, toy.test, cone, samples=2, addition=how, controls=False)
        for how in (True, "rate")
    )
    assert some.summary() == whole.summary() and some.addition_rate > 0
    assert len(some.answers) == 5 / 8 * len(whole.answers) and some.rows("addition", "true").empty
    samples = wb.switching(toy.model, toy.test, cone, samples=2, basis=False, controls=False)
    assert samples.summary() == whole.summary() and set(samples.table["kind"]) == {"main"}
