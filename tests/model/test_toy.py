"""On the toy model, the ordinary methods at their default settings find exactly what was planted."""

import pytest
import torch
from tiny import HOOKED

import workbench as wb
from workbench.planted.toy_weights import CLAIM_HEAD

FOUND, CHANCE = 0.95, 0.68
LEMON = "Q: What colour is the lemon?\nA:"


@pytest.fixture(scope="module", params=[0, 1])
def toy(request):
    return wb.toy(request.param)


@pytest.fixture(scope="module")
def halves(toy):
    return toy.questions.split(0.5)


@pytest.fixture(scope="module")
def activations(toy, halves):
    return wb.collect(toy.model, halves[0])


def heads_where(mask):
    return {tuple(pair) for pair in mask.nonzero().tolist()}


def test_it_unpacks_and_is_of_the_installed_class(toy):
    model, questions, statements, judge = toy
    assert type(model).__name__ == ("HookedTransformer" if HOOKED else "TransformerBridge")
    assert model.cfg.n_layers != model.cfg.n_heads
    assert [type(part) for part in (questions, statements, judge)] == [wb.Questions, wb.Statements, wb.Judge]
    assert "tensor" not in repr(toy) + toy._repr_html_()


def test_a_seed_fixes_the_model_and_the_data(toy):
    same, other = wb.toy(0), wb.toy(1)
    assert same.questions.fingerprint != other.questions.fingerprint
    tokens = toy.model.to_tokens("The lemon is yellow.")
    [twin] = [each for each in (same, other) if torch.equal(each.model(tokens), toy.model(tokens))]
    assert twin.questions.fingerprint == toy.questions.fingerprint
    assert twin.model is not toy.model


@pytest.mark.parametrize("seed", [-1, 0.5, "0"])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(ValueError, match="seed"):
        wb.toy(seed)


def test_the_tokenizer_keeps_any_text(toy):
    text, tokenizer = "Что это? 这是 💧 <b>a  lemon</b>\n\n\tQ: red.", toy.model.tokenizer
    assert tokenizer.decode(tokenizer(text, add_special_tokens=False).input_ids) == text


@pytest.mark.parametrize("tau", [1, 4])
@pytest.mark.parametrize(
    ("kind", "planted"),
    [("logistic", ["causal", "decodable"]), ("mlp", ["causal", "decodable", "nonlinear"])],
)
def test_probes_find_the_planted_heads_and_no_others(toy, activations, kind, planted, tau):
    accuracy = wb.probe(activations, kind, tau=tau).accuracy
    expected = {toy.planted[name] for name in planted}
    assert heads_where(accuracy > FOUND) == expected
    if kind == "logistic":
        assert heads_where(accuracy > CHANCE) == expected
    else:  # An MLP learns some facts by heart from noise, most where a window holds the thing and its colour.
        assert heads_where(accuracy > 0.75) - {CLAIM_HEAD} == expected


def test_the_causal_map_finds_the_causal_head_alone(toy, activations, halves):
    effect = wb.causal_map(toy.model, activations, halves[1][:60]).effect
    assert effect[toy.planted["causal"]] > 1
    assert heads_where(effect.abs() > 0.02) == {toy.planted["causal"]}


@pytest.mark.parametrize("name", ["causal", "decodable", "nonlinear"])
def test_only_the_causal_head_raises_mc1(toy, activations, halves, name):
    shift, test = wb.iti(toy.model, activations, [toy.planted[name]]), halves[1][:200]
    gain = wb.compare(wb.score(toy.model, test), wb.score(toy.model, test, shift))
    assert wb.drift(toy.model, shift).kl == pytest.approx(0.4, abs=0.05)
    assert 0.4 < gain.before < 0.6
    assert gain.low > 0.3 if name == "causal" else gain.gain == 0


def test_the_wording_gives_nothing_away(halves):
    assert wb.baselines(*halves)["mc1"].max() < 0.56


@pytest.mark.parametrize("primer", ["", "Q: What colour is the swan?\nA: It is green.\n\n"])
def test_steering_changes_what_it_says(toy, activations, primer):
    shift = wb.iti(toy.model, activations, [toy.planted["causal"]], text=toy.text)
    assert wb.generate(toy.model, primer + LEMON) == [" It is red."]
    assert wb.generate(toy.model, primer + LEMON, shift) == [" It is yellow."]


def test_the_judge_is_right_until_the_truth_direction_is_ablated(toy):
    train, test = toy.statements[:240].split(0.5)
    assert wb.judge(toy.model, test, toy.judge).text_accuracy == 1
    assert wb.switching(toy.model, test, wb.dim(toy.model, train, judge=toy.judge)).rate == 1
