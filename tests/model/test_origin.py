"""A vector's model is the same one, a fine-tune of it, or an unrelated one."""

import copy
import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import tiny
import torch

import workbench as wb
from workbench.model.identity import provenance
from workbench.origin import check_origin, same_model

LLAMA = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "gate_proj", "down_proj"]
MATRICES = [
    *(("llama", f"1.{'mlp' if n > 3 else 'self_attn'}.{name}") for n, name in enumerate(LLAMA)),
    *(("llama", name) for name in ("embed_tokens", "lm_head", "1.input_layernorm")),
    *(("gpt2", f"1.{name}") for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")),
]


@contextmanager
def silently():
    with warnings.catch_warnings(action="error", category=UserWarning):
        yield


def tuned(family, ending, share):
    """Each weight whose name has this ending moves by that share of its size."""
    plain, draws = copy.deepcopy(tiny.reference(family)[0]), torch.Generator().manual_seed(0)
    changed = [each for name, each in plain.named_parameters() if name.endswith(ending)]
    assert changed
    for weight in changed:
        weight += share * weight.square().mean().sqrt() * torch.randn(weight.shape, generator=draws)
    return wb.load(plain)


@pytest.mark.parametrize(("family", "matrix"), MATRICES)
def test_a_small_change_to_any_kind_of_matrix_is_noticed(family, matrix):
    record, model = provenance(tiny.model(family)), tuned(family, f"{matrix}.weight", 0.003)
    with pytest.warns(UserWarning, match="near this one"):
        check_origin(record, model, "This")
    assert not same_model(record, provenance(model))


def test_a_fine_tune_warns_once_and_goes_on_but_an_old_file_is_refused_as_before(tmp_path):
    base, model, questions = tiny.model(), tuned("llama", "weight", 0.2), tiny.awkward_questions()
    wb.save(replace(tiny.random_shift(base), provenance=provenance(base)), tmp_path / "v.safetensors")
    shift = wb.restore(tmp_path / "v.safetensors")
    with pytest.warns(UserWarning, match="fine-tuning") as caught:
        scores = wb.score(model, questions, shift)
        wb.score(model, questions, 2 * shift)
    assert len(caught) == 1
    assert scores.answers.equals(wb.score(model, questions, tiny.random_shift(base)).answers)
    weights = tiny.reference("llama")[0].model.layers
    corners = torch.stack([weights[at].self_attn.o_proj.weight.T[:4, :5] for at in (0, -1)])
    old = {"model": "m", "model_sketch": corners.diff(dim=-1).flatten().tolist()}  # format version 1's
    with pytest.raises(ValueError, match="another model"):
        check_origin(old, model, "This")
    with silently():
        shift.check(base)
        check_origin(old, tuned("llama", "up_proj.weight", 0.2), "This")
    assert same_model(old, provenance(base)) and same_model({}, old)
    assert not same_model(old, {"model_sketch": [-value for value in old["model_sketch"]]})


@pytest.mark.parametrize("other", [("llama", 1), ("qwen2", 0), ("gpt2", 0), ("wide_gpt2", 0)])
def test_an_unrelated_model_is_refused(other):
    record = provenance(tiny.model(*other))
    with pytest.raises(ValueError, match="another model"):
        check_origin(record, tiny.model(), "This")
    assert not same_model(record, provenance(tiny.model()))


def processed(family, dtype):
    if not tiny.HOOKED:
        model = wb.load(tiny.folder(family), dtype=dtype)
        model.enable_compatibility_mode(disable_warnings=True)
        return model
    from transformer_lens import HookedTransformer, loading_from_pretrained

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading_from_pretrained, "OFFICIAL_MODEL_NAMES", [tiny.folder(family)])
        return HookedTransformer.from_pretrained(tiny.folder(family), dtype=dtype, device="cpu")


@pytest.mark.parametrize("family", ["gpt2", "llama"] + ([] if tiny.HOOKED else ["gemma2"]))
def test_rounded_and_processed_weights_are_the_same_model(family):
    record = provenance(tiny.model(family))
    forms = [processed(family, dtype) for dtype in (torch.float32, torch.bfloat16)]
    assert all(provenance(each)["processed_weights"] for each in forms)
    for model in (*forms, wb.load(tiny.folder(family), dtype="bf16"), wb.load(tiny.reference(family)[0])):
        with silently():
            check_origin(record, model, "This")
        assert same_model(provenance(model), record)


def test_both_classes_give_the_sketch_that_the_plain_weights_do():
    from workbench.origin import GRID, KINDS, SIGNS, _rows

    block, found = tiny.reference("llama")[0].model.layers[1], provenance(tiny.model())["model_sketches"]
    matrices = {
        "k": (block.self_attn.k_proj.weight * block.input_layernorm.weight).T,
        "o": block.self_attn.o_proj.weight,
        "in": (block.mlp.up_proj.weight * block.post_attention_layernorm.weight).T,
        "out": block.mlp.down_proj.weight,
    }
    for kind, matrix in matrices.items():
        rows, columns = (torch.linspace(0, size - 1, GRID).round().long() for size in matrix.shape)
        patch = matrix[rows][:, columns].flatten().double().numpy()
        assert _rows(found)[KINDS.index(kind) * 3 + 1, 1:] == pytest.approx(patch @ SIGNS / GRID, rel=1e-4)
