"""`perdure:agent/operations`: guest code whose outcome is recorded as one host call.

A Start needs no commit of its own: the body's first outgoing call commits it.
"""

from ...errors import Trap
from ...hostcalls.recorder import OpenOperation
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog import entries as e
from ...oplog.encoding import BLOB_THRESHOLD_BYTES
from ...settings import format_limit_error

operations = Interface("perdure:agent/operations@1")
_EFFECTS = {effect.value: effect for effect in e.Effect}
_OK = ("ok", None)
_TOO_LARGE = "the operation's outcome"


@operations.declare_recorder("begin", effect=e.Effect.WRITE_REMOTE)
def begin(session: Session, name: str, effect_name: str, request: str, private: str) -> tuple[str, str | None]:
    if session.mode.is_unrecorded:
        return ("err", session.get_read_only_error(name)) if _EFFECTS[effect_name].writes else _OK
    session.step_count += 1
    # A request that is stored in full is matched by its text, with no digest.
    digest = b""
    if private or len(request) > BLOB_THRESHOLD_BYTES:
        digest = session.compute_digest([request.encode(), private.encode()])
        if len(request) > BLOB_THRESHOLD_BYTES:
            request = f'"({len(request):,} characters)"'
    cursor, effect, end = session.cursor, _EFFECTS[effect_name], None
    if cursor and (step := cursor.next_step()):
        if type(step) is not e.Start or step.function != name or step.request != request or step.digest != digest:
            raise cursor.create_divergence(step, e.Start(0, name, effect, request, digest))
        start = cursor.position
        end = cursor.enter_operation(start)
        if end is not None and end.outcome is not None:
            session.time = end.time
            if end.files:
                session.tree.apply_changes(end.files)
            return "ok", end.outcome
        session.time = step.time
    else:
        if cursor:
            session.go_live()
        step = e.Start(session.services.clock.now(), name, effect, request, digest, session.key_version)
        start = session.record_step(step)
    session.operations.append(
        OpenOperation(start, effect, step.key_version, None if end else session.tree.create_mark())
    )
    return _OK


def _close(
    session: Session, outcome: str | None, reason: str, *, returned: bool = False, is_too_large: bool = False
) -> e.OperationEnd:
    """Closes the innermost operation, and returns its new or recorded OperationEnd."""
    if not session.operations:
        raise Trap("the guest closed an operation that it had not begun")
    operation = session.operations.pop()
    session.calls.cancel_after(operation.start)
    end = e.OperationEnd(session.services.clock.now(), operation.start, outcome, None, reason, returned, is_too_large)
    if cursor := session.cursor:
        if recorded := cursor.next_step():
            if not isinstance(recorded, e.OperationEnd) or not _is_same_end(recorded, end):
                raise cursor.create_divergence(recorded, end)
            session.time = recorded.time
            return recorded
        session.go_live()
    assert operation.mark is not None
    if operation.attempt_key:
        session.keys.end_attempts(operation.start)
    if outcome is not None and operation.mark.touched:
        size, limit = operation.mark.written_bytes, session.settings.max_snapshot_bytes
        if size > limit:
            reason = format_limit_error(f"{_TOO_LARGE} in files", size, "max_snapshot_bytes", limit)
            end = e.OperationEnd(end.time, operation.start, None, None, reason, is_too_large=True)
        else:
            end = e.OperationEnd(end.time, operation.start, outcome, session.tree.encode_changes(operation.mark))
    session.record_step(end)
    return end


def _is_same_end(recorded: e.OperationEnd, replayed: e.OperationEnd) -> bool:
    """Whether a body that ran on replay ended as it did live.

    A query replica follows an unfinished body, so it may meet an end that has an outcome.
    """
    if recorded.start != replayed.start:
        return False
    if replayed.outcome is None:
        return True
    # Format 1 has `is_too_large` only in `reason`.
    is_too_large = recorded.is_too_large or recorded.reason.startswith(_TOO_LARGE)
    return recorded.returned or is_too_large or recorded.outcome == replayed.outcome


@operations.declare_recorder("end", effect=e.Effect.WRITE_REMOTE, waits=True)
def end(session: Session, outcome: str) -> object:
    if session.mode.is_unrecorded:
        return _OK
    effect = session.operations[-1].effect if session.operations else None
    size, limit = len(outcome), session.settings.max_payload_bytes
    if not outcome.isascii():
        size = len(outcome.encode())
    if size > limit:
        closed = _close(
            session, None, format_limit_error(_TOO_LARGE, size, "max_payload_bytes", limit), is_too_large=True
        )
    else:
        closed = _close(session, outcome, "")
    if closed.outcome is None and not closed.returned:
        return "err", closed.reason
    return _finish_end(session, effect, size + len(closed.files or b""))


@operations.declare_recorder("end-for-replay", effect=e.Effect.WRITE_REMOTE, waits=True)
def end_for_replay(session: Session, reason: str) -> object:
    if session.mode.is_unrecorded:
        return _OK
    effect = session.operations[-1].effect if session.operations else None
    _close(session, None, reason[:1000], returned=True)
    return _finish_end(session, effect, 0)


def _finish_end(session: Session, effect: e.Effect | None, entry_bytes: int) -> object:
    if session.cursor:
        return _OK
    if effect is e.Effect.WRITE_REMOTE:
        return _wait_for_commit(session)
    session.add_unflushed_bytes(entry_bytes)
    return _OK


async def _wait_for_commit(session: Session) -> object:
    await session.journal.sync()
    session.reset_cpu_timer()
    return _OK


@operations.declare_recorder("abandon", effect=e.Effect.WRITE_LOCAL)
def abandon(session: Session, reason: str) -> None:
    if not session.mode.is_unrecorded:
        _close(session, None, reason[:1000])
        if not session.cursor:
            session.journal.flush()
