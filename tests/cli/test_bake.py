from dataclasses import replace

import pytest
import tiny
import torch
from command_line import run

import workbench as wb


def test_a_saved_shift_is_baked_into_the_model_that_it_names_at_the_strength_given(tmp_path):
    shift = replace(tiny.random_shift(tiny.model("llama")), provenance={"model": tiny.folder("llama")})
    wb.save(shift, tmp_path / "shift.safetensors")
    code, out, _ = run("bake", tmp_path / "shift.safetensors", "--out", tmp_path / "baked", "--strength", -2)
    assert code == 0 and "every position" in out
    plain, tokens = tiny.reference("llama")[0], torch.arange(5, 25)[None]
    with tiny.shifted(plain, -2 * shift.vector):
        expected = plain(tokens).logits
    baked = tiny.reference(str(tmp_path / "baked"))[0]
    torch.testing.assert_close(baked(tokens).logits, expected, atol=2e-3, rtol=0)


def test_a_saved_ablation_is_baked_at_the_strength_given(tmp_path):
    vector, model, tokens = torch.linspace(-1, 2, 32), tiny.model("llama"), torch.arange(5, 25)[None]
    wb.save(wb.Ablation(vector), tmp_path / "ablation.safetensors")
    options = ["--out", tmp_path / "baked", "--model", tiny.folder("llama"), "--strength", 0.5]
    assert run("bake", tmp_path / "ablation.safetensors", *options)[0] == 0
    expected = model.run_with_hooks(tokens, fwd_hooks=wb.Ablation(vector, 0.5).hooks())
    baked = tiny.reference(str(tmp_path / "baked"))[0]
    torch.testing.assert_close(baked(tokens).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("thing", "named", "cause"),
    [
        (wb.HeadAblation([(0, 0)]), True, "HeadAblation cannot be baked"),
        (wb.Addition(torch.ones(32), 1), False, "name one with --model"),
        (wb.read_questions("myths")[:2], True, "not an intervention"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(thing, named, cause, tmp_path):
    wb.save(thing, tmp_path / "thing.safetensors")
    model = ["--model", tiny.folder("llama")] if named else []
    code, out, error = run("bake", tmp_path / "thing.safetensors", "--out", tmp_path / "baked", *model)
    assert (code, out, error.count("\n")) == (2, "", 1) and cause in error
    assert [path.name for path in tmp_path.iterdir()] == ["thing.safetensors"]


def test_a_used_folder_is_refused_before_anything_is_read(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    code, _, error = run("bake", tmp_path / "absent.safetensors", "--out", tmp_path)
    assert code == 2 and "holds other things" in error


def test_a_saved_direction_is_baked_as_the_option_says(tmp_path):
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))
    wb.save(wb.Direction(vector, 1), tmp_path / "d.safetensors")
    command = [
        "bake",
        tmp_path / "d.safetensors",
        "--out",
        tmp_path / "baked",
        "--model",
        tiny.folder("gpt2"),
    ]
    code, _, error = run(*command)
    assert code == 2 and "--as" in error
    assert run(*command, "--as", "addition")[0] == 0
    tokens = torch.arange(5, 25)[None]
    expected = tiny.model("gpt2").run_with_hooks(tokens, fwd_hooks=wb.Addition(vector, 1).hooks())
    found = tiny.reference(str(tmp_path / "baked"))[0](tokens).logits
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
