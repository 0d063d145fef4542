"""One connection to PostgreSQL, with a timeout on every statement and automatic reconnection."""

import contextlib
import functools
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg import conninfo, sql
from psycopg.types.numeric import Int8BinaryDumper

from ...errors import InvalidRequest, ReadOnly, StorageError, Unavailable
from ...settings import Settings

_RETRY_SECONDS = 0.05
_WATCH_SECONDS = 0.25
# The host enforces its own timeouts, and a role's or a database's would cancel long commits. Every statement uses an
# index: without the planner settings, a plan made while the tables were small would stay cached. Any
# `synchronous_commit` below `on` acknowledges a commit before the synchronous standbys have flushed it.
_SESSION = """SET statement_timeout = 0; SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN
        ('lock_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout', 'idle_session_timeout');
    SET search_path = {}; SET plan_cache_mode = force_generic_plan; SET jit = off; SET enable_seqscan = off;
    SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET default_transaction_isolation = 'read committed'; SET default_transaction_read_only = {};
    SET client_min_messages = warning; SELECT set_config('synchronous_commit', CASE
        current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)"""


class ConnectionLostError(Unavailable):
    """The connection was lost. A statement in flight may have been executed."""


class ReconnectingConnection:
    """One thread uses it at a time, under `lock`. `name` is the connection's application_name."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        *,
        writable: bool = True,
        on_connect: Callable[[], None] = lambda: None,
        on_timeout: Callable[[], None] = lambda: None,
    ) -> None:
        try:
            given = conninfo.conninfo_to_dict(settings.database)
        except psycopg.ProgrammingError:
            # The driver's own message may quote a password.
            raise InvalidRequest("--database takes a URL such as postgresql://USER@HOST:5432/NAME") from None
        self._options: dict[str, Any] = {
            "connect_timeout": math.ceil(settings.database_seconds / 3),
            "target_session_attrs": "read-write" if writable else "any",
            **given,
            "application_name": name,
            "client_encoding": "UTF8",
        }
        self._writable = writable
        self._replication_wait_cancelled = False
        self._schema = settings.database_schema
        self.timeout_seconds = settings.database_seconds
        self.name = name
        self.display_name = f"the database {given.get('dbname', '')} at {given.get('host', 'this machine')}".replace(
            "  ", " "
        )
        #: How many connections have been made.
        self.connections = 0
        #: Runs before anything else on each new connection.
        self._on_connect = on_connect
        #: Runs when the database has not answered for `timeout_seconds`.
        self._on_timeout = on_timeout
        #: While it is set, `run_with_reconnect` raises this at once.
        self.unavailable_reason: str | None = None
        self.lock = threading.RLock()
        #: The monotonic time of the database's latest answer.
        self.answered_at = 0.0
        #: While it is true, a lost connection is not retried. Any thread may set it.
        self.is_stopping = False
        self._cursor: psycopg.Cursor[Any] | None = None
        self._socket = socket.socket()
        self._deadline = math.inf
        self._closed = threading.Event()
        threading.Thread(target=self._run_watchdog, name="perdure-database-watch", daemon=True).start()

    def _run_watchdog(self) -> None:
        """Aborts overdue statements, since a frozen or partitioned server sends no error."""
        while not self._closed.wait(_WATCH_SECONDS):
            if time.monotonic() > self._deadline:
                self.abort_statement()

    def abort_statement(self) -> None:
        """Aborts the current statement. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
        self._close_connection()

    def _close_connection(self) -> None:
        self._socket.close()
        if self._cursor:
            self._cursor.connection.close()
            self._cursor = None

    def ensure_connected(self) -> None:
        if self._cursor is not None:
            return
        try:
            connection = psycopg.connect(autocommit=True, **self._options)
        except psycopg.Error as error:
            raise ConnectionLostError(self._format_error(error)) from None
        # One type for every int gives each statement one plan.
        connection.adapters.register_dumper(int, Int8BinaryDumper)
        connection.add_notice_handler(self._handle_notice)
        self._replication_wait_cancelled = False
        self._cursor = connection.cursor(binary=True)
        self._socket.close()
        self._socket = socket.socket(fileno=os.dup(connection.fileno()))
        self.connections += 1
        try:
            self.run_script(sql.SQL(_SESSION).format(sql.Identifier(self._schema), not self._writable))
            self._on_connect()
        except BaseException:
            self._close_connection()
            raise

    def _handle_notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # A commit whose wait for standbys is cancelled succeeds with only a warning, in the server's language.
        if notice.source_function == "SyncRepWaitForLSN":
            self._replication_wait_cancelled = True

    def _format_error(self, error: psycopg.Error) -> str:
        return f"{self.display_name} cannot be used: {error.diag.message_primary or ' '.join(str(error).split())}"

    @property
    def local_address(self) -> str:
        """The local address of the connection, which is routable from the server's network."""
        return "127.0.0.1" if self._socket.family == socket.AF_UNIX else str(self._socket.getsockname()[0])

    @contextlib.contextmanager
    def open_cursor(self, extra_seconds: float = 0) -> Iterator[psycopg.Cursor[Any]]:
        """Yields a cursor. The block is aborted after `database_seconds` plus `extra_seconds`."""
        with self.lock:
            yield from self._use_cursor(extra_seconds)

    def _use_cursor(self, extra_seconds: float) -> Iterator[psycopg.Cursor[Any]]:
        self.ensure_connected()
        assert self._cursor is not None
        connection, outer = self._cursor.connection, self._deadline
        self._deadline = time.monotonic() + self.timeout_seconds + extra_seconds
        try:
            yield self._cursor
            self.answered_at = time.monotonic()
            if self._replication_wait_cancelled:
                # As after any lost connection, the next one confirms the commit by a write that waits for standbys.
                self._close_connection()
                raise ConnectionLostError(f"{self.display_name} cancelled the wait for its synchronous standbys")
        except psycopg.Error as error:
            if not self._writable and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                raise ReadOnly("this statement") from error
            # A demoted primary stays connected, and another host in the URL may now be the primary.
            if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                self._close_connection()
                raise ConnectionLostError(self._format_error(error)) from error
            raise StorageError(self._format_error(error)) from error
        finally:
            self._deadline = outer

    @contextlib.contextmanager
    def open_transaction(self, extra_seconds: float = 0) -> Iterator[None]:
        self.fetch_rows("BEGIN")
        try:
            yield
        except BaseException:
            self._close_connection()
            raise
        self.fetch_rows("COMMIT", (), extra_seconds)

    def run_script(self, statements: sql.Composed, extra_seconds: float = 0) -> None:
        with self.open_cursor(extra_seconds) as cursor:
            cursor.execute(statements, binary=False, prepare=False)

    def fetch_rows(self, query: str, parameters: Sequence[object] = (), extra_seconds: float = 0) -> list[Any]:
        """Runs one statement once, without retry. Its parameters are written `?`."""
        with self.open_cursor(extra_seconds) as cursor:
            cursor.execute(_convert_placeholders(query), parameters)
            return [] if cursor.rownumber is None else cursor.fetchall()

    def end_sessions(self, name: str) -> None:
        """Terminates the other connections whose application_name is `name`, which releases their locks."""
        query = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE application_name = ? AND pid <> pg_backend_pid() AND pg_has_role(usesysid, 'USAGE')"""
        self.fetch_rows(query, [name])

    def run_with_reconnect[T](self, work: Callable[[], T]) -> T:
        """Runs `work`, and retries it after each lost connection, for `database_seconds` or until a stop signal."""
        with self.lock:
            return self._run_until_timeout(work)

    def _run_until_timeout[T](self, work: Callable[[], T]) -> T:
        if self.unavailable_reason:
            raise Unavailable(self.unavailable_reason)
        deadline = time.monotonic() + self.timeout_seconds
        try:
            return work()
        except ConnectionLostError as error:
            cause = error
        with _catch_stop_signals() as received_signals:
            while not (received_signals or self.is_stopping) and time.monotonic() < deadline:
                try:
                    return work()
                except ConnectionLostError as error:
                    cause = error
                time.sleep(_RETRY_SECONDS)
        self._on_timeout()
        raise Unavailable(str(cause)) from cause


@functools.lru_cache(256)
def _convert_placeholders(query: str) -> bytes:
    return query.replace("?", "%b").encode()


@contextlib.contextmanager
def _catch_stop_signals() -> Iterator[list[int]]:
    """Records SIGINT and SIGTERM, whose handlers on the event loop cannot run while its thread blocks here."""
    received_signals: list[int] = []
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if callable(handler := signal.getsignal(number)):
                    signal.signal(number, functools.partial(_record_signal, received_signals, handler))
                    restore.callback(signal.signal, number, handler)
        yield received_signals


def _record_signal(received_signals: list[int], handler: Callable[[int, Any], object], number: int, frame: Any) -> None:
    received_signals.append(number)
    handler(number, frame)
