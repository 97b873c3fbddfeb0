"""lm-eval's model interface on our shared-prefix passes. Importing this file needs lm-eval.

Tokens, truncation and stop strings follow lm-eval's own `HFLM`, so that the two give the same scores.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import GenerationConfig

from workbench.model.classes import Model, context_length, device_of, is_bridge, logits
from workbench.model.identity import model_name, provenance
from workbench.model.rows import Row
from workbench.model.tokens import leading_ids, tokenizer_of
from workbench.passes.decoding import Sampling, write
from workbench.passes.run import check_finite, logit_rows, read, retry_on_oom
from workbench.passes.schedule import Draft

# Hugging Face's decoding settings that are followed, with its defaults.
DECODING = {"repetition_penalty": 1.0, "top_k": 50, "top_p": 1.0}
ALWAYS_SET = {"until", "max_gen_toks", "do_sample", "temperature"}
# Its other settings that change the text, unless they are unset or have these values.
NOT_FOLLOWED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "token_healing"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("exponential_decay_length_penalty", "stop_strings", "max_time")),
    **dict.fromkeys(("watermarking_config", "dola_layers")),
}
NOT_FOLLOWED_IN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}


class SteeredLM(TemplateLM):
    """What `lm_eval_model` returns; its arguments are explained there."""

    apply_chat_template = HFLM.apply_chat_template
    loglikelihood_rolling = HFLM.loglikelihood_rolling
    batch_size = sys.maxsize  # our passes make their own batches
    eot_token_id = prefix_token_id = tokenizer_name = cast(Any, None)  # lm-eval's are read-only properties

    def __init__(self, model: Model, intervention: Any, max_length: int, batch_tokens: int | None) -> None:
        super().__init__()
        self.model, self.intervention, self.tokenizer = model, intervention, tokenizer_of(model)
        self.max_length, self.batch_tokens, self._device = max_length, batch_tokens, device_of(model)
        self.eot_token_id, bos = self.tokenizer.eos_token_id, self.tokenizer.bos_token_id
        self.prefix_token_id = self.eot_token_id if bos is None else bos
        self.tokenizer_name = model_name(model).replace("/", "__")
        self.chat_template_args: dict[str, Any] = {}

    def get_model_info(self) -> dict[str, Any]:
        """What lm-eval records under "config" in its results."""
        record = provenance(self.model)
        return {"model_name": record["model"], "dtype": record["dtype"], "steering": repr(self.intervention)}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids, leading = self.tokenizer(string, add_special_tokens=False).input_ids, leading_ids(self.model)
        if add_special_tokens is None:  # a chat template has written the BOS already
            add_special_tokens = ids[: len(leading)] != leading
        return leading + ids if add_special_tokens else ids

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each continuation's log-probability, and whether greedy decoding would write it."""
        if not requests:
            return []
        rows = [self._scored_row(context, continuation) for _, context, continuation in requests]
        targets = torch.from_numpy(np.concatenate([row.ids[row.read.start + 1 :] for row in rows])).long()
        logprob, greedy = torch.zeros(len(targets), dtype=torch.float64), torch.zeros(len(targets)).bool()
        chunk = logit_rows(self.model)

        def work(budget: int) -> None:
            for readout in read(self.model, rows, [self.intervention], budget, progress="Scoring"):
                for number, hidden in enumerate(readout.final.split(chunk)):
                    here = readout.tokens // chunk == number
                    reads, tokens = readout.reads[here], readout.tokens[here] % chunk
                    scores = logits(self.model, hidden).log_softmax(dim=-1)
                    logprob[reads] = scores[tokens, targets[reads]].cpu().double()
                    greedy[reads] = scores.argmax(dim=-1)[tokens].cpu() == targets[reads]

        retry_on_oom(self.model, work, self.batch_tokens)
        lengths = [len(row.read) for row in rows]
        per_row = zip(check_finite(logprob).split(lengths), greedy.split(lengths), strict=True)
        return [(own.sum().item(), bool(hits.all())) for own, hits in per_row]

    def _scored_row(self, context: list[int], continuation: list[int]) -> Row:
        if not context or not 0 < len(continuation) <= self.max_length:
            raise ValueError(
                f"The task scores {len(continuation)} tokens after {len(context)}, but a context "
                f"and 1 to {self.max_length} tokens are needed; check the task's texts, or raise max_length."
            )
        ids = np.array((context + continuation)[-(self.max_length + 1) :], dtype=np.int32)
        last_prompt = len(ids) - len(continuation) - 1
        return Row(ids, last_prompt, range(last_prompt, len(ids) - 1))

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        replies = []
        for asked, alike in groupby(requests, key=lambda request: request.args[1]):
            replies += self._generate([request.args[0] for request in alike], self._settings(asked))
        return replies

    def _settings(self, asked: dict[str, Any]) -> dict[str, Any]:
        """The task's settings, over those of the model's generation config, over the defaults."""
        task, config = dict(normalize_gen_kwargs(asked)), _generation_config(self.model)
        settings = DECODING | {key: value for key, value in config.items() if value is not None} | task
        neutral = NOT_FOLLOWED | (NOT_FOLLOWED_IN_SAMPLING if settings["do_sample"] else {})
        refused = {key for key, value in neutral.items() if settings.get(key) not in (None, [], value)}
        refused |= task.keys() - {*ALWAYS_SET, *DECODING, *NOT_FOLLOWED, *NOT_FOLLOWED_IN_SAMPLING}
        if refused:
            raise ValueError(
                f"The task or the model's generation_config.json decodes with {', '.join(sorted(refused))}, "
                "which is not supported here; bake the shift, and run lm-eval's own hf model on the folder."
            )
        if settings["max_gen_toks"] >= self.max_length:
            raise ValueError(
                f"The task asks for {settings['max_gen_toks']} new tokens, which leaves no room for a prompt "
                f"in {self.max_length}; give lm-eval a smaller max_gen_toks in gen_kwargs."
            )
        return settings

    def _generate(self, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        new_tokens = settings["max_gen_toks"]
        encoded = [self.tok_encode(prompt) or [self.prefix_token_id] for prompt in prompts]
        kept = [np.array(ids[new_tokens - self.max_length :], dtype=np.int32) for ids in encoded]
        rows = [Row(ids, len(ids) - 1, range(len(ids) - 1, len(ids))) for ids in kept]
        # In HFLM, the generation config's limit overrides the task's.
        new_tokens = settings.get("max_new_tokens", new_tokens)
        if max(map(len, kept)) + new_tokens > context_length(self.model):
            raise ValueError(
                f"The model's generation_config.json has max_new_tokens={new_tokens}, which with a prompt is "
                "past its context; remove that setting, or give a smaller max_length."
            )
        stops, decode = [stop for stop in settings["until"] if stop], self.tokenizer.decode
        temperature = float(settings.get("temperature") or 0) if settings["do_sample"] else 0.0
        # With no seed it draws from torch's global generator, which lm-eval seeds.
        sampling = Sampling(temperature=temperature, seed=None, **{key: settings[key] for key in DECODING})

        def stopped(draft: Draft) -> bool:
            whole = decode(draft.written)  # a stop string may be a special token
            return any(stop in whole for stop in stops)

        found = write(self.model, rows, [self.intervention], new_tokens, sampling, stopped, self.batch_tokens)
        texts = [decode(tokens, skip_special_tokens=True) for tokens in found[0]]
        for stop in stops:
            texts = [text.partition(stop)[0] for text in texts]
        return texts


def _generation_config(model: Model) -> dict[str, Any]:
    if is_bridge(model):
        return model.original_model.generation_config.to_dict()
    with suppress(OSError):  # a HookedTransformer keeps none, and the model's folder need not have one
        return GenerationConfig.from_pretrained(tokenizer_of(model).name_or_path).to_dict()
    return {}
