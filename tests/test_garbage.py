"""`gc` while a deployment or a backup is in progress."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from perdure_conformance.world import GUESTS
from perdure_host.api import garbage
from perdure_host.storage import backup
from perdure_host.testing import TemporaryHost

APP, AGENT_ID = GUESTS / "teamwork", 'Archive("a")'
TIMEOUT_SECONDS = 30


@pytest.fixture
def executor():
    with ThreadPoolExecutor() as executor:
        yield executor


def test_a_revision_that_is_deployed_during_gc_is_never_marked_as_removed(perdure_host, monkeypatch):
    perdure_host.deploy(APP)
    perdure_host.agent("Archive", "a").append()
    find_references, removed_numbers = garbage._find_references, set()

    async def find_references_and_deploy(runtime):
        references = await find_references(runtime)
        removed_numbers.update(runtime.catalog.list_removed_numbers())
        runtime.catalog.add(runtime.catalog.get(1).record)
        return references

    monkeypatch.setattr(garbage, "_find_references", find_references_and_deploy)
    assert perdure_host.admin.gc()["revisions"] == []
    assert removed_numbers == set()


def test_a_backup_has_the_content_that_gc_removes_meanwhile(perdure_host, executor, tmp_path, monkeypatch):
    (tmp_path / "initial").write_text("content")
    perdure_host.deploy(APP, files=[f"{tmp_path}/initial:/initial"])
    perdure_host.agent("Archive", "a").append()
    perdure_host.deploy(APP, files=[])
    is_copied, may_continue, hash_file = threading.Event(), threading.Event(), backup._hash_file

    def pause_and_hash_file(path):
        is_copied.set()
        assert may_continue.wait(TIMEOUT_SECONDS)
        return hash_file(path)

    monkeypatch.setattr(backup, "_hash_file", pause_and_hash_file)
    backup_future = executor.submit(perdure_host.admin.begin_backup)
    assert is_copied.wait(TIMEOUT_SECONDS)
    perdure_host.admin.delete(AGENT_ID)
    monkeypatch.setattr(garbage, "_SETTLE_SECONDS", 0)
    gc_future = executor.submit(perdure_host.admin.gc)
    wait([gc_future], timeout=1)
    may_continue.set()
    assert gc_future.result()["revisions"] == [1]

    with (tmp_path / "backup.tar").open("wb") as file:
        while chunk := perdure_host.admin.read_backup(backup_future.result(), file.tell()):
            file.write(chunk)
    backup.restore_backup(tmp_path / "backup.tar", tmp_path / "restored")
    with TemporaryHost(data=tmp_path / "restored") as restored:
        assert restored.admin.read_file(AGENT_ID, "/initial") == b"content"
