"""PostgreSQL for tests and benchmarks: a private server on loopback, and a fresh schema in any database."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from .waiting import wait_until

# PostgreSQL refuses to run as root.
_ACCOUNT: dict[str, Any] = {"user": "nobody", "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}


def find_binary_directory() -> Path | None:
    """The directory that holds `initdb`. Debian keeps it off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


def query(url: str, statement: str, *parameters: object) -> list[Any]:
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement.encode(), parameters or None)
        return [] if cursor.rownumber is None else cursor.fetchall()


@contextlib.contextmanager
def fresh_schema(url: str) -> Iterator[str]:
    """A name for the setting `database_schema`. What hosts have put there is dropped at the end."""
    name = f"perdure_case_{uuid.uuid4().hex}"
    try:
        yield name
    finally:
        query(url, f"DROP SCHEMA IF EXISTS {name} CASCADE")


class Postgres:
    """Runs for the length of a `with` block. Given a `primary`, it is its streaming standby, with a slot if named."""

    def __init__(self, primary: Postgres | None = None, slot: str | None = None) -> None:
        self._primary = primary
        self._slot = slot
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"postgresql://perdure@127.0.0.1:{self.port}/postgres"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="perdure-postgres-"))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._create_data_directory()
            self.start()
            on_failure.pop_all()
        return self

    def _create_data_directory(self) -> None:
        if _ACCOUNT:
            shutil.chown(self._directory, _ACCOUNT["user"])
        if self._primary:
            slot = ["--create-slot", "--slot", self._slot] if self._slot else []
            self._run("pg_basebackup", "-d", self._primary.url, "-D", "data", "-R", "-c", "fast", "--no-sync", *slot)
        else:
            self._run("initdb", "-U", "perdure", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync", "data")

    def __exit__(self, *_: object) -> None:
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self._directory)

    def _spawn_program(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        directory = find_binary_directory()
        assert directory is not None, "PostgreSQL is not installed"
        with (self._directory / "log").open("ab") as log:
            return subprocess.Popen(
                [directory / program, *arguments], cwd=self._directory, stdout=log, stderr=log, **_ACCOUNT
            )

    def _run(self, program: str, *arguments: str) -> None:
        assert self._spawn_program(program, *arguments).wait() == 0, (self._directory / "log").read_text()

    def start(self) -> None:
        options = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "wal_retrieve_retry_interval=100"]
        self._process = self._spawn_program(
            "postgres", "-D", "data", "-p", str(self.port), *(f"--{o}" for o in options)
        )
        wait_until(self._is_ready)

    def _is_ready(self) -> bool:
        import psycopg

        assert self._process and self._process.poll() is None, (self._directory / "log").read_text()
        try:
            return bool(self.query("SELECT 1"))
        except psycopg.OperationalError:
            return False

    def stop(self, how: signal.Signals = signal.SIGINT) -> None:
        """SIGINT is a clean shutdown. With SIGQUIT every process ends where it is, as in a crash."""
        if process := self._process:
            self._process = None
            process.send_signal(how)
            process.wait()

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def promote_standby(self) -> None:
        self.query("SELECT pg_promote()")

    def query(self, statement: str, *parameters: object) -> list[Any]:
        return query(self.url, statement, *parameters)
