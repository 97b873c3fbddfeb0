"""Paths and circuits, against hooks written by hand on plain Hugging Face, and against planted answers."""

import io
from contextlib import ExitStack
from functools import cache

import families
import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench import plots

pytestmark = pytest.mark.filterwarnings("ignore:The false prompts favour")

# Three templates and lengths. The second pair's own lengths differ too.
TRUE = ["We know the water is wet, so", "We know the old man had gone, so", "We know it is a man and"]
FALSE = [
    "We know the house is wet, so",
    "We know the wonderful zebra had gone, so",
    "We know it is no man and",
]
ANSWERS = (" Yes", " No")
FAMILIES = ["gpt2", "llama", *([] if tiny.HOOKED else ["granite"])]  # plain, grouped, and off the fast pass


class ByHand:
    """One pair on plain Hugging Face, in which every query head has its own copy of its keys and values."""

    def __init__(self, family, base, source):
        self.plain, tokenizer = ungrouped(family), tiny.reference(family)[1]
        self.base, self.source = (tokenizer(text).input_ids for text in (base, source))
        opening = next(
            at for at, pair in enumerate(zip(self.base, self.source, strict=False)) if len(set(pair)) > 1
        )
        self.span = min(len(self.base), len(self.source)) - opening
        self.answers = [tokenizer(word, add_special_tokens=False).input_ids[0] for word in ANSWERS]
        self.heads = self.plain.config.num_attention_heads
        self.margin, self.own = self.run(self.base)
        self.other = self.run(self.source)[1]

    def run(self, ids, edit=lambda name, layer, x: None, embeddings=None):
        """The margin, and every q, k, v and z as [pos, head, d_head]. `edit` changes them in place."""
        seen = {}

        def visit(names, layer, flat):
            parts = [
                each.clone().unflatten(-1, (self.heads, -1)) for each in flat[0].chunk(len(names), dim=-1)
            ]
            for name, part in zip(names, parts, strict=True):
                edit(name, layer, part)
                seen[name, layer] = part
            return torch.cat([part.flatten(1) for part in parts], dim=-1)[None]

        with ExitStack() as hooks:
            for layer, output in enumerate(tiny.output_projections(self.plain)):
                hooks.enter_context(
                    output.register_forward_pre_hook(lambda _, x, at=layer: visit("z", at, x[0]))
                )
                for names, module in projections(self.plain, layer).items():
                    hook = lambda _, __, y, names=names, at=layer: visit(names, at, y)  # noqa: E731
                    hooks.enter_context(module.register_forward_hook(hook))
            given = (
                {"input_ids": torch.tensor([ids])} if embeddings is None else {"inputs_embeds": embeddings}
            )
            yes, no = self.plain(**given).logits[0, -1, self.answers]
        return yes - no, seen

    def path(self, sender, receivers, via):
        def hold(name, layer, z):
            if name == "z":
                z[:] = self.own["z", layer]
                if layer == sender[0]:
                    z[-self.span :, sender[1]] = self.other["z", layer][-self.span :, sender[1]]

        def feed(name, layer, x):
            for at, head in receivers:
                if name in via and at == layer:
                    x[:, head] = recorded[name, layer][:, head]

        direct, recorded = self.run(self.base, hold)
        return (self.run(self.base, feed)[0] if receivers else direct) - self.margin

    def keeping(self, kept):
        def swap(name, layer, z):
            others = [head for head in range(self.heads) if (layer, head) not in kept]
            if name == "z":
                z[-self.span :, others] = self.other["z", layer][-self.span :, others]

        return self.run(self.base, swap)[0].item()


def projections(plain, layer):
    if hasattr(plain, "transformer"):
        return {"qkv": plain.transformer.h[layer].attn.c_attn}
    return {name: getattr(plain.model.layers[layer].self_attn, f"{name}_proj") for name in "qkv"}


@cache
def ungrouped(family):
    grouped = tiny.reference(family)[0]
    if family == "gpt2":
        return grouped
    heads, groups = grouped.config.num_attention_heads, grouped.config.num_key_value_heads
    config = type(grouped.config)(**grouped.config.to_dict() | {"num_key_value_heads": heads})
    weights = grouped.state_dict()
    for name in [name for name in weights if "k_proj" in name or "v_proj" in name]:
        weights[name] = (
            weights[name].unflatten(0, (groups, -1)).repeat_interleave(heads // groups, 0).flatten(0, 1)
        )
    plain = type(grouped)(config)
    plain.load_state_dict(weights)
    return plain.eval().requires_grad_(False)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("via", "into"), [("q", "false"), ("k", "true"), ("v", "false"), (None, "true"), ("logits", "true")]
)
def test_a_path_patch_equals_hooks_written_by_hand(family, via, into):
    model, receivers = tiny.model(family), [] if via == "logits" else [(1, 2), (2, 0), (2, 3)]
    options = {"to": receivers or None, "via": via, "into": into}
    found = wb.patch(model, TRUE, FALSE, answers=ANSWERS, site="heads", **options)
    for ours, *texts in zip(found.changes, FALSE, TRUE, strict=True):
        pair = ByHand(family, *(texts if into == "false" else texts[::-1]))
        for sender in [(0, 1), (1, 2), (1, 3), (2, 0)]:
            assert ours[sender].item() == pytest.approx(
                pair.path(sender, receivers, via or "qkv").item(), abs=1e-4
            )
    assert found.changes[:, :2].abs().max() > 0.01 and tiny.hook_count(model) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_faithfulness_equals_hooks_written_by_hand(family):
    model, kept = tiny.model(family), [(0, 1), (1, 0), (1, 3), (2, 2)]
    pairs = [ByHand(family, *texts) for texts in zip(TRUE, FALSE, strict=True)]
    whole, empty, own = np.mean(
        [(pair.margin.item(), pair.keeping([]), pair.keeping(kept)) for pair in pairs], axis=0
    )
    found = wb.faithfulness(model, TRUE, FALSE, kept, answers=ANSWERS, batch_tokens=30)
    assert found.share == pytest.approx((own - empty) / (whole - empty), abs=1e-3)
    assert found.low < found.share < found.high and "from the false prompts" in repr(found)
    for heads, share in [([], 0), (list(np.ndindex(3, model.cfg.n_heads)), 1)]:
        found = wb.faithfulness(model, TRUE, FALSE, heads, answers=ANSWERS)
        assert (found.share, found.random) == pytest.approx((share, share), abs=1e-3)


def test_the_scores_are_integrated_gradients_on_the_pairs_that_are_not_held_out():
    found, scores, gaps = wb.circuit(tiny.model(), TRUE, FALSE, answers=ANSWERS, size=5), 0, 0
    for texts in found.pairs.query("not held_out")[["true", "false"]].to_numpy():
        pair = ByHand("llama", *texts)
        true, false = (pair.plain.model.embed_tokens(torch.tensor([ids])) for ids in (pair.base, pair.source))
        gaps, span = gaps + pair.margin - pair.run(pair.source)[0], slice(-pair.span, None)
        for share in (0.1, 0.3, 0.5, 0.7, 0.9):
            between = true.clone()
            between[:, span] += share * (false[:, span] - true[:, span])
            margin, seen = pair.run(None, embeddings=between.requires_grad_())
            slopes = enumerate(torch.autograd.grad(margin, [seen["z", layer] for layer in range(3)]))
            terms = [
                (pair.own["z", at][span] - pair.other["z", at][span]) * slope[span] for at, slope in slopes
            ]
            scores += torch.stack(terms).sum(dim=(1, 3)) / 5
    torch.testing.assert_close(found.scores, scores / gaps, atol=1e-3, rtol=1e-3)
    assert found.heads == [divmod(at, 8) for at in scores.abs().flatten().topk(5).indices.tolist()]
    ranked = [
        ByHand("llama", *texts) for texts in found.pairs.query("not held_out")[["true", "false"]].to_numpy()
    ]
    direct = found.paths.set_index(["sender", "receiver"])["effect"][
        "L{}H{}".format(*found.heads[0]), "logits"
    ]
    lost = -sum(pair.path(found.heads[0], [], "") for pair in ranked)
    assert direct == pytest.approx((lost / gaps).item(), abs=1e-3)
    [texts] = found.pairs.query("held_out")[["true", "false"]].to_numpy()
    pair = ByHand("llama", *texts)
    own, empty = pair.keeping(found.heads), pair.keeping([])
    assert found.share == pytest.approx((own - empty) / (pair.margin.item() - empty), abs=1e-3)


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


def claims(toy):
    """Pairs that differ in the colour that is claimed."""
    frame = toy.statements.to_frame()[:32]
    return [frame.query(f"label == {label}")["statement"].tolist() for label in (1, 0)]


@pytest.fixture(scope="module")
def found(toy):
    """From pairs that differ in the claim, and pairs that differ in the thing."""
    true, false = claims(toy)
    others = [text.replace(text.split()[-3], "swan" if "white" not in text else "frog") for text in true]
    return wb.circuit(toy.model, true * 2, false + others, judge=toy.judge)


def test_the_toys_circuit_is_the_planted_one(toy, found):
    assert set(found.heads) == {(0, 1), (0, 4), toy.planted["causal"]} and found.share > 0.99
    assert found.curve.set_index("size")["random"][3] < 0.1
    paths = found.paths.query("abs(effect) > 0.05")
    assert set(zip(paths.sender, paths.receiver, strict=True)) == {
        ("L0H1", "L2H3"),
        ("L0H4", "L2H3"),
        ("L2H3", "logits"),
    }
    # Where both prompts name one thing, the head that recalls its colour does the same in both.
    assert set(wb.circuit(toy.model, *claims(toy), judge=toy.judge).heads) == {(0, 4), toy.planted["causal"]}


def test_the_toys_path_ends_in_the_causal_heads_values(toy):
    def effect(head, via):
        true, false = (side[:2] for side in claims(toy))
        return wb.patch(toy.model, true, false, judge=toy.judge, site="heads", to=[head], via=via).effect

    assert (effect(toy.planted["causal"], "v") > 0.05).nonzero().tolist() == [[0, 4]]
    assert effect(toy.planted["causal"], "q").abs().max() < 0.01
    assert effect(toy.planted["decodable"], "v").abs().max() < 0.01


def test_a_restored_circuit_keeps_only_its_heads_and_the_toy_still_answers(toy, found, tmp_path):
    wb.save(found, tmp_path / "circuit.safetensors")
    restored = wb.restore(tmp_path / "circuit.safetensors")
    assert (restored.heads, repr(restored)) == (found.heads, repr(found)) and found.share_by_means > 0.95
    prompts = [toy.judge.ask(f"The pearl is {colour}.") for colour in ("white", "red")]
    assert wb.generate(toy.model, prompts, restored, max_new_tokens=1) == [" Yes", " No"]
    with restored.apply(toy.model):
        cache = toy.model.run_with_cache(torch.tensor(tiny.reference(str(toy.folder))[1](prompts).input_ids))[
            1
        ]
    z = torch.stack([cache[f"blocks.{layer}.attn.hook_z"][:, -1] for layer in range(4)], dim=1)
    at_their_means = torch.isclose(z, found.means[-1]).all(dim=-1).all(dim=0)
    assert {tuple(head) for head in (~at_their_means).nonzero().tolist()} == set(found.heads)


def test_the_means_are_the_false_prompts_by_position_from_the_end():
    found = wb.circuit(tiny.model(), TRUE, FALSE, answers=ANSWERS, size=24)
    pairs = [
        ByHand("llama", *texts) for texts in found.pairs.query("not held_out")[["true", "false"]].to_numpy()
    ]
    assert len(found.means) == max(pair.span for pair in pairs) > min(pair.span for pair in pairs)
    for back in range(1, len(found.means) + 1):
        own = torch.stack([pair.other["z", 2][-back] for pair in pairs if back <= pair.span])
        torch.testing.assert_close(found.means[-back, 2], own.mean(dim=0), atol=1e-4, rtol=0)
    assert found.hooks() == [] and found.share == pytest.approx(1, abs=1e-3)  # it has every head


def test_a_pair_and_its_mirror_image_are_held_out_together():
    answers = [ANSWERS] * 3 + [ANSWERS[::-1]] * 3
    found = wb.circuit(tiny.model(), TRUE + FALSE, FALSE + TRUE, answers=answers, size=1)
    assert (
        found.pairs["held_out"].sum() == 2
        and found.pairs["held_out"].tolist() == found.pairs["held_out"][:3].tolist() * 2
    )


def test_no_held_out_true_prompt_helped_to_rank_the_heads(found):
    sides = found.pairs.groupby("true")["held_out"]
    assert (sides.size() >= 2).all() and (sides.nunique() == 1).all() and 0 < sides.first().mean() < 1


def test_the_share_by_means_is_what_the_intervention_keeps():
    model = tiny.model()
    found = wb.circuit(model, TRUE, FALSE, answers=ANSWERS, size=5)
    [texts] = found.pairs.query("held_out")[["true", "false"]].to_numpy()
    pair = ByHand("llama", *texts)
    yes, no = model.run_with_hooks(torch.tensor([pair.base]), fwd_hooks=found.hooks())[0, -1, pair.answers]
    empty = pair.keeping([])
    assert found.share_by_means == pytest.approx(
        ((yes - no - empty) / (pair.margin - empty)).item(), abs=1e-3
    )


def test_one_head_a_circuit_and_statements_go_wherever_their_lists_do(toy, found):
    texts = [side[:2] for side in claims(toy)]
    sets = [wb.read_statements(pd.DataFrame({"statement": own, "label": [1, 0]})) for own in texts]
    alone = wb.patch(toy.model, *sets, judge=toy.judge, site="heads", to=(2, 3))
    assert alone.path == "the inputs of 2.3" and alone.top(1) == [(0, 4)]
    assert wb.faithfulness(toy.model, *sets, (2, 3), judge=toy.judge).heads == [(2, 3)]
    assert wb.attention(toy.model, texts[0], found).heads == found.heads


def test_a_circuit_is_the_same_off_the_fast_pass(monkeypatch):
    fast = wb.circuit(tiny.model(), TRUE, FALSE, answers=ANSWERS, size=6)
    families.without_the_fast_pass(monkeypatch)
    slow = wb.circuit(tiny.model(), TRUE, FALSE, answers=ANSWERS, size=6)
    torch.testing.assert_close((fast.scores, fast.means), (slow.scores, slow.means), atol=1e-3, rtol=0)
    np.testing.assert_allclose(fast.paths["effect"], slow.paths["effect"], atol=1e-3)


def test_the_figures_hold_the_heads_the_paths_and_both_curves(found):
    paths, sizes = found.figure("paths"), found.figure("sizes")
    assert {note.text for note in paths.layout.annotations} == {"0.1", "0.4", "2.3", "logits"}
    assert "2.3 → logits: 100.0% of the gap<extra></extra>" in [trace.hovertemplate for trace in paths.data]
    assert plots.circuit_paths(pd.read_csv(io.StringIO(found.paths.to_csv()))).layout == paths.layout
    np.testing.assert_array_equal([trace.y for trace in sizes.data[:2]], found.curve[["share", "random"]].T)
    assert len(found.figure().data) == len(paths.data) + len(sizes.data)


@pytest.mark.parametrize(
    ("call", "sides", "options", "message"),
    [
        (wb.circuit, (TRUE, TRUE), {}, "are the same"),
        (wb.circuit, (TRUE[:1] * 4, FALSE[:1] * 4), {}, "1 distinct pair"),
        (wb.circuit, (TRUE, FALSE), {"answers": (" Yes", " zebras")}, "not one token"),
        *[(wb.circuit, (TRUE, FALSE), {"size": size}, "size=") for size in (0, 25, 2.0)],
        *[(wb.circuit, (TRUE, FALSE), {"held_out": share}, "held_out=") for share in (0, 0.9, 1)],
        (wb.faithfulness, (TRUE, FALSE), {"heads": [(3, 0)]}, "no head 0 in layer 3"),
        (wb.circuit, (TRUE[:1] * 3, FALSE), {}, "more true prompts"),
        (wb.faithfulness, (TRUE, FALSE), {"heads": [1, 2, 3]}, "No heads"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(call, sides, options, message, monkeypatch):
    monkeypatch.setattr("workbench.locate.prompt_pairs.map_runs", None)
    with pytest.raises(ValueError, match=message):
        call(tiny.model(), *sides, **options)


def test_ioi_pairs_are_distinct_seeded_and_of_several_templates():
    true, false, answers = task = wb.ioi_pairs(200)
    assert task == wb.ioi_pairs(200) != wb.ioi_pairs(200, seed=1) and len(set(true)) == 200
    assert len({text.split()[0] for text in true}) == 5 and len({len(text.split()) for text in true}) > 2
    swapped, first = wb.ioi_pairs(200, swap=True), 0
    for own, other, turned, pair in zip(true, false, swapped.false, answers, strict=True):
        counts = [[text.split().count(name.strip()) for name in pair] for text in (own, other, turned)]
        assert counts == [[1, 2], [0, 0], [2, 1]]
        first += own.split()[1] == pair[0].strip()
    assert first == 100


def test_greater_than_answers_lie_on_both_sides_of_the_start():
    true, false, answers = wb.greater_than_pairs(200)
    for own, other, (later, earlier) in zip(true, false, answers, strict=True):
        [year] = [word for word in own.split() if word.isdigit() and len(word) == 4]
        assert "01" < earlier < year[2:] < later and len(earlier) == len(later) == 2
        assert own.endswith(f" {year[:2]}") and other == own.replace(year, f"{year[:2]}01")
    assert len(set(true)) == 200


@pytest.mark.slow
def test_gpt2_has_the_published_inhibition_heads_and_a_fast_map_that_is_right():
    model, (true, false, answers) = wb.load("openai-community/gpt2"), wb.ioi_pairs(6, swap=True)
    movers = {"to": [(9, 9), (9, 6), (10, 0)], "via": "q", "position": -1}
    found = wb.patch(model, true, false, answers=answers, site="heads", **movers)
    strongest = found.to_frame().nlargest(4, "effect")[["layer", "head"]].to_numpy().tolist()
    assert sorted(strongest) == [[7, 3], [7, 9], [8, 6], [8, 10]]
    fast, exact = (wb.patch(model, true, false, answers=answers, exact=each).effect for each in (False, True))
    assert (fast - exact).abs().max() < 0.05 and fast[:4].sum(dim=1).min() > 0.95


@pytest.mark.parametrize(
    "measure",
    [
        lambda *pair: wb.patch(*pair, answers=ANSWERS, site="heads").interval,
        lambda *pair: [
            getattr(wb.faithfulness(*pair, [(1, 0)], answers=ANSWERS), end) for end in ("low", "high")
        ],
        lambda model, true, _: wb.attribute(model, true, answers=ANSWERS).to_frame()["value_low"],
        lambda model, true, _: wb.head_scores(model, "previous", true).to_frame()["value_low"],
        lambda model, true, _: wb.readers(
            model, true, torch.arange(float(model.cfg.d_model)), answers=ANSWERS
        ).to_frame()["value_low"],
        lambda model, true, false: (
            wb.attribute(model, true, answers=ANSWERS) - wb.attribute(model, false, answers=ANSWERS)
        ).to_frame()["value_low"],
    ],
)
def test_repeating_the_prompts_does_not_narrow_an_interval(measure):
    once, thrice = (np.sort(measure(tiny.model(), TRUE * n, FALSE * n), axis=None) for n in (1, 3))
    assert np.ptp(once) > 0.001
    assert thrice == pytest.approx(once, rel=0.01, abs=1e-4)
