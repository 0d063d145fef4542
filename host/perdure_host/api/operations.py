"""The declaration of every operation of a host.

The HTTP routes, the clients, cluster routing and the read-only check all derive from `OperationTable`. An operation's
name and its handler's parameter names are the public API, both in Python and over HTTP.
"""

import enum
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Self, overload

from ..agents.runtime import Runtime
from ..errors import NotFound, ReadOnly
from . import backups, configuration, garbage, inspection, invocations, limits, management, previews, tokens, wire

type AsyncFunction = Callable[..., Coroutine[Any, Any, Any]]
#: Takes a coroutine, runs it on the event loop that it belongs to, and returns its result.
type Runner = Callable[[Coroutine[Any, Any, Any]], Any]


class Route(enum.Enum):
    """Which host of a cluster runs an operation."""

    #: The host that received it, which retries it while the database is unavailable.
    LOCAL = enum.auto()
    #: Like LOCAL, after which the other hosts load the new revision.
    DEPLOY = enum.auto()
    #: The owner of the agent whose id is the first argument.
    AGENT = enum.auto()
    #: The owner of the invocation's target. An invocation gets an idempotency key, so that it can be retried.
    CALL = enum.auto()
    SEND = enum.auto()
    #: The owner of the new copy.
    FORK = enum.auto()


class Operation[**P, R]:
    """Declares an operation. As an attribute of `Operations` or `SyncOperations`, it is a method."""

    name: str

    def __init__(
        self,
        handler: Callable[Concatenate[Runtime, P], Coroutine[Any, Any, R]],
        route: Route,
        *,
        writes: bool = True,
        idempotent: bool = False,
        waits: bool = False,
    ) -> None:
        self.handler = handler
        self.route = route
        #: Whether it can write to the store. A read-only host rejects it.
        self.writes = writes
        #: Whether it may be sent to an agent's new owner although the previous owner may have run it.
        self.is_idempotent = idempotent or not writes
        #: Whether it waits for an agent, for any length of time.
        self.waits = waits
        #: Whether it queues an invocation, and so is subject to admission control.
        self.starts_work = route in (Route.CALL, Route.SEND)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @functools.cached_property
    def signature(self) -> wire.Signature:
        return wire.Signature(self.name, self.handler)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: Operations, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...
    @overload
    def __get__(self, instance: SyncOperations, owner: type) -> Callable[P, R]: ...
    def __get__(self, instance: OperationTable | None, owner: type) -> object:
        if instance is None:
            return self
        # The instance attribute shadows this descriptor from now on.
        method = vars(instance)[self.name] = instance._bind(self)
        return method


type AnyOperation = Operation[..., Any]


class OperationTable:
    """An `agent` parameter is an id as users type it. Arguments and results are JSON values or bytes."""

    _bind: Callable[[AnyOperation], Callable[..., Any]]

    # Revisions
    deploy = Operation(management.deploy_revision, Route.DEPLOY)
    revisions = Operation(inspection.list_revisions, Route.LOCAL, writes=False)

    # Invocations
    call = Operation(management.call_agent, Route.CALL, idempotent=True, waits=True)
    send = Operation(management.send_invocation, Route.SEND, idempotent=True)
    open_stream = Operation(management.open_stream, Route.CALL, idempotent=True, waits=True)
    read_items = Operation(management.read_items, Route.AGENT, idempotent=True, waits=True)
    receive_webhook = Operation(management.receive_webhook, Route.CALL, idempotent=True)
    cancel = Operation(management.cancel_invocation, Route.AGENT)
    unfinished_keys = Operation(inspection.list_unawaited_keys, Route.AGENT, writes=False)
    # The message router forwards it to the promise's owner.
    complete_promise = Operation(management.complete_promise, Route.LOCAL)

    # Inspecting agents
    resolve = Operation(inspection.resolve_agent_id, Route.LOCAL, writes=False)
    identify = Operation(inspection.identify_target, Route.LOCAL, writes=False)
    agents = Operation(inspection.list_agents, Route.LOCAL, writes=False)
    invocations = Operation(invocations.list_invocations, Route.LOCAL, writes=False)
    counts = Operation(inspection.count_agents, Route.LOCAL, writes=False)
    get = Operation(inspection.get_agent, Route.AGENT, writes=False)
    oplog = Operation(inspection.read_oplog, Route.AGENT, writes=False)
    find_entries = Operation(inspection.find_entries, Route.AGENT, writes=False)
    outline = Operation(inspection.read_outline, Route.AGENT, writes=False)
    summaries = Operation(inspection.read_summaries, Route.AGENT, writes=False)
    logs = Operation(inspection.read_logs, Route.AGENT, writes=False)
    follow_logs = Operation(inspection.follow_logs, Route.AGENT, idempotent=True, waits=True)
    state = Operation(inspection.read_state, Route.AGENT, writes=False)
    query_state = Operation(inspection.query_state, Route.AGENT, idempotent=True)
    snapshot = Operation(inspection.read_snapshot, Route.AGENT, writes=False)
    verify = Operation(inspection.verify_agent, Route.AGENT, writes=False)
    files = Operation(inspection.list_files, Route.AGENT, writes=False)
    read_file = Operation(inspection.read_file, Route.AGENT, writes=False)
    try_update = Operation(inspection.try_update, Route.AGENT, writes=False)
    preview_revert = Operation(previews.preview_revert, Route.AGENT, writes=False)
    methods = Operation(previews.list_methods, Route.AGENT, writes=False)

    # Managing agents
    update = Operation(management.update_agent, Route.AGENT, idempotent=True)
    revert = Operation(management.revert_agent, Route.AGENT)
    fork = Operation(management.fork_agent, Route.FORK)
    interrupt = Operation(management.interrupt_agent, Route.AGENT, idempotent=True)
    resume = Operation(management.resume_agent, Route.AGENT, idempotent=True)
    crash = Operation(management.crash_agent, Route.AGENT, idempotent=True)
    delete = Operation(management.delete_agent, Route.AGENT)
    compact = Operation(management.compact_agent, Route.AGENT, idempotent=True)
    gc = Operation(garbage.collect_garbage, Route.LOCAL, idempotent=True)
    accept_loss = Operation(management.accept_loss, Route.AGENT)

    # Configuration
    set_config = Operation(configuration.set_config, Route.LOCAL, idempotent=True)
    set_secret = Operation(configuration.set_secret, Route.LOCAL, idempotent=True)
    unset_secret = Operation(configuration.unset_secret, Route.LOCAL)
    secrets = Operation(configuration.list_secrets, Route.LOCAL, writes=False)
    set_retry_rule = Operation(configuration.set_retry_rule, Route.LOCAL, idempotent=True)
    unset_retry_rule = Operation(configuration.unset_retry_rule, Route.LOCAL)
    retry_rules = Operation(configuration.list_retry_rules, Route.LOCAL, writes=False)
    set_limit = Operation(limits.set_limit, Route.LOCAL, idempotent=True)
    unset_limit = Operation(limits.unset_limit, Route.LOCAL)
    limits = Operation(limits.list_limits, Route.LOCAL, writes=False)

    # Backups
    begin_backup = Operation(backups.begin_backup, Route.LOCAL, writes=False)
    read_backup = Operation(backups.read_backup, Route.LOCAL, writes=False)

    # Tokens
    create_token = Operation(tokens.create_token, Route.LOCAL)
    revoke_token = Operation(tokens.revoke_token, Route.LOCAL)
    tokens = Operation(tokens.list_tokens, Route.LOCAL, writes=False)


class Operations(OperationTable):
    """The operations as async methods. `bind` returns the function that performs a given operation."""

    def __init__(self, bind: Callable[[AnyOperation], AsyncFunction]) -> None:
        self._bind = bind


class SyncOperations(OperationTable):
    """The operations as methods that pass the coroutines of `operations` to `run`."""

    def __init__(self, operations: Operations, run: Runner) -> None:
        def bind_operation(operation: AnyOperation) -> Callable[..., Any]:
            function = getattr(operations, operation.name)
            return lambda *args, **kwargs: run(function(*args, **kwargs))

        self._bind = bind_operation


OPERATIONS: dict[str, AnyOperation] = {
    name: value for name, value in vars(OperationTable).items() if isinstance(value, Operation)
}


def get_operation(name: str) -> AnyOperation:
    if name not in OPERATIONS:
        raise NotFound(f"there is no operation {name[:100]!r}")
    return OPERATIONS[name]


def create_local_operations(runtime: Runtime, *, read_only: bool = False) -> Operations:
    """Returns operations that run on `runtime`. With `read_only`, those that write raise ReadOnly instead."""

    def bind_operation(operation: AnyOperation) -> AsyncFunction:
        async def reject_write(*args: Any, **kwargs: Any) -> None:
            raise ReadOnly(f"the operation `{operation.name}`")

        return reject_write if read_only and operation.writes else functools.partial(operation.handler, runtime)

    return Operations(bind_operation)
