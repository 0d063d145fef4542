"""This host's membership of a cluster: it keeps a lease, and claims and releases shards as hosts join and leave.

An agent is in memory only while its host owns its shard. To the agent, a handoff is a crash at a safe moment.
"""

import asyncio
import contextlib
import logging
import time

from ..agents.runtime import Runtime
from ..errors import PerdureError, StorageError
from ..storage.postgres.heartbeat import Heartbeat, Member, read_members
from ..storage.postgres.lease import Address
from ..storage.postgres.schema import get_shard
from ..storage.postgres.store import PostgresStore
from .peers import Peer
from .placement import HostPriority, assign_shards

# How long a handoff is delayed for an agent that is computing, and for one with an effect in flight.
_BUSY_HANDOFF_SECONDS = 2
_EFFECT_HANDOFF_SECONDS = 600
_log = logging.getLogger("perdure")


class Membership:
    def __init__(self, runtime: Runtime, store: PostgresStore, rank: HostPriority) -> None:
        self._runtime = runtime
        self._connection = store.link
        self._lease = store.lease
        self._priority = rank
        loop = asyncio.get_running_loop()
        self._lease_lost, self._view_changed = asyncio.Event(), asyncio.Event()
        self._lease.on_lost = lambda: loop.call_soon_threadsafe(self._lease_lost.set)
        self._heartbeat = Heartbeat(
            runtime.settings,
            store.lease,
            store.link.name,
            lambda: loop.call_soon_threadsafe(self._report_view),
        )
        self._address = Address()
        self._peers: dict[int, Peer] = {}
        self._shard_owners: dict[int, Peer] = {}
        self._assigned_shards: frozenset[int] | None = None
        #: The shards that are assigned to another host, each with the monotonic time of that assignment.
        self._shards_to_release: dict[int, float] = {}
        self._connection_count = store.link.connections
        self._precompiled_count = 0
        self._precompile_task: asyncio.Task[None] | None = None
        self.is_leaving = self.is_closed = False
        self._watchers: list[asyncio.Task[None]] = []

    def start(self, address: Address) -> None:
        self._address = address
        self._watchers = [asyncio.create_task(self._watch_lease()), asyncio.create_task(self._watch_views())]
        self._lease.join_cluster(address, HostPriority.TRANSIENT)
        self._heartbeat.renew_lease()
        self._update_membership()
        self._heartbeat.start()

    @property
    def is_lease_valid(self) -> bool:
        """False while the lease may have expired unnoticed, as after a pause, so that agents in memory may be stale."""
        view = self._heartbeat.view
        return view.epoch == self._lease.epoch and time.monotonic() < view.safe_until

    @property
    def steady_seconds(self) -> float:
        """For how long this host has been able to detect the expiry of other hosts' leases."""
        return time.monotonic() - self._heartbeat.evict_from if self.is_lease_valid else 0

    def request_renewal(self) -> None:
        self._heartbeat.request_renewal()

    def is_shard_owned(self, shard: int) -> bool:
        return shard in self._lease.shards and self.is_lease_valid

    def is_handing_over(self, shard: int) -> bool:
        return self.is_leaving and shard in self._shards_to_release

    def find_shard_owner(self, shard: int) -> Peer | None:
        """Returns the other host that owned `shard` at the last heartbeat."""
        return self._shard_owners.get(shard)

    def try_claim_shard(self, shard: int) -> bool:
        """Claims a free shard if no host has shards assigned. Otherwise requests a new view and returns False."""
        if (
            self._assigned_shards is None
            and shard not in self._shard_owners
            and shard not in self._lease.shards
            and self.is_lease_valid
        ):
            self._claim_shards({shard})
            if self.is_shard_owned(shard):
                return True
        self._heartbeat.request_renewal()
        return False

    def list_peers(self) -> list[Peer]:
        """Returns the other hosts, read from the database."""
        members = self._connection.run_with_reconnect(lambda: read_members(self._connection))
        return [self._get_peer(member) for member in members if member.name != self._connection.name]

    def _get_peer(self, member: Member) -> Peer:
        return self._peers.get(member.epoch) or self._peers.setdefault(member.epoch, Peer(member.address))

    def _report_view(self) -> None:
        self._heartbeat.seen_at = time.monotonic()
        self._view_changed.set()

    async def _watch_views(self) -> None:
        while True:
            await self._view_changed.wait()
            has_new_revisions = True
            if self.is_lease_valid:
                with contextlib.suppress(StorageError):
                    has_new_revisions = await self._runtime.run_read(self._runtime.catalog.prepare_revision_check())
            # The update may use the connection, which a write in progress holds.
            await self._runtime.committer.wait_until_not_writing()
            self._view_changed.clear()
            try:
                self._update_membership(has_new_revisions=has_new_revisions)
            except Exception:
                _log.exception("updating the cluster membership failed, and will be retried")

    def _update_membership(self, *, has_new_revisions: bool = True) -> None:
        if self.is_closed:
            return
        view = self._heartbeat.view
        other_members = [member for member in view.members if member.name != self._connection.name]
        self._shard_owners = {shard: self._get_peer(member) for member in other_members for shard in member.shards}
        for epoch in self._peers.keys() - {member.epoch for member in other_members}:
            self._peers.pop(epoch).close()
        if view.epoch == self._lease.epoch and all(member.epoch != view.epoch for member in view.members):
            self._lease.mark_lost()
        try:
            if self._lease.epoch is None:
                self._runtime.close_unowned_agents()
                self._lease.join_cluster(self._address, self._heartbeat.rank)
                self._heartbeat.request_renewal()
            elif self.is_lease_valid:
                if has_new_revisions or self._connection_count != self._connection.connections:
                    self.load_new_revisions()
                self._update_priority(other_members)
                self._rebalance_shards(other_members)
        except StorageError as error:
            _log.warning("%s", error)

    def load_new_revisions(self) -> None:
        """Loads the revisions that other hosts have deployed."""
        self._runtime.catalog.load_new_revisions()
        if self._connection_count != self._connection.connections:
            # This may be a promoted standby that lacks the latest ones.
            self._runtime.catalog.load_new_revisions(reload_all=True)
            self._connection_count = self._connection.connections

    def _update_priority(self, other_members: list[Member]) -> None:
        """Advertises this host's priority once its components are compiled, or at once if no other host runs agents."""
        revisions = self._runtime.catalog.list_revisions()
        is_alone = not any(member.rank for member in other_members)
        if self._priority and not is_alone and not self._precompile_task and self._precompiled_count != len(revisions):
            self._precompile_task = asyncio.create_task(self._precompile_revisions(len(revisions)))
        rank = HostPriority.TRANSIENT if self.is_leaving else self._priority
        if rank != self._heartbeat.rank and (is_alone or self.is_leaving or not self._precompile_task):
            self._heartbeat.rank = rank
            self._heartbeat.request_renewal()

    async def _precompile_revisions(self, revision_count: int) -> None:
        catalog = self._runtime.catalog
        for name in {name for revision in catalog.list_revisions() for name in revision.types}:
            # A PerdureError is reported later, to the agent's callers.
            try:
                with contextlib.suppress(PerdureError):
                    await catalog.load_component(catalog.get_newest(name))
            except Exception:
                # Otherwise `_precompile_task` would stay set, and this host would never be assigned any shards.
                _log.exception("loading the code of %s failed", name)
        self._precompiled_count, self._precompile_task = revision_count, None
        self._heartbeat.request_renewal()

    def _rebalance_shards(self, other_members: list[Member]) -> None:
        name, now, owned_shards = self._connection.name, time.monotonic(), self._lease.shards
        self._assigned_shards = assign_shards(
            name, {name: self._heartbeat.rank} | {member.name: member.rank for member in other_members}
        )
        target_shards = owned_shards if self._assigned_shards is None else self._assigned_shards
        self._shards_to_release = {
            shard: self._shards_to_release.get(shard, now) for shard in owned_shards - target_shards
        }
        if releasable_shards := self._find_releasable_shards(now):
            self._release_shards(releasable_shards)
        if free_shards := target_shards - owned_shards - self._shard_owners.keys():
            self._claim_shards(free_shards)

    def _find_releasable_shards(self, now: float) -> set[int]:
        """Returns the shards to release that have no busy agent, or whose handoff has been delayed long enough."""
        shards = set(self._shards_to_release)
        for agent in self._runtime.iterate_busy_agents() if shards else ():
            timeout = _EFFECT_HANDOFF_SECONDS if agent.has_unrepeatable_work else _BUSY_HANDOFF_SECONDS
            if (shard := get_shard(agent.id)) in shards and now - self._shards_to_release[shard] < timeout:
                shards.remove(shard)
        return shards

    def _release_shards(self, shards: set[int]) -> None:
        self._runtime.commit_agents(lambda agent_id: get_shard(agent_id) in shards)
        self._lease.release(shards)
        self._runtime.close_unowned_agents()

    def _claim_shards(self, shards: frozenset[int] | set[int]) -> None:
        self._lease.claim_shards(shards)
        self.load_new_revisions()
        self._runtime.request_rescan()

    async def _watch_lease(self) -> None:
        while True:
            await self._lease_lost.wait()
            self._lease_lost.clear()
            _log.warning("this host has lost its lease; its agents resume from their stored oplogs")
            self._runtime.close_unowned_agents()

    def begin_leaving(self) -> None:
        """Starts the handoff of all shards, if another host can take them."""
        self.is_leaving = self._connection.is_stopping = True
        if not self._runtime.committer.is_writing:
            self._update_membership()

    def close(self) -> None:
        self.is_closed = True
        self._heartbeat.stop()
        for task in *self._watchers, self._precompile_task:
            if task:
                task.cancel()
        for peer in self._peers.values():
            peer.close()
