"""`perdure:agent/items`. An item is a step, so replay checks it as it does a result."""

from ...errors import Trap
from ...hostcalls.keys import format_items_key
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog import entries as e
from ...settings import format_limit_error

items = Interface("perdure:agent/items@1")
_EMIT = items.format_label("emit")
_EMITTED, _CANCELLED = ("ok", True), ("ok", False)


@items.declare_recorder("emit", effect=e.Effect.WRITE_LOCAL)
def emit(session: Session, item: str) -> tuple[str, object]:
    if session.mode.is_unrecorded:
        return "err", session.get_read_only_error(_EMIT)
    if session.operations or not (session.invoked and session.invoked.call):
        raise Trap("the guest emitted an item inside an operation or its constructor")
    call, journal = session.invoked.call, session.journal
    if cursor := session.cursor:
        if recorded := cursor.next_step():
            session.time = recorded.time
            if type(recorded) is e.Yielded and recorded.item == item:
                return _EMITTED
            if type(recorded) is not e.Read or recorded.function != _EMIT:
                raise cursor.create_divergence(recorded, e.Yielded(0, call, item))
            session.is_cancelled |= recorded.response == e.CANCELLED
            return _CANCELLED if recorded.response == e.CANCELLED else ("err", recorded.response)
        session.go_live()
    if session.has_pending_cancellation:
        session.record_cancellation(_EMIT, None)
        return _CANCELLED
    now, limit = session.services.clock.now(), session.settings.max_payload_bytes
    if (size := len(item) if item.isascii() else len(item.encode())) > limit:
        # Recorded, because the limit may be another one on replay.
        message = format_limit_error("the item", size, "max_payload_bytes", limit)
        session.record_step(e.Read(now, _EMIT, None, message))
        return "err", message
    if session.streaming_call != call:
        session.streaming_call = call
        journal.put_key(format_items_key(call), call, journal.status.last_invocation_index)
    session.record_step(e.Yielded(now, call, item))
    journal.flush()
    return _EMITTED
