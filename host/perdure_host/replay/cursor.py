"""The replay position in an oplog.

The cursor returns the guest's steps in order, and collects the other entries that it passes. It never goes live itself:
it reports the end of the oplog, and its caller decides what follows.
"""

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

from perdure._runtime.redaction import redact_credentials

from ..errors import Divergence
from ..oplog import entries as e
from .differences import RequestParts, list_differences

WAIT = "calls.wait"
_LOOKAHEAD_ENTRIES = 1024
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_short = reprlib.Repr()
_short.maxstring = 200


def describe_step(step: e.Entry) -> str:
    match step:
        case e.Read():
            return f"{step.function}({'' if step.request is None else _short.repr(step.request)})"
        case e.Start():
            return f"{step.function} {_short.repr(step.request)} ({step.effect}, hash {step.digest.hex()[:8]})"
        case e.Finished(failure=e.Failure() as failure):
            return f"the exception {failure.type}: {_short.repr(failure.message)}"
        case e.Finished(call=e.CONSTRUCTOR):
            return "the end of the constructor"
        case e.Finished(result=e.STREAMED_RESULT):
            return "the end of the generator"
        case e.Yielded():
            return f"the item {_short.repr(step.item)[1:-1]}"
        case e.Finished():
            return f"the result {_short.repr(step.result)[1:-1]}"
        case e.OperationEnd():
            return "the end of an operation" if step.outcome else f"an abandoned operation ({step.reason})"
    return "the start of an invocation"


def _is_same_outcome(recorded: e.Finished, attempted: e.Finished) -> bool:
    if recorded.failure is None or attempted.failure is None:
        return recorded.failure is attempted.failure and recorded.result == attempted.result
    # Tracebacks change with the code, and the addresses in a repr change with the heap.
    one, other = (
        (f.type, _ADDRESS.sub("", redact_credentials(f.message))) for f in (recorded.failure, attempted.failure)
    )
    return one == other


class Cursor:
    """`read(index)` yields the entries from `index` up to a fixed end. `peek` is the same, but may omit payloads."""

    def __init__(
        self,
        agent_id: str,
        read: Callable[[int], Iterator[tuple[int, e.Entry]]],
        peek: Callable[[int], Iterator[tuple[int, e.Entry]]],
        after: int,
        on_update: Callable[[e.Updated], None],
    ) -> None:
        self._agent_id = agent_id
        self._read, self._peek = read, peek
        #: `_entries` is `_source`, preceded by any entries that `find_patch` has read ahead.
        self._entries = self._source = read(after + 1)
        self._patch_indexes: dict[str, int] = {}
        self._on_update = on_update
        self._known_step_index = 0
        self._written: tuple[int, int] | None = None
        #: The index of the last step returned.
        self.position = after
        self.queued: dict[int, e.Queued] = {}
        #: The outcome and the retries of each call, by the index of its Start.
        self.outcomes: dict[int, Any] = {}
        self.retries: dict[int, list[e.Attempt]] = {}

    def next_step(self) -> e.Step | None:
        """Returns the next step, or None at the end of the oplog."""
        for index, entry in self._entries:
            if isinstance(entry, e.Step):
                self.position = index
                return entry
            self._collect_entry(index, entry)
        return None

    def extend(self, first: int) -> None:
        """At the end of the oplog, continues with the entries that have been appended from `first` on."""
        self._entries = self._source = self._read(first)
        self._written = None

    def _collect_entry(self, index: int, entry: e.Entry) -> None:
        match entry:
            case e.Queued():
                self.queued[index] = entry
            case e.End():
                self.outcomes[entry.start] = entry.outcome
            case e.Attempt():
                self.retries.setdefault(entry.start, []).append(entry)
            case e.Dropped():
                self.queued.pop(entry.call, None)
            case e.Patched():
                self._patch_indexes[entry.name] = index
            case e.Updated():
                self._on_update(entry)

    def find_patch(self, name: str) -> bool | None:
        """Returns whether a Patched entry for `name` precedes the next step, or None if neither of them is left."""
        if self._patch_indexes.get(name, 0) > self.position:
            return True
        passed: list[tuple[int, e.Entry]] = []
        result = None
        for index, entry in self._entries:
            passed.append((index, entry))
            if isinstance(entry, e.Patched) and entry.name == name:
                result, self._patch_indexes[name] = True, index
            elif isinstance(entry, e.Step):
                result = bool(result)
                break
        # An Updated entry changes the agent's files, so entries are collected only as far as the live call did.
        last_index = None if result is None else self._patch_indexes[name] if result else 0
        for index, entry in passed:
            if last_index is None or index <= last_index:
                self._collect_entry(index, entry)
        if last_index is not None:
            self._entries = itertools.chain([item for item in passed if item[0] > last_index], self._source)
        return result

    def create_divergence(self, recorded: e.Entry, attempted: e.Entry | str, parts: RequestParts = ()) -> Divergence:
        """`parts` are those of the request that `attempted` starts."""
        message = (
            f"{self._agent_id} diverged at index {self.position}: the oplog has {describe_step(recorded)}, "
            f"but the guest tried {attempted if isinstance(attempted, str) else describe_step(attempted)}"
        )
        if differences := list_differences(recorded, attempted, [name for name, _ in parts]):
            message += f". The requests differ in {', '.join(differences)}"
        return Divergence(message, self.position)

    def match_step(self, attempted: e.Start | e.Finished, parts: RequestParts = ()) -> e.Step | None:
        """Returns the recorded step that matches `attempted`, or None at the end of the oplog. Raises Divergence."""
        recorded = self.next_step()
        match recorded, attempted:
            case None, _:
                return None
            case e.Start(), e.Start() if (recorded.function, recorded.digest) == (
                attempted.function,
                attempted.digest,
            ):
                return recorded
            case e.Finished(), e.Finished() if _is_same_outcome(recorded, attempted):
                return recorded
            # Whether a result fits depends on the limit in force then.
            case e.Finished(failure=e.Failure(code="too-large")), e.Finished():
                return recorded
        assert recorded is not None
        raise self.create_divergence(recorded, attempted, parts)

    def reach_outcome(self, start: int) -> bool | e.Read:
        """Advances until the call at `start` has its outcome. Returns False at the end of the oplog.

        If a cancellation ended the wait first, returns its entry.
        """
        while start not in self.outcomes:
            index, entry = next(self._entries, (0, None))
            if entry is None:
                return False
            if isinstance(entry, e.Step):
                self.position = index
                if isinstance(entry, e.Read) and (entry.function, entry.response) == (WAIT, e.CANCELLED):
                    return entry
                raise self.create_divergence(entry, f"to wait for the call at index {start}")
            self._collect_entry(index, entry)
        return True

    def enter_operation(self, start: int) -> e.OperationEnd | None:
        """Positions the cursor for the operation at `start`, the last step returned.

        If it completed, the cursor moves past its end, which is returned. Otherwise it moves to the body's entries, and
        returns the end of an abandoned operation or None for an unfinished one. Format 1 ran an unfinished body again
        from its beginning, after an Attempt entry, so only the last attempt is replayed.
        """
        attempt, end = start, None
        passed: list[tuple[int, e.Entry]] = []
        for index, entry in self._entries:
            if isinstance(entry, e.OperationEnd) and entry.start == start:
                end = entry
                break
            if isinstance(entry, e.Attempt) and entry.start == start:
                attempt = index
            elif isinstance(entry, e.End | e.Attempt):
                if entry.start < start:
                    passed.append((index, entry))
            elif not isinstance(entry, e.Step | e.Output):
                passed.append((index, entry))
        if end is None or end.outcome is None:
            self._entries = self._source = self._read(attempt + 1)
            passed = [item for item in passed if item[0] < attempt]
        else:
            self.position = index
        for item in passed:
            self._collect_entry(*item)
        return end

    def _scan_tail(self) -> tuple[int, int]:
        """Returns the index of the oplog's last step, and the size of the recorded output after it that is not yet
        replayed.
        """
        if self._written is None:
            last_step, size = self.position, 0
            for index, entry in self._peek(self.position + 1):
                if isinstance(entry, e.Step):
                    last_step, size = index, 0
                elif isinstance(entry, e.Output) and entry.stream != "host" and not entry.is_from_activity:
                    size += len(entry.data)
            self._written = last_step, size
        return self._written

    def has_steps(self) -> bool:
        """Whether any step is left."""
        if self._written is None and self.position >= self._known_step_index:
            # Looks only a little ahead, since the rest of the oplog may be long.
            entries = itertools.islice(self._peek(self.position + 1), _LOOKAHEAD_ENTRIES)
            self._known_step_index = max((index for index, entry in entries if isinstance(entry, e.Step)), default=0)
        if self.position < self._known_step_index:
            return True
        return self.position < self._scan_tail()[0]

    def strip_recorded_output(self, output: bytes) -> bytes:
        """Returns the part of the guest's output that the oplog does not hold yet."""
        if self.has_steps():
            return b""
        last_step, size = self._scan_tail()
        self._written = last_step, max(0, size - len(output))
        return output[size:]
