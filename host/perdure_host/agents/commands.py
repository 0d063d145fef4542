"""Runs a `wasi:cli` command on an oplog, as one long invocation with no snapshots."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import msgspec

from .. import wasm
from ..capabilities.wasi.cli import STDIN, CommandSession, Exit, RecordedInput
from ..errors import InvalidComponent, LimitExceeded, Trap
from ..files import InitialFile, refuse_hidden
from ..hostcalls.in_flight import InFlightCalls
from ..oplog import entries as e
from ..replay.cursor import Cursor
from ..revisions.component import CompiledComponent
from ..revisions.manifest import Manifest
from ..storage.journal import Journal
from .runtime import Runtime

_RUN_EXPORT = "wasi:cli/run@0.2"
_AGENT_ID = "the command"
# The oplog begins with Created and then this entry.
_INVOKED_INDEX = 2


class Command:
    """The inputs that identify a run. Each of `files` is a path, its content and whether it is writable."""

    def __init__(
        self,
        component: bytes,
        arguments: Sequence[str],
        env: Mapping[str, str],
        files: Sequence[tuple[str, bytes, bool]],
    ) -> None:
        self.component = component
        self.digest = hashlib.sha256(component).hexdigest()
        self.arguments = arguments
        self.env = dict(sorted(env.items()))
        self.files: list[InitialFile] = []
        self.contents: dict[bytes, bytes] = {}
        for path, data, writable in sorted(files):
            self.files.append(InitialFile(path, hashlib.sha256(data).digest(), len(data), writable))
            self.contents[self.files[-1].digest] = data
        refuse_hidden(self.files, [])
        self.key = hashlib.sha256(msgspec.json.encode([self.digest, arguments, self.env, self.files])).hexdigest()[:32]


class RecordedIo:
    """The input and output that earlier processes recorded for a command."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._end = journal.last

    def iterate_input(self) -> Iterator[bytes]:
        entries = self._journal.read_all(1, self._end)
        return (entry.response for _, entry in entries if isinstance(entry, e.Read) and entry.function == STDIN)

    def iterate_output(self) -> Iterator[e.Output]:
        return (entry for _, entry in self._journal.read_all(1, self._end) if isinstance(entry, e.Output))


class Console(Protocol):
    """The command's standard streams. New output arrives through the runtime's `on_output`."""

    def attach_recording(self, recorded: RecordedIo) -> None:
        """Called once, before the command runs."""

    async def receive(self, size: int) -> bytes: ...


async def run_command(runtime: Runtime, command: Command, console: Console) -> int | Trap:
    """Starts or continues the one command in the runtime's store. Returns its exit status, or its own trap.

    If this raises, the command is unfinished, and a later call resumes it.
    """
    services = runtime.services
    journal = Journal(runtime.committer, _AGENT_ID)
    started = journal.read_entry(_INVOKED_INDEX) if journal.last else None
    is_format_1 = isinstance(started, e.Invoked) and started.semantics_version == 1
    component = CompiledComponent(services, command.digest, canonical_nans=not is_format_1)
    await component.load(lambda: command.component, Manifest([]))
    if not component.program.has_export(_RUN_EXPORT):
        raise InvalidComponent(f"the component does not export {_RUN_EXPORT}; `perdure run` calls agents")
    console.attach_recording(RecordedIo(journal))
    if not journal.last:
        now = services.clock.now()
        journal.append(e.Created(now, "command", "[]", 0, e.ANONYMOUS, os.urandom(16)))
        limits = services.settings.max_files_bytes, services.settings.max_memory_bytes
        journal.append(e.Invoked(now, e.CONSTRUCTOR, *limits, e.SEMANTICS_VERSION))
    in_flight = InFlightCalls(journal, services.clock, lambda: session.calls.wake_guest())
    session = CommandSession(services, journal, in_flight, command.env, component.bundle)
    session.arguments, session.stdin = command.arguments, RecordedInput(session, console.receive)
    invoked, end = journal.read_entry(_INVOKED_INDEX), journal.last
    assert isinstance(invoked, e.Invoked)
    session.tree.set_quota(invoked.max_files_bytes)
    session.tree.semantics_version = invoked.semantics_version
    read_entries = functools.partial(journal.read_all, last=end)
    session.replay_from(Cursor(_AGENT_ID, read_entries, read_entries, _INVOKED_INDEX, lambda _: None))
    instance = wasm.Instance(component.program, session, services.settings.max_memory_bytes)
    try:
        session.tree.install_files(command.files, command.contents.__getitem__)
        outcome = await _run_instance(instance, invoked.max_memory_bytes or services.settings.max_memory_bytes)
        if session.cursor and (step := session.cursor.next_step()):
            raise session.cursor.create_divergence(step, f"to end ({outcome})")
    finally:
        in_flight.abandon_all()
        instance.close()
        session.tree.close()
    await journal.sync()
    return outcome


async def _run_instance(instance: wasm.Instance, max_memory_bytes: int) -> int | Trap:
    try:
        await instance.start()
        instance.set_memory_limit(max_memory_bytes)
        case, _ = await instance.call(f"{_RUN_EXPORT}#run")
    except Exit as exit_request:
        return int(exit_request.status)
    except LimitExceeded:
        raise
    except Trap as trap:
        return trap
    return int(case != "ok")
