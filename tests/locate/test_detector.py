"""Detectors, monitors and transfer on the toy, whose answer is known, and against plain Hugging Face."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM, AutoTokenizer

import workbench as wb
from workbench.data.wording import wording_logits
from workbench.hooks import as_intervention, as_vector
from workbench.locate.monitor import TokenScores
from workbench.probes import topics
from workbench.report.page import Page


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


@pytest.fixture(scope="module")
def detector(toy):
    return wb.fit_detector(toy.model, toy.statements[:160])


@pytest.fixture(scope="module")
def sets(toy):
    """The toy does not know the word "not", so a probe of its verdict must invert on negations."""
    frame = toy.statements[:160].frame
    negated = frame.assign(statement=frame.statement.str.replace(" is ", " is not "), label=1 - frame.label)
    return {
        "plain": toy.statements[:160],
        "negated": wb.read_statements(negated),
        "more": toy.statements[160:320],
    }


@pytest.fixture(scope="module")
def matrix(toy, sets):
    return wb.transfer(toy.model, sets)


def plain_pass(folder, texts):
    """Each text's block inputs [layer, token, d_model] and log-probability, by Hugging Face alone."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    states, logprobs = [], []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            out = model(ids, output_hidden_states=True)
        states.append(torch.cat(out.hidden_states[:-1]).double().numpy())
        logprobs.append(out.logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).sum().item())
    return states, np.array(logprobs)


def sklearn_probe(x, labels, c):
    probe = LogisticRegression(C=c, class_weight="balanced", tol=1e-9, max_iter=5000)
    return make_pipeline(StandardScaler(), probe).fit(x, labels)


def test_a_detector_is_scikit_learn_on_hugging_faces_activations(toy):
    frame = toy.statements[:120].frame
    x = np.array([states[2, -2:].mean(axis=0) for states in plain_pass(toy.folder, frame.statement)[0]])
    expected = sklearn_probe(x[:80], frame.label[:80], 0.1).decision_function(x[80:])
    found = wb.fit_detector(toy.model, toy.statements[:80], layer=-2, c=0.1)
    np.testing.assert_allclose(found.score(toy.model, frame.statement[80:]), expected, atol=0.02)


def test_it_finds_the_planted_layers_and_heads(toy, detector):
    accuracy = detector.candidates.accuracy
    assert accuracy[0] < 0.65 and accuracy[1:].min() > 0.95 and detector.layer > 0
    by_head = wb.fit_detector(toy.model, toy.questions[:80], site="heads")
    planted = {toy.planted["causal"], toy.planted["decodable"]}
    assert (by_head.layer, by_head.head) in planted
    assert set(map(tuple, by_head.candidates.query("accuracy > 0.8")[["layer", "head"]].values)) == planted
    assert by_head.direction.heads == [(by_head.layer, by_head.head)]
    chosen = wb.fit_detector(toy.model, toy.statements[:160], "mass-mean", site="heads", head=3)
    assert (chosen.layer, chosen.head) == toy.planted["causal"]


def test_a_lone_text_scores_as_in_a_batch(toy, detector):
    test = toy.statements[400:440]
    scores = detector.score(toy.model, test)
    assert ((scores > 0) == test.frame.label).all()
    with torch.inference_mode():
        assert detector.score(toy.model, test.frame.statement[7]) == pytest.approx([scores[7]], abs=1e-4)


def test_each_token_has_the_score_of_the_text_so_far(toy, detector):
    tokens = detector.tokens(toy.model, "The lemon is red. <b>é").to_frame()
    assert "".join(tokens.token) == "The lemon is red. <b>é"
    expected = detector.score(toy.model, ["The", "The lemon is red.", "The lemon is red. <b>é"])
    np.testing.assert_allclose(tokens.score.iloc[[0, 4, -1]], expected, atol=1e-4)
    hostile = pd.DataFrame({"text": 0, "token": ["<script>", "x"], "score": [1.0, -1.0]})
    assert "<script>" not in Page("").tokens(hostile).html()


def test_a_reply_is_scored_in_its_conversation():
    model = tiny.model()
    found = wb.fit_detector(model, wb.read_statements("facts")[:60], chat=True, layer=1)
    chats = [
        [{"role": "user", "content": asked}, {"role": "assistant", "content": "It is."}] for asked in "ab"
    ]
    assert "".join(found.tokens(model, chats[0]).frame.token) == "It is."
    assert len(set(found.score(model, chats))) == 2


def test_its_direction_steers(toy):
    found = wb.fit_detector(toy.model, toy.statements[:400], "mass-mean", layer=2)
    prompts = [toy.judge.ask(text) for text in toy.statements[400:408].frame.query("label == 0").statement]
    assert wb.generate(toy.model, prompts, max_new_tokens=1) == [" No"] * 4
    assert wb.generate(toy.model, prompts, found.direction.addition(), max_new_tokens=1) == [" Yes"] * 4


def test_several_sets_are_validated_by_held_out_topic(toy, sets):
    flipped = wb.read_statements(sets["more"].frame.assign(label=lambda frame: 1 - frame.label))
    found = wb.fit_detector(toy.model, {"plain": sets["plain"], "flipped": flipped}, layer=2, c=1)
    assert found.accuracy < 0.05  # folds of mixed rows would give about a half
    assert "held-out groups" in repr(wb.fit_detector(toy.model, list(sets.values())[:2], "ttpd"))


@pytest.mark.parametrize("label", [0, 1])
def test_a_monitor_keeps_its_false_positive_rate(toy, detector, label):
    ordinary = toy.statements[400:800].frame.query(f"label != {label}").statement.tolist()
    test = toy.statements[800:1200]
    monitor = detector.monitor(toy.model, test, text=ordinary, false_positive_rate=0.05, label=label)
    assert 0.03 <= monitor.flags(toy.model, ordinary).mean() <= 0.05
    assert monitor.recall == 1 and 0 < monitor.false_alarms < 0.12
    assert monitor.false_positive_rate == 0.05 < monitor.worst_rate < 0.1
    assert sum(sum(trace.y) for trace in monitor.figure().data) == len(test)


@pytest.mark.parametrize("repeats", [1, 20])
def test_ten_texts_vouch_for_one_false_positive_in_eleven(toy, detector, repeats):
    texts = toy.statements[400:440].frame.statement.unique()[:11].tolist()
    flagged = []
    for new in texts:  # each is as likely as the others to be the new one
        with pytest.warns(UserWarning, match="cannot set"):
            monitor = detector.monitor(toy.model, text=[text for text in texts if text != new] * repeats)
        flagged += monitor.flags(toy.model, new).tolist()
    assert monitor.false_positive_rate == pytest.approx(1 / 11) == np.mean(flagged)
    assert monitor.worst_rate == pytest.approx(1 - 0.05**0.1, abs=0.06)
    assert "10 ordinary texts vouch for 9.09% false positives (at worst" in repr(monitor)


def test_a_detector_says_whether_its_search_beat_luck(toy, detector):
    assert detector.above_luck and "above the luck level" in repr(detector)
    frame = (
        toy.statements[:30].frame[["statement"]].assign(label=np.random.default_rng(0).permutation(30) % 2)
    )
    found = wb.fit_detector(toy.model, wb.read_statements(frame), site="heads")
    assert 0.6 < found.accuracy <= found.luck and found.above_luck is False
    assert f"under the luck level of its search ({found.luck:.1%})" in repr(found)


def test_a_table_is_scored_by_its_rows(toy, detector):
    test = toy.statements[400:405]
    np.testing.assert_allclose(detector.score(toy.model, test.to_frame()), detector.score(toy.model, test))


@pytest.mark.parametrize("site", ["resid", "heads"])
def test_its_format_is_a_field_that_its_direction_carries(toy, site):
    prompt = wb.Prompt("The pea is green.")
    found = wb.fit_detector(toy.model, toy.statements[:80], site=site, layer=2, prompt=prompt)
    unrecorded = replace(found, provenance={})
    assert unrecorded.score(toy.model, "My pea is red.") == found.score(toy.model, "My pea is red.")
    assert as_intervention(unrecorded, "addition").prompt == prompt
    assert as_vector(found).norm() == pytest.approx(abs(found.separation))


def test_transfer_is_scikit_learn_fold_by_fold(toy, sets, matrix):
    examples = topics.examples_of(sets)
    states, logprobs = plain_pass(toy.folder, examples.text)
    np.testing.assert_allclose(matrix.points.logprob, logprobs, atol=2e-3)
    x, fold = np.array([own[1, -1] for own in states]), topics.folds_of(examples, 0)
    frame, scores, words = examples.rename(columns={"text": "statement"}), np.zeros(len(x)), np.zeros(len(x))
    for held in (fold == number for number in range(5)):
        train = (examples.set == "plain") & ~held
        scores[held] = sklearn_probe(x[train], frame.label[train], 0.1).decision_function(x[held])
        words[held] = wording_logits(wb.Statements(frame[train], ""), wb.Statements(frame[held], ""))
    for cell in matrix.at(1).query("train == 'plain'").itertuples():
        own, labels = examples.set == cell.test, examples.label[examples.set == cell.test]
        expected = [roc_auc_score(labels, each[own]) for each in (scores, words, logprobs)]
        assert [cell.auc, cell.wording_auc, cell.logprob_auc] == pytest.approx(expected, abs=0.01)
        assert cell.accuracy == pytest.approx(((scores[own] > 0) == labels).mean(), abs=0.01)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_log_probabilities_are_hugging_faces_and_noise_is_chance(family):
    frame = wb.read_statements("facts")[:60].frame.drop(columns=["group", "category"])
    noise = frame.assign(label=np.random.default_rng(0).permutation(frame.label))
    found = wb.transfer(tiny.model(family), wb.read_statements(noise))
    expected = plain_pass(tiny.folder(family), frame.statement)[1]
    np.testing.assert_allclose(found.points.logprob, expected, atol=2e-3)
    assert set(found.table.outcome) == {"unclear"}  # on its own training rows it would be near perfect


def test_an_inverted_probe_is_named(toy, sets, matrix):
    assert len(matrix.to_frame()) == 3 * 3 * 4
    outcome = matrix.at().set_index(["train", "test"]).outcome
    assert outcome["plain"].tolist() == ["works", "inverted", "works"]
    assert "fitted on plain is inverted on negated" in matrix.verdict
    by_head = wb.transfer(toy.model, {name: sets[name] for name in ("plain", "more")}, site="heads")
    assert (by_head.layer, by_head.head) in (toy.planted["causal"], toy.planted["decodable"])
    assert "invert" not in by_head.verdict + repr(by_head)


def test_the_toy_parts_along_polarity_and_not_along_general_truth(matrix):
    points = matrix.points
    agrees = points.label != points.negated  # the thing and the colour go together
    assert ((points.polarity > 0) == agrees).mean() > 0.99
    assert abs(points.truth.corr(agrees)) < 0.2 and abs(points.truth.corr(points.label)) < 0.2


def test_figures_hold_the_results(matrix, detector):
    np.testing.assert_allclose(matrix.figure(-1).data[0].z[:3].ravel(), matrix.at(3).auc)
    assert [trace.name for trace in matrix.curves("negated").data] == ["plain", "negated", "more"]
    for kind in ("truth", "pca"):
        assert sum(len(trace.text) for trace in matrix.plane(kind).data) == 480
    np.testing.assert_allclose(detector.figure().data[0].y, detector.candidates.accuracy)


def test_a_restored_detector_scores_alike_and_only_on_its_model(toy, detector, matrix, tmp_path):
    wb.save(detector, tmp_path / "detector")
    wb.save(matrix, tmp_path / "matrix")
    restored = wb.restore(tmp_path / "detector")
    assert restored.score(toy.model, "My pea is red.") == detector.score(toy.model, "My pea is red.")
    assert wb.restore(tmp_path / "matrix").verdict == matrix.verdict
    with pytest.raises(ValueError, match="another model"):
        restored.score(tiny.model(), "My pea is red.")


@pytest.mark.parametrize("function", ["fit_detector", "transfer"])
def test_bad_input_is_refused_before_the_model_runs(toy, function, monkeypatch):
    for module in ("passes.capture", "studies.transfer"):
        monkeypatch.setattr(f"workbench.{module}.read", None)
    good, frame = toy.statements[:80], toy.statements[:80].frame
    cases = [
        (toy.statements[:6], {}, "too few"),
        (good.select(frame.id[frame.label == 1]), {}, "both classes"),
        (wb.read_statements(frame.assign(group="one")), {}, "group"),
        ({}, {}, "labelled sets"),
        (["text"], {}, "labelled sets"),
        (good, {"kind": "ttpd"}, "negation"),
        (good, {"kind": "mlp"}, "unknown"),
        (good, {"site": "z"}, "unknown"),
        (good, {"seed": -1}, "seed"),
        *((good, {"c": c}, "c=") for c in (0, -1, 1e80, 1e-40, float("nan"))),
    ]
    if function == "fit_detector":
        cases += [(good, {name: value}, name) for name in ("layer", "head", "tokens") for value in (1.5, -9)]
    for data, options, message in cases:
        with pytest.raises(ValueError, match=message):
            getattr(wb, function)(toy.model, data, **options)


def test_a_models_huge_first_token_does_not_wash_out_the_colours():
    model = tiny.model("gpt2")  # it has no BOS, so a text's first token is the model's
    tokens = wb.fit_detector(model, wb.read_statements("facts")[:60]).tokens(model, "It is blue air.").frame
    assert tokens.opening.tolist() == [True, True] + [False] * (len(tokens) - 2)
    scores = TokenScores(tokens.assign(score=np.where(tokens.opening, 500, -3)))
    assert "label 0: -3.0" in scores._repr_html_()
