"""Swaps and the search for a subspace, against plain Hugging Face, TransformerLens and the planted answer."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from sklearn.metrics import roc_auc_score

import workbench as wb
from workbench.evaluate.decoding import auc_interval
from workbench.evaluate.interchange import Swaps
from workbench.evaluate.judging import answer_ids, statement_rows
from workbench.model.classes import frozen, logits
from workbench.passes.replay import Resume
from workbench.passes.stack import Stack
from workbench.planted.toy_weights import BELIEF, D_MODEL, UNREAD, VERDICT

AXES = torch.eye(D_MODEL)
# Of several lengths, with one twice.
TEXTS = [
    "The sky is blue.",
    "Cats bark.",
    "Ice is hot in the long winter.",
    "Cats bark.",
    "A",
    "Rain is wet.",
]


def plain_margin(family, judge, ids, source_ids, basis, width):
    """The swap at block 1 by a torch hook on Hugging Face's own model, on whole prompts."""
    plain = tiny.reference(family)[0]
    block = (plain.transformer.h if family == "gpt2" else plain.model.layers)[1]
    source = plain(source_ids[None], output_hidden_states=True).hidden_states[1][:, -width:]

    def swap(module, arguments):
        x = arguments[0].clone()
        x[:, -width:] += (source - x[:, -width:]) @ torch.linalg.pinv(basis) @ basis
        return x, *arguments[1:]

    with block.register_forward_pre_hook(swap):
        yes, no = plain(ids[None]).logits[0, -1, answer_ids(tiny.model(family), judge)]
    return (yes - no).item()


@pytest.mark.parametrize("family", ["gpt2", "llama"] if tiny.HOOKED else ["gpt2", "gemma2", "granite"])
@torch.no_grad()
def test_a_swap_is_hugging_faces(family):
    """Gemma has a sliding window, and Granite is run without the tree pass. The basis is not orthonormal."""
    model, judge = tiny.model(family), wb.Judge("True? {statement}")
    data = wb.read_statements([{"statement": text, "label": n % 2} for n, text in enumerate(TEXTS)])
    basis = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    pairs = wb.interchange(model, data, basis, layer=1, judge=judge).pairs

    def ids(text):
        return torch.tensor(statement_rows(model, judge, [text])[0].ids).long()

    after = model.tokenizer("<|end|>\n<|start|>assistant\n", add_special_tokens=False).input_ids
    wanted = [
        plain_margin(family, judge, ids(row.statement), ids(row.source), basis, len(after) + 1)
        for row in pairs.itertuples()
    ]
    np.testing.assert_allclose(pairs["after"], wanted, atol=2e-4)
    assert (pairs["after"] - pairs["before"]).abs().max() > 0.01


def test_a_decodable_and_unused_direction_is_told_from_a_causal_one(toy):
    stream = Swaps(toy.model, toy.test, toy.judge).replay.stream[2, :, -1]
    for dimension, follows in {VERDICT: 1, UNREAD[0]: 0}.items():
        assert roc_auc_score(toy.test.frame["label"], stream[:, dimension]) == 1
        found = wb.interchange(toy.model, toy.test, wb.Direction(AXES[dimension], 2))
        assert found.auc == follows == roc_auc_score(found.pairs["label"], found.pairs["after"])
        assert found.table["share"][0] == pytest.approx(follows, abs=0.02)
        controls = dict(zip(found.table["arm"][1:], found.table["auc"][1:], strict=True))
        assert controls == {"Random": 0, "Whole stream": 1, "No swap": 0}


def test_a_cone_is_swapped_as_its_whole_span(toy):
    cone = wb.Cone(torch.stack([AXES[VERDICT] + AXES[70], AXES[VERDICT] - AXES[70]]), layer=1)
    swapped = partial(wb.interchange, toy.model, toy.test[:16], layer=1)
    assert swapped(cone).table["share"][0] == pytest.approx(1, abs=0.02)
    assert swapped(cone.basis[0]).table["share"][0] == pytest.approx(0.5, abs=0.02)


def test_the_search_finds_the_planted_direction_and_more_never_does_worse(toy):
    space = wb.fit_subspace(toy.model, toy.train, 3, steps=5)
    assert (space.layer, space.basis.shape) == (1, (3, D_MODEL))
    torch.testing.assert_close(space.basis @ space.basis.T, torch.eye(3), atol=1e-5, rtol=0)
    assert space.basis[:, VERDICT].norm() > 0.99
    assert (space.losses["loss"].diff().dropna() < 1e-4).all()
    assert space.ablation().basis.shape == (3, D_MODEL)


def test_a_rank_whose_training_goes_wrong_keeps_the_smaller_ones_loss(toy, monkeypatch):
    steps, adam = iter([1e-3, 10.0, 10.0]), torch.optim.Adam
    monkeypatch.setattr(torch.optim, "Adam", lambda free, rate: adam(free, next(steps)))
    losses = wb.fit_subspace(toy.model, toy.train, 3, steps=1).losses["loss"]
    np.testing.assert_allclose(losses, losses[0], atol=1e-4)


@pytest.mark.skipif(tiny.HOOKED, reason="TransformerLens 3 has no fit_das")
def test_the_search_agrees_with_transformer_lens(toy):
    """Both searches succeed. Theirs may also write to BELIEF, which is dormant here, and so overshoots."""
    from transformer_lens.tools.analysis import interchange as theirs

    data = toy.train.select(toy.train.frame["id"][toy.train.frame["statement"].str.count(" ") == 4])
    swaps = Swaps(toy.model, data, toy.judge, calibrate=True)
    base, source = swaps.pairs(np.random.default_rng(0)).T
    tokens, (yes, no) = torch.tensor(np.stack(swaps.replay.ids)).long(), answer_ids(toy.model, toy.judge)
    tail = torch.arange(tokens.shape[1])[-3:].expand(len(base), -1)

    def task_logits(inputs):
        return toy.model(inputs)[:, -1, [no, yes]] + torch.tensor([swaps.judge.threshold, 0])

    inputs = (toy.model, "blocks.2.hook_in", tokens[base], tokens[source], torch.tensor(swaps.true[source]))
    places = {"base_positions": tail, "source_positions": tail}
    found = theirs.fit_das(*inputs, task_logits, rank=1, epochs=25, lr=0.1, **places).subspace.basis.detach()
    hook = theirs.SubspaceInterchange(found)
    sources = theirs.collect_activations(*inputs[:2], tokens[source], task_logits, positions=tail)
    patched = theirs.intervened_logits(*inputs[:2], hook, tokens[base], sources, task_logits, positions=tail)
    ours = swaps.margins(np.stack([base, source], axis=1), 2, found.T)
    torch.testing.assert_close(ours, patched[:, 1] - patched[:, 0], atol=1e-3, rtol=0)

    space = wb.fit_subspace(toy.model, toy.train, layer=2)
    other, own = (wb.interchange(toy.model, toy.test[:32], each, layer=2) for each in (found.T, space))
    assert other.auc == own.auc == 1
    assert other.table["share"][0] > 1.1 and own.table["share"][0] == pytest.approx(1, abs=0.05)
    assert abs(found[BELIEF, 0]) > 0.2 and abs(space.basis[0, BELIEF]) < 0.02


def test_the_lower_blocks_run_once(toy, monkeypatch):
    tokens, run = np.zeros(4, dtype=int), Stack.run

    def counted(self, layer, x, *arguments):
        tokens[layer] += x.shape[1]
        return run(self, layer, x, *arguments)

    monkeypatch.setattr(Stack, "run", counted)
    wb.dimensions(toy.model, toy.train, toy.test, rank=1, layer=2, steps=2, cones=False)
    rows = statement_rows(toy.model, toy.judge, [*toy.train.frame["statement"], *toy.test.frame["statement"]])
    assert tokens[0] == tokens[1] < sum(len(row.ids) for row in rows) / 2 and tokens[2] > tokens[1]


def test_a_cones_training_runs_the_blocks_below_its_addition_once(toy, monkeypatch):
    """Its ablation acts from the first block on, so in every step that pass runs them all."""
    passes, run = np.zeros(4, dtype=int), Stack.run

    def counted(self, layer, *arguments):
        passes[layer] += 1
        return run(self, layer, *arguments)

    monkeypatch.setattr(Stack, "run", counted)
    wb.fit_cone(toy.model, toy.train, wb.Direction(AXES[VERDICT], 2), 1, steps=5, text=toy.text)
    assert (passes - passes[0]).tolist() == [0, 0, 4, 4]


@pytest.mark.parametrize("family", ["gpt2", "llama"] if tiny.HOOKED else ["gpt2", "gemma2", "granite"])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_resumed_addition_has_hugging_faces_output_and_gradient(family, layer):
    model, plain = tiny.model(family), tiny.reference(family)[0]
    rows = statement_rows(model, wb.Judge("True? {statement}"), TEXTS)
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with frozen(model):
        found = logits(model, Resume(model, rows, layer).run(rows[1:4], wb.Addition(vector, layer)))
    block = (plain.transformer.h if family == "gpt2" else plain.model.layers)[layer]
    with block.register_forward_pre_hook(lambda _, given: (given[0] + vector, *given[1:])):
        wanted = torch.stack([plain(torch.tensor(row.ids).long()[None]).logits[0, -1] for row in rows[1:4]])
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)
    gradients = [torch.autograd.grad(each[:, 5].sum(), vector) for each in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=0)


def test_a_subspace_is_never_taken_for_one_direction(toy):
    plane, direction = wb.Subspace(AXES[:2], 1), wb.Direction(AXES[VERDICT], 1)
    for call in (
        plane.addition,
        lambda: wb.Addition(plane, 1),
        lambda: wb.fit_cone(toy.model, toy.train, plane),
        lambda: direction.as_cone().cosines(plane),
    ):
        with pytest.raises(ValueError, match="several directions"):
            call()
    with pytest.raises(ValueError, match="no rays"):
        wb.cone_picture(toy.model, toy.test, plane, direction)
    assert torch.equal(wb.Subspace(AXES[:1], 1).addition().vector, AXES[0])


@pytest.mark.parametrize("auc", [0.5, 0.9])
def test_the_interval_covers_the_true_auc(auc):
    from scipy.special import ndtri

    rng, true = np.random.default_rng(0), np.arange(60) % 2 == 0
    samples = rng.standard_normal((200, 60)) + true * ndtri(auc) * 2**0.5
    found = [auc_interval(scores, true, np.arange(60)) for scores in samples]
    assert 0.92 <= np.mean([each["low"] <= auc <= each["high"] for each in found]) <= 0.99


@pytest.mark.parametrize(
    ("message", "space", "settings"),
    [
        ("no layer of its own", AXES[0], {}),
        ("no layer 9", AXES[0], {"layer": 9}),
        ("wrong width", torch.ones(7), {"layer": 1}),
        ("zero", torch.zeros(D_MODEL), {"layer": 1}),
    ],
)
def test_a_bad_subspace_is_refused(toy, message, space, settings):
    with pytest.raises(ValueError, match=message):
        wb.interchange(toy.model, toy.test, space, **settings)
