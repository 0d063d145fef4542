"""The `MessageRouter` that delivers to the agents that this host owns, and detects deadlocks between them."""

import contextlib
from typing import Any

from perdure import codec

from ..errors import InvalidRequest, NotFound
from ..hostcalls.messaging import AgentMessage, ItemPage
from ..hostcalls.services import Services
from ..ids import format_agent_id, format_agent_principal
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from .agent import Agent
from .busy_counter import BusyCounter
from .cache import AgentCache
from .cancellation import cancel_even_if_running, cancel_if_not_started
from .dispatcher import Dispatcher
from .items import collect_items, read_items
from .mailbox import unwrap_result
from .references import Arguments, Call, Target, encode_json

_WaitEdge = tuple[str, str]


def _parse_json(text: str, kind: type, description: str) -> Any:
    with contextlib.suppress(codec.CodecError):
        if isinstance(value := codec.loads(text), kind):
            return value
    raise InvalidRequest(f"{description} is not valid JSON of the right kind, or is nested too deeply")


def _parse_target(agent_type: str, identity: str, phantom: str | None) -> Target:
    return Target(agent_type, Arguments(_parse_json(identity, list, "the agent's identity")), phantom)


class LocalMessageRouter:
    def __init__(
        self,
        services: Services,
        catalog: Catalog,
        cache: AgentCache,
        dispatcher: Dispatcher,
        busy_counter: BusyCounter,
        *,
        resume: bool,
    ) -> None:
        self._services = services
        self._catalog = catalog
        self._cache = cache
        self._dispatcher = dispatcher
        self._busy_counter = busy_counter
        self._resume = resume

    async def resolve_agent_id(self, agent_type: str, identity: str, phantom: str | None) -> str:
        target, dispatcher = _parse_target(agent_type, identity, phantom), self._dispatcher
        literal_id = format_agent_id(agent_type, target.arguments.positional, phantom)
        # A sender resolves the id for each message, and a later message must not overtake this one.
        return (await dispatcher.run_in_order(literal_id, lambda: dispatcher.identify_agent(target)))[0]

    async def create_agent(self, agent: str, agent_type: str) -> None:
        # The deployment may have run on another host.
        self._catalog.load_new_revisions()
        await self._dispatcher.create_parameterless_agent(agent, agent_type)

    async def _submit_message(
        self, agent: str, agent_message: AgentMessage, due: int, *, is_awaited: bool
    ) -> str | None:
        """Queues the invocation and returns None, or returns the result of an awaited query."""
        if self._services.store.is_remote:
            await self._dispatcher.run_in_order(agent, lambda: self._cache.prefetch_agent(agent, agent_message.key))
        # Precedes validation: the agent may have accepted the invocation on a revision with other methods.
        if self._cache.open(agent).journal.find_key(agent_message.key):
            self._cache.open(agent).schedule_run()
            return None
        named = _parse_json(agent_message.arguments, dict, f"the input of {agent_message.method}")
        principal = format_agent_principal(agent_message.sender)
        call = Call(
            _parse_target(*agent_message.to), agent_message.method, Arguments((), named), agent_message.key, principal
        )
        validated = await self._dispatcher.validate_invocation(call)
        if validated.method.query and is_awaited:
            return await self._dispatcher.run_query(validated, call)
        self._dispatcher.accept_invocation(validated, call, due)
        return None

    async def deliver_message(self, agent: str, agent_message: AgentMessage, due: int) -> None:
        await self._submit_message(agent, agent_message, due, is_awaited=False)
        await self._cache.open_existing(agent).journal.sync()

    async def invoke(self, agent: str, agent_message: AgentMessage) -> str:
        with self._busy_counter:
            query_result = await self._submit_message(agent, agent_message, 0, is_awaited=True)
            return query_result or str(await self._get_result(agent, agent_message.key, agent_message.sender))

    def _find_invocation(self, agent: str, key: str) -> tuple[Agent, int, int]:
        recipient = self._cache.open_existing(agent)
        return recipient, *recipient.mailbox.find_invocation(key)

    async def result(self, agent: str, key: str, waiter: str | None) -> str | None:
        with self._busy_counter:
            await self._cache.prefetch_agent(agent, key)
            return await self._get_result(agent, key, waiter)

    async def _get_result(self, agent: str, key: str, waiter: str | None) -> str | None:
        recipient, invocation_index, outcome_index = self._find_invocation(agent, key)
        is_open = recipient.mailbox.is_open(invocation_index)
        if is_open and waiter is None:
            return None
        outcome = recipient.wait_for_outcome(invocation_index, outcome_index)
        try:
            if is_open and waiter and recipient.in_flight.calls:
                await self._break_cycle(waiter, (agent, key))
            with self._busy_counter.pause_work():
                finished = await outcome
        finally:
            outcome.cancel()
        return unwrap_result(finished) or await collect_items(recipient.journal, finished, self._services.settings)

    async def read_items(self, agent: str, key: str, after: int, waiter: str) -> ItemPage:
        with self._busy_counter:
            if self._cache.open_existing(agent).in_flight.calls:
                await self._break_cycle(waiter, (agent, key))
            return await read_items(*self._find_invocation(agent, key), after, self._busy_counter)

    async def _break_cycle(self, waiter: str, first: _WaitEdge) -> None:
        """Searches the wait graph for a cycle back to `waiter`, and cancels one invocation in it.

        A waiter records its edge before it searches, so the last edge of a cycle always detects it.
        """
        router = self._services.message_router
        paths, visited = [[first]], set()
        while paths:
            path = paths.pop()
            agent, key = path[-1]
            if (edges := await router.get_wait_edges(agent, key)) is None or agent in visited:
                continue
            if agent == waiter:
                cycle = " -> ".join([waiter, *(agent for agent, _ in path)])
                message = f"a cycle of waiting calls: {cycle}; make one of them one-way with send()"
                # Only an invocation that has not started can fail with no effect.
                for edge in path:
                    if await router.cancel_invocation(*edge, "cycle", message):
                        return
                continue
            visited.add(agent)
            paths += [[*path, (callee, callee_key)] for callee, callee_key in edges]

    async def cancel_invocation(self, agent: str, key: str, code: str, message: str) -> bool:
        recipient, invocation_index, outcome_index = self._find_invocation(agent, key)
        journal = recipient.journal
        if recipient.mailbox.is_open(invocation_index):
            is_dropped = cancel_if_not_started(recipient, invocation_index, e.Failure(code, "", message))
        else:
            outcome = journal.read_entry(outcome_index) if outcome_index else None
            # An invocation that a revert kept in the queue may have run since.
            is_dropped = journal.status.is_reverted(max(invocation_index, outcome_index)) or (
                isinstance(outcome, e.Dropped) and outcome.failure.code == code
            )
        await journal.sync()
        return is_dropped

    async def cancel_running_invocation(self, agent: str, key: str) -> bool:
        recipient, invocation_index, outcome_index = self._find_invocation(agent, key)
        is_cancelled = cancel_even_if_running(
            recipient, invocation_index, outcome_index, self._catalog, self._services.clock
        )
        await recipient.journal.sync()
        return is_cancelled

    async def get_wait_edges(self, agent: str, key: str) -> list[_WaitEdge] | None:
        recipient = self._cache.agents.get(agent)
        if not (recipient and (indexes := recipient.journal.find_key(key)) and recipient.mailbox.is_open(indexes[0])):
            return None
        return [
            in_flight_call.awaited_invocation
            for in_flight_call in recipient.in_flight.calls.values()
            if in_flight_call.awaited_invocation
        ]

    def _get_promise_owner(self, agent: str) -> Agent:
        try:
            return self._cache.open_existing(agent)
        except NotFound:
            # The same message as for a wrong token, so that a guessed id does not reveal which agents exist.
            raise NotFound("there is no such promise") from None

    async def complete_promise(self, agent: str, token: str, value: str, by: str) -> bool:
        owner = self._get_promise_owner(agent)
        promise, completed = owner.promises.find_promise(token)
        if completed is None:
            description = "the promise's value"
            value = encode_json(
                description, _parse_json(value, object, description), self._services.settings.max_payload_bytes
            )
            component = await self._catalog.load_component(self._catalog.get(owner.journal.status.revision))
            await component.call_validator("check-promise", promise.value_type, value)
            owner = self._get_promise_owner(agent)
            completed = owner.promises.find_promise(token)[1]
        if completed is None:
            owner.promises.complete_promise(token, self._services.clock.now(), value, by)
            owner.in_flight.mark_promise_completed(token)
            owner.mark_runnable(run_now=self._resume or owner.mailbox.has_waiters)
        await owner.journal.sync()
        return completed is None or completed.by == by

    async def get_promise_value(self, agent: str, token: str, wait: bool) -> str | None:
        owner = self._get_promise_owner(agent)
        with self._busy_counter:
            while not (completed := owner.promises.find_promise(token)[1]):
                if not wait:
                    return None
                with self._busy_counter.pause_work():
                    await owner.promises.wait_for_change(token)
            await owner.journal.sync()
            return completed.value
