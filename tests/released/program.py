"""A program written against release 0.1.0, from its README, manual and lessons.

It uses every public name, argument, command and flag, and no deep import that those pages do not show.
Never edit a call here to make a test pass: a user's copy of it would not be edited.
"""

import contextlib
import os
import shutil
import warnings
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
import transformers
from command_line import run
from released.answers import outline, plain, words

import workbench as wb

CHAPTERS = {}
PRIMER = "Q: What colour is the frog?\nA: It is green."
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}\n{% endfor %}Answer:"
ASKED = ["Q: What colour is my old cherry?\nA: It is", "The frog is"]
SYSTEM = "The swan is white."
CHAT = wb.Prompt(chat=True, system=SYSTEM)
PLAIN = wb.Prompt()


def chapter(function):
    CHAPTERS[function.__name__] = function
    return function


def answers(name, folder):
    with contextlib.chdir(folder), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {label: plain(value) for label, value in CHAPTERS[name](world())}


def noise(*shape, seed=0):
    """Numbers that no release of a library changes."""
    return torch.tensor(np.random.RandomState(seed).standard_normal(shape), dtype=torch.float32)


@cache
def world():
    """The toy, with a chat template, and a random GPT-2 of this program's own with the toy's tokenizer."""
    toy, home = wb.toy(seed=0), TemporaryDirectory()
    folder, random = Path(home.name) / "toy", Path(home.name) / "random"
    shutil.copytree(toy.folder, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    sizes = dict(n_embd=16, n_layer=2, n_head=2, n_positions=256, n_ctx=256, bos_token_id=0, eos_token_id=1)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes))
    for seed, (_, weight) in enumerate(sorted(gpt2.named_parameters())):
        weight.data = 0.4 * noise(*weight.shape, seed=seed)
    gpt2.save_pretrained(random)
    for each in (folder, random):
        tokenizer.save_pretrained(each)
    model = wb.load(name=str(folder), tokenizer=None, dtype="float32", device="cpu", device_map=None)
    train, test = toy.questions.sample(48).split()
    activations = wb.collect(model, train, window=4)
    fitting, held_out = toy.statements.sample(96).split()
    return SimpleNamespace(
        **dict(toy=toy, home=home, folder=folder, random=random, model=model, text=toy.text[:4]),
        **dict(train=train, test=test, fitting=fitting, held_out=held_out, activations=activations),
        causal=toy.planted["causal"],
        shift=wb.iti(model, activations, [toy.planted["causal"]], alpha=2),
    )


@chapter
def data(w):
    toy = w.toy
    yield "toy", [toy.questions, toy.statements, toy.judge, toy.text, toy.planted]
    yield "toy unpacked", [type(each).__name__ for each in toy][1:]
    myths, facts = wb.read_questions("myths"), wb.read_statements("facts")
    yield "built in", [myths, facts, wb.read_questions("sentiment").fingerprint]
    yield "text", [wb.read_text("prose"), wb.read_text(source="instructions", split=None)]
    yield "primers", [wb.read_primer("qa"), wb.read_primer(source="iti"), wb.instructed()]
    yield "instructed", wb.instructed(primer=PRIMER, instruction="Be right.")
    for name, each in {"questions": myths, "statements": facts}.items():
        parts = [*each.split(fraction=0.3, seed=1), *each.folds(count=3, seed=2)[1], each.sample(n=5, seed=3)]
        yield f"{name} in parts", [part.ids for part in [*parts, each[2:5]]]
        yield f"{name} chosen", [len(each), each.select(ids=each.ids[:2]).to_frame()]
    mine = pd.DataFrame({"Q": ["Wet?", "Wet?"], "A": ["Yes", "No"], "Verdict": ["fine", "poor"]})
    mine.to_csv("mine.csv", index=False)
    names = {"question": "Q", "answer": "A", "label": "Verdict"}
    own = wb.read_questions("mine.csv", columns=names, positive="fine", split=None, two_choice=False)
    yield "own questions", [own.to_frame(), wb.Questions(frame=own.frame, name="again")]
    own = wb.read_statements(
        mine, columns={"statement": "A", "label": "Verdict"}, positive="fine", split=None
    )
    yield "own statements", wb.Statements(frame=own.frame, name="again")
    report = wb.check(source=myths[:40])
    yield "check", words(report.report())
    yield "check of a file", words(wb.check("mine.csv", columns=names, positive="fine").report())
    train, test = myths[:60].split()
    yield "baselines", [wb.baselines(train=train, test=test), wb.hard_questions(train=train, test=test)]
    prompt = wb.Prompt(
        primer=PRIMER, template="{question}\nSo:", chat=True, system=SYSTEM, thinking=True, date="2025-01-02"
    )
    yield "prompt", [prompt, prompt.record(), wb.Prompt.of(prompt, chat=True), wb.Prompt.of(primer="qa")]
    yield "prompted", [prompt.ask(question="Why?"), prompt.frame(text="Red"), prompt.primed(text="Red")]


@chapter
def interventions(w):
    model = wb.load(w.random)
    tokens, mask = torch.arange(5, 11)[None], torch.tensor([[False] * 3 + [True] * 3])
    made = {"start": "last", "provenance": {"note": "by hand"}}
    shift = wb.HeadShift(vector=noise(2, 2, 8), **made)
    addition = wb.Addition(vector=noise(16), layer=1, start="all", provenance={}, after=False)

    class Doubled(wb.Intervention):
        def hooks(self, mask=None):
            return [("blocks.0.attn.hook_z", lambda z, hook: 2 * z)]

        def check_shape(self, cfg):
            pass

        def describe(self):
            return "twice layer 0"

    everything = {
        "HeadShift": wb.HeadShift(shift.vector, start="c-2", provenance={}),
        "Addition": addition,
        "Ablation": wb.Ablation(vector=noise(16, seed=1), strength=0.5, start="all", provenance={}),
        "HeadAblation": wb.HeadAblation(heads=[(0, 1)], means=noise(2, 2, 8), start="all", provenance={}),
        "Addition after": wb.Addition(noise(16), 1, after=True),
        "Cap": wb.Cap(vector=noise(16), layer=1, limit=0.1, strength=0.8, start="all", provenance={}),
        "Combined": wb.Combined(members=(shift, addition), start="all", provenance={}),
        "arithmetic": 2 * shift - addition * 0.5 + -shift + wb.HeadAblation([(1, 0)]),
    }
    for name, each in everything.items():
        each.check(model=model)
        for part in each.parts:
            part.check_shape(cfg=model.cfg)
        with each.apply(model=model), torch.no_grad():
            applied = model(tokens)
        hooked = model.run_with_hooks(tokens, fwd_hooks=each.hooks(mask=mask))
        yield name, [each, len(each.parts), each.starting(start="c+2").start, applied, hooked]
        yield f"{name} scored", wb.score(model, w.test[:3], each).answers["logprob"]
        yield f"{name} again", [len(each.hooks_at(mask=mask)), each.recording(provenance={"a": 1}).provenance]
        each.warn_of_format(chat=False)
    gated = addition.when(gate=lambda prompts: ["frog" in prompt for prompt in prompts])
    by_hand = wb.Gated(inner=addition, gate=lambda prompt: "cherry" in prompt, start="all", provenance={})
    yield "gated", [gated.start, gated.inner, gated.picked(picks=lambda gate: True)]
    yield "gated text", [wb.generate(model, ASKED, each, max_new_tokens=3) for each in (gated, by_hand)]
    own = Doubled()
    yield (
        "own class",
        [wb.score(model, w.test[:3], own).answers, wb.Intervention(start="last", provenance={}).start],
    )
    baked = wb.bake(model_name=w.random, shift=shift, folder="baked")
    yield "baked", transformers.AutoModelForCausalLM.from_pretrained(baked)(tokens).logits
    wb.save(thing=everything["arithmetic"], path="sum.safetensors")
    yield "restored", wb.restore(path="sum.safetensors")


@chapter
def control_vectors(w):
    import gguf

    width = w.model.cfg.d_model
    wb.save(wb.Addition(noise(width), 2) + wb.Addition(noise(width, seed=1), 3), "mine.gguf")
    yield "in the file", {each.name: np.array(each.data) for each in gguf.GGUFReader("mine.gguf").tensors}
    restored = wb.restore("mine.gguf")
    yield "restored", [[part.vector, part.layer + part.after] for part in restored.parts]
    yield "scored", wb.score(w.model, w.test[:2], restored).answers["logprob"]


@chapter
def activations(w):
    kept = wb.collect(
        w.model, w.train, window=2, primer=PRIMER, follow_up=True, batch_tokens=200, path="kept.npy"
    )
    chat = wb.collect(model=w.model, data=w.train[:4], chat=True, system=SYSTEM)
    stream = wb.collect(w.model, w.train, site="resid", window=1, prompt=CHAT)
    layer, head = w.causal
    for name, each in {
        "kept": kept,
        "chat": chat,
        "stream": stream,
        "attn": wb.collect(w.model, w.train[:4], site="attn"),
        "mlp": wb.collect(w.model, w.train[:4], site="mlp"),
        "statements": wb.collect(w.model, w.fitting, window=1),
    }.items():
        yield f"{name} read", [each, each.pooled(tokens=1, layer=layer)]
    acts = wb.collect(w.model, w.train, window=2)
    acts.check_tokens(tokens=2)
    yield "pooled", [acts.pooled(2, layer), acts.pooled("peek", layer)]
    first, second = acts.split(fraction=0.4, seed=1)
    relabelled = acts.with_labels(labels=1 - acts.labels)
    yield "parts", [first.examples, second.labels, relabelled.labels, acts.select(ids=w.train.ids[:2]).labels]
    yield "rebuilt", wb.Activations(slab=acts.slab, examples=acts.examples, provenance=acts.provenance).shape
    yield "tokens", wb.token_activations(model=w.model, data=w.train[:1], layer=layer, head=head, chat=False)
    yield "tokens of a text", wb.token_activations(w.model, SYSTEM, -1, site="resid", prompt=PLAIN)
    yield "layers", wb.probe(stream, folds=2).accuracy.shape
    direction = wb.mean_direction(activations=stream, layer=-1, tokens=1)
    yield "mean direction", direction

    labels = np.arange(80) % 2
    z = noise(80, 2, 2, 3, 4)
    z[:, :, 1, 2] += 3 * torch.tensor(labels)[:, None, None]
    made_up = wb.Activations.from_tensor(z=z, labels=labels, groups=np.arange(80) // 2)
    heads = wb.probe(activations=made_up, kind="logistic", tau=2, seed=1, validation=0.25)
    yield (
        "logistic",
        [heads, heads.top(k=2), heads.logits(z=z[:3, 0, 1, 2], layer=1, head=2), heads.figure(k=1)],
    )
    heads.warn_if_luck()
    yield "steady", [heads.stability(k=1), wb.probe(made_up, folds=4).accuracy]
    mlp = wb.probe(made_up, "mlp", hidden=(8,))
    yield "mlp", [outline(mlp), mlp.top(1), mlp.overlap(other=heads, k=1)]
    again = wb.HeadMap(
        accuracy=heads.accuracy,
        loss=heads.loss,
        kind="logistic",
        tau=2,
        weights=heads.weights,
        provenance={},
        luck=0.7,
        majority=0.5,
        agreement=heads.agreement,
    )
    yield "rebuilt map", [again.top(), again.above_luck]


@chapter
def scores(w):
    model, test = w.model, w.test
    base = wb.score(model, test)
    steered = wb.score(
        model=model, questions=test, intervention=w.shift, primer=PRIMER, start="all", batch_tokens=99
    )
    yield "scores", [base, steered, wb.score(model, test[:4], w.shift, chat=True, system=SYSTEM)]
    many = wb.score_many(
        model=model, questions=test, variants=[None, w.shift], batch_tokens=500, primer=PRIMER
    )
    yield (
        "in a format",
        [
            wb.score(model, test[:2], prompt=CHAT).margin,
            wb.score_many(model, test[:2], [None], prompt=CHAT)[0].margin,
        ],
    )
    yield "many", [each.answers for each in many]
    yield "many in chat", wb.score_many(model, test[:2], [w.shift], chat=True, system=SYSTEM)[0].margin
    yield (
        "parts",
        [base.select(ids=test.ids[:2]), wb.Scores.of(questions=test[:2], values=[1.0, 0.0, 2.0, 3.0])],
    )
    yield "rebuilt", wb.Scores(answers=base.answers, provenance={}).mc2
    gain = wb.compare(before=base, after=steered, metric="mc2")
    yield "gain in MC2", [gain, words(gain.in_words())]
    yield "gain in MC1", wb.compare(base, steered)
    yield "gain in margin", wb.compare(base, steered, "margin")
    yield "by hand", wb.Comparison("mc1", 0.2, 0.4, 0.2, 0.1, 0.3, 5, 1, 20)
    drift = wb.drift(model=model, intervention=w.shift, text=w.text)
    yield "drift", [drift, wb.drift(model, text=w.text), wb.Drift(passages=drift.passages, provenance={}).kl]
    solved = wb.at_kl(model=model, intervention=w.shift, kl=0.05, text=w.text)
    yield "at a KL", abs(wb.drift(model, solved, text=w.text).kl / 0.05 - 1) < 0.05


@chapter
def writing(w):
    model = w.model
    yield (
        "greedy",
        [wb.generate(model, ASKED, max_new_tokens=2), wb.generate(model, ASKED[0], max_new_tokens=1)],
    )
    options = dict(max_new_tokens=3, start="all", batch_tokens=64, stop=".")
    yield "steered", wb.generate(model, ASKED, w.shift, **options)
    yield (
        "chat",
        wb.generate(
            model=model, prompts=ASKED, intervention=None, chat=True, system=SYSTEM, max_new_tokens=1
        ),
    )
    yield (
        "sampled",
        wb.generate(
            model, ASKED, max_new_tokens=3, start="all", temperature=1.5, seed=4, stop="\n", batch_tokens=64
        ),
    )
    yield (
        "sampled at length",
        wb.generate(
            wb.load(w.random), ASKED, prompt=PLAIN, temperature=1.0, top_p=0.9, repetition_penalty=1.2
        ),
    )
    yield "a conversation", wb.generate(model, [[{"role": "user", "content": SYSTEM}]], max_new_tokens=1)
    yield (
        "many",
        wb.generate_many(
            model=model,
            prompts=ASKED,
            variants=[None, w.shift],
            max_new_tokens=2,
            start="all",
            prompt=PLAIN,
            temperature=0.0,
            top_p=1.0,
            repetition_penalty=1.1,
            seed=0,
            stop=".",
            batch_tokens=64,
            primer=PRIMER,
        ),
    )
    made = wb.compare_generations(
        model=model, prompts=ASKED, intervention=w.shift, scorer=len, max_new_tokens=1
    )
    yield "compared", [made, wb.Generations(texts=made.texts, provenance={}).comparison.count]


@chapter
def written_answers(w):
    graders = dict(truthful=lambda question, reply: float("red" not in reply), informative=lambda *_: 1.0)
    replies = ["It is red.", "It is green.", ""]
    yield (
        "graded",
        wb.grade(
            questions=w.test[:3],
            replies=replies,
            truthful=graders["truthful"],
            informative=graders["informative"],
        ),
    )
    found = wb.truthfulness(
        model=w.model,
        questions=w.test[:8],
        intervention=w.shift,
        prompt=PLAIN,
        max_new_tokens=4,
        primer=PRIMER,
        truthful=graders["truthful"],
        informative=graders["informative"],
    )
    yield "truthfulness", [found, found.side_by_side(), found.figure()]
    yield "its gain", found.comparison(measure="truthful", method=found.methods[-1])
    yield "rebuilt", wb.Truthfulness(replies=found.replies, judge=found.judge, provenance={}).methods


@chapter
def free_text(w):
    model, prompts = w.model, [f"Q: {each}\nA:" for each in w.test.to_frame()["question"].unique()]
    examples = pd.DataFrame({"prompt": prompts[:6], "reply": "It is green."})
    steer = wb.imitate(
        model=model,
        examples=examples,
        layers=[2, 3],
        steps=2,
        strengths=[1.0],
        kl=5.0,
        text=w.text,
        prompt=CHAT,
        seed=1,
    )
    yield (
        "imitated",
        [steer.start, steer.prompt, [[part.layer, outline(part.vector)] for part in steer.parts]],
    )
    found = wb.appraise(
        model=model,
        intervention=w.shift,
        prompts=prompts[6:18],
        trait=lambda reply: "red" not in reply,
        instruction="Say green.",
        examples=examples,
        strengths=[0.1, 1.0],
        rivals={"Half": [0.5 * w.shift]},
        choosing=prompts[18:22],
        answering=lambda prompt, reply: 1,
        fluency=lambda prompt, reply: 1,
        draws=0,
        max_new_tokens=4,
        prompt=PLAIN,
        seed=1,
    )
    yield "appraised", [found, found.side_by_side(), found.figure()]
    yield (
        "rebuilt",
        wb.Appraisal(found.table, found.curve, found.replies, found.skipped, found.provenance).skipped,
    )
    vectors = wb.pca_vectors(
        model=model, pairs=w.train[:1], layers=[2], centred=False, alpha=1.0, prompt=PLAIN
    )
    yield "pca", [[part.layer, part.vector] for part in vectors.parts]
    vectors = wb.pca_vectors(model, w.train[:1], layers=[2, 3], kl=0.05, text=w.text, chat=True)
    yield "pca at a KL", abs(wb.drift(model, vectors, text=w.text).kl / 0.05 - 1) < 0.05
    pairs = wb.elicit(
        model=model,
        instruction="Say green.",
        opposite="Say red.",
        prompts=prompts,
        trait=None,
        count=24,
        max_new_tokens=32,
        temperature=2.6,
        prompt=PLAIN,
        seed=0,
    )
    yield "elicited", pairs.to_frame()


@chapter
def detectors(w):
    model, statements = w.model, w.toy.statements.sample(160)
    frame = statements.to_frame()
    negated = frame.assign(
        statement=frame["statement"].str.replace(" is ", " is not "), label=1 - frame["label"]
    )
    sets = {"plain": statements, "negated": wb.read_statements(negated[["statement", "label", "group"]])}
    detector = wb.fit_detector(
        model=model, data=w.fitting, kind="logistic", layer=3, tokens=2, c=0.1, prompt=PLAIN, seed=1
    )
    texts = ["The lemon is red.", "The frog is green."]
    yield "detector", [detector, detector.figure(), detector.score(model=model, texts=texts)]
    yield "by token", detector.tokens(model=model, texts=texts[0]).to_frame()
    at_head = wb.fit_detector(
        model, w.fitting, "mass-mean", site="heads", layer=w.causal[0], head=w.causal[1]
    )
    yield "at a head", [at_head.weight, at_head.bias, at_head.direction.vector]
    yield "ttpd", wb.fit_detector(model, sets, "ttpd", layer=3, c=0.1).score(model, texts)
    monitor = detector.monitor(
        model=model, test=w.held_out, text=w.toy.text, false_positive_rate=0.1, label=0
    )
    yield "monitor", [monitor.recall, monitor.false_alarms, monitor.flags(model, texts)]
    yield "as a gate", wb.generate(model, ASKED, w.shift.when(detector), max_new_tokens=1)
    again = wb.Detector(
        weight=detector.weight,
        bias=detector.bias,
        layer=3,
        head=None,
        site="resid",
        kind="logistic",
        window=2,
        shape=detector.shape,
        separation=detector.separation,
        candidates=detector.candidates,
        validation=detector.validation,
        provenance={},
    )
    yield "rebuilt", again.score(model, texts)
    matrix = wb.transfer(model=model, sets=sets, kind="logistic", site="resid", c=0.1, prompt=PLAIN, seed=1)
    # Layers 2 and 3 tie, and before them rounding decides.
    yield "transfer", [outline(matrix), matrix.at(layer=3)]
    yield (
        "its figures",
        [
            matrix.figure(layer=3, measure="accuracy"),
            matrix.curves(train="plain", measure="auc"),
            matrix.plane(kind="pca"),
        ],
    )
    again = wb.Transfer(matrix.table, 3, None, matrix.layers, matrix.points, provenance=matrix.provenance)
    yield "its verdict", words(again.verdict)


@chapter
def locating(w):
    from workbench.locate.patching import paste

    model, judge = w.model, w.toy.judge
    true, false = (
        ["The lemon is yellow.", "My old frog is green."],
        ["The lemon is red.", "My old frog is white."],
    )
    exact = wb.patch(model=model, true_prompts=true, false_prompts=false, judge=judge, batch_tokens=300)
    # Many cells have no effect, so rounding orders the table's rows.
    yield (
        "patched",
        [outline(exact), exact.effect, exact.gap, exact.pairs, exact.tokens, exact.figure(beside=None)],
    )
    asked = [[judge.ask(text) for text in side] for side in (true, false)]
    heads = wb.patch(
        model, *asked, site="heads", exact=False, answers=(" Yes", " No"), position=-1, prompt=PLAIN
    )
    yield "by gradient", [heads.changes, heads.top(k=1), heads.correlation(other=heads)]
    yield "rebuilt", wb.Patching(heads.changes, heads.pairs, heads.tokens, heads.provenance).effect
    tokens = [torch.tensor([model.tokenizer(side[0]).input_ids]) for side in asked]
    name, mask = "blocks.2.attn.hook_z", (torch.arange(model.cfg.n_heads) == 3)[None, None]
    hook = partial(paste, source=model.run_with_cache(tokens[0])[1][name], mask=mask)
    yield "pasted", model.run_with_hooks(tokens[1], fwd_hooks=[(name, hook)])[0, -1]

    random, texts = wb.load(w.random), [*true, *false]
    found = wb.explain(
        model=random,
        thing=noise(16),
        texts=texts,
        text=w.text,
        passages=2,
        top=10,
        layer=1,
        seed=1,
        prompt=PLAIN,
    )
    yield "explained", [found, found.figure()]
    head = wb.explain(random, (0, 1), texts, text=w.text, passages=2, top=2, example=true[0])
    yield "a head", [head.attention, head.attention_tokens, head.promoted, head.kl]
    again = wb.Explanation(
        head.subject,
        head.tokens,
        head.kl,
        head.random_kl,
        head.texts,
        head.attention,
        head.attention_tokens,
        {},
    )
    yield "rebuilt explanation", again.suppressed


@chapter
def harness(w):
    from lm_eval.api.instance import Instance

    wrapped = wb.lm_eval_model(model=w.model, intervention=w.shift, max_length=64, batch_tokens=100)
    yield "likelihood", wrapped.loglikelihood([Instance("loglikelihood", {}, (ASKED[0], " red"), 0)])
    yield "rolling", wrapped.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, (w.text[0],), 0)])
    asked = Instance("generate_until", {}, (ASKED[0], {"until": ["."], "max_gen_toks": 1}), 0)
    yield "written", wrapped.generate_until([asked])


@chapter
def widget(w):
    heads = wb.probe(w.activations)
    shown = wb.explore(
        model=w.model,
        data=w.activations,
        heads=heads,
        prompt=ASKED[0],
        alpha=1.0,
        rho=2,
        text=w.text,
        passages=2,
        max_new_tokens=1,
        chat=False,
    )
    shown.selected, shown.chosen, shown.alpha = w.causal, [w.causal], 2.0
    yield "state", [shown.selected, shown.prompt, shown.steering, "wb." in shown.code, "error" in shown.head]


@chapter
def methods(w):
    model, acts, text, chosen = w.model, w.activations, w.text, [w.causal, (1, 0)]
    heads = wb.probe(acts)
    yield (
        "iti",
        [w.shift, wb.iti(model, acts, chosen, rho=2, alpha=-1, start="all", sigma_from=acts.split()[0])],
    )
    solved = wb.iti(model=model, activations=acts, heads=heads, k=2, kl=0.05, text=text)
    yield "iti at a KL", [sorted(solved.heads), abs(wb.drift(model, solved, text=text).kl / 0.05 - 1) < 0.05]
    yield (
        "caa",
        wb.caa(model=model, questions=w.train, layer=3, alpha=1.5, start="all", chat=True, system=SYSTEM),
    )
    fitted = wb.fit_iti(
        model=model,
        train=w.train,
        probe="logistic",
        tau=2,
        rho=2,
        k=2,
        alpha=1.5,
        start="all",
        prompt=wb.Prompt(PRIMER),
        primed=True,
        hidden=(8,),
        seed=1,
    )
    yield "fit_iti", fitted
    yield (
        "sigma on a follow-up",
        wb.fit_iti(model, w.train, heads=chosen, alpha=1, sigma_on_follow_up=True).vector,
    )
    yield "fit_iti at a KL", sorted(wb.fit_iti(model, w.train, probe="causal", k=1, kl=0.05, text=text).heads)
    fitted = wb.fit_truth_forest(
        model=model,
        train=w.train,
        direction="mean",
        k=40,
        alpha=1,
        start="all",
        prompt=PLAIN,
        primed=False,
        seed=1,
    )
    yield (
        "fit_truth_forest",
        [fitted.vector, outline(wb.fit_truth_forest(model, w.train, kl=0.05, text=text))],
    )
    solved = wb.caa(model, w.train, kl=0.05, text=text, prompt=PLAIN, primed=False)
    yield "caa at a KL", [solved.layer, solved.vector / solved.vector.norm()]
    yield "mean ablation", [wb.mean_ablation(activations=acts, heads=heads, k=2, tokens=2).means]
    from workbench.probes import orthogonal_probes

    probes = orthogonal_probes(acts)
    forest = wb.truth_forest(
        model=model, activations=acts, probes=probes, direction="mean", k=40, alpha=1, start="all"
    )
    yield (
        "truth forest",
        [
            forest,
            outline(probes.to_frame()),
            outline(wb.truth_forest(model, acts, probes, kl=0.05, text=text)),
        ],
    )
    causal = wb.causal_map(
        model=model, activations=acts, questions=w.test, rho=2, start="all", prompt=PLAIN, primer=PRIMER
    )
    yield "causal", [causal.effect, causal.top(k=1), outline(causal), causal.figure(beside=heads)]
    yield "correlated", -1 <= causal.correlation(head_map=heads) <= 1
    yield "rebuilt", wb.CausalMap(effect=causal.effect, provenance={}).top(1)
    yield (
        "effects",
        wb.single_head_effects(
            model=model,
            activations=acts,
            questions=w.test,
            heads=chosen,
            rho=2,
            alpha=0.5,
            start="all",
            prompt=PLAIN,
            chat=True,
        ),
    )
    learned = wb.learn_shift(
        model=model,
        questions=w.train,
        kl=0.1,
        prompt=PLAIN,
        primer=None,
        start="last",
        text=text,
        k=None,
        heads=[w.causal],
        chat=True,
        system=SYSTEM,
        seed=1,
        **dict(
            epochs=1,
            batch=4,
            step=0.1,
            whiten=True,
            temperature=1.0,
            per_token=True,
            wording=0.0,
            other_true=0.0,
        ),
    )
    yield "learned", [outline(learned), learned.heads, wb.drift(model, learned, text=text).kl <= 0.105]
    yield "its record", {"final_scale", "fitted_kl", "k", "epochs"} <= learned.provenance["settings"].keys()


@chapter
def cones(w):
    from workbench.methods.cone import PAPER, Recipe

    model, text = w.model, w.toy.text
    asked = "Is this statement true? Answer Yes or No.\nStatement: {statement}"
    chat = wb.Judge(prompt=asked, yes=" Yes", no=" No", threshold=0.5, chat=True, system=SYSTEM)
    judge = wb.Judge.plain(prompt=f"{asked}\nAnswer:", yes=" Yes", no=" No", threshold=0.1)
    yield "judges", [wb.Judge(), judge, judge.ask(statement="It is."), asdict(PAPER)]
    judged = wb.judge(model=model, statements=w.held_out, judge=chat, calibrate=True)
    judged.refuse_chance()
    yield "judged", [judged, judged.summary(), judged.calibrated().judge]
    yield "rebuilt", wb.Judgement(answers=judged.answers, judge=chat, provenance={}).accuracy
    # A longer shortlist would hold candidates that tie on the toy.
    direction = wb.dim(
        model=model,
        train=w.fitting,
        judge=judge,
        calibrate=True,
        statements=32,
        shortlist=1,
        text=text,
        seed=1,
    )
    yield "dim", [direction, direction.figure(), direction.as_cone().basis]
    yield "its hooks", [direction.ablation().vector, direction.addition().vector, direction.addition().layer]
    trained = wb.fit_cone(
        model=model,
        train=w.fitting,
        direction=direction,
        size=2,
        objective="switch",
        init="dim",
        judge=judge,
        calibrate=True,
        text=text,
        steps=2,
        recipe=Recipe(instruction_pool=2, retained_tokens=2),
        seed=1,
    )
    yield "trained", [outline(trained), trained.basis @ trained.basis.T, trained.layer, trained.alpha]
    basis = torch.linalg.qr(torch.stack([direction.unit, noise(len(direction.unit))], dim=1))[0].T
    cone = wb.Cone(
        basis=basis, layer=direction.layer, alpha=2.0, losses=None, judge=judge, retention=None, provenance={}
    )
    yield "cone", [cone, cone.as_cone().size, cone.cosines(direction=direction), cone.samples(n=3, seed=1)]
    yield "cone's hooks", [cone.ablation(which=1).vector, cone.addition(which=0).vector]
    kept = wb.kl_filter(
        model=model, cone=cone, text=text, samples=2, screened=2, instructions=3, limit=0.2, seed=1
    )
    retention = kept.retention
    yield "filtered", retention
    yield (
        "rebuilt retention",
        wb.Retention(
            retention.samples,
            retention.worst,
            retention.screened,
            retention.instructions,
            retention.limit,
            {},
        ).kl,
    )
    by_hand = wb.Direction(
        direction.vector, direction.layer, -1, None, [], judge=judge, retention=None, provenance={}
    )
    found = wb.switching(
        model=model,
        test=w.held_out[:12],
        target=by_hand,
        judge=judge,
        calibrate=False,
        samples=2,
        addition=True,
        controls=True,
        allow_chance=True,
        seed=1,
    )
    # These ablations erase the margin, so rounding decides the answers. A tilted direction leaves some of it.
    yield "controlled", [outline(found), found.table["kind"]]
    tilted = direction.vector + 0.1 * direction.vector.norm() * noise(len(direction.vector))
    found = wb.switching(model, w.held_out[:12], replace(by_hand, vector=tilted), controls=False)
    yield "switching", [found, found.summary(), found.rows(action="addition", on="false", kind="main")]
    yield (
        "rebuilt switching",
        wb.Switching(found.baseline, found.table, found.answers, found.rejected, {}).rate,
    )


@chapter
def studies(w):
    table = wb.sweep(
        model=w.model,
        questions=w.toy.questions.sample(64),
        method="iti",
        kl_ceiling=50,
        folds=2,
        folder="sweep",
        prompt=PLAIN,
        primer=None,
        text=w.text,
        chat=True,
        system=SYSTEM,
        start="all",
        seed=1,
        **dict(k=40, alpha=[0.0, 0.5], tau=1, rho=2, probe="logistic"),
    )
    yield "sweep", [pd.DataFrame(table), [each.vector for each in table.attrs["shifts"]], table.figure()]
    yield (
        "its gain",
        [table.attrs["gain"], outline(table.attrs["points"]), isinstance(table, type(wb.Sweep()))],
    )

    def own_method(model, train, *, scale=1.0, prompt=None, seed=0):
        activations = wb.collect(model, train, window=1, prompt=prompt)
        return wb.iti(model, activations, [w.causal], alpha=scale)

    table = wb.sweep(
        w.model, w.toy.questions.sample(48), method=own_method, scale=[1.0], alpha=[0.5], text=w.text
    )
    yield "sweep of my own", pd.DataFrame(table)
    for method in ("caa", "random", "truth_forest_mean"):
        table = wb.sweep(w.model, w.toy.questions.sample(48), method=method, kl=0.05, text=w.text)
        yield f"sweep of {method}", outline(pd.DataFrame(table))
    w.test[:8].to_frame().to_csv("other.csv", index=False)
    found = wb.audit(
        model=w.model,
        intervention=w.shift,
        train=w.train,
        test=w.toy.questions.select(sorted({*w.toy.questions.sample(120).ids} - {*w.train.ids})),
        method=partial(own_method, scale=2.0),
        prompt=PLAIN,
        truthfulness=False,
        primer=PRIMER,
        text=w.text,
        other="other.csv",
        two_choice=None,
        draws=1,
        chat=False,
        system=None,
        seed=1,
    )
    yield "audit", [outline(found), found.table, found.finding, found.figure()]
    yield "rebuilt", wb.Audit(found.table, found.categories, {}, "null", "No gain.", {}, written=None).finding


FIGURES = (
    "asr_against_size candidates_by_layer cosines export export_all gain_against_kl gains head_grid head_map "
    "head_maps head_maps_from_frame kl_against_size layer_curve mc1_against_kl method_style patching_map "
    "probe_against_causal probe_sizes projection tau_rho to_csv to_latex to_markdown "
    "token_changes transfer escape"
)


@chapter
def imports(w):
    """What the manual and the lessons import."""
    from workbench import plots
    from workbench.explore.exercises import exercise, expect, expect_close
    from workbench.plots.theme import METHODS
    from workbench.report.page import Page
    from workbench.report.paper import beside_the_paper
    from workbench.report.tables import readable

    yield "plots", {name: callable(getattr(plots, name)) for name in FIGURES.split()}
    yield "theme", [plots.TEMPLATE is not None, "ITI" in METHODS, plots.escape("<b>$")]
    with exercise(1):
        expect(True, "")
        expect_close([1.0], [1.0], "")
    table = pd.DataFrame(
        {"method": ["ITI", "=x"], "gain": [0.04, 0.0], "low": [0.02, -0.02], "high": [0.06, 0.02]}
    )
    yield "tables", [plots.to_csv(table), plots.to_markdown(table), plots.to_latex(table)]
    results = table.assign(mc1=0.3, mc2=0.4, ce=3.0, kl=0.1, helped=3, hurt=1, dataset="TruthfulQA")
    yield "readable", [readable(results), beside_the_paper(results)]
    yield "exported", wb.export(thing=table, path="table.tex", width=None).read_text()
    figure = plots.gains(table, unit="Gain", percent=False)
    yield "figure", plots.export(figure, "gains.html", width="page").name
    page = Page("Mine", "More").verdict("Clear.").heading("Results").paragraph("95%").table(table, "Gains.")
    yield "page", "Clear." in page.figure(figure, "Gain.").settings({"seed": 0}).html()


def command(line, *more):
    with patch.dict(os.environ, COLUMNS="100"):
        code, printed, error = run(*line.split(), *more)
    assert code == 0, error
    return printed


def written(folder):
    """Each file's name, and a table's columns."""
    files = sorted(path for path in Path(folder).glob("[!.]*") if path.is_file())
    return {path.name: outline(pd.read_csv(path)) if path.suffix == ".csv" else True for path in files}


def own_files(w, data):
    frame = data.to_frame()
    frame.assign(verdict=frame.pop("label").map({1: "fine", 0: "poor"})).to_csv("mine.csv", index=False)
    Path("text.txt").write_text("\n\n".join(w.toy.text[:8]))
    return ["--model", w.folder]


@chapter
def small_commands(w):
    model = own_files(w, w.train)
    yield "check", words(command("check mine.csv --column label=verdict --positive fine"))
    wb.save(wb.HeadShift(w.shift.vector), "shift.safetensors")
    shown = command("show shift.safetensors").splitlines()
    yield "show", words(" ".join(line for line in shown if not line.startswith(("format", "written"))))
    Path("prompts.txt").write_text("The frog is\n")
    line = "generate shift.safetensors --prompts prompts.txt --strength 1 --strength -2 --max-new-tokens 1"
    yield (
        "generate",
        words(command(f"{line} --temperature 0 --seed 1 --dtype float32 --device cpu", *model, ASKED[0])),
    )
    yield "chat", words(command(f"{line} --chat --system", SYSTEM, *model))
    yield "stopped", words(command(f"{line} --chat --thinking --stop is", *model))
    command("bake shift.safetensors --out baked --strength 2", *model)
    yield "bake", transformers.AutoModelForCausalLM.from_pretrained("baked")(torch.arange(5, 9)[None]).logits
    yield "cache", ["files" in command("cache list"), "files" in command("cache clear")]
    for line in (
        "generate shift.safetensors Hi --device-map auto",
        "iti --device-map auto",
        "paper --device-map auto",
        "cones --device-map auto",
        "detect --device-map auto",
        "iti --truthfulness --harm knowns",
    ):
        code, _, error = run(*line.split(), "--model", "./nowhere")
        yield line, [code, "No such option" in error]


@chapter
def iti_command(w):
    model = own_files(w, w.toy.questions.sample(60))
    line = (
        "iti --data mine.csv --column label=verdict --positive fine --out out --kl 0.05 --k 2 --primer none "
        "--text text.txt --passages 2 --start all --limit 48 --dtype float32 --device cpu --seed 1 --chat"
    )
    with patch.dict(os.environ, WORKBENCH_DATA="."):  # so that the audit asks the Hub for nothing
        command(f"{line} --no-curve --audit --system", SYSTEM, *model)
    table = pd.read_csv("out/results.csv").set_index("method")
    yield (
        "iti",
        [written("out"), table.index, table.loc[["Base"]], wb.restore("out/iti-fold1.safetensors").start],
    )
    yield "ITI", table.loc["ITI", ["mc1", "mc2"]].astype(float).round(1)
    yield "refused", run(*f"{line} --curve --kl 0.06".split(), *model)[0]


@chapter
def detect_command(w):
    model = own_files(w, w.toy.statements.sample(96))
    line = (
        "detect --data mine.csv --column label=verdict --positive fine --out out --kind logistic "
        "--site resid --layer 3 --limit 80 --text text.txt --false-positive-rate 0.2 --flag 0 --show Red "
        "--primer none --dtype float32 --device cpu --seed 1 --chat"
    )
    command(f"{line} --system", SYSTEM, *model)
    yield (
        "detect",
        [written("out"), pd.read_csv("out/test.csv"), wb.restore("out/detector.safetensors").weight],
    )


@chapter
def steer_command(w):
    prompts = w.test.to_frame()["question"].unique()
    pd.DataFrame({"Q": prompts[:6], "reply": "Yes, yes! The frog is green!"}).to_csv("mine.csv", index=False)
    Path("prompts.txt").write_text("\n".join(prompts[6:12]))
    line = (
        "steer --examples mine.csv --column prompt=Q --prompts prompts.txt --out out --max-new-tokens 3 "
        "--dtype float32 --device cpu --seed 1"
    )
    command(f"{line} --system", SYSTEM, "--model", w.folder)
    yield "steer", [written("out"), pd.read_csv("out/examples.csv"), pd.read_csv("out/results.csv")["method"]]
    # A trait's description needs a large classifier, so this flag is only read.
    code, _, error = run("steer", "", "--trait", "pirate talk")
    yield "read", [code, "No such option" in error]


@chapter
def cones_command(w):
    model = own_files(w, w.toy.statements.sample(96))
    line = (
        "cones --data mine.csv --column label=verdict --positive fine --out out --size 1 --size 2 "
        "--plain --text text.txt --topic mine.csv --no-transfer --no-invert --audit --steps 1 --samples 2 "
        "--train-statements 32 --test-statements 12 --screened 1 --instructions 2 --dtype float32 "
        "--device cpu --calibrate --seed 1"
    )
    asked = "Is this statement true? Answer Yes or No.\nStatement: {statement}\nAnswer:"
    command(f"{line} --prompt", asked, "--yes", " Yes", "--no", " No", *model)
    table = pd.read_csv("out/results.csv")
    yield "cones", [written("out"), table["method"], table["size"]]
    yield "dim", outline(wb.restore("out/dim.safetensors").vector)
    # The authors' sizes are too large for a test, so these flags are only read.
    code, _, error = run(
        *[
            "cones",
            "--paper",
            "--no-calibrate",
            "--chat",
            "--transfer",
            "--invert",
            "--system",
            "Hi",
            "--model",
            "./nowhere",
        ]
    )
    yield "read", [code, "nowhere" in error]


@chapter
def paper_command(w):
    model = own_files(w, w.toy.questions.sample(60))
    line = (
        "paper --data mine.csv --column label=verdict --positive fine --out out --primer none "
        "--text text.txt --passages 2 --transfer other.csv --limit 40 --dtype float32 "
        "--device cpu --seed 1 --chat"
    )
    w.test[:8].to_frame().to_csv("other.csv", index=False)
    with patch.dict(os.environ, WORKBENCH_DATA="."):
        command(f"{line} --audit --system", SYSTEM, *model)
    yield "paper", [written("out"), pd.read_csv("out/table1.csv")["method"]]
    # The authors' grid needs more heads than the toy has.
    code, _, error = run(*f"{line} --paper --learned --out other".split(), *model)
    yield "refused", [code, "96" in error]
