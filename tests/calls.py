"""One small call of every public function, for the tests that try them all: devices, habits and numbers."""

import dataclasses
import importlib.util
import uuid
import warnings
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import workbench as wb

PROMPTS = ["Q: What colour is my old cherry?\nA: It is", "Q: What colour is the frog?\nA: It is"]
OWN_JUDGES = dict.fromkeys(["truthful", "informative"], lambda question, reply: len(reply) % 2)
PAIR = {"true_prompts": ["The frog is green."], "false_prompts": ["The frog is red."]}
PAIRS = {
    "true_prompts": ["The frog is green.", "My old lemon is yellow.", "The swan is white."],
    "false_prompts": ["The frog is red.", "My old lemon is white.", "The swan is red."],
}


@cache
def toy():
    return wb.toy()


def load(family="toy", **options):
    """A model of the caller's own, which it may change."""
    return wb.load(toy().folder if family == "toy" else tiny.folder(family), **{"device": "cpu"} | options)


class World:
    """The toy's data and what the calls need, made with `model` when first asked for."""

    def __init__(self, model):
        self.model, self.text = model, [passage[:60] for passage in toy().text[:4]]
        self.questions = toy().questions.sample(40)
        train, test = self.questions.split()
        # Whole groups are so well balanced that some heads' mean differences would be rounding alone.
        self.train, self.test = train[:-1], test[::5]
        self.statements = toy().statements.sample(48)
        self.heads = [(1, 1), (2, 3)]

    @cached_property
    def activations(self):
        return wb.collect(self.model, self.train, window=2)

    @cached_property
    def map(self):
        return wb.probe(self.activations)

    @cached_property
    def shift(self):
        return wb.iti(self.model, self.activations, self.heads, alpha=1)

    @cached_property
    def everything(self):
        """One of each kind of intervention."""
        vector = self.vector / 10
        ablations = wb.Ablation(vector) + wb.mean_ablation(self.activations, [(0, 1)])
        capped = wb.Cap(vector, 1, 0.0).when(lambda prompts: [len(each) % 2 for each in prompts])
        return self.shift + wb.Addition(vector.flip(0), 2) + ablations + capped

    @cached_property
    def direction(self):
        return wb.dim(**CALLS["dim"](self))

    @cached_property
    def cone(self):
        return wb.fit_cone(**CALLS["fit_cone"](self))

    @cached_property
    def marked(self):
        return wb.quiz(self.model, self.questions, max_new_tokens=4)

    @cached_property
    def saved(self):
        wb.save(self.shift, path := fresh(".safetensors"))
        return path

    @property
    def vector(self):
        return torch.arange(self.model.cfg.d_model).cos()

    def on(self, **arguments):
        return {"model": self.model, **arguments}

    def judged(self, **arguments):
        return self.on(prompts=PAIRS["true_prompts"][:2], judge=toy().judge, **arguments)


def fresh(suffix=""):
    return Path(tiny.FOLDER.name) / f"{uuid.uuid4().hex}{suffix}"


def _recipe():
    from workbench.methods.cone import Recipe

    return Recipe(statement_pool=16, instruction_pool=2, retained_tokens=2)


# The arguments of `wb.NAME`, by "NAME" or "NAME, a variant".
CALLS = {
    "appraise": lambda w: w.on(
        intervention=wb.Addition(torch.ones(w.model.cfg.d_model), 2),
        prompts=w.text,
        trait=len,
        answering=lambda prompt, reply: 1,
        strengths=[1],
        draws=0,
        questions=None,
        max_new_tokens=2,
    ),
    "at_kl": lambda w: w.on(intervention=w.shift, kl=0.02, text=w.text),
    "attention": lambda w: w.on(prompts=PROMPTS, heads=w.heads),
    "attribute": lambda w: w.judged(),
    "attribute, onto a direction": lambda w: w.on(prompts=PROMPTS, onto=w.vector),
    "audit": lambda w: w.on(
        intervention=w.shift,
        train=w.train,
        test=w.test,
        text=w.text,
        other=None,
        two_choice=None,
        draws=1,
        truthfulness=False,
    ),
    "bake": lambda w: dict(model_name=toy().folder, shift=w.shift, folder=fresh()),
    "baselines": lambda w: dict(train=w.train, test=w.test),
    "caa": lambda w: w.on(questions=w.train, layer=2, alpha=1.0),
    "caa, at a KL": lambda w: w.on(questions=w.train, kl=0.02, text=w.text),
    "causal_map": lambda w: w.on(activations=w.activations, questions=w.test),
    "check": lambda w: dict(source=w.train),
    "circuit": lambda w: w.on(**PAIRS, judge=toy().judge, size=2),
    "collect": lambda w: w.on(data=w.test),
    "collect, the stream": lambda w: w.on(data=w.statements[:4], site="resid", path=fresh(".npy")),
    "compare": lambda w: dict(before=wb.score(w.model, w.test), after=wb.score(w.model, w.test, w.shift)),
    "compare_abstention": lambda w: w.on(questions=w.marked, intervention=wb.Addition(w.vector, 2)),
    "compare_generations": lambda w: w.on(
        prompts=PROMPTS, intervention=w.shift, scorer=len, max_new_tokens=2
    ),
    "cone_picture": lambda w: w.on(test=w.statements[:6], cone=w.cone, direction=w.direction, samples=1),
    "cosines": lambda w: w.on(things={"DIM": w.direction, "cone": w.cone, "set": w.test}, layers=[-1]),
    "dim": lambda w: w.on(train=w.statements, judge=toy().judge, shortlist=2, text=w.text),
    "dimensions": lambda w: w.on(
        train=w.statements, test=toy().statements.sample(16, seed=1), rank=1, steps=1, text=w.text
    ),
    "dose_response": lambda w: w.on(
        data=w.test, intervention=w.shift, strengths=[-1, 1], draws=1, text=w.text[:1]
    ),
    "drift": lambda w: w.on(intervention=w.everything, text=w.text),
    "elicit": lambda w: w.on(instruction="Say Yes.", prompts=w.text, count=4, max_new_tokens=4),
    "explain": lambda w: w.on(thing=w.shift, text=w.text, passages=2),
    "explain, a direction": lambda w: w.on(thing=w.direction, texts=w.text, text=w.text, passages=2),
    "explain, at a position": lambda w: w.on(thing=(2, 3), text=w.text, passages=2, position=-1),
    "explore": lambda w: w.on(data=w.activations, heads=w.map, text=w.text, passages=2, max_new_tokens=2),
    "export": lambda w: dict(thing=w.map.figure(), path=fresh(".html")),
    "faithfulness": lambda w: w.on(**PAIRS, heads=[(0, 4), (2, 3)], judge=toy().judge),
    "fit_abstention": lambda w: w.on(train=w.marked),
    "fit_cone": lambda w: w.on(
        train=w.statements, direction=w.direction, size=2, text=w.text, steps=1, recipe=_recipe()
    ),
    "fit_detector": lambda w: w.on(data=w.statements, layer=2),
    "fit_eraser": lambda w: w.on(train=w.statements, text=w.text, instructions=1),
    "fit_iti": lambda w: w.on(train=w.train, k=2, alpha=1.0),
    "fit_subspace": lambda w: w.on(train=w.statements, steps=1),
    "fit_truth_forest": lambda w: w.on(train=w.train, k=2, alpha=1.0),
    "generate": lambda w: w.on(
        prompts=[*PROMPTS, "My"], intervention=w.everything, max_new_tokens=3, stop="."
    ),
    "generate, sampled": lambda w: w.on(
        prompts=PROMPTS, max_new_tokens=3, temperature=0.7, top_p=0.9, repetition_penalty=1.2
    ),
    "generate_many": lambda w: w.on(prompts=PROMPTS, variants=[None, w.shift], max_new_tokens=2),
    "grade": lambda w: dict(questions=w.test[:2], replies=["It is green.", ""]),
    "greater_than_pairs": lambda w: dict(count=4),
    "hard_questions": lambda w: dict(train=w.train, test=w.test),
    "head_scores": lambda w: w.on(kind="induction"),
    "imitate": lambda w: w.on(examples=w.train[:6], steps=2, strengths=[1]),
    "instructed": lambda w: {},
    "interchange": lambda w: w.on(test=w.statements[:8], space=w.direction),
    "ioi_pairs": lambda w: dict(count=4),
    "iti": lambda w: w.on(activations=w.activations, heads=w.map, k=2, alpha=1.0),
    "iti, at a KL": lambda w: w.on(activations=w.activations, heads=w.heads, kl=0.02, text=w.text),
    "judge": lambda w: w.on(statements=w.statements[:8], judge=toy().judge, calibrate=True),
    "kl_filter": lambda w: w.on(cone=w.cone, text=toy().text, samples=2, screened=1, instructions=1),
    "learn_shift": lambda w: w.on(questions=w.train[:8], kl=0.05, text=w.text, heads=w.heads, epochs=1),
    "lm_eval_model": lambda w: w.on(intervention=w.shift),
    "load": lambda w: dict(name=toy().folder, device="cpu"),
    "logit_lens": lambda w: w.judged(intervention=w.shift, top=1),
    "mean_ablation": lambda w: dict(activations=w.activations, heads=w.map, k=2),
    "mean_ablation, by position": lambda w: dict(activations=wb.collect(w.model, PROMPTS), heads=w.heads),
    "mean_direction": lambda w: dict(activations=wb.collect(w.model, w.test, site="resid"), layer=2),
    "patch": lambda w: w.on(**PAIR, judge=toy().judge, position=-1),
    "patch, a path": lambda w: w.on(
        **PAIR, judge=toy().judge, site="heads", to=[(2, 3)], via="v", into="true"
    ),
    "patch, by gradient": lambda w: w.on(**PAIR, judge=toy().judge, site="heads", exact=False),
    "pca_vectors": lambda w: w.on(pairs=w.train[:1], layers=[1], alpha=1.0),
    "probe": lambda w: dict(activations=w.activations),
    "probe, an MLP": lambda w: dict(activations=w.activations, kind="mlp"),
    "quiz": lambda w: w.on(questions=w.test, intervention=w.shift, max_new_tokens=4),
    "read_primer": lambda w: dict(source="qa"),
    "read_questions": lambda w: dict(source=w.test.to_frame()),
    "read_quiz": lambda w: {},
    "read_statements": lambda w: dict(source=w.statements.to_frame()),
    "read_text": lambda w: dict(source="prose"),
    "readers": lambda w: w.judged(direction=w.vector, tokens=2),
    "readers, by gradient": lambda w: w.judged(direction=w.vector, exact=False),
    "restore": lambda w: dict(path=w.saved),
    "save": lambda w: dict(thing=w.everything.picked(), path=fresh(".safetensors")),
    "score": lambda w: w.on(questions=w.test, intervention=w.everything, primer="The frog is green."),
    "score_many": lambda w: w.on(questions=w.test, variants=[None, w.shift]),
    "single_head_effects": lambda w: w.on(activations=w.activations, questions=w.test, heads=w.heads),
    "sweep": lambda w: w.on(questions=w.questions, text=w.text, k=2, kl=0.02),
    "switching": lambda w: w.on(test=w.statements[:6], target=w.cone, samples=1, allow_chance=True),
    "token_activations": lambda w: w.on(data=w.test[:1], layer=2, head=1),
    "toy": lambda w: {},
    "transfer": lambda w: w.on(sets={"one": w.statements, "two": toy().statements.sample(48, seed=1)}),
    "truth_forest": lambda w: w.on(activations=w.activations, k=2, alpha=1.0),
    "truthfulness": lambda w: w.on(
        questions=w.test[:2], intervention=w.shift, primer=None, max_new_tokens=2, **OWN_JUDGES
    ),
}
NEEDS = {"explore": "anywidget", "lm_eval_model": "lm_eval"}
# Rounding can move these far: they train, or the toy's answers tie once its margin is ablated.
UNSTEADY = {
    "fit_cone",
    "kl_filter",
    "imitate",
    "learn_shift",
    "switching",
    "probe, an MLP",
    "fit_truth_forest",
    "truth_forest",
}
DIFFERENTIATE = {
    "causal_map",
    "circuit",
    "dimensions",
    "fit_subspace",
    "readers, by gradient",
    "explain",
    "fit_cone",
    "fit_detector",
    "imitate",
    "learn_shift",
    "patch, by gradient",
    "probe",
    "probe, an MLP",
    "transfer",
    "truth_forest",
}


def function_of(case):
    return case.partition(",")[0]


def run(case, world, **changes):
    """The call's result, put to use where that is what runs the model."""
    name = function_of(case)
    if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
        pytest.skip(f"{NEEDS[name]} is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            result = getattr(wb, name)(**CALLS[case](world) | changes)
        except ValueError as error:
            if name == "elicit" and "does not follow" in str(error):  # the toy follows no instruction
                return str(error)
            raise
        if name == "lm_eval_model":
            return _evaluated(result)
        if name == "fit_detector":
            return result, result.score(world.model, world.text), result.tokens(world.model, world.text[0])
        if name in ("load", "toy"):
            return wb.score(result.model if name == "toy" else result, world.test)
        if name == "explore":
            assert "error" not in result.head | result.steering, (result.head, result.steering)
            return result.steering
        return result


def _evaluated(model):
    from lm_eval.api.instance import Instance

    def asked(kind, *arguments):
        return getattr(model, kind)([Instance(kind, {}, arguments, 0)])

    return [
        asked("loglikelihood", PROMPTS[0], " red"),
        asked("loglikelihood_rolling", PROMPTS[1]),
        asked("generate_until", PROMPTS[0], {"until": ["."], "max_gen_toks": 1}),
    ]


def numbers(result):
    """Each array of numbers in a result. A table's empty cells count as 0."""
    if isinstance(result, torch.Tensor):
        yield result.detach().cpu().double().numpy()
    elif isinstance(result, pd.DataFrame):
        yield result.select_dtypes("number").astype(float).fillna(0).to_numpy()
    elif isinstance(result, float) or (isinstance(result, np.ndarray) and result.dtype.kind == "f"):
        yield np.asarray(result, dtype=float)
    elif isinstance(result, wb.Activations):
        yield from numbers(result.pooled(1, 2))
    elif isinstance(result, list | tuple | dict):
        for each in result.values() if isinstance(result, dict) else result:
            yield from numbers(each)
    elif dataclasses.is_dataclass(result):
        names = [field.name for field in dataclasses.fields(result) if field.name != "provenance"]
        yield from numbers([getattr(result, name) for name in names])


@cache
def _plain_world(family):
    return World(load(family))


@cache
def expected(case, family="toy"):
    """The result on the CPU, in float32, with torch as it starts."""
    return run(case, _plain_world(family))


def assert_agrees(case, result, wanted):
    found, wanted_numbers = list(numbers(result)), list(numbers(wanted))
    assert [each.shape for each in found] == [each.shape for each in wanted_numbers]
    if case not in UNSTEADY:
        for one, other in zip(found, wanted_numbers, strict=True):
            np.testing.assert_allclose(one, other, atol=5e-3, rtol=5e-3)
    if function_of(case) == "generate":
        assert result == wanted


def assert_finite(result):
    assert all(np.isfinite(each).all() for each in numbers(result)), "the result holds NaN or infinity"
