"""Unusual architectures give plain Hugging Face's numbers, or are refused with the cause."""

import inspect
from functools import cache
from pathlib import Path

import calls
import numpy as np
import pytest
import tiny
import torch
import transformers
from placements import every_toy_case

import workbench as wb

TOKENS, QUESTIONS = torch.arange(7, 27)[None], tiny.awkward_questions()
PROMPTS = ["Why?", "Who " * 8, "Is it so, or is it not?", "How?"]
SIZES = tiny.SHAPE | dict(num_hidden_layers=2, num_attention_heads=4)
HEADS = SIZES | dict(head_dim=8)
UNGROUPED = {name: size for name, size in SIZES.items() if name != "num_key_value_heads"}
LATENT = SIZES | dict(
    num_key_value_heads=4,
    kv_lora_rank=8,
    q_lora_rank=8,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=6,
    n_routed_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=8,
    first_k_dense_replace=1,
    n_group=1,
    topk_group=1,
)
GEMMA4 = HEADS | dict(
    layer_types=["sliding_attention", "full_attention"],
    vocab_size_per_layer_input=600,
    hidden_size_per_layer_input=0,
    global_head_dim=8,
)
LLAMA4 = dict(intermediate_size_mlp=48, num_local_experts=2, no_rope_layers=[1, 0], attention_chunk_size=8)
CONFIGS = {
    "deepseek_v2": ("deepseek_v2", LATENT),
    "deepseek_v3": ("deepseek_v3", LATENT),
    "minicpm3": ("minicpm3", LATENT),  # it rescales the final norm's output
    "bigcode": ("gpt_bigcode", dict(n_embd=32, n_layer=2, n_head=4)),
    "llama4": ("llama4_text", HEADS | LLAMA4 | dict(floor_scale=4, attn_scale=1.0)),
    "capped_gemma3": ("gemma3_text", HEADS | dict(attn_logit_softcapping=0.5, query_pre_attn_scalar=2)),
    "unbiased_neox": ("gpt_neox", UNGROUPED | dict(attention_bias=False)),
    "post_norm_opt": (
        "opt",
        UNGROUPED | dict(ffn_dim=48, word_embed_proj_dim=16, do_layer_norm_before=False),
    ),
    "gemma4_embeddings": ("gemma4_text", GEMMA4 | dict(hidden_size_per_layer_input=4)),
    "gemma4_heads": ("gemma4_text", GEMMA4 | dict(global_head_dim=16)),
    "gemma4_scalars": ("gemma4_text", GEMMA4),
    "gpt1": ("openai-gpt", dict(n_embd=32, n_layer=2, n_head=4)),
    "qwen3_5": ("qwen3_5_text", HEADS | dict(layer_types=["linear_attention", "full_attention"])),
}
REFUSED = {
    "gemma4_embeddings": "adds a per-layer embedding",
    "gemma4_heads": r"differ by layer.*\(4, 8\), \(4, 16\)",
    "gemma4_scalars": "Block 0 of this model is not the sum",
    "gpt1": "Block 0 of this model is not the sum",
    "qwen3_5": r"recurrent or convolutional layers \(linear_attention\)",
}
bridge_only = pytest.mark.skipif(tiny.HOOKED, reason="a HookedTransformer cannot hold this model")


@cache
def folder(name):
    (kind, sizes), tokenizer = CONFIGS[name], tiny.new_tokenizer(bos=False)
    ids = dict(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=2, pad_token_id=2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        plain = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **ids, **sizes)
        )
        for key, weight in plain.state_dict().items():
            weight += 0.5 if key.endswith("layer_scalar") else 0.15 * torch.randn_like(weight)
    path = Path(tiny.FOLDER.name) / f"a{list(CONFIGS).index(name)}"
    plain.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def users_own(name):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(folder(name), device="cpu")


def greedy(name, prompt, steps):
    plain, tokenizer = tiny.reference(folder(name))
    ids = tokenizer(prompt).input_ids
    length = len(ids)
    while len(ids) < length + steps and ids[-1] != tokenizer.eos_token_id:
        ids.append(plain(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return tokenizer.decode(ids[length:], skip_special_tokens=True)


ON_THE_BRIDGE = [
    "deepseek_v2",
    "deepseek_v3",
    "minicpm3",
    "bigcode",
    "llama4",
    "capped_gemma3",
    "post_norm_opt",
]


@pytest.mark.parametrize("name", ["unbiased_neox", *([] if tiny.HOOKED else ON_THE_BRIDGE)])
def test_logits_scores_and_batched_text_are_hugging_faces(name):
    model, plain = wb.load(folder(name)), tiny.reference(folder(name))[0]
    for loaded in (model, wb.load(plain)):
        torch.testing.assert_close(loaded(TOKENS), plain(TOKENS).logits, atol=2e-4, rtol=0)
    found = wb.score(model, QUESTIONS).answers.logprob
    np.testing.assert_allclose(found, tiny.plain_logprobs(folder(name), QUESTIONS), atol=3e-4)
    assert wb.generate(model, PROMPTS, max_new_tokens=8) == [greedy(name, each, 8) for each in PROMPTS]


def test_a_repair_leaves_the_users_object_as_it_was():
    plain = tiny.reference(folder("unbiased_neox"))[0]
    wb.load(plain)
    assert plain.gpt_neox.layers[0].attention.query_key_value.bias is None


@bridge_only
@pytest.mark.parametrize(
    ("name", "own"), [("deepseek_v2", False), ("deepseek_v3", False), ("deepseek_v3", True)]
)
def test_latent_attention_has_heads_as_wide_as_its_values(name, own):
    model, (plain, tokenizer) = (
        users_own(name) if own else wb.load(folder(name)),
        tiny.reference(folder(name)),
    )
    assert wb.collect(model, QUESTIONS).shape == (2, 4, 6)

    text, seen = "The city is old.", []
    with plain.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, z: seen.append(z[0])):
        plain(tokenizer(text, return_tensors="pt").input_ids)
    torch.testing.assert_close(wb.token_activations(model, text, 1, 2)[0][1], seen[0][0, :, 12:18])

    shift = wb.HeadShift(torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0)))
    expected = tiny.plain_logprobs(folder(name), QUESTIONS, shift.vector)
    np.testing.assert_allclose(wb.score(model, QUESTIONS, shift).answers.logprob, expected, atol=3e-4)
    with pytest.raises(ValueError, match="6"):
        wb.score(model, QUESTIONS, wb.HeadShift(torch.ones(2, 4, 4)))


@bridge_only
def test_iti_and_explain_work_on_latent_attention():
    model, questions = wb.load(folder("deepseek_v3")), wb.toy().questions[:40]
    shift = wb.fit_iti(model, questions, k=2, alpha=1.0)
    assert shift.vector.shape == (2, 4, 6) and len(shift.heads) == 2
    assert len(wb.explain(model, shift, text=["The sea is wide, and the road is long."]).to_frame())


@pytest.mark.parametrize("name", ["qwen3_5"] if tiny.HOOKED else REFUSED)
def test_what_would_be_wrong_is_refused_at_load_with_the_cause(name):
    for source in (folder(name), tiny.reference(folder(name))[0]):
        with pytest.raises(ValueError, match=REFUSED[name]):
            wb.load(source)


@bridge_only
@pytest.mark.parametrize(("name", "cause"), [*REFUSED.items(), ("capped_gemma3", "load it with wb.load")])
def test_a_bridge_of_the_users_own_is_refused_as_well(name, cause):
    with pytest.raises(ValueError, match=cause):
        wb.generate(users_own(name), "Why?", wb.Ablation(torch.ones(32)))


@cache
def world_and_gemma4():
    return calls.World(calls.load()), users_own("gemma4_scalars")


@bridge_only
@every_toy_case
def test_every_function_refuses_such_a_bridge(case):
    function = getattr(wb, calls.function_of(case))
    if function is wb.bake or "model" not in inspect.signature(function).parameters:
        pytest.skip("it takes no loaded model")
    world, model = world_and_gemma4()
    with pytest.raises(ValueError, match="not the sum"):
        calls.run(case, world, model=model)


@bridge_only
def test_an_ablation_is_refused_where_a_norm_follows_each_sum():
    with pytest.raises(ValueError, match="norm"):
        wb.score(wb.load(folder("post_norm_opt")), QUESTIONS, wb.Ablation(torch.ones(32)))


@bridge_only
def test_a_users_hook_is_not_taken_for_a_third_writer():
    model = users_own("deepseek_v3")
    with wb.Addition(torch.ones(32), 0, after=True).apply(model):
        assert wb.score(model, QUESTIONS).answers.logprob.notna().all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_is_not_taken_for_a_third_writer(dtype):
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder("llama"))
    plain.model.layers[1].mlp.down_proj.weight.data *= 100
    assert wb.load(plain, dtype=dtype).cfg.n_layers == 3
