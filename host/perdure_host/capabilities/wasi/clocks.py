"""`wasi:clocks`. During a late import both clocks are frozen at the agent's creation time."""

from ...hostcalls.agent_session import AgentSession
from ...hostcalls.mode import Mode
from ...hostcalls.registry import TABLE, Interface
from ...hostcalls.session import Session
from ...oplog.entries import Effect
from ..waiting import Pollable

wall = Interface("wasi:clocks/wall-clock@0.2")
context = Interface("perdure:agent/context@1")
monotonic = Interface("wasi:clocks/monotonic-clock@0.2")
_LAST_INSTANT = 2**64 - 1


@wall.declare_read("now")
def wall_now(session: Session) -> tuple[int, int]:
    if session.mode is Mode.IMPORT:
        return divmod((session.setup_time or session.status.created) * 1000, 1_000_000_000)
    return divmod(session.wall_ns(), 1_000_000_000)


@wall.declare_deterministic("resolution")
def wall_resolution(session: Session) -> tuple[int, int]:
    return 0, 1


def _record_instant(session: Session, instant: int) -> int:
    if instant > session.clock_ns:
        session.clock_ns = instant
    return instant


@monotonic.declare_read("now", then=_record_instant)
def monotonic_now(session: Session) -> int:
    return 0 if session.mode is Mode.IMPORT else session.monotonic_ns()


def _record_process_time(session: Session, reading: int) -> int:
    if isinstance(session, AgentSession) and not session.mode.is_unrecorded:
        session.process_time_ns = reading
    return reading


@context.declare_read("process-time", then=_record_process_time)
def process_time(session: Session) -> int:
    return session.read_process_time() if isinstance(session, AgentSession) and session.mode is not Mode.IMPORT else 0


_read_process_time = TABLE[f"{context.name}#process-time"].binding.handler
_read_monotonic_clock = TABLE[f"{monotonic.name}#now"].binding.handler


@context.declare_recorder("process-time", effect=Effect.READ_LOCAL)
def read_process_clock(session: Session) -> object:
    """In semantics version 1 a guest read the monotonic clock for its process time, and replay must match that."""
    is_version_1 = session.tree.semantics_version == 1 and not session.mode.is_unrecorded
    return (_read_monotonic_clock if is_version_1 else _read_process_time)(session)


@monotonic.declare_deterministic("resolution")
def monotonic_resolution(session: Session) -> int:
    return 1


@monotonic.declare_deterministic("subscribe-instant")
def subscribe_instant(session: Session, instant: int) -> Pollable:
    return Pollable(instant)


@monotonic.declare_read("subscribe-duration", then=subscribe_instant)
def subscribe_duration(session: Session, duration: int) -> int:
    return min(monotonic_now(session) + duration, _LAST_INSTANT)
