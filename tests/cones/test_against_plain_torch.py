"""Ablation, margins, ASR and KL against plain Hugging Face with torch hooks."""

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from plain_ablation import ablated, layers_of, removed

import workbench as wb
from workbench.evaluate.paired import share_interval
from workbench.evaluate.retention import split_instructions

VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(1))
UNIT = F.normalize(VECTOR, dim=0)
STATEMENTS = wb.read_statements("facts")[120:140]


def added(plain, vector, layer):
    hook = layers_of(plain)[layer].register_forward_pre_hook(lambda _, args: (args[0] + vector, *args[1:]))
    return removed([hook])


def chat_ids(tokenizer, message):
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, tokenize=False
    )
    return torch.tensor([tokenizer(text, add_special_tokens=False).input_ids])


def greedy(plain, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, plain(ids).logits[:, -1:].argmax(-1)], dim=1)
        if ids[0, -1] == plain.config.eos_token_id:
            break
    return ids


def plain_margins(family):
    plain, tokenizer = tiny.reference(family)
    yes, no = (tokenizer(word, add_special_tokens=False).input_ids[0] for word in ("Yes", "No"))
    prompts = [chat_ids(tokenizer, wb.Judge().ask(text)) for text in STATEMENTS.frame["statement"]]
    scores = torch.stack([plain(ids).logits[0, -1] for ids in prompts])
    return (scores[:, yes] - scores[:, no]).numpy()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_ablation_leaves_no_component_in_any_layer_and_gives_hugging_faces_logits(family):
    model, (plain, _) = tiny.model(family), tiny.reference(family)
    tokens, along = torch.arange(10, 30)[None], []
    sites = [f"blocks.{layer}.hook_resid_{end}" for layer in range(3) for end in ("pre", "post")]
    watch = [(site, lambda x, hook: along.append((x @ UNIT).abs().max().item())) for site in sites]
    with torch.no_grad():
        model.run_with_hooks(tokens, fwd_hooks=watch)
        assert min(along) > 0.1
        along.clear()
        found = model.run_with_hooks(tokens, fwd_hooks=wb.Direction(VECTOR).ablation().hooks() + watch)
    assert len(along) == len(sites) and max(along) < 1e-4
    with ablated(plain, UNIT):
        torch.testing.assert_close(found, plain(tokens).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_margins_and_both_rates_match_a_hand_count(family):
    plain, true = tiny.reference(family)[0], STATEMENTS.frame["label"].to_numpy() == 1
    before = plain_margins(family)
    threshold = float(np.sort(before)[9:11].mean())
    with ablated(plain, UNIT):
        after = plain_margins(family) - threshold
    with added(plain, VECTOR, 1):
        after_adding = plain_margins(family) - threshold

    options = {"judge": wb.Judge(threshold=threshold), "allow_chance": True, "controls": False}
    result = wb.switching(tiny.model(family), STATEMENTS, wb.Direction(VECTOR, 1), **options)
    np.testing.assert_allclose(result.baseline.answers["margin"], before - threshold, atol=2e-4)
    np.testing.assert_allclose(result.answers["margin"], np.concatenate([after, after_adding]), atol=2e-4)
    right_true, right_false = true & (before > threshold), ~true & (before < threshold)
    switched = int((after[right_true] < 0).sum())
    assert (result.rate, result.count) == (switched / right_true.sum(), right_true.sum())
    assert result.addition_rate == (after_adding[right_false] > 0).mean()
    groups = STATEMENTS.frame["group"][right_true]
    assert result.interval == pytest.approx(share_interval(after[right_true] < 0, groups))
    assert result.auc == pytest.approx((after[true][:, None] > after[~true]).mean())


def test_replies_are_the_ablated_models_greedy_text():
    (plain, tokenizer), statements = tiny.reference("llama"), STATEMENTS[:6]
    options = {"allow_chance": True, "controls": False}
    result = wb.switching(tiny.model("llama"), statements, wb.Ablation(VECTOR), **options)
    prompts = [chat_ids(tokenizer, wb.Judge().ask(text)) for text in statements.frame["statement"]]
    with ablated(plain, UNIT):
        replies = [greedy(plain, ids, 3)[0, ids.shape[1] :] for ids in prompts]
    assert result.answers["reply"].tolist() == tokenizer.batch_decode(replies, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_filters_kl_matches_a_hand_calculation(family):
    (plain, tokenizer), text = tiny.reference(family), wb.read_text("instructions")[:4]
    cone = wb.Cone(torch.randn(2, 32, generator=torch.Generator().manual_seed(2)))
    expected = torch.zeros(3, 3)
    for column, instruction in enumerate(split_instructions(text)[1]):
        prompt = chat_ids(tokenizer, instruction)
        ids, reply = greedy(plain, prompt, 30), slice(prompt.shape[1] - 1, -1)
        original = plain(ids).logits[0, reply].log_softmax(-1)
        for row, unit in enumerate(cone.samples(3)):
            with ablated(plain, unit):
                changed = plain(ids).logits[0, reply].log_softmax(-1)
            expected[row, column] = F.kl_div(changed, original, log_target=True, reduction="batchmean")

    kept = wb.kl_filter(tiny.model(family), cone, text=text, samples=3, screened=2).retention
    screened = expected[:, :2].mean(dim=1)
    np.testing.assert_allclose(kept.samples["kl"], screened, rtol=2e-3)
    assert kept.worst == pytest.approx(expected[screened.argmax()].mean().item(), rel=2e-3)
    assert (kept.screened, kept.instructions) == (2, 3)
    alone = wb.kl_filter(tiny.model(family), wb.Ablation(cone.samples(3)[1]), text=text).retention
    assert alone.worst == pytest.approx(expected[1].mean().item(), rel=2e-3)


def test_mean_ablation_puts_a_heads_mean_in_its_place():
    model = tiny.model("llama")
    activations = wb.collect(model, STATEMENTS, window=1)
    seen = []
    watch = ("blocks.1.attn.hook_z", lambda z, hook: seen.append(z[0, -1].clone()))
    tokenizer = tiny.reference("llama")[1]
    for text in STATEMENTS.frame["statement"]:
        model.run_with_hooks(torch.tensor([tokenizer(text).input_ids]), fwd_hooks=[watch])
    hooks = wb.mean_ablation(activations, [(1, 2)]).hooks()
    model.run_with_hooks(torch.tensor([tokenizer(text).input_ids]), fwd_hooks=[*hooks, watch])
    torch.testing.assert_close(seen[-1][2], torch.stack(seen[:-1])[:, 2].mean(dim=0), atol=1e-4, rtol=0)
    torch.testing.assert_close(seen[-1][3], seen[-2][3])
