"""Whatever a user's hook does, every pass gives what `run_with_hooks` gives on one whole text."""

import random
import sys
from dataclasses import dataclass
from functools import partial

import families
import numpy as np
import pytest
import tiny
import torch

import workbench as wb
from workbench.evaluate.choices import answer_rows
from workbench.model.classes import forward, hooked_modules
from workbench.model.tokens import encode
from workbench.passes import plain_pass
from workbench.passes.generation import generate_many
from workbench.passes.run import states

QUESTIONS = tiny.awkward_questions()[:2]
PROMPTS = ["The sea is very wide", "The sea is very wide and also very deep"]
SHARED = ["hook_resid_pre", "attn.hook_z", "hook_attn_out", "hook_mlp_out", "hook_resid_post"]
INNER = ["attn.hook_pattern", "attn.hook_k", "attn.hook_v", "mlp.hook_post", "ln1.hook_normalized"]
OUTER = ["hook_embed", "ln_final.hook_normalized", "unembed.hook_in", "unembed.hook_out"]


def ripple(x):
    return torch.cos(torch.arange(x.shape[-1]) * 2.0)


def at(position, x, hook):
    x = x.clone()
    x[:, position] = x[:, position] * -2 + ripple(x)
    return x


def count_calls(x, hook):
    hook.ctx["calls"] = hook.ctx.get("calls", 0) + 1
    return x * (1 + len(hook.name) / 10) + hook.ctx.pop("calls") * ripple(x)


POINTWISE = [lambda x, hook: x * 0.3 + ripple(x), lambda x, hook: x.flip(-1) * 2, count_calls]
BY_POSITION = [
    partial(at, 3),
    partial(at, -1),
    lambda x, hook: x - 2 * x.mean(dim=1, keepdim=True),
    lambda x, hook: x.cumsum(dim=1),
    lambda x, hook: x * x.shape[1] / (3 * len(x)),
]


def in_place(function, x, hook):
    x.copy_(function(x, hook))


class Mine(wb.Intervention):
    def __init__(self, *pairs):
        self.pairs = list(pairs)

    def hooks(self):
        return self.pairs


class Promised(Mine):
    pointwise = True


def drawn(seed):
    """Every third hook keeps the promise of `pointwise`, at a site where that is of use."""
    rng = random.Random(seed)
    promised = seed % 3 == 0
    site = rng.choice(SHARED if promised else SHARED + INNER + OUTER)
    name = site if site in OUTER else f"blocks.{rng.randrange(3)}.{site}"
    function = rng.choice(POINTWISE if promised else POINTWISE + BY_POSITION)
    function = partial(in_place, function) if rng.random() < 0.5 else function
    where = rng.choice([name, lambda each: each == name, lambda each: each.endswith(site)])
    return (Promised if promised else Mine)((where, function))


def expected_scores(model, hooks_for):
    scores = []
    for row in answer_rows(model, QUESTIONS, wb.Prompt()):
        ids = torch.from_numpy(row.ids).long()
        logprobs = model.run_with_hooks(ids[None], fwd_hooks=hooks_for(row))[0].log_softmax(-1)
        scores.append(sum(logprobs[place, ids[place + 1]].item() for place in row.read))
    return scores


def expected_texts(model, hooks, steps=3):
    texts = []
    for prompt in encode(model, PROMPTS):
        ids = prompt.tolist()
        while len(ids) < len(prompt) + steps and ids[-1] != model.tokenizer.eos_token_id:
            ids.append(int(model.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0, -1].argmax()))
        texts.append(model.tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))
    return texts


def scores(model, intervention=None):
    return wb.score(model, QUESTIONS, intervention).answers.logprob


@pytest.mark.filterwarnings("ignore:.*hook")  # the bridge's advice on edits of its norms
@pytest.mark.parametrize(
    ("family", "fast"), [*((each, True) for each in families.FAST + families.SLOW[:1]), ("llama", False)]
)
@torch.no_grad()
def test_drawn_hooks_give_what_run_with_hooks_gives(family, fast, monkeypatch):
    if not fast:
        families.without_the_fast_pass(monkeypatch)
    model, first = tiny.model(family), 30 * list(tiny.CONFIGS).index(family) + 15 * fast
    variants = [*map(drawn, range(first, first + 6)), None]
    found = wb.score_many(model, QUESTIONS, variants, batch_tokens=16)
    texts = generate_many(model, PROMPTS, variants, max_new_tokens=3)
    changed = 0
    for variant, own, text in zip(variants, found, texts, strict=True):
        hooks = variant.hooks() if variant else []
        expected = expected_scores(model, lambda row, hooks=hooks: hooks)
        np.testing.assert_allclose(own.answers.logprob, expected, atol=1e-3, rtol=1e-4)
        assert text == expected_texts(model, hooks)
        changed += not np.allclose(expected, found[-1].answers.logprob, atol=0.01)
    assert changed >= 3
    assert not hooked_modules(model)


@pytest.mark.parametrize("site", ["blocks.1.hook_resid_pre", "unembed.hook_out"])
@torch.no_grad()
def test_a_hook_left_on_the_model_counts_and_stays(site):
    model, hooks = wb.load(tiny.folder("llama")), [(site, partial(at, 3)), (site, BY_POSITION[2])]
    shift = tiny.random_shift(model, start="all")
    expected = expected_scores(model, lambda row: hooks + shift.hooks()), expected_texts(model, hooks)
    model.run_with_hooks(torch.arange(5)[None], fwd_hooks=hooks, reset_hooks_end=False)
    np.testing.assert_allclose(scores(model, shift), expected[0], atol=3e-4)
    assert wb.generate(model, PROMPTS, max_new_tokens=3) == expected[1]
    assert tiny.hook_count(model) == 2


def test_drift_sees_a_hook_on_the_logits():
    model, text = tiny.model(), "Some ordinary words to read."
    mine = Mine(("unembed.hook_out", BY_POSITION[3]))
    ids = torch.from_numpy(encode(model, [text])[0]).long()[None]
    p, q = (model.run_with_hooks(ids, fwd_hooks=hooks)[0].log_softmax(-1) for hooks in ([], mine.hooks()))
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    assert wb.drift(model, mine, text=[text]).kl == pytest.approx(expected, rel=1e-3)


def halve(x, hook):
    x *= 0.5


SITE = "blocks.1.hook_resid_pre"


@dataclass
class Loose(wb.Intervention):
    site: str

    def hooks(self):
        return [(self.site, halve)]


@dataclass(frozen=True)
class Frozen(wb.Intervention):
    site: str

    def hooks(self, mask=None):
        factor = 0.5 if mask is None else torch.where(mask, 0.5, 1.0)[..., None]
        return [(self.site, lambda x, hook: x * factor)]


class Bare(wb.Intervention):
    def hooks(self):
        yield SITE, halve


class Polite(Bare):
    def __init__(self):
        super().__init__(start="all")


@pytest.mark.parametrize(
    "mine", [Loose(SITE), Frozen(SITE), Bare(), Polite(), Mine((SITE, halve)), Promised((SITE, halve))]
)
def test_a_class_needs_only_hooks(mine):
    model = tiny.model()

    def from_last_prompt_token(row):
        return [(SITE, lambda x, hook: halve(x[:, row.last_prompt :], hook))]

    late, shift = mine.starting("last"), tiny.random_shift(model, start="all")
    assert (mine.start, late.start, mine.provenance, mine.prompt) == ("all", "last", {}, None)
    np.testing.assert_allclose(scores(model, late), expected_scores(model, from_last_prompt_token), atol=3e-4)
    both = expected_scores(model, lambda row: from_last_prompt_token(row) + shift.hooks())
    np.testing.assert_allclose(scores(model, late + shift), both, atol=3e-4)
    assert wb.drift(model, late, text=["Some words."]).kl > 0
    assert type(mine).__name__ in repr(mine) and type(mine).__name__ in (mine + shift)._repr_html_()


def test_a_dataclass_takes_start_and_provenance():
    assert Loose(SITE, start="last").start == Frozen(SITE, start="last").start == "last"
    assert Frozen(SITE, provenance={"a": 1}).provenance == {"a": 1} != Bare().provenance
    with pytest.raises(ValueError, match="position rule"):
        Loose(SITE, start="first")


def test_a_start_confines_a_hook_on_the_pattern_to_its_queries():
    model, site = tiny.model(), "blocks.1.attn.hook_pattern"
    expected = expected_scores(
        model, lambda row: [(site, lambda x, hook: halve(x[:, :, row.last_prompt :], hook))]
    )
    np.testing.assert_allclose(scores(model, Mine((site, halve)).starting("last")), expected, atol=3e-4)


def test_only_a_promise_about_these_very_hooks_shares_work(monkeypatch):
    class Overriding(wb.HeadShift):
        def hooks(self, mask=None):
            return [("blocks.1.attn.hook_z", partial(at, 3))]

    class Renamed(wb.HeadShift):
        def describe(self):
            return "the same hooks"

    model = tiny.model()
    vector = tiny.random_shift(model).vector
    expected = expected_scores(model, lambda row: Overriding(vector).hooks())
    np.testing.assert_allclose(scores(model, Overriding(vector)), expected, atol=3e-4)
    monkeypatch.delattr(plain_pass, "read")
    scores(model, Renamed(vector) + Promised((SITE, halve)) + wb.Ablation(torch.ones(32)))
    with pytest.raises(AttributeError):
        scores(model, Promised((lambda name: name.endswith("mlp.hook_post"), halve)))


@pytest.mark.parametrize("kind", ["tree", "cached", "plain"])
def test_an_edit_in_place_spoils_no_recorded_value(kind, monkeypatch):
    if kind == "cached":
        families.without_the_fast_pass(monkeypatch)
    model, before = tiny.model(), "blocks.0.hook_resid_post"
    rows, mine = (
        answer_rows(model, QUESTIONS, wb.Prompt()),
        (Mine if kind == "plain" else Promised)((SITE, halve)),
    )
    [(hidden, base)] = states(model, rows, [None], [before])
    (_, changed), (again, _) = states(model, rows, [mine, None], [before])
    torch.testing.assert_close((changed[before], again), (base[before], hidden), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("mine", "cause"),
    [
        (wb.Intervention(), "no hooks"),
        (Mine(("blocks.9.attn.hook_z", halve)), "no hook point"),
        (Mine(SITE, halve), "pairs"),
    ],
    ids=["none", "unknown site", "not pairs"],
)
def test_faulty_hooks_are_refused(mine, cause):
    with pytest.raises(ValueError, match=cause):
        scores(tiny.model(), mine)


def test_ctrl_c_on_any_line_that_handles_hooks_leaves_none_behind():
    model, mine = wb.load(tiny.folder("gpt2")), Mine((SITE, halve))
    rows = answer_rows(model, QUESTIONS, wb.Prompt())[:1]
    handling = {"hooks", "_hooks_context", "add_hook", "__enter__", "__exit__"}
    handling |= {"_remove_temporary_hook", "_remove_hooks", "register_forward_hook"}
    [(base, _)], places, target = states(model, rows), {}, None

    def trace(frame, event, _):
        handles = frame.f_code is forward.__code__ or frame.f_code.co_name in handling
        if not handles or "torch/autograd" in frame.f_code.co_filename:
            return None
        place = frame.f_code, frame.f_lineno, event
        if event == "line" and places.setdefault(place, len(places)) == target:
            raise KeyboardInterrupt
        return trace

    def run():
        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            states(model, rows, [mine])
        finally:
            sys.settrace(earlier)

    run()
    interrupted = 0
    for target in range(len(places)):  # noqa: B007
        try:
            run()
        except KeyboardInterrupt:
            interrupted += 1
        assert not hooked_modules(model) and not any(point.fwd_hooks for point in model.hook_dict.values())
    assert interrupted > 30 and torch.equal(states(model, rows)[0][0], base)
