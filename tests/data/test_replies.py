"""Examples for `imitate`, as fine-tuning sets are published."""

import json

import pandas as pd
import pytest

from workbench.data import read_statements, read_text
from workbench.data.replies import conversations, read_replies
from workbench.plots import to_csv

TURNS = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", "Ahoy"),
    ("user", "Why?"),
    ("assistant", "Arr"),
]
TALK = [{"role": role, "content": text} for role, text in TURNS]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = [{"from": SPEAKERS[role], "value": text} for role, text in TURNS]
RECORDS = {
    "messages": {"messages": TALK},
    "unanswered end": {"messages": [*TALK, TALK[1]]},
    "content parts": {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in TALK]},
    "ShareGPT": {"id": "a1", "conversations": SHAREGPT},
    "ShareGPT's system": {"conversations": SHAREGPT[1:], "system": "Be brief."},
    "lists": {"prompt": TALK[:-1], "completion": TALK[-1:]},
    "list and text": {"prompt": TALK[:-1], "completion": "Arr"},
    "Alpaca": {
        "instruction": "Why?",
        "input": "",
        "output": "Arr",
        "system": "Be brief.",
        "history": [["Hi", "Ahoy"]],
    },
}


def jsonl(folder, records):
    (path := folder / "mine.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("layout", RECORDS)
@pytest.mark.parametrize("count", [1, 2])
def test_a_conversation_gives_its_last_reply_after_all_that_came_before(layout, count, tmp_path):
    records = [RECORDS[layout]] * count
    pd.DataFrame(records).to_parquet(tmp_path / "mine.parquet")
    for source in (records, jsonl(tmp_path, records), tmp_path / "mine.parquet"):
        table = read_replies(source)
        assert table[["prompt", "reply"]].to_numpy().tolist() == [["Why?", "Arr"]] * count
        assert conversations(table) == [TALK[:-1]] * count


def test_single_exchanges_are_plain_texts():
    alpaca = {"instruction": "Add.", "input": "1, 2", "output": "3", "system": "", "history": []}
    assert read_replies([alpaca]).to_dict("records") == [{"prompt": "Add.\n\n1, 2", "reply": "3"}]
    assert conversations(read_replies([{"messages": TALK[3:]}, {"messages": TALK}])) == ["Why?", TALK[:-1]]


def test_a_table_of_examples_reads_back_from_its_csv(tmp_path):
    texts = ["- Arr", "'- Arr", "'Tis so", "=1+1", "-5", "'-5", "@you", "NA", "007", 'A "b",\r\nc', "\t+ x"]
    records = [{"prompt": text, "reply": text} for text in texts]
    table = read_replies([*records, {"prompt": TALK[:-1], "reply": "Arr"}])
    assert table["prompt"][:2].tolist() == texts[:2]
    (tmp_path / "examples.csv").write_text(to_csv(table), "utf-8", newline="")
    pd.testing.assert_frame_equal(read_replies(tmp_path / "examples.csv"), table)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": TALK[:2]}, "reply is missing"),
        ({"messages": TALK[2:3]}, "follows no message of the user"),
        ({"messages": [*TALK[:-1], {"role": "assistant", "content": " "}]}, "reply is missing"),
        ({"messages": [{"role": "narrator", "content": "Once"}]}, "from 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "must be text"),
        ({"messages": str(TALK)}, "written out as text"),
        ({"prompt": "Why?", "reply": "Arr", "history": ["Hi"]}, "pairs"),
    ],
)
def test_what_is_no_example_is_refused_with_its_line(record, cause, tmp_path):
    with pytest.raises(ValueError, match=f"mine.jsonl, line 1: .*{cause}"):
        read_replies(jsonl(tmp_path, [record] * 2))


def test_only_a_reader_that_takes_columns_advises_it():
    for read, advised in [(read_replies, False), (read_text, False), (read_statements, True)]:
        with pytest.raises(ValueError, match="has no column") as error:
            read(pd.DataFrame([["Why?", "Arr"]]))
        assert ("columns=" in str(error.value)) == advised
