"""Admits requests to `@webhook` methods. Anyone can send one, so what a forger can make the host store is bounded.

A request is screened before it is stored: its method runs read-only on a query replica, up to its first effect. One
that raises an exception there, or that changes nothing, is answered and not stored. Screening costs a recovery when the
method does change something, so such a request exempts a number of its successors, until one of them fails.
"""

import asyncio
import logging
import weakref
from time import monotonic

from ..errors import InvocationError, NotFound, Overloaded
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from .agent import Agent
from .cache import AgentCache
from .dispatcher import Dispatcher
from .items import discard_future
from .mailbox import escape_control_characters, unwrap_result
from .queries import StateUnavailable
from .references import Arguments, Call, Target

_UNSCREENED_REQUESTS = 100
_MAX_QUEUED_INVOCATIONS = 100
#: After this many consecutive failures, the interval between two stored requests doubles with each further one.
_MAX_FAILURES_WITHOUT_DELAY = 20
#: How long a request waits for its outcome. It is then acknowledged, since it is on disk.
_OUTCOME_SECONDS = 5
_LOG_INTERVAL_SECONDS = 1
_log = logging.getLogger("perdure")


class Webhooks:
    def __init__(self, services: Services, catalog: Catalog, cache: AgentCache, dispatcher: Dispatcher) -> None:
        self._clock = services.clock
        self._catalog = catalog
        self._cache = cache
        self._dispatcher = dispatcher
        self._unscreened_counts: weakref.WeakKeyDictionary[Agent, int] = weakref.WeakKeyDictionary()
        self._logged_at = -_LOG_INTERVAL_SECONDS - 0.0

    async def receive_request(self, target: Target, method: str, request: object, key: str | None) -> str | None:
        """Returns the method's result as JSON, or None if the invocation is stored but has not finished in time."""
        call = await self._create_call(target, method, request, key)
        validated = await self._dispatcher.validate_invocation(call)
        agent = validated.agent
        if not (key and agent.journal.find_key(key)):
            self._check_limits(agent)
            if self._unscreened_counts.get(agent, 0) > 0:
                self._unscreened_counts[agent] -= 1
            else:
                try:
                    result = await self._dispatcher.run_query(validated, call, is_screening=True)
                except InvocationError as error:
                    self._report_rejection(agent, method, error)
                    raise
                if result and agent.journal.status.has_work:
                    raise StateUnavailable(f"{agent.id} is busy, and the request may matter once it is not")
                if result:
                    return result
                validated = await self._dispatcher.validate_invocation(call)
                self._check_limits(agent := validated.agent)
                self._unscreened_counts[agent] = _UNSCREENED_REQUESTS
        outcome = agent.wait_for_outcome(*self._dispatcher.accept_invocation(validated, call))
        try:
            if not (await asyncio.wait([outcome], timeout=_OUTCOME_SECONDS))[0]:
                await agent.journal.sync()
                return None
            return unwrap_result(outcome.result())
        except InvocationError as error:
            self._unscreened_counts.pop(agent, None)
            self._report_rejection(agent, method, error)
            raise
        finally:
            discard_future(outcome)

    async def _create_call(self, target: Target, name: str, request: object, key: str | None) -> Call:
        """Raises NotFound unless `name` is a webhook of an agent that exists, or of its type's only agent."""
        agent_id = (await self._dispatcher.identify_agent(target))[0]
        journal = self._cache.open(agent_id).journal
        revision = (
            self._catalog.get(journal.status.revision) if journal.last else self._catalog.get_newest(target.agent_type)
        )
        agent_type = revision.types[target.agent_type]
        method = agent_type.get_method(name)
        if not method.webhook or not (journal.last or not (agent_type.parameters or target.phantom)):
            raise NotFound(f"{agent_id} does not exist, or has no webhook {name!r}")
        return Call(target, name, Arguments((), {method.parameters[0].name: request}), key)

    def _check_limits(self, agent: Agent) -> None:
        journal, status = agent.journal, agent.journal.status
        if len(status.queue) >= _MAX_QUEUED_INVOCATIONS:
            raise Overloaded(f"{agent.id} has {_MAX_QUEUED_INVOCATIONS} calls queued, and takes no webhook request")
        if (excess_count := status.consecutive_failure_count - _MAX_FAILURES_WITHOUT_DELAY) >= 0:
            failure: e.Entry = journal.read_entry(status.last_failure_index)
            if status.queue or self._clock.now() - failure.time < 1_000_000 << min(excess_count, 40):
                raise Overloaded(f"the last {status.consecutive_failure_count} calls of {agent.id} have failed")

    def _report_rejection(self, agent: Agent, method: str, error: InvocationError) -> None:
        """Logs the cause, which the sender is not told."""
        if monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS:
            self._logged_at = monotonic()
            details = escape_control_characters(f"{error}\n{error.traceback}".rstrip())
            fields = {"agent": agent.id, "method": method, "code": error.code}
            _log.error("the webhook %s.%s rejected a request: %s", agent.id, method, details, extra={"fields": fields})
