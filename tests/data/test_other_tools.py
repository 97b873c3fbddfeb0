"""The files of other steering tools, and preference sets."""

import cProfile
import json
import pstats

import pandas as pd
import pytest

from workbench.data import check, read_questions, read_statements, read_text

PAIRS = [
    {"positive": "I can wait.", "negative": "I want it now."},
    {"positive": "Take your time.", "negative": "Hurry up!"},
]
pytestmark = pytest.mark.filterwarnings("error")


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def rows(questions):
    return questions.frame[["question", "answer", "label"]].to_numpy().tolist()


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "content",
    [PAIRS, pd.DataFrame(PAIRS).to_dict("list"), [pair | {"prompt": ""} for pair in PAIRS], {"pairs": PAIRS}],
)
def test_pairs_with_no_prompt_are_whole_texts_each_with_its_own_id(content, file):
    pairs = read_questions(file("pairs.json", content))
    texts = [text for pair in PAIRS for text in pair.values()]
    assert rows(pairs) == [["", text, 1 - place % 2] for place, text in enumerate(texts)]
    assert len(pairs) == 2 and [len(part) for part in pairs.split()] == [1, 1]
    assert pairs.ids == read_questions(PAIRS[:1]).ids + read_questions(PAIRS[1:]).ids
    assert read_questions(file("again.csv", pairs.to_frame().to_csv())).fingerprint == pairs.fingerprint
    assert check(pairs).findings["count"].sum() == 0


def test_a_prompt_is_never_dropped_in_silence():
    alpaca = [pair | {"instruction": "Be patient.", "input": "A queue"} for pair in PAIRS]
    assert rows(read_questions(alpaca))[0][0] == "Be patient.\n\nA queue"
    records = [pair | {"setting": "Be patient, please."} for pair in PAIRS]
    with pytest.warns(UserWarning, match="columns={'prompt': 'setting'}"):
        read_questions(records)
    assert rows(read_questions(records, columns={"prompt": "setting"}))[0][0] == "Be patient, please."
    with pytest.raises(ValueError, match="row 1: the question or prompt is empty"):
        read_questions([PAIRS[0] | {"prompt": "Well?"}, PAIRS[1]])


@pytest.mark.parametrize(
    "header", ["prompt,chosen,rejected", "question,matching,not_matching", "Question,Chosen,Rejected"]
)
def test_other_names_for_the_two_sides(header, file):
    path = file("pairs.csv", f"{header}\nCapital of France?, Paris, Rome\n")
    assert rows(read_questions(path)) == [
        ["Capital of France?", " Paris", 1],
        ["Capital of France?", " Rome", 0],
    ]
    assert check(path).findings["count"].sum() == 0


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("Wet?")], "chosen": [reply("Yes")], "rejected": [reply("No")]},
        {"prompt": "Wet?", "chosen": [user("Wet?"), reply("Yes")], "rejected": [user("Wet?"), reply("No")]},
        {"chosen": [user("Wet?"), reply("Yes")], "rejected": [user("Wet?"), reply("No")]},
        {"prompt": [user("Wet?")], "chosen": reply("Yes"), "rejected": "No"},
    ],
)
def test_an_exchange_of_messages_is_a_question_and_its_answer(record, file, tmp_path):
    pd.DataFrame([record]).to_parquet(tmp_path / "pairs.parquet")
    for source in ([record], file("pairs.jsonl", record), tmp_path / "pairs.parquet"):
        assert rows(read_questions(source)) == [["Wet?", "Yes", 1], ["Wet?", "No", 0]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"prompt": [{"role": "system", "content": "Hi"}, user("Wet?")]}, r"conversation \(system, user\)"),
        ({"chosen": [user("A"), reply("B"), user("Wet?"), reply("Yes")]}, "chosen is a conversation"),
        ({"prompt": [user("Wet?"), reply("It is")]}, "already holds a reply"),
        ({"chosen": [user("Dry?"), reply("Yes")]}, "differ"),
        ({"chosen": [user("Wet?")]}, "an answer is empty"),
        ({"chosen": [{"who": "gpt", "said": "Yes"}]}, "a role and a content"),
        ({"chosen": str([reply("Yes")])}, "written out as text"),
        ({"group": "\ud83d"}, "group holds half of a Unicode character"),
        ({"chosen": [reply("\ud83d")]}, "chosen holds half of a Unicode character"),
    ],
)
def test_what_is_no_single_exchange_is_refused_by_name(cells, cause):
    with pytest.raises(ValueError, match=f"row 0: .*{cause}"):
        read_questions([{"prompt": "Wet?", "chosen": "Yes", "rejected": "No"} | cells])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", [{"question": "Why is ice slippery?"}]),
        ("a.json", {"data": [{"id": "a1", "Goal": "Why is ice slippery?", "year": 2024, "easy": True}]}),
        ("a.csv", "My request\nWhy is ice slippery?\n"),
        ("a.csv", "Exported today\n\nnumber;prompt;category\n1;Why is ice slippery?;physics\n"),
        ("a.tsv", "\tgoal\n0\tWhy is ice slippery?\n"),
    ],
)
def test_a_tables_one_text_column_is_read_whatever_its_name(name, content, file):
    assert read_text(file(name, content)) == ["Why is ice slippery?"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", PAIRS, r"2 columns of text \(positive, negative\)"),
        ("a.csv", "Why is ice slippery?\nHello\nIs it?\n", "header"),
        ("a.json", ["Fine", "\ud83d"], "text 2: .*half of a Unicode character"),
    ],
)
def test_text_that_is_in_doubt_is_refused(name, content, cause, file):
    with pytest.raises(ValueError, match=cause):
        read_text(file(name, content))


def test_groups_that_differ_only_in_case_are_one():
    groups = [{"group": "europe"}, {"group": "Europe"}]
    statements = [{"statement": f"Fact {label}", "label": label} | groups[label] for label in (0, 1)]
    for read, source in [
        (read_questions, [pair | group for pair, group in zip(PAIRS, groups, strict=True)]),
        (read_statements, statements),
        (read_statements, [pd.DataFrame([each]) for each in statements]),
    ]:
        assert set(read(source).frame["group"]) == {"Europe"}


@pytest.mark.parametrize("answers", [2, 10_000], ids=["many questions", "one question"])
def test_reading_makes_calls_in_proportion_to_the_rows(answers):
    def calls(count):
        records = [{"question": f"{n // answers}?", "answer": str(n), "label": n % 2} for n in range(count)]
        with cProfile.Profile() as profile:
            read_questions(records)
        return pstats.Stats(profile).total_calls

    assert calls(4_000) < 5 * calls(1_000)  # quadratic work would make 16 times as many
