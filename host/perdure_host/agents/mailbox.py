"""An agent's invocations, from acceptance to outcome. No caller receives an outcome before it is committed."""

import asyncio
import logging
import operator
import re

from perdure import codec

from ..capabilities.perdure.promises import PROMISE_KEY
from ..errors import Conflict, InvalidRequest, NotFound, Overloaded
from ..hostcalls.keys import COMMAND_KEY as COMMAND_KEY
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..replay.status import AGENT_FAILURE_CODES
from ..settings import format_setting_name
from ..storage.journal import Journal
from ..time_slices import resolve_future

MAX_KEY_BYTES = 1024
_MAX_DUE_BATCH = 64
# An entry with longer arguments is uncached when its caller stops waiting.
_MAX_CACHED_ARGUMENTS_LENGTH = 1024
CANCELLATION = e.Failure(e.CANCELLED, "", "the call was cancelled")
REVERTED = e.Failure("reverted", "", "the call was reverted")
#: The stored method name of an invocation that only runs the constructor, and the failure that it is dropped with.
CONSTRUCT, CONSTRUCTED = "", e.Failure("constructed", "", "the agent is ready for queries")

# An application's log handler may write to a terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_log = logging.getLogger("perdure")

Outcome = e.Finished | e.Dropped


def unwrap_result(outcome: Outcome) -> str:
    """Returns the result as JSON, or `STREAMED_RESULT`. Raises InvocationError for a failure."""
    if outcome.failure:
        raise outcome.failure.as_error()
    assert isinstance(outcome, e.Finished)
    return "null" if outcome.result is None else outcome.result


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def check_key(key: str) -> None:
    if not key or key.startswith(PROMISE_KEY) or not key.isprintable() or len(key.encode()) > MAX_KEY_BYTES:
        raise InvalidRequest(f"an idempotency key must be 1 to {MAX_KEY_BYTES} bytes of printable text")


class Mailbox:
    def __init__(self, journal: Journal, services: Services) -> None:
        self._journal = journal
        self._services = services
        self._waiters: dict[int, list[asyncio.Future[Outcome]]] = {}
        # Only awaited invocations, so that a long queue of one-way invocations takes no memory.
        self._cached_entries: dict[int, e.Queued] = {}
        # The open invocations that a client has resubmitted with its own key, and so can poll again later.
        self._resubmitted_indexes: set[int] = set()

    @property
    def has_waiters(self) -> bool:
        return any(not waiter.done() for waiters in self._waiters.values() for waiter in waiters)

    def is_awaited(self, invocation_index: int) -> bool:
        return any(not waiter.done() for waiter in self._waiters.get(invocation_index, ()))

    def get_queued_entry(self, invocation_index: int) -> e.Queued:
        entry = self._cached_entries.get(invocation_index) or self._journal.read_entry(invocation_index)
        assert isinstance(entry, e.Queued)
        return entry

    async def fetch_queued_entry(self, invocation_index: int) -> e.Queued:
        entry = self._cached_entries.get(invocation_index) or await self._journal.fetch_entry(invocation_index)
        assert isinstance(entry, e.Queued)
        return entry

    def find_by_key(self, key: str, method: str, arguments: str, principal: str | None) -> tuple[int, int] | None:
        """Returns the index of the invocation with `key` and that of its outcome, which is 0 until it has one."""
        indexes = self._journal.find_key(key)
        if indexes:
            earlier = self.get_queued_entry(indexes[0])
            if earlier.principal != principal:
                raise Conflict(f"another principal has used the key {key!r} with {self._journal.agent_id}")
            if earlier.method != method or not _is_same_json(earlier.arguments, arguments):
                raise Conflict(
                    f"{self._journal.agent_id} already has a call with the key {key!r} "
                    f"and {'other arguments' if earlier.method == method else 'another method'}"
                )
            if not indexes[1] and not key.startswith(COMMAND_KEY):
                self._resubmitted_indexes.add(indexes[0])
        return indexes

    def find_invocation(self, key: str, principal: str | None = None) -> tuple[int, int]:
        """Like `find_by_key`, but raises NotFound if there is none, or if `principal` is given and is not its own."""
        indexes = self._journal.find_key(key) if key.isprintable() and not key.startswith(PROMISE_KEY) else None
        if not indexes or (principal and principal != (self.get_queued_entry(indexes[0]).principal or e.ANONYMOUS)):
            raise NotFound(f"{self._journal.agent_id} has no call with the key {key!r}")
        return indexes

    def accept_invocation(
        self, method: str, arguments: str, key: str | None, principal: str | None, due: int = 0
    ) -> int:
        journal, limit = self._journal, self._services.settings.max_queue
        if journal.status.timers:
            self.queue_due_invocations()
        if len(journal.status.queue) + len(journal.status.timers) >= limit:
            raise Overloaded(f"{journal.agent_id} has {limit:,} calls queued ({format_setting_name('max_queue')})")
        trace_context = tracer.format_current_context() if (tracer := self._services.tracer) else None
        entry = e.Queued(self._services.clock.now(), method, arguments, key, principal, due, None, trace_context)
        invocation_index = journal.append(entry)
        if key is not None:
            journal.put_key(key, invocation_index, 0)
        return invocation_index

    def queue_due_invocations(self) -> None:
        """Moves the scheduled invocations that are due to the queue. Of a large backlog, each call moves a part."""
        status, now = self._journal.status, self._services.clock.now()
        for _ in range(_MAX_DUE_BATCH):
            if not (status.timers and status.timers[0][0] <= now and status.failure is None):
                return
            self._journal.append(e.Due(now, status.timers[0][1]))

    def get_failure_code(self, outcome_index: int) -> str | None:
        """Returns the code of the failure at `outcome_index`, or None if that is 0 or holds a result."""
        outcome = self._journal.read_entry(outcome_index) if outcome_index else None
        return outcome.failure.code if isinstance(outcome, Outcome) and outcome.failure else None

    def is_open(self, invocation_index: int) -> bool:
        status = self._journal.status
        return invocation_index in status.queue or invocation_index in map(operator.itemgetter(1), status.timers)

    def wait_for_outcome(self, invocation_index: int, outcome_index: int = 0) -> asyncio.Future[Outcome]:
        """Returns a future of the committed outcome. `outcome_index` is 0 if the invocation has none yet."""
        journal = self._journal
        waiter: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        if journal.status.reverted and self.is_open(invocation_index):
            # A revert has restored a timer that had been closed.
            outcome_index = 0
        elif journal.status.reverted and (not outcome_index or journal.status.is_reverted(outcome_index)):
            self._resolve_waiters([waiter], e.Dropped(0, invocation_index, REVERTED))
            return waiter
        if outcome_index:
            entry = journal.read_entry(outcome_index)
            assert isinstance(entry, Outcome)
            self._resolve_waiters([waiter], entry)
        else:
            # Discards cancelled waiters, which would accumulate if a client keeps timing out and retrying.
            earlier = self._waiters.get(invocation_index)
            self._waiters[invocation_index] = (
                [*(other for other in earlier if not other.done()), waiter] if earlier else [waiter]
            )
            if invocation_index == journal.status.running:
                # Its worker has the entry, and a subscriber waits again for each page of items.
                return waiter
            queued = self._cached_entries[invocation_index] = self.get_queued_entry(invocation_index)
            if len(queued.arguments) > _MAX_CACHED_ARGUMENTS_LENGTH:
                waiter.add_done_callback(
                    lambda _: self.is_awaited(invocation_index) or self._cached_entries.pop(invocation_index, None)
                )
        return waiter

    def complete_invocation(self, index: int, outcome: Outcome, queued: e.Queued) -> None:
        """Resolves the waiters of an invocation after the next commit. `outcome` was just appended at `index`."""
        self._cached_entries.pop(outcome.call, None)
        self._resubmitted_indexes.discard(outcome.call)
        failure = outcome.failure
        if failure and failure.code in AGENT_FAILURE_CODES and not self.is_awaited(outcome.call):
            self._journal.after_commit(lambda error: None if error else self._report_failure(queued, failure))
        if queued.key is not None:
            self._journal.put_key(queued.key, outcome.call, index)
        self._resolve_waiters(self._waiters.pop(outcome.call, []), outcome)

    def _report_failure(self, queued: e.Queued, failure: e.Failure) -> None:
        """Logs and counts the failure of an invocation that no caller waits for."""
        agent_id, method = self._journal.agent_id, queued.method or "__init__"
        self._services.background_failure_counts[self._journal.status.agent_type, method] += 1
        details = f"{failure.as_error()}\n{failure.traceback}".rstrip()
        _log.error(
            "the %s call %s.%s failed: %s",
            "scheduled" if queued.due else "queued",
            agent_id,
            method,
            escape_control_characters(details),
            extra={"fields": {"agent": agent_id, "method": method, "key": queued.key, "code": failure.code}},
        )

    def _resolve_waiters(self, waiters: list[asyncio.Future[Outcome]], outcome: Outcome) -> None:
        def resolve_waiters(error: Exception | None) -> None:
            for waiter in waiters:
                resolve_future(waiter, outcome, error)

        self._journal.after_commit(resolve_waiters)
        self._journal.flush()

    def drop_invocation(self, invocation_index: int, failure: e.Failure) -> None:
        queued, outcome = (
            self.get_queued_entry(invocation_index),
            e.Dropped(self._services.clock.now(), invocation_index, failure),
        )
        self.complete_invocation(self._journal.append(outcome), outcome, queued)

    def release_construction_waiters(self) -> None:
        """Drops the CONSTRUCT invocations, so that their queries do not wait for earlier queued invocations."""
        for invocation_index in [
            invocation_index for invocation_index, queued in self._cached_entries.items() if queued.method == CONSTRUCT
        ]:
            self.drop_invocation(invocation_index, CONSTRUCTED)

    def reject_pending_invocations(self, error: Exception, failure: e.Failure) -> None:
        """Fails all waiters with `error`, because the agent cannot start.

        Drops with `failure` each awaited invocation whose caller has no idempotency key to retrieve its result with.
        """
        for invocation_index, queued in list(self._cached_entries.items()):
            if invocation_index != self._journal.status.running and (queued.key or COMMAND_KEY).startswith(COMMAND_KEY):
                self.drop_invocation(invocation_index, failure)
        self.fail_waiters(error)

    def reject_awaited_invocations(self, failure: e.Failure) -> None:
        """Fails every waiter of a failed agent with `failure`. Invocations with no waiter run after a revert.

        A waiter treats the failure as final, so its invocation is dropped, unless it only polls one accepted earlier.
        """
        for invocation_index in [
            invocation_index
            for invocation_index in self._waiters
            if self.is_awaited(invocation_index) and invocation_index not in self._resubmitted_indexes
        ]:
            self.drop_invocation(invocation_index, failure)
        self.fail_waiters(e.Failure(failure.code, "", f"{failure.message}, and this call then runs").as_error())

    def fail_reverted_waiters(self) -> None:
        """Resolves the waiters of the invocations that a revert has dropped."""
        status = self._journal.status
        open_indexes = {*status.queue, *(invocation_index for _, invocation_index in status.timers)}
        self._resubmitted_indexes &= open_indexes
        for invocation_index in self._waiters.keys() - open_indexes:
            self._cached_entries.pop(invocation_index, None)
            self._resolve_waiters(self._waiters.pop(invocation_index), e.Dropped(0, invocation_index, REVERTED))

    def fail_waiters(self, error: Exception) -> None:
        """Fails all waiters with `error`. Their invocations stay queued."""
        for waiters in self._waiters.values():
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_exception(error)
        self._waiters, self._cached_entries = {}, {}


def _is_same_json(left: str, right: str) -> bool:
    return left == right or codec.dumps(_sort_keys(codec.loads(left))) == codec.dumps(_sort_keys(codec.loads(right)))


def _sort_keys(value: object) -> object:
    if isinstance(value, dict):
        return {key: _sort_keys(value[key]) for key in sorted(value)}
    return list(map(_sort_keys, value)) if isinstance(value, list) else value
