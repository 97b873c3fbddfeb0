from dataclasses import replace

import pandas as pd
import pytest
import torch

from workbench.probes import Activations, Slab


@pytest.fixture
def z():
    return torch.randn(12, 5, 2, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def activations(z):
    return Activations.from_tensor(z, [0, 1] * 6, groups=torch.arange(12) // 2)


@pytest.mark.parametrize("tokens", [1, 3, 5])
def test_pooling_is_the_mean_of_the_last_tokens(activations, z, tokens, monkeypatch):
    monkeypatch.setattr("workbench.probes.activations.POOLING_BLOCK", 60)
    assert (activations.shape, activations.window, len(activations)) == ((2, 3, 4), 5, 12)
    torch.testing.assert_close(activations.pooled(tokens, 1), z[:, -tokens:, 1].mean(1))


def test_a_short_span_is_averaged_over_its_own_tokens():
    slots = torch.tensor([[1.0, 2, 6, 0, 0, 0, 99], [1, 2, 3, 4, 5, 6, 77]])
    examples = pd.DataFrame({"id": [0, 1], "label": [0, 1], "length": [3, 40], "row": [0, 1]})
    activations = Activations(Slab(slots.view(1, 2, 7, 1, 1)), examples, {})
    assert activations.pooled(6, 0).flatten().tolist() == [3, 3.5]
    assert activations.pooled("peek", 0).flatten().tolist() == [99, 77]


def test_the_peek_token_is_one_token_of_the_span_and_not_always_the_same(activations, z):
    matches = (z[:, :, 0] == activations.pooled("peek", 0)[:, None]).flatten(2).all(2)
    assert matches.sum(1).eq(1).all()
    assert matches.any(0).sum() > 2


def test_pooling_past_the_window_names_the_fix(activations):
    with pytest.raises(ValueError, match="window=6"):
        activations.pooled(6, 0)


@pytest.mark.parametrize("tokens", [0, -1, 1.5, "last"])
def test_a_senseless_pooling_is_refused(activations, tokens):
    with pytest.raises(ValueError, match="whole number"):
        activations.pooled(tokens, 0)


def test_selection_follows_ids_and_shares_the_slab(activations, z):
    chosen = activations.select([9, 2, 5, 7]).select([7, 9, 2])
    assert chosen.slab is activations.slab
    assert chosen.labels.tolist() == [1, 1, 0]
    assert torch.equal(chosen.pooled(1, 0), z[[7, 9, 2], -1, 0])


def test_examples_from_other_data_are_refused(activations):
    with pytest.raises(ValueError, match=r"lack 1 .* 'other'"):
        activations.select([3, "other"])


def test_a_split_keeps_groups_whole_whatever_the_order_of_the_rows(activations):
    first, second = activations.split(0.5, seed=1)
    assert len(first) == len(second) == 6
    assert not set(first.examples["group"]) & set(second.examples["group"])
    reversed_first, _ = activations.select(range(11, -1, -1)).split(0.5, seed=1)
    assert set(reversed_first.examples["id"]) == set(first.examples["id"])


def test_the_fingerprint_follows_ids_and_texts_alone(activations):
    relabelled = activations.with_labels(1 - activations.labels)
    assert relabelled.labels.tolist() == [1, 0] * 6
    assert activations.labels.tolist() == [0, 1] * 6
    assert relabelled.select(range(11, -1, -1)).fingerprint == activations.fingerprint
    assert activations.select(range(11)).fingerprint != activations.fingerprint
    reworded = replace(activations, examples=activations.examples.assign(text="other"))
    assert reworded.fingerprint != activations.fingerprint


def test_its_parts_keep_their_fields_and_say_what_they_were_read_under(activations):
    steered = replace(activations, site="mlp", window=2, intervention="an ablation")
    part = steered.split()[0].with_labels([0, 1] * 3)
    assert repr(part) == "Activations(6 examples, 2 layers x mlp x 4, window 2, read under an ablation)"
    assert "under" not in repr(activations)


def test_bad_hand_made_data_is_refused(z):
    with pytest.raises(ValueError, match="example, token, layer"):
        Activations.from_tensor(z[0], [0, 1] * 6)
    with pytest.raises(ValueError, match="one for each"):
        Activations.from_tensor(z, [0, 1])
    with pytest.raises(ValueError, match="1 for true"):
        Activations.from_tensor(z, [1, 2] * 6)
    with pytest.raises(ValueError, match="one group for each"):
        Activations.from_tensor(z, [0, 1] * 6, groups=["a"])
