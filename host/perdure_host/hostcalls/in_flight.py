"""One agent's in-flight host calls.

They belong to the agent, not to its instance. An instance that is unloaded or replaced during a wait leaves them
running, and the next instance finds them here and does not send them again.

A call is working, waiting or suspendable. A waiting call depends on an external event, so it does not keep the host
busy. A suspendable one waits too, and can also be abandoned: its job is launched again when the agent is woken.
"""

import asyncio
import contextlib
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..clock import Clock
from ..errors import MissingPrivilege, PerdureError, StorageError
from ..oplog.entries import Attempt, Effect, End, Read, Start
from ..replay.differences import RequestParts
from ..storage.journal import Journal
from .pacing import STARTS_PER_ITERATION, StartQueue

if TYPE_CHECKING:
    from ..tracing.spans import AgentSpans

CallState = Literal["working", "waiting", "suspendable"]
_MAX_COMMIT_DELAY_SECONDS = 1.0
# Any other call commits its own Start and End.
_DEFERRABLE_ENTRIES = frozenset({Start, End, Read})
_log = logging.getLogger("perdure")


class Job(NamedTuple):
    #: The description of the request that is stored in the oplog. It must contain no credentials.
    request: str
    #: The data that identifies the request. Only its salted hash is stored.
    digest_parts: Sequence[bytes]
    #: Performs the call and returns its outcome, including an error, as a value that CBOR can encode.
    run: Callable[[InFlightCall], Awaitable[Any]]
    #: Overrides the function's effect class, for a call that has a weaker one.
    effect: Effect | None = None
    #: Converts the recorded outcome to the one that the guest receives.
    decode_outcome: Callable[[Any], Any] | None = None
    #: Whether the job first checks for an available outcome. No deadline expires before that check ends.
    checks_ready_first: bool = False
    #: Whether it reads a chunk of a response. Its entries share a later commit, since no peer can notice their loss.
    is_stream_read: bool = False
    #: The parts of the request that a divergence can name.
    parts: RequestParts = ()


class InFlightCall:
    """The state of one host call, which its job reads and updates."""

    def __init__(self, owner: InFlightCalls, start: int, key: str, attempts: Sequence[Attempt] | None) -> None:
        self._owner = owner
        #: The index of the call's Start entry.
        self.start = start
        #: The call's idempotency key.
        self.key = key
        #: Whether an earlier instance made the call, so that the job may have run before.
        self.is_resumed = attempts is not None
        self.attempts = list(attempts or ())
        self.state: CallState = "working"
        #: The agent and the key of the invocation that it waits for.
        self.awaited_invocation: tuple[str, str] | None = None
        self.task: asyncio.Task[None]

    @property
    def journal(self) -> Journal:
        return self._owner.journal

    @property
    def spans(self) -> AgentSpans | None:
        return self._owner.spans

    @property
    def retries(self) -> int:
        return len(self.attempts)

    async def record_retry(
        self, reason: str, until: int = 0, cause: int | str = "", may_be_sent: bool = True, retry_after: float = 0
    ) -> None:
        """Commits an Attempt entry, which says that the call is retried for `reason`, no earlier than `until`."""
        owner = self._owner
        self.attempts.append(Attempt(owner.clock.now(), self.start, reason, until, cause, may_be_sent, retry_after))
        owner.journal.append(self.attempts[-1])
        await owner.journal.sync()

    @contextlib.contextmanager
    def enter_wait(
        self, state: CallState = "waiting", until: int | None = None, promise_token: str | None = None
    ) -> Iterator[None]:
        """`until` is the wake time of a suspendable call, and `promise_token` that of an awaited promise."""
        owner = self._owner
        owner.set_call_state(self.start, self, state, until)
        if promise_token:
            owner.calls_by_promise.setdefault(promise_token, {})[self.start] = self
        owner.on_waiting()
        owner.on_state_change()
        try:
            yield
        finally:
            if promise_token and (calls := owner.calls_by_promise.get(promise_token, {})).get(self.start) is self:
                del calls[self.start]
                if not calls:
                    del owner.calls_by_promise[promise_token]
            owner.set_call_state(self.start, self, "working")
            owner.on_state_change()

    @contextlib.contextmanager
    def enter_throttled_wait(self) -> Iterator[None]:
        self._owner.throttled_count += 1
        try:
            with self.enter_wait():
                yield
        finally:
            self._owner.throttled_count -= 1

    async def sleep_until(self, until: int) -> None:
        """Waits, suspendably, until the time `until` in microseconds since 1970."""
        clock = self._owner.clock
        if until > clock.now():
            with self.enter_wait("suspendable", until):
                await clock.sleep((until - clock.now()) / 1e6)


class InFlightCalls:
    def __init__(
        self,
        journal: Journal,
        clock: Clock,
        on_outcome: Callable[[], None],
        on_waiting: Callable[[], None] = lambda: None,
        on_state_change: Callable[[], None] = lambda: None,
    ) -> None:
        self.journal = journal
        self.clock = clock
        #: How many calls wait for a permit of a rate or concurrency limit.
        self.throttled_count = 0
        #: None while traces are off.
        self.spans: AgentSpans | None = None
        self._on_outcome = on_outcome
        self.on_waiting = on_waiting
        self.on_state_change = on_state_change
        #: Both are keyed by the index of the call's Start entry.
        self.calls: dict[int, InFlightCall] = {}
        self.outcomes: OrderedDict[int, Any] = OrderedDict()
        self.calls_by_promise: dict[str, dict[int, InFlightCall]] = {}
        # Subsets of `calls`, so that no event has to scan them all.
        self._starts_by_state: dict[CallState, set[int]] = {"working": set(), "waiting": set(), "suspendable": set()}
        self._wake_times: dict[int, int] = {}
        self._checking_starts: set[int] = set()
        self._stream_read_starts: set[int] = set()
        self._errors: dict[int, PerdureError] = {}
        self._checked_index = 0
        self._start_queue: StartQueue | None = None
        self._commit_timer: asyncio.TimerHandle | None = None

    def remove_listeners(self) -> None:
        self._on_outcome = self.on_waiting = self.on_state_change = lambda: None

    def __contains__(self, start: int) -> bool:
        return start in self.calls or start in self.outcomes

    @property
    def has_working_call(self) -> bool:
        return bool(self._starts_by_state["working"])

    @property
    def is_checking_ready(self) -> bool:
        return bool(self._checking_starts)

    @property
    def is_reading_stream(self) -> bool:
        return bool(self._stream_read_starts)

    def get_wake_times(self) -> list[int | None] | None:
        """Returns the calls' wake times, and None if some call has none. Returns None unless all are suspendable."""
        if len(self._starts_by_state["suspendable"]) != len(self.calls):
            return None
        return [*self._wake_times.values(), *([None] if len(self._wake_times) < len(self.calls) else [])]

    def set_call_state(self, start: int, call: InFlightCall, state: CallState, until: int | None = None) -> None:
        if self.calls.get(start) is call:
            self._starts_by_state[call.state].remove(start)
            self._starts_by_state[state].add(start)
            self._checking_starts.discard(start)
            self._wake_times.pop(start, None)
            if until is not None:
                self._wake_times[start] = until
            call.state = state

    def _remove_call(self, start: int) -> InFlightCall:
        call = self.calls.pop(start)
        for starts in self._starts_by_state[call.state], self._checking_starts, self._stream_read_starts:
            starts.discard(start)
        self._wake_times.pop(start, None)
        self._errors.pop(start, None)
        return call

    def mark_promise_completed(self, token: str) -> None:
        """Marks the calls that wait for the promise as working. If they were abandoned now, nothing would wake them."""
        for start, in_flight_call in self.calls_by_promise.get(token, {}).items():
            self.set_call_state(start, in_flight_call, "working")
        self.on_state_change()

    def launch_job(self, start: int, job: Job, key: str, attempts: Sequence[Attempt] | None = None) -> None:
        """Starts `job` in a task. `attempts` is given if the call is resumed after replay."""
        in_flight_call = self.calls[start] = InFlightCall(self, start, key, attempts)
        self._starts_by_state["working"].add(start)
        if job.checks_ready_first:
            self._checking_starts.add(start)
        if job.is_stream_read:
            self._stream_read_starts.add(start)
        in_flight_call.task = asyncio.create_task(self._run(start, job, in_flight_call))

    async def _run(self, start: int, job: Job, in_flight_call: InFlightCall) -> None:
        journal = self.journal
        try:
            # The Start entry often shares the commit of the previous call's outcome, which has run by now.
            if not job.is_stream_read and (journal.error or not journal.is_committed):
                await journal.sync()
            if len(self.calls) > STARTS_PER_ITERATION or (self._start_queue and self._start_queue.is_active):
                self._start_queue = self._start_queue or StartQueue()
                await self._start_queue.wait_for_start()
            outcome = await job.run(in_flight_call)
        except StorageError as error:
            journal.close(error)
            return
        except MissingPrivilege as error:
            # The call stays open and the agent is blocked, so that it resumes once the privilege is granted.
            self._errors[start] = error
            self._on_outcome()
            return
        except Exception as error:
            # A bug in the host is not recorded as an outcome. The call stays open, as after a crash.
            _log.exception("the host failed in the call at index %d of %s", start, journal.agent_id)
            self._errors[start] = PerdureError(
                f"the host failed in the call at index {start} of {journal.agent_id} ({type(error).__name__}); "
                "its log has the traceback"
            )
            self._on_outcome()
            return
        self._remove_call(start)
        self.outcomes[start] = outcome
        journal.append(End(self.clock.now(), start, outcome))
        # In this order the guest runs before the commit, so its next step can share it.
        self._on_outcome()
        if job.is_stream_read:
            self._defer_commit()
        else:
            journal.flush()

    def commit_before_wait(self) -> None:
        """Requests a commit as the guest parks, or defers it if it reads a stream and no new entry needs one."""
        journal = self.journal
        new_count, self._checked_index = journal.last - self._checked_index, journal.last
        if self.is_reading_stream and all(
            type(entry) in _DEFERRABLE_ENTRIES for entry in journal.buffer[max(0, len(journal.buffer) - new_count) :]
        ):
            self._defer_commit()
        else:
            journal.flush()

    def _defer_commit(self) -> None:
        if self._commit_timer is None:
            self._commit_timer = asyncio.get_running_loop().call_later(_MAX_COMMIT_DELAY_SECONDS, self._commit_deferred)

    def _commit_deferred(self) -> None:
        self._commit_timer = None
        if self.journal.buffer and not self.journal.error:
            self.journal.flush()

    def take_error(self) -> PerdureError | None:
        """Removes the jobs that raised, so that the next instance launches them again, and returns one's error."""
        errors = dict(self._errors)
        for start in errors:
            self._remove_call(start)
        return next(iter(errors.values()), None)

    def cancel(self, start: int) -> None:
        """Closes a call in the oplog, unless it has ended already."""
        if start in self.outcomes:
            del self.outcomes[start]
            return
        if start in self.calls:
            self._remove_call(start).task.cancel()
        self.journal.append(End(self.clock.now(), start, None))

    def abandon_calls(self, is_selected: Callable[[int], bool]) -> None:
        """Like `abandon_all`, for each call whose Start's index `is_selected` accepts."""
        for start in list(filter(is_selected, self.calls)):
            self._remove_call(start).task.cancel()
        for start in list(filter(is_selected, self.outcomes)):
            del self.outcomes[start]
        self.on_state_change()

    def abandon_all(self) -> None:
        """Cancels all jobs and records nothing, as a crash would."""
        for start in list(self.calls):
            self._remove_call(start).task.cancel()
        self.outcomes.clear()
        self.on_state_change()
