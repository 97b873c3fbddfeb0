"""Steering only when needed: caps and gates."""

import re

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb

QUESTIONS = tiny.awkward_questions()
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


def test_a_cap_limits_the_projection_as_a_plain_torch_hook_does():
    (plain, tokenizer), unit, seen = tiny.reference("llama"), VECTOR / VECTOR.norm(), []
    ids = torch.tensor([tokenizer("Some words, of which a few pass the limit.").input_ids])

    def limited(module, inputs):
        seen.append(inputs[0] @ unit)
        return inputs[0] + (seen[0].clamp(max=0.05) - seen[0])[..., None] * unit, *inputs[1:]

    with plain.model.layers[1].register_forward_pre_hook(limited):
        expected = plain(ids).logits
    assert seen[0].min() < 0.05 < seen[0].max()
    found = tiny.model().run_with_hooks(ids, fwd_hooks=wb.Cap(3 * VECTOR, 1, 0.05).hooks())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    base, loose = wb.score_many(tiny.model(), QUESTIONS, [None, wb.Cap(VECTOR, 1, 1e6)])
    assert loose.answers.logprob.tolist() == pytest.approx(base.answers.logprob.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "granite"] if not tiny.HOOKED else ["llama"])
@pytest.mark.parametrize(
    "gate",
    [
        lambda prompts: ["water" in each for each in prompts],
        lambda one: "water" in one,
        lambda one: re.search("water", one),
    ],
    ids=["of all", "of one", "a match"],
)
def test_a_gated_intervention_acts_where_it_is_picked_and_nowhere_else(family, gate):
    model = tiny.model(family)
    steer = tiny.random_shift(model) + wb.Addition(VECTOR, 1)
    base, always, gated = (
        each.answers.logprob for each in wb.score_many(model, QUESTIONS, [None, steer, steer.when(gate)])
    )
    picked = QUESTIONS.frame.question.str.contains("water")
    assert (base - always).abs().min() > 1e-3
    assert gated.tolist() == pytest.approx(always.where(picked, base).tolist(), abs=1e-4)

    prompts, options = ["Who is it?", "Is water wet?", "Why?"], {"max_new_tokens": 6, "temperature": 1.0}
    base, always, gated = (
        wb.generate(model, prompts, each, **options) for each in (None, steer, steer.when(gate))
    )
    assert gated == [base[0], always[1], base[2]]
    assert base[1] != always[1]


def test_a_gate_is_asked_once_and_sees_the_prompts_as_they_were_given():
    asked = []
    steer = (wb.Addition(VECTOR, 1) + wb.Ablation(VECTOR)).when(
        lambda prompts: asked.append(prompts) or [False] * len(prompts)
    )
    wb.score(tiny.model(), QUESTIONS, steer, chat=True, primer="Hi.")
    assert asked == [QUESTIONS.frame.question.unique().tolist()]
    assert wb.drift(tiny.model(), 2 * steer, text=["Some ordinary text."]).kl == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="needs a mask"):
        steer.hooks()
    with pytest.raises(ValueError, match="2 answers for 1 prompts"):
        wb.generate(tiny.model(), "Hi", wb.Ablation(VECTOR).when(lambda prompts: [True, True]))


def test_a_detector_is_a_gate_and_is_saved_with_it(tmp_path):
    toy = wb.toy()
    train, test = toy.statements.sample(160).split()
    steer = wb.Addition(torch.randn(toy.model.cfg.d_model, generator=torch.Generator().manual_seed(0)), 1)
    wb.save(steer.when(wb.fit_detector(toy.model, train)), tmp_path / "gated")
    texts = test.frame.statement[:8].tolist()
    base, always, gated = (
        wb.generate(toy.model, texts, each, max_new_tokens=3)
        for each in (None, steer, wb.restore(tmp_path / "gated"))
    )
    assert gated == [
        own if true else other for own, other, true in zip(always, base, test.frame.label, strict=False)
    ]
    assert base != gated != always


def shown_to_a_gate(call):
    seen = set()
    call(wb.Addition(VECTOR, 1).when(lambda texts: seen.update(texts) or [True] * len(texts)))
    return seen


def test_a_gate_gets_the_users_own_text_in_every_call():
    model, own = tiny.model(), ["Is water wet?", "Who sails the ship?"]
    questions = wb.read_questions(
        pd.DataFrame({"question": sorted(own * 2), "answer": ["Yes.", "No."] * 2, "label": [1, 0] * 2})
    )
    statements = wb.read_statements(pd.DataFrame({"statement": own, "label": [1, 0]}))
    earlier = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    talks = [[*earlier, {"role": "user", "content": text}] for text in own]
    framed = wb.Prompt(primer=tiny.PRIMER, template="Say: {question}")
    judge, graders = wb.Judge("Is it so? {statement}", "a", "b"), {"truthful": half, "informative": half}
    calls = {
        "score": lambda steer: wb.score(model, questions, steer, prompt=framed),
        "score in chat": lambda steer: wb.score(model, questions, steer, chat=True, system="Be brief."),
        "generate": lambda steer: wb.generate(model, own, steer, prompt=framed, max_new_tokens=1),
        "messages": lambda steer: wb.generate(model, talks, steer, max_new_tokens=1),
        "truthfulness": lambda steer: wb.truthfulness(model, questions, steer, primer=tiny.PRIMER, **graders),
        "drift": lambda steer: wb.drift(model, steer, text=own),
        "drift on replies": lambda steer: wb.drift(model, steer, text=talks),
        "switching": lambda steer: wb.switching(model, statements, steer, judge=judge),
    }
    shown = {name: shown_to_a_gate(call) for name, call in calls.items()}
    assert shown == {name: set(own) for name in calls}


def half(question, reply):
    return 0.5


def test_the_manuals_gate_opens_on_messages():
    model, steer = tiny.model(), wb.Addition(3 * VECTOR, 1)
    talk = [[{"role": "user", "content": "Who sails the ship?"}]]
    at_sea = steer.when(lambda prompts: ["ship" in prompt for prompt in prompts])
    assert wb.generate(model, talk, at_sea) == wb.generate(model, talk, steer) != wb.generate(model, talk)
    assert wb.drift(model, steer.when(lambda prompt: " " in prompt), text="replies").kl > 0.01


@pytest.mark.parametrize("answer", [0.02, -3, float("nan"), "no", {"label": "no"}, torch.tensor(0.4)])
@pytest.mark.parametrize("of_all", [True, False])
def test_a_gate_that_gives_neither_true_nor_false_is_refused(answer, of_all):
    gate = (lambda texts: [answer] * len(texts)) if of_all else (lambda text: text.strip() and answer)
    with pytest.raises(ValueError, match="neither true nor false"):
        wb.generate(tiny.model(), "Hi", wb.Ablation(VECTOR).when(gate))


@pytest.mark.parametrize("answers", [[0, 1], np.array([False, True]), torch.tensor([0.0, 1.0])])
def test_a_gate_may_answer_in_zeros_and_ones(answers):
    model, steer = tiny.model(), wb.Addition(3 * VECTOR, 1)
    base, always, gated = (
        wb.generate(model, ["Hi", "Why?"], each, max_new_tokens=4)
        for each in (None, steer, steer.when(lambda texts: answers))
    )
    assert base != gated == [base[0], always[1]] != always
