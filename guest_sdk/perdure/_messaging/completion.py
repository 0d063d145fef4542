"""Waits for the first of many futures and promises, at a constant cost for each one that finishes."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from perdure._messaging.futures import DurableHandle, Timeout, wait_for_first
from perdure._patches import process_state
from perdure._runtime import bindings, host_calls
from perdure._runtime.context import is_patched
from perdure._runtime.durations import parse_duration
from perdure._runtime.wait_set import WaitSet

# A smaller race closes its host calls at once. An open one counts as a wait in the detection of deadlocks.
_MAX_SMALL_RACE = 8


class _Watch:
    """The open host calls that wait for some futures, by their ids."""

    def __init__(self) -> None:
        self.calls: dict[str, int] = {}
        #: What the latest race has left of its candidates, and their ids, in the same order.
        self.remaining: list[DurableHandle[Any]] = []
        self.remaining_ids: list[str] = []
        self._handles: dict[int, DurableHandle[Any]] = {}
        self._wait_set = WaitSet()

    def add_handle(self, handle: DurableHandle[Any]) -> None:
        if handle._activity:
            host_calls.start_call(bindings.activities.check_writable)
        call = (
            handle._activity.call if handle._activity else host_calls.start_call(handle._get_join_function(), handle.id)
        )
        self.calls[handle.id], self._handles[call] = call, handle
        self._wait_set.add_call(call)

    def remove_handle(self, id: str) -> None:
        self._wait_set.remove_call(call := self.calls.pop(id))
        if not self._handles.pop(call)._activity:
            bindings.calls.cancel(call)

    def replace_candidates(self, candidates: Sequence[DurableHandle[Any]]) -> None:
        self.remaining, ids = [], [future.id for future in candidates]
        handles = dict(zip(ids, candidates, strict=True))
        if handles.keys() != self.calls.keys():
            for id in [id for id in self.calls if id not in handles]:
                self.remove_handle(id)
            for id in [id for id in handles if id not in self.calls]:
                self.add_handle(handles[id])
        self.remaining, self.remaining_ids = list(candidates), ids

    def take_finished_id(self, deadline_ns: int | None, timeout: Timeout) -> str:
        if (call := self._wait_set.wait_for_event(deadline_ns)) is None:
            raise TimeoutError(f"no result came within {parse_duration(timeout or 0):g} s")
        handle = self._handles[call]
        if handle._activity:
            handle._activity.take_outcome()
        self.remove_handle(handle.id)
        return handle.id


class InvocationState:
    #: The calls of the latest large race, which the next one reuses.
    race_watch: _Watch | None = None


#: Replaced for each invocation and query, since the host closes every call at the end of one.
invocation_state = InvocationState()


def _compute_deadline(timeout: Timeout) -> int | None:
    return None if timeout is None else host_calls.compute_deadline(parse_duration(timeout))


def _check_handles(function_name: str, futures: Iterable[object]) -> None:
    for future in futures:
        if not isinstance(future, DurableHandle):
            raise TypeError(f"{function_name} takes futures from `start` and promises, not {type(future).__name__}")


def race[AnyFuture: DurableHandle[Any]](futures: Iterable[AnyFuture], timeout: Timeout = None) -> AnyFuture:
    """Wait until one of `futures`, which may include promises, has finished, and return it. The others keep running."""
    if not (candidates := list(futures)):
        raise ValueError("race needs at least one future or promise")
    # Replay may skip an operation's body, so a race there leaves nothing open.
    watch = None if process_state.running_body_count else invocation_state.race_watch
    # A loop that removes each winner passes the same objects again, which compare by identity and so with no bytecode.
    is_unchanged = watch and len(candidates) == len(watch.calls) and candidates == watch.remaining
    if not is_unchanged:
        _check_handles("race", candidates)
    host_calls.require_host("waiting for a future or a promise")
    is_large = len(candidates) > _MAX_SMALL_RACE and not process_state.running_body_count
    if not (watch and watch.calls):
        if not (is_large and is_patched("perdure.race")):
            finished, call = wait_for_first(candidates, timeout)
            bindings.calls.cancel(call)
            return finished
        watch = invocation_state.race_watch = _Watch()
    deadline_ns = _compute_deadline(timeout)
    if not is_unchanged:
        watch.replace_candidates(candidates)
    index = watch.remaining_ids.index(watch.take_finished_id(deadline_ns, timeout))
    del watch.remaining[index], watch.remaining_ids[index]
    return candidates[index]


def as_completed[AnyFuture: DurableHandle[Any]](
    futures: Iterable[AnyFuture], timeout: Timeout = None
) -> Iterator[AnyFuture]:
    """Yield each of `futures`, which may include promises, once it has finished. Its `result()` is then ready.

    Raise TimeoutError if any is unfinished `timeout` after the iteration began. The rest keep running.
    """
    _check_handles("as_completed", candidates := list(futures))
    host_calls.require_host("waiting for a future or a promise")
    deadline_ns, handles = _compute_deadline(timeout), {future.id: future for future in candidates}
    watch, state, operation_depth = _Watch(), invocation_state, process_state.running_body_count
    try:
        for handle in handles.values():
            watch.add_handle(handle)
        while watch.calls:
            if state is not invocation_state or operation_depth != process_state.running_body_count:
                raise RuntimeError("iterate over as_completed within the invocation or @durable body that began it")
            yield handles[watch.take_finished_id(deadline_ns, timeout)]
    finally:
        for id in list(watch.calls) if state is invocation_state else ():
            watch.remove_handle(id)
