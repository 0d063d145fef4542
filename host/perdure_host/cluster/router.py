"""Routes a request to the host that owns its agent, and retries it when the agent moves."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..agents.runtime import Runtime
from ..errors import Moved, Stopped, Unavailable, Unreachable
from ..storage.postgres.schema import get_shard
from ..storage.postgres.store import PostgresStore
from .membership import Membership
from .peers import Listener, NotReached, Peer, RpcRequest, RpcResponse
from .placement import HostPriority

_MIN_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_SECONDS = 0.2
_MAX_CACHED_IDS = 10_000


class RoutingSpec(NamedTuple):
    """The properties of an operation that affect how it is routed."""

    operation: str
    #: Whether running it twice has the same effect as running it once.
    is_idempotent: bool
    #: Whether it queues an invocation. A host that is handing the agent over leaves that to the next owner.
    starts_work: bool = False
    #: Whether it reads the store off the event loop. It must then not wait for the store, which could reorder it.
    is_ordered: bool = False


class Router:
    def __init__(
        self,
        runtime: Runtime,
        store: PostgresStore,
        priority: HostPriority,
        handle_request: Callable[[RpcRequest], Awaitable[RpcResponse]],
    ) -> None:
        self._runtime = runtime
        self._settings = runtime.settings
        self._store = store
        self._handle_agent_request = handle_request
        self.membership = Membership(runtime, store, priority)
        self._listener = Listener(self._handle_request)
        #: The last known canonical id for each requested id. A stale entry only costs an extra hop.
        self.canonical_id_cache: dict[str, str] = {}

    async def start(self) -> None:
        self.membership.start(await self._listener.open(self._settings.advertise, self._store.link.local_address))

    def close(self) -> None:
        self._listener.close()
        self.membership.close()

    def can_handle_locally(self, agent_id: str, spec: RoutingSpec) -> bool:
        shard, membership = get_shard(agent_id), self.membership
        return membership.is_shard_owned(shard) and not (spec.starts_work and membership.is_handing_over(shard))

    async def route_request[T](
        self,
        agent_id: str,
        spec: RoutingSpec,
        run_locally: Callable[[], Awaitable[T]],
        encode_arguments: Callable[[], bytes],
    ) -> T | RpcResponse:
        """Returns the result of `run_locally`, or the owner's response. Waits while the agent has no owner.

        `agent_id` need not be canonical, provided that the operation then raises Moved with the canonical id.
        """
        requested_id, backoff_seconds, last_contact_time = agent_id, _MIN_BACKOFF_SECONDS, time.monotonic()
        while not self.membership.is_closed:
            try:
                if not (spec.is_ordered or self._runtime.is_store_responsive):
                    await self._runtime.wait_for_store()
                if self.can_handle_locally(agent_id, spec):
                    return await run_locally()
                if peer := self.membership.find_shard_owner(get_shard(agent_id)):
                    trace_context = tracer.format_current_context() if (tracer := self._runtime.tracer) else None
                    request = RpcRequest(agent_id, spec.operation, encode_arguments(), trace_context)
                    response = await peer.send_request(request)
                    if response.status == "cut off":
                        raise Moved(response.detail)
                    if response.status != "refused":
                        return response
            except NotReached as error:
                self._check_peer_timeout(error, last_contact_time)
            except Unavailable as error:
                if not spec.is_idempotent:
                    raise Unavailable(
                        f"{error}; `{spec.operation}` may have run; inspect {agent_id} before a retry"
                    ) from None
                last_contact_time = time.monotonic()
                if isinstance(error, Moved) and error.agent_id != agent_id:
                    if len(self.canonical_id_cache) >= _MAX_CACHED_IDS:
                        self.canonical_id_cache.clear()
                    agent_id = self.canonical_id_cache[requested_id] = error.agent_id
                    continue
            else:
                last_contact_time = time.monotonic()
            with contextlib.suppress(Unavailable):
                await self._runtime.wait_for_store()
                if self.membership.try_claim_shard(get_shard(agent_id)):
                    continue
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        raise Stopped("the host stopped; an accepted invocation resumes on another host or at the next start")

    def _check_peer_timeout(self, error: NotReached, last_contact_time: float) -> None:
        """Raises Unreachable once a dead peer's lease would have expired: the peer is alive but cannot be reached."""
        timeout_seconds = self._settings.database_seconds + 2 * self._settings.lease_seconds
        if self.membership.steady_seconds > timeout_seconds and time.monotonic() - last_contact_time > timeout_seconds:
            raise Unreachable(f"{error}; start that host with an --advertise address that this one can reach")

    async def retry_while_unavailable[T](
        self, function: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        """Calls `function`, which any host can run and retry, until it no longer raises Unavailable."""
        while True:
            try:
                await self._runtime.wait_for_store()
                return await function(*args, **kwargs)
            except Unavailable:
                if self.membership.is_closed:
                    raise
            await asyncio.sleep(_MAX_BACKOFF_SECONDS)

    async def announce_revisions(self) -> None:
        """Tells the peers to load new revisions. Returns when each has done so, has left, or is unreachable."""
        notified: set[Peer] = set()
        while peers := set(self.membership.list_peers()) - notified:
            await asyncio.gather(*map(self._announce_revision, peers))
            notified |= peers

    async def _announce_revision(self, peer: Peer) -> None:
        # An unreachable host loads them at its next heartbeat.
        with contextlib.suppress(Unavailable):
            await peer.send_request(RpcRequest("", "", b""))

    async def _handle_request(self, request: RpcRequest) -> RpcResponse:
        try:
            if not request.agent_id:
                await self._runtime.wait_for_store()
                self.membership.load_new_revisions()
                return RpcResponse("done")
            tracer = self._runtime.tracer
            with tracer.use_context(request.trace_context) if tracer else contextlib.nullcontext():
                response = await self._handle_agent_request(request)
            if response.status == "refused":
                self.membership.request_renewal()
            return response
        except Moved as error:
            return RpcResponse("cut off", error.agent_id)
        except Unavailable, Stopped:
            return RpcResponse("cut off", request.agent_id)
