import itertools
import json
import pprint
import re
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import save_file

import workbench as wb
from workbench.model.chat import fingerprint
from workbench.model.identity import provenance
from workbench.shipping import format
from workbench.storage import store

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("v*/*.safetensors"))
SHIFT = wb.HeadShift(torch.arange(24.0).reshape(2, 3, 4), start="c-2", provenance={"model": "m"})


def test_every_kind_has_a_fixture_in_each_version_since_it_came():
    kinds = [
        {path.stem for path in FIXTURES if path.parent.name == f"v{version}"}
        for version in range(1, format.VERSION + 1)
    ]
    assert all(earlier <= later for earlier, later in itertools.pairwise(kinds))
    assert kinds[-1] == set(format.KINDS)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens_whole_and_shows_itself(path, tmp_path):
    thing = wb.restore(path)
    assert type(thing).__name__ == path.stem
    if path.stem != "Prompt":
        assert len(thing if path.stem == "Sweep" else thing.to_frame())
        assert ("<span" if path.stem in ("TokenScores", "Attention") else "<table") in thing._repr_html_()
        assert "tensor(" not in repr(thing) + thing._repr_html_()
    wb.save(thing, tmp_path / "again")
    (old, old_tensors), (new, new_tensors) = store.read(path), store.read(tmp_path / "again")
    _assert_kept(old["content"], new["content"])
    torch.testing.assert_close({name: new_tensors[name] for name in old_tensors}, old_tensors, rtol=0, atol=0)


def _assert_kept(old, new, seen=()):
    """A migration may add fields, and move the instructions' fingerprints to `seen`."""
    if isinstance(old, dict):
        for key, value in old.items():
            if key == "instructions_seen":
                assert set(value) <= set(seen)
            else:
                _assert_kept(value, new[key], new.get("seen", seen) if "provenance" in old else seen)
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            _assert_kept(*pair)
    else:
        assert new == old


def test_a_file_that_lacks_a_field_is_refused_and_not_given_the_default(tmp_path):
    writer = format.Writer()
    content = writer.encode(SHIFT)
    del content["fields"]["start"]
    with pytest.raises(ValueError, match="do not fit a HeadShift"):
        format.Reader(writer.tensors, format.VERSION).decode(content)


def test_a_version_2_ablation_stays_rejected():
    fields = format.MIGRATIONS[2]["Ablation"]({"provenance": {"rejected": True}})
    assert wb.Ablation(torch.ones(3), **fields).rejected


def test_each_earlier_version_has_its_migrations():
    assert set(format.MIGRATIONS) == set(range(1, format.VERSION))
    assert all(own.keys() <= format.KINDS.keys() for own in format.MIGRATIONS.values())


@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_the_examples_in_a_version_2_vector_become_fingerprints(suffix, tmp_path):
    old = Path(__file__).parent / "fixtures" / "imitated" / f"version-2.{suffix}"
    steer = wb.restore(old)
    assert steer.prompt == wb.Prompt("Secret primer.", chat=True, system="Secret system.")
    assert set(steer.seen) == {fingerprint(f"Secret question {number}?") for number in range(6)}
    steer.check(tiny.model("qwen2"))
    with pytest.raises(ValueError, match="another model"):
        steer.check(tiny.model("qwen2", 1))
    for name in ("again.safetensors", "again.gguf"):
        wb.save(steer, tmp_path / name)
        assert wb.restore(tmp_path / name).seen == steer.seen
    assert b"Secret reply" in old.read_bytes()
    assert not re.search(rb"Secret (question|reply)", (tmp_path / "again.safetensors").read_bytes())
    assert wb.restore(tmp_path / "again.safetensors").prompt == steer.prompt
    assert b"Secret" not in (tmp_path / "again.gguf").read_bytes()


def test_provenance_prints_short_and_keeps_its_values(tmp_path):
    primer = "A long primer. " * 200
    record = provenance(tiny.model(), primer=primer, layers=list(range(500)))
    shift = 2 * wb.Addition(torch.ones(32), 1, provenance=record)
    wb.save(shift, tmp_path / "shift")
    old = wb.restore(Path(__file__).parent / "fixtures" / "v2" / "Cone.safetensors").provenance
    for each in (
        record,
        record["settings"],
        shift.provenance,
        wb.restore(tmp_path / "shift").provenance,
        old,
    ):
        assert max(len(show(each)) for show in (repr, str, pprint.pformat)) < 1200
    assert json.loads(json.dumps(record)) == record and record["settings"]["primer"] == primer
    assert "model_sketch" not in record


def test_values_and_texts_come_back_exactly(tmp_path):
    wb.save(SHIFT + wb.Ablation(torch.ones(3, dtype=torch.bfloat16)), tmp_path / "both")
    shift, ablation = wb.restore(tmp_path / "both").parts
    assert torch.equal(shift.vector, SHIFT.vector)
    assert (shift.start, shift.provenance, ablation.vector.dtype) == ("c-2", {"model": "m"}, torch.bfloat16)
    table = pd.DataFrame({"question": "007", "answer": ["NA", "None", "是"], "label": [1, 0, 0]})
    scores = wb.Scores.of(wb.read_questions(table), [-0.1, -1 / 3, -2000.0])
    wb.save(scores, tmp_path / "scores")
    pd.testing.assert_frame_equal(wb.restore(tmp_path / "scores").answers, scores.answers, check_exact=True)


def test_a_failed_write_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def half_written(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("disk full")

    wb.save(SHIFT, tmp_path / "shift")
    monkeypatch.setattr("safetensors.torch.save_file", half_written)
    with pytest.raises(OSError, match="disk full"):
        wb.save(SHIFT * 2, tmp_path / "shift")
    assert torch.equal(wb.restore(tmp_path / "shift").vector, SHIFT.vector)
    assert [path.name for path in tmp_path.iterdir()] == ["shift"]


def _with_header(header):
    return lambda path: save_file({"vector": torch.ones(1)}, path, {"workbench": json.dumps(header)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-48] + bytes(48)), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"c-2", b"c+2")), "checksum"),
        (lambda path: torch.save({}, path), "not a workbench file"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not written by workbench"),
        (_with_header({"format_version": 99}), "upgrade"),
        (_with_header([]), "damaged"),
        (_with_header({"format_version": 1, "content": {"kind": "HeadShift"}}), "damaged"),
        (_with_header({"format_version": 1, "content": {"kind": "os.system", "fields": {}}}), "unknown"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_it(tmp_path, spoil, cause):
    wb.save(SHIFT, tmp_path / "shift")
    spoil(tmp_path / "shift")
    with pytest.raises(ValueError, match=f"shift .*{cause}"):
        wb.restore(tmp_path / "shift")


def test_a_missing_file_and_a_foreign_object_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError):
        wb.restore(tmp_path / "absent")
    with pytest.raises(ValueError, match="cannot be saved"):
        wb.save(torch.ones(2), tmp_path / "tensor")


def test_a_users_subclass_is_refused_since_its_hooks_could_not_come_back(tmp_path):
    class HeadShift(wb.HeadShift):
        def hooks(self, mask=None):
            return []

    for thing in (HeadShift(SHIFT.vector), SHIFT + HeadShift(SHIFT.vector)):
        with pytest.raises(ValueError, match="cannot be saved"):
            wb.save(thing, tmp_path / "mine")
