"""Batched generation under an intervention."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import torch
from tqdm.auto import tqdm

from workbench.checks import check_count, check_positive
from workbench.data import Prompt, Shorthand
from workbench.hooks import Intervention
from workbench.model.classes import Model, logits
from workbench.model.rows import Row
from workbench.model.tokens import end_tokens, in_chat, listed, prompt_rows, tokenizer_of
from workbench.passes import cached_pass, tree_pass
from workbench.passes.run import check_finite, check_variants, fast_form, halving


def generate(
    model: Model,
    prompts: str | Sequence[str],
    intervention: Intervention | None = None,
    *,
    max_new_tokens: int = 32,
    start: str | None = None,
    prompt: Prompt | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    stop: str | None = None,
    batch_tokens: int | None = None,
    **shorthand: Unpack[Shorthand],
) -> list[str]:
    """The continuation of each prompt, without the prompt.

    Decoding is greedy unless `temperature` is above 0. It ends at an end-of-text token, and the text is cut
    before `stop`. With `chat`, each prompt is a user's message.
    """
    prompt, prompts = Prompt.of(prompt, **shorthand), listed(prompts)
    chat = any(in_chat(each, prompt) for each in prompts)
    check_variants(model, [intervention], chat)
    check_count("max_new_tokens", max_new_tokens)
    if intervention is not None and start is not None:
        intervention = intervention.starting(start)
    rows = prompt_rows(model, prompts, prompt, room=max_new_tokens)
    continuations = continue_rows(
        model,
        rows,
        intervention,
        max_new_tokens,
        temperature=temperature,
        seed=seed,
        batch_tokens=batch_tokens,
    )
    ends, decode = end_tokens(model), tokenizer_of(model).decode
    replies = []
    for row, tokens in zip(rows, continuations, strict=True):
        # Decoded alone, a SentencePiece continuation would lose its leading space.
        context = [] if chat else row.ids[-4:].tolist()
        whole = decode(context + [token for token in tokens if token not in ends], skip_special_tokens=True)
        reply = whole[len(decode(context, skip_special_tokens=True)) :]
        replies.append(reply.partition(stop)[0] if stop else reply)
    return replies


def generate_many(model: Model, prompts: Any, variants: Sequence[Any], **options: Any) -> list[list[str]]:
    """`generate` under each of several interventions."""
    return [generate(model, prompts, variant, **options) for variant in variants]


@torch.no_grad()
def continue_rows(
    model: Model,
    rows: Sequence[Row],
    intervention: Intervention | None,
    new_tokens: int,
    *,
    temperature: float = 0.0,
    seed: int = 0,
    batch_tokens: int | None = None,
) -> list[list[int]]:
    """Up to `new_tokens` ids after each row; an end-of-text token is kept, and is the last."""
    if temperature != 0:
        check_positive("temperature", temperature)
    # One draw for each row and step, so that neither batching nor the intervention changes the randomness.
    draws = torch.rand(len(rows), new_tokens, generator=torch.Generator().manual_seed(seed))
    ends = end_tokens(model)

    def decode(batch: list[int]) -> Iterator[tuple[int, list[int]]]:
        prompts = [rows[row] for row in batch]
        llama = fast_form(model, [intervention], (), max(len(row.ids) for row in prompts) + new_tokens)
        decoder: cached_pass.Decoder | tree_pass.Decoder
        if llama is None:
            decoder = cached_pass.Decoder(model, prompts, intervention)
        else:
            decoder = tree_pass.Decoder(llama, prompts, intervention, new_tokens)
        written: list[list[int]] = [[] for _ in batch]
        for step in range(new_tokens):
            scores = logits(model, check_finite(decoder.hidden))
            best, tokens = scores.max(dim=-1)
            check_finite(best)
            if temperature:
                cumulative = (scores / temperature).softmax(dim=-1).cumsum(dim=-1)
                drawn = draws[batch, step, None].to(cumulative) * cumulative[:, -1:]
                tokens = torch.searchsorted(cumulative, drawn)[:, 0]
            for own, token in zip(written, tokens.tolist(), strict=True):
                if not own or own[-1] not in ends:
                    own.append(token)
            if step + 1 == new_tokens or all(own[-1] in ends for own in written):
                break
            decoder.advance(tokens)
        return zip(batch, written, strict=True)

    def work(budget: int) -> list[list[int]]:
        order = sorted(range(len(rows)), key=lambda row: len(rows[row].ids))
        spans = cached_pass.batches([len(rows[row].ids) + new_tokens for row in order], 0, 8 * budget)
        progress = tqdm(list(spans), desc="Generating", unit="batch", delay=2, leave=False)
        written = {row: tokens for span in progress for row, tokens in decode(order[span])}
        return [written[row] for row in range(len(rows))]

    return halving(model, work, batch_tokens) if rows else []
