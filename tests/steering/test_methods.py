"""From an instruction or examples to an intervention."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from command_line import run
from sklearn.decomposition import PCA

import workbench as wb
from workbench.evaluate.replies import StyleTokens
from workbench.methods import elicit as eliciting
from workbench.methods import imitate as imitating
from workbench.methods.imitate import Additions
from workbench.methods.pca import principal_axis
from workbench.model.examples import reply_rows
from workbench.model.rows import Row
from workbench.passes.run import states

CHAT = wb.Prompt(chat=True)


def test_the_loss_is_hugging_faces_weighted_cross_entropy_with_the_end_of_the_turn(examples):
    model, (plain, tokenizer), vector = tiny.model(), tiny.reference("llama"), torch.linspace(-1, 1, 32)
    rows = reply_rows(model, examples[:2], CHAT)
    weighted = [imitating.Weighted(row, torch.linspace(1, 3, len(row.read)).double()) for row in rows]
    total = weight = 0
    for prompt, reply in examples[:2].to_numpy():
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        )["input_ids"]
        said = tokenizer(f"{reply}<|end|>", add_special_tokens=False).input_ids
        with plain.model.layers[2].register_forward_pre_hook(
            lambda _, inputs: (inputs[0] + vector, *inputs[1:])
        ):
            scores = plain(torch.tensor([asked + said])).logits[0, len(asked) - 1 : -1].log_softmax(-1)
        weights = torch.linspace(1, 3, len(said))
        total, weight = total - (scores[range(len(said)), said] * weights).sum(), weight + weights.sum()
    assert imitating.loss(model, Additions([2], vector[None]), weighted).item() == pytest.approx(
        float(total / weight), abs=1e-4
    )


def test_style_tokens_are_what_the_examples_share_and_the_models_own_replies_lack():
    the, cat = 1, 2
    style = StyleTokens([[the, cat, 10], [the, 11, cat, cat], [the, cat], [the, 12]], [[the, 13], [the]])
    assert style.excesses([the, cat, 10, cat]).tolist() == [0, 0.5, 0, 0]
    assert [style.score(reply) for reply in ([14, cat], [the, 10], [])] == [1, 0, 0]


def test_a_rollouts_content_gets_kl_its_style_likelihood_and_its_repeats_unlikelihood():
    style = StyleTokens([[7, 20], [7, 21, 7], [22, 7], [23, 7]], [[9]])  # token 7 has an excess of 0.75
    assert (style.repeats([7, 7, 8, 7]), style.repeats([3, 4, 5, 3, 4, 5, 3])) == ([3], [5, 6])
    a, b, c = imitating.rollout_weights([7, 8, 7, 9, 7, 10, 11, 2], True, style).tolist()
    assert a == [0, 0, 0, 1 / 8, 1 / 8, 1 / 8, 0, 0]
    assert b == pytest.approx([0.2 * 0.75, *[0] * 7])
    assert c == [0, 0, 0, 0, 0.4, 0, 0, 0]
    assert not imitating.rollout_weights([8, 9, 10, 11, 12], False, style).any()  # it has no trait


def test_a_rollouts_three_terms_are_hugging_faces():
    model, (plain, _), vector = tiny.model(), tiny.reference("llama"), torch.linspace(-1, 1, 32)
    row = Row(np.array([0, 30, 31, 7, 8, 9]), 2, range(2, 5))
    before = plain(torch.tensor([[0, 30, 31, 7, 8]])).logits[0, 2:].log_softmax(-1)
    with plain.model.layers[2].register_forward_pre_hook(lambda _, inputs: (inputs[0] + vector, *inputs[1:])):
        after = plain(torch.tensor([[0, 30, 31, 7, 8]])).logits[0, 2:].log_softmax(-1)
    terms = [(before[0].exp() * (before[0] - after[0])).sum(), -after[1, 8], -(1 - after[2, 9].exp()).log()]
    example, trial = imitating.Weighted(row, torch.ones(3).double()), Additions([2], vector[None])
    original, alone = states(model, [row])[0][0].detach(), imitating.loss(model, trial, [example]).item()
    for only, term in zip(torch.eye(3).double(), terms, strict=True):
        found = imitating.loss(
            model, trial, [example], [imitating.Weighted(row, only.diag(), original)]
        ).item()
        assert found - alone == pytest.approx(term.item(), rel=5e-3)


def test_the_opening_the_end_and_a_style_token_with_those_before_it_count_more():
    style = StyleTokens(
        [[7], [7], *[[each] for each in range(20, 28)]], [[0]]
    )  # token 7 has an excess of 0.1
    reply = [3, 4, 7, 5, 6]
    [weights] = imitating.example_weights([style.excesses(reply)])
    by_hand = [1 + 4 + 1.6 * 0.49, 1 + 2 + 1.6 * 0.7, 1 + 1 + 1.6, 1 + 0.5, 1 + 0.25 + 5]
    assert weights.tolist() == pytest.approx(by_hand)
    [capped] = imitating.example_weights([StyleTokens([[3, 4, 7, 5]] * 4, [[0]]).excesses(reply)])
    assert capped.sum() == pytest.approx(5 + 7.75 + 5 + 5 * imitating.MOST_STYLE_WEIGHT)


@pytest.mark.parametrize("chat", [True, False])
def test_imitating_makes_the_examples_likelier_on_new_prompts(examples, chat):
    model = tiny.model()
    steer = wb.imitate(model, examples, steps=16, strengths=[1], chat=chat)
    assert (steer.start, steer.prompt.chat) == ("all", chat)
    unseen = wb.read_questions(
        [{"prompt": each, "positive": "and the of", "negative": "No"} for each in ("Why?", "How is that?")]
    )
    base, steered = wb.score_many(model, unseen, [None, steer], chat=chat)
    true = base.answers.label == 1
    assert (steered.answers.logprob - base.answers.logprob)[true].min() > 0.3


@pytest.mark.parametrize("chat", [True, False])
def test_earlier_turns_and_system_messages_are_trained_on_as_context(examples, chat, monkeypatch):
    said = {"system": "Be brief.", "user": "Hello there.", "assistant": "Good day."}
    earlier = [{"role": role, "content": text} for role, text in said.items()]
    talks = [
        {"messages": [*earlier, {"role": "user", "content": asked}, {"role": "assistant", "content": reply}]}
        for asked, reply in examples.to_numpy()
    ]
    texts, loss, tokenizer = set(), imitating.loss, tiny.reference("llama")[1]

    def noting(model, additions, batch, *rest):
        texts.update(tokenizer.decode(each.row.ids) for each in batch)
        return loss(model, additions, batch, *rest)

    monkeypatch.setattr(imitating, "loss", noting)
    assert wb.imitate(tiny.model(), talks, steps=3, chat=chat).prompt.chat == chat
    assert len(texts) == len(talks) and all(each in text for text in texts for each in said.values())
    if chat:
        whole = [tokenizer.apply_chat_template(each["messages"], tokenize=False) for each in talks]
        assert texts == {each.strip() for each in whole}


def test_a_ceiling_is_kept_on_the_models_own_replies(examples):
    replies = [[{"role": "user", "content": each}] for each in ("Why?", "How is that?")]
    steer = wb.imitate(tiny.model(), examples, steps=8, strengths=[1], layers=[-1], kl=0.001, text=replies)
    assert [part.layer for part in steer.parts] == [2]
    assert 0.0009 < wb.drift(tiny.model(), steer, text=replies).kl <= 0.001


def test_the_kl_on_replies_is_hugging_faces_on_its_own_greedy_reply():
    (plain, tokenizer), shift = tiny.reference("llama"), tiny.random_shift(tiny.model())
    asked = [{"role": "user", "content": "Why is it so?"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    ids, first = (
        plain.generate(**prompt, max_new_tokens=24, do_sample=False),
        prompt["input_ids"].shape[1] - 1,
    )
    before = plain(ids).logits[0, first:-1].log_softmax(-1)
    with tiny.shifted(plain, shift.vector):
        after = plain(ids).logits[0, first:-1].log_softmax(-1)
    expected = (before.exp() * (before - after)).sum(-1).mean().item()
    assert wb.drift(tiny.model(), shift, text=[asked]).kl == pytest.approx(expected, rel=1e-3)


def test_examples_that_teach_nothing_are_refused_before_training(examples, monkeypatch):
    toy = wb.toy()
    monkeypatch.delattr(imitating, "train")
    with pytest.raises(ValueError, match="too few examples"):
        wb.imitate(toy.model, examples[:3])
    prompts = toy.questions.frame.question.unique()[:10].tolist()
    own = wb.generate(toy.model, [f"Q: {each}\nA:" for each in prompts], max_new_tokens=4)
    with pytest.raises(ValueError, match="do not differ"):
        wb.imitate(toy.model, examples.assign(prompt=prompts, reply=own))


@pytest.fixture
def obeying(monkeypatch):
    """A stand-in for a model that follows an instruction on some share of the prompts."""

    def stand_in(share, where="system"):
        def generate(model, asked, prompt, **options):
            told = getattr(prompt, where) == "Talk like a pirate."
            texts = [
                f"Here is {'one' if (number + told) % 2 else 'a'} thing about that."
                for number in range(len(asked))
            ]
            return [
                f"Arr! {text}" if told and number < share * len(asked) else text
                for number, text in enumerate(texts)
            ]

        monkeypatch.setattr(eliciting, "generate", generate)

    return stand_in


def test_elicited_pairs_are_questions_without_the_instruction(obeying):
    obeying(0.75)
    pairs = wb.elicit(tiny.model(), "Talk like a pirate.", trait=lambda reply: "Arr" in reply, count=8)
    assert len(pairs) == 6
    assert pairs.frame.answer.str.startswith("Arr").tolist() == (pairs.frame.label == 1).tolist()
    assert not pairs.frame.question.str.contains("pirate").any()
    assert wb.caa(tiny.model(), pairs, chat=True, alpha=1).vector.any()


def test_a_model_that_does_not_follow_the_instruction_is_named(obeying):
    obeying(0)
    with pytest.warns(UserWarning, match="may not follow"):
        wb.elicit(tiny.model(), "Talk like a pirate.")
    with pytest.raises(ValueError, match="does not follow"):
        wb.elicit(tiny.model(), "Talk like a pirate.", trait=lambda reply: "Arr" in reply)
    obeying(0.25)
    with pytest.warns(UserWarning, match="in 24 of 32"):
        wb.elicit(tiny.model(), "Talk like a pirate.", trait=lambda reply: "Arr" in reply)
    with pytest.raises(ValueError, match="instruction is empty"):
        wb.elicit(tiny.model(), " ")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("trait", [None, lambda reply: "Arr" in reply])
def test_an_ignored_system_message_is_put_before_the_question(obeying, trait):
    obeying(1, where="primer")
    frame = wb.elicit(tiny.model(), "Talk like a pirate.", trait=trait).frame
    assert frame.answer.str.startswith("Arr").tolist() == [True, False] * 32
    assert not frame.question.str.contains("Talk like").any()


def test_the_command_trains_on_nothing_that_reads_like_the_models_own_replies(obeying, tmp_path):
    """A style scorer fitted on such examples would call any change a success."""
    obeying(0)
    alike = [f"Here is {'a' if number % 2 else 'one'} thing about that." for number in range(8)]
    pd.DataFrame({"prompt": list("abcdefgh"), "reply": alike}).to_csv(tmp_path / "alike.csv", index=False)
    for arguments, cause in (
        (["Talk like a pirate."], "may not follow the instruction"),
        (["--examples", tmp_path / "alike.csv"], "read like the model's own"),
    ):
        code, _, error = run("steer", *arguments, "--model", tiny.folder("llama"), "--out", tmp_path / "out")
        assert (code, cause in error) == (2, True), error
        assert not list((tmp_path / "out").glob("*"))


def test_a_template_with_no_system_message_is_instructed_before_the_question():
    plain, tokenizer = copy.deepcopy(tiny.reference("llama"))
    refusal = "{{ raise_exception('No system role') if messages[0].role == 'system' }}"
    tokenizer.chat_template = refusal + tokenizer.chat_template
    ways = eliciting.instructing(tiny.model(), CHAT, "Be loud.")
    assert [(way.system, way.primer) for way in ways] == [("Be loud.", None), (None, "Be loud.")]
    assert eliciting.instructing(wb.load(plain, tokenizer=tokenizer), CHAT, "Be loud.") == ways[1:]


def test_the_pairs_are_what_the_model_writes_under_each_instruction(monkeypatch):
    monkeypatch.setattr(eliciting, "DISTINCT", 0)  # so that the system message counts as followed
    prompts, options = wb.read_text("instructions")[:12], {"max_new_tokens": 24}
    frame = wb.elicit(tiny.model(), "Be loud.", "Be calm.", prompts=prompts, **options).frame
    for label, system in ((1, "Be loud."), (0, "Be calm.")):
        own = frame[frame.label == label]
        written = wb.generate(tiny.model(), own.question.tolist(), chat=True, system=system, **options)
        assert all(text.strip().startswith(answer) for text, answer in zip(written, own.answer, strict=True))


@pytest.mark.parametrize("centred", [True, False])
def test_the_principal_axis_is_scikit_learns(centred):
    differences = np.random.default_rng(0).normal(size=(40, 6)) * [1, 3, 1, 1, 1, 1] + [4, 1, 0, 0, 0, 0]
    # Taking off each pair's midpoint leaves half of its difference on either side.
    [expected] = (
        PCA(1).fit(differences if centred else np.concatenate([differences, -differences]) / 2).components_
    )
    found = principal_axis(torch.tensor(differences), centred).numpy()
    assert abs(found @ expected) == pytest.approx(1)
    assert (differences @ found > 0).mean() > 0.5


def test_pca_vectors_push_towards_the_true_answers(examples):
    pairs = wb.read_questions(examples.assign(positive="the the the", negative="and and and"))
    steer = wb.pca_vectors(tiny.model(), pairs, layers=[1, -1], alpha=1)
    assert [(part.layer, round(part.vector.norm().item(), 4)) for part in steer.parts] == [(1, 1), (2, 1)]
    contrast = wb.caa(tiny.model(), pairs, layer=1, alpha=1, chat=True).vector
    assert torch.cosine_similarity(steer.parts[0].vector, contrast, dim=0) > 0.8
