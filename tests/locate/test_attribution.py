"""Attribution, readers and the logit lens, against plain Hugging Face with torch hooks."""

from contextlib import ExitStack

import families
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

import workbench as wb
from workbench.planted import toy_weights

PROMPTS = ["The old man had gone to the house by the water.", "Nobody knew", "The old house was cold, and"]
ANSWERS = [(" Yes", " No"), (" the", " a"), (" No", " of")]
TRUE, FALSE = (
    ["The lemon is yellow.", "My old frog is green."],
    ["The lemon is red.", "My old frog is white."],
)
VECTOR = torch.arange(32.0).cos()
UNIT = VECTOR / VECTOR.norm()


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


def blocks_and_norm(plain):
    body = plain.base_model
    [norm] = [getattr(body, name) for name in ("ln_f", "norm", "final_layer_norm") if hasattr(body, name)]
    return body.h if hasattr(body, "h") else body.layers, norm


def run(family, text, answers, before=(), after=()):
    """The margin, under torch's hooks `before` and `after` modules."""
    plain, tokenizer = tiny.reference(family)
    with ExitStack() as hooks:
        for module, hook in before:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        for module, hook in after:
            hooks.enter_context(module.register_forward_hook(hook))
        scores = plain(torch.tensor([tokenizer(text).input_ids])).logits[0, -1]
    first, second = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in answers)
    return (scores[first] - scores[second]).item(), first, second


def noting(into):
    return lambda module, inputs, *output: into.append((output or inputs)[0].clone())


def held(norm, whole, part):
    """A norm's output for a part of its input, less its bias: the whole's scale, got by running the norm."""
    centre = (lambda x: x - x.mean()) if isinstance(norm, torch.nn.LayerNorm) else (lambda x: x)
    return (
        (norm(part * 1e4) - norm(0 * part))
        * centre(part).std(correction=0).hypot(centre(part).mean())
        / (centre(whole).square().mean() + getattr(norm, "eps", 1e-6)).sqrt()
    )


def parts_by_hand(family, text, answers):
    """The margin, and the shares of the heads, the MLPs and the embeddings with the biases."""
    plain = tiny.reference(family)[0]
    (blocks, norm), projections = blocks_and_norm(plain), tiny.output_projections(plain)
    sandwich, z, mlps, ends = hasattr(blocks[0], "post_feedforward_layernorm"), [], [], []
    before = [*((each, noting(z)) for each in projections), (blocks[0], noting(ends)), (norm, noting(ends))]
    after = [(each.post_feedforward_layernorm if sandwich else each.mlp, noting(mlps)) for each in blocks]
    margin, first, second = run(family, text, answers, before, after)
    rest, final = (each[0, -1] for each in ends)
    u = plain.get_output_embeddings().weight[first] - plain.get_output_embeddings().weight[second]
    shrunk, count = margin / (norm(final) @ u), plain.config.num_attention_heads  # by a soft cap
    heads = torch.zeros(len(blocks), count)
    for layer, (block, out) in enumerate(zip(blocks, projections, strict=True)):
        own = z[layer][0, -1]
        rest = rest + out(0 * own)
        for head in range(count):
            written = out(own * (torch.arange(len(own)) * count // len(own) == head)) - out(0 * own)
            written = held(block.post_attention_layernorm, out(own), written) if sandwich else written
            heads[layer, head] = held(norm, final, written) @ u
    by_mlp = torch.stack([held(norm, final, each[0, -1]) @ u for each in mlps])
    return margin, shrunk * heads, shrunk * by_mlp, shrunk * (held(norm, final, rest) + norm(0 * rest)) @ u


@pytest.mark.parametrize("family", families.FAST)
def test_each_share_and_their_sum_agree_with_hugging_face(family):
    found = wb.attribute(tiny.model(family), PROMPTS, answers=ANSWERS)
    margins, heads, mlps, rests = zip(
        *(parts_by_hand(family, *each) for each in zip(PROMPTS, ANSWERS, strict=True)), strict=True
    )
    torch.testing.assert_close(found.by_head, torch.stack(heads), atol=5e-4, rtol=0)
    torch.testing.assert_close(found.by_mlp, torch.stack(mlps), atol=5e-4, rtol=0)
    assert found.rest == pytest.approx(float(sum(rests)) / 3, abs=5e-4)
    assert float(found.heads.sum() + found.mlps.sum()) + found.rest == pytest.approx(
        sum(margins) / 3, abs=1e-4
    )


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_processed_weights_give_the_same_shares(family):
    if tiny.HOOKED and family == "gemma2":
        pytest.skip("the tiny Gemma is put together by hand")
    model = wb.load(tiny.folder(family))
    model.process_weights_() if tiny.HOOKED else model.enable_compatibility_mode(disable_warnings=True)
    raw, processed = (wb.attribute(each, PROMPTS, answers=ANSWERS) for each in (tiny.model(family), model))
    torch.testing.assert_close(processed.mlps, raw.mlps, atol=1e-3, rtol=0)
    assert processed.total == pytest.approx(raw.total, abs=1e-3)


@pytest.mark.skipif(not tiny.HOOKED, reason="only HookedTransformer builds one")
def test_a_model_of_attention_alone_has_no_mlps_share():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = dict(n_layers=2, d_model=32, d_head=8, n_ctx=64, d_vocab=600, attn_only=True, device="cpu")
    model = HookedTransformer(
        HookedTransformerConfig(**sizes, normalization_type=None), tiny.reference("gpt2")[1]
    )
    found = wb.attribute(model, "Nobody knew", answers=(300, 301))
    embedded = model.run_with_cache(torch.tensor([tiny.reference("gpt2")[1]("Nobody knew").input_ids]))[1][
        "resid_pre", 0
    ]
    assert found.rest == pytest.approx(
        (embedded[0, -1] @ (model.W_U[:, 300] - model.W_U[:, 301])).item(), abs=1e-5
    )
    assert not found.mlps.any() and wb.readers(model, PROMPTS, VECTOR, answers=ANSWERS).mlps is None


@pytest.mark.parametrize("family", families.SLOW)
def test_another_family_is_refused_by_name(family):
    with pytest.raises(ValueError, match=f"norms and scales of {tiny.CONFIGS[family][0]}"):
        wb.attribute(tiny.model(family), PROMPTS, answers=ANSWERS)


@pytest.mark.parametrize(("family", "layer", "position"), [("gemma2", None, -1), ("llama", 2, -2)])
def test_a_projection_is_split_among_the_layers_below_it(family, layer, position):
    (blocks, norm), streams = blocks_and_norm(tiny.reference(family)[0]), []
    for text in PROMPTS:
        run(
            family,
            text,
            ANSWERS[0],
            [(each, noting(streams)) for each in (blocks[0], blocks[layer] if layer else norm)],
        )
    embedded, projected = torch.stack([each[0, position] @ UNIT for each in streams]).view(3, 2).T
    found = wb.attribute(
        tiny.model(family), PROMPTS, onto=wb.Direction(VECTOR, layer, position) if layer else VECTOR
    )
    torch.testing.assert_close(found.totals, projected, atol=1e-4, rtol=0)
    assert found.rest == pytest.approx(embedded.mean().item(), abs=1e-4)
    assert not found.heads[layer or 3 :].any()


def test_the_toys_causal_head_writes_the_answer_and_the_belief(toy):
    model, causal = toy.model, toy.planted["causal"]
    true, false = (wb.attribute(model, side, judge=toy.judge) for side in (TRUE, FALSE))
    gap = wb.patch(model, TRUE, FALSE, judge=toy.judge, position=-1).gap
    assert (true - false).top(1) == [causal] and (true - false).heads[causal] == pytest.approx(gap, rel=0.02)
    assert false.top(1) == [causal] and false.heads[causal] < 0 and "2.3 -" in false.describe()
    belief = wb.Direction(torch.eye(80)[toy_weights.BELIEF], 3, judge=toy.judge)
    bare, asked = (wb.attribute(model, each, onto=belief) for each in (TRUE, list(map(toy.judge.ask, TRUE))))
    assert bare.top(1) == [causal] and torch.equal(bare.by_head, asked.by_head)


def test_each_prompt_is_put_in_the_directions_judges_prompt_once():
    model, judge = tiny.model(), wb.Judge.plain("Is it so? {statement} Say:")
    whole = list(map(judge.ask, PROMPTS))
    mixed = wb.attribute(model, [whole[0], *PROMPTS[1:]], onto=wb.Direction(VECTOR, -1, judge=judge))
    answers = pd.Series(ANSWERS)  # a table's column
    torch.testing.assert_close(
        mixed.by_head, wb.attribute(model, whole, onto=wb.Direction(VECTOR, 2)).by_head
    )
    assert torch.equal(*(wb.attribute(model, whole, answers=own).totals for own in (answers, ANSWERS)))


def test_a_detector_is_read_where_it_scores(toy):
    detector = wb.fit_detector(toy.model, toy.statements[:80], layer=2)
    found = wb.attribute(toy.model, TRUE + FALSE, onto=detector)
    scores = found.totals * detector.weight.norm() + detector.bias
    assert scores.tolist() == pytest.approx(detector.score(toy.model, TRUE + FALSE), abs=1e-3)


def test_the_toys_verdict_is_read_by_the_causal_head_alone(toy):
    found = wb.readers(toy.model, TRUE, torch.eye(80)[toy_weights.VERDICT], judge=toy.judge)
    assert found.top(1) == [toy.planted["causal"]] and found.heads.abs().flatten().sort().values[-2] < 0.05
    assert found.heads.max().item() == pytest.approx(
        wb.attribute(toy.model, TRUE, judge=toy.judge).heads.max().item(), rel=0.05
    )


@pytest.mark.parametrize(("family", "tokens"), [("llama", None), ("pythia", None), ("gpt2", 2)])
def test_a_blind_reader_agrees_with_hand_written_hooks(family, tokens, monkeypatch):
    plain = tiny.reference(family)[0]
    block, out = blocks_and_norm(plain)[0][1], tiny.output_projections(plain)[1]
    ln1, ln2 = (
        (block.ln_1, block.ln_2)
        if family == "gpt2"
        else (block.input_layernorm, block.post_attention_layernorm)
    )

    def blind(module, inputs):
        x = inputs[0].clone()
        x[:, -(tokens or 0) :] -= (x[:, -(tokens or 0) :] @ UNIT)[..., None] * UNIT
        return x

    heads, mlps = [], []
    for text, answers in zip(PROMPTS, ANSWERS, strict=True):
        z, base = [], run(family, text, answers)[0]
        run(family, text, answers, [(ln1, blind), (out, noting(z))])
        third = torch.arange(z[0].shape[-1]) * plain.config.num_attention_heads // z[0].shape[-1] == 3
        heads.append(
            base
            - run(family, text, answers, [(out, lambda _, own, z=z, third=third: z[0].where(third, own[0]))])[
                0
            ]
        )
        mlps.append(base - run(family, text, answers, [(ln2, blind)])[0])
    if family == "gpt2":
        families.without_the_fast_pass(monkeypatch)
    found, estimate = (
        wb.readers(tiny.model(family), PROMPTS, VECTOR, answers=ANSWERS, tokens=tokens, exact=exact)
        for exact in (True, False)
    )
    assert found.by_head[:, 1, 3].tolist() == pytest.approx(heads, abs=1e-4) and max(map(abs, heads)) > 1e-3
    assert found.by_mlp[:, 1].tolist() == pytest.approx(mlps, abs=1e-4)
    assert (estimate.by_head - found.by_head).norm() < 0.3 * found.by_head.norm()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_lens_agrees_with_hugging_face_base_and_steered(family):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    (blocks, norm), shift = blocks_and_norm(plain), tiny.random_shift(model)
    found = wb.logit_lens(model, PROMPTS, answers=ANSWERS, intervention=shift)
    for number, (text, answers) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        for side, vector in enumerate([None, shift.vector]):
            streams = []
            with tiny.shifted(plain, vector, len(tokenizer(text).input_ids) - 1):
                run(family, text, answers, [(each, noting(streams)) for each in (*blocks, norm)])
            margins = [run(family, text, answers, [(norm, lambda *_, x=x: x)])[0] for x in streams]
            assert found.margins[side, number].tolist() == pytest.approx(margins, abs=1e-4)
    likeliest = plain.lm_head(norm(streams[2][0, -1])).topk(3).indices
    ours = found.tokens.query("run == 'Steered' and prompt == 2 and layer == 2")["token"]
    assert ours.tolist() == [tokenizer.decode([token]) for token in likeliest]
    assert list(found.figure(2).data[2].x) == pytest.approx(found.steered.tolist())


def test_the_lens_sees_the_toys_answer_come_in_the_causal_layer(toy):
    found = wb.logit_lens(toy.model, TRUE, judge=toy.judge)
    assert (found.margin > 0).tolist() == [False, False, False, True, True] and found.steered is None
    assert found.to_frame()["token"].tolist() == [" No"] * 3 + [" Yes"] * 2 and "block 2" in found.describe()
    assert wb.logit_lens(toy.model, toy.judge.ask(FALSE[0])).answers == [[" No", " Yes"]]


def test_a_map_has_intervals_and_is_drawn_beside_the_probes(toy):
    found = wb.attribute(toy.model, toy.statements.frame["statement"][:9], judge=toy.judge)
    best = found.to_frame().iloc[0]
    interval = stats.ttest_1samp(found.by_head[:, 2, 3].double(), 0).confidence_interval()
    assert (best["layer"], best["head"]) == (2, 3)
    assert [best["value_low"], best["value_high"]] == pytest.approx(list(interval))
    figure = found.figure(beside=wb.probe(wb.collect(toy.model, toy.statements[:40], window=1)))
    drawn = [each for each in figure.data if each.type == "heatmap"][1].z
    assert drawn[:, :-1] == pytest.approx(found.heads) and drawn[:, -1] == pytest.approx(found.mlps)
    assert figure.layout.xaxis2.ticktext[-1] == "MLP"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wb.attribute(m, PROMPTS), "Give answers="),
        (lambda m: wb.attribute(m, PROMPTS, answers=ANSWERS, onto=VECTOR), "Give answers="),
        (lambda m: wb.attribute(m, [], answers=ANSWERS[0]), "no prompts"),
        (lambda m: wb.attribute(m, PROMPTS, answers=ANSWERS[:2]), "one such pair for each"),
        (lambda m: wb.attribute(m, PROMPTS, answers=(" Yes", " Yes indeed")), "one token"),
        (lambda m: wb.attribute(m, PROMPTS, onto=torch.ones(7)), "wrong width"),
        (lambda m: wb.attribute(m, PROMPTS, onto=wb.Direction(VECTOR, 9)), "no layer 9"),
        (lambda m: wb.attribute(m, PROMPTS, onto=wb.Direction(VECTOR, 1, -99)), "no position -99"),
        (lambda m: wb.logit_lens(m, PROMPTS, answers=(" Yes", " Yes indeed")), "one token"),
        (lambda m: wb.logit_lens(m, PROMPTS, top=0), "top=0"),
        (lambda m: wb.readers(m, PROMPTS, VECTOR), "answers= or judge="),
        (lambda m: wb.readers(m, PROMPTS, VECTOR, answers=ANSWERS, tokens=0), "tokens=0"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(call, message):
    model, calls = tiny.model(), []
    with (
        model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: calls.append(x))]),
        pytest.raises(ValueError, match=message),
    ):
        call(model)
    assert not calls


@pytest.mark.slow
def test_gpt2s_name_movers_and_induction_heads_are_the_published_ones():
    model, (true, _, answers) = wb.load("openai-community/gpt2"), wb.ioi_pairs(16)
    found = wb.attribute(model, true, answers=answers)
    assert {head: bool(found.heads[head] > 0) for head in found.top(5)} == {
        **dict.fromkeys([(9, 9), (9, 6), (10, 0)], True),
        **dict.fromkeys([(10, 7), (11, 10)], False),
    }
    assert set(wb.head_scores(model, "induction").top(5)) == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert wb.explain(model, (9, 9), [], text=true[:1], position=-1).promoted[0] == answers[0][0]
    assert {name for name, _ in answers} >= set(
        wb.explain(model, (9, 9), [], text=true, position=-1).promoted[:4]
    )
