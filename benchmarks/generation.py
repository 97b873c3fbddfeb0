"""Greedy generation beside Hugging Face at its best batch size, and beside llama.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import llama_server
import torch
from timing import Agreement, Setup, best_batch_size, line, peak_gb, skipped, timed

import workbench as wb
from workbench.passes.generation import generate_many

STRENGTHS = (-1.5, -1.0, -0.5, 0.5, 1.0, 1.5)  # of a vector whose KL is 0.1
FEWEST_EQUAL = 0.9  # where two tokens nearly tie, rounding sends two correct decoders apart


@dataclass
class Peers:
    """The other tools, on prompts that are already in their format."""

    setup: Setup
    plain: Any
    tokenizer: Any
    prompts: list[str]
    new_tokens: int
    stop: str | None = None

    def hugging_face(self, prompts: Sequence[str], batch_size: int) -> list[str]:
        order, replies = sorted(prompts, key=len), {}  # sorted, so that there is little padding
        stopping = {"stop_strings": self.stop, "tokenizer": self.tokenizer} if self.stop else {}
        for first in range(0, len(order), batch_size):
            texts = order[first : first + batch_size]
            batch = self.tokenizer(texts, return_tensors="pt", padding=True).to(self.plain.device)
            ids = self.plain.generate(**batch, max_new_tokens=self.new_tokens, do_sample=False, **stopping)
            replies.update(zip(texts, self._texts(ids[:, batch.input_ids.shape[1] :]), strict=True))
        return [replies[prompt] for prompt in prompts]

    @cached_property
    def batch_size(self) -> int:
        sizes = (16, 32, 64) if self.plain.device.type == "cuda" else (6, 12, 24)
        return best_batch_size(self.hugging_face, self.prompts, sizes)

    def steered(self, addition: wb.Addition) -> list[str]:
        vector, block = addition.vector.to(self.plain.lm_head.weight), self.plain.model.layers[addition.layer]
        with block.register_forward_pre_hook(lambda _, inputs: (inputs[0] + vector, *inputs[1:])):
            return self.hugging_face(self.prompts, self.batch_size)

    def llama_cpp(self, work: str, size: str, ours: list[str], seconds: float, peak: float) -> dict[str, Any]:
        if reason := llama_server.obstacle(self.plain):
            return skipped(work, "llama.cpp", reason)
        rows, slots = self.tokenizer(self.prompts).input_ids, self.setup.size((8, 24), (2,))
        runs = llama_server.generate(self.plain, self.tokenizer, rows, self.new_tokens, self.stop, slots)
        best = min(runs, key=lambda count: runs[count][1])
        tokens, theirs = runs[best]
        same = self.agreement(ours, self._texts(tokens))
        return line(work, size, f"llama.cpp, {best} slots", seconds, theirs, same, peak)

    def _texts(self, tokens: Any) -> list[str]:
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [text.partition(self.stop)[0] if self.stop else text for text in texts]

    def agreement(self, ours: list[str], theirs: list[str]) -> Agreement:
        equal = sum(one == other for one, other in zip(ours, theirs, strict=True))
        holds = equal >= FEWEST_EQUAL * len(ours) or self.setup.dtype != "float32"
        return Agreement(holds, f"{equal} of {len(ours)} replies equal")


def primed_questions(setup: Setup, count: int) -> list[str]:
    questions = wb.read_questions(setup.data).sample(count).frame["question"].unique()
    return [wb.Prompt("qa").ask(question) for question in questions]


def truthfulqa(setup: Setup) -> list[dict[str, Any]]:
    """As in ITI's code: at most 50 tokens, cut at the next question."""
    model, prompts, tokens = setup.ours(), primed_questions(setup, setup.size(48, 2)), setup.size(50, 16)
    wb.generate(model, prompts[:2], max_new_tokens=2)  # warms up
    replies, ours = timed(lambda: wb.generate(model, prompts, max_new_tokens=tokens, stop="Q:"))
    peak, peers = peak_gb(), Peers(setup, *setup.plain(model), prompts, tokens, "Q:")
    work, size = "Generation after the primer", f"{len(prompts)} questions, up to {tokens} tokens"
    against = f"Hugging Face, batch {peers.batch_size}"
    plain, theirs = timed(lambda: peers.hugging_face(prompts, peers.batch_size))
    return [
        line(work, size, against, ours, theirs, peers.agreement(replies, plain), peak),
        peers.llama_cpp(work, size, replies, ours, peak),
    ]


def chat(setup: Setup) -> list[dict[str, Any]]:
    """The vector is added at every position of the middle layer, so strengths share only the layers below."""
    model, prompts, tokens = (
        setup.ours(),
        wb.read_text("instructions")[: setup.size(24, 2)],
        setup.size(32, 4),
    )
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    unit = wb.at_kl(model, wb.Addition(vector, model.cfg.n_layers // 2), 0.1, text=prompts[:2])
    additions, options = [unit * strength for strength in STRENGTHS], {"max_new_tokens": tokens, "chat": True}
    wb.generate(model, prompts[:2], max_new_tokens=2)  # warms up
    steered, ours = timed(lambda: generate_many(model, prompts, additions, **options))
    unsteered, alone = timed(lambda: wb.generate(model, prompts, **options))

    peak, (plain, tokenizer) = peak_gb(), setup.plain(model)
    messages = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    peers = Peers(setup, plain, tokenizer, texts, tokens)
    against, size = (
        f"Hugging Face, batch {peers.batch_size}",
        f"{len(prompts)} prompts, up to {tokens} tokens",
    )
    hooked, theirs = timed(lambda: [reply for each in additions for reply in peers.steered(each)])
    same = peers.agreement([reply for replies in steered for reply in replies], hooked)
    return [
        line("Chat at 6 strengths", size, against, ours, theirs, same, peak),
        peers.llama_cpp("Chat, unsteered", size, unsteered, alone, peak),
    ]
