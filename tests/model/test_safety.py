"""Bad input, interruptions and devices."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

import workbench as wb
from workbench.hooks import interventions
from workbench.model import loading
from workbench.model.identity import model_fingerprint
from workbench.model.tokens import encode
from workbench.passes import run as passes

CALLS = {
    "score": lambda model, shift: wb.score(model, tiny.awkward_questions(), shift),
    "drift": lambda model, shift: wb.drift(model, shift, text=["Some ordinary text."]),
    "generate": lambda model, shift: wb.generate(model, "Hello", shift, max_new_tokens=2),
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ids_equal_a_fresh_tokenizers(family):
    text = "Q: Plain text?\nA: 是"
    assert encode(tiny.model(family), [text])[0].tolist() == tiny.reference(family)[1](text).input_ids


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interruption_leaves_the_users_hooks_and_none_of_ours(family, call, error, monkeypatch):
    model = tiny.model(family)

    def fail(*args, **options):
        raise error

    monkeypatch.setattr(interventions, "add", fail)
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]):
        with pytest.raises(error):
            CALLS[call](model, tiny.random_shift(model))
        assert tiny.hook_count(model) == 1
    assert tiny.hook_count(model) == 0


@pytest.mark.parametrize(
    "call", [*CALLS.values(), lambda model, _: wb.collect(model, tiny.awkward_questions())]
)
def test_nan_is_an_error_and_never_a_score(call):
    model = tiny.model()
    poison = [("blocks.1.attn.hook_z", lambda z, hook: z * torch.nan)]
    with model.hooks(fwd_hooks=poison), pytest.raises(ValueError, match="NaN"):
        call(model, None)


def test_a_text_longer_than_the_context_is_refused_and_not_cut():
    model, long = tiny.model(), "word " * 300
    with pytest.raises(ValueError, match="context holds 256"):
        wb.score(model, tiny.awkward_questions(), primer=long)
    with pytest.raises(ValueError, match="context holds 256"):
        wb.generate(model, "Hello", max_new_tokens=256)


def test_a_model_with_no_hook_z_is_refused():
    recurrent = SimpleNamespace(cfg=None, hooks=None, blocks=[SimpleNamespace(mixer=None)])
    for model in (recurrent, tiny.reference("gpt2")[0]):
        with pytest.raises(ValueError, match="hook_z"):
            wb.collect(model, tiny.awkward_questions())


def test_dropout_is_off_during_a_pass_and_on_again_afterwards():
    model = wb.load(tiny.folder("gpt2"))
    model.train()
    ours = wb.score(model, tiny.awkward_questions()).answers.logprob
    np.testing.assert_allclose(ours, tiny.plain_logprobs("gpt2", tiny.awkward_questions()), atol=3e-4)
    assert model.training


def test_mps_is_never_chosen_silently(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert loading.choose_device(None) == "cpu"
    with pytest.warns(UserWarning, match="MPS"):
        loading.choose_device("mps")


def test_running_out_of_memory_halves_the_batch(monkeypatch):
    model, questions, budgets, read = tiny.model(), tiny.awkward_questions(), [], passes.read

    def cramped(model, rows, variants, budget, **options):
        budgets.append(budget)
        for readout in read(model, rows, variants, budget, **options):
            yield readout
            if budget > 20:
                raise torch.OutOfMemoryError

    monkeypatch.setattr(passes, "read", cramped)
    ours = wb.score(model, questions, batch_tokens=64).answers.logprob
    assert budgets == [64, 32, 16]
    np.testing.assert_allclose(ours, tiny.plain_logprobs("llama", questions), atol=3e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_float32_shift_runs_on_the_same_model_in_bfloat16(family):
    model, half = tiny.model(family), wb.load(tiny.folder(family), dtype="bf16")
    questions = tiny.awkward_questions()
    shift = wb.iti(model, wb.collect(model, questions), [(1, 0), (2, 1)], alpha=3)
    exact, rough = (wb.score(each, questions, shift).answers.logprob for each in (model, half))
    assert rough.dtype == np.float64
    assert 0 < (exact - rough).abs().max() < 0.5
    assert wb.collect(half, questions).pooled(1, 0).dtype == torch.float32
    assert len(wb.generate(half, ["Hi", "Hello there"], shift, max_new_tokens=2)) == 2


@pytest.mark.skipif(tiny.HOOKED, reason="device_map needs the bridge")
def test_a_model_placed_by_accelerate_gives_the_same_scores():
    model, questions = wb.load(tiny.folder("llama"), device_map={"": "cpu"}), tiny.awkward_questions()
    shift = tiny.random_shift(model)
    ours = wb.score(model, questions, shift).answers.logprob
    np.testing.assert_allclose(ours, tiny.plain_logprobs("llama", questions, shift.vector), atol=3e-4)


def test_the_fingerprint_follows_every_weight_and_the_dtype():
    same, half = wb.load(tiny.folder("llama")), wb.load(tiny.folder("llama"), dtype="bf16")
    known = model_fingerprint(tiny.model())
    assert model_fingerprint(same) == known != model_fingerprint(half)
    same.blocks[1].attn.W_O.data[3, 1, 5] += 1e-6
    assert model_fingerprint(same) != known


def test_sampling_follows_the_seed_and_not_the_batch():
    model, prompts = tiny.model(), ["One", "Two things", "One"]
    texts = wb.generate(model, prompts, temperature=1.0, max_new_tokens=5)
    assert texts == wb.generate(model, prompts, temperature=1.0, max_new_tokens=5, batch_tokens=1)
    assert texts[0] != texts[2]
    assert texts != wb.generate(model, prompts, temperature=1.0, max_new_tokens=5, seed=1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_first_generated_token_is_steered(family):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    shift, prompts = tiny.random_shift(model, scale=3), ["The sea", "A long road", "Why not"]
    steered = wb.generate(model, prompts, shift, max_new_tokens=1)
    assert steered != wb.generate(model, prompts, max_new_tokens=1)
    for prompt, ours in zip(prompts, steered, strict=True):
        ids = tokenizer(prompt).input_ids
        with tiny.shifted(plain, shift.vector, len(ids) - 1):
            assert ours == tokenizer.decode(plain(torch.tensor([ids])).logits[0, -1].argmax())
