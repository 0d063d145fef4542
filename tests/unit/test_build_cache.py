"""A cache entry is either intact or absent."""

import os
import time

import pytest

from perdure_host.build import Source, find_built
from perdure_host.build.cache import evict_entries, open_entry
from perdure_host.disk import write_checksummed
from support.apps import AGENT, write_files


def flip_byte(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": lambda path: flip_byte(path, 0),
    "flipped at the end": lambda path: flip_byte(path, -1),
    "cut short": lambda path: os.truncate(path, 4),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["key.wasm", "key.wasm.sum"])
def test_a_corrupt_entry_is_not_found(tmp_path, name, damage):
    (tmp_path / "builds").mkdir()
    write_checksummed(tmp_path / "builds/key.wasm", b"component", b"\xab\xcd")
    assert find_built("key", tmp_path) == ("abcd", b"component")
    DAMAGE[damage](tmp_path / "builds" / name)
    assert find_built("key", tmp_path) is None


def test_a_key_is_no_path(tmp_path):
    (tmp_path / "builds").mkdir()
    write_checksummed(tmp_path / "other.wasm", b"component")
    assert find_built("../other", tmp_path) is None


def test_a_corrupt_memo_of_a_key_is_ignored(tmp_path):
    app = write_files(tmp_path, {"app/app.py": AGENT})
    time.sleep(0.03)
    key = Source(app, tmp_path).key
    (memo,) = (tmp_path / "builds").glob("*.json")
    memo.write_text(memo.read_text().replace(key, "0" * len(key)))
    assert Source(app, tmp_path).key == key


def test_eviction_takes_whole_entries_by_last_use_and_keeps_recent_ones(tmp_path):
    for hours, name in enumerate(["new", "older", "oldest", "used again"]):
        write_checksummed(tmp_path / name, bytes(92))
        for path in tmp_path.glob(f"{name}*"):
            os.utime(path, (0, time.time() - 3600 * hours))
    write_files(tmp_path, {"staging-killed/log": ""})
    os.utime(tmp_path / "staging-killed", (0, 0))
    open_entry(tmp_path / "used again").file.close()

    evict_entries(tmp_path, 300)
    assert sorted(os.listdir(tmp_path)) == ["new", "new.sum", "older", "older.sum", "used again", "used again.sum"]
    evict_entries(tmp_path, 0)
    assert sorted(os.listdir(tmp_path)) == ["new", "new.sum", "used again", "used again.sum"]
