"""Control vectors, against the gguf package's reader, plain torch hooks and real llama.cpp."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import gguf
import pytest
import tiny
import torch

import workbench as wb

VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))


def test_a_file_names_each_vector_by_the_block_whose_output_it_joins(tmp_path):
    steer = (
        wb.Addition(VECTORS[0], 2)
        + wb.Addition(VECTORS[1], 1, after=True)
        + wb.Addition(VECTORS[2], 2, after=True)
    )
    wb.save(steer, tmp_path / "v.gguf")
    file = gguf.GGUFReader(tmp_path / "v.gguf")
    assert file.fields["general.architecture"].contents() == "controlvector"
    assert file.fields["controlvector.layer_count"].contents() == 2
    assert {each.name: each.data.tolist() for each in file.tensors} == {
        "direction.1": (VECTORS[0] + VECTORS[1]).tolist(),
        "direction.2": VECTORS[2].tolist(),
    }


def test_a_fitted_vector_comes_back_with_its_layer_and_its_origin(tmp_path):
    vector = wb.caa(tiny.model(), tiny.awkward_questions(), layer=2, alpha=1, start="all")
    wb.save(vector, tmp_path / "v.GGUF")
    restored = wb.restore(tmp_path / "v.GGUF")
    assert (restored.layer, restored.after, restored.provenance) == (2, False, vector.provenance)
    assert torch.equal(restored.vector, vector.vector)


def test_a_direction_is_written_as_its_addition(tmp_path):
    wb.save(wb.Direction(VECTORS[0], 2), tmp_path / "v.gguf")
    restored = wb.restore(tmp_path / "v.gguf")
    assert restored.layer == 2 and torch.equal(restored.vector, VECTORS[0])


def test_a_file_holds_no_text_of_the_users(tmp_path):
    prompt = wb.Prompt("Secret", "Secret {question}", chat=True, system="Secret")
    settings = prompt.record() | {"alpha": 2.0, "mine": ["Secret reply."], "text": "/Secret/prose.txt"}
    record = {"data": "Secret instruction.", "settings": settings}
    wb.save(wb.Addition(VECTORS[0], 2, prompt=prompt, provenance=record), tmp_path / "v.gguf")
    assert b"Secret" not in (tmp_path / "v.gguf").read_bytes()
    restored = wb.restore(tmp_path / "v.gguf")
    assert restored.prompt == wb.Prompt(chat=True)
    assert restored.provenance == {"settings": {"chat": True, "alpha": 2.0, "text": "prose.txt"}}


def another_tools_file(path, hint):
    file = gguf.GGUFWriter(path, "controlvector")
    file.add_string("controlvector.model_hint", hint)
    for block in (1, 2):
        file.add_tensor(f"direction.{block}", VECTORS[block].numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


@pytest.mark.parametrize(
    ("hint", "family", "refused"),
    [
        ("llama", "llama", False),
        ("Qwen2", "qwen2", False),
        ("my own notes", "llama", False),
        ("qwen2", "llama", True),
        ("gptneox", "gpt2", True),
        ("llama", "gpt2", True),
    ],
)
def test_a_hint_that_names_another_family_is_refused_also_once_saved_again(hint, family, refused, tmp_path):
    steer = wb.restore(another_tools_file(tmp_path / "theirs.gguf", hint))
    wb.save(steer, tmp_path / "again.gguf")
    for each in (steer, wb.restore(tmp_path / "again.gguf")):
        with pytest.raises(ValueError, match=f"another model.*{hint}") if refused else nullcontext():
            wb.generate(tiny.model(family), "Why?", each, max_new_tokens=1)
    if refused:
        with pytest.raises(ValueError, match="another model"):
            wb.bake(tiny.folder(family), steer, tmp_path / "baked")


def test_another_tools_file_acts_on_each_blocks_output_the_last_one_too(tmp_path):
    another_tools_file(tmp_path / "theirs.gguf", "llama")
    (plain, tokenizer), steer = tiny.reference("llama"), wb.restore(tmp_path / "theirs.gguf")
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    first, second = (
        plain.model.layers[at].register_forward_hook(lambda _, __, x, at=at: x + VECTORS[at]) for at in (1, 2)
    )
    with first, second:
        expected, written = (
            plain(**prompt).logits,
            plain.generate(**prompt, max_new_tokens=5, do_sample=False),
        )
    found = tiny.model().run_with_hooks(prompt.input_ids, fwd_hooks=steer.hooks())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert wb.generate(tiny.model(), "Once upon a time", steer, max_new_tokens=5) == [
        tokenizer.decode(written[0, -5:])
    ]

    (tmp_path / "theirs.gguf").write_bytes((tmp_path / "theirs.gguf").read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        wb.restore(tmp_path / "theirs.gguf")


@pytest.mark.parametrize(
    ("thing", "nearest"),
    [
        (wb.Addition(VECTORS[0], 1), "layer 2"),
        (wb.Addition(VECTORS[0], 2, start="last"), "starting"),
        (wb.HeadShift(torch.ones(2, 2, 2)), "bake"),
        (wb.Addition(VECTORS[0], 2) + wb.Ablation(VECTORS[0]), "bake"),
        (wb.Addition(VECTORS[0], 2).when(bool), "always act"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_format_cannot_hold_is_refused_with_the_nearest_thing(thing, nearest, tmp_path):
    with pytest.raises(ValueError, match=nearest):
        wb.save(thing, tmp_path / "v.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(
    tiny.HOOKED or not shutil.which("llama-server"), reason="it needs SmolLM2, and llama-server on the PATH"
)
def test_llama_cpp_writes_the_same_tokens_and_does_not_with_the_layer_moved(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import llama_server

    name, prompts = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ["The sky is blue because", "My advice is", "Yesterday we"],
    )
    model, (plain, tokenizer) = wb.load(name), tiny.reference(name)
    llama_server.write_model(plain, tokenizer, tmp_path / "model.gguf")
    vector = torch.randn(576, generator=torch.Generator().manual_seed(0))

    def theirs(steer):
        wb.save(steer, tmp_path / "v.gguf")
        with llama_server.serving(
            tmp_path / "model.gguf", 1, 64, "--control-vector", str(tmp_path / "v.gguf")
        ) as complete:
            written = [complete(tokenizer(each).input_ids, n_predict=16) for each in prompts]
        return tokenizer.batch_decode(written, skip_special_tokens=True)

    last = wb.Addition(4 * vector.flip(0), 29, after=True)
    ours = wb.generate(model, prompts, wb.Addition(vector, 12) + last, max_new_tokens=16)
    assert ours != wb.generate(model, prompts, wb.Addition(vector, 12), max_new_tokens=16)
    assert theirs(wb.Addition(vector, 12) + last) == ours
    assert theirs(wb.Addition(vector, 13) + last) != ours


@pytest.mark.parametrize("ablated", [False, True])
def test_additions_after_a_block_are_baked_too(ablated, tmp_path):
    steer = wb.Addition(VECTORS[0], 0, after=True) + wb.Addition(VECTORS[1], 2, after=True)
    steer, tokens = (
        wb.Ablation(VECTORS[0] + VECTORS[2]) + steer if ablated else steer,
        torch.arange(5, 25)[None],
    )
    wb.bake(tiny.folder("llama"), steer, tmp_path / "baked")
    expected = tiny.model().run_with_hooks(tokens, fwd_hooks=steer.hooks())
    torch.testing.assert_close(
        tiny.reference(str(tmp_path / "baked"))[0](tokens).logits, expected, atol=1e-3, rtol=0
    )
