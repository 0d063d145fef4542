"""The host calls that an instance has started and whose outcome it has not taken, and the waits for them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any, Protocol

from ..errors import Trap
from ..oplog import entries as e
from ..replay.cursor import WAIT, Cursor
from ..replay.differences import hash_parts
from ..time_slices import resolve_future
from .in_flight import InFlightCalls, Job
from .mode import Mode
from .recorder import EffectAttempted, EndOfOplog, Recorder
from .wait_sets import WaitSet

#: ("finished", call), ("deadline", None), ("cancelled", None) or ("query", its method and arguments).
Wake = tuple[str, Any]
NextQuery = Callable[[], Awaitable[tuple[str, str] | None]]
OnAnswer = Callable[[tuple[str, Any], bool], None]
_CANCELLED_WAKE: Wake = "cancelled", None


def _create_wake(call: int | None) -> Wake:
    return "deadline" if call is None else "finished", call


class CallResource(Protocol):
    """Something that a call opens and that outlives its outcome, such as a streamed response."""

    def close(self) -> None: ...


class OpenCalls:
    def __init__(
        self,
        recorder: Recorder,
        pending: InFlightCalls | None,
        on_parked: Callable[[], None],
        on_woken: Callable[[], None],
    ) -> None:
        self._recorder = recorder
        self._pending = pending
        #: Each with the `operation_index` at its start, by the index of its Start.
        self._open: dict[int, tuple[Job, int | None]] = {}
        #: By call. Cancelling the call closes its resource, also after the guest has taken its outcome.
        self.resources: dict[int, CallResource] = {}
        self._cancelled_on_replay: list[int] = []
        self._outcomes: dict[int, Any] = {}
        self._wait_sets: dict[int, WaitSet] = {}
        self._sets_by_call: dict[int, set[WaitSet]] = {}
        self._wait_future: asyncio.Future[None] | None = None
        #: While the guest is parked: the wall time of its deadline, if it has one.
        self.wake_at: int | None = None
        self.on_parked = on_parked
        self._on_woken = on_woken
        self._query_handlers: tuple[NextQuery, OnAnswer] | None = None

    def close(self) -> None:
        """Drops the references to the session, which form cycles. Only `wake_at` and `wake_guest` stay usable."""
        self._query_handlers = None
        self._open.clear()
        self.resources.clear()
        del self._recorder

    @property
    def pending(self) -> InFlightCalls:
        assert self._pending is not None, "only a live recorder has calls in flight"
        return self._pending

    @property
    def parked(self) -> bool:
        return self._wait_future is not None and not self._wait_future.done()

    def start(self, function: str, effect: e.Effect, job: Job) -> int:
        recorder = self._recorder
        digest = recorder.compute_digest(job.digest_parts)
        now, part_hashes = recorder.services.clock.now(), hash_parts(job.parts, recorder.status.salt)
        step = e.Start(now, function, effect, job.request, digest, recorder.key_version, part_hashes)
        start = recorder.match_or_record(step, job.parts)
        self._open[start] = job, recorder.operation_index
        if not recorder.cursor:
            self.pending.launch_job(start, job, recorder.keys.derive_call_key(start, step, recorder.operation_index))
        return start

    def resume_open_calls(self, cursor: Cursor) -> None:
        """On going live, relaunches each call that has no outcome, under its original Start."""
        recorder, keys = self._recorder, {}
        if recorder.journal.status.running is not None:
            keys = recorder.keys.recover_call_keys({start: index for start, (_, index) in self._open.items()})
        for start, (job, _) in self._open.items():
            if start in cursor.outcomes:
                self.pending.outcomes[start] = cursor.outcomes[start]
            elif start not in self.pending:
                self.pending.launch_job(start, job, keys[start], cursor.retries.get(start, ()))
        for start in self._cancelled_on_replay:
            if start not in cursor.outcomes:
                self.pending.cancel(start)
        self._cancelled_on_replay.clear()
        for taken in self.pending.outcomes.keys() - self._open.keys():
            del self.pending.outcomes[taken]

    def take_outcome(self, call: int) -> Any:
        """Removes and returns the outcome of a call that `wait` has reported."""
        if call not in self._outcomes:
            raise Trap(f"the guest took the outcome of call {call} twice, or without waiting for it")
        return self._outcomes.pop(call)

    def cancel(self, call: int) -> None:
        self._outcomes.pop(call, None)
        if self._recorder.mode.is_unrecorded:
            return
        if resource := self.resources.pop(call, None):
            resource.close()
        if call not in self._open:
            return
        self._close_call(call)
        if self._recorder.cursor:
            self._cancelled_on_replay.append(call)
        else:
            self.pending.cancel(call)

    def _close_call(self, call: int) -> Job:
        for wait_set in self._sets_by_call.pop(call, ()):
            wait_set.mark_closed(call)
        return self._open.pop(call)[0]

    def cancel_after(self, index: int) -> None:
        """Cancels the open calls of the invocation or operation that began at `index`."""
        if not index:
            self._wait_sets.clear()
        if self._open or self._outcomes or self.resources:
            for call in [*self._open, *self._outcomes, *self.resources]:
                if call > index:
                    self.cancel(call)

    def clear_replayed_cancellations(self) -> None:
        """Forgets replayed cancellations after an invocation's end was matched, since the oplog has closed all its
        calls.
        """
        self._cancelled_on_replay.clear()

    def follow_oplog(self, next_query: NextQuery, on_answer: OnAnswer) -> None:
        """Makes a dry run answer queries when the oplog ends in a wait.

        `next_query` returns None if the oplog has grown.
        """
        self._query_handlers = next_query, on_answer

    def answer_query(self, outcome: tuple[str, Any], changed: bool) -> None:
        if not (self._query_handlers and self._recorder.read_only):
            raise Trap("the guest answered a query that was not asked")
        self._query_handlers[1](outcome, changed)

    def wait_for_set(
        self, set_id: int, added: Sequence[int], removed: Sequence[int], deadline: int | None
    ) -> Wake | Coroutine[Any, Any, Wake]:
        wait_set = self._wait_sets.get(set_id) or self._wait_sets.setdefault(set_id, WaitSet())
        wait_set.apply_changes(added, removed, self._open)
        for added_call in added:
            if added_call in self._open:
                self._sets_by_call.setdefault(added_call, set()).add(wait_set)
        if (call := wait_set.find_closed_call()) is not None:
            return _create_wake(call)
        return self.wait_or_query(wait_set.members, deadline)

    def wait_or_query(self, calls: Collection[int], deadline: int | None) -> Wake | Coroutine[Any, Any, Wake]:
        try:
            return self.wait(calls, deadline)
        except EndOfOplog:
            if not self._query_handlers:
                raise
            return self._take_query(self._query_handlers[0], calls, deadline)

    async def _take_query(self, next_query: NextQuery, calls: Collection[int], deadline: int | None) -> Wake:
        while not (query := await next_query()):
            with contextlib.suppress(EndOfOplog):
                wake = self.wait(calls, deadline)
                assert not isinstance(wake, Coroutine), "replay never parks"
                return wake
        return "query", query

    def wait(
        self, calls: Collection[int], deadline: int | None, *, is_cancellable: bool = True
    ) -> Wake | Coroutine[Any, Any, Wake]:
        recorder = self._recorder
        if recorder.mode.is_unrecorded:
            calls = ()
        # The members of a wait set are known to be open.
        for call in () if type(calls) is set else calls:
            if call in self._outcomes:
                return _create_wake(call)
            if call not in self._open:
                raise Trap(f"the guest waited for call {call}, which is not open")
        if not calls and deadline is None:
            raise Trap("the guest waited for nothing, for ever")
        if recorder.mode is Mode.IMPORT:
            return _create_wake(None)
        # A wait for one call with no deadline has only one possible result, so it is not recorded.
        is_unambiguous = len(calls) == 1 and deadline is None
        if (cursor := recorder.cursor) and is_unambiguous:
            (call,) = calls
            if (reached := cursor.reach_outcome(call)) is True:
                return self._report_outcome(call, cursor.outcomes)
            if reached:
                recorder.time, recorder.is_cancelled = reached.time, True
                return _CANCELLED_WAKE
            recorder.go_live()
        elif cursor and (recorded := recorder.replay_read(WAIT, deadline)):
            if recorded.response is None:
                return _create_wake(None)
            if recorded.response == e.CANCELLED and is_cancellable and recorder.is_cancellable:
                recorder.is_cancelled = True
                return _CANCELLED_WAKE
            if recorded.response not in calls or recorded.response not in cursor.outcomes:
                raise cursor.create_divergence(recorded, "to wait for other calls")
            return self._report_outcome(recorded.response, cursor.outcomes)
        return self._wait_live(calls, deadline, recorded=not is_unambiguous, is_cancellable=is_cancellable)

    def _report_outcome(self, call: int, outcomes: dict[int, Any]) -> Wake:
        decode_outcome, outcome = self._close_call(call).decode_outcome, outcomes.pop(call)
        self._outcomes[call] = decode_outcome(outcome) if decode_outcome else outcome
        return _create_wake(call)

    async def _wait_live(
        self, calls: Collection[int], deadline: int | None, *, recorded: bool, is_cancellable: bool
    ) -> Wake:
        recorder, expected = self._recorder, calls if type(calls) is set else set(calls)
        while True:
            # Outcomes are in order of arrival. A wait for one call need not search those of thousands of others.
            outcomes = self.pending.outcomes if calls else ()
            candidates = expected if len(expected) == 1 else outcomes
            call = next((call for call in candidates if call in expected and call in outcomes), None)
            # Replay of an unrecorded wait takes an outcome that precedes the cancellation, so this one does too.
            if is_cancellable and (recorded or call is None) and recorder.has_pending_cancellation:
                recorder.record_cancellation(WAIT, deadline)
                return _CANCELLED_WAKE
            remaining_ns = None if deadline is None else deadline - recorder.monotonic_ns()
            overdue = remaining_ns is not None and remaining_ns <= 0
            # A deadline of 0 only polls for finished calls.
            if call is not None or (overdue and not (calls and deadline and self.pending.is_checking_ready)):
                break
            await self._park_guest(None if overdue else remaining_ns)
        if recorded and recorder.mode is Mode.LIVE:
            recorder.record_step(e.Read(recorder.services.clock.now(), WAIT, deadline, call))
        return _create_wake(None) if call is None else self._report_outcome(call, self.pending.outcomes)

    async def _park_guest(self, remaining_ns: int | None) -> None:
        recorder, clock = self._recorder, self._recorder.services.clock
        if recorder.stops_at_effect:
            raise EffectAttempted
        self._wait_future = asyncio.get_running_loop().create_future()
        self.wake_at = None if remaining_ns is None else clock.now() + remaining_ns // 1000
        timer = None if remaining_ns is None else clock.call_later(remaining_ns / 1e9, self.wake_guest)
        try:
            if recorder.mode is Mode.LIVE:
                self.pending.commit_before_wait()
                self.on_parked()
            await self._wait_future
        finally:
            self._wait_future = None
            if timer:
                timer.cancel()
        recorder.reset_cpu_timer()

    def wake_guest(self, error: Exception | None = None) -> None:
        """Makes a parked guest check its wait again or, with `error`, unwinds it."""
        if self._wait_future:
            resolve_future(self._wait_future, None, error)
            self._on_woken()
