"""An asyncio event loop that waits on the host.

Scheduling depends only on the program and on the recorded results of `host_calls.wait_for_event`, one event for each
result. The loop reads the clock only when `time` is called.

A loop can be paused while another runs inside one of its callbacks. The body of a custom operation runs that way, so
the paused loop is in the same state afterwards whether the body ran or replay skipped it.

asyncio keeps tasks and futures in sets and hashes them by address, which differs after a snapshot is loaded. The SDK's
tasks and futures hash by their serial number on the loop, so that every instance visits them in the same order.
"""

import asyncio
import contextlib
import functools
import heapq
import itertools
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from perdure._patches import process_state
from perdure._runtime import bindings, host_calls
from perdure._runtime.durations import MAX_DURATION_SECONDS
from perdure._runtime.redaction import redact_credentials
from perdure._runtime.wait_set import WaitSet

# While callbacks are always ready, the host is polled for events once in this many iterations.
_ITERATIONS_PER_POLL = 64
# With more calls than this, each wait passes the host only the changes.
_MAX_LISTED_CALLS = 16


_task_groups: weakref.WeakSet[asyncio.TaskGroup] = weakref.WeakSet()


def _get_number(future: Any) -> int:
    try:
        number: int = future._number
    except AttributeError:
        number = future._number = next(future.get_loop().numbers)
    return number


class Future(asyncio.Future[Any]):
    """A future that is numbered when it is first hashed."""

    __hash__ = _get_number


class Task(asyncio.Task[Any]):
    """A task with a given number."""

    __hash__ = _get_number
    #: Whether a blocking wait has raised CancelledError in it, so that its parent's `cancel` would be a second one.
    ignores_next_cancel = False

    def __init__(self, number: int, *args: Any, **options: Any) -> None:
        self._number = number
        super().__init__(*args, **options)

    def cancel(self, msg: Any = None) -> bool:
        if self.ignores_next_cancel and not self.done():
            self.ignores_next_cancel = False
            return True
        return super().cancel(msg)


def would_cancel(future: Any, task: asyncio.Task[Any]) -> bool:
    """Return whether cancelling `future` now would cancel `task`."""
    if future is task:
        return True
    if future is None:
        return False
    if isinstance(future, asyncio.Task):
        return would_cancel(getattr(future, "_fut_waiter"), task)  # noqa: B009
    children = getattr(future, "_children", ())
    for group in map(vars, _task_groups):
        if group["_on_completed_fut"] is future:
            children = group["_tasks"]
    return task in children or any(would_cancel(child, task) for child in children)


def _patch_task_order() -> None:
    """Make the order deterministic for the futures and sets that asyncio creates without the loop's factories."""
    vars(asyncio.tasks)["_GatheringFuture"].__hash__ = _get_number
    as_completed, initialize_group = asyncio.as_completed, asyncio.TaskGroup.__init__

    @functools.wraps(as_completed)
    def as_completed_in_order(fs: Iterable[Any], *, timeout: float | None = None) -> Any:
        # The original puts the coroutines in a set before it starts them.
        return as_completed([asyncio.ensure_future(each) for each in dict.fromkeys(fs)], timeout=timeout)

    def initialize_tracked_group(group: asyncio.TaskGroup) -> None:
        initialize_group(group)
        _task_groups.add(group)

    vars(asyncio)["as_completed"] = vars(asyncio.tasks)["as_completed"] = as_completed_in_order
    asyncio.TaskGroup.__init__ = initialize_tracked_group  # type: ignore[method-assign, assignment]


class _OrderedGeneratorSet(weakref.WeakKeyDictionary[Any, None]):
    """The loop's open async generators, oldest first, which is the order that they are closed in."""

    def add(self, generator: Any) -> None:
        self[generator] = None

    def discard(self, generator: Any) -> None:
        self.pop(generator, None)


class EventLoop(asyncio.BaseEventLoop):
    """An event loop for timers and host calls. It has no sockets, threads or processes."""

    _ready: deque[asyncio.Handle]
    _stopping: bool
    #: The task that was running when the loop was paused.
    paused_task: asyncio.Task[Any] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.numbers = itertools.count(1)
        self._asyncgens = _OrderedGeneratorSet()
        # These are strong references, since the garbage collector would finalise a task at different times in each
        # instance.
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._watched: dict[int, list[asyncio.Future[None]]] = {}
        self._wait_set: WaitSet | None = None
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._cancelled_timer_count = 0
        self._timeouts: dict[int, asyncio.TimerHandle] = {}
        self._busy_iteration_count = 0
        self._seen_blocking_call_count = host_calls.blocking_call_count

    def run_until_complete(self, future: Any) -> Any:
        self._check_running()  # type: ignore[attr-defined]
        _main_futures.append((self, future := asyncio.ensure_future(future, loop=self)))
        try:
            return super().run_until_complete(future)
        finally:
            _main_futures.pop()

    def run_forever(self) -> None:
        super().run_forever()
        # A library may keep a loop for later calls, where a restored instance has a new one. Both must schedule alike.
        if not (self._tasks or self._ready or self._watched) and self._get_next_deadline() is None:
            self.numbers = itertools.count(1)
            self._cancelled_timer_count = self._busy_iteration_count = 0

    def create_future(self) -> asyncio.Future[Any]:
        return Future(loop=self)

    def create_task(self, coro: Any, *, name: Any = None, **options: Any) -> asyncio.Task[Any]:
        if self.get_task_factory() is not None:
            return super().create_task(coro, name=name, **options)
        number = next(self.numbers)
        task = Task(number, coro, loop=self, name=name or f"Task-{number}", **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        if when != when:
            raise ValueError("cannot wait for nan seconds")
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when <= MAX_DURATION_SECONDS * 2:  # Any later one, as in sleep(inf), never fires.
            heapq.heappush(self._timers, (when, next(self.numbers), timer))
            if isinstance(getattr(callback, "__self__", None), asyncio.Timeout):
                self._timeouts[id(timer)] = timer
        return timer

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """Call `func` at once, since there are no threads."""
        future = self.create_future()
        try:
            with pause_loop():
                future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        # The collector calls this at moments that differ between instances, and `logging` reads the clock.
        print(context["message"], file=sys.stderr)
        if "exception" in context:
            sys.stderr.write(redact_credentials("".join(traceback.format_exception(context["exception"]))))

    def watch_call(self, call: int) -> asyncio.Future[None]:
        """Return a future that is resolved when `call` has finished."""
        future = self.create_future()
        if self._wait_set and call not in self._watched:
            self._wait_set.add_call(call)
        self._watched.setdefault(call, []).append(future)
        return future

    def unwatch_call(self, call: int, future: asyncio.Future[None]) -> None:
        if call in self._watched and future in self._watched[call]:
            self._watched[call].remove(future)
            if not self._watched[call]:
                self._stop_watching(call)

    def _stop_watching(self, call: int) -> list[asyncio.Future[None]]:
        if self._wait_set:
            self._wait_set.remove_call(call)
        return self._watched.pop(call)

    def _wait_for_watched_call(self, deadline_ns: int | None) -> int | None:
        if self._wait_set is None:
            if len(self._watched) <= _MAX_LISTED_CALLS:
                return host_calls.wait_for_event(list(self._watched), deadline_ns, owns_calls=False)
            self._wait_set = WaitSet()
            for call in self._watched:
                self._wait_set.add_call(call)
        return self._wait_set.wait_for_event(deadline_ns)

    def get_activity_counts(self) -> tuple[int, ...]:
        """Return counts that change if a callback is scheduled or cancelled while the loop is paused."""
        return len(self._ready), len(self._timers), self._cancelled_timer_count

    def find_earliest_timeout(self, task: asyncio.Task[Any]) -> asyncio.TimerHandle | None:
        """Return the timer of the earliest `asyncio.timeout` or `wait_for` that would cancel `task`."""
        timers: list[Any] = list(self._timeouts.values())
        enclosing = (timer for timer in timers if would_cancel(timer._callback.__self__._task, task))
        return min(enclosing, key=asyncio.TimerHandle.when, default=None)

    def cancel_remaining_tasks(self) -> None:
        """Cancel the remaining tasks, and any that those start, and wait for them."""
        while tasks := sorted(asyncio.all_tasks(self), key=hash):
            for task in tasks:
                task.cancel()
            # The main task has ended, so a cancellation of the invocation no longer changes its outcome.
            with contextlib.suppress(asyncio.CancelledError):
                self.run_until_complete(asyncio.wait(tasks))
        if self._asyncgens:
            self.run_until_complete(self.shutdown_asyncgens())

    def _write_to_self(self) -> None:
        """Do nothing, since no other thread exists that could wake the loop."""

    def _timer_handle_cancelled(self, timer: asyncio.TimerHandle) -> None:
        self._timeouts.pop(id(timer), None)
        self._cancelled_timer_count += 1

    def _run_once(self) -> None:
        try:  # noqa: SIM105 - `suppress` would slow every iteration.
            self._dispatch_host_events()
        except asyncio.CancelledError:
            pass  # The wait has cancelled the main task.
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            if not handle.cancelled():
                handle._run()

    def _dispatch_host_events(self) -> None:
        if not (self._ready or self._stopping):
            self._wait_for_event()
        elif self._timers or self._watched:
            self._busy_iteration_count += 1
            if (
                self._busy_iteration_count >= _ITERATIONS_PER_POLL
                or self._seen_blocking_call_count != host_calls.blocking_call_count
            ):
                self._poll_events()
        else:
            self._seen_blocking_call_count = host_calls.blocking_call_count

    def _wait_for_event(self) -> None:
        when = self._get_next_deadline()
        if when is None and not self._watched:
            raise RuntimeError(
                "deadlock: every task is waiting, and no timer or host call is left to wake one. "
                "Check for an event, queue, lock or future that nothing completes"
            )
        deadline_ns = None if when is None else max(0, round(when * 1e9))
        call = self._wait_for_watched_call(deadline_ns)
        if call is not None:
            self._resolve_waiters(call)
        elif when is not None:
            self._fire_timers(when)
        self._busy_iteration_count, self._seen_blocking_call_count = 0, host_calls.blocking_call_count

    def _poll_events(self) -> None:
        if self._watched and (call := self._wait_for_watched_call(0)) is not None:
            self._resolve_waiters(call)
        elif (when := self._get_next_deadline()) is not None and when <= self.time():
            self._fire_timers(when)
        self._busy_iteration_count, self._seen_blocking_call_count = 0, host_calls.blocking_call_count

    def _resolve_waiters(self, call: int) -> None:
        for future in self._stop_watching(call):
            if not future.done():
                future.set_result(None)

    def _get_next_deadline(self) -> float | None:
        if self._cancelled_timer_count > 64 + len(self._timers) // 2:
            self._timers = sorted(entry for entry in self._timers if not entry[2].cancelled())
            self._cancelled_timer_count = 0
        while self._timers and self._timers[0][2].cancelled():
            heapq.heappop(self._timers)
        return self._timers[0][0] if self._timers else None

    def _fire_timers(self, when: float) -> None:
        while self._timers and self._timers[0][0] <= when:
            timer = heapq.heappop(self._timers)[2]
            self._timeouts.pop(id(timer), None)
            self._ready.append(timer)


# Each running loop, outermost first, with the future that it runs until.
_main_futures: list[tuple[EventLoop, asyncio.Future[Any]]] = []


def cancel_invocation_tasks() -> None:
    """Cancel the main task of each running loop. A task that is in a blocking wait gets the exception from it."""
    # A body that handles the cancellation must run again on replay, because that is when these tasks are cancelled.
    process_state.change_count += 1
    for loop, main_future in _main_futures:
        if isinstance(blocked_task := asyncio.current_task(loop) or loop.paused_task, Task):
            blocked_task.ignores_next_cancel = True
        main_future.cancel()


def get_running_loop() -> EventLoop | None:
    """Return the running loop if it is an `EventLoop`, or else None."""
    loop = asyncio._get_running_loop()
    return loop if isinstance(loop, EventLoop) else None


def run_coroutine[T](coroutine: Coroutine[Any, Any, T], loop: EventLoop | None = None) -> T:
    """Run `coroutine` on `loop` or a new loop, then cancel and join what it left running."""
    loop = loop or EventLoop()
    try:
        result: T = loop.run_until_complete(coroutine)
        return result
    finally:
        try:
            loop.cancel_remaining_tasks()
        finally:
            loop.close()


_invocation_loop: EventLoop | None = None


def run_invocation[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Call `run_coroutine` with the same loop for each invocation, so that a future can be awaited in a later one."""
    global _invocation_loop
    if _invocation_loop is None:
        _invocation_loop = EventLoop()
    elif _invocation_loop.is_closed():
        EventLoop.__init__(_invocation_loop)
    else:
        return run_coroutine(coroutine)  # A query, while an invocation waits.
    return run_coroutine(coroutine, _invocation_loop)


async def wait_for_call(call: int) -> None:
    """Return once `call` has finished. If this is cancelled, the call stays open."""
    loop = get_running_loop()
    if loop is None:
        raise RuntimeError("host calls can only be awaited on the SDK's event loop: use asyncio.run")
    future = loop.watch_call(call)
    try:
        await future
    finally:
        loop.unwatch_call(call, future)


async def perform_call_async(function: Callable[..., int], *arguments: Any) -> str:
    call = host_calls.start_call(function, *arguments)
    try:
        await wait_for_call(call)
    except asyncio.CancelledError:
        bindings.calls.cancel(call)
        raise
    return host_calls.take_outcome(call)


@contextlib.contextmanager
def pause_loop() -> Iterator[None]:
    """Unset the running loop and the current task within the block, so that another loop can run."""
    loop = get_running_loop()
    task = None if loop is None else asyncio.current_task()
    if loop is not None and task is not None:
        asyncio._leave_task(loop, task)
        loop.paused_task = task
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if loop is not None and task is not None:
            loop.paused_task = None
            asyncio._enter_task(loop, task)


def install_patches() -> None:
    """Make `asyncio.run` wait on the host."""
    replacements: list[tuple[object, str, Callable[..., object]]] = [
        (asyncio, "new_event_loop", EventLoop),
        (asyncio.events, "new_event_loop", EventLoop),
        # Locks and queues outlive loops: each `asyncio.run` and each async operation body has its own.
        (vars(asyncio.mixins)["_LoopBoundMixin"], "_get_loop", lambda _: asyncio.get_running_loop()),
    ]
    for module, name, replacement in replacements:
        setattr(module, name, replacement)
    _patch_task_order()
