"""Reads an agent's oplog, state and files. Nothing here appends an entry or starts the agent's own instance."""

import contextlib
from typing import NamedTuple

from ..errors import HistoryDropped, InvalidRequest, NotFound
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from ..storage.committer import Committer
from ..storage.journal import Journal
from . import history, updates, verification
from .cache import AgentCache
from .lifecycle import PARKED
from .recovery import DryRunReplayer, read_snapshot_entry
from .updates import UpdateResult


class FileInfo(NamedTuple):
    path: str
    kind: str
    size: int


class AgentInspector:
    """Each `agent_id` is canonical, as `Runtime.resolve_agent_id` returns it. An unknown one raises NotFound."""

    def __init__(self, services: Services, catalog: Catalog, committer: Committer, cache: AgentCache) -> None:
        self._services = services
        self._catalog = catalog
        self._committer = committer
        self._cache = cache

    def open_journal(self, agent_id: str) -> Journal:
        """Returns the agent's journal for reading, without adding the agent to the cache."""
        agent = self._cache.agents.get(agent_id)
        journal = agent.journal if agent else Journal(self._committer, agent_id)
        if not journal.last:
            raise NotFound(f"there is no agent {agent_id}")
        return journal

    async def open_committed_journal(self, agent_id: str) -> Journal:
        """Returns the journal once its buffered entries are committed, so that a crash cannot undo what it shows."""
        journal = self.open_journal(agent_id)
        if journal.buffer:
            await journal.sync()
        return journal

    async def wait_for_entries(self, agent_id: str, last: int) -> None:
        """Returns when the agent's oplog has a committed entry after the index `last`. Only for a host that writes."""
        agent = self._cache.open(agent_id)
        if agent.journal.last_committed_index <= last:
            agent.pin_in_memory()
            try:
                await agent.journal.wait_for_entries()
            finally:
                agent.release_pin()

    async def _create_replayer(self, agent_id: str) -> DryRunReplayer:
        return DryRunReplayer(self._services, self._catalog, await self.open_committed_journal(agent_id))

    def get_wake_time(self, journal: Journal) -> int | None:
        """Returns when the agent's next timer expires, in microseconds since 1970, or None if it has none."""
        agent = self._cache.agents.get(journal.agent_id)
        if agent and agent.state is PARKED:
            # The journal gets the deadline only when the agent is suspended.
            return agent.get_parked_deadline() or None
        status, wake_at = journal.status, journal.get_summary().wake_at
        if wake_at and not status.has_work:
            # The stored time may be that of a periodic snapshot.
            return status.timers[0][0] if status.timers else None
        return wake_at or None

    async def list_unawaited_keys(self, agent_id: str, prefix: str) -> list[str]:
        """Returns the idempotency keys that start with `prefix`, of queued invocations that no caller waits for."""
        journal = await self.open_committed_journal(agent_id)
        agent = self._cache.agents.get(agent_id)
        indexes = [index for index in journal.status.queue if not (agent and agent.mailbox.is_awaited(index))]
        keys = [entry.key for entry in map(journal.read_entry, indexes) if isinstance(entry, e.Queued)]
        return [key for key in keys if key and key.startswith(prefix)]

    async def read_state(self, agent_id: str, index: int | None = None) -> str:
        """Returns the state as JSON, as of the last invocation that had finished by `index`."""
        return await history.read_state(await self._create_replayer(agent_id), index)

    async def read_snapshot(self, agent_id: str) -> tuple[str, bytes]:
        """Returns the MIME type and the payload of the newest snapshot."""
        journal = await self.open_committed_journal(agent_id)
        if not (index := journal.status.start_points()[0]):
            raise NotFound(f"{agent_id} has no snapshot")
        snapshot = read_snapshot_entry(journal, index)
        payload = snapshot.payload
        return snapshot.mime_type, payload if isinstance(payload, bytes) else b"".join(map(journal.read_blob, payload))

    async def verify_agent(self, agent_id: str) -> list[str]:
        """Returns the differences between recovery from a snapshot and full replay."""
        # A compaction can drop the history that is being replayed.
        with contextlib.suppress(HistoryDropped):
            return await verification.verify_agent(await self._create_replayer(agent_id))
        return await verification.verify_agent(await self._create_replayer(agent_id))

    async def list_files(self, agent_id: str) -> list[FileInfo]:
        async with history.open_file_tree(await self._create_replayer(agent_id)) as tree:
            return [FileInfo(path, node.kind, node.size) for path, node in tree.walk() if path != "/"]

    async def read_file(self, agent_id: str, path: str) -> bytes:
        async with history.open_file_tree(await self._create_replayer(agent_id)) as tree:
            for node_path, node in tree.walk():
                if node_path == "/" + path.lstrip("/") and node.kind == "regular-file":
                    return node.read(0, node.size)
        raise NotFound(f"{agent_id} has no file {path!r}")

    def resolve_update_target(self, journal: Journal, revision: int | None) -> int:
        """Returns `revision` or, if it is None, the newest revision that defines the agent's type."""
        if revision is None:
            return self._catalog.get_newest(journal.status.agent_type).number
        if not 0 <= revision < 2**31:
            raise InvalidRequest(f"the revision number must be 0 to {2**31 - 1}, not {revision}")
        return revision

    async def try_update(self, agent_id: str, revision: int | None, mode: e.UpdateMode) -> UpdateResult:
        """Returns the result that `AgentController.update_agent` would give, from a dry run."""
        replayer = await self._create_replayer(agent_id)
        journal = replayer.journal
        revision = self.resolve_update_target(journal, revision)
        try:
            if revision != journal.status.revision:
                await history.try_update(replayer, revision, mode)
        except updates.UpdateRefused as error:
            return UpdateResult(agent_id, revision, mode, "failed", error.code, str(error))
        is_unchanged = revision == journal.status.revision
        return UpdateResult(agent_id, revision, mode, "unchanged" if is_unchanged else "succeeded")
