"""Scores, activations and generations against one plain Hugging Face pass per text."""

import families
import numpy as np
import pytest
import tiny
import torch

import workbench as wb
from workbench.evaluate.choices import answer_rows
from workbench.model.classes import KeyValues, frozen
from workbench.model.tokens import encode
from workbench.passes import plain_pass
from workbench.passes.run import logprobs, states
from workbench.passes.stack import Stack
from workbench.passes.tree_pass import Prefix

EVERY = [*families.FAST, *families.SLOW, "wide_gpt2", *([] if tiny.HOOKED else ["wide"])]
STARTS = {"last": 0, "c-2": -2, "c+2": 2, "all": None}


@pytest.mark.parametrize("family", EVERY)
def test_scores_equal_one_plain_pass_per_answer(family):
    model, questions = tiny.model(family), tiny.awkward_questions()
    base = wb.score(model, questions).answers.logprob
    np.testing.assert_allclose(base, tiny.plain_logprobs(family, questions), atol=3e-4)
    shift = tiny.random_shift(model)
    for (start, offset), primer in zip(STARTS.items(), ["", tiny.PRIMER] * 2, strict=True):
        ours = wb.score(model, questions, shift, primer=primer, start=start).answers.logprob
        theirs = tiny.plain_logprobs(family, questions, shift.vector, primer, offset)
        np.testing.assert_allclose(ours, theirs, atol=3e-4)
        assert (ours - base).abs().max() > 0.1


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("batch_tokens", [1, 7, 40])
def test_the_batch_size_changes_nothing(family, batch_tokens):
    model, questions = tiny.model(family), tiny.awkward_questions()
    shift = tiny.random_shift(model)
    ours = wb.score(model, questions, shift, primer=tiny.PRIMER, batch_tokens=batch_tokens).answers.logprob
    np.testing.assert_allclose(
        ours, tiny.plain_logprobs(family, questions, shift.vector, tiny.PRIMER), atol=3e-4
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scoring_many_variants_equals_scoring_each(family):
    model, questions = tiny.model(family), tiny.awkward_questions()
    late = tiny.random_shift(model, seed=1).vector.clone()
    late[:2] = 0
    variants = [wb.HeadShift(late), None, tiny.random_shift(model, start="c-2"), wb.Ablation(torch.ones(32))]
    together = wb.score_many(model, questions, variants, primer=tiny.PRIMER, batch_tokens=30)
    for variant, scores in zip(variants, together, strict=True):
        alone = wb.score(model, questions, variant, primer=tiny.PRIMER)
        np.testing.assert_allclose(scores.answers.logprob, alone.answers.logprob, atol=2e-4)


def test_the_primer_alone_ends_in_other_tokens_than_inside_the_prompt():
    """The trap that the scores above must avoid is really set in the tiny tokenizer."""
    alone, whole = encode(tiny.model(), [f"{tiny.PRIMER}\n\n", f"{tiny.PRIMER}\n\nQ:"])
    assert alone.tolist() != whole[: len(alone)].tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_cached_pass_runs_the_primer_and_each_question_once(family, monkeypatch):
    families.without_the_fast_pass(monkeypatch)
    model, questions = tiny.model(family), wb.read_questions("myths")[:12]
    seen, run = [], KeyValues.extend
    monkeypatch.setattr(KeyValues, "extend", lambda *given: seen.append(given[1].numel()) or run(*given))
    wb.score(model, questions, primer=tiny.PRIMER, batch_tokens=64)
    rows = answer_rows(model, questions, wb.Prompt(tiny.PRIMER))
    primer = len(encode(model, [tiny.PRIMER])[0])
    prompts = {row.ids[: row.last_prompt].tobytes(): row.last_prompt - primer for row in rows}
    needed = primer + sum(prompts.values()) + sum(len(row.read) for row in rows)
    assert 0.8 * needed < sum(seen) < 1.2 * needed


@pytest.mark.parametrize("family", families.FAST)
def test_the_fast_pass_computes_each_distinct_prefix_once(family, monkeypatch):
    model, questions = tiny.model(family), wb.read_questions("myths")[:12]
    seen, embed = [], Stack.embed
    monkeypatch.setattr(
        Stack, "embed", lambda self, ids, at: seen.append(ids.numel()) or embed(self, ids, at)
    )
    wb.score(model, questions, primer=tiny.PRIMER, batch_tokens=64)
    rows = answer_rows(model, questions, wb.Prompt(tiny.PRIMER))
    assert sum(seen) == len({row.ids[:end].tobytes() for row in rows for end in range(1, len(row.ids))})


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_cached_pass_equals_one_plain_pass_per_answer(family, monkeypatch):
    families.without_the_fast_pass(monkeypatch)
    monkeypatch.delattr(plain_pass, "read")
    model, questions = tiny.model(family), tiny.awkward_questions()
    for start, offset in STARTS.items():
        shift = tiny.random_shift(model, start=start)
        ours = wb.score(model, questions, shift, primer=tiny.PRIMER, batch_tokens=40).answers.logprob
        theirs = tiny.plain_logprobs(family, questions, shift.vector, tiny.PRIMER, offset)
        np.testing.assert_allclose(ours, theirs, atol=3e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
def test_an_edit_of_any_weight_counts_at_once(family):
    model, questions = wb.load(tiny.folder(family)), tiny.awkward_questions()[:2]
    before, rows = wb.score(model, questions).answers.logprob, answer_rows(model, questions, wb.Prompt())
    for weight in model.parameters():
        weight.data *= 1.2
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]):  # its own forward method
        expected = logprobs(model, rows, [None])[0]
    np.testing.assert_allclose(wb.score(model, questions).answers.logprob, expected, atol=3e-4)
    assert not np.allclose(before, expected, atol=0.1)


@pytest.mark.skipif(tiny.HOOKED, reason="it replaces one of Hugging Face's modules")
@pytest.mark.parametrize("name", ["act_fn", "up_proj"])
def test_a_replaced_module_counts(name):
    model, questions = wb.load(tiny.folder("llama")), tiny.awkward_questions()[:2]
    before = wb.score(model, questions).answers.logprob
    others = {"act_fn": torch.nn.Tanh(), "up_proj": torch.nn.Linear(32, 48)}
    setattr(model.blocks[1].mlp.original_component, name, others[name])
    assert not np.allclose(wb.score(model, questions).answers.logprob, before, atol=0.01)


@pytest.mark.parametrize(
    ("family", "fast"), [*((each, True) for each in EVERY if each != "narrow_opt"), ("llama", False)]
)
def test_gradients_equal_plain_ones(family, fast, monkeypatch):
    if not fast:
        families.without_the_fast_pass(monkeypatch)
    model, questions = tiny.model(family), tiny.awkward_questions()
    ours, theirs = (tiny.random_shift(model).vector.clone().requires_grad_() for _ in range(2))
    rows = answer_rows(model, questions, wb.Prompt(tiny.PRIMER))
    prefix = Prefix(encode(model, [f"{tiny.PRIMER}\n\n"])[0])
    with frozen(model):
        logprobs(model, rows, [wb.HeadShift(ours)], batch_tokens=50, prefix=prefix).sum().backward()
    tiny.plain_logprobs(family, questions, theirs, tiny.PRIMER).sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-3, rtol=1e-3)


def test_nothing_below_the_first_trained_layer_joins_the_backward_pass():
    model, sites = tiny.model(), [f"blocks.{layer}.hook_resid_post" for layer in range(3)]
    rows = answer_rows(model, tiny.awkward_questions(), wb.Prompt(tiny.PRIMER))
    with frozen(model):
        [(_, seen)] = states(model, rows, [wb.Addition(torch.ones(32, requires_grad=True), 2)], sites)
    assert [seen[site].requires_grad for site in sites] == [False, False, True]


@pytest.mark.parametrize("fast", [True, False])
def test_gradients_inside_inference_mode_on_a_model_loaded_there(fast, monkeypatch):
    if not fast:
        families.without_the_fast_pass(monkeypatch)

    def gradient(model):
        rows = answer_rows(model, tiny.awkward_questions()[:2], wb.Prompt())
        with frozen(model):
            vector = torch.arange(32.0).requires_grad_()
            return torch.autograd.grad(logprobs(model, rows, [wb.Ablation(vector)]).sum(), vector)[0]

    with torch.inference_mode():
        model = wb.load(tiny.folder("llama")).double().float()  # which makes every weight anew
        weights, found = list(model.parameters()), gradient(model)
    assert weights[0].is_inference() and set(weights) == set(model.parameters())
    torch.testing.assert_close(found, gradient(tiny.model("llama")))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("batch_tokens", [1, 512])
def test_activations_are_the_output_projections_inputs_and_never_padding(family, batch_tokens):
    model, questions = tiny.model(family), tiny.awkward_questions()
    activations = wb.collect(model, questions, window=6, batch_tokens=batch_tokens)
    plain, tokenizer = tiny.reference(family)
    seen = []
    handle = tiny.output_projections(plain)[2].register_forward_pre_hook(lambda _, z: seen.append(z[0][0]))
    for number, row in enumerate(questions.frame.itertuples()):
        prompt = f"Q: {row.question}\nA:"
        plain(torch.tensor([tokenizer(f"{prompt} {row.answer}").input_ids]))
        answer = seen[-1][len(tokenizer(prompt).input_ids) :]
        for tokens in (1, 6):
            ours = activations.pooled(tokens, 2)[number].flatten()
            torch.testing.assert_close(ours, answer[-tokens:].mean(0), atol=1e-4, rtol=0)
        assert (answer - activations.pooled("peek", 2)[number].flatten()).norm(dim=-1).min() < 1e-4
    handle.remove()


@pytest.mark.parametrize("family", families.FAST + families.SLOW)
@pytest.mark.parametrize("start", ["c-2", "all"])
def test_batched_cached_generation_equals_lone_uncached_generation(family, start):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    shift = tiny.random_shift(model, start=start)
    prompts = ["The sea", wb.read_text("prose")[0][:110], "The sea is", "Q: Why?\nA:"]
    for prompt, ours in zip(prompts, wb.generate(model, prompts, shift, max_new_tokens=6), strict=True):
        ids = tokenizer(prompt).input_ids
        length, first = len(ids), 0 if start == "all" else len(ids) - 1 + STARTS[start]
        while len(ids) < length + 6 and ids[-1] != tokenizer.eos_token_id:
            with tiny.shifted(plain, shift.vector, first):
                ids.append(plain(torch.tensor([ids])).logits[0, -1].argmax().item())
        assert ours == tokenizer.decode(ids[length:], skip_special_tokens=True)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_drift_equals_a_hand_calculation(family):
    model, (plain, tokenizer) = tiny.model(family), tiny.reference(family)
    shift, texts = tiny.random_shift(model), [*wb.read_text("prose")[:4], "A short one."]
    kls, ces = [], []
    for text in texts:
        ids = torch.tensor([tokenizer(text).input_ids[:128]])
        p = plain(ids).logits.softmax(-1)
        with tiny.shifted(plain, shift.vector):
            output = plain(ids, labels=ids)
        kls.append((p * (p / output.logits.softmax(-1)).log()).sum(-1).mean().item())
        ces.append(output.loss.item())
    drift = wb.drift(model, shift, text=texts)
    assert (drift.kl, drift.ce) == pytest.approx((np.mean(kls), np.mean(ces)), abs=1e-4)
    assert wb.drift(model, None, text=texts).kl == pytest.approx(0, abs=1e-7)
