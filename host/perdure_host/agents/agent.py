"""One agent in memory: the state machine of `lifecycle`, and the task that runs the agent's work.

An agent has at most one task, so its invocations run one at a time. The object can be discarded once its journal is
committed.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Protocol

from ..errors import Damaged, PerdureError, StorageError, Trap
from ..hostcalls.in_flight import InFlightCalls
from ..hostcalls.services import Services
from ..oplog import entries as e
from ..revisions.catalog import Catalog
from ..storage.journal import Journal, WaitState
from ..time_slices import SLICE_SECONDS, Priority, Turn
from ..wasm import MemoryReclaimed
from .busy_counter import BusyCounter, ChangeEvent
from .crash_loops import CrashLoopGuard, HostAttempts
from .eviction import compute_idle_timeout
from .lifecycle import (
    BLOCKED,
    CLOSED,
    IDLE,
    PARKED,
    RUNNING,
    SLEEPING,
    SUSPENDED,
    SUSPENDED_STATES,
    SUSPENDING,
    TASK_STATES,
    TRANSITIONS,
    AgentState,
)
from .mailbox import Mailbox, Outcome
from .promises import Promises
from .schedules import Schedules
from .worker import InstanceLimiter, Worker

#: An agent that waits at least this long is suspended, unless its replay is costly or would be repeated.
LONG_WAIT_SECONDS = 10
_COSTLY_REPLAY_SECONDS = 0.25
_BLOCKED_RETRY_SECONDS = 60
_log = logging.getLogger("perdure")


class UnwindGuest(Exception):
    """Raised in a parked guest's wait to free its instance. Replay returns to the same wait."""


class AgentCacheListener(InstanceLimiter, Protocol):
    attempts: HostAttempts

    def on_agent_idle(self, agent: Agent) -> None:
        """Reports that the agent is not running, so that its instance or the agent itself can be evicted."""

    def on_agent_closed(self, agent: Agent) -> None:
        """Reports that the agent in memory no longer matches the store."""


class Agent:
    def __init__(
        self,
        journal: Journal,
        services: Services,
        catalog: Catalog,
        busy_counter: BusyCounter,
        listener: AgentCacheListener,
    ) -> None:
        self.id = journal.agent_id
        self._services = services
        self._catalog = catalog
        self._clock = services.clock
        self._busy_counter = busy_counter
        self._listener = listener
        self.journal, journal.owner = journal, self
        #: The incarnation to create the agent with, if that was read together with its absence.
        self.new_incarnation: bytes | None = None
        self.mailbox = Mailbox(journal, services)
        self.promises = Promises(journal)
        self.in_flight = InFlightCalls(journal, services.clock, self.wake_up, self._on_job_waiting, self.notify_changed)
        self._schedules = Schedules(catalog, services.clock, journal, self.mailbox)
        if services.tracer:
            from ..tracing.spans import AgentSpans

            self.in_flight.spans = AgentSpans(services.tracer, journal)
        self.worker = Worker(services, catalog, journal, self.mailbox, self.in_flight, listener, self)
        #: Notified when the state or `is_busy` changes, an invocation or an update ends, or a host call starts to wait.
        self.changed = ChangeEvent()
        #: Whether the agent has work in progress that needs no timer and no external event.
        self.is_busy = False
        self._state = IDLE
        #: When a suspended agent's wait expires, or a blocked agent is retried.
        self._wake_at_us: int | None = None
        if (stored := journal.stored_wait_state) and stored.wake_at != 0:
            self._state, self._wake_at_us = BLOCKED if stored.state == "blocked" else SLEEPING, stored.wake_at
        self.crash_loop_guard = CrashLoopGuard(journal, services.clock, listener.attempts)
        #: The time at which the guest was last parked, and the oplog's last index then.
        self.parked_at_us = 0
        self.last_wait_index = journal.last if self._state is SLEEPING else 0
        # Query replicas and log subscribers keep the agent in memory. Its instance can still be evicted.
        self._pin_count = 0
        self.task: asyncio.Task[None] | None = None
        self.timer_deadline_us: int | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._turn = Turn(Priority.BACKGROUND)
        self._lock_count = 0
        self._lock = asyncio.Lock()

    # State

    @property
    def state(self) -> AgentState:
        return self._state

    def _set_state(self, state: AgentState) -> None:
        """Makes a transition and notifies `changed`. A closed agent stays closed while its task unwinds."""
        if state is not self._state and self._state is not CLOSED:
            if state not in TRANSITIONS[self._state]:
                raise AssertionError(f"{self.id} has no transition from {self._state.name} to {state.name}")
            self._state = state
        self.notify_changed()

    def notify_changed(self) -> None:
        """Updates `is_busy` and wakes the tasks that wait for `changed`."""
        state = self._state
        is_busy = (
            state is RUNNING
            or state is SUSPENDING
            or (state is not CLOSED and (self._lock_count > 0 or self.in_flight.has_working_call))
        )
        if is_busy is not self.is_busy:
            self.is_busy = is_busy
            if is_busy:
                self._busy_counter.begin()
            else:
                self._busy_counter.end()
        self.changed.notify_waiters()

    @property
    def is_referenced(self) -> bool:
        """Whether the agent has state in memory that the store lacks, or a waiter, so that it cannot be evicted."""
        is_in_use = self._lock_count or self._pin_count or self.task or self.worker.execution or self.in_flight.calls
        return bool(is_in_use) or self.mailbox.has_waiters or self.promises.has_waiters

    def is_computing(self) -> bool:
        """Returns whether the guest is in an invocation, past its last recorded step, and not waiting."""
        execution = self.worker.execution
        return (
            execution is not None and execution.is_invoking and self._state is not PARKED and not self.is_recovering()
        )

    def is_recovering(self) -> bool:
        """Returns whether an agent with work has yet to load its instance or to replay its recorded steps."""
        execution = self.worker.execution
        return execution is None or execution.has_steps_to_replay()

    def has_unrepeatable_work(self) -> bool:
        """Returns whether a crash now would repeat an effect, or fail an ephemeral agent's invocation."""
        execution = self.worker.execution
        return self.in_flight.has_working_call or bool(self.task and execution and not execution.is_resumable())

    def get_failure(self) -> e.Failure:
        """Returns the outcome that callers of a failed agent get."""
        cause = self.journal.status.failure
        return e.Failure("agent-failed", "", f"{self.id} has failed: {cause}; `perdure agent revert` recovers it")

    # Requests

    def schedule_run(self) -> None:
        """Starts the agent's task if it has work that can run now."""
        state, status = self._state, self.journal.status
        if state in TASK_STATES or self._lock_count or self.journal.error or self.journal.owner is None:
            return
        can_run = not (state in SUSPENDED_STATES or status.interrupted)
        if can_run and status.timers:
            self.mailbox.queue_due_invocations()
        if can_run and self.worker.has_work():
            self._set_state(RUNNING)
            self.task = asyncio.create_task(self._run_pending_work())
        else:
            self._persist_wait_state()

    def raise_priority(self) -> None:
        """Puts the agent's present work ahead of timers and recoveries, because a client waits for it."""
        self._turn.raise_priority(Priority.CALL)

    def wake_up(self) -> None:
        """Resumes the agent after an event that it may be waiting for."""
        self.cancel_timer()
        self._end_suspension()
        if self.worker.execution:
            self.worker.execution.wake_guest()
        self.schedule_run()

    def mark_runnable(self, *, run_now: bool) -> None:
        """Ends a suspension. Unless `run_now` is true, the agent is only stored as runnable, for the next host."""
        if self._state not in SUSPENDED_STATES:
            return
        if run_now:
            self.wake_up()
        else:
            self.cancel_timer()
            self._end_suspension()

    def _end_suspension(self) -> None:
        state = self._state
        self._set_state(RUNNING if state is SUSPENDING else IDLE if state in SUSPENDED_STATES else state)

    def wait_for_outcome(self, invocation_index: int, outcome_index: int) -> asyncio.Future[Outcome]:
        """Returns a future of the committed outcome. `outcome_index` is 0 if the invocation has none yet."""
        if self._state is PARKED or self._state in SUSPENDED_STATES or len(self.journal.status.queue) > 1:
            # Otherwise the Queued entry shares a commit with the guest's first entries.
            self.journal.flush()
        if not outcome_index:
            self.schedule_run()
        waiter = self.mailbox.wait_for_outcome(invocation_index, outcome_index)
        if self.journal.status.failure is not None:
            self.mailbox.reject_awaited_invocations(self.get_failure())
        return waiter

    def request_update(self, revision: int, mode: e.UpdateMode) -> None:
        self.journal.append(e.UpdateRequested(self._clock.now(), revision, mode))
        self.journal.flush()
        if mode == "auto":
            self._unwind_for_update()
            self.wake_up()
        self.schedule_run()

    def fail_pending_update(self, code: str, details: str) -> None:
        self.journal.append(e.UpdateFailed(self._clock.now(), code, details))
        self.notify_changed()

    def set_problem(self, problem: str | None) -> None:
        """Stores why a query could not start the agent, or None if it could. Ignored unless the agent is unloaded."""
        journal = self.journal
        if problem != journal.notes.problem and not (self.task or self.worker.execution or journal.status.has_work):
            journal.notes.problem = problem
            journal.request_checkpoint()
            journal.flush()

    def pin_in_memory(self) -> None:
        self._pin_count += 1

    def release_pin(self) -> None:
        self._pin_count -= 1
        if not self.journal.error:
            self._listener.on_agent_idle(self)

    def cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = self.timer_deadline_us = None

    def break_reference_cycles(self) -> None:
        """Lets an agent that has left the cache be freed without a garbage collection."""
        self.cancel_timer()
        self.journal.stored_wait_state, self.journal.owner = self.get_wait_state(), None
        self.in_flight.remove_listeners()
        self.worker.remove_listener()

    def suspend_instance(self) -> bool:
        """Suspends a parked agent if replay can resume it without repeating an effect. Returns whether it did."""
        execution = self.worker.execution
        if self._state is not PARKED or execution is None or not execution.is_resumable():
            return False
        if self.in_flight.is_checking_ready:
            # During a readiness check an overdue guest is parked with no deadline, so no timer would wake it.
            return False
        self._wake_at_us = execution.wake_at_us
        self._set_state(SUSPENDING)
        execution.wake_guest(UnwindGuest())
        return True

    def get_parked_deadline(self) -> int | None:
        """Returns when a parked guest's wait or one of its suspendable host calls, such as a retry, expires."""
        execution = self.worker.execution
        return _find_earliest(execution.wake_at_us if execution else None, *self.in_flight.get_wake_times() or ())

    def get_max_parked_seconds(self) -> float:
        """Returns the wait from which a parked agent is suspended, even if the memory budget has room."""
        execution = self.worker.execution
        if execution and (
            execution.is_invocation_resumed or execution.estimate_replay_seconds() > _COSTLY_REPLAY_SECONDS
        ):
            # Otherwise a polling loop would replay all earlier iterations at each one.
            return compute_idle_timeout(execution)
        return LONG_WAIT_SECONDS

    def evict_instance(self) -> bool:
        """Frees the instance of an idle agent, or suspends a parked one. Returns whether it did."""
        if self.task:
            return self.suspend_instance()
        self.worker.unload_instance()
        self._listener.on_agent_idle(self)
        return True

    def _unwind_for_update(self) -> None:
        """Unwinds a parked guest without suspending the agent, so that its task goes on to an automatic update."""
        execution = self.worker.execution
        if self._state is PARKED and execution and execution.is_resumable():
            execution.wake_guest(UnwindGuest())

    async def restart_instance(self, *, interrupt: bool) -> None:
        """Discards the instance. The agent then recovers, or with `interrupt` stays stopped until it is resumed."""
        async with self.acquire_exclusive():
            was_computing = self.is_computing()
            await self.stop_instance()
            if interrupt and not self.journal.status.interrupted:
                self.journal.append(e.Interrupted(self._clock.now(), was_computing))
            await self.journal.sync()

    async def stop_instance(self) -> None:
        """Stops the guest as a crash would, but keeps its buffered entries. The caller holds the exclusive lock."""
        self.cancel_timer()
        self._abort_io()
        if task := self.task:
            self._set_state(RUNNING)
            task.cancel()
            await asyncio.wait([task])
            # A task that is cancelled before its first step runs none of its code.
            self.task = None
            self.in_flight.abandon_all()
        self.worker.unload_instance()
        self.last_wait_index = 0
        self._set_state(IDLE)

    @contextlib.asynccontextmanager
    async def acquire_exclusive(self) -> AsyncIterator[None]:
        """Locks the agent. It stays in memory and starts no new work while the lock is held or requested."""
        self._lock_count += 1
        self.notify_changed()
        try:
            async with self._lock:
                yield
        finally:
            self._lock_count -= 1
            self.notify_changed()
            self.schedule_run()

    # The task

    def _can_run_task(self) -> bool:
        return self.worker.has_work() and not (self._state is SUSPENDING or self._state is BLOCKED or self._lock_count)

    async def _run_pending_work(self) -> None:
        journal = self.journal
        try:
            must_yield, slice_end = False, perf_counter() + SLICE_SECONDS
            if self.crash_loop_guard.is_pending:
                await self._begin_resumed_work()
            while self._can_run_task():
                if must_yield or not (self._turn.priority is Priority.CALL and self.worker.execution):
                    await self._turn.wait(must_yield=must_yield)
                    slice_end = perf_counter() + SLICE_SECONDS
                    if not self._can_run_task():
                        break
                try:
                    await self.worker.run_next_task()
                except UnwindGuest:
                    self.worker.unload_instance()
                except MemoryReclaimed as reclaimed:
                    self.worker.unload_instance()
                    await reclaimed.winner.wait_while_computing()
                except Trap as trap:
                    self._record_trap(str(trap))
                self.changed.notify_waiters()
                self.crash_loop_guard.on_task_finished()
                if journal.status.timers:
                    self.mailbox.queue_due_invocations()
                # A long queue must not starve other agents. With one invocation for each iteration of a busy event
                # loop, it could grow without bound.
                has_backlog = len(journal.status.queue) > 1 or bool(journal.status.timers)
                must_yield = has_backlog and (self._turn.priority is not Priority.CALL or perf_counter() > slice_end)
        except Damaged as error:
            self._mark_blocked(error)
        except StorageError as error:
            journal.close(error)
        except PerdureError as error:
            self._mark_blocked(error)
        except Exception as error:
            _log.exception("the host failed while it ran %s", self.id)
            journal.close(error)
        finally:
            self.task, self._turn.priority = None, Priority.BACKGROUND
            if journal.error:
                self.worker.unload_instance()
            self.crash_loop_guard.end_attempt()
            # A cancellation ends the wait of a parked guest without waking it.
            self.on_guest_woken()
            if self._state in TASK_STATES:
                self._set_state(SUSPENDED if self._state is SUSPENDING else IDLE)
        if journal.error is None:
            self._persist_wait_state()

    async def _begin_resumed_work(self) -> None:
        """Blocks the agent if its work is backed off, and otherwise counts the attempt."""
        if backoff_until := await self.crash_loop_guard.check_backoff():
            self._wake_at_us = backoff_until
            self._set_state(BLOCKED)
            return
        # The worker reports a revision that cannot be loaded, unless an update replaces it.
        with contextlib.suppress(PerdureError):
            await self._catalog.load_component(self._catalog.get(self.journal.status.revision))
        await self._turn.wait()
        await self.crash_loop_guard.begin_attempt()

    def _persist_wait_state(self) -> None:
        """Commits what an agent with no task waits for, and sets its timer."""
        journal, deadline_us = self.journal, None
        self._schedules.update_timers()
        if self._state in SUSPENDED_STATES:
            if (wake_times := self.in_flight.get_wake_times()) is not None:
                # Suspendable jobs are launched again after replay.
                self._wake_at_us = _find_earliest(self._wake_at_us, *wake_times)
                self.in_flight.abandon_all()
                self._set_state(SLEEPING)
            deadline_us = self._wake_at_us
        elif self._state is BLOCKED and self.crash_loop_guard.is_pending and self.worker.has_work():
            # The scheduler opens an agent early and only once, so it does not end the backoff.
            deadline_us = self._wake_at_us
        elif (journal.status.timers or journal.notes.snapshot_due_at) and not journal.status.has_work:
            deadline_us = journal.get_summary().wake_at
        if deadline_us != self.timer_deadline_us:
            self.cancel_timer()
            if deadline_us is not None:
                self.timer_deadline_us = deadline_us
                self._timer = self._clock.call_later((deadline_us - self._clock.now()) / 1e6, self.wake_up)
        if self._state is SLEEPING or self._state is BLOCKED or not journal.is_committed:
            journal.flush()
        self._listener.on_agent_idle(self)

    def _abort_io(self) -> None:
        """Ends the in-flight host calls and closes the WebSockets, as a crash would."""
        self.in_flight.abandon_all()
        self._services.http.close_agent_sockets(self.id)

    def _record_trap(self, cause: str) -> None:
        self.worker.unload_instance()
        self._abort_io()
        status = self.journal.status
        # As with an exception, a trap in the constructor is the outcome of the invocation that needed the agent.
        trapped_indexes = [status.running] if status.running else status.queue[:1] if not status.constructed else []
        self.journal.append(e.Failed(self._clock.now(), cause))
        for index in trapped_indexes:
            self.mailbox.drop_invocation(index, self.get_failure())
        self.mailbox.reject_awaited_invocations(self.get_failure())

    def _mark_blocked(self, error: PerdureError) -> None:
        """Handles an agent that cannot start. An update or another setting may fix that, so it has not failed."""
        self.worker.unload_instance()
        self.mailbox.reject_pending_invocations(error, e.Failure(error.code, "", str(error)))
        self.journal.notes.problem = str(error)
        self.journal.request_checkpoint()
        self._wake_at_us = self._clock.now() + _BLOCKED_RETRY_SECONDS * 1_000_000
        self._set_state(BLOCKED)

    # Callbacks of the worker, the in-flight calls and the journal

    def on_guest_parked(self) -> None:
        execution, update = self.worker.execution, self.journal.status.pending_update
        assert execution is not None
        self.parked_at_us, self.last_wait_index = self._clock.now(), self.journal.last
        self._set_state(PARKED)
        self.crash_loop_guard.on_guest_parked()
        if error := self.in_flight.take_error():
            # `_run_pending_work` catches it and blocks the agent.
            execution.wake_guest(error)
        elif update and update.mode == "auto":
            self._unwind_for_update()
        elif (wake_times := self.in_flight.get_wake_times()) is not None and None not in wake_times:
            wake_at_us = _find_earliest(execution.wake_at_us, *wake_times) or 0
            if (wait_seconds := (wake_at_us - self.parked_at_us) / 1e6) >= self.get_max_parked_seconds():
                self.suspend_instance()
            elif wait_seconds >= LONG_WAIT_SECONDS:
                # Stores that the agent is sleeping.
                self.journal.flush()
        self._listener.on_agent_idle(self)

    def on_guest_woken(self) -> None:
        if self._state is PARKED:
            self._set_state(RUNNING)
            self.crash_loop_guard.on_guest_woken()

    def _on_job_waiting(self) -> None:
        # Deferred, because the job can be cancelled only after it has started to wait.
        asyncio.get_running_loop().call_soon(self._recheck_wait)

    def _recheck_wait(self) -> None:
        if self.worker.execution:
            self.worker.execution.wake_guest()
        elif self._state in SUSPENDED_STATES:
            self.schedule_run()

    def prepare_commit(self) -> None:
        self._schedules.update_timers()
        if spans := self.in_flight.spans:
            spans.prepare_commit()

    def get_wait_state(self) -> WaitState | None:
        state = self._state
        if state is SLEEPING or state is BLOCKED:
            return WaitState("sleeping" if state is SLEEPING else "blocked", self._wake_at_us)
        if (state is PARKED or state in SUSPENDED_STATES) and self.in_flight.get_wake_times() is not None:
            return WaitState("sleeping", 0)
        return None

    def on_journal_closed(self, error: Exception) -> None:
        self._set_state(CLOSED)
        self.cancel_timer()
        self._abort_io()
        self.mailbox.fail_waiters(error)
        self.promises.notify_waiters(error=error)
        if self.task:
            self.task.cancel()
            # A task that is cancelled before its first step runs none of its code.
            self.task.add_done_callback(lambda _: self.worker.unload_instance())
        if self.task is None or self.task is asyncio.current_task():
            self.worker.unload_instance()
        self._listener.on_agent_closed(self)


def _find_earliest(*times: int | None) -> int | None:
    return min([time for time in times if time is not None], default=None)
