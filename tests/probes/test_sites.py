"""Activations at every site, and what is made of them, against torch hooks on plain Hugging Face."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.methods.fit_iti import follow_up_sigma
from workbench.passes import capture

TEXTS = [" ".join(text.split()[: 3 + number % 4]) for number, text in enumerate(wb.read_text("prose")[:12])]
STATEMENTS = wb.read_statements(pd.DataFrame({"statement": TEXTS, "label": [1, 0, 0] * 4}))
TRUE = torch.tensor(STATEMENTS.frame.label.to_numpy() == 1)
QUESTIONS = wb.read_questions("myths")[:10]


def plain(family, site, layer):
    """For each text, [token, d_model], without the BOS."""
    (model, tokenizer), seen = tiny.reference(family), []
    if family == "gpt2":
        block = model.transformer.h[layer]
        module = {"resid": block, "attn": block.attn.c_proj, "mlp": block.mlp}[site]
    else:
        block = model.model.layers[layer]
        module = {"resid": block, "attn": block.self_attn.o_proj, "mlp": block.mlp}[site]
    with module.register_forward_hook(
        lambda _, inputs, output: seen.append(inputs[0] if site == "resid" else output)
    ):
        for text in TEXTS:
            model(torch.tensor([tokenizer(text).input_ids]))
    return [each[0, family == "llama" :] for each in seen]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("site", ["resid", "attn", "mlp"])
def test_a_site_holds_hugging_faces_values(family, site):
    activations, expected = wb.collect(tiny.model(family), STATEMENTS, site=site), plain(family, site, 1)
    assert (activations.site, activations.shape) == (site, (3, 1, 32))
    pooled = torch.stack([each[-2:].mean(0) for each in expected])
    torch.testing.assert_close(activations.pooled(2, 1)[:, 0], pooled, atol=1e-4, rtol=1e-4)
    [(tokens, values)] = wb.token_activations(tiny.model(family), TEXTS[0], -2, site=site)
    assert "".join(tokens) == TEXTS[0]
    torch.testing.assert_close(values, expected[0], atol=1e-4, rtol=1e-4)

    direction = wb.mean_direction(activations, -2, tokens=2)
    torch.testing.assert_close(
        direction.vector, pooled[TRUE].mean(0) - pooled[~TRUE].mean(0), atol=1e-4, rtol=1e-4
    )
    assert direction.layer == (1 if site == "resid" else 2)


def test_caa_takes_any_labelled_texts():
    means = torch.stack([each.mean(0) for each in plain("llama", "resid", 2)])
    found = wb.caa(tiny.model(), STATEMENTS, layer=-1, alpha=1)
    torch.testing.assert_close(found.vector, means[TRUE].mean(0) - means[~TRUE].mean(0), atol=1e-4, rtol=1e-4)


def test_the_wrong_site_is_refused_by_name():
    model = tiny.model()
    with pytest.raises(ValueError, match="'resid', 'attn', 'mlp'"):
        wb.collect(model, STATEMENTS, site="neurons")
    stream, heads = wb.collect(model, STATEMENTS, site="resid"), wb.collect(model, STATEMENTS)
    with pytest.raises(ValueError, match="site='heads'"):
        wb.iti(model, stream, [(1, 0)], alpha=1)
    with pytest.raises(ValueError, match="another site"):
        wb.iti(model, heads, wb.probe(stream), alpha=1)
    with pytest.raises(ValueError, match="site='resid'"):
        wb.mean_direction(heads, 1)


def test_sigma_from_running_moments_is_that_of_stored_activations():
    model = tiny.model()
    activations, follow_ups = (wb.collect(model, QUESTIONS, follow_up=each) for each in (False, True))
    sigma = follow_up_sigma(model, activations, QUESTIONS, 8)
    for rho in (1, 6):
        stored, running = (
            wb.iti(model, activations, [(1, 3), (2, 0)], rho=rho, alpha=1, sigma_from=each).vector
            for each in (follow_ups, sigma[rho - 1])
        )
        torch.testing.assert_close(running, stored, atol=1e-5, rtol=1e-4)


def test_a_path_may_replace_only_activations_and_leaves_an_earlier_result_as_it_is(tmp_path, monkeypatch):
    model, path = tiny.model(), tmp_path / "z.npy"
    np.save(tmp_path / "mine.npy", np.ones((3, 3), np.float32))
    (tmp_path / "mine.csv").write_text("a,b\n")
    for mine in (tmp_path / "mine.npy", tmp_path / "mine.csv"):
        before = mine.read_bytes()
        with pytest.raises(ValueError, match="left as it is"):
            wb.collect(model, STATEMENTS, path=mine)
        assert mine.read_bytes() == before

    first = wb.collect(model, STATEMENTS, path=path)
    values = first.pooled(1, 2)
    second = wb.collect(model, QUESTIONS, path=str(path))
    assert torch.equal(first.pooled(1, 2), values)
    monkeypatch.setattr(capture, "read", lambda *args, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wb.collect(model, STATEMENTS, path=path)
    assert np.array_equal(np.load(path), second.slab.to_tensor())
    assert second.slab.path == path and len(list(tmp_path.iterdir())) == 3
