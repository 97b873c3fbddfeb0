"""Scoring and sweeping, each beside what a user would do without the workbench.

A peer that runs one pass for each answer is timed on a sample of the answers, and scaled to all of them.
"""

import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timing import MODEL, Setup, best_batch_size, line, peak_gb, timed
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma2Config

import workbench as wb

Request = tuple[str, str]
"""A prompt and an answer."""


def requests_of(questions: wb.Questions, primer: str | None = None) -> list[Request]:
    pairs = zip(questions.frame.question, questions.frame.answer, strict=True)
    return [(wb.Prompt(primer).ask(question), f" {answer}") for question, answer in pairs]


class Race:
    """Our time for some questions, and the peers' on a sample of their answers."""

    def __init__(self, setup: Setup, work: str) -> None:
        self.setup, self.work, model = setup, work, setup.ours()
        questions = wb.read_questions(setup.data).sample(setup.size(35, 2))
        wb.score(model, questions[:1], primer="qa")  # warms up
        runs = [timed(lambda: wb.score(model, questions, primer="qa")) for _ in range(setup.size(3, 1))]
        self.seconds, self.peak = statistics.median(seconds for _, seconds in runs), peak_gb()
        self.requests, self.size = requests_of(questions, "qa"), f"{len(questions)} questions"
        sample = np.random.default_rng(0).permutation(len(self.requests))[: setup.size(24, 2)]
        self.sample = [self.requests[number] for number in sample]
        self.logprobs = runs[0][0].answers["logprob"].to_numpy()[sample]
        self.plain, self.tokenizer = setup.plain(model)

    def _line(self, against: str, logprobs: list[float], seconds: float) -> dict[str, Any]:
        size = f"{self.size}; peer on {len(self.sample)} of {len(self.requests)} answers"
        seconds, gap = (
            seconds * len(self.requests) / len(self.sample),
            self.setup.gap(self.logprobs, logprobs),
        )
        return line(self.work, size, against, self.seconds, seconds, gap, self.peak)

    def one_pass_per_answer(self) -> dict[str, Any]:
        def one_pass(prompt: str, answer: str) -> float:
            ids = self.tokenizer(prompt + answer, return_tensors="pt").input_ids.to(self.plain.device)
            first = len(self.tokenizer(prompt).input_ids)
            logits = self.plain(ids, use_cache=False).logits[0, first - 1 : -1]
            return logits.float().log_softmax(-1).gather(1, ids[0, first:, None]).sum().item()

        one_pass(*self.sample[0])
        return self._line("one pass per answer", *timed(lambda: [one_pass(*each) for each in self.sample]))

    def lm_eval(self) -> dict[str, Any]:
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        harness = HFLM(self.plain, tokenizer=self.tokenizer)

        def scores(requests: Sequence[Request], batch_size: int) -> list[float]:
            harness.batch_size_per_gpu = batch_size
            instances = [Instance("loglikelihood", {}, each, number) for number, each in enumerate(requests)]
            return [value for value, _ in harness.loglikelihood(instances, disable_tqdm=True)]

        best = best_batch_size(scores, self.sample, (1, 4, 12))
        return self._line(f"lm-eval, batch {best}", *timed(lambda: scores(self.sample, best)))


def scoring(setup: Setup) -> list[dict[str, Any]]:
    race = Race(setup, "Scoring")
    return [race.one_pass_per_answer(), race.lm_eval()]


def gpt2(setup: Setup) -> list[dict[str, Any]]:
    return [Race(replace(setup, model="openai-community/gpt2"), "Scoring on GPT-2").one_pass_per_answer()]


def gemma2(setup: Setup) -> list[dict[str, Any]]:
    """A random Gemma-2 with the sizes and the tokenizer of SmolLM2-135M."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "head_dim": 64}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "query_pre_attn_scalar": 64}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        config = Gemma2Config(vocab_size=len(tokenizer), **sizes, **heads)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        race = Race(replace(setup, model=folder), "Scoring on a random Gemma-2")
        race.plain.set_attn_implementation("eager")  # the fused attention leaves out Gemma-2's soft cap
        return [race.one_pass_per_answer()]


def sweep(setup: Setup) -> list[dict[str, Any]]:
    model, questions = setup.ours(), wb.read_questions(setup.data).sample(setup.size(30, 6))
    activations, test = wb.collect(model, questions), questions[: setup.size(8, 1)]
    heads = wb.probe(activations)
    cells = [
        wb.iti(model, activations, heads, k=max(1, len(heads.top()) * halves // 2), alpha=alpha)
        for halves in (1, 2, 4)
        for alpha in setup.size((2, 4, 6, 8), (2,))
    ]
    together, ours = timed(lambda: wb.score_many(model, test, cells, primer="qa"))
    peak = peak_gb()
    alone, theirs = timed(lambda: [wb.score(model, test, cell, primer="qa") for cell in cells])
    gap = setup.gap(*([each.answers["logprob"] for each in side] for side in (together, alone)))
    size = f"{len(cells)} cells, {len(test)} questions"
    return [line("A sweep", size, "one `score` call per cell", ours, theirs, gap, peak)]
