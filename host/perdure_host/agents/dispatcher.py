"""Resolves the agent that a caller names, validates the invocation, and queues it or answers it as a query."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from perdure import codec

from ..errors import InvalidRequest
from ..hostcalls.keys import derive_incarnation
from ..hostcalls.services import Services
from ..ids import format_agent_id
from ..oplog import entries as e
from ..revisions.catalog import Catalog, Revision
from ..revisions.manifest import Method
from .agent import Agent
from .busy_counter import BusyCounter
from .cache import AgentCache
from .expiry import note_call
from .items import collect_items, discard_future
from .mailbox import CONSTRUCT, CONSTRUCTED, check_key, unwrap_result
from .queries import Queries, Query
from .references import (
    Arguments,
    Call,
    Target,
    bind_arguments,
    can_skip_guest_validation,
    encode_json,
    find_plain_identity,
    is_large_value,
)


class ValidatedInvocation(NamedTuple):
    """An invocation that its agent can accept. It is valid only until the caller's next await."""

    agent: Agent
    revision: Revision
    #: The constructor's arguments as JSON, or None if the agent is known to exist.
    identity: str | None
    method: Method
    arguments: str


class _OrderingLock:
    """Keeps the invocations of one agent in their order of arrival while they are validated."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self.user_count = 0


class Dispatcher:
    def __init__(
        self, services: Services, catalog: Catalog, cache: AgentCache, queries: Queries, busy_counter: BusyCounter
    ) -> None:
        self._busy_counter = busy_counter
        self._services = services
        self._catalog = catalog
        self._cache = cache
        self._queries = queries
        self._ordering_locks: dict[str, _OrderingLock] = {}

    async def identify_agent(self, target: Target) -> tuple[str, str | None]:
        """Returns the agent's id, and the identity to create it with unless it is known to exist."""
        literal_id = format_agent_id(target.agent_type, target.arguments.positional, target.phantom)
        if not target.arguments.named and await self._cache.fetch_existence(literal_id):
            return literal_id, None
        name, revision = target.agent_type, self._catalog.get_newest(target.agent_type)
        parameters = revision.types[name].parameters
        named = bind_arguments(name, parameters, target.arguments)
        if (identity := find_plain_identity(parameters, named)) is not None:
            text = self._encode_json(name, identity)
        else:
            text = await self._compute_identity(revision, name, named)
            identity = codec.loads(text)
        agent_id = format_agent_id(name, identity, target.phantom)
        # An agent created before the constructor gained parameters has a shorter id, and their defaults.
        for count in sorted(self._catalog.get_parameter_counts(name), reverse=True):
            if count >= len(identity) or any(parameter.required for parameter in parameters[count:]):
                continue
            shorter_id = format_agent_id(name, identity[:count], target.phantom)
            if self._cache.has_agent(shorter_id) and not self._cache.has_agent(agent_id):
                leading = bind_arguments(name, parameters, Arguments(identity[:count]))
                if await self._compute_identity(revision, name, leading) == self._encode_json(name, identity):
                    return shorter_id, None
        return agent_id, text

    async def _compute_identity(self, revision: Revision, agent_type: str, named: Mapping[str, object]) -> str:
        component = await self._catalog.load_component(revision)
        arguments = self._encode_json(agent_type, named)
        try:
            identity: str = await component.call_validator("identify", agent_type, arguments)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} (in the constructor of {agent_type})") from None
        return identity

    def _encode_json(self, description: str, value: object) -> str:
        return encode_json(f"the input of {description}", value, self._services.settings.max_payload_bytes)

    async def validate_invocation(self, call: Call) -> ValidatedInvocation:
        """Checks the agent, the method and the arguments of `call`. It stores nothing."""
        if call.key is not None:
            check_key(call.key)
        target = call.target
        literal_id = format_agent_id(target.agent_type, target.arguments.positional, target.phantom)
        if not (target.arguments.named or literal_id in self._ordering_locks) and (
            validated := self._validate_with_manifest(call, literal_id)
        ):
            return validated
        return await self.run_in_order(literal_id, lambda: self._validate_with_guest(call, literal_id))

    def _validate_with_manifest(self, call: Call, agent_id: str) -> ValidatedInvocation | None:
        """Returns None if validating `call` needs a guest, a round trip to the store or a thread."""
        agent = self._cache.agents.get(agent_id) if self._services.store.is_remote else self._cache.open(agent_id)
        if agent is None or agent.journal.must_fetch_key(call.key):
            return None
        identity = None
        if not agent.journal.last and (identity := self._encode_plain_identity(call.target)) is None:
            return None
        revision, method, named = self._bind_invocation(agent, call)
        if not can_skip_guest_validation(method.parameters, named) or is_large_value(named):
            return None
        return ValidatedInvocation(agent, revision, identity, method, self._encode_arguments(call, method, named))

    def _encode_plain_identity(self, target: Target) -> str | None:
        """Returns the positional arguments as JSON if they are the identity, and cannot name a shorter id."""
        name = target.agent_type
        parameters = self._catalog.get_newest(name).types[name].parameters
        if self._catalog.get_parameter_counts(name) != {len(parameters)}:
            return None
        identity = find_plain_identity(parameters, bind_arguments(name, parameters, target.arguments))
        return None if identity is None else self._encode_json(name, identity)

    async def run_in_order[T](self, agent_id: str, validate: Callable[[], Awaitable[T]]) -> T:
        """Runs `validate` after the validations that the agent's earlier invocations have begun."""
        ordering = self._ordering_locks.get(agent_id) or self._ordering_locks.setdefault(agent_id, _OrderingLock())
        ordering.user_count += 1
        try:
            with self._busy_counter:
                async with ordering.lock:
                    return await validate()
        finally:
            ordering.user_count -= 1
            if not ordering.user_count:
                del self._ordering_locks[agent_id]

    def _bind_invocation(self, agent: Agent, call: Call) -> tuple[Revision, Method, Mapping[str, object]]:
        """Returns the agent's revision, the method, and the arguments by name."""
        name = call.target.agent_type
        revision = self._get_revision(agent, name)
        method = revision.types[name].get_method(call.method)
        positional = (parameter for parameter in method.parameters if not parameter.keyword_only)
        return revision, method, bind_arguments(f"{name}.{method.name}", positional, call.arguments)

    def _encode_arguments(self, call: Call, method: Method, named: Mapping[str, object]) -> str:
        return self._encode_json(f"{call.target.agent_type}.{method.name}", named) if named else "{}"

    async def _validate_with_guest(self, call: Call, literal_id: str) -> ValidatedInvocation:
        """Validates `call` in a guest, and repeats that if the agent is updated or deleted in the meantime."""
        name = call.target.agent_type
        while True:
            if not call.target.arguments.named:
                await self._cache.prefetch_agent(literal_id)
            agent_id, identity = await self.identify_agent(call.target)
            await self._cache.prefetch_agent(agent_id)
            revision, method, named = self._bind_invocation(self._cache.open(agent_id), call)
            if is_large_value(named):
                arguments = await asyncio.to_thread(self._encode_arguments, call, method, named)
            else:
                arguments = self._encode_arguments(call, method, named)
            if not can_skip_guest_validation(method.parameters, named):
                component = await self._catalog.load_component(revision)
                await component.call_validator("check", name, method.name, arguments)
            await self._cache.prefetch_agent(agent_id, call.key)
            agent = self._cache.open(agent_id)
            if self._get_revision(agent, name) is revision and (agent.journal.last or identity):
                return ValidatedInvocation(agent, revision, identity, method, arguments)

    def _get_revision(self, agent: Agent, agent_type: str) -> Revision:
        journal = agent.journal
        return self._catalog.get(journal.status.revision) if journal.last else self._catalog.get_newest(agent_type)

    def accept_invocation(self, validated: ValidatedInvocation, call: Call, due: int = 0) -> tuple[int, int]:
        """Queues an invocation, or finds the one with its key. Returns its index and that of its outcome, or 0.

        The caller must wait for the outcome or request a commit before its next await.
        """
        agent, _, _, method, arguments = validated
        if method.query:
            raise InvalidRequest(f"{method.name} is a query, which has no effect; call it and wait for its answer")
        indexes = (
            None if call.key is None else agent.mailbox.find_by_key(call.key, method.name, arguments, call.principal)
        )
        if indexes is None:
            self._create_agent(validated, call)
            indexes = agent.mailbox.accept_invocation(method.name, arguments, call.key, call.principal, due), 0
        if not indexes[1]:
            agent.schedule_run()
        return indexes

    def _create_agent(self, validated: ValidatedInvocation, call: Call) -> None:
        """Creates the agent unless it exists. Raises its failure if it has failed."""
        journal = validated.agent.journal
        if journal.status.failure is not None:
            raise validated.agent.get_failure().as_error()
        if validated.identity and not journal.last:
            name, revision, now = call.target.agent_type, validated.revision.number, self._services.clock.now()
            principal = call.principal or e.ANONYMOUS
            incarnation = validated.agent.new_incarnation or derive_incarnation(self._services.store, journal.agent_id)
            journal.append(e.Created(now, name, validated.identity, revision, principal, incarnation))
        agent_type = validated.revision.types[call.target.agent_type]
        if agent_type.retention or agent_type.history_retention:
            note_call(journal, agent_type, self._services.clock.now(), is_query=validated.method.query)

    async def create_parameterless_agent(self, agent_id: str, agent_type: str) -> None:
        """Creates the agent unless it exists, and returns once that is committed. Its constructor runs afterwards."""
        if self._cache.has_agent(agent_id):
            return
        agent, call = self._cache.open(agent_id), Call(Target(agent_type, Arguments()), CONSTRUCT, Arguments())
        revision = self._catalog.get_newest(agent_type)
        self.accept_invocation(ValidatedInvocation(agent, revision, "[]", Method(CONSTRUCT), "{}"), call)
        await agent.journal.sync()

    async def run_query(self, validated: ValidatedInvocation, call: Call, *, is_screening: bool = False) -> str:
        agent = validated.agent
        self._create_agent(validated, call)
        if not agent.journal.status.constructed:
            index = agent.mailbox.accept_invocation(CONSTRUCT, "{}", None, call.principal)
            outcome = await agent.wait_for_outcome(index, 0)
            if outcome.failure and outcome.failure.code != CONSTRUCTED.code:
                raise outcome.failure.as_error()
            agent = self._cache.open_existing(agent.id)
        return await self._queries.answer_query(
            agent, Query(validated.method.name, validated.arguments, call.principal, is_screening)
        )

    async def call(self, call: Call) -> str:
        """Returns the result as JSON. Cancelling the wait does not cancel the invocation."""
        return await self._get_result(await self.validate_invocation(call), call)

    async def _get_result(self, validated: ValidatedInvocation, call: Call) -> str:
        validated.agent.raise_priority()
        if validated.method.query:
            return await self.run_query(validated, call)
        outcome = await validated.agent.wait_for_outcome(*self.accept_invocation(validated, call))
        return unwrap_result(outcome) or await collect_items(validated.agent.journal, outcome, self._services.settings)

    async def open_stream(self, call: Call) -> tuple[str, str | None]:
        """Returns the agent's id once a generator's invocation is committed. For another method, also its result."""
        validated = await self.validate_invocation(call)
        agent = validated.agent
        if not validated.method.stream:
            return agent.id, await self._get_result(validated, call)
        agent.raise_priority()
        # While this waiter exists, a failure is not reported as that of an invocation with no caller.
        outcome = agent.wait_for_outcome(*self.accept_invocation(validated, call))
        try:
            await agent.journal.sync()
        finally:
            discard_future(outcome)
        return agent.id, None

    async def send(self, call: Call) -> None:
        """Returns once the invocation is committed."""
        validated = await self.validate_invocation(call)
        self.accept_invocation(validated, call)
        await validated.agent.journal.sync()
