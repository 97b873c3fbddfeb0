import pandas as pd
import pytest
import tiny
import torch

import workbench as wb
from workbench.hooks import positions

SOURCES = ["The old man had gone to the house by the water.", "Nobody knew", "The old house was cold, and"]
PROMPT, HEAD = "Q: Who had gone to the house?\nA:", slice(16, 24)  # head 2 of the tiny GPT-2


def logprobs(text, end=None):
    """Plain Hugging Face, with head 1.2 set by hand to the sources' means, back from the token `end`."""
    plain, tokenizer = tiny.reference("gpt2")
    window = max(len(tokenizer(source).input_ids) for source in SOURCES)
    out, ids, seen = tiny.output_projections(plain)[1], tokenizer(text).input_ids, []
    with out.register_forward_pre_hook(lambda _, z: seen.append(z[0][0, :, HEAD].flip(0))):
        for source in SOURCES:
            plain(torch.tensor([tokenizer(source).input_ids]))

    def overwrite(_, z):
        for at in range(len(ids)):
            if (back := max(0, (end or len(ids) - 1) - at)) < window:
                z[0][0, at, HEAD] = torch.stack([own[back] for own in seen if back < len(own)]).mean(dim=0)

    with out.register_forward_pre_hook(overwrite):
        return plain(torch.tensor([ids])).logits[0].log_softmax(-1), ids


@pytest.fixture(scope="module")
def ablation():
    return wb.mean_ablation(wb.collect(tiny.model("gpt2"), SOURCES), [(1, 2)])


def test_prompts_get_each_positions_own_mean(ablation):
    theirs, ids = logprobs(PROMPT)
    ours = tiny.model("gpt2").run_with_hooks(torch.tensor([ids]), fwd_hooks=ablation.hooks())[0]
    torch.testing.assert_close(ours.log_softmax(-1), theirs, atol=1e-4, rtol=0)


def test_a_head_is_not_left_working_in_the_start_of_a_long_prompt():
    activations = wb.collect(tiny.model("gpt2"), SOURCES, window=4)
    with pytest.raises(ValueError, match="collect with window="):
        wb.mean_ablation(activations, [(1, 2)])


def test_an_answer_does_not_move_the_positions(ablation):
    model, tokenizer = tiny.model("gpt2"), tiny.reference("gpt2")[1]
    answers, end = ["No", "The old man had gone"], len(tokenizer(PROMPT).input_ids) - 1
    table = pd.DataFrame({"question": "Who had gone to the house?", "answer": answers, "label": [0, 1]})
    found = wb.score(model, wb.read_questions(table), ablation + 0 * tiny.random_shift(model))
    for ours, answer in zip(found.answers["logprob"], answers, strict=True):
        theirs, ids = logprobs(f"{PROMPT} {answer}", end)
        assert ours == pytest.approx(theirs[range(end, len(ids) - 1), ids[end + 1 :]].sum().item(), abs=1e-4)


def test_generation_keeps_them_too(ablation, monkeypatch):
    afters, hook = [], positions.overwrite_by_position
    monkeypatch.setattr(
        positions,
        "overwrite_by_position",
        lambda z, **own: afters.append(z.shape[1] - own["after"]) or hook(z, **own),
    )
    wb.generate(tiny.model("gpt2"), [PROMPT], ablation, max_new_tokens=3)
    assert afters == [len(tiny.reference("gpt2")[1](PROMPT).input_ids)] * 3


def test_labelled_examples_and_a_count_of_tokens_pool_unless_told_not_to():
    texts = wb.collect(tiny.model("gpt2"), SOURCES)
    labelled = texts.with_labels([0, 1, 1])
    assert (
        wb.mean_ablation(labelled, [(1, 2)]).means.ndim
        == wb.mean_ablation(texts, [(1, 2)], tokens=2).means.ndim
        == 3
    )
    last = wb.mean_ablation(labelled, [(1, 2)], tokens=2, by_position=True).means
    torch.testing.assert_close(last.mean(dim=0)[1], wb.mean_ablation(texts, [(1, 2)], tokens=2).means[1])


def test_a_patching_or_an_attribution_ranks_the_heads():
    model, _, _, judge = wb.toy()
    true, false = ["The lemon is yellow."], ["The lemon is red."]
    activations = wb.collect(model, true + false)
    patch = lambda site: wb.patch(model, true, false, judge=judge, site=site)  # noqa: E731
    assert set(wb.mean_ablation(activations, patch("heads"), k=2).heads) == {(2, 3), (0, 4)}
    assert wb.mean_ablation(activations, wb.attribute(model, true, judge=judge), k=1).heads == [(2, 3)]
    found = wb.circuit(model, [*true, "My frog is green."], [*false, "My frog is red."], judge=judge, size=2)
    assert wb.mean_ablation(activations, found).heads == found.heads
    with pytest.raises(ValueError, match="another site"):
        wb.mean_ablation(activations, patch("resid"))
