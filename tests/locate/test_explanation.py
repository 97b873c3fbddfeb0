from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch

import workbench as wb
from workbench.locate import explanation
from workbench.methods.subspace import Subspace
from workbench.planted import toy_weights

PASSAGES = ["The old man had gone to the house by the water.", "Nobody knew why."]
TEXTS = ["It is wet.", "The house is old and the water is cold.", "Why not?"]


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_tokens_and_projections_agree_with_hugging_face(family):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    shift = tiny.random_shift(model)
    found = wb.explain(model, shift, TEXTS, text=PASSAGES, top=4)

    def logprobs(vector):
        with tiny.shifted(plain, vector):
            passes = [plain(torch.tensor([tokenizer(text).input_ids])).logits[0] for text in PASSAGES]
        return torch.cat(passes).log_softmax(-1)

    base, changed = logprobs(None), logprobs(shift.vector)
    best = (changed - base).mean(0).topk(4)
    assert found.promoted == [tokenizer.decode([token]) for token in best.indices]
    assert found.suppressed[0] == tokenizer.decode([(changed - base).mean(0).argmin()])
    assert found.tokens["change"][:4].tolist() == pytest.approx(best.values.tolist(), abs=2e-3)
    assert found.kl == pytest.approx((base.exp() * (base - changed)).sum(-1).mean().item(), abs=1e-4)

    for text, ours in found.texts[["text", "projection"]].to_numpy():
        z = []
        hooks = [
            each.register_forward_pre_hook(lambda _, inputs, z=z: z.append(inputs[0][0, -1]))
            for each in tiny.output_projections(plain)
        ]
        plain(torch.tensor([tokenizer(text).input_ids]))
        for hook in hooks:
            hook.remove()
        assert ours == pytest.approx(
            (torch.cat(z) @ shift.vector.flatten() / shift.vector.norm()).item(), abs=1e-3
        )
    assert found.texts["projection"].is_monotonic_decreasing and tiny.hook_count(model) == 0


def test_a_heads_attention_agrees_with_hugging_face():
    plain, tokenizer = tiny.reference("llama")
    found = wb.explain(tiny.model(), (-1, 5), TEXTS, text=PASSAGES, example=TEXTS[1])
    theirs = plain(torch.tensor([tokenizer(TEXTS[1]).input_ids]), output_attentions=True).attentions[-1][0, 5]
    torch.testing.assert_close(found.attention, theirs, atol=1e-5, rtol=0)
    assert "".join(found.attention_tokens[1:]) == TEXTS[1] and found.subject == "Layer 2, head 5"


def test_the_toys_belief_promotes_yes_and_is_high_in_true_statements(toy):
    belief = wb.Direction(torch.eye(toy_weights.D_MODEL)[toy_weights.BELIEF], 3)
    for thing in (belief, belief.as_cone(), belief.addition(), SimpleNamespace(direction=belief)):
        found = wb.explain(toy.model, thing, toy.statements[:40], passages=2)
        assert (found.promoted[0], found.suppressed[0]) == (" Yes", " No")
        assert found.texts["label"].tolist() == [1] * 20 + [0] * 20
        assert (
            found.tokens.query("source == 'random'")["token"].tolist() != found.tokens["token"][:20].tolist()
        )
    assert wb.explain(toy.model, belief.vector, layer=-1, passages=2).promoted[0] == " Yes"


def test_a_head_promotes_what_the_model_loses_without_it(toy):
    asked = [toy.judge.ask(text) for text in ("The lemon is yellow.", "The frog is green.")]
    with torch.inference_mode():
        causal, idle = (
            wb.explain(toy.model, toy.planted[name], toy.statements[:40], text=asked)
            for name in ("causal", "decodable")
        )
    assert causal.promoted[0] == " Yes" and idle.kl < 1e-3 < causal.kl
    assert idle.texts["label"].tolist() == [1] * 20 + [0] * 20


def test_the_random_twin_is_as_long_at_every_position_and_points_elsewhere():
    x, unit = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)), torch.ones(64)
    scramble = torch.randn(64, 64, generator=torch.Generator().manual_seed(1))
    [(_, real)], [(_, twin)] = explanation._with_random_twin(wb.Ablation(unit).hooks(), lambda _: scramble)
    change, other = real(x, None) - x, twin(2 * x, None) - 2 * x
    torch.testing.assert_close(change.norm(dim=-1), other.norm(dim=-1))
    assert torch.cosine_similarity(change, other, dim=-1).abs().max() < 0.4


def test_a_users_own_hook_is_explained_even_if_it_edits_in_place():
    class Push(wb.Intervention):
        def hooks(self):
            def push(x, hook):
                x[..., 0] += 2

            return [("blocks.1.hook_attn_out", push)]

    one, other = (wb.explain(tiny.model(), Push(), text=PASSAGES, seed=seed) for seed in (0, 1))
    assert one.kl == other.kl > 0 and 0 < one.random_kl != other.random_kl
    assert one.texts.empty and "Promotes" in one._repr_html_()


def test_a_gated_intervention_is_explained_as_it_acts_when_the_gate_is_open():
    model = tiny.model()
    shift = tiny.random_shift(model)
    plain, gated = (wb.explain(model, each, text=PASSAGES) for each in (shift, shift.when(lambda _: False)))
    assert gated.kl == plain.kl > 0 and gated.texts.equals(plain.texts)


def test_a_detector_is_explained_by_its_direction(toy):
    detector = wb.fit_detector(toy.model, toy.statements[:80])
    found, expected = (wb.explain(toy.model, each, passages=1) for each in (detector, detector.direction))
    assert (
        found.tokens.equals(expected.tokens) and found.subject == f"The direction at layer {detector.layer}"
    )


def test_a_hook_on_the_logits_is_not_missed():
    class Ban(wb.Intervention):
        def hooks(self):
            return [("unembed.hook_out", lambda x, hook: x.index_fill(-1, torch.tensor(70), -torch.inf))]

    model = tiny.model()
    assert wb.explain(model, Ban(), text=PASSAGES).suppressed == [model.tokenizer.decode([70])]


def test_the_views_keep_markup_as_text():
    markup = "<img src=x>$y$"
    found = wb.explain(tiny.model(), (1, 0), [markup, [{"role": "user", "content": "Hi"}]], text=PASSAGES)
    found = replace(
        found, tokens=found.tokens.assign(token=markup), attention_tokens=[markup] * len(found.attention)
    )
    assert "<img" not in found._repr_html_() and found._repr_html_().count("&lt;img") > 40
    figure = found.figure()
    assert list(figure.data[0].x) == sorted(found.tokens.query("source == 'subject'")["change"])
    assert (
        figure.layout.yaxis.ticktext[0] == figure.layout.yaxis3.ticktext[0] == "&lt;img_src=x&gt;&#36;y&#36;"
    )


@pytest.mark.parametrize(
    ("thing", "options", "message"),
    [
        ("truth", {}, "is not an intervention"),
        ((0, 99), {}, "no head 99"),
        (torch.ones(7), {}, "wrong width"),
        (torch.ones(32), {"layer": 3}, "no layer 3"),
        (torch.ones(32), {"example": "Hi"}, "example="),
        ((0, 0), {"layer": 1}, "layer="),
        *[((0, 0), {"position": value, "texts": ["Hi"]}, "position=") for value in (0, -999, -1.5)],
        ((0, 0), {"position": -1}, "give prompts"),
        *[
            ((0, 0), {name: value}, f"{name}=")
            for name in ("top", "passages", "seed")
            for value in (-1, 1e80)
        ],
    ],
)
def test_bad_input_is_refused(thing, options, message):
    with pytest.raises(ValueError, match=message):
        wb.explain(tiny.model(), thing, **options)


def test_a_span_is_explained_by_its_tokens_alone():
    span, line = (
        wb.explain(tiny.model(), wb.Ablation(torch.eye(32)[:rank]), TEXTS, text=PASSAGES) for rank in (3, 1)
    )
    assert span.texts.empty and span.promoted and len(line.texts) == 3


def test_a_subspace_has_no_centre():
    model, plane, line = tiny.model(), Subspace(torch.eye(32)[:2], 1), Subspace(torch.eye(32)[:1], 1)
    found, ablated = (wb.explain(model, each, [], text=PASSAGES) for each in (plane, plane.ablation()))
    assert (found.subject, found.promoted) == ("The subspace of rank 2", ablated.suppressed)
    assert wb.explain(model, line, [], text=PASSAGES).subject == "The direction at layer 1"
    with pytest.raises(ValueError, match=r"basis\[i\]"):
        wb.attribute(model, TEXTS, onto=plane)


def test_a_long_examples_attention_is_whole():
    (plain, tokenizer), example = tiny.reference("llama"), " ".join(PASSAGES * 4)
    found = wb.explain(tiny.model(), (1, 0), [], text=PASSAGES[:1], example=example)
    theirs = plain(torch.tensor([tokenizer(example).input_ids]), output_attentions=True).attentions[1][0, 0]
    torch.testing.assert_close(found.attention, theirs, atol=1e-5, rtol=0)
    assert len(found.attention_tokens) == len(found.figure().data[-1].z) > 60


def test_a_position_holds_both_the_change_and_its_reading():
    model, (plain, tokenizer) = tiny.model(), tiny.reference("llama")
    shift, long = tiny.random_shift(model, scale=2), " ".join(PASSAGES * 4)
    found, ids = wb.explain(model, shift, [], text=[long], position=-2), tokenizer(long).input_ids
    base = plain(torch.tensor([ids])).logits[0, -2].softmax(-1)
    with tiny.shifted(plain, shift.vector, len(ids) - 2):
        changed = plain(torch.tensor([ids])).logits[0, -2].softmax(-1)
    assert found.kl == pytest.approx((base * (base / changed).log()).sum().item(), abs=1e-4)
    assert found.promoted[0] == tokenizer.decode([((changed + 0.01) / (base + 0.01)).argmax()])


def test_a_head_that_does_nothing_promotes_nothing(toy):
    for name in ("causal", "decodable"):  # no claim is made in ordinary prose
        found = wb.explain(toy.model, toy.planted[name], [], passages=2)
        assert "promotes nothing and suppresses nothing" in found.describe()
        assert "nothing" in found._repr_html_() and not len(found.figure().data[0].x)
    causal, idle = (
        wb.explain(toy.model, toy.planted[name], [], text=toy.text, passages=2)
        for name in ("causal", "decodable")
    )
    assert causal.promoted[0] == " Yes" and set(causal.promoted[1:]) <= {
        f" {each}" for each in toy_weights.COLOURS
    }
    assert idle.promoted == []


def test_a_position_is_read_in_the_texts_and_in_their_format(toy):
    prompts = [toy.judge.ask(each) for each in ("The lemon is yellow.", "My old frog is green.")]
    assert wb.explain(toy.model, (2, 3), prompts, position=-1).promoted == [" Yes"]
    model, (plain, tokenizer) = tiny.model(), tiny.reference("llama")
    talk = [{"role": "user", "content": "Nobody knew"}]
    ids = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    shift = tiny.random_shift(model)
    before = plain(ids).logits[0, -1].log_softmax(dim=-1)
    with tiny.shifted(plain, shift.vector, ids.shape[1] - 1):
        after = plain(ids).logits[0, -1].log_softmax(dim=-1)
    found = wb.explain(model, shift, text=["Nobody knew"], position=-1, chat=True)
    assert found.kl == pytest.approx((before.exp() * (before - after)).sum().item(), abs=1e-4)
