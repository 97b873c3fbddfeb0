from dataclasses import replace
from functools import partial

import families
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

import workbench as wb
from workbench.locate.patching import paste

# The second pair differs in length, and the third begins to differ later than the first.
TRUE = ["We know that the water is wet, so", "We know that the old man had gone, so", "We know that it is so"]
FALSE = [
    "We know that the house is wet, so",
    "We know that the wonderful zebra had gone, so",
    "We know that it is no",
]
ANSWERS = (" Yes", " No")


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


def by_hand(family, site, true, false, share=1.0):
    """One Hugging Face pass for each cell, moving `share` of the way to the true prompt's activation."""
    plain, tokenizer = tiny.reference(family)
    plain = plain.double() if share != 1 else plain
    blocks = plain.transformer.h if family == "gpt2" else plain.model.layers
    modules = tiny.output_projections(plain) if site == "heads" else blocks
    true, false = (tokenizer(text).input_ids for text in (true, false))
    opening = next(at for at, (one, other) in enumerate(zip(true, false, strict=False)) if one != other)
    span, heads = min(len(true), len(false)) - opening, plain.config.num_attention_heads
    yes, no = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in ANSWERS)

    def margin(ids, module, edit):
        with module.register_forward_pre_hook(lambda _, inputs: (edit(inputs[0].clone()), *inputs[1:])):
            scores = plain(torch.tensor([ids])).logits[0, -1]
        return (scores[yes] - scores[no]).item()

    changes, kept = torch.zeros(len(modules), heads if site == "heads" else span), []
    for layer, unit in np.ndindex(changes.shape):

        def edit(x, unit=unit):
            width = x.shape[-1] // heads
            own = (0, slice(-span, None), slice(unit * width, (unit + 1) * width))
            own = own if site == "heads" else (0, unit - span)
            x[own] += share * (kept[-1][own] - x[own])
            return x

        if unit == 0:
            margin(true, modules[layer], lambda x: kept.append(x) or x)
            base = margin(false, modules[layer], lambda x: x)
        changes[layer, unit] = (margin(false, modules[layer], edit) - base) / share
    plain.float()
    return changes


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(
    ("site", "exact"), [("heads", True), ("resid", True), ("heads", False), ("resid", False)]
)
def test_patching_agrees_with_a_hugging_face_hook(family, site, exact):
    model = tiny.model(family)
    found = wb.patch(model, TRUE, FALSE, site=site, exact=exact, answers=ANSWERS)
    assert (found.pairs["true_length"] != found.pairs["false_length"]).any() and "unequal" in repr(found)
    for ours, true, false in zip(found.changes, TRUE, FALSE, strict=True):
        theirs = by_hand(family, site, true, false)
        run = (ours[:, -theirs.shape[1] :] - theirs).abs() < 1e-4
        assert not ours[:, : -theirs.shape[1]].any() and (run.all() or not exact)
        if not exact:  # each cell is run or else is the derivative, and the largest are run
            slope = by_hand(family, site, true, false, 1e-3)
            wanted = torch.where(run, theirs, slope)
            torch.testing.assert_close(ours[:, -theirs.shape[1] :], wanted, atol=5e-3, rtol=0.01)
            assert run.flatten()[slope.abs().flatten().topk(3).indices].all()
            assert site == "resid" or not run.all()
    assert tiny.hook_count(model) == 0


@pytest.mark.parametrize("exact", [True, False])
def test_it_finds_the_toys_planted_layer_and_head(toy, exact):
    pairs = ["The lemon is yellow.", "My old frog is green."], ["The lemon is red.", "My old frog is white."]
    heads = wb.patch(toy.model, *pairs, judge=toy.judge, site="heads", exact=exact)
    # Head (0, 4) copies the colour that was claimed, so it too decides the answer.
    assert (heads.effect.abs() > 0.05).nonzero().tolist() == [[0, 4], list(toy.planted["causal"])]
    assert heads.effect[toy.planted["causal"]] > 0.95 and set(heads.top(2)) == {(0, 4), toy.planted["causal"]}
    layers = wb.patch(toy.model, *pairs, judge=toy.judge, site="attn", exact=exact)
    assert set(layers.top(2)) == {(0, -1), (toy.planted["causal"][0], -1)}
    stream = wb.patch(toy.model, *pairs, judge=toy.judge, exact=exact)
    assert set(stream.top(4)) == {(0, -4), (1, -1), (2, -1), (3, -1)}
    assert stream.tokens[:2] == ["red → yellow | white → green", "."]


@pytest.mark.parametrize("site", ["resid", "mlp"])
def test_the_fast_map_is_exact_at_the_tokens_that_differ(site):
    model, sides = (
        tiny.model("gpt2"),
        (["A man is in it, so", "It is a cat"], ["A day is to it, so", "It is no cat"]),
    )
    fast, exact = (wb.patch(model, *sides, site=site, answers=ANSWERS, exact=each) for each in (False, True))
    for pair, texts in enumerate(zip(*sides, strict=True)):
        true, false = (tiny.reference("gpt2")[1](text).input_ids for text in texts)
        differ = [-back for back in range(1, min(len(true), len(false))) if true[-back] != false[-back]]
        torch.testing.assert_close(fast.changes[pair, :, differ], exact.changes[pair, :, differ])
        assert exact.changes[pair, :, differ].any()


def test_a_column_names_the_tokens_of_every_template(toy):
    true = ["The lemon is yellow.", "The frog is green.", "The frog is green", "The pea is green"]
    false = ["The lemon is red.", "The frog is red.", "The cherry is green", "The swan is green"]
    found = wb.patch(toy.model, true, false, judge=toy.judge)
    assert found.tokens[:3] == ["cherry → frog | swan → pea", "red → yellow | is | …", ". | green"]


def test_the_largest_effect_may_be_negative_and_has_students_interval():
    changes = torch.tensor([[[0.2, -1.0]], [[0.4, -1.5]], [[0.3, -0.2]]])
    pairs = pd.DataFrame(
        {"true_margin": [1.0] * 3, "false_margin": -1.0, "true_length": 4, "false_length": 4}
    )
    found = wb.Patching(changes, pairs, [], {}, site="heads")
    assert found.top(2) == [(0, 1), (0, 0)] and "head 1 restores -45%" in repr(found)
    wanted = stats.ttest_1samp(changes[:, 0, 1].numpy() / 2, 0).confidence_interval()
    assert found.to_frame().loc[0, ["low", "high"]].tolist() == pytest.approx(wanted, abs=1e-6)
    with pytest.raises(ValueError, match="is no map"):
        found.correlation(found.effect)
    # An effect that is the same share of every pair's own gap leaves no doubt.
    in_step = replace(found, pairs=pairs.assign(true_margin=[1.0, 3.0, 2.0]))
    assert in_step.interval[:, 0, 0] == pytest.approx([0.1, 0.1], abs=1e-6)
    assert np.isnan(replace(found, changes=changes[:1], pairs=pairs[:1]).interval).all()


@pytest.mark.filterwarnings("ignore:The false prompts favour")
@pytest.mark.parametrize("exact", [True, False])
def test_patching_into_the_true_prompts_is_the_mirror_image(exact):
    options = {"answers": ANSWERS, "site": "heads", "exact": exact}
    found = wb.patch(tiny.model(), TRUE, FALSE, into="true", **options)
    mirrored = wb.patch(tiny.model(), FALSE, TRUE, **options)
    torch.testing.assert_close((found.changes, found.effect), (mirrored.changes, mirrored.effect))
    np.testing.assert_allclose(found.interval, mirrored.interval, atol=1e-4)
    assert "false into true" in repr(found) and "removes" in repr(found) and "restores" in repr(mirrored)


@pytest.mark.filterwarnings("ignore:The false prompts favour")
@pytest.mark.parametrize("family", families.FAST)
def test_skipping_layers_and_positions_changes_nothing(family, monkeypatch):
    def maps():
        patch = partial(wb.patch, tiny.model(family), TRUE, FALSE, answers=ANSWERS)
        return [patch(site="mlp").changes, patch(site="heads", position=-2, to=[(2, 1)]).changes]

    fast = maps()
    families.without_the_fast_pass(monkeypatch)
    monkeypatch.setattr("workbench.passes.pairs.OnStack", None)
    torch.testing.assert_close(fast, maps(), atol=2e-4, rtol=0)


def test_the_default_answers_are_the_prompts_own_and_a_position_confines_the_patch(toy):
    true, false = (toy.judge.ask(f"The lemon is {colour}.") for colour in ("yellow", "red"))
    found = wb.patch(toy.model, true, false, site="heads", position=-2)
    assert found.pairs[["true_answer", "false_answer"]].iloc[0].tolist() == [" Yes", " No"]
    assert found.gap > 5 and found.effect.abs().max() < 0.01
    with pytest.warns(UserWarning, match="nearly the same next token"):
        wb.patch(toy.model, "The lemon is yellow.", "The lemon is red.")
    with pytest.warns(UserWarning, match="check the order"):
        wb.patch(toy.model, false, true, answers=[ANSWERS])


@pytest.mark.parametrize("exact", [True, False])
def test_batches_gradient_modes_and_conversations_change_nothing(exact):
    model, options = tiny.model(), {"site": "mlp", "exact": exact}
    expected = wb.patch(model, TRUE, FALSE, chat=True, **options)
    talks = [[[{"role": "user", "content": text}] for text in side] for side in (TRUE, FALSE)]
    with torch.inference_mode():
        found = wb.patch(model, *talks, batch_tokens=30, **options)
    torch.testing.assert_close(found.changes, expected.changes, atol=1e-4, rtol=0)
    assert found.changes.any() and expected.prompt.chat and not found.changes.requires_grad


@pytest.mark.filterwarnings("ignore:The false prompts favour")
def test_answers_may_be_token_ids():
    model, (plain, tokenizer) = tiny.model(), tiny.reference("llama")
    found = wb.patch(model, TRUE[:1], FALSE[:1], answers=[(300, 301)], exact=False)
    scores = plain(torch.tensor([tokenizer(TRUE[0]).input_ids])).logits[0, -1]
    assert found.pairs["true_margin"][0] == pytest.approx((scores[300] - scores[301]).item(), abs=1e-4)
    ids = tuple(tokenizer(word, add_special_tokens=False).input_ids[0] for word in ANSWERS)
    expected = wb.patch(model, TRUE, FALSE, answers=ANSWERS, exact=False)
    for answers in (ids, [ids, ANSWERS, ids], torch.tensor([ids] * 3), np.array(ids)):
        assert torch.equal(
            wb.patch(model, TRUE, FALSE, answers=answers, exact=False).changes, expected.changes
        )


def test_a_position_beyond_one_pairs_span_leaves_it_unchanged():
    options = {"answers": ANSWERS, "position": -3}
    found = wb.patch(tiny.model(), TRUE, FALSE, batch_tokens=1, **options)
    assert found.changes[0].any() and not found.changes[2].any()
    torch.testing.assert_close(found.changes, wb.patch(tiny.model(), TRUE, FALSE, **options).changes)


@pytest.mark.filterwarnings("ignore:The false prompts favour")
def test_a_hook_left_on_the_model_sees_whole_prompts():
    model = tiny.model()

    def double_second_token(x, hook):
        return torch.cat([x[:, :1], 2 * x[:, 1:2], x[:, 2:]], dim=1)

    tokenizer = tiny.reference("llama")[1]
    with model.hooks(fwd_hooks=[("blocks.1.hook_attn_out", double_second_token)]):
        scores = model(torch.tensor([tokenizer(TRUE[0]).input_ids]))[0, -1]
        true, false = scores.argmax().item(), scores.argmin().item()
        found = wb.patch(model, TRUE[0], FALSE[0], answers=(true, false), exact=False)
    assert found.pairs["true_margin"][0] == pytest.approx((scores[true] - scores[false]).item(), abs=1e-4)


def test_a_block_in_training_mode_moves_no_map():
    model, questions = wb.load(tiny.folder("gpt2")), tiny.awkward_questions()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.5
    activations = wb.collect(model, questions)

    def maps():
        patchings = [wb.patch(model, TRUE, FALSE, answers=ANSWERS, exact=exact) for exact in (True, False)]
        return [each.effect for each in (*patchings, wb.causal_map(model, activations, questions))]

    expected = maps()
    model.blocks[1].train()
    torch.testing.assert_close(maps(), expected)
    assert model.blocks[1].training


def test_the_site_is_a_field_and_not_read_from_the_record(toy):
    found = wb.patch(toy.model, "The lemon is yellow.", "The lemon is red.", judge=toy.judge, site="heads")
    bare = replace(found, provenance={})
    assert (bare.site, bare.exact, bare.prompt, repr(bare)) == ("heads", True, toy.judge.format, repr(found))


def test_paste_is_an_ordinary_hook_function(toy):
    texts = [toy.judge.ask(f"The lemon is {colour}.") for colour in ("yellow", "red")]
    true, false = (torch.tensor([tiny.reference(str(toy.folder))[1](text).input_ids]) for text in texts)
    name, mask = "blocks.2.attn.hook_z", (torch.arange(10) == 3)[None, None]
    source = toy.model.run_with_cache(true)[1][name]
    hook = lambda z, hook: paste(z, hook, source=source, mask=mask)  # noqa: E731
    patched = toy.model.run_with_hooks(false, fwd_hooks=[(name, hook)])
    assert patched[0, -1].argmax() == toy.model(true)[0, -1].argmax() != toy.model(false)[0, -1].argmax()


def test_the_figure_holds_the_effects_beside_the_probes_and_keeps_tokens_as_text(toy):
    found = wb.patch(toy.model, "The lemon is yellow.", "The lemon is red.", judge=toy.judge)
    probes = wb.probe(wb.collect(toy.model, toy.statements[:80]))
    figure = replace(found, tokens=["<b>$x$"] * 4).figure(beside=probes)
    np.testing.assert_array_equal(figure.data[0].z, probes.accuracy)
    np.testing.assert_array_equal(figure.data[1].z, found.effect)
    assert figure.layout.xaxis2.ticktext[0] == "&lt;b&gt;&#36;x&#36;"


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ((TRUE, FALSE[:2]), {}, "3 true and 2 false"),
        (([], []), {}, "one or more pairs"),
        ((TRUE, TRUE), {}, "are the same"),
        (([TRUE[0], FALSE[0]], [FALSE[0], TRUE[0]]), {"answers": ANSWERS}, "no gap"),
        ((TRUE, FALSE), {"site": "z"}, "unknown"),
        ((TRUE, FALSE), {"into": "clean"}, "unknown"),
        ((TRUE, FALSE), {"to": [(2, 1)], "via": "z"}, "unknown"),
        ((TRUE, FALSE), {"via": "q"}, "no path"),
        ((TRUE, FALSE), {"to": "logits", "via": "q"}, "no path"),
        ((TRUE, FALSE), {"to": [(2, 1)], "via": "logits"}, "no path"),
        ((TRUE, FALSE), {"to": []}, "No heads"),
        ((TRUE, FALSE), {"to": [(3, 1)]}, "no head 1 in layer 3"),
        ((TRUE, FALSE), {"to": [(2, 1), (0, 1)], "site": "heads"}, "above no sender"),
        ((TRUE, FALSE), {"answers": " Yes"}, "answers="),
        ((TRUE, FALSE), {"answers": [ANSWERS]}, "for each pair"),
        ((TRUE, FALSE), {"answers": (" Yes", " zebras")}, "not one token"),
        *[
            ((TRUE, FALSE), {"answers": pair}, "two different token ids")
            for pair in [(5, 5), (5, 10**6), (-1, 5), (5.0, 6.0), (True, False), (" Yes", 5)]
        ],
        ((TRUE, FALSE), {"answers": ANSWERS, "judge": wb.Judge()}, "its own prompt"),
        *[((TRUE, FALSE), {"position": value}, "position=") for value in (0, -99, -1.0, float("nan"))],
        *[((TRUE, FALSE), {"batch_tokens": value}, "batch_tokens=") for value in (0, -1, 1e80)],
    ],
)
def test_bad_input_is_refused(prompts, options, message):
    with pytest.raises(ValueError, match=message):
        wb.patch(tiny.model(), *prompts, **options)


def test_the_causal_map_works_in_inference_mode(toy):
    activations, questions = wb.collect(toy.model, toy.questions[:40]), toy.questions[40:52]
    with torch.inference_mode():
        found = wb.causal_map(toy.model, activations, questions)
    assert found.top(1) == [toy.planted["causal"]]
    torch.testing.assert_close(found.effect, wb.causal_map(toy.model, activations, questions).effect)
