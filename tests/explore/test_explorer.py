import inspect
import json
import subprocess
import sys

import pytest
import tiny
import torch

import workbench as wb
from workbench.explore import inputs_of

pytest.importorskip("anywidget")

LEMON = "Q: What colour is the lemon?\nA:"


def run(code):
    """In a notebook whose own variables have the likeliest names. They are neither read nor changed."""
    theirs = dict.fromkeys(["model", "data", "activations", "heads", "text", "shift", "prompt"], "theirs")
    names = dict(theirs)
    exec(code, names)
    assert theirs.items() <= names.items()
    return names


@pytest.fixture(scope="module")
def toy():
    return wb.toy()


@pytest.fixture(scope="module")
def data(toy):
    return toy.questions[:80]


@pytest.fixture(scope="module")
def activations(toy, data):
    return wb.collect(toy.model, data)


@pytest.fixture
def widget(toy, data):
    return wb.explore(toy.model, data, prompt=LEMON)


def test_it_opens_on_the_best_heads(widget, toy):
    assert set(widget.chosen) == {toy.planted["causal"], toy.planted["decodable"]}
    assert widget.head["accuracy"] == 1
    assert (widget.steering["base"], widget.steering["steered"]) == (" It is red.", " It is yellow.")
    json.dumps([widget.head, widget.explanation, widget.head_map, widget.steering], allow_nan=False)


def test_only_the_causal_head_changes_the_text(widget, toy):
    for chosen, expected in [
        ([toy.planted["decodable"]], "red"),
        ([toy.planted["causal"]], "yellow"),
        ([], "red"),
    ]:
        widget.chosen = chosen
        assert widget.steering["steered"] == f" It is {expected}."
    assert widget.steering["kl"] == 0


def test_the_strength_moves_the_kl_and_warns_of_damage(widget):
    views = []
    for alpha in (0, 1, 6):
        widget.alpha = alpha
        views.append(widget.steering)
    assert views[0]["kl"] == 0 < views[1]["kl"] < 1 < views[2]["kl"]
    assert [view["damaged"] for view in views] == [False, False, True]


def test_tokens_are_coloured_from_the_claim_on(widget, toy):
    widget.selected = toy.planted["causal"]
    for example in widget.head["right"] + widget.head["wrong"]:
        assert example["tokens"][:2] == [" It", " is"]
        before, sign = max(map(abs, example["values"][:2])), 1 if example["true"] else -1
        assert all(sign * value > before for value in example["values"][2:])
        assert example["values"][-1] == pytest.approx(example["logit"], abs=1e-3)


def test_the_examples_are_the_probes_extremes(widget, activations):
    widget.selected = (1, 0)
    logits = wb.probe(activations).logits(activations.pooled(1, 1)[:, 0], 1, 0)
    rightness = (logits * (2 * activations.labels - 1)).sort().values
    for side, expected in (("wrong", rightness[:3]), ("right", rightness.flip(0)[:3])):
        found = [each["logit"] * (1 if each["true"] else -1) for each in widget.head[side]]
        assert found == pytest.approx(expected.tolist(), abs=1e-4)
    assert [sum(counts) for counts in widget.head["counts"]] == [80, 80]


def test_the_clicked_head_is_explained(widget, toy):
    widget.selected = (0, 1)  # the head that copies a thing's real colour
    view = widget.explanation
    looked_at = view["attention_tokens"][torch.tensor(view["attention"][-1]).argmax()]
    assert f"{looked_at}?" in view["highest"][0]["text"]
    widget.selected = toy.planted["causal"]
    ends = [[each["true"] for each in widget.explanation[end]] for end in ("highest", "lowest")]
    assert ends == [[True] * 3, [False] * 3]


def test_the_causal_head_promotes_words_and_the_unused_head_nothing(widget, toy):
    promoted = {}
    for name in ("causal", "decodable"):
        widget.selected = toy.planted[name]
        own = [each for each in widget.explanation["tokens"] if each["source"] == "subject"]
        promoted[name] = [each["token"].strip() for each in own if each["change"] > 0]
    assert promoted["decodable"] == []
    assert promoted["causal"] and all(token.isalpha() for token in promoted["causal"])


@pytest.mark.parametrize("given", ["activations", "heads"])
def test_it_follows_the_recorded_format_and_takes_a_conversation(given):
    model, data = tiny.model(), wb.read_questions("myths")[:10]
    form = wb.Prompt(chat=True, system="Be brief.", template="Say: {question}")
    activations = wb.collect(model, data, prompt=form)
    arguments = [activations] if given == "activations" else [data, wb.probe(activations)]
    widget = wb.explore(model, *arguments, max_new_tokens=4, passages=1)
    assert "error" not in widget.head | widget.explanation and "Say:" not in widget.prompt
    for prompt in ("Why?", [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "I"}]):
        widget.prompt = prompt
        names = run(widget.code)
        assert (
            [widget.steering["base"]]
            == [names["base"]]
            == wb.generate(model, [prompt], max_new_tokens=4, prompt=form)
        )
    assert [widget.steering["base"]] != wb.generate(model, [prompt], max_new_tokens=4)


def test_activations_alone_colour_the_tokens_that_they_kept(widget, toy, data):
    short = wb.explore(toy.model, wb.collect(toy.model, data, window=2))
    for whole, kept in zip(widget.head["wrong"], short.head["wrong"], strict=True):
        assert kept["tokens"] == whole["tokens"]
        assert kept["values"][:2] == [None, None]
        assert kept["values"][2:] == pytest.approx(whole["values"][2:], abs=1e-3)


@pytest.mark.parametrize("case", ["data", "activations", "statements", "no heads"])
def test_the_code_reproduces_the_view(case, toy, data, activations):
    if case == "activations":
        heads = wb.probe(activations, "mlp", tau=4)
        widget = wb.explore(toy.model, activations, heads, text=toy.text, rho=2, max_new_tokens=3)
    else:
        widget = wb.explore(toy.model, toy.statements[:80] if case == "statements" else data)
    widget.selected, widget.chosen = (3, 8), [] if case == "no heads" else [toy.planted["causal"], (0, 0)]
    widget.alpha, widget.prompt = 2.75, "'''\\ \"odd\" <b>\n" + LEMON

    names = run(widget.code)
    assert [names[name] for name in ("base", "steered")] == [
        widget.steering[name] for name in ("base", "steered")
    ]
    assert (names["base"] == names["steered"]) == (case == "no heads")
    assert names["explanation"].tokens.to_dict("records") == widget.explanation["tokens"]
    assert names["kl"] == pytest.approx(widget.steering["kl"])
    assert torch.isclose(names["logits"], torch.tensor(widget.head["right"][0]["logit"])).any()


@pytest.mark.parametrize(
    ("control", "value", "view", "message"),
    [
        ("prompt", "x" * 2000, "steering", "context holds 1024"),
        ("chosen", [(9, 0)], "steering", "9"),
        ("selected", (0, 99), "head", "no head 99"),
    ],
)
def test_an_error_is_shown_and_then_cleared(widget, control, value, view, message):
    before, shown = getattr(widget, control), getattr(widget, view)
    setattr(widget, control, value)
    assert message in getattr(widget, view)["error"]
    assert not widget.busy
    setattr(widget, control, before)
    assert getattr(widget, view) == shown


def test_bad_arguments_are_refused_at_once(toy, data, activations):
    other = wb.probe(wb.collect(toy.model, toy.questions[80:120]))
    for arguments, options, message in [
        (["some text"], {}, "read it with"),
        ([data, [(0, 0)]], {}, "wb.probe"),
        ([activations, other], {}, "other data"),
        ([activations], {"rho": 99}, "window=99"),
        ([activations], {"prompt": wb.Prompt()}, "list of messages"),
        ([activations], {"passages": 0}, "passages"),
        ([activations], {"alpha": float("nan")}, "finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            wb.explore(toy.model, *arguments, **options)


def test_the_dial_takes_alpha_and_shows_the_kl(toy, activations):
    shift = wb.iti(toy.model, activations, [toy.planted["causal"]], alpha=4)
    assert wb.explore(toy.model, shift).alpha == 1
    dial = wb.explore(toy.model, shift, prompt=LEMON, alpha=0.5, text=toy.text)
    assert (dial.prompt, dial.steering["steered"]) == (LEMON, " It is yellow.")
    for alpha, damaged in [(0.5, False), (0, False), (3, True)]:
        dial.alpha = alpha
        kl, names = wb.drift(toy.model, shift * alpha, text=toy.text[:4]).kl, run(dial.code)
        assert (dial.steering["kl"], names["kl"]) == pytest.approx((kl, kl), abs=1e-6)
        assert (dial.steering["damaged"], dial.steering["steered"]) == (damaged, names["steered"])
    for alpha in (float("nan"), "2"):
        with pytest.raises(ValueError, match="finite"):
            wb.explore(toy.model, shift, alpha=alpha)


def test_each_widgets_code_finds_its_own_inputs(toy, data, activations):
    shift = wb.iti(toy.model, activations, [toy.planted["causal"]], alpha=2)
    subjects = [shift, -shift, data, toy.questions[80:160]]
    widgets = [wb.explore(toy.model, each, prompt=LEMON, max_new_tokens=4) for each in subjects]
    assert [run(each.code)["kl"] for each in widgets] == [each.steering["kl"] for each in widgets]
    assert wb.explore(toy.model, data, prompt=LEMON, max_new_tokens=4).code == widgets[2].code
    with pytest.raises(ValueError, match="run its cell"):
        inputs_of("00000000")


def test_a_direction_gets_the_dial_or_names_its_two_readings(toy):
    vector = toy.model.W_E[5].detach()
    dial = wb.explore(toy.model, wb.Direction(vector), prompt="The lemon is", max_new_tokens=2)
    expected = wb.generate(toy.model, "The lemon is", wb.Ablation(vector), max_new_tokens=2)
    assert [dial.steering["steered"]] == expected
    with pytest.raises(ValueError, match=r"addition\(\) or direction.ablation"):
        wb.explore(toy.model, wb.Direction(vector, layer=1))


def test_explore_stays_callable_once_its_package_is_imported(toy, activations):
    import workbench.explore.views  # noqa: F401

    assert wb.explore(toy.model, activations).head["accuracy"] == 1
    assert list(inspect.signature(wb.explore).parameters)[:3] == ["model", "data", "heads"]


def test_without_anywidget_the_error_names_the_fix():
    script = "import sys; sys.modules['anywidget'] = None; import workbench as wb; wb.explore(None, None)"
    assert (
        "pip install anywidget"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
