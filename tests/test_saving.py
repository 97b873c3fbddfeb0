import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from workbench.shipping import saving
from workbench.storage import store

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("v*/*.safetensors"))
SHIFT = wb.HeadShift(torch.arange(24.0).reshape(2, 3, 4), start="c-2", provenance={"model": "m"})


def test_every_kind_has_a_fixture():
    assert {path.stem for path in FIXTURES} == set(saving.KINDS)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_opens_whole_and_shows_itself(path, tmp_path):
    thing = wb.restore(path)
    assert type(thing).__name__ == path.stem
    assert len(thing.to_frame())
    assert "<table" in thing._repr_html_()
    assert "tensor(" not in repr(thing) + thing._repr_html_()
    wb.save(thing, tmp_path / "again")
    (old, old_tensors), (new, new_tensors) = store.read(path), store.read(tmp_path / "again")
    assert new["content"] == old["content"]
    torch.testing.assert_close(new_tensors, old_tensors, rtol=0, atol=0)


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
