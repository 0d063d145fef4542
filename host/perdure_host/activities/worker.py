"""The main function of a worker process. It imports one revision's activities and runs one attempt at a time."""

import asyncio
import contextlib
import contextvars
import fcntl
import importlib
import importlib.util
import io
import marshal
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn

from perdure._activities import attempt as attempt_context
from perdure._activities.declaration import activities

from . import frames
from .attempts import AttemptFailure, AttemptRequest, describe_exception, run_attempt


def _kill_process_group() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    raise SystemExit


def _exit_with_host(liveness_descriptor: int) -> None:
    """Kills this process and its children when the host's end of the pipe closes, however the host has ended."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while native code holds the GIL.
        fcntl.fcntl(liveness_descriptor, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(liveness_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(liveness_descriptor, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(liveness_descriptor)
        if poller.poll(0):
            _kill_process_group()
    else:

        def wait_for_host_exit() -> None:
            os.read(liveness_descriptor, 1)
            _kill_process_group()

        threading.Thread(target=wait_for_host_exit, daemon=True).start()


def _import_module(name: str, path: str) -> None:
    if "." in name or os.path.basename(path) == "__init__.py" or name in sys.modules:
        importlib.import_module(name)
        return
    # By path, as in the guest, because the file may have a name that an import cannot reach.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


class _Worker:
    def __init__(self, connection: socket.socket, source_directory: str) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._source_directory = source_directory
        self._process_id = os.getpid()
        #: Serializes the use of the connection by the threads of an activity.
        self._lock = threading.Lock()
        #: One event loop serves all attempts, so that a top-level async client can keep its connections.
        self._runner = asyncio.Runner()

    def _send_message(self, *message: Any) -> None:
        self._connection.sendall(frames.encode_frame(*message))

    def _receive_message(self) -> frames.Message:
        if len(header := self._reader.read(frames.HEADER.size)) < frames.HEADER.size:
            _kill_process_group()
        message: frames.Message = marshal.loads(self._reader.read(*frames.HEADER.unpack(header)))
        return message

    def _get_config(self, name: str) -> str | None:
        name = name.encode().decode()  # Rejects a lone surrogate here, since the host's store would fail on it.
        with self._lock:
            if attempt_context.process_attempt is None or os.getpid() != self._process_id:
                raise RuntimeError(f"config({name!r}) works only in an activity's own process, until it returns")
            self._send_message(frames.GET_CONFIG, name)
            value: str | None = self._receive_message()[1]
            return value

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        # The runner's own context would carry context variables from one attempt to the next.
        return self._runner.run(coroutine, context=contextvars.copy_context())

    def _finish_step(self, *message: Any) -> None:
        """Sends the last message of the imports or of an attempt, after all of its output."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if os.getpid() != self._process_id:
            # A forked child has returned from the activity too.
            os._exit(0)
        with self._lock:
            attempt_context.process_attempt = None
            self._send_message(*message)

    def run(self, module_paths: dict[str, str]) -> None:
        try:
            for name, path in module_paths.items():
                _import_module(name, os.path.join(self._source_directory, path))
        except BaseException as error:
            self._finish_step(frames.FAILURE, *describe_exception(error, self._source_directory, is_retryable=True))
            # Waits to be killed. If it exited, the host might notice that before it has read the failure.
            self._receive_message()
            return
        by_name = {activity.name: activity for activity in activities.values()}
        self._finish_step(frames.READY, {name for name in by_name if issubclass(TimeoutError, by_name[name].retry_on)})
        while True:
            request = AttemptRequest(*self._receive_message()[1:])
            if (activity := by_name.get(request.name)) is None:
                message = f"the app defines the activity {request.name!r} in the guest, but not on the host"
                self._finish_step(frames.FAILURE, *AttemptFailure("not-found", "", message))
                continue
            attempt_context.process_attempt = attempt_context.AttemptContext(
                request.agent_id, request.principal, request.idempotency_key, self._get_config
            )
            outcome = contextvars.copy_context().run(
                run_attempt, activity, activity.function, request, self._source_directory, self._run_coroutine
            )
            self._finish_step(*((frames.FAILURE, *outcome) if isinstance(outcome, tuple) else (frames.RESULT, outcome)))
            # An idle worker must not hold a large argument or result.
            del request, outcome


def run_worker(
    connection_descriptor: int, liveness_descriptor: int, source_directory: str, module_paths: dict[str, str]
) -> None:
    _exit_with_host(liveness_descriptor)
    for descriptor in (connection_descriptor, liveness_descriptor):
        os.set_inheritable(descriptor, False)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True, write_through=False)
    # As in the guest, the app follows the standard library. It precedes any installed copy of itself.
    stdlib_directory = os.path.dirname(os.__file__)
    stdlib_paths = [stdlib_directory, os.path.join(stdlib_directory, "lib-dynload")]
    sys.path[:] = [*stdlib_paths, source_directory, *(path for path in sys.path if path not in stdlib_paths)]
    del sys.argv[1:]
    _Worker(socket.socket(fileno=connection_descriptor), source_directory).run(module_paths)
