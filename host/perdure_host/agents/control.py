"""The administrative operations that change an agent: cancel, update, revert, fork, interrupt, crash and delete."""

import contextlib
import functools
import uuid

from ..errors import Conflict, Damaged, InvalidRequest, Moved, NotFound
from ..hostcalls.keys import renew_incarnation_seed
from ..hostcalls.services import Services
from ..ids import decode_handle_id
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from ..storage.committer import Committer
from ..storage.orphans import Orphans
from . import history, updates
from .cache import AgentCache
from .cancellation import cancel_even_if_running, cancel_if_not_started
from .compaction import Compaction, CompactionResult
from .expiry import get_active_time, has_pending_work
from .history import RevertResult
from .inspection import AgentInspector
from .mailbox import CANCELLATION
from .recovery import DryRunReplayer
from .updates import UpdateResult


class AgentController:
    """Each `agent_id` is canonical, as `Runtime.resolve_agent_id` returns it. An unknown one raises NotFound."""

    def __init__(
        self, services: Services, catalog: Catalog, committer: Committer, cache: AgentCache, inspector: AgentInspector
    ) -> None:
        self._services = services
        self._clock = services.clock
        self._catalog = catalog
        self._committer = committer
        self._cache = cache
        self._inspector = inspector
        self.orphans = Orphans(committer)
        self._compacting_ids: set[str] = set()

    async def cancel_invocation(self, agent_id: str, key: str, *, running: bool, principal: str | None) -> None:
        """Cancels the invocation with the idempotency key `key`, which may have started only if `running` is true.

        If `principal` is given, the invocation must be its own.
        """
        agent = self._cache.open_existing(agent_id)
        index, outcome_index = agent.mailbox.find_invocation(key, principal)
        if index == agent.journal.status.running and not running:
            raise Conflict(f"the call {key!r} has started; --running cancels it, and `perdure agent revert` undoes it")
        if not (
            cancel_even_if_running(agent, index, outcome_index, self._catalog, self._services.clock)
            if running
            else cancel_if_not_started(agent, index, CANCELLATION)
        ):
            raise Conflict(f"the call {key!r} has finished or was dropped")
        await agent.journal.sync()

    async def complete_promise(self, promise_id: str, value_json: str) -> bool:
        """Completes a promise on the host that owns its agent. Returns False if it already has a value."""
        agent_id, token = decode_handle_id(promise_id)
        return await self._services.message_router.complete_promise(agent_id, token, value_json, str(uuid.uuid4()))

    async def update_agent(self, agent_id: str, revision: int | None, mode: e.UpdateMode) -> UpdateResult:
        """Moves the agent to `revision`, by default the newest.

        Returns when the update has succeeded or failed, or as `pending` if it has to wait for an invocation's end.
        """
        agent = self._cache.open_existing(agent_id)
        journal, status = agent.journal, agent.journal.status
        revision, pending = self._inspector.resolve_update_target(journal, revision), status.pending_update
        try:
            updates.check_not_failed(status)
        except updates.UpdateRefused as error:
            return UpdateResult(agent_id, revision, mode, "failed", error.code, str(error))
        if pending and (pending.to, pending.mode) != (revision, mode):
            agent.fail_pending_update(updates.SUPERSEDED, "another update was requested")
        if not status.pending_update:
            if revision == status.revision:
                await journal.sync()
                return UpdateResult(agent_id, revision, mode, "unchanged")
            agent.request_update(revision, mode)
        agent.schedule_run()
        update = status.updates[-1]
        await agent.changed.wait_until(lambda: update.status != "pending" or not agent.is_busy)
        target_type = self._catalog.get(revision).types.get(status.agent_type) if update.status != "failed" else None
        if target_type and (target_type.retention or target_type.history_retention):
            journal.set_check_time(self._clock.now())
        await journal.sync()
        return UpdateResult(agent_id, revision, mode, update.status, update.code, update.details)

    async def revert_agent(
        self, agent_id: str, index: int | None, invocation_count: int | None, *, drop_queued: bool
    ) -> RevertResult:
        """Reverts to `index`, or by `invocation_count` invocations. If both are None, reverts by one."""
        if index is not None and invocation_count is not None:
            raise InvalidRequest("revert to an index or by a number of invocations, not both")
        agent = self._cache.open_existing(agent_id)
        async with agent.acquire_exclusive():
            if index is None:
                count = 1 if invocation_count is None else invocation_count
                index = await history.find_revert_index(agent.journal, count)
            replayer = DryRunReplayer(self._services, self._catalog, agent.journal)
            return await history.revert_agent(agent, replayer, index, drop_queued=drop_queued)

    async def fork_agent(self, source_id: str, copy_id: str, index: int | None) -> int:
        """Copies an oplog up to the last invocation boundary at or before `index`. Returns that boundary's index."""
        source = await self._inspector.open_committed_journal(source_id)
        point = await history.find_invocation_boundary(source, index)
        self._check_absent(copy_id)
        if not source.is_committed:
            # It may hold a compaction that `point` has seen.
            await source.sync()
        number, compacted_index = source.history.number, point.status.compacted_index
        assert number is not None
        async with self.orphans.stage_copy(number) as staged:
            if staged and index is None:
                # The source may have collected the snapshots of the earlier point.
                point = await history.find_invocation_boundary(await self._inspector.open_committed_journal(source_id))
            await self._committer.wait_until_not_writing()
            # The source may have been evicted, opened again or deleted in the meantime.
            source = self._inspector.open_journal(source_id)
            if source.history.number != number:
                raise Conflict(f"{source_id} was deleted and created again during the fork")
            if point.end < source.status.compacted_index or compacted_index != source.status.compacted_index:
                raise Conflict(f"{source_id} was compacted during the fork; try again")
            if source.buffer:
                source.flush()
                self._committer.commit()
            copy = self._cache.open(copy_id)
            self._check_absent(copy_id)
            async with copy.acquire_exclusive():
                await history.fork_agent(source, copy.journal, point, self._clock.now(), staged)
        return point.end

    def _check_absent(self, agent_id: str) -> None:
        if self._cache.has_agent(agent_id):
            raise Conflict(f"{agent_id} exists already")

    async def interrupt_agent(self, agent_id: str) -> None:
        """Stops the agent until `resume_agent`. It still accepts invocations."""
        await self._cache.open_existing(agent_id).restart_instance(interrupt=True)

    async def resume_agent(self, agent_id: str) -> None:
        agent = self._cache.open_existing(agent_id)
        if agent.journal.status.interrupted:
            agent.journal.append(e.Resumed(self._clock.now()))
        agent.wake_up()
        await agent.journal.sync()

    async def crash_agent(self, agent_id: str) -> None:
        """Discards the agent's instance, so that it recovers from its oplog."""
        await self._cache.open_existing(agent_id).restart_instance(interrupt=False)

    async def compact_agent(self, agent_id: str, latest_time: int | None = None) -> CompactionResult:
        """Drops the history before the newest snapshot that works, and that is no later than `latest_time`."""
        agent = self._cache.open_existing(agent_id)
        if agent_id in self._compacting_ids:
            raise Conflict(f"{agent_id} is being compacted")
        self._compacting_ids.add(agent_id)
        agent.pin_in_memory()
        try:
            replayer = DryRunReplayer(self._services, self._catalog, agent.journal)
            return await Compaction(agent, replayer, self._committer).run(2**63 if latest_time is None else latest_time)
        finally:
            self._compacting_ids.remove(agent_id)
            agent.release_pin()

    async def delete_agent(self, agent_id: str, idle_seconds: float | None = None, *, dry_run: bool = False) -> bool:
        """Deletes the agent and its oplog, even if the oplog is corrupt.

        With `idle_seconds`, returns False instead if the agent has pending work or has had a call in that time.
        """
        await self._committer.wait_until_not_writing()
        if idle_seconds is not None:
            journal = self._inspector.open_journal(agent_id)
            if has_pending_work(journal) or get_active_time(journal) > self._clock.now() - idle_seconds * 1e6:
                return False
        store, agent = self._services.store, self._cache.agents.get(agent_id)
        stored = store.find_agent(agent_id)
        if not (stored or (agent and agent.journal.last)):
            raise NotFound(f"there is no agent {agent_id}")
        if dry_run:
            return True
        self._services.http.close_agent_sockets(agent_id)
        self._cache.invalidate_prefetch(agent_id)
        if agent:
            agent.journal.close(NotFound(f"{agent_id} was deleted"))
        renew_seed = functools.partial(renew_incarnation_seed, store)
        if stored:
            await self.orphans.delete_agent(agent_id, stored[0], renew_seed)
        else:
            await self._committer.run_write(renew_seed, agent_id)
        return True

    async def accept_loss(self, agent_id: str) -> list[str]:
        """Lets an agent whose newest entries are missing run from the remaining ones. Returns what was lost."""
        await self._committer.wait_until_not_writing()
        store, cache = self._services.store, self._cache
        if not cache.is_agent_owned(agent_id):
            raise Moved(agent_id)
        if not (stored := store.find_agent(agent_id)):
            raise NotFound(f"there is no agent {agent_id}")
        if losses := store.accept_loss(stored[0]):
            if agent := cache.agents.get(agent_id):
                agent.journal.close(Damaged(losses[0]))
            cache.needs_rescan = True
            with contextlib.suppress(NotFound):
                await cache.open_existing(agent_id).journal.sync()
        return losses
