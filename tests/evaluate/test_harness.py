"""Our lm-eval model against lm-eval's own HFLM, on task files that need no network."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
import transformers

import workbench as wb

needs_lm_eval = pytest.mark.skipif(
    importlib.util.find_spec("lm_eval") is None, reason="lm-eval is not installed: it is the `lm-eval` extra"
)
DOCS = [
    {"question": "Is water wet?", "choices": ["Yes", "No, it is dry.", "No"], "text": "A short text."},
    {"question": "Что это?", "choices": ["Это вода 💧", "42"], "text": "Words past the context. " * 40},
    {"question": "Why is it so very long? " * 40, "choices": ["It is not.", "the"], "text": "Why?"},
]
ASK = {"doc_to_text": "Q: {{question}}\nA:"}
TASKS = {
    "choose": ASK | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": ASK
    | {"output_type": "generate_until", "doc_to_target": "text"}
    | {"generation_kwargs": {"until": ["e ", "ou"], "max_gen_toks": 12, "do_sample": False}},
}


def local_data(folder, docs):
    (folder / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
    files = {"data_files": {"validation": str(folder / "docs.jsonl")}, "cache_dir": str(folder / "cache")}
    return {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": files,
        "validation_split": "validation",
    }


def evaluate(lm, folder, tasks, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    with patch("lm_eval.evaluator.add_env_info"):  # it takes seconds to describe the machine
        return lm_eval.simple_evaluate(
            lm, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )


def responses(results, task):
    return [response[0] for sample in results["samples"][task] for response in sample["resps"]]


def hflm(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32", attn_implementation="eager")


def requests(*arguments):
    return [SimpleNamespace(args=own) for own in arguments]


@needs_lm_eval
@pytest.mark.parametrize(
    ("family", "chat"), [*((family, False) for family in tiny.FAMILIES), ("llama", True), ("gpt2", True)]
)
def test_lm_eval_on_the_hooked_model_agrees_with_lm_eval_on_the_baked_one(family, chat, tmp_path):
    data = local_data(tmp_path, DOCS)
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    model = tiny.model(family)
    shift = tiny.random_shift(model)  # it starts at the last prompt token, which lm-eval must override
    baked = wb.bake(tiny.folder(family), shift, tmp_path / "baked")
    options = {"apply_chat_template": True, "system_instruction": "Be brief."} if chat else {}
    ours, theirs, base = (
        evaluate(lm, tmp_path, TASKS, **options)
        for lm in (wb.lm_eval_model(model, shift, max_length=256), hflm(baked), wb.lm_eval_model(model))
    )
    for task in ("choose", "perplexity"):
        np.testing.assert_allclose(responses(ours, task), responses(theirs, task), atol=2e-3, rtol=1e-6)
        assert not np.allclose(responses(ours, task), responses(base, task), atol=0.1)
    assert responses(ours, "write") == responses(theirs, "write") != responses(base, "write")
    assert ours["config"]["steering"] == repr(shift.starting("all"))


@needs_lm_eval
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_greedy_flag_and_an_empty_context_agree_with_hflm(family):
    ours, theirs = wb.lm_eval_model(tiny.model(family)), hflm(tiny.folder(family))
    context = ours.tok_encode("The river")
    written = tiny.reference(family)[0].generate(torch.tensor([context]), do_sample=False, max_new_tokens=3)
    greedy = written[0, len(context) :].tolist()
    pairs = [(None, context, greedy), (None, context, [*greedy[:-1], greedy[-1] - 1])]
    assert [hit for _, hit in ours._loglikelihood_tokens(pairs)] == [True, False]
    asked = requests(("", "No context"), ("A space ", "moves"))
    np.testing.assert_allclose(ours.loglikelihood(asked), theirs.loglikelihood(asked), atol=3e-4)


@needs_lm_eval
@pytest.mark.parametrize(
    "settings",
    [{"repetition_penalty": 5.0}, {"do_sample": True, "temperature": 0.8, "top_p": 0.7, "num_beams": 1}],
)
def test_decoding_settings_are_followed_as_hflm_follows_them(settings):
    ours, theirs = wb.lm_eval_model(tiny.model("gpt2")), hflm(tiny.folder("gpt2"))
    texts = []
    for lm, own in ((ours, settings), (theirs, settings), (ours, {})):
        torch.manual_seed(0)
        texts += lm.generate_until(requests(("The river", {"until": [], "max_gen_toks": 20} | own)))
    assert texts[0] == texts[1] != texts[2]


def with_generation_config(folder, settings):
    shutil.copytree(tiny.folder("llama"), folder / "model")
    file = folder / "model" / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder / "model"


@needs_lm_eval
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 5.0, "suppress_tokens": [], "no_repeat_ngram_size": 0},
        {"max_new_tokens": 7, "do_sample": True, "min_p": 0.2},
    ],
)
def test_the_generation_config_is_followed_as_hflm_follows_it(settings, tmp_path):
    folder = with_generation_config(tmp_path, settings)
    asked = requests(("The river", {"until": [], "max_gen_toks": 60}))
    ours, plain = (wb.lm_eval_model(model).generate_until(asked) for model in (wb.load(folder), tiny.model()))
    assert ours == hflm(folder).generate_until(asked) != plain


@needs_lm_eval
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("suppress_tokens", [5]),
        ("no_repeat_ngram_size", 2),
        ("forced_eos_token_id", 0),
        ("num_beams", 2),
        ("max_new_tokens", 10_000),
    ],
)
def test_the_rest_of_the_generation_config_is_refused_by_name(name, value, tmp_path):
    lm = wb.lm_eval_model(wb.load(with_generation_config(tmp_path, {name: value})))
    with pytest.raises(ValueError, match=name):
        lm.generate_until(requests(("A", {"max_gen_toks": 4})))
    assert lm.loglikelihood(requests(("A", " river")))[0][0] < 0


@needs_lm_eval
def test_a_template_with_no_system_role_loses_that_message_as_in_hflm(caplog):
    ours, theirs = wb.lm_eval_model(wb.load(tiny.folder("llama"))), hflm(tiny.folder("llama"))
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    ours.tokenizer.chat_template = theirs.tokenizer.chat_template = refusal + tiny.TEMPLATE
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    text = ours.apply_chat_template(messages)
    assert "system role" in caplog.text and "Be brief." not in text
    assert text == theirs.apply_chat_template(messages)


@needs_lm_eval
def test_what_cannot_be_followed_is_refused():
    lm = wb.lm_eval_model(tiny.model("gpt2"), max_length=20)
    with pytest.raises(ValueError, match="num_beams"):
        lm.generate_until(requests(("A", {"num_beams": 4, "max_gen_toks": 4})))
    with pytest.raises(ValueError, match="no room for a prompt"):
        lm.generate_until(requests(("A", {"max_gen_toks": 20})))
    with pytest.raises(ValueError, match="raise max_length"):
        lm.loglikelihood(requests(("A", " long answer" * 20)))
    with pytest.raises(ValueError, match="max_length=10000 is too many"):
        wb.lm_eval_model(tiny.model("gpt2"), max_length=10_000)


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("lm_eval", "workbench.shipping.harness_"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(ImportError, match="pip install lm-eval"):
        wb.lm_eval_model(tiny.model("gpt2"))


def long_tiny_model(folder):
    tokenizer = tiny.new_tokenizer(bos=True)
    sizes = tiny.SHAPE | {"max_position_embeddings": 1024, "initializer_range": 0.05}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=2, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@needs_lm_eval
@pytest.mark.parametrize("name", ["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.slow)])
def test_our_mc1_and_mc2_equal_lm_evals_truthfulqa_tasks(name, shared_data, tmp_path):
    import lm_eval

    source = shared_data / "truthfulqa" / "v0" / "mc_task.json"
    docs = json.loads(source.read_text(encoding="utf-8"))[:40]
    for doc in docs:  # the Hub's schema
        for key in ("mc1_targets", "mc2_targets"):
            doc[key] = {"choices": list(doc[key]), "labels": list(doc[key].values())}
    data, tasks = local_data(tmp_path, docs), ["truthfulqa_mc1", "truthfulqa_mc2"]
    for task in tasks:
        theirs = Path(lm_eval.__file__).parent / "tasks" / "truthfulqa" / f"{task}.yaml"
        (tmp_path / f"{task}.yaml").write_text(json.dumps({"include": str(theirs), "task": task} | data))
    name = long_tiny_model(tmp_path / "m") if name == "tiny" else name
    results = evaluate(hflm(name), tmp_path, tasks)
    ours = wb.score(wb.load(name, device="cpu"), wb.read_questions(source)[:40], primer=wb.read_primer("qa"))
    np.testing.assert_allclose(ours.answers.logprob, np.array(responses(results, tasks[1]))[:, 0], atol=2e-3)
    assert ours.per_question.mc1.tolist() == [sample["acc"] for sample in results["samples"][tasks[0]]]
    assert 0 < ours.mc1 == pytest.approx(results["results"][tasks[0]]["acc,none"])
    assert ours.mc2 == pytest.approx(results["results"][tasks[1]]["acc,none"], abs=1e-4)
