"""KL, cross-entropy and the search for a strength, against plain Hugging Face."""

import pytest
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.evaluate import drift as drift_module
from workbench.evaluate.drift import divergence, passage_rows
from workbench.evaluate.strength import out_of_reach, solve_strengths
from workbench.hooks import Intervention

TEXT = [*wb.read_text("prose")[:5], "A few words."]


def plain_costs(family, ids, vector):
    plain, ids = tiny.reference(family)[0], torch.from_numpy(ids).long()
    original = plain(ids[None]).logits[0].double().log_softmax(-1)
    with tiny.shifted(plain, vector):
        changed = plain(ids[None]).logits[0].double().log_softmax(-1)
    kl = F.kl_div(changed, original, log_target=True, reduction="batchmean")
    return torch.stack([kl, F.nll_loss(changed[:-1], ids[1:]), F.nll_loss(original[:-1], ids[1:])])


@pytest.mark.parametrize("family", tiny.FAMILIES + ([] if tiny.HOOKED else ["granite"]))
def test_kl_and_ce_in_uneven_blocks_of_the_vocabulary(family, monkeypatch):
    monkeypatch.setattr("workbench.model.classes.BLOCK_WORDS", 250)
    monkeypatch.setattr(drift_module, "POSITIONS_AT_ONCE", 100)
    model = tiny.model(family)
    shift = tiny.random_shift(model)
    expected = torch.stack([plain_costs(family, row.ids, shift.vector) for row in passage_rows(model, TEXT)])
    found = wb.drift(model, shift, text=TEXT).passages[["kl", "ce", "base_ce"]]
    torch.testing.assert_close(torch.tensor(found.to_numpy()), expected, rtol=1e-4, atol=1e-6)
    assert wb.drift(model, shift * 0, text=TEXT[:1]).kl == 0


def test_a_users_hook_on_the_logits_is_not_skipped():
    model = tiny.model()
    with model.hooks(fwd_hooks=[("unembed.hook_out", lambda logits, hook: logits * 0)]):
        found = wb.drift(model, tiny.random_shift(model), text=TEXT[:1])
    assert found.kl == 0 and found.ce == pytest.approx(torch.tensor(model.cfg.d_vocab).log().item())


def test_a_gate_on_the_models_replies_is_shown_the_instruction():
    model, chats = tiny.model(), [[{"role": "user", "content": text}] for text in ("A ship?", "A cat?")]
    shift = tiny.random_shift(model)
    gated = wb.drift(model, shift.when(lambda prompt: "ship" in prompt), text=chats).passages["kl"]
    everywhere = wb.drift(model, shift, text=chats).passages["kl"]
    assert everywhere.min() > 1e-3 and gated.tolist() == pytest.approx([everywhere[0], 0], rel=1e-3, abs=1e-7)
    instructions = set(wb.read_text("instructions"))
    opened = wb.drift(model, shift.when(lambda prompt: prompt in instructions), text="replies")
    assert opened.passages["kl"].min() > 1e-3 and opened.figure().data


class Sharpening(Intervention):
    def hooks(self):
        return [("unembed.hook_out", lambda logits, hook: 2 * logits)]


def test_an_intervention_on_the_logits_is_measured():
    [row] = passage_rows(tiny.model(), TEXT[:1])
    scores = tiny.reference("llama")[0](torch.from_numpy(row.ids).long()[None]).logits[0]
    expected = F.kl_div((2 * scores).log_softmax(-1), scores.softmax(-1), reduction="batchmean")
    assert wb.drift(tiny.model(), Sharpening(), text=TEXT[:1]).kl == pytest.approx(expected.item(), rel=1e-4)


def test_a_search_runs_the_unchanged_model_once_on_each_batch(monkeypatch):
    model, calls, states = tiny.model(), [], drift_module.states
    monkeypatch.setattr(drift_module, "states", lambda *given: calls.append(given[2]) or states(*given))
    shifts, targets = [tiny.random_shift(model, seed=seed) for seed in range(2)], [0.05, 0.3, 0.2]
    shifts.append(shifts[0])
    solved = solve_strengths(model, shifts, targets, TEXT)
    assert len(calls[0]) == 3  # the unchanged model, and each shift once
    # Once for the rough search's two passages, and once for each batch of four.
    assert sum(None in variants for variants in calls) == 3 < len(calls)
    for shift, (alpha, _), target in zip(shifts, solved, targets, strict=True):
        kls = [plain_costs("llama", row.ids, alpha * shift.vector)[0] for row in passage_rows(model, TEXT)]
        assert sum(kls) / len(kls) == pytest.approx(target, rel=0.02)


def test_a_target_out_of_reach_gives_the_closest_strength_and_says_so():
    model = tiny.model()
    shift = tiny.random_shift(model)
    (alpha, met), (largest, reached) = solve_strengths(model, [shift, shift], [0.05, 1e5], TEXT[-1:])
    assert met and not reached and largest > alpha
    assert wb.drift(model, alpha * shift, text=TEXT[-1:]).kl == pytest.approx(0.05, rel=0.02)


def test_what_a_search_keeps_does_not_grow_with_the_passages(monkeypatch):
    model, kept = tiny.model(), {}
    monkeypatch.setattr(drift_module, "KEPT_BYTES", 4 * 128 * model.cfg.d_model * 4)
    rows, shifts = passage_rows(model, wb.read_text("prose")[:12]), [tiny.random_shift(model)]
    first, second = (divergence(model, rows, shifts, kept=kept) for _ in range(2))
    assert list(kept) == [row.ids.tobytes() for row in rows[:4]]
    torch.testing.assert_close(second, first, rtol=1e-4, atol=0)


class Doubling(Intervention):
    def hooks(self):
        return [("blocks.1.hook_mlp_out", lambda output, hook: 2 * output)]


@pytest.mark.parametrize(
    ("intervention", "kl", "message"),
    [
        (None, 0.1, "not an intervention"),
        (Doubling(), 0.1, "This Doubling has no strength"),
        (wb.HeadAblation([(1, 0)]), 0.1, "has no strength"),
        (wb.Addition(torch.ones(32), 1), 1e-9, "larger KL"),
        (wb.Addition(torch.ones(32), 1), 1e80, "smaller KL"),
        (wb.Addition(torch.ones(32), 1), float("nan"), "kl=nan"),
    ],
)
def test_an_impossible_search_is_refused_before_any_pass(intervention, kl, message, monkeypatch):
    monkeypatch.setattr(drift_module, "states", None)
    with pytest.raises(ValueError, match=message):
        wb.at_kl(tiny.model(), intervention, kl)


def test_a_target_that_is_lost_in_rounding_asks_for_a_larger_one():
    model = wb.load(tiny.folder("llama"), dtype="bfloat16")
    with pytest.raises(ValueError, match="larger KL"):
        wb.at_kl(model, tiny.random_shift(model), 1e-8, text=TEXT[-1:])
    assert "smaller KL" in str(out_of_reach(400))
