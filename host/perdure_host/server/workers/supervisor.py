"""Runs the worker processes of `serve --workers`, which accept connections from one shared listening socket.

The supervisor keeps the socket open, so connections wait in its backlog while a worker is replaced.
"""

import asyncio
import contextlib
import logging
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from ...errors import InvalidRequest
from ...settings import Settings
from ..access import check_bind, load_admin_token
from ..lifecycle import create_listener, format_url
from ..metrics import Family, Sample, combine_families
from .channel import Channel, MetricsRequest, MetricsResponse, Ready, Start

_MIN_RESTART_SECONDS = 0.1
_MAX_RESTART_SECONDS = 30
# How long a worker may take to exit after its drain has ended, before it is killed.
_EXIT_SECONDS = 10
_METRICS_TIMEOUT_SECONDS = 2
_log = logging.getLogger("perdure")


class _WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.process = process
        self.channel = channel
        self.is_ready = False
        #: Its latest metrics, and whether they answer the latest request.
        self.families: list[Family] = []
        self.has_answered = asyncio.Event()

    def send_signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(number)


class Supervisor:
    """`settings` are those of each worker. `command` starts one, given its channel's descriptor as a last argument."""

    def __init__(self, settings: Settings, worker_count: int, command: Sequence[str]) -> None:
        if not settings.database:
            raise InvalidRequest(
                "--workers needs a database, since only one process can use a data directory; "
                "pass --database postgresql://..., or leave out --workers"
            )
        self._settings = settings
        self._worker_settings = [_assign_advertised_port(settings, index) for index in range(worker_count)]
        self._command = command
        self._workers: dict[int, _WorkerProcess] = {}
        self._trusted_digests: frozenset[str] = frozenset()
        self._restart_count = 0
        # The counters of the workers that have exited, so that the combined ones never decrease.
        self._retired_families: list[Family] = []
        self._metrics_lock = asyncio.Lock()
        self._metrics_tasks: set[asyncio.Task[None]] = set()
        self._is_stopping, self._is_deployed, self._are_all_ready = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._exit_status = 0
        self._listener: socket.socket

    async def run(self, app: str | None, announce: Callable[[str, str], None]) -> int:
        """Returns the exit status, after SIGTERM or SIGINT, or once a worker has failed to start."""
        settings = self._settings
        check_bind(settings)
        with create_listener(settings) as self._listener:
            # It is created before the workers read it.
            url, token = format_url(self._listener), settings.token or load_admin_token(Path(settings.data))
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self._stop_workers)

            async def announce_when_ready() -> None:
                await self._are_all_ready.wait()
                announce(url, token)

            announcement = asyncio.create_task(announce_when_ready())
            async with asyncio.TaskGroup() as group:
                first = group.create_task(self._supervise_worker(0, app))
                await self._is_deployed.wait()
                for index in range(1, 1 if first.done() else len(self._worker_settings)):
                    group.create_task(self._supervise_worker(index, None))
            announcement.cancel()
        return self._exit_status

    def _stop_workers(self) -> None:
        """Makes each worker drain or, at the second call, stop at once."""
        number = signal.SIGINT if self._is_stopping.is_set() else signal.SIGTERM
        if not self._is_stopping.is_set():
            self._is_stopping.set()
            self._is_deployed.set()
            self._listener.close()
            asyncio.get_running_loop().call_later(self._settings.drain_seconds + _EXIT_SECONDS, self._kill_workers)
        for worker in self._workers.values():
            worker.send_signal(number)

    def _kill_workers(self) -> None:
        for index, worker in self._workers.items():
            _log.error("worker %d (process %d) did not stop, and is killed", index, worker.process.pid)
            self._exit_status = 1
            worker.send_signal(signal.SIGKILL)

    async def _supervise_worker(self, index: int, app: str | None) -> None:
        delay_seconds = _MIN_RESTART_SECONDS
        while not self._is_stopping.is_set():
            start_time = time.monotonic()
            try:
                status = await self._run_worker(index, app)
                cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            except OSError as error:
                status, cause = 1, f"could not be started ({error})"
            if self._is_stopping.is_set():
                return
            if not self._are_all_ready.is_set():
                _log.error("worker %d %s before the server was ready", index, cause)
                self._exit_status = max(status, 1)
                self._stop_workers()
                return
            if time.monotonic() - start_time > _MAX_RESTART_SECONDS:
                delay_seconds = _MIN_RESTART_SECONDS
            _log.error("worker %d %s, and is replaced in %g s", index, cause, delay_seconds)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_stopping.wait(), delay_seconds)
            app, delay_seconds = None, min(2 * delay_seconds, _MAX_RESTART_SECONDS)
            self._restart_count += 1

    async def _run_worker(self, index: int, app: str | None) -> int:
        """Returns the worker's exit status."""
        near, far = socket.socketpair()
        with far, contextlib.closing(channel := await Channel.open(near)):
            if self._is_stopping.is_set():
                return 0
            channel.send_message(
                Start(self._worker_settings[index], self._listener.fileno(), app, self._trusted_digests)
            )
            # In a session of its own, a worker gets a terminal's Ctrl-C only once, from the supervisor.
            process = await asyncio.create_subprocess_exec(
                *self._command,
                str(far.fileno()),
                stdin=subprocess.DEVNULL,
                pass_fds=(far.fileno(), self._listener.fileno()),
                start_new_session=True,
            )
            far.close()
            worker = self._workers[index] = _WorkerProcess(process, channel)
            if self._is_stopping.is_set():
                worker.send_signal(signal.SIGTERM)
            reader_task = asyncio.create_task(self._read_messages(index, worker))
            status = await process.wait()
            reader_task.cancel()
        del self._workers[index]
        worker.has_answered.set()
        counters = [family for family in worker.families if family.type != "gauge"]
        self._retired_families = combine_families([*self._retired_families, *counters])
        return status

    async def _read_messages(self, index: int, worker: _WorkerProcess) -> None:
        while message := await worker.channel.receive_message():
            if isinstance(message, Ready):
                worker.is_ready = True
                self._trusted_digests |= message.trusted_digests
                _log.info("worker is ready", extra={"fields": {"worker": index, "pid": worker.process.pid}})
                self._is_deployed.set()
                if self._count_ready_workers() == len(self._worker_settings):
                    self._are_all_ready.set()
            elif isinstance(message, MetricsResponse):
                worker.families = message.families
                worker.has_answered.set()
            else:
                self._metrics_tasks.add(task := asyncio.create_task(self._send_combined_metrics(worker.channel)))
                task.add_done_callback(self._metrics_tasks.discard)

    def _count_ready_workers(self) -> int:
        return sum(worker.is_ready for worker in self._workers.values())

    async def _send_combined_metrics(self, channel: Channel) -> None:
        """A worker that does not answer in time contributes its previous metrics."""
        async with self._metrics_lock:
            workers = list(self._workers.values())
            for worker in workers:
                worker.has_answered.clear()
                worker.channel.send_message(MetricsRequest())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_METRICS_TIMEOUT_SECONDS):
                    for worker in workers:
                        await worker.has_answered.wait()
        families = [family for worker in self._workers.values() for family in worker.families]
        ready = Sample("perdure_workers", {}, self._count_ready_workers())
        restarts = Sample("perdure_worker_restarts_total", {}, self._restart_count)
        families += [
            Family("perdure_workers", "Worker processes that accept calls.", "gauge", [ready]),
            Family("perdure_worker_restarts", "Worker processes that were replaced.", "counter", [restarts]),
        ]
        channel.send_message(MetricsResponse(combine_families([*families, *self._retired_families])))


def _assign_advertised_port(settings: Settings, index: int) -> Settings:
    """Each worker listens for other hosts on its own port, so an advertised port is the first of a range."""
    host, separator, port = settings.advertise.rpartition(":")
    if not (separator and port.isdecimal() and int(port)):
        return settings
    return msgspec.structs.replace(settings, advertise=f"{host}:{int(port) + index}")
