"""Baked models, loaded by plain transformers, against hooks; and what must be refused."""

import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import workbench as wb
from workbench.model.identity import provenance
from workbench.shipping import baking, weights

TOKENS = torch.arange(7, 47)[None]  # longer than the tiny sliding windows


def plain_logits(folder):
    """As a user would load it: no dtype is given."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model(TOKENS).logits.detach()


def assert_equals_the_hooks(model, intervention, folder):
    expected = model.run_with_hooks(TOKENS, fwd_hooks=intervention.hooks())
    torch.testing.assert_close(plain_logits(folder), expected, atol=2e-3, rtol=0)
    assert (expected - model(TOKENS)).abs().max() > 0.1


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


U, V = noise(2, 32)
ORTHOGONAL = torch.linalg.qr(noise(32, 3)).Q.T


class AtOneBlock(wb.Ablation):
    def hooks(self, mask=None):
        return [("blocks.1.hook_resid_pre", super().hooks(mask)[0][1])]


def variant(folder, kind, dtype=torch.float32, **settings):
    """A saved tiny model with settings that tiny.py does not have."""
    tokenizer = tiny.new_tokenizer(bos=False)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=len(tokenizer),
        bos_token_id=0,
        eos_token_id=2,
        pad_token_id=2,
        **tiny.SHAPE | settings,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.15
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("family", tiny.FAMILIES + ([] if tiny.HOOKED else ["qwen3", "granite"]))
def test_a_baked_shift_equals_the_hooks(family, tmp_path):
    model = tiny.model(family)
    shift = replace(tiny.random_shift(model), provenance=provenance(model))
    assert wb.bake(tiny.folder(family), shift, tmp_path / "new" / "baked") == tmp_path / "new" / "baked"
    assert_equals_the_hooks(model, shift, tmp_path / "new" / "baked")
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    baked, fresh = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "new" / "baked"),
        tiny.reference(family)[1],
    )
    assert baked("Hi, 1234 é").input_ids == fresh("Hi, 1234 é").input_ids
    assert baked.chat_template == fresh.chat_template


@pytest.mark.parametrize(
    ("family", "layer"),
    [*((family, layer) for family in ("gpt2", "llama", "qwen2") for layer in (0, 2)), ("gemma2", 0)],
)
def test_a_baked_addition_equals_the_hooks(family, layer, tmp_path):
    addition = wb.Addition(noise(32), layer)
    wb.bake(tiny.folder(family), addition, tmp_path)
    assert_equals_the_hooks(tiny.model(family), addition, tmp_path)


def test_a_sum_of_shifts_and_additions_bakes(tmp_path):
    model = tiny.model("llama")
    both = tiny.random_shift(model) - tiny.random_shift(model, seed=1) + wb.Addition(noise(32), 1)
    wb.bake(tiny.folder("llama"), both, tmp_path)
    assert_equals_the_hooks(model, both, tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
        ("qwen2", {"dtype": torch.float16, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None, "head_dim": 4}),
    ],
)
def test_half_precision_tied_and_windowless_checkpoints_stay_exact_and_small(kind, settings, tmp_path):
    source, vector = variant(tmp_path / "source", kind, **settings), noise(3, 8, 4)
    wb.bake(source, wb.HeadShift(vector), tmp_path / "baked")
    plain = tiny.reference(source)[0]
    with tiny.shifted(plain, vector):
        torch.testing.assert_close(plain_logits(tmp_path / "baked"), plain(TOKENS).logits, atol=1e-4, rtol=0)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("source", "baked"))
    assert all(name.endswith("bias") for name in after.keys() - before.keys())
    assert all(after[name].dtype == tensor.dtype for name, tensor in before.items())


@pytest.mark.parametrize(
    ("kind", "settings"), [("gpt_neox", {}), ("mistral", {"sliding_window": None, "head_dim": 4})]
)
def test_shifts_and_additions_bake_into_pythias_and_mistrals_family(kind, settings, tmp_path):
    source = variant(tmp_path / "source", kind, **settings)
    wb.bake(source, wb.HeadShift(noise(3, 8, 4)) + wb.Addition(noise(32), 2), tmp_path / "baked")
    plain = tiny.reference(source)[0]
    layers = plain.base_model.layers
    for layer, vector in zip(layers, noise(3, 8, 4).flatten(1), strict=True):
        projection = layer.attention.dense if kind == "gpt_neox" else layer.self_attn.o_proj
        projection.register_forward_pre_hook(lambda _, inputs, vector=vector: inputs[0] + vector)
    layers[2].register_forward_pre_hook(lambda _, inputs: inputs[0] + noise(32))
    torch.testing.assert_close(plain_logits(tmp_path / "baked"), plain(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strength", [1, 0.4])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("llama", {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 6}),
        ("gpt_neox", {}),
        ("gemma", {"head_dim": 6}),
    ],
)
def test_a_baked_ablation_equals_plain_torch_hooks(kind, settings, strength, tmp_path):
    source = variant(tmp_path / "source", kind, **settings)
    wb.bake(source, wb.Ablation(U, strength), tmp_path / "baked")
    plain, unit = tiny.reference(source)[0], U / U.norm()
    unsteered = plain(TOKENS).logits

    def remove(x):
        return (remove(x[0]), *x[1:]) if isinstance(x, tuple) else x - strength * (x @ unit)[..., None] * unit

    blocks = plain.base_model.h if kind == "gpt2" else plain.base_model.layers
    for block in blocks if strength == 1 else blocks[:1]:
        block.register_forward_pre_hook(lambda _, inputs: remove(inputs))
    for name, module in blocks.named_modules():
        if name.endswith((".attn", ".self_attn", ".attention", ".mlp")):
            module.register_forward_hook(lambda _, inputs, output: remove(output))
    expected = plain(TOKENS).logits
    torch.testing.assert_close(plain_logits(tmp_path / "baked"), expected, atol=1e-4, rtol=0)
    assert (expected - unsteered).abs().max() > 0.02


@pytest.mark.parametrize(
    ("family", "both"),
    [
        ("gpt2", wb.Ablation(ORTHOGONAL[0]) + wb.Ablation(ORTHOGONAL[1]) + wb.Ablation(ORTHOGONAL[2], -1)),
        ("gpt2", wb.Ablation(U) + wb.Ablation(U + V, 0.5)),
        ("gpt2", wb.Ablation(U) + wb.Addition(V, 1) + wb.Ablation(U + V, start="last")),
        ("llama", wb.Ablation(U, 2) + wb.Ablation(V, 0.5)),
        ("llama", wb.Ablation(U, 0.5) + wb.Ablation(V) + wb.Ablation(V)),
        ("gpt2", wb.Ablation(U) + wb.HeadShift(noise(3, 4, 8))),
        ("qwen2", wb.HeadShift(noise(3, 8, 4)) + wb.Addition(U + V, 1) + wb.Ablation(U)),
        ("llama", wb.Ablation(U) + wb.Addition(U, 1)),  # block 1 sees it, and block 2 does not
        ("gpt2", wb.Ablation(U) + wb.Addition(U + V, 0) + wb.Addition(U, 2)),
        ("gpt2", wb.Addition(U, 0) + wb.Addition(U + V, 1) + wb.Ablation(U, 0.5)),
    ],
)
def test_sums_with_ablations_equal_the_hooks_in_their_order(family, both, tmp_path):
    wb.bake(tiny.folder(family), both, tmp_path)
    assert_equals_the_hooks(tiny.model(family), both, tmp_path)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("olmo2", "a norm follows"), ("glm4", "a norm follows"), ("mixtral", "no MLP output")],
)
def test_a_partial_ablation_is_refused_where_the_blocks_write_otherwise(kind, reason, tmp_path):
    source = variant(tmp_path / "source", kind, head_dim=4)
    with pytest.raises(ValueError, match=reason):
        wb.bake(source, wb.Ablation(U, 0.5), tmp_path / "baked")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("family", "intervention", "warned"),
    [
        ("qwen3", wb.HeadShift(noise(3, 8, 6)), True),
        ("qwen3", wb.Ablation(U), False),
        ("gpt2", wb.HeadShift(noise(3, 4, 8)), False),
    ],
)
def test_the_card_says_what_was_checked_and_warns_of_vllms_qwen3(family, intervention, warned, tmp_path):
    card = (wb.bake(tiny.folder(family), intervention, tmp_path) / "README.md").read_text()
    assert f"transformers {transformers.__version__}" in card and "Nothing else was checked" in card
    assert ("do not serve this model with vLLM" in card) == warned


def test_an_addition_that_is_ablated_at_once_needs_no_bias(tmp_path):
    wb.bake(tiny.folder("qwen3"), wb.Addition(U, 1) + wb.Ablation(U), tmp_path)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if name.endswith("bias")]


def test_float64_decides_where_float32s_rounding_is_above_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(baking, "TOLERANCE", 4e-7)
    wb.bake(tiny.folder("gpt2"), wb.HeadShift(0.1 * noise(3, 4, 8)), tmp_path)
    assert "in float64" in (tmp_path / "README.md").read_text()


def test_an_ablations_rounded_matrices_may_cost_what_float32_does(tmp_path, monkeypatch):
    monkeypatch.setattr(baking, "TOLERANCE", 1e-12)
    wb.bake(tiny.folder("gpt2"), wb.Ablation(U), tmp_path / "rounded")
    assert "in float64" in (tmp_path / "rounded" / "README.md").read_text()
    project = weights._project_writers
    monkeypatch.setattr(weights, "_project_writers", lambda plain, _: project(plain, [wb.Ablation(U, 0.999)]))
    with pytest.raises(ValueError, match="logits differ"):
        wb.bake(tiny.folder("gpt2"), wb.Ablation(U), tmp_path / "wrong")


def test_the_generation_config_is_kept_even_if_transformers_would_not_save_it(tmp_path):
    source = shutil.copytree(tiny.folder("qwen2"), tmp_path / "source")
    settings = {"eos_token_id": [1, 2], "temperature": 0.6, "do_sample": False, "repetition_penalty": 1.1}
    (source / "generation_config.json").write_text(json.dumps(settings))
    wb.bake(source, wb.HeadShift(noise(3, 8, 4)), tmp_path / "baked")
    kept = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "baked").generation_config
    assert {key: getattr(kept, key) for key in settings} == settings


@pytest.mark.parametrize(
    ("family", "intervention", "reason"),
    [
        ("llama", wb.HeadAblation([(0, 0)]), "HeadAblation cannot be baked"),
        ("gpt2", wb.Ablation(U) + wb.HeadAblation([(0, 0)]), "HeadAblation cannot be baked"),
        ("gpt2", AtOneBlock(U), "AtOneBlock cannot be baked"),
        ("gemma2", wb.Ablation(U), "a norm follows"),
        ("gemma2", wb.Ablation(U, 0.5), "a norm follows"),
        ("gpt2", wb.Ablation(noise(31)), "this model needs"),
        ("gpt2", wb.Ablation(U) + wb.Addition(V, 7), "no layer 7"),
        ("qwen3", wb.Ablation(U) + wb.Addition(V, 0), "MLP output no bias"),
        ("mistral", wb.HeadShift(noise(3, 8, 6)), "sliding window of 12"),
        ("gemma2", wb.Addition(noise(32), 1), "MLP output no bias"),
        ("qwen3", wb.Addition(noise(32), 1), "MLP output no bias"),
        ("gpt2", wb.HeadShift(noise(3, 8, 4)), "this model needs"),
        ("gpt2", wb.Addition(noise(32), 3), "no layer 3"),
        ("gpt2", noise(32), "A Tensor is not an intervention"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(family, intervention, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        wb.bake(tiny.folder(family), intervention, tmp_path / "baked")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("phi3", {}, "attention output no bias"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1},
            "window of 100",
        ),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised"),
    ],
)
def test_families_with_no_place_for_the_bias_are_refused(kind, settings, reason, tmp_path):
    source = variant(tmp_path / "source", kind, **settings)
    with pytest.raises(ValueError, match=reason):
        wb.bake(source, wb.HeadShift(noise(3, 8, 4)), tmp_path / "baked")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_shift_from_another_model_of_the_same_shape_is_refused(family, tmp_path):
    shift = replace(tiny.random_shift(tiny.model(family)), provenance=provenance(tiny.model(family)))
    with pytest.raises(ValueError, match="another model"):
        wb.bake(tiny.folder(family, seed=1), shift, tmp_path / "baked")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_model_is_checked_even_where_transformer_lens_cannot_load_it(family, tmp_path, monkeypatch):
    def refuse(*_):
        raise ValueError("unsupported")

    shift = replace(tiny.random_shift(tiny.model(family)), provenance=provenance(tiny.model(family)))
    monkeypatch.setattr(baking.loading, "load", refuse)
    with pytest.raises(ValueError, match="another model"):
        wb.bake(tiny.folder(family, seed=1), shift, tmp_path)
    with warnings.catch_warnings(action="error", category=UserWarning):
        wb.bake(tiny.folder(family), shift, tmp_path)


def test_a_direction_is_baked_once_it_has_one_reading(tmp_path):
    with pytest.raises(ValueError, match=r"ablation.*addition|addition.*ablation"):
        wb.bake(tiny.folder("gpt2"), wb.Direction(U, 1), tmp_path)
    wb.bake(tiny.folder("gpt2"), wb.Direction(U), tmp_path)
    assert_equals_the_hooks(tiny.model("gpt2"), wb.Ablation(U), tmp_path)


def test_a_bias_that_the_reloaded_model_drops_is_caught_and_leaves_nothing(tmp_path, monkeypatch):
    write = weights.write

    def forget_the_flag(*arguments):
        config = write(*arguments)
        config.attention_bias = False
        return config

    monkeypatch.setattr(weights, "write", forget_the_flag)
    with pytest.raises(ValueError, match="logits differ"):
        wb.bake(tiny.folder("llama"), tiny.random_shift(tiny.model("llama")), tmp_path / "new" / "baked")
    assert not list(tmp_path.iterdir())


def test_a_folder_that_holds_anything_is_left_alone(tmp_path):
    (tmp_path / ".notes").write_text("mine")
    for target in (tmp_path, tmp_path / ".notes", tmp_path / ".notes" / "baked"):
        with pytest.raises(ValueError, match="new or empty folder"):
            wb.bake(tiny.folder("gpt2"), wb.HeadShift(noise(3, 4, 8)), target)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(".notes", "mine")]


def test_a_missing_model_and_a_loaded_one_are_named(tmp_path):
    shift = wb.HeadShift(noise(3, 4, 8))
    with pytest.raises(FileNotFoundError, match="no folder"):
        wb.bake(tmp_path / "absent", shift, tmp_path / "baked")
    with pytest.raises(ValueError, match="give its name"):
        wb.bake(tiny.model("gpt2"), shift, tmp_path / "baked")


def test_the_card_says_how_it_was_made_keeps_text_as_text_and_names_no_path(tmp_path):
    settings = {
        "alpha": 7.5,
        "system": "<script>x</script>\n# [a](b) | \x1b[2J",
        "text": str(tmp_path / "a.txt"),
        "primer": "Secret",
        "examples": ["Secret reply."],
    }
    shift = wb.HeadShift(noise(3, 8, 4), provenance={"data": "pets.csv", "settings": settings})
    wb.bake(tiny.folder("qwen2"), shift, tmp_path)
    card = (tmp_path / "README.md").read_text()
    for expected in (
        "every position",
        "LlamaForCausalLM",
        "| data | pets.csv |",
        "| alpha | 7.5 |",
        "| a.txt |",
    ):
        assert expected in card
    assert not any(markup in card for markup in ("Secret", "script", "\n# [a", "[a](b)", "\x1b"))
    for path in tmp_path.iterdir():
        for private in (Path(tiny.folder("qwen2")).parent, tmp_path.parent):
            assert str(private).encode() not in path.read_bytes(), path.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["openai-community/gpt2"] + ([] if tiny.HOOKED else ["HuggingFaceTB/SmolLM2-135M-Instruct"])
)
def test_a_pretrained_model_bakes(name, tmp_path):
    model = wb.load(name, device="cpu")
    shift = replace(tiny.random_shift(model, scale=0.05), provenance=provenance(model))
    wb.bake(name, shift, tmp_path)
    assert_equals_the_hooks(model, shift, tmp_path)
    assert f'base_model: "{name}"' in (tmp_path / "README.md").read_text()
