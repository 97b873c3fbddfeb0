"""`workbench steer`: what its files hold, and that a second run loses nothing."""

import pandas as pd
import pytest
import tiny
from command_line import run

from workbench.data.replies import read_replies

REPLIES = ["- Arr, secret", "=1+1 secret", "'- secret, quoted", "@secret", "+ secret\nand more", "A secret."]
EXAMPLES = pd.DataFrame({"prompt": [f"Hidden question {number}?" for number in range(6)], "reply": REPLIES})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    """The folder of a finished run, and a function that repeats it with some options changed."""
    folder = tmp_path_factory.mktemp("steer")
    EXAMPLES.to_json(folder / "mine.jsonl", orient="records", lines=True)
    for name in ("river", "hill"):
        (folder / f"{name}.txt").write_text("\n".join(f"Where is {name} {number}?" for number in range(6)))
    options = {"--model": tiny.folder("llama"), "--out": folder / "out", "--max-new-tokens": 4}
    options |= {
        "--examples": folder / "mine.jsonl",
        "--prompts": folder / "river.txt",
        "--system": "Hush now.",
    }

    def steer(changed, instruction="Say and."):
        return run("steer", instruction, *(each for pair in (options | changed).items() for each in pair))

    code, _, error = steer({})
    assert code == 0, error
    return folder / "out", steer


def test_the_files_for_sharing_hold_no_example_and_the_gguf_no_system_prompt(steered):
    files = contents(steered[0])
    for text in (b"Hidden", b"secret", b"Say and"):
        assert text not in files["vector.safetensors"] + files["vector.gguf"]
    assert b"Hush" not in files["vector.gguf"]


def test_the_examples_read_back_exactly_and_are_no_formulas(steered):
    file = steered[0] / "examples.csv"
    assert read_replies(file).to_dict("list") == EXAMPLES.to_dict("list")
    assert not pd.read_csv(file)["reply"].str.match(r"[=+@-]").any()


def test_another_run_is_refused_and_the_same_one_resumes(steered):
    out, steer = steered
    before = contents(out)
    for changed, name in [
        (({"--prompts": out.parent / "hill.txt"},), "prompts"),
        (({"--max-new-tokens": 5},), "max_new_tokens"),
        (({}, "Say or."), "instruction"),
    ]:
        code, _, error = steer(*changed)
        assert code == 2 and f"({name})" in error and contents(out) == before
    (out / "replies.csv").unlink()
    assert steer({})[0] == 0 and contents(out)["replies.csv"] == before["replies.csv"]


def test_a_run_from_an_instruction_resumes_from_the_examples_that_it_wrote(steered, tmp_path, monkeypatch):
    written = iter([EXAMPLES])  # a random model writes no usable examples, and a second call would fail
    monkeypatch.setattr("workbench.methods.elicit.elicit", lambda *_, **__: next(written))
    options = [
        "--model",
        tiny.folder("llama"),
        "--out",
        tmp_path,
        "--prompts",
        steered[0].parent / "hill.txt",
    ]
    assert run("steer", "Say and.", "--max-new-tokens", 4, *options)[0] == 0
    before = contents(tmp_path)
    (tmp_path / "vector.safetensors").unlink()
    assert run("steer", "Say and.", "--max-new-tokens", 4, *options)[0] == 0
    assert all(
        contents(tmp_path)[name] == before[name] for name in ("examples.csv", "replies.csv", "vector.gguf")
    )
