"""Verifies on one agent's oplog that recovery from a snapshot gives the same state as full replay."""

import contextlib
from collections.abc import Iterator

from perdure import codec

from ..errors import AgentFailed, Divergence, Trap
from ..oplog import entries as e
from . import snapshots
from .execution import Execution
from .history import HistoryPoint, find_invocation_boundary
from .recovery import DryRunReplayer, SnapshotDeletedError
from .updates import has_state


class _Findings:
    def __init__(self) -> None:
        self.problems: list[str] = []
        #: The state after recovery from each snapshot, by the snapshot's description.
        self.states: dict[str, str] = {}

    @contextlib.contextmanager
    def record_errors(self, source: str) -> Iterator[None]:
        try:
            yield
        except (snapshots.SnapshotSaveError, AgentFailed, Divergence, Trap) as error:
            self.problems.append(f"{source} fails: {error}")
        except SnapshotDeletedError:
            pass


async def verify_agent(replayer: DryRunReplayer) -> list[str]:
    """Returns the differences from full replay after recovery from each stored snapshot and from new ones."""
    end_point, findings = await find_invocation_boundary(replayer.journal), _Findings()
    if not has_state(replayer.catalog, end_point.status):
        return []
    # These come first, since a running agent may delete them.
    for point in replayer.list_start_points(end_point.status)[:-1]:
        with findings.record_errors(source := f"the snapshot at index {point}"):
            async with replayer.open_replayed_instance(end_point.status, end_point.end, points=[point]) as restored:
                findings.states[source] = await restored.inspect_state()
    from_baseline = [end_point.status.baseline]
    # A stored snapshot may have no tail, and only a tail shows what a restored instance does differently.
    if midpoint := _find_midpoint(replayer, end_point):
        with findings.record_errors(source := f"a snapshot taken at index {midpoint}"):
            async with replayer.open_replayed_instance(end_point.status, midpoint, points=from_baseline) as earlier:
                findings.states[source] = await _replay_through_snapshot(replayer, earlier, midpoint, end_point)
    async with replayer.open_replayed_instance(end_point.status, end_point.end, points=from_baseline) as replayed:
        expected = await replayed.inspect_state()
        with findings.record_errors(source := "a snapshot taken now"):
            findings.states[source] = await _replay_through_snapshot(replayer, replayed, end_point.end, end_point)
    return findings.problems + [
        f"after {source}, {name} is not what full replay gives"
        for source, state in findings.states.items()
        for name in _list_differences(expected, state)
    ]


def _find_midpoint(replayer: DryRunReplayer, end_point: HistoryPoint) -> int:
    """Returns an index between invocations with about half of them after it, or 0."""
    status = end_point.status
    entries = replayer.journal.read((status.baseline or status.constructor_index) + 1, end_point.end, status)
    starts = [index for index, entry in entries if isinstance(entry, e.Invoked)]
    return starts[len(starts) // 2] - 1 if starts else 0


async def _replay_through_snapshot(
    replayer: DryRunReplayer, source: Execution, index: int, end_point: HistoryPoint
) -> str:
    """Saves `source`, which is at `index`, restores that in a new instance, and returns its state at `end_point`."""
    snapshot = await snapshots.take_snapshot(source)
    with contextlib.closing(await replayer.create_execution(source.revision)) as restored:
        await restored.restore_snapshot(snapshot.entry, snapshot.blobs)
        await restored.replay_oplog(index, end_point.end, end_point.status)
        return await restored.inspect_state()


def _list_differences(expected: str, actual: str) -> list[str]:
    if expected == actual:
        return []
    expected_fields, actual_fields = codec.loads(expected), codec.loads(actual)
    if not (isinstance(expected_fields, dict) and isinstance(actual_fields, dict)):
        return ["the state"]
    # Compared as text, because 1, 1.0 and true are equal in Python, and so are dicts in another order.
    return [
        name
        for name in expected_fields | actual_fields
        if name not in expected_fields
        or name not in actual_fields
        or codec.dumps(expected_fields[name]) != codec.dumps(actual_fields[name])
    ]
