"""A set of calls that the host keeps between waits, so that each wait passes only the changes."""

import itertools

from perdure._runtime import bindings, host_calls

_set_ids = itertools.count()


class WaitSet:
    """It is valid until the end of the invocation."""

    def __init__(self) -> None:
        self._id = next(_set_ids)
        self._added: dict[int, None] = {}
        self._removed: list[int] = []

    def add_call(self, call: int) -> None:
        self._added[call] = None

    def remove_call(self, call: int) -> None:
        self._added.pop(call, None)
        self._removed.append(call)

    def wait_for_event(self, deadline_ns: int | None) -> int | None:
        """Like `host_calls.wait_for_event`. A call that is closed counts as finished until it is removed."""
        changes = list(self._added), self._removed
        self._added, self._removed = {}, []
        wake = bindings.calls.wait_set(self._id, *changes, deadline_ns)
        return host_calls.handle_wake(wake, lambda: bindings.calls.wait_set(self._id, [], [], deadline_ns), ())
