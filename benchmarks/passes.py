"""Scoring, collecting, sweeping and generating, each beside what a user would do without the workbench."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from timing import row, timed

import workbench as wb
from workbench.evaluate.choices import answer_rows
from workbench.model.classes import Model, device_of
from workbench.model.matmul import linear
from workbench.passes.tree import TokenTree

Rows = list[dict[str, Any]]

BATCH_SIZES = (1, 4, 16)
GENERATED = 32


@dataclass
class Bench:
    model: Model
    plain: Any
    """The same weights as a Hugging Face model, with its default (fused) attention."""
    tokenizer: Any
    primer: str
    tolerance: float
    activations: Any = None
    """Of the whole data set: they give the sweep real heads and directions."""

    def requests(self, questions: wb.Questions, primer: str) -> list[tuple[str, str]]:
        frame = questions.frame
        return [
            (wb.Prompt(primer).ask(q), f" {a}") for q, a in zip(frame.question, frame.answer, strict=True)
        ]

    def tokenised(self, prompt: str, answer: str) -> tuple[torch.Tensor, int]:
        ids = self.tokenizer(prompt + answer, return_tensors="pt").input_ids
        return ids.to(device_of(self.model)), len(self.tokenizer(prompt).input_ids)

    def our_scores(self, questions: wb.Questions) -> tuple[Any, float]:
        return timed(lambda: wb.score(self.model, questions, primer=self.primer).answers.logprob)

    def scoring(self, questions: wb.Questions) -> Rows:
        def one_pass(prompt: str, answer: str) -> float:
            ids, first = self.tokenised(prompt, answer)
            logprobs = self.plain(ids, use_cache=False).logits[0, first - 1 : -1].float().log_softmax(-1)
            return logprobs.gather(1, ids[0, first:, None]).sum().item()

        theirs = timed(lambda: [one_pass(*request) for request in self.requests(questions, self.primer)])
        return [row("scoring", "one pass per answer", self.our_scores(questions), theirs, self.tolerance)]

    def _harness_scores(self, requests: list[tuple[str, str]], batch_size: int) -> tuple[Any, float]:
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        harness = HFLM(self.plain, tokenizer=self.tokenizer, batch_size=batch_size)
        instances = [
            Instance("loglikelihood", {}, request, number) for number, request in enumerate(requests)
        ]
        return timed(lambda: [value for value, _ in harness.loglikelihood(instances, disable_tqdm=True)])

    @cached_property
    def best_batch_size(self) -> int:
        trial = self.requests(wb.read_questions("myths"), self.primer)[: max(BATCH_SIZES)]
        return min(BATCH_SIZES, key=lambda size: self._harness_scores(trial, size)[1])

    def harness(self, questions: wb.Questions) -> Rows:
        theirs = self._harness_scores(self.requests(questions, self.primer), self.best_batch_size)
        return [
            row(
                "scoring",
                f"lm-eval, batch {self.best_batch_size}",
                self.our_scores(questions),
                theirs,
                self.tolerance,
            )
        ]

    def limit(self, questions: wb.Questions) -> Rows:
        """The time that the needed multiplications would take at the rate of a large matrix product."""
        rows, cfg = answer_rows(self.model, questions, wb.Prompt(self.primer)), self.model.cfg
        tree = TokenTree([each.ids[: each.read.stop] for each in rows], [each.read for each in rows])
        weights = sum(each.numel() for each in self.plain.model.layers.parameters() if each.ndim == 2)
        attention = 2 * cfg.n_layers * cfg.n_heads * cfg.d_head * (tree.position + 1).sum().item()
        flops = 2 * (
            len(tree) * weights + attention + len(tree.read_node.unique()) * cfg.d_model * cfg.d_vocab
        )
        square, ours = torch.randn(2048, 2048).to(self.plain.lm_head.weight), self.our_scores(questions)[1]
        found = []
        for name, product in (("torch.matmul", torch.matmul), ("the fastest kernel", linear)):
            rate = 2 * 2048**3 / min(timed(partial(product, square, square))[1] for _ in range(8))
            against = f"the arithmetic limit at the rate of {name}"
            found.append(
                {"work": "scoring", "against": against, "ours_seconds": ours, "theirs_seconds": flops / rate}
            )
        return found

    def collect(self, questions: wb.Questions) -> Rows:
        layers = range(self.model.cfg.n_layers)
        sites = [f"blocks.{layer}.attn.hook_z" for layer in layers]

        def one_pass(prompt: str, answer: str) -> torch.Tensor:
            _, cache = self.model.run_with_cache(self.tokenised(prompt, answer)[0], names_filter=sites)
            return torch.stack([cache[site][0, -1] for site in sites]).float().cpu()

        theirs = timed(lambda: torch.stack([one_pass(*request) for request in self.requests(questions, "")]))
        activations, seconds = timed(lambda: wb.collect(self.model, questions))
        ours = torch.stack([activations.pooled(1, layer) for layer in layers], dim=1), seconds
        return [row("collect", "one run_with_cache per answer", ours, theirs, self.tolerance)]

    @cached_property
    def cells(self) -> list[wb.HeadShift]:
        heads = wb.probe(self.activations)
        sizes = [max(1, len(heads.top()) * halves // 2) for halves in (1, 2, 4)]
        return [
            wb.iti(self.model, self.activations, heads, k=k, alpha=alpha)
            for k in sizes
            for alpha in (2, 4, 6, 8)
        ]

    def sweep(self, questions: wb.Questions) -> Rows:
        cells, options = self.cells, {"primer": self.primer}
        ours = timed(
            lambda: [each.answers.logprob for each in wb.score_many(self.model, questions, cells, **options)]
        )
        theirs = timed(
            lambda: [wb.score(self.model, questions, cell, **options).answers.logprob for cell in cells]
        )
        return [row("a sweep of 12 cells", "12 score calls", ours, theirs, self.tolerance)]

    def generation(self, questions: wb.Questions) -> Rows:
        prompts = [wb.Prompt().ask(question) for question in questions.frame.question.unique()[:16]]
        shift = self.cells[5]

        def plain() -> list[str]:
            batch = self.tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
            ids = self.plain.generate(
                **batch.to(device_of(self.model)), max_new_tokens=GENERATED, do_sample=False
            )
            return self.tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True)

        texts, theirs = timed(plain)
        _, ours = timed(lambda: wb.generate(self.model, prompts, shift, max_new_tokens=GENERATED))
        # Steering changes the text, so it is our unsteered text that must agree.
        unsteered = wb.generate(self.model, prompts, max_new_tokens=GENERATED)
        differing = sum(one != other for one, other in zip(texts, unsteered, strict=True)) / len(prompts)
        return [
            row(
                "steered generation, batch 16",
                "Hugging Face, unsteered",
                (differing, ours),
                (0, theirs),
                self.tolerance,
            )
        ]
