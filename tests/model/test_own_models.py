"""A model object, an adapter, a multimodal or quantised model: each against plain Hugging Face."""

import copy
import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import transformers

import workbench as wb
from workbench.model import loading, sources
from workbench.model.identity import model_fingerprint, provenance
from workbench.model.loading import weight_bytes
from workbench.model.tokens import encode, end_tokens
from workbench.origin import _corners, same_model

TOKENS = torch.arange(7, 27)[None]
QUESTIONS = tiny.awkward_questions()
bridge_only = pytest.mark.skipif(tiny.HOOKED, reason="a HookedTransformer cannot hold this model")


def fresh(family, **options):
    options = {"attn_implementation": "eager", **options}
    return transformers.AutoModelForCausalLM.from_pretrained(tiny.folder(family), **options)


def lora(family, **options):
    peft = pytest.importorskip("peft")
    options = {"target_modules": "all-linear", "fan_in_fan_out": family == "gpt2", **options}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(fresh(family), config).eval()


def assert_same_logits(model, plain):
    torch.testing.assert_close(model(TOKENS), plain(TOKENS).logits, atol=2e-4, rtol=0)


def recorded_shift(model):
    return replace(tiny.random_shift(model), provenance=provenance(model))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_object_is_loaded_and_stays_as_it_was(family, tmp_path):
    plain = fresh(family, attn_implementation="sdpa").train()
    before = copy.deepcopy(plain.state_dict())
    model = wb.load(plain)
    np.testing.assert_allclose(
        wb.score(model, QUESTIONS).answers.logprob, tiny.plain_logprobs(family, QUESTIONS), atol=3e-4
    )
    if not tiny.HOOKED:
        assert model.embed.weight.data_ptr() == plain.get_input_embeddings().weight.data_ptr()
        model.enable_compatibility_mode(disable_warnings=True)
    assert next(wb.load(plain, dtype="bf16").embed.parameters()).dtype == torch.bfloat16
    assert plain.training and all(each.requires_grad for each in plain.parameters())
    assert plain.config._attn_implementation == "sdpa"
    plain.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, before, atol=0, rtol=0)


def test_an_object_with_no_files_keeps_its_dtype_and_the_users_tokenizer():
    config = transformers.LlamaConfig(vocab_size=608, **tiny.SHAPE)
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="tokenizer="):
        wb.load(plain)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.folder("gpt2"))
    tokenizer.add_tokens(["<mine>"])
    tokenizer.chat_template, expected = "{{ messages[0].content }}!", tokenizer("A <mine>").input_ids
    model = wb.load(plain, tokenizer=tokenizer)
    assert encode(model, ["A <mine>"])[0].tolist() == model.to_tokens("A <mine>")[0].tolist() == expected
    assert model.tokenizer.chat_template == tokenizer.chat_template and model.tokenizer is not tokenizer
    assert [provenance(model)[key] for key in ("model", "dtype")] == ["LlamaForCausalLM", "bfloat16"]


def test_what_is_no_language_model_is_refused():
    for thing in (3, fresh("llama").model, tiny.model()):
        with pytest.raises(ValueError, match=r"not a Hugging Face language model|already rewired"):
            wb.load(thing)
    with pytest.raises(ValueError, match="AutoTokenizer"):
        wb.load(fresh("llama"), tokenizer=3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_peft_model_and_its_folder_load_and_bake(family, tmp_path):
    tuned = lora(family)
    before, base = tuned(TOKENS).logits, tiny.reference(family)[0](TOKENS).logits
    assert (before - base).abs().max() > 0.05
    tuned.save_pretrained(tmp_path / "adapter")
    on_top = fresh(family)
    on_top.load_adapter(str(tmp_path / "adapter"))
    for source in (tuned, on_top, tmp_path / "adapter"):
        model = wb.load(source)
        assert_same_logits(model, tuned)
        with pytest.warns(UserWarning, match="near this one"):
            recorded_shift(tiny.model(family)).check(model)
    with tuned.disable_adapter():
        torch.testing.assert_close(tuned(TOKENS).logits, base)
    torch.testing.assert_close(tuned(TOKENS).logits, before)

    shift = recorded_shift(model)
    assert shift.provenance["model"] == "adapter"
    baked = tiny.reference(str(wb.bake(tmp_path / "adapter", shift, tmp_path / "baked")))[0]
    with shift.apply(model):
        assert_same_logits(model, baked)
    with pytest.warns(UserWarning, match="near this one"):
        wb.bake(tiny.folder(family), shift, tmp_path / "without the adapter")
    with pytest.raises(ValueError, match="save_pretrained"):
        wb.bake(tuned, shift, tmp_path / "other")


def test_adapters_that_cannot_be_merged_or_found_are_refused(tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    prompted = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="cannot be merged"):
        wb.load(peft.get_peft_model(fresh("llama"), prompted))
    lora("llama").save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="pip install peft"):
        wb.load(tmp_path)
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "/no/such/folder"}))
    with pytest.raises(ValueError, match="base_model_name_or_path"):
        wb.load(tmp_path)


@pytest.fixture
def no_installer(monkeypatch):
    calls = []

    def fail(command, *args, **options):
        calls.append(command)
        raise RuntimeError("nothing may be installed")

    monkeypatch.setattr(subprocess, "check_call", fail)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    yield
    assert not calls


def multimodal(kind, text, vision, folder, **options):
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=dict(model_type=text, vocab_size=608, head_dim=6, **tiny.SHAPE),
        vision_config=dict(model_type=vision, image_size=8, patch_size=4, **sizes),
        **options,
    )
    plain = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    plain.generation_config.eos_token_id = [2, 5]
    plain.save_pretrained(folder)
    tiny.new_tokenizer(bos=True).save_pretrained(folder)
    return plain.eval()


@bridge_only
def test_of_a_multimodal_gemma_the_language_model_is_loaded(tmp_path, no_installer):
    plain = multimodal("gemma3", "gemma3_text", "siglip_vision_model", tmp_path / "m", mm_tokens_per_image=1)
    for source in (plain, tmp_path / "m"):
        model = wb.load(source, tokenizer=tmp_path / "m" if source is plain else None)
        assert_same_logits(model, plain)
        assert end_tokens(model) == {2, 5}
    shift = recorded_shift(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        wb.bake(tmp_path / "m", shift, tmp_path / "baked")
    with shift.apply(model):
        assert_same_logits(model, tiny.reference(str(tmp_path / "baked"))[0])


def test_other_multimodal_models_are_refused_with_the_command(tmp_path, no_installer):
    multimodal("llava", "llama", "clip_vision_model", tmp_path)
    with pytest.raises(ValueError, match="Llava" if tiny.HOOKED else "pip install torchvision"):
        wb.load(tmp_path)


class Int8(torch.nn.Module):
    """A linear layer as quantisers keep one: whole numbers, and a scale beside them."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.detach().abs().max() / 127)
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), False)
        self.bias = None

    def forward(self, x):
        return x @ (self.weight * self.scale).T


@bridge_only
@pytest.mark.parametrize("form", ["quantised", "offloaded"])
def test_quantised_and_offloaded_layers_score_and_are_told_apart(form, tmp_path):
    def make(change):
        plain = fresh("llama")
        plain.model.layers[0].mlp.up_proj.weight.data *= change
        if form == "offloaded":
            from accelerate import dispatch_model

            places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb", "layers.1")}
            places |= {"lm_head": "cpu", "model.layers.0": "disk", "model.layers.2": "disk"}
            return dispatch_model(plain, places, offload_dir=tmp_path / str(change))
        for name, module in list(plain.named_modules()):
            if name.endswith("proj"):
                plain.set_submodule(name, Int8(module))
        return plain

    plain, shift = make(1), recorded_shift(tiny.model())
    model = wb.load(plain)
    assert_same_logits(model, plain)
    with warnings.catch_warnings(action="error", category=UserWarning):
        found = wb.score(model, QUESTIONS, shift).answers.logprob
    expected = tiny.plain_logprobs("llama", QUESTIONS, shift.vector)
    np.testing.assert_allclose(found, expected, atol=3e-4, rtol=0.02 * (form == "quantised"))
    assert model_fingerprint(model) == model_fingerprint(model) != model_fingerprint(wb.load(make(2)))
    with pytest.raises(ValueError, match="another model"):
        recorded_shift(tiny.model(seed=1)).check(model)
    old = {"model_sketch": _corners(tiny.model())}  # as in a file of the first format
    with pytest.warns(UserWarning, match="cannot be compared"):
        replace(shift, provenance=old).check(model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2"])
def test_transformer_lens_own_text_functions_agree_with_collect(family, tmp_path):
    model, text = tiny.model(family), "The city is old."
    expected = tiny.reference(family)[1](text).input_ids
    model.tokenizer.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids == expected
    assert model.tokenizer(text).input_ids == model.to_tokens(text)[0].tolist() == expected
    bare = expected[family == "llama" :]
    assert model.to_tokens(text, prepend_bos=False)[0].tolist() == bare
    assert model.to_tokens(text, prepend_bos=True)[0].tolist() == [0, *bare]
    theirs = model.run_with_cache(text)[1]["blocks.2.attn.hook_z"][0, -len(bare) :, 1]
    torch.testing.assert_close(wb.token_activations(model, text, 2, 1)[0][1], theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_corrected_tokenizer_leaves_the_fingerprint_as_it_was(family, monkeypatch):
    monkeypatch.setattr(loading, "correct_tokenizer", lambda *args: None)
    uncorrected = wb.load(tiny.folder(family))
    assert uncorrected.tokenizer("a").input_ids[0] == 0
    monkeypatch.undo()
    assert model_fingerprint(uncorrected) == model_fingerprint(wb.load(tiny.folder(family)))


def test_nothing_is_read_from_the_folder_after_loading(tmp_path, monkeypatch):
    folder = shutil.copytree(tiny.folder("gpt2"), tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2]}))
    monkeypatch.chdir(tmp_path)
    model = wb.load("./m")
    monkeypatch.chdir(tmp_path.parent)
    shutil.rmtree(folder)
    scores = wb.score(model, QUESTIONS)
    np.testing.assert_allclose(scores.answers.logprob, tiny.plain_logprobs("gpt2", QUESTIONS), atol=3e-4)
    assert scores.provenance["model"] == "m" and end_tokens(model) == {1, 2}


def test_a_gated_models_error_keeps_its_link(monkeypatch):
    def gated(*args, **options):
        raise OSError(
            "You are trying to access a gated repo.\nAsk at https://example.org/m.\n401 Client Error"
        )

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", gated)
    with pytest.raises(ValueError, match=r"gated repo. Ask at https://example.org/m\.\)"):
        wb.load(tiny.folder("llama"))


def test_a_broken_release_of_transformer_lens_is_refused(monkeypatch):
    monkeypatch.setattr(loading, "version", lambda package: "4.2.1")
    with pytest.raises(ValueError, match=r"transformer-lens==4\.5"):
        wb.load(tiny.folder("llama"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_loaded_in_inference_mode_can_be_trained_against(family):
    with torch.inference_mode():
        models = [wb.load(tiny.folder(family)), wb.load(fresh(family).to(torch.float64))]
    for model in models:
        assert not any(each.is_inference() for each in (*model.parameters(), *model.buffers()))
        vector = torch.zeros(32, requires_grad=True)
        hook = ("blocks.0.hook_resid_pre", lambda x, hook, vector=vector: x + vector.to(x))
        model.run_with_hooks(TOKENS, fwd_hooks=[hook])[0, -1, 0].backward()
        assert vector.grad.norm() > 0


def test_memory_is_counted_from_the_config_and_too_much_is_refused(tmp_path, monkeypatch):
    for family in ("llama", "gpt2"):
        weights = sum(each.nbytes for each in tiny.reference(family)[0].parameters())
        assert weight_bytes(sources.describe(tiny.folder(family))[0], torch.float32) == weights
    transformers.LlamaConfig().save_pretrained(tmp_path / "m")  # the sizes of Llama-2-7B, and no weights
    assert weight_bytes(sources.describe(str(tmp_path / "m"))[0], torch.bfloat16) == 2 * 6_738_415_616
    monkeypatch.setattr(loading, "host_bytes", lambda: 60 * 10**9)
    with pytest.raises(ValueError, match="could not be loaded"):
        wb.load(tmp_path / "m", device="cpu")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(ValueError, match=r"27 GB in float32.*60 GB; start fewer processes or .*bfloat16"):
        wb.load(tmp_path / "m", device="cpu")


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_counts(line, file, tmp_path, monkeypatch):
    for name, text in {"own": line, file: "12345\n", "job/step/memory.max": "max\n"}.items():
        Path(tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path / name).write_text(text)
    monkeypatch.setattr(loading, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(loading, "GROUPS", tmp_path)
    assert loading.host_bytes() == 12345


def test_a_model_larger_than_the_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=16e9)
    )
    monkeypatch.setattr(loading, "host_bytes", lambda: 60 * 10**9)
    loading.check_fits(transformers.LlamaConfig(), torch.bfloat16, "cuda")
    with pytest.raises(ValueError, match=r"GPU's memory is 16 GB.*device_map"):
        loading.check_fits(transformers.LlamaConfig(), torch.float32, "cuda")


@bridge_only
def test_an_unmerged_lora_in_a_bridge_of_the_users_own_is_noticed():
    from transformer_lens.model_bridge import TransformerBridge

    tuned = lora("llama", target_modules=["up_proj"])
    merged = provenance(wb.load(tuned))
    by_hand = TransformerBridge.boot_transformers(tiny.folder("llama"), hf_model=tuned.get_base_model())
    assert same_model(provenance(by_hand), merged) and not same_model(merged, provenance(tiny.model()))
