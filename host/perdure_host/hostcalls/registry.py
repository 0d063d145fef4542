"""The classification table: every import that a guest can reach, and how it is handled.

A capability declares each of its functions with one of the decorators of `Interface`. The decorator both classifies the
function and routes it through the session, so the two cannot disagree. Handlers take the session and then the
arguments, in the forms that `wasm.values` describes.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import Trap
from ..oplog.entries import Effect, Read
from ..wasm import Import
from .in_flight import Job
from .mode import Mode
from .session import Session


class Unrecorded(enum.StrEnum):
    DETERMINISTIC = "deterministic"
    DENIED = "denied"


class HostCall(NamedTuple):
    kind: Effect | Unrecorded
    binding: Import


#: By names such as `wasi:clocks/wall-clock@0.2#now`.
TABLE: dict[str, HostCall] = {}


class Interface:
    def __init__(self, name: str) -> None:
        self.name = name

    def format_label(self, function: str) -> str:
        """Returns a function's name in the oplog, such as `wall-clock.now`."""
        return f"{self.name.partition('/')[2].partition('@')[0]}.{function}"

    def _register_function(self, function: str, kind: Effect | Unrecorded, binding: Import) -> None:
        TABLE[f"{self.name}#{function}"] = HostCall(kind, binding)

    def declare_deterministic[Handler: Callable[..., Any]](
        self, *functions: str, takes_buffer: bool = False
    ) -> Callable[[Handler], Handler]:
        """Declares functions whose result follows from recorded state, so that the handler runs on replay too."""

        def register_handler(handler: Handler) -> Handler:
            for function in functions:
                self._register_function(function, Unrecorded.DETERMINISTIC, Import(handler, takes_buffer=takes_buffer))
            return handler

        return register_handler

    def declare_denied(self, *functions: str, answer: object = None) -> None:
        """Declares denied functions.

        The guest gets `answer`, an error of the function's own type, or traps if it is None.
        """

        def deny_call(session: Session, *arguments: object) -> object:
            if answer is None:
                raise Trap(f"the guest used {self.name}, which is denied")
            return answer

        for function in functions:
            self._register_function(function, Unrecorded.DENIED, Import(deny_call))

    def declare_read[Handler: Callable[..., Any]](
        self, function: str, then: Callable[[Session, Any], Any] | None = None
    ) -> Callable[[Handler], Handler]:
        """Declares a local read with at most one argument, a number or a string. Its result is recorded.

        `then` gets the result, live and on replay, and returns the value for the guest.
        """
        label, live = self.format_label(function), Mode.LIVE

        def register_handler(handler: Handler) -> Handler:
            def read(session: Session, request: object = None) -> Any:
                session.step_count += 1
                is_live = session.mode is live
                recorded = None if is_live else session.replay_read(label, request)
                if recorded:
                    response = recorded.response
                else:
                    response = handler(session) if request is None else handler(session, request)
                    # Replay may have reached the end of the oplog in `replay_read`.
                    if is_live or session.mode is live:
                        now = session.time = session.wall_ns() // 1000
                        session.buffer.append(Read(now, label, request, response))
                return then(session, response) if then else response

            self._register_function(function, Effect.READ_LOCAL, Import(read))
            return handler

        return register_handler

    def declare_effect(self, function: str, effect: Effect) -> Callable[[Callable[..., Job]], Callable[..., Job]]:
        """Declares a call that has an external effect and returns `result<call, string>`.

        The handler only describes the job, and runs on replay too. `effect` is the strongest effect that the job may
        have.
        """
        label = self.format_label(function)

        def register_handler(handler: Callable[..., Job]) -> Callable[..., Job]:
            def start(session: Session, *arguments: object) -> tuple[str, object]:
                if refusal := session.get_read_only_error(label):
                    return "err", refusal
                session.step_count += 1
                job = handler(session, *arguments)
                return "ok", session.calls.start(label, job.effect or effect, job)

            self._register_function(function, effect, Import(start))
            return handler

        return register_handler

    def declare_recorder[Handler: Callable[..., Any]](
        self, *functions: str, effect: Effect, waits: bool = False
    ) -> Callable[[Handler], Handler]:
        """Declares functions whose handler records and matches its own entries through the session."""

        def register_handler(handler: Handler) -> Handler:
            for function in functions:
                self._register_function(function, effect, Import(handler, waits))
            return handler

        return register_handler
