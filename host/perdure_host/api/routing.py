"""`Operations` and `MessageRouter` for a host in a cluster, which run each request on the host that owns its agent."""

import contextlib
import functools
import itertools
import logging
import os
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..agents.mailbox import COMMAND_KEY
from ..agents.references import Arguments, Target
from ..agents.runtime import Runtime
from ..cluster.peers import RpcRequest, RpcResponse
from ..cluster.placement import HostPriority
from ..cluster.router import Router, RoutingSpec
from ..errors import NotFound, PerdureError, Stopped, Unavailable
from ..hostcalls.messaging import AgentMessage, ItemPage, MessageRouter
from ..ids import format_agent_id
from ..storage.postgres.store import PostgresStore
from . import wire
from .management import format_fork_id
from .models import DeployResult
from .operations import OPERATIONS, AnyOperation, AsyncFunction, Operations, Route

_log = logging.getLogger("perdure")


class _Endpoint(NamedTuple):
    """A function that one host can call on another."""

    spec: RoutingSpec
    signature: wire.Signature
    local_function: Callable[..., Awaitable[Any]]


class Routing:
    """Connects `runtime` to the cluster. `admin` and `message_router` forward requests through `router`."""

    def __init__(self, runtime: Runtime, *, serving: bool, resume: bool) -> None:
        store = runtime.store
        assert isinstance(store, PostgresStore)
        priority = HostPriority.SERVER if serving else HostPriority.EMBEDDED if resume else HostPriority.TRANSIENT
        self.router = Router(runtime, store, priority, self._handle_peer_request)
        self._runtime = runtime
        self._endpoints: dict[str, _Endpoint] = {}
        self.admin: Operations = _OperationRouter(self, runtime, store).operations
        self.message_router: MessageRouter = _ClusterMessageRouter(self, runtime.local_message_router)

    def add_endpoint(self, endpoint: _Endpoint) -> _Endpoint:
        self._endpoints[endpoint.spec.operation] = endpoint
        return endpoint

    async def call_owner(self, endpoint: _Endpoint, agent_id: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `endpoint` with the remaining arguments, on the host that owns `agent_id`."""
        result = await self.router.route_request(
            agent_id,
            endpoint.spec,
            functools.partial(endpoint.local_function, *args, **kwargs),
            lambda: endpoint.signature.encode_arguments(args, kwargs),
        )
        if not isinstance(result, RpcResponse):
            return result
        if result.status == "failed":
            raise wire.decode_error(result.body, result.detail)
        return endpoint.signature.decode_result(result.body)

    async def _handle_peer_request(self, request: RpcRequest) -> RpcResponse:
        try:
            if not (endpoint := self._endpoints.get(request.operation)):
                raise NotFound(f"there is no operation {request.operation[:100]!r}")
            if not endpoint.spec.is_ordered:
                await self._runtime.wait_for_store()
            if not self.router.can_handle_locally(request.agent_id, endpoint.spec):
                return RpcResponse("refused")
            arguments = endpoint.signature.decode_arguments(request.arguments)
            return RpcResponse("done", "", wire.encode_json(await endpoint.local_function(*arguments.values())))
        except Unavailable, Stopped:
            raise
        except PerdureError as error:
            body, class_names = wire.encode_error(error)
        except Exception:
            _log.exception("the host failed at `%s` on %s", request.operation, request.agent_id)
            failure = PerdureError(f"the host that owns {request.agent_id} failed; see its log")
            body, class_names = wire.encode_error(failure)
        return RpcResponse("failed", class_names, body)


class _ClusterMessageRouter:
    """Implements `MessageRouter` by calling the local router of each agent's owner."""

    def __init__(self, routing: Routing, local: MessageRouter) -> None:
        def add_endpoint(
            name: str, method: AsyncFunction, parameters: str, *, starts_work: bool = False, is_ordered: bool = False
        ) -> _Endpoint:
            spec = RoutingSpec(name, is_idempotent=True, starts_work=starts_work, is_ordered=is_ordered)
            signature = wire.Signature(name, getattr(MessageRouter, method.__name__), parameters.split())
            return routing.add_endpoint(_Endpoint(spec, signature, method))

        self._routing = routing
        self._local = local
        # The names and parameter names are the wire format, which hosts of different releases share.
        self._deliver = add_endpoint("post.deliver", local.deliver_message, "agent letter due", is_ordered=True)
        self._create = add_endpoint("post.create", local.create_agent, "agent agent_type")
        self._invoke = add_endpoint("post.invoke", local.invoke, "agent letter", starts_work=True, is_ordered=True)
        self._result = add_endpoint("post.result", local.result, "agent key waiter")
        self._cancel = add_endpoint("post.withdraw", local.cancel_invocation, "agent key code message")
        self._cancel_running = add_endpoint("post.cancel", local.cancel_running_invocation, "agent key")
        self._read_items = add_endpoint("post.items", local.read_items, "agent key after waiter")
        self._wait_edges = add_endpoint("post.awaited", local.get_wait_edges, "agent key")
        self._complete = add_endpoint("post.complete", local.complete_promise, "agent token value by")
        self._promise_value = add_endpoint("post.promised", local.get_promise_value, "agent token wait")

    def _forward_message[T](self, endpoint: _Endpoint, agent: str, *args: Any) -> Awaitable[T]:
        return self._routing.call_owner(endpoint, agent, agent, *args)

    async def resolve_agent_id(self, agent_type: str, identity: str, phantom: str | None) -> str:
        # The first attempt does not wait for the store, which could reorder messages.
        with contextlib.suppress(Unavailable):
            return await self._local.resolve_agent_id(agent_type, identity, phantom)
        retry = self._routing.router.retry_while_unavailable
        return await retry(self._local.resolve_agent_id, agent_type, identity, phantom)

    async def create_agent(self, agent: str, agent_type: str) -> None:
        await self._forward_message(self._create, agent, agent_type)

    async def deliver_message(self, agent: str, agent_message: AgentMessage, due: int) -> None:
        await self._forward_message(self._deliver, agent, agent_message, due)

    async def invoke(self, agent: str, agent_message: AgentMessage) -> str:
        return await self._forward_message(self._invoke, agent, agent_message)

    async def result(self, agent: str, key: str, waiter: str | None) -> str | None:
        return await self._forward_message(self._result, agent, key, waiter)

    async def cancel_invocation(self, agent: str, key: str, code: str, message: str) -> bool:
        return await self._forward_message(self._cancel, agent, key, code, message)

    async def cancel_running_invocation(self, agent: str, key: str) -> bool:
        return await self._forward_message(self._cancel_running, agent, key)

    async def read_items(self, agent: str, key: str, after: int, waiter: str) -> ItemPage:
        return await self._forward_message(self._read_items, agent, key, after, waiter)

    async def get_wait_edges(self, agent: str, key: str) -> list[tuple[str, str]] | None:
        return await self._forward_message(self._wait_edges, agent, key)

    async def complete_promise(self, agent: str, token: str, value: str, by: str) -> bool:
        return await self._forward_message(self._complete, agent, token, value, by)

    async def get_promise_value(self, agent: str, token: str, wait: bool) -> str | None:
        return await self._forward_message(self._promise_value, agent, token, wait)


class _OperationRouter:
    """Implements each `Route`."""

    def __init__(self, routing: Routing, runtime: Runtime, store: PostgresStore) -> None:
        self._call_owner = routing.call_owner
        self._router = routing.router
        self._runtime = runtime
        self._store = store
        # Increasing keys keep the inserts into their database index on one page.
        self._keys = map(f"{COMMAND_KEY}{os.urandom(8).hex()}-{{:08x}}".format, itertools.count())
        self._endpoints = {
            name: routing.add_endpoint(
                _Endpoint(
                    RoutingSpec(name, operation.is_idempotent, operation.starts_work, is_ordered=operation.starts_work),
                    operation.signature,
                    functools.partial(operation.handler, runtime),
                )
            )
            for name, operation in OPERATIONS.items()
        }
        self.operations: Operations = Operations(self._bind_operation)

    def _bind_operation(self, operation: AnyOperation) -> AsyncFunction:
        routes: dict[Route, AsyncFunction] = {
            Route.LOCAL: self._route_local,
            Route.DEPLOY: self._route_deploy,
            Route.AGENT: self._route_agent,
            Route.CALL: self._route_call,
            Route.SEND: self._route_send,
            Route.FORK: self._route_fork,
        }
        return functools.partial(routes[operation.route], self._endpoints[operation.name])

    async def _route_local(self, endpoint: _Endpoint, /, *args: Any, **kwargs: Any) -> Any:
        return await self._router.retry_while_unavailable(endpoint.local_function, *args, **kwargs)

    async def _route_deploy(self, endpoint: _Endpoint, /, *args: Any, **kwargs: Any) -> DeployResult | None:
        result: DeployResult | None = await self._route_local(endpoint, *args, **kwargs)
        if result:
            await self._router.retry_while_unavailable(self._router.announce_revisions)
        return result

    async def _route_agent(self, endpoint: _Endpoint, /, *args: Any, **kwargs: Any) -> Any:
        agent, *_ = endpoint.signature.bind_arguments(args, kwargs).values()
        return await self._call_owner(endpoint, await self.operations.resolve(agent), *args, **kwargs)

    async def _route_call(
        self,
        endpoint: _Endpoint,
        target: Target,
        method: str,
        arguments: Arguments,
        key: str | None = None,
        principal: str | None = None,
    ) -> Any:
        """Gives every invocation an idempotency key, by which a retry finds it after its agent has moved."""
        agent_id = self._guess_agent_id(target)
        if key is None:
            key = next(self._keys)
            if self._router.can_handle_locally(agent_id, endpoint.spec):
                self._store.unused_keys.add(key)
                try:
                    return await endpoint.local_function(target, method, arguments, key, principal)
                except Unavailable:
                    pass
                finally:
                    self._store.unused_keys.remove(key)
        return await self._call_owner(endpoint, agent_id, target, method, arguments, key, principal)

    async def _route_send(
        self,
        endpoint: _Endpoint,
        target: Target,
        method: str,
        arguments: Arguments,
        key: str | None = None,
        principal: str | None = None,
    ) -> Any:
        key = str(uuid.uuid4()) if key is None else key
        return await self._call_owner(endpoint, self._guess_agent_id(target), target, method, arguments, key, principal)

    async def _route_fork(
        self, endpoint: _Endpoint, agent: str, at: int | None = None, phantom: str | None = None
    ) -> Any:
        phantom = phantom or str(uuid.uuid4())
        copy_id = format_fork_id(await self.operations.resolve(agent), phantom)
        # The copy's owner reads the source from the store. Any read makes the source's owner commit first.
        await self.operations.oplog(agent, limit=0)
        return await self._call_owner(endpoint, copy_id, agent, at, phantom)

    def _guess_agent_id(self, target: Target) -> str:
        """Returns the probable id of `target`. If that is wrong, the host that gets the request returns the right one.

        Only the guest can compute the canonical id, which includes default arguments.
        """
        agent_id = format_agent_id(target.agent_type, target.arguments.positional, target.phantom)
        return self._router.canonical_id_cache.get(agent_id, agent_id)
