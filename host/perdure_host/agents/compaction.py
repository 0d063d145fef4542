"""Drops the history before a snapshot, once a dry run has shown that recovery from it works.

One commit replaces entry 1 with a Compacted entry, which has the status at that snapshot, and makes the snapshot a
baseline. From then on nothing needs the earlier entries, except those that are kept, so later commits drop them in
batches. A crash in between leaves entries that the next compaction drops.
"""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from ..capabilities.perdure.promises import PROMISE_KEY
from ..errors import AgentFailed, Conflict, Divergence, Trap
from ..hostcalls.keys import COMMAND_KEY, format_items_key
from ..oplog import encoding
from ..oplog import entries as e
from ..replay.status import Status
from ..storage.batches import BATCH_BYTES
from ..storage.committer import Committer
from ..storage.history import encode_row
from ..storage.journal import Journal
from ..storage.rewriting import filter_row
from ..storage.store import Write
from ..time_slices import end_slice, iterate_in_slices, run_steps
from .agent import Agent
from .recovery import DryRunReplayer, read_snapshot_entry

_KEY_RETENTION_MICROSECONDS = 24 * 3600 * 10**6
# No caller knows these keys, which only identify a call while a command or a host retries it.
_COMMAND_KEY_RETENTION_MICROSECONDS = 60 * 10**6
_ROWS_PER_COMMIT = 64
_KEYS_PER_COMMIT = 256
_INVOCATION_TIMEOUT_SECONDS = 5
_HANDLE_TOKEN = re.compile(rb"(?<![\w-])([\w-]{16,64})\.")


class CompactionResult(NamedTuple):
    #: The index before which history is dropped, or 0.
    to: int
    #: Why no further history was dropped, if that is so.
    reason: str | None = None


class Compaction:
    """One compaction of `agent`, which the caller keeps in memory. Only one may run for an agent at a time."""

    def __init__(self, agent: Agent, replayer: DryRunReplayer, committer: Committer) -> None:
        self._agent = agent
        self._journal = agent.journal
        self._replayer = replayer
        self._committer = committer
        self._store = committer.store
        self._now = replayer.services.clock.now()

    async def run(self, latest_time: int) -> CompactionResult:
        """Compacts to the newest point that is no later than `latest_time`."""
        await self._journal.sync()
        status, reason = self._journal.status, "it has no snapshot that is later than its last compaction"
        is_ephemeral = self._replayer.catalog.get(status.revision).types[status.agent_type].ephemeral
        points = await self._find_ephemeral_point(latest_time) if is_ephemeral else self._list_snapshots(latest_time)
        for index in points:
            base = await self._journal.compute_status_at(index)
            try:
                if base.running is None:
                    await self._move_beginning(index, base, has_snapshot=not is_ephemeral)
                    return CompactionResult(await self._drop_entries())
            except (AgentFailed, Divergence, Trap) as error:
                reason = f"recovery from the snapshot at index {index} fails: {error}"
        return CompactionResult(await self._drop_entries(), reason)

    def _list_snapshots(self, latest_time: int) -> list[int]:
        journal, status = self._journal, self._journal.status
        snapshots = {
            index: read_snapshot_entry(journal, index)
            for index in sorted(status.get_retained_snapshots(), reverse=True)
            if index > status.compacted_index and not status.is_reverted(index)
        }
        can_load_files = self._replayer.services.settings.file_snapshots
        return [
            index
            for index, snapshot in snapshots.items()
            if snapshot.time <= latest_time and (can_load_files or not snapshot.needs_files)
        ]

    async def _find_ephemeral_point(self, latest_time: int) -> list[int]:
        journal, points = self._journal, []
        entries = journal.read(journal.status.compacted_index + 2, journal.last_committed_index, journal.status)
        async for index, entry in iterate_in_slices(entries):
            if entry.time > latest_time:
                break
            if isinstance(entry, e.Invoked) and entry.call == e.CONSTRUCTOR and index > 2:
                points = [index - 1]
        return points

    async def _move_beginning(self, index: int, base: Status, *, has_snapshot: bool) -> None:
        """Commits the Compacted entry, if the agent recovers from the snapshot at `index`."""
        agent, journal = self._agent, self._journal
        if has_snapshot:
            await self._unload_older_instance(index)
        status = journal.status.copy()
        if has_snapshot:
            # A later baseline may need other code, so then only the load is checked.
            tested_status, end = (base, index) if status.baseline > index else (status, journal.last)
            if status.failure is not None and end != index:
                end = max(index, status.last_invocation_index - 1)
            async with self._replayer.open_replayed_instance(tested_status, end, points=[index]):
                pass
        async with agent.acquire_exclusive():
            await journal.sync()
            current, execution = journal.status, agent.worker.execution
            is_unchanged = (current.reverted, current.updates) == (status.reverted, status.updates)
            is_usable = index in current.get_retained_snapshots() and not (execution and execution.origin < index)
            if not is_unchanged or current.pending_update or (has_snapshot and not is_usable):
                raise Conflict(f"{agent.id} changed while it was compacted; try again")
            retained_indexes = current.get_retained_snapshots()
            for each in base, current:
                each.apply_compaction(index, has_snapshot=has_snapshot)
            agent.worker.retention.collect_garbage(retained_indexes)
            self._replace_first_entry(e.Compacted(base.created, index, msgspec.msgpack.encode(base)))
            await journal.sync()

    async def _unload_older_instance(self, index: int) -> None:
        """Makes later invocations run on an instance from the snapshot, since another may hold state that it lacks."""
        agent = self._agent

        def has_older_instance() -> bool:
            return agent.worker.execution is not None and agent.worker.execution.origin < index

        async with agent.acquire_exclusive():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INVOCATION_TIMEOUT_SECONDS):
                    while agent.task and has_older_instance():
                        agent.suspend_instance()
                        await agent.changed.wait()
            if has_older_instance():
                if agent.task:
                    raise Conflict(f"{agent.id} is in the middle of an invocation; compact it later")
                agent.worker.unload_instance()

    def _replace_first_entry(self, entry: e.Compacted) -> None:
        blobs: dict[bytes, bytes] = {}
        (first_row,) = self._journal.history.read_checked_rows(1, 1)
        rows = [run_steps(encode_row(1, [entry], blobs)), *filter_row(first_row, lambda index, _: index > 1)]
        self._journal.put_blobs(blobs)
        self._journal.replace_rows([first_row], rows)
        self._journal.request_checkpoint()

    async def _drop_entries(self) -> int:
        journal = self._journal
        if not (end := journal.status.compacted_index):
            return 0
        kept_indexes, streaming_calls = await self._drop_keys(end)
        kept_indexes |= self._list_needed_indexes()

        def is_kept(index: int, entry: e.Entry) -> bool:
            return index >= end or index in kept_indexes or (type(entry) is e.Yielded and entry.call in streaming_calls)

        index = 2
        while index < end:
            rows = [row for row in journal.history.read_checked_rows(index, _ROWS_PER_COMMIT) if row.first < end]
            if not rows:
                break
            for row in rows:
                kept_rows = filter_row(row, is_kept)
                if [(kept.first, kept.last) for kept in kept_rows] != [(row.first, row.last)]:
                    journal.replace_rows([row], kept_rows)
            index = rows[-1].last + 1
            await journal.sync()
            await end_slice()
        await self._drop_blobs()
        return end

    def _list_needed_indexes(self) -> set[int]:
        """Returns the entries that the first and the present status refer to."""
        journal, indexes = self._journal, {1}
        first_entry = journal.read_entry(1)
        assert isinstance(first_entry, e.Compacted)
        for status in msgspec.msgpack.decode(first_entry.status, type=Status), journal.status:
            calls = [*status.queue, *(call for _, call in status.timers)]
            # An invocation's generated keys depend on the entry before its Queued entry.
            indexes.update(calls, (call - 1 for call in calls))
            if status.last_failure_index:
                outcome = journal.read_entry(status.last_failure_index)
                assert isinstance(outcome, e.Finished | e.Dropped)
                indexes |= {status.last_failure_index, outcome.call}
        return indexes

    async def _iterate_keys(self) -> AsyncIterator[tuple[str, int, int]]:
        number, after = self._journal.history.number, ""
        assert number is not None
        while page := self._store.list_keys(number, after, _KEYS_PER_COMMIT):
            async for key in iterate_in_slices(page):
                yield key
            after = page[-1][0]
            await self._journal.sync()

    async def _drop_keys(self, end: int) -> tuple[set[int], set[int]]:
        """Drops the keys that have expired. Returns the entries that the others need, and the calls among those."""
        journal, kept_indexes, calls, items_keys = self._journal, set[int](), set[int](), {}
        snapshots = _SnapshotSearch(journal)
        async for key, first_index, _ in self._iterate_keys():
            if first_index > end:
                continue
            if key == format_items_key(first_index):
                items_keys[first_index] = key
                continue
            # The journal may have completed it since the page was read.
            _, last_index = journal.find_key(key) or (0, 0)
            last_time = journal.read_entry(last_index or first_index).time
            retention = (
                _COMMAND_KEY_RETENTION_MICROSECONDS if key.startswith(COMMAND_KEY) else _KEY_RETENTION_MICROSECONDS
            )
            is_open = not last_index and not journal.status.is_reverted(first_index)
            if (
                is_open
                or last_index > end
                or self._now - last_time < retention
                or (key.startswith(PROMISE_KEY) and snapshots.may_contain(key.removeprefix(PROMISE_KEY)))
            ):
                kept_indexes |= {first_index, last_index}
                calls.add(first_index)
            else:
                journal.drop_key(key)
        needed_indexes = self._list_needed_indexes()
        for call, key in items_keys.items():
            if call not in calls and call not in needed_indexes:
                journal.drop_key(key)
        await journal.sync()
        return kept_indexes, calls

    async def _list_entry_blob_sizes(self, number: int) -> dict[bytes, int]:
        sizes, after = {}, b""
        while page := self._store.list_blob_sizes(number, after, _KEYS_PER_COMMIT):
            sizes.update({key: size for key, size in page if key[:1] == encoding.ENTRY_BLOB})
            after = page[-1][0]
            await end_slice()
        return sizes

    async def _drop_blobs(self) -> None:
        """Deletes the entries' blobs that no row refers to. Equal values share a blob, so every row is searched."""
        journal, number = self._journal, self._journal.history.number
        assert number is not None
        sizes = await self._list_entry_blob_sizes(number)
        garbage, index = set(sizes), 1
        while garbage:
            await end_slice()
            await self._committer.wait_until_not_writing()
            rows = journal.history.read_checked_rows(index, _ROWS_PER_COMMIT)
            for row in rows:
                garbage -= encoding.list_blob_references(row.data)
                index = row.last + 1
            if index > journal.last_committed_index and not journal.is_being_committed:
                # A later commit stores its blobs again.
                keys, size = list[bytes](), 0
                while garbage and size < BATCH_BYTES:
                    keys.append(garbage.pop())
                    size += sizes[keys[-1]]
                writes = [Write(journal.agent_id, number, collected=keys)]
                await self._committer.run_write(functools.partial(self._store.commit, writes))


class _SnapshotSearch:
    """Finds out whether an agent's state may still hold a promise, whose value it could wait for."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._tokens: set[bytes] | None = None
        self._is_opaque = False

    def may_contain(self, token: str) -> bool:
        if self._tokens is None:
            self._tokens, journal = set(), self._journal
            for index in journal.status.get_retained_snapshots():
                snapshot = read_snapshot_entry(journal, index)
                payload = snapshot.payload
                data = payload if isinstance(payload, bytes) else b"".join(map(journal.read_blob, payload))
                self._tokens.update(_HANDLE_TOKEN.findall(data))
                self._is_opaque |= snapshot.mime_type != "application/json" or snapshot.needs_files
        return self._is_opaque or token.encode() in self._tokens
