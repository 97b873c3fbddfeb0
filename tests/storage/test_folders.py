import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from workbench.storage import folders

RUN = """
import sys
from workbench.storage import folders
print("ready", flush=True)
input()
try:
    folders.claim(sys.argv[1], {"kl": sys.argv[2]})
    print("claimed", flush=True)
except ValueError as error:
    print(error, flush=True)
input()
"""


@pytest.fixture
def start():
    """Start runs that all claim a folder at once, and stay alive. Gives the processes and what each said."""
    with ExitStack() as stack:

        def started(folder, *runs):
            processes = []
            for kl, rank in runs:
                command, pipe = [sys.executable, "-c", RUN, folder, kl], subprocess.PIPE
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"RANK": str(rank)}
                )
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            assert all(process.stdout.readline() == "ready\n" for process in processes)
            for process in processes:
                print(file=process.stdin, flush=True)
            return processes, [process.stdout.readline().strip() for process in processes]

        yield started


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("[!.]*")}


def test_of_runs_started_together_one_gets_the_folder(start, tmp_path):
    _, said = start(tmp_path / "out", ("0", 0), ("1", 0), ("2", 0))
    assert said.count("claimed") == 1 and sum("in use by another run" in each for each in said) == 2
    manifest = json.loads((tmp_path / "out" / "run.json").read_text())
    assert manifest == {"workbench_run": {"kl": str(said.index("claimed"))}}


def test_a_killed_run_can_be_resumed_and_no_attempt_changes_a_file(start, tmp_path):
    [process], _ = start(tmp_path, ("1", 0))
    (tmp_path / "results.csv").write_text("half")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="in use"):
        folders.claim(tmp_path, {"kl": "1"})
    process.kill()
    process.wait()
    with pytest.raises(ValueError, match=r"other settings or data \(kl\)"):
        folders.claim(tmp_path, {"kl": "2"})
    assert folders.claim(tmp_path, {"kl": "1"}) == folders.claim(str(tmp_path), {"kl": "1"}) == tmp_path
    assert contents(tmp_path) == before


def test_the_ranks_of_one_run_share_a_claim(start, tmp_path):
    assert start(tmp_path, ("1", 2), ("1", 1), ("1", 0))[1] == ["claimed"] * 3
    with pytest.raises(ValueError, match="in use"):
        folders.claim(tmp_path, {"kl": "1"})


def test_a_claim_holds_until_it_is_released_even_if_the_folder_was_made_anew(start, tmp_path):
    folders.claim(tmp_path / "out", {"kl": "1"})
    if os.name == "posix":
        shutil.rmtree(tmp_path / "out")
    folders.claim(tmp_path / "out", {"kl": "1"})
    assert "in use" in start(tmp_path / "out", ("1", 0))[1][0]
    folders.release(tmp_path / "out")
    assert start(tmp_path / "out", ("1", 0))[1] == ["claimed"]


def test_a_folder_of_other_things_gets_no_lock_file(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="holds other things"):
        folders.claim(tmp_path, {})
    assert os.listdir(tmp_path) == ["notes.txt"]
