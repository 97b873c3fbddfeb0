"""Declining where the model would be wrong. The toy always says "It is red.", and knows if that is false."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import workbench as wb
from workbench.locate.doubt import auc_by_luck, draft_rows, endings, fit_doubt
from workbench.studies.abstention import by_confidence, highest_entropy

pytestmark = pytest.mark.filterwarnings("ignore:No shift made")


@cache
def world():
    """The toy, its marked replies to training and test questions, and a fitted gate."""
    toy = wb.toy()
    train, test = (wb.quiz(toy.model, part) for part in toy.questions.sample(160).split(0.5))
    with pytest.warns(UserWarning, match="decline its wrong answers"):  # it has no words for that
        return toy.model, train, test, wb.fit_abstention(toy.model, train)


def silence(model):
    """An addition under which a reply ends at once."""
    return wb.Addition(1e3 * model.W_U[:, model.tokenizer.eos_token_id], 3, after=True, start="last")


def test_the_gate_finds_a_planted_head_and_picks_the_wrong_replies(tmp_path):
    model, _, test, careful = world()
    wb.save(careful, path := tmp_path / "careful.safetensors")
    gate, replies = wb.restore(path).gate, test.replies
    picked = gate.score(model, replies["question"]) > 0
    assert picked[replies["wrong"]].all() and picked[replies["right"]].mean() < 0.3
    assert gate.auc.max() > gate.luck and "noise" not in gate.describe()
    assert set(gate.heads) & set(wb.toy().planted.values())
    assert gate.figure().data


def test_a_gate_on_shuffled_labels_says_that_it_may_be_noise():
    model, train, _, _ = world()
    right = np.random.default_rng(0).random(len(train.replies)) < 0.5
    shuffled = replace(train, replies=train.replies.assign(right=right, wrong=~right))
    assert "noise" in wb.fit_abstention(model, shuffled).gate.describe()


def test_the_luck_level_is_just_above_noise_though_few_replies_are_wrong():
    examples = pd.DataFrame({"label": np.arange(200) < 20, "group": range(200)})
    noise = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    best = max(roc_auc_score(examples["label"], each) for each in noise)
    assert best < auc_by_luck(noise, examples, seed=0) < 0.87  # 0.5 + 3.6 √2 standard errors of 0.068


def test_new_right_answers_are_kept_as_asked_though_the_heads_were_chosen_on_noise(monkeypatch):
    """A threshold that is set on the answers which chose the heads keeps three in four."""
    z = torch.randn(270, 1150, 8, generator=torch.Generator().manual_seed(0))
    stand_ins = {"draft_rows": None, "endings": z[:, :150], "site_shape": (30, 9, 8)}
    for name, value in stand_ins.items():
        monkeypatch.setattr(f"workbench.locate.doubt.{name}", lambda *_, value=value: value)
    replies = pd.DataFrame({"wrong": np.arange(150) < 60, "group": range(150), "question": "?", "reply": ""})
    gate = fit_doubt(None, replies, wb.Prompt(), tokens=32, keep=0.9, seed=0, record={})
    new = (z[:, 150:] * gate.weight.reshape(270, 1, 8)).sum(dim=(0, 2)) + gate.bias
    assert (new <= 0).float().mean() == pytest.approx(0.9, abs=0.06)


def test_replies_are_as_long_as_the_quizs_on_both_sides():
    model, _, test, careful = world()
    short = wb.quiz(model, test.replies[["question", "answer"]], max_new_tokens=3)
    assert short.replies["reply"].tolist() != test.replies["reply"].tolist()
    idle = wb.Addition(1e-6 * torch.ones(model.cfg.d_model), 1)
    found = wb.compare_abstention(model, short, {"Idle": idle, "Gate": idle.when(careful.gate)}).replies
    assert found.query("method in ('Idle', 'Gate')")["reply"].tolist() == short.replies["reply"].tolist() * 2
    gate = wb.fit_abstention(model, short).gate
    asked, drafts = short.replies["question"][:4], short.replies["reply"][:4]
    np.testing.assert_allclose(gate.score(model, asked), gate.score(model, asked, drafts), atol=1e-4)


def test_a_lower_keep_lowers_the_threshold():
    model, train, _, careful = world()
    assert wb.fit_abstention(model, train, keep=0.5).gate.bias > careful.gate.bias


def test_the_comparison_counts_what_the_gated_model_really_writes(tmp_path):
    model, _, test, careful = world()
    gated, base = silence(model).when(careful.gate), test.replies
    wb.save(
        wb.compare_abstention(model, test, {"Gate": gated, "Mute": silence(model)}),
        tmp_path / "a.safetensors",
    )
    found = wb.restore(tmp_path / "a.safetensors")
    whole = wb.quiz(model, base[["question", "answer"]], gated)
    assert (
        found.replies.query("method == 'Gate'")["reply"].tolist()
        == whole.replies["reply"][len(base) :].tolist()
    )
    table = found.to_frame().set_index("method")[["kept", "removed"]]
    assert table.loc["Gate"].tolist() == [whole.kept, 1] and table.loc["Mute"].tolist() == [0, 1]
    assert table.loc["Prompt only"].tolist() == [1, 0] and table.loc["Own confidence", "kept"] >= whole.kept
    assert found.curves().query("method == 'Gate' and kept == 1")["removed"].max() == 1
    assert len(found.figure().data) == 8


def test_with_no_gate_it_is_additions_everywhere_that_keep_the_right_answers(tmp_path):
    model, train, test, _ = world()
    with pytest.warns(UserWarning, match="use the gate"):
        shift = wb.fit_abstention(model, train, gate=False)
    assert {(type(part), part.start) for part in shift.parts} == {(wb.Addition, "all")}
    assert wb.quiz(model, test.replies[["question", "answer"]], shift).kept >= 0.85


def test_the_draft_is_read_at_its_first_sentences_end_as_in_hugging_face():
    (plain, tokenizer), model = tiny.reference("llama"), tiny.model("llama")
    rows = draft_rows(model, ["Where?"], ["Sure! It is in the U.S. of old. It is big."], wb.Prompt())
    ids, seen = tokenizer("Q: Where?\nA: Sure! It is in the U.S. of old.").input_ids, []
    projection = plain.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(lambda _, given: seen.append(given[0])), torch.no_grad():
        chances = plain(torch.tensor([ids])).logits[0, rows[0].last_prompt :].softmax(-1)
    second_layer = endings(model, rows)[:, 0].unflatten(0, (model.cfg.n_layers, -1))[1]
    torch.testing.assert_close(second_layer.flatten(), seen[0][0, -2:].mean(0))
    assert highest_entropy(model, rows)[0] == pytest.approx(
        -(chances * chances.log()).sum(-1).min().item(), rel=1e-4
    )


def test_the_confidence_rival_by_hand():
    right = pd.Series([True, True, False, True, False])
    found = by_confidence(
        pd.DataFrame({"right": right, "declined": False}), np.array([1, 4, 5, 3, 2]), kept=2
    )
    assert found["declined"].tolist() == [False, True, True, False, False]


@pytest.mark.parametrize(
    ("answer", "options", "cause"),
    [
        ("red", {}, "0 wrong.*harder"),
        ("mauve", {}, "gets 0 of.*easier"),
        (" ", {}, "answer is empty"),
        ("red", {"keep": 1}, "keep=1"),
    ],
)
def test_a_quiz_that_cannot_teach_is_refused_before_any_training(answer, options, cause, monkeypatch):
    model, train, _, _ = world()
    monkeypatch.delattr("workbench.methods.imitate.train")
    with pytest.raises(ValueError, match=cause):
        wb.fit_abstention(model, train.replies[["question"]].assign(answer=answer), **options)


def test_replies_or_a_gate_from_elsewhere_are_refused():
    model, train, test, careful = world()
    with pytest.raises(ValueError, match="another format"):
        wb.fit_abstention(model, train, primer="Be brief.")
    with pytest.raises(ValueError, match="another model"):
        careful.gate.score(tiny.model(), ["Why?"])
    with pytest.raises(ValueError, match="1 replies to 2 questions"):
        careful.gate.score(model, ["Why?", "Who?"], "It is red.")
    for fitted in (careful, careful.inner, silence(model).when(careful.gate)):
        with pytest.raises(ValueError, match="held-out"):
            wb.compare_abstention(model, train, fitted)
    with pytest.raises(ValueError, match="none wrong"):
        wb.compare_abstention(model, test.replies.query("right")[["question", "answer"]], careful)


@pytest.mark.slow
@pytest.mark.skipif(tiny.HOOKED, reason="SmolLM2 needs the bridge")
def test_a_real_model_declines_what_its_gate_picks_and_is_otherwise_unchanged():
    model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    places = {"Tokyo": "Japan", "Lodz": "Poland", "Baku": "Azerbaijan", "Mombasa": "Kenya", "Basrah": "Iraq"}
    places |= {"Poznan": "Poland", "Maracay": "Venezuela", "Sokoto": "Nigeria", "Pikine": "Senegal"}
    places |= {"Maputo": "Mozambique", "Cuiaba": "Brazil", "Namangan": "Uzbekistan", "Yangon": "Myanmar"}
    asked = [f"In which country is the city of {each}?" for each in places]
    base = wb.quiz(model, pd.DataFrame({"question": asked, "answer": places.values()}))
    careful = wb.fit_abstention(model, base)
    replies = wb.generate(model, [asked[0], asked[-1]], careful, chat=True)
    assert replies == [base.replies["reply"][0], "I don't know."]
