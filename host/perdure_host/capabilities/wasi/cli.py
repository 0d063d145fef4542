"""`wasi:cli`. A guest sees its revision's environment and nothing of the host's."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NoReturn

from ...errors import Trap
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...oplog.entries import Read

environment = Interface("wasi:cli/environment@0.2")
exiting = Interface("wasi:cli/exit@0.2")

#: How the oplog names a read of a command's input.
STDIN = "stdin.read"


class Exit(Trap):
    def __init__(self, status: int | str) -> None:
        super().__init__(f"the guest exited with status {status}")
        self.status = status


class _NoInput:
    def read(self, size: int) -> bytes:
        return b""


class RecordedInput:
    """The recorded stdin of a command. `receive(size)` returns at most `size` bytes, and none only at end of input."""

    def __init__(self, session: Session, receive: Callable[[int], Awaitable[bytes]]) -> None:
        self._session = session
        self._receive = receive
        self._ended = False

    def read(self, size: int) -> bytes | Coroutine[Any, Any, bytes]:
        if self._ended:
            return b""
        recorded = self._session.replay_read(STDIN, size)
        if recorded is None:
            return self._read_live(size)
        self._ended = not recorded.response
        return bytes(recorded.response)

    async def _read_live(self, size: int) -> bytes:
        session = self._session
        # A prompt is displayed only after its commit.
        session.journal.flush()
        data = await self._receive(size)
        self._ended = not data
        session.record_step(Read(session.services.clock.now(), STDIN, size, data))
        session.journal.flush()
        return data


class CommandSession(Session):
    """The session of a `wasi:cli` command, which adds arguments and stdin."""

    arguments: Sequence[str]
    stdin: RecordedInput


class _Output:
    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = name

    def write(self, data: bytes) -> None:
        self._session.write_output(self._name, data)


@environment.declare_deterministic("get-environment")
def get_environment(session: Session) -> list[tuple[str, str]]:
    return list(session.env.items())


@environment.declare_deterministic("get-arguments")
def get_arguments(session: Session) -> list[str]:
    return list(session.arguments) if isinstance(session, CommandSession) else ["agent"]


@environment.declare_deterministic("initial-cwd")
def initial_cwd(session: Session) -> str:
    return "/"


@exiting.declare_deterministic("exit")
def exit_guest(session: Session, status: tuple[str, None]) -> NoReturn:
    raise Exit(int(status[0] != "ok"))


@exiting.declare_deterministic("exit-with-code")
def exit_with_code(session: Session, status: int) -> NoReturn:
    raise Exit(status)


@Interface("wasi:cli/stdin@0.2").declare_deterministic("get-stdin")
def get_stdin(session: Session) -> RecordedInput | _NoInput:
    return session.stdin if isinstance(session, CommandSession) else _NoInput()


@Interface("wasi:cli/stdout@0.2").declare_deterministic("get-stdout")
def get_stdout(session: Session) -> _Output:
    return _Output(session, "stdout")


@Interface("wasi:cli/stderr@0.2").declare_deterministic("get-stderr")
def get_stderr(session: Session) -> _Output:
    return _Output(session, "stderr")


@Interface("wasi:cli/terminal-stdin@0.2").declare_deterministic("get-terminal-stdin")
@Interface("wasi:cli/terminal-stdout@0.2").declare_deterministic("get-terminal-stdout")
@Interface("wasi:cli/terminal-stderr@0.2").declare_deterministic("get-terminal-stderr")
def get_no_terminal(session: Session) -> None:
    return None
