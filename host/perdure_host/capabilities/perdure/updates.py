"""`perdure:agent/updates`: patch markers, and the source location of a divergence."""

from ...hostcalls.mode import Mode
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog.entries import Effect, Patched

updates = Interface("perdure:agent/updates@1")


@updates.declare_recorder("is-patched", effect=Effect.READ_LOCAL)
def is_patched(session: Session, name: str) -> bool:
    if session.mode.is_unrecorded:
        return True
    session.step_count += 1
    if session.cursor:
        if (is_recorded := session.cursor.find_patch(name)) is not None:
            return is_recorded
        session.go_live()
    if session.mode is Mode.LIVE:
        session.journal.append(Patched(session.services.clock.now(), name))
    return True


@updates.declare_deterministic("report-location")
def report_location(session: Session, location: str) -> None:
    session.source_location = location
