"""`perdure:agent/context`: an agent's identity, principal, configuration and generated keys."""

from typing import NoReturn

from ...errors import LimitExceeded
from ...hostcalls.keys import format_key
from ...hostcalls.mode import Mode
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...settings import format_setting_name
from ..wasi.cli import Exit
from ..wasi.random import random_bytes

context = Interface("perdure:agent/context@1")
CONFIG = "config"


# Recorded, because a fork replays its history under another id.
@context.declare_read("agent-id")
def agent_id(session: Session) -> str:
    return session.journal.agent_id


@context.declare_deterministic("principal")
def principal(session: Session) -> str:
    return session.principal


@context.declare_read("config")
def config(session: Session, name: str) -> str | None:
    value = None if session.mode is Mode.IMPORT else session.services.store.get_value(CONFIG, name)
    return session.env.get(name) if value is None else value


@context.declare_read("idempotency-key")
def idempotency_key(session: Session) -> str:
    if session.mode.is_unrecorded:
        return format_key(random_bytes(session, 16))
    if session.key_version == 1:
        return session.keys.derive_format_1_key(session.journal.last + 1, session.operation_index)
    return session.keys.generate_key()


@context.declare_deterministic("invocation-seed")
def get_invocation_seed(session: Session) -> str | None:
    invoked = session.invoked
    if invoked is None or not invoked.has_seed:
        return None
    return session.compute_digest([b"invocation seed", b"%d %d" % (invoked.call, invoked.time)]).hex()


@context.declare_deterministic("report-dropped-field")
def report_dropped_field(session: Session) -> None:
    session.has_dropped_field = True


@context.declare_deterministic("step-count")
def get_step_count(session: Session) -> int:
    return session.step_count


@context.declare_deterministic("begin-import")
def begin_import(session: Session, name: str) -> None:
    session.begin_import(session.compute_digest([b"import", name.encode()]))


@context.declare_deterministic("begin-setup")
def begin_setup(session: Session, time: int, seed: str) -> None:
    session.begin_import(seed.encode(), time)


@context.declare_deterministic("end-import")
def end_import(session: Session) -> None:
    session.end_import()


@context.declare_deterministic("abort")
def abort(session: Session, cause: tuple[str, str]) -> NoReturn:
    if cause[0] == "exit":
        raise Exit(cause[1])
    limit = session.settings.max_memory_bytes
    raise LimitExceeded(
        f"the guest needs more than {limit:,} bytes of memory ({format_setting_name('max_memory_bytes')})"
    )
