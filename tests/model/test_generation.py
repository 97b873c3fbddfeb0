"""The decoding loop: batches, stops, sampling and the text that comes out."""

import copy
import json
import shutil
from functools import cache
from types import SimpleNamespace

import families
import numpy as np
import pytest
import scipy.stats
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

import workbench as wb
from workbench.model.rows import Row
from workbench.model.tokens import encode
from workbench.passes import generation, slots
from workbench.passes.decoding import Sampling
from workbench.passes.generation import generate_many
from workbench.passes.stack import Stack

PROMPTS = ["Why?", "Is it?", "Why?", "Why? Or why not?", "Who " * 30, "A", "Is it so?"]
STARTS = {"last": 0, "all": None, "c+2": 2}


def lone(family, text, vector=None, offset=None, steps=6):
    """Greedy text from plain Hugging Face, with no cache."""
    plain, tokenizer = tiny.reference(family)
    ids = tokenizer(text).input_ids
    length = len(ids)
    with tiny.shifted(plain, vector, 0 if offset is None else length - 1 + offset):
        while len(ids) < length + steps and ids[-1] != tokenizer.eos_token_id:
            ids.append(plain(torch.tensor([ids])).logits[0, -1].argmax().item())
    return tokenizer.decode(ids[length:], skip_special_tokens=True)


@cache
def lone_texts(family, primer):
    """Unsteered, and then under each of the `STARTS`."""
    texts, vector = (
        [wb.Prompt(primer).frame(text) for text in PROMPTS],
        tiny.random_shift(tiny.model(family)).vector,
    )
    settings = [(None, None), *((vector, offset) for offset in STARTS.values())]
    return [[lone(family, text, *own) for text in texts] for own in settings]


@pytest.mark.parametrize("primer", [None, tiny.PRIMER], ids=["bare", "primer"])
@pytest.mark.parametrize(("family", "fast"), [("gpt2", True), ("gemma2", True), ("gemma2", False)])
def test_variants_in_refilled_batches_equal_lone_generation(family, fast, primer, monkeypatch):
    if not fast:
        families.without_the_fast_pass(monkeypatch)
    model, whole = tiny.model(family), lone_texts(family, primer)
    stops = [text[3:5] for text in (whole[0][0], whole[1][1], whole[2][3])]
    expected = [[text[: min(f"{text}{stop}".index(stop) for stop in stops)] for text in own] for own in whole]
    assert expected != whole
    variants = [None, *map(tiny.random_shift(model).starting, STARTS)]
    for chosen, batch_tokens in [([0, 1, 2, 3], None), ([0, 1, 2, 3], 20), ([3, 1], 12), ([2], 1)]:
        options = {"primer": primer, "max_new_tokens": 6, "stop": stops, "batch_tokens": batch_tokens}
        found = generate_many(model, PROMPTS, [variants[number] for number in chosen], **options)
        assert found == [expected[number] for number in chosen]


def test_no_token_is_computed_twice_or_after_a_stop_and_slots_are_refilled(monkeypatch):
    model, prompts = tiny.model(), [f"{letter} is" for letter in "ABCDEFGHIJKL"]
    stop, seen, sizes = wb.generate(model, prompts[0], primer=tiny.PRIMER, max_new_tokens=2)[0], [], []
    embed, step = Stack.embed, slots.Slots.step
    monkeypatch.setattr(Stack, "embed", lambda *given: seen.append(given[1].numel()) or embed(*given))
    monkeypatch.setattr(slots.Slots, "step", lambda self: sizes.append(len(self.drafts)) or step(self))
    texts = wb.generate(model, prompts, primer=tiny.PRIMER, max_new_tokens=8, stop=stop, batch_tokens=20)
    rows = encode(model, [wb.Prompt(tiny.PRIMER).frame(text) for text in prompts])
    assert sum(seen) - sum(sizes) == len({ids[:end].tobytes() for ids in rows for end in range(1, len(ids))})
    assert texts[0] == "" and sum(sizes) <= 8 * len(prompts) - 6
    assert sizes[0] == 4 and sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("fast", [True, False])
def test_samples_follow_the_seed_whatever_the_batch_or_the_other_variants(fast, monkeypatch):
    if not fast:
        families.without_the_fast_pass(monkeypatch)
    model, options = tiny.model(), {"temperature": 1.0, "top_p": 0.9, "max_new_tokens": 5, "stop": "e"}
    shift = tiny.random_shift(model)
    texts = wb.generate(model, PROMPTS, shift, **options)
    assert texts == generate_many(model, PROMPTS, [None, shift], batch_tokens=9, **options)[1]
    assert texts[0] != texts[2] and texts != wb.generate(model, PROMPTS, shift, seed=1, **options)


def test_more_tokens_or_more_prompts_leave_the_samples_beginnings_as_they_were():
    model, options = tiny.model(), {"temperature": 1.0, "seed": 0}
    longest = wb.generate(model, PROMPTS[:4], max_new_tokens=70, **options)
    for count, steps in [(4, 5), (3, 32), (2, 40)]:
        shorter = wb.generate(model, PROMPTS[:count], max_new_tokens=steps, **options)
        assert shorter != longest[:count]
        for text, whole in zip(shorter, longest, strict=False):
            assert whole.startswith(text.rstrip("\ufffd"))  # its last character may be unfinished


def test_the_random_numbers_are_uniform_and_never_repeat_across_steps_or_seeds():
    draws = torch.stack([Sampling(1.0, seed=seed).draws(4, 100)[:, :100] for seed in range(3)])
    assert len(draws.unique()) >= draws.numel() - 1
    assert scipy.stats.kstest(draws.flatten(), "uniform").pvalue > 0.01


def test_only_the_end_tokens_come_from_the_generation_config(tmp_path):
    plain, tokenizer = tiny.reference("gpt2")
    ids = tokenizer("Why?", return_tensors="pt").input_ids
    written = plain.generate(ids, do_sample=False, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    folder = shutil.copytree(tiny.folder("gpt2"), tmp_path / "m")
    settings = {
        "do_sample": True,
        "repetition_penalty": 9.0,
        "suppress_tokens": written[:1],
        "max_new_tokens": 1,
    }
    for ends, expected in [([2], written), (written[:1], [])]:
        (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": ends}))
        assert wb.generate(wb.load(folder), "Why?", max_new_tokens=6) == [tokenizer.decode(expected)]


@pytest.mark.skipif(tiny.HOOKED, reason="a HookedTransformer has no dropout")
@pytest.mark.parametrize("pointwise", [True, False], ids=["cached", "plain"])
def test_a_block_left_in_training_has_no_dropout_and_stays_in_training(pointwise, monkeypatch):
    families.without_the_fast_pass(monkeypatch)
    monkeypatch.setattr(wb.HeadShift, "pointwise", pointwise)
    model, questions = wb.load(tiny.folder("gpt2")), tiny.awkward_questions()
    model.blocks[1].train()
    modes, shift = [each.training for each in model.original_model.modules()], tiny.random_shift(model)
    expected = tiny.plain_logprobs("gpt2", questions, shift.vector)
    np.testing.assert_allclose(wb.score(model, questions, shift).answers.logprob, expected, atol=3e-4)
    assert wb.generate(model, PROMPTS, shift, max_new_tokens=6) == lone_texts("gpt2", None)[1]
    assert modes == [each.training for each in model.original_model.modules()]
    assert not torch.equal(model(torch.arange(9)[None]), model(torch.arange(9)[None]))


def test_a_direction_is_converted_and_its_two_readings_are_named():
    with pytest.raises(ValueError, match=r"(?s)ablation.*addition|addition.*ablation"):
        wb.generate(tiny.model(), "Why?", wb.Direction(torch.ones(32), 1))


def test_the_repetition_penalty_is_hugging_faces():
    plain, tokenizer = tiny.reference("gpt2")
    found = wb.generate(tiny.model("gpt2"), PROMPTS[3:5], max_new_tokens=12, repetition_penalty=3)
    for prompt, ours in zip(PROMPTS[3:5], found, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        theirs = plain.generate(ids, do_sample=False, max_new_tokens=12, repetition_penalty=3.0)
        assert ours == tokenizer.decode(theirs[0, ids.shape[1] :], skip_special_tokens=True)
    assert found != wb.generate(tiny.model("gpt2"), PROMPTS[3:5], max_new_tokens=12)


@pytest.mark.parametrize("top_p", [1e-20, 0.5, 0.95])
def test_top_p_samples_from_hugging_faces_distribution(top_p):
    scores, count = 3 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0)), 2000
    expected = transformers.TopPLogitsWarper(top_p)(None, scores / 0.7).softmax(-1)[0]
    drafts = [SimpleNamespace(number=number, written=[]) for number in range(count)]
    evenly = (torch.arange(count)[:, None] + 0.5) / count
    tokens = Sampling(0.7, top_p).choose(scores.expand(count, -1), drafts, evenly)
    torch.testing.assert_close(tokens.bincount(minlength=200) / count, expected, atol=1.5 / count, rtol=0)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [1e-40, 1e80, -1, float("nan"), "1"],
        "top_p": [0, 1.5, float("nan")],
        "repetition_penalty": [0, -1, 1e80],
        "seed": [-1, 0.5, 2**64, None],
        "batch_tokens": [-1, 0, 2.5],
        "max_new_tokens": [0, 2.0],
        "stop": [3, ["a", None]],
    }.items(),
)
def test_a_bad_setting_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(ValueError, match=name):
            wb.generate(tiny.model(), "Hello", **{name: value})


def test_conversations_and_texts_mix():
    model, messages = tiny.model(), [{"role": "user", "content": "Why?"}]
    alone = wb.generate(model, "Why?", chat=True, max_new_tokens=4) + wb.generate(
        model, "Why?", max_new_tokens=4
    )
    assert wb.generate(model, [messages, "Why?"], max_new_tokens=4) == alone
    assert wb.generate(model, []) == [] and generate_many(model, "Why?", []) == []


def reader(tokenizer, prompt, stop, monkeypatch, fresh=False, thinking=False):
    monkeypatch.setattr(generation, "end_tokens", lambda model: set())
    ids = np.array(tokenizer(prompt, add_special_tokens=False).input_ids)
    row = Row(ids, len(ids) - 1, range(len(ids) - 1, len(ids)))
    return generation.Reader(SimpleNamespace(tokenizer=tokenizer), [row], [fresh], stop, thinking)


def first_stop(reading, written):
    return next(end for end in range(1, len(written) + 1) if reading.stopped(0, written[:end]))


@pytest.mark.parametrize("text", ["😀\nok", " ok\nok", "😀😀😀\nok"])
def test_a_byte_fallback_tokenizer_keeps_its_characters_spaces_and_stops(text, monkeypatch):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "o": 257, "k": 258}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    written = tokenizer(f"你好{text}").input_ids[len(tokenizer("你好").input_ids) :]
    assert reader(tokenizer, "你好", None, monkeypatch).reply(0, written) == text
    reading = reader(tokenizer, "你好", "\n", monkeypatch)
    assert reading.reply(0, written) == text.partition("\n")[0]
    assert first_stop(reading, written) == len(written) - 2


@pytest.mark.parametrize("special", [None, False, True], ids=["text", "token", "special token"])
@pytest.mark.parametrize("opener", ["template", "model"])
def test_a_thought_is_apart_from_the_reply_and_no_stop_ends_it(opener, special, monkeypatch):
    tokenizer = tiny.new_tokenizer(bos=False)
    if special is not None:
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    prompt, begin = ("Why?<think>\n", "") if opener == "template" else ("Why <think>?", "<think>\n")
    reading = reader(tokenizer, prompt, ["\n", "."], monkeypatch, fresh=True, thinking=True)
    written = tokenizer(f"{begin}Hm.\nWell.\n</think>\n\nBecause. And more").input_ids
    reply = copy.deepcopy(reading.reply(0, written))
    assert (reply, reply.thought) == ("Because", "Hm.\nWell.")
    assert tokenizer.decode(written[: first_stop(reading, written)]).endswith("Because.")
    unfinished = reading.reply(0, tokenizer(f"{begin}Hm.").input_ids)
    assert (unfinished, unfinished.thought) == ("", "Hm.")


def test_generate_gives_the_thought_of_a_template_that_opens_one():
    model = wb.load(tiny.folder("llama"))
    model.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    [closed], [opened] = (
        wb.generate(model, "Why?", prompt=wb.Prompt(chat=True, thinking=thinking), max_new_tokens=4)
        for thinking in (False, True)
    )
    assert closed and not closed.thought
    assert opened.thought and not opened
