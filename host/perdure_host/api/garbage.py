"""`perdure gc`: removes the revisions that no agent refers to, and returns free space to the file system.

Other hosts may deploy, create agents and update them meanwhile. So a revision is first marked as removed, which stops
updates to it, and its content is deleted only if a later search still finds no reference.
"""

import asyncio
import contextlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..agents.runtime import Runtime
from ..errors import NotFound
from ..oplog import entries as e
from ..replay.status import Status
from ..revisions.catalog import REMOVED_REVISIONS
from ..storage.journal import Journal
from ..storage.locks import FileLocks
from ..time_slices import iterate_in_slices
from .models import GarbageResult

_PAGE_SIZE = 200
# Longer than the time between another host's check of a revision and its commit of an entry that refers to it.
_SETTLE_SECONDS = 1
_LOCK_POLL_SECONDS = 0.1


class _References(NamedTuple):
    #: The revisions that an agent runs on, or that its history ran on.
    code: set[int]
    #: Those whose initial files a snapshot may still refer to.
    files: set[int]


async def collect_garbage(runtime: Runtime) -> GarbageResult:
    """Removes unused revisions and returns free disk space. It drops no agent and no history."""
    store, write = runtime.store, runtime.committer.run_write
    runtime.catalog.load_new_revisions()
    # Listed before the search, which does not count a revision that is deployed meanwhile as the newest.
    candidates = {revision.number for revision in runtime.catalog.list_revisions()}
    size_before, references = await write(store.measure_size), await _find_references(runtime)
    marked = {int(number) for number in store.list_values(REMOVED_REVISIONS)}
    unused = candidates - references.code - marked
    for number in unused:
        await write(partial(store.set_value, REMOVED_REVISIONS, str(number), ""))
    if unused:
        await asyncio.sleep(_SETTLE_SECONDS)
        references = await _find_references(runtime)
    for number in (unused | marked) & references.code:
        await write(partial(store.set_value, REMOVED_REVISIONS, str(number), None))
    with contextlib.closing(FileLocks()) as locks:
        # A backup in progress holds this lock.
        while not (runtime.settings.database or locks.try_lock_content(Path(runtime.settings.data))):
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        await _delete_content(runtime, (unused | marked) - references.code, references.files)
    await runtime.controller.orphans.delete_abandoned()
    if runtime.settings.database:
        # PostgreSQL vacuums on a connection of its own, while commits continue.
        await asyncio.to_thread(store.reclaim_space)
    else:
        await runtime.committer.run_batches(store.reclaim_space)
    freed_bytes = max(0, size_before - await write(store.measure_size))
    return {"revisions": sorted(unused - references.code), "freed_bytes": freed_bytes}


async def _find_references(runtime: Runtime) -> _References:
    catalog, after = runtime.catalog, ""
    catalog.load_new_revisions()
    type_names = {name for revision in catalog.list_revisions() for name in revision.types}
    references = _References({catalog.get_newest(name).number for name in type_names}, set())
    while page := runtime.store.list_agents(after, _PAGE_SIZE):
        async for summary in iterate_in_slices(page):
            with contextlib.suppress(NotFound):
                await _add_references(runtime.inspector.open_journal(summary.id), references)
        after = page[-1].id
    return references


async def _add_references(journal: Journal, references: _References) -> None:
    status, first_entry = journal.status, journal.read_entry(1)
    updates = status.updates
    if isinstance(first_entry, e.Compacted):
        base = msgspec.msgpack.decode(first_entry.status, type=Status)
        references.code.add(base.revision)
        updates = updates[sum(update.status != "pending" for update in base.updates) :]
    else:
        assert isinstance(first_entry, e.Created)
        references.code.add(first_entry.revision)
    references.code.update([status.revision], (update.to for update in updates if update.status != "failed"))
    references.files.update([status.constructor_revision], (update.to for update in status.updates))
    for first, last in status.reverted:
        entries = journal.read_all(first, last, allow_gaps=True, history=journal.history.omit_payloads())
        async for _, entry in iterate_in_slices(entries):
            if isinstance(entry, e.Updated):
                references.code.add(entry.to)


async def _delete_content(runtime: Runtime, removed: set[int], file_revisions: set[int]) -> None:
    store, catalog, write = runtime.store, runtime.catalog, runtime.committer.run_write

    def list_needed_digests() -> set[str]:
        catalog.load_new_revisions()
        digests = set()
        for revision in catalog.list_revisions():
            if revision.number not in removed:
                digests.update(revision.record.list_digests())
            elif revision.number in file_revisions:
                digests.update(file.digest.hex() for file in revision.record.files)
        return digests

    digests = {digest for number in removed for digest in catalog.get(number).record.list_digests()}
    for digest in digests - list_needed_digests():
        if (data := await write(partial(store.read_content, digest))) is None:
            continue
        await write(partial(store.delete_content, digest))
        if digest in list_needed_digests():
            # It has just been deployed again.
            await asyncio.to_thread(store.put_content, digest, data)
        else:
            for path in (runtime.settings.cache_dir / "compiled").glob(f"{digest}.*"):
                path.unlink(missing_ok=True)
