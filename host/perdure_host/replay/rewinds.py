"""Which entries a Rewound entry drops, and whether an invocation may be rewound."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ..oplog import entries as e


class Rewind(msgspec.Struct, frozen=True):
    """The Rewound entry at `index`. Unlike a revert, it keeps every entry that came from outside the guest."""

    to: int
    index: int
    calls: list[int]

    def drops_entry(self, index: int, entry: e.Entry) -> bool:
        if index >= self.index:
            return False
        if isinstance(entry, e.End):
            # An earlier call keeps its outcome, unless a dropped step cancelled it.
            is_cancellation = index > self.to and entry.outcome is None
            return entry.start > self.to or entry.start in self.calls or is_cancellation
        if isinstance(entry, e.Attempt):
            return entry.start > self.to
        return index > self.to and isinstance(entry, e.Step | e.Output | e.Patched)


def skip_rewound(entries: Iterable[tuple[int, e.Entry]], rewinds: Sequence[Rewind]) -> Iterator[tuple[int, e.Entry]]:
    """Yields the `entries`, which are in order, that none of `rewinds` drops."""
    # The next to begin is last. Each rewind lies within one invocation, so few are active at any index.
    upcoming = sorted(((min([rewind.to, *rewind.calls]), rewind) for rewind in rewinds), key=lambda item: -item[0])
    active: list[Rewind] = []
    for index, entry in entries:
        while upcoming and upcoming[-1][0] < index:
            active.append(upcoming.pop()[1])
        if active:
            active = [rewind for rewind in active if rewind.index > index]
            if any(rewind.drops_entry(index, entry) for rewind in active):
                continue
        yield index, entry


def is_irreversible(entry: e.Entry) -> bool:
    """Whether a rewind must not drop `entry`: it starts a write, or consumes a WebSocket's message."""
    return isinstance(entry, e.Start) and (entry.effect.writes or entry.function.startswith("websocket."))
