import shutil

import pytest
import tiny
import torch

import workbench as wb
from workbench.planted import toy_weights

PROMPTS = ["The old man had gone to the old house, the old man said.", "Nobody knew, nobody knew"]


def their_patterns(family, text):
    plain, tokenizer = tiny.reference(family)
    ids = torch.tensor([tokenizer(text).input_ids])
    return torch.cat(plain(ids, output_attentions=True).attentions), ids[0].tolist()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_patterns_agree_with_hugging_face_in_the_order_asked_for(family):
    found = wb.attention(tiny.model(family), PROMPTS, [(2, 1), (0, 3), (-1, 0), (1, 2)])
    for ours, tokens, text in zip(found.patterns, found.tokens, PROMPTS, strict=True):
        theirs = their_patterns(family, text)[0][[2, 0, 2, 1], [1, 3, 0, 2]]
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
        assert "".join(tokens).endswith(text)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("previous", lambda t, q, k: k == q - 1),
        ("duplicate", lambda t, q, k: t[k] == t[q]),
        ("induction", lambda t, q, k: k > 0 and t[k - 1] == t[q]),
    ],
)
def test_scores_agree_with_a_loop_over_hugging_faces_patterns(kind, wanted):
    found = wb.head_scores(tiny.model(), kind, PROMPTS)
    for ours, text in zip(found.by_head, PROMPTS, strict=True):
        patterns, t = their_patterns("llama", text)
        keys = {q: own for q in range(len(t)) if (own := [k for k in range(q) if wanted(t, q, k)])}
        theirs = sum(patterns[:, :, q, own].sum(dim=-1) for q, own in keys.items()) / len(keys)
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_a_head_that_looks_everywhere_alike_scores_as_by_hand():
    found = wb.head_scores(wb.toy().model, "induction")  # most of its heads have no query or key
    assert found.heads[1, 0] == pytest.approx(sum(1 / (q + 1) for q in range(51, 101)) / 50)
    assert found.mlps is None and len(found.to_frame()) == 40 and found.figure().data[0].z.shape == (4, 10)


def test_the_toys_fact_head_looks_at_the_thing_and_is_among_those_drawn():
    toy = wb.toy()
    found = wb.attention(toy.model, "My old frog is white.", judge=toy.judge)
    assert found.to_frame().set_index(["layer", "head"])["token"][toy_weights.FACT_HEAD] == " frog"
    assert "Head 0.1" in [each.text for each in found.figure().layout.annotations]
    assert "Looks at &#x27; frog&#x27; 100%" in found._repr_html_()


def test_restored_heads_are_still_pairs(tmp_path):
    wb.save(wb.attention(tiny.model(), PROMPTS, (1, 0)), tmp_path / "looks")
    assert wb.restore(tmp_path / "looks").heads == [(1, 0)]


def test_a_long_pattern_is_whole_and_tokens_stay_text():
    found = wb.attention(tiny.model(), "<img src=x>$y$ " * 8, (1, 0))
    [tokens], figure = found.tokens, found.figure()
    assert figure.data[0].z.shape == (len(tokens), len(tokens)) and len(tokens) > 60
    assert len(figure.layout.xaxis.ticktext) <= 32 and figure.layout.xaxis.tickvals[-1] == len(tokens) - 1
    shown = [*figure.layout.xaxis.ticktext, *figure.layout.yaxis.ticktext, *figure.data[0].customdata[-1]]
    assert not {"<", "$"} & set("".join(shown)) and "><<" not in found._repr_html_()


@pytest.mark.slow
def test_pointing_at_a_token_shows_where_it_looks():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chrome := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chrome is absent: install chromium")
    view = wb.attention(wb.toy().model, "The frog is green. The lemon is", [toy_weights.FACT_HEAD])
    darkest = """all => all.filter(own => getComputedStyle(own).backgroundColor.match(/0[.]7\\d*[)]$/))
        .map(own => own.textContent)"""
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chrome) as browser:
        (page := browser.new_page()).set_content(view._repr_html_())
        assert page.locator("span").evaluate_all(darkest) == [" lemon"]
        page.get_by_text("green").hover()
        assert page.locator("span").evaluate_all(darkest) == [" frog"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wb.attention(m, PROMPTS, [(0, 99)]), "no head 99"),
        (lambda m: wb.attention(m, ["a " * 200] * 400), "GB; give heads="),
        (lambda m: wb.attention(m, PROMPTS, [(0, 1), 2]), "give a list of"),
        (lambda m: wb.attention(m, PROMPTS).figure(2), "prompt=2"),
        (lambda m: wb.head_scores(m, "copy"), "kind='copy' is unknown"),
        (lambda m: wb.head_scores(m, "induction", "No"), "repeats none"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny.model())
