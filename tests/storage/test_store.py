import errno
import os
import shutil
import signal
import stat

import pytest
import torch

from workbench.storage import store

resource = pytest.importorskip("resource", reason="these need POSIX permissions and limits")
WRITERS = {
    "tensors": lambda path, size: store.write(path, {}, {"x": torch.ones(size)}),
    "text": lambda path, size: store.write_text(path, "four" * size),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_file_gets_the_users_umask(writer, umask, mode, tmp_path):
    before = os.umask(umask)
    try:
        WRITERS[writer](tmp_path / "file", 4)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == mode


def test_what_was_read_outlives_its_file(tmp_path):
    store.write(tmp_path / "ones", {"a": 1}, {"x": torch.ones(100_000)})
    store.write(tmp_path / "twos", {"a": 2}, {"x": torch.full((100_000,), 2.0)})
    _, tensors = store.read(tmp_path / "ones")
    shutil.copyfile(tmp_path / "twos", tmp_path / "ones")
    assert tensors["x"].eq(1).all() and store.read(tmp_path / "ones")[0] == {"a": 2}
    (tmp_path / "ones").write_bytes(b"")  # a mapped tensor would now end the process with SIGBUS
    assert tensors["x"].eq(1).all()


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_with_no_room_is_an_oserror_and_keeps_the_earlier_file(writer, tmp_path):
    (tmp_path / "file").write_text("earlier")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"file could not be written.*free some space") as caught:
            WRITERS[writer](tmp_path / "file", 1_000_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.errno == errno.EFBIG
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "earlier"}
