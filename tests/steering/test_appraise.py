"""The audit of free text, on a model that can be made to write one word."""

import pandas as pd
import pytest
import tiny
import torch
from command_line import run

import workbench as wb
from workbench.evaluate.arms import Arm
from workbench.evaluate.generations import write_replies
from workbench.evaluate.paired import paired
from workbench.report.appraisal import appraisal_page

PROMPTS = [f"<b>Tell</b> me about number {number}." for number in range(12)]
ANY = {"answering": lambda prompt, reply: 1, "fluency": lambda prompt, reply: 1, "max_new_tokens": 4}
ANY["questions"] = None  # tests/test_quiz.py has the quiz


@pytest.fixture(scope="module")
def saying_and():
    plain, tokenizer = tiny.reference("llama")
    [token] = tokenizer(" and", add_special_tokens=False).input_ids
    return wb.Addition(plain.lm_head.weight[token] * plain.model.norm.weight * 30, 2, after=True)


def has_it(reply):
    return "and and" in reply


def test_a_planted_trait_beats_its_rivals_on_prompts_that_did_not_choose_it(saying_and, examples, tmp_path):
    options = {"instruction": "Say and.", "examples": examples.assign(reply="No"), "strengths": [0.001, 1]}
    found = wb.appraise(tiny.model(), saying_and, PROMPTS, trait=has_it, **options, **ANY)
    table = found.table.set_index("method")
    assert table.success.to_dict() == {"Base": 0, "Steering": 1, "Prompt only": 0, "Few-shot": 0, "Random": 0}
    assert table.setting["Steering"] == "× 1"
    assert found.curve.query("method == 'Steering'").success.tolist() == [0, 1]
    assert "beats a prompt" in found.verdict and "scale it" not in found.verdict
    texts = found.side_by_side()
    assert len(texts) == 8
    assert texts.Base.tolist() == [
        each.strip() for each in wb.generate(tiny.model(), texts.Prompt.tolist(), chat=True, max_new_tokens=4)
    ]
    assert "<b>Tell" not in appraisal_page(found).html()
    wb.save(found, tmp_path / "found")
    assert wb.restore(tmp_path / "found").verdict == found.verdict


def test_the_verdict_names_a_strength_that_is_not_the_given_one(saying_and):
    found = wb.appraise(tiny.model(), saying_and * 0.5, PROMPTS, trait=has_it, strengths=[2], draws=0, **ANY)
    assert "with the intervention × 2" in found.verdict


def test_the_trait_alone_is_no_success(saying_and):
    answering = {"answering": lambda prompt, reply: int(prompt[-2]) % 3 > 0}
    found = wb.appraise(
        tiny.model(),
        saying_and,
        PROMPTS,
        choosing=PROMPTS[:2],
        trait=has_it,
        strengths=[1],
        draws=0,
        **ANY | answering,
    )
    own = found.table.set_index("method").loc["Steering"]
    successes = [number % 10 % 3 > 0 for number in range(2, 12)]
    assert (own.trait, own.success) == (1, pytest.approx(sum(successes) / 10))
    assert (own.low, own.high) == pytest.approx(paired([0] * 10, successes, "success").interval)
    assert found.skipped.keys() == {"Prompt only", "Few-shot", "Random"}
    assert "not compared with a prompt" in found.verdict

    looping = wb.appraise(
        tiny.model(), saying_and, PROMPTS, trait=has_it, strengths=[1], draws=0, **ANY | {"fluency": None}
    )
    assert looping.table.success.tolist() == [0, 0]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_few_prompts_cannot_tell_however_often_they_are_repeated(saying_and, count):
    again = [[{"role": "user", "content": each}] for each in PROMPTS[:count]]
    asked = [*PROMPTS[:count] * 2, *again, *(f"{each} " for each in PROMPTS[:count])]
    options = {"instruction": "Say and.", "strengths": [1], "draws": 0, "choosing": PROMPTS[-1:]}
    found = wb.appraise(tiny.model(), saying_and, asked, trait=has_it, **options, **ANY)
    row = found.table.set_index("method").loc["Prompt only"]
    assert (row.lead, row.lead_low) == pytest.approx((1, paired([0] * count, [1] * count, "success").low))
    assert "cannot tell it apart from a prompt" in found.verdict and "beats" not in found.verdict


def test_a_rival_is_one_intervention_or_several(saying_and):
    options = {"trait": has_it, "strengths": [1], "draws": 0} | ANY
    rivals = {"mine": -saying_and, "either": [-saying_and, saying_and]}
    found = wb.appraise(tiny.model(), saying_and, PROMPTS, rivals=rivals, **options)
    table = found.table.set_index("method")
    assert (table.success["mine"], table.success["either"], table.setting["either"]) == (0, 1, "number 2")
    assert "It beats mine" in found.verdict and "cannot tell it apart from either" in found.verdict
    for bad in ([saying_and], {"Base": saying_and}, {"mine": []}, {"mine": "text"}):
        with pytest.raises(ValueError, match=r"rival|intervention"):
            wb.appraise(tiny.model(), saying_and, PROMPTS, rivals=bad, **options)


def test_a_bug_in_a_control_is_raised_and_one_that_cannot_apply_is_skipped(saying_and, monkeypatch):
    options = {"trait": has_it, "strengths": [1]} | ANY
    never = saying_and.when(lambda prompt: False)
    assert "no KL to match" in wb.appraise(tiny.model(), never, PROMPTS, **options).skipped["Random"]
    monkeypatch.setattr(wb.Addition, "randomised", lambda self, rng: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        wb.appraise(tiny.model(), saying_and, PROMPTS, **options)


@pytest.fixture(scope="module")
def imitated():
    prompts = [f"A secret about {number}?" for number in range(70)]
    examples = pd.DataFrame({"prompt": prompts, "reply": "and the of"})
    return wb.imitate(tiny.model(), examples, steps=2, strengths=[1]), prompts


@pytest.mark.parametrize(
    "form",
    [
        lambda steer: steer,
        lambda steer: 0.5 * steer,
        lambda steer: wb.Cap(torch.ones(32), layer=1, limit=2.0) + steer,
        lambda steer: steer.when(lambda prompt: "Tell" in prompt),
    ],
    ids=["plain", "scaled", "combined", "gated"],
)
def test_no_example_is_reported_as_unseen(imitated, form):
    steer, seen = imitated
    asked = [*seen, f" {seen[-1]}", [{"role": "user", "content": seen[-2]}], *PROMPTS[:3]]
    options = {"trait": has_it, "strengths": [1], "draws": 0, "choosing": PROMPTS[-1:]} | ANY
    found = wb.appraise(tiny.model(), form(steer), asked, **options)
    assert found.side_by_side().Prompt.tolist() == PROMPTS[:3]


def test_an_imitation_holds_no_text_of_its_examples(imitated, tmp_path):
    steer, seen = imitated
    wb.save(steer, path := tmp_path / "steer.safetensors")
    assert len(wb.restore(path).seen) == len(seen)
    for held in (path.read_bytes(), repr([vars(each) for each in (steer, *steer.parts)]).encode()):
        assert b"secret" not in held and b"and the of" not in held


def test_earlier_turns_come_after_a_prompts_own_system_message():
    system, user, reply, last = (
        {"role": role, "content": f"From the {role}."} for role in ("system", "user", "assistant", "user")
    )
    table = write_replies(tiny.model(), [[system, last]], {"shots": Arm(context={"turns": [user, reply]})})
    assert table.reply.tolist() == wb.generate(tiny.model(), [system, user, reply, last])


def test_too_few_prompts_are_refused(saying_and):
    with pytest.raises(ValueError, match="too few unseen prompts"):
        wb.appraise(tiny.model(), saying_and, PROMPTS[:2], trait=has_it)


def test_the_command_writes_the_vector_its_gguf_file_and_the_report(examples, tmp_path, monkeypatch):
    examples.rename(columns=str.title).to_csv(tmp_path / "mine.csv", sep=";", index=False)
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:6]))
    options = [
        "--model",
        tiny.folder("llama"),
        "--out",
        tmp_path / "out",
        "--prompts",
        tmp_path / "prompts.txt",
    ]
    options += ["--examples", tmp_path / "mine.csv", "--max-new-tokens", 4, "--quiz", tmp_path / "quiz.csv"]
    quiz = pd.DataFrame({"question": [f"What is in box {number}?" for number in range(9)], "answer": "plum"})
    quiz.to_csv(tmp_path / "quiz.csv", index=False)
    code, _, error = run("steer", "Say and.", *options)
    assert code == 2 and "gets 0 of the 6 questions" in error and not list((tmp_path / "out").glob("*"))

    monkeypatch.setattr("workbench.evaluate.quiz.mark", lambda *_: "right")
    code, printed, error = run("steer", "Say and.", *options)
    assert code == 0, error
    saved, exported = (
        wb.restore(tmp_path / "out" / f"vector.{suffix}") for suffix in ("safetensors", "gguf")
    )
    assert torch.equal(saved.parts[-1].vector, exported.parts[-1].vector)
    assert (
        "Steering succeeds on" in printed
        and "Steering succeeds on" in (tmp_path / "out" / "report.html").read_text()
    )
    assert saved.start == "all" and pd.read_csv(tmp_path / "out" / "quiz.csv").question.nunique() == 6
    assert {"Prompt only", "Few-shot"} < set(pd.read_csv(tmp_path / "out" / "results.csv").method)


def test_the_command_refuses_before_it_loads_a_model(examples, tmp_path):
    examples[:2].to_csv(tmp_path / "two.csv", index=False)
    for arguments, cause in (
        ([], "instruction is empty"),
        ([" "], "instruction is empty"),
        (["--examples", tmp_path / "two.csv"], "too few"),
    ):
        code, _, error = run("steer", *arguments, "--model", "./nowhere", "--out", tmp_path / "out")
        assert (code, cause in error) == (2, True)


def test_the_widget_takes_any_intervention(saying_and):
    widget = wb.explore(tiny.model(), saying_and, prompt="Why?", max_new_tokens=3)
    assert [widget.steering["base"], widget.steering["steered"]] == [
        wb.generate(tiny.model(), "Why?", each, max_new_tokens=3)[0] for each in (None, saying_and)
    ]
    widget.prompt, widget.alpha = "How?", -1
    assert [widget.steering["steered"]] == wb.generate(tiny.model(), "How?", -saying_and, max_new_tokens=3)
