"""The logit lens: put each layer's residual stream through the final norm and the unembedding.

(1) logits_l = W_U norm(x_l), where x_l is block l's input, and the last x is the last block's output
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Unpack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from workbench import plots
from workbench.checks import check_count
from workbench.data import Prompt, Shorthand
from workbench.data.judge import Judge
from workbench.hooks import Intervention, residual_site
from workbench.locate.patching import margin
from workbench.locate.prompt_pairs import Answers, Asked, Prompts
from workbench.model.classes import Model, logits
from workbench.model.tokens import tokenizer_of
from workbench.passes.run import check_finite, check_variants, states
from workbench.plots.reading import lens_by_layer
from workbench.result import Result

RUNS = ("Base", "Steered")


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(Result):
    """What the model would answer at each block's input, and last of all what it does answer."""

    margins: Float[Tensor, "run prompt layer"]
    """logit(first answer) - logit(second), for the base model and then under any intervention."""
    tokens: pd.DataFrame
    """The likeliest next tokens: `run`, `prompt` (its number), `layer`, `rank`, `token`, `probability`."""
    answers: list[list[str]]
    """Each prompt's two answers."""
    provenance: dict[str, Any]
    """The model and the settings."""
    _: KW_ONLY
    prompt: Prompt | None = None
    """The prompts' format."""

    @property
    def margin(self) -> Float[Tensor, " layer"]:
        """The base model's mean margin. It has one more entry than the model has blocks."""
        return self.margins[0].mean(dim=0)

    @property
    def steered(self) -> Float[Tensor, " layer"] | None:
        """The same under the intervention, if there was one."""
        return self.margins[1].mean(dim=0) if len(self.margins) > 1 else None

    def figure(self, prompt: int = 0) -> plots.Figure:
        """The mean margin by layer, beside one prompt's likeliest tokens.

        Args:
            prompt: that prompt's number.
        """
        check_count("prompt", prompt, least=0, most=len(self.answers) - 1)
        return lens_by_layer(self.to_frame(), self.tokens[self.tokens["prompt"] == prompt])

    def to_frame(self) -> pd.DataFrame:
        """The mean `margin` of each `run` and `layer`, and the first prompt's likeliest `token`."""
        first = self.tokens.query("prompt == 0 and rank == 1")[["run", "layer", "token"]]
        return first.assign(margin=self.margins.mean(dim=1).flatten().tolist()).reset_index(drop=True)

    def describe(self) -> str:
        steered = "" if self.steered is None else f", steered {self.steered[-1]:+.3g}"
        layer = int(self.margin.diff().abs().argmax())
        most = f"block {layer} moves it most, by {self.margin.diff()[layer]:+.3g}"
        return f"final margin {self.margin[-1]:+.3g} logits{steered}; {most}"


@torch.no_grad()
def logit_lens(
    model: Model,
    prompts: Prompts,
    *,
    answers: Answers | None = None,
    judge: Judge | None = None,
    intervention: Intervention | None = None,
    top: int = 3,
    prompt: Prompt | None = None,
    **shorthand: Unpack[Shorthand],
) -> LogitLens:
    """The margin and the likeliest next tokens at each layer, at the prompts' last token.

    Args:
        model: a TransformerLens model.
        prompts: texts or conversations, of any lengths, that end where the answer comes.
        answers: two tokens, as words such as `(" Yes", " No")` or as ids; or one such pair for each prompt.
            By default they are the base model's likeliest next token and its runner-up.
        judge: take the prompts as statements, put them in this judge's prompt, and use its two answers.
        intervention: also read the model under this, from its start on.
        top: how many tokens are kept at each layer.
        prompt: the prompts' format.
        **shorthand: `primer=`, `chat=` or `system=`, which set those fields of `prompt`.
    """
    asked = Asked(model, prompts, answers, judge, Prompt.of(prompt, **shorthand))
    check_count("top", top, most=model.cfg.d_vocab)
    decode = tokenizer_of(model).decode
    variants = check_variants(model, [None, *[intervention] * (intervention is not None)], asked.prompt.chat)
    sites = [residual_site(layer) for layer in range(model.cfg.n_layers)]
    pairs = {} if asked.answers is None else dict(enumerate(asked.answers.tolist()))
    margins, table = [], []
    for run, (final, seen) in zip(RUNS, states(model, asked.rows, variants, sites), strict=False):
        for number, last in enumerate(final):
            earlier = torch.stack([seen[site][number].to(last.device) for site in sites])
            scores = check_finite(torch.cat([logits(model, earlier), logits(model, last[None])]))
            pair = pairs.setdefault(number, scores[-1].topk(2).indices.tolist())
            margins.append(margin(scores, torch.tensor([pair] * len(scores), device=scores.device)))
            chances, tokens = (each.tolist() for each in scores.softmax(dim=-1).topk(int(top)))
            table += [
                (run, number, layer, rank + 1, decode([own[rank]]), chances[layer][rank])
                for layer, own in enumerate(tokens)
                for rank in range(top)
            ]
    return LogitLens(
        torch.stack(margins).unflatten(0, (len(variants), -1)),
        pd.DataFrame(table, columns=["run", "prompt", "layer", "rank", "token", "probability"]),
        [[decode([token]) for token in pair] for pair in pairs.values()],
        asked.record(),
        prompt=asked.prompt,
    )
