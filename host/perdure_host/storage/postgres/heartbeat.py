"""Renews a host's lease, deletes expired leases, and reads the owners of the shards.

It has a thread and a connection of its own, so that a host that is merely busy keeps its agents.
Only the database's clock decides when a lease has expired.
"""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from ...errors import StorageError
from ...settings import Settings
from .connection import ConnectionLostError, ReconnectingConnection
from .lease import Address, Lease
from .schema import LEASE_EXPIRED

_RENEWALS_PER_LEASE = 6
_MAX_INTERVAL_SECONDS = 0.5
_MIN_INTERVAL_SECONDS = 0.02
# A host whose event loop is blocked for this long lets its lease expire.
_EVENT_LOOP_TIMEOUT_SECONDS = 120
_CONNECTION_NAME_SUFFIX = " lease"
_log = logging.getLogger("perdure")


class Member(NamedTuple):
    epoch: int
    name: str
    rank: int
    shards: list[int]
    expired: bool
    address: Address


class MembershipView(NamedTuple):
    #: The lease that was renewed, if any, and the monotonic time until which no other host can end it.
    epoch: int | None
    safe_until: float
    members: list[Member]


def read_members(connection: ReconnectingConnection) -> list[Member]:
    query = f"""SELECT epoch, name, rank, ARRAY(SELECT number FROM shards WHERE shards.epoch = hosts.epoch),
        {LEASE_EXPIRED}, host, port, certificate, token FROM hosts"""
    return [Member._make((*row[:5], Address(*row[5:]))) for row in connection.fetch_rows(query)]


class Heartbeat:
    def __init__(self, settings: Settings, lease: Lease, name: str, on_view: Callable[[], object]) -> None:
        self._lease = lease
        self._on_view = on_view
        self._connection = ReconnectingConnection(
            settings, name + _CONNECTION_NAME_SUFFIX, on_connect=self._configure_session
        )
        self.rank = 0
        self.view = MembershipView(None, 0, [])
        #: The monotonic time at which the event loop last processed a view.
        self.seen_at = time.monotonic()
        self._renewed_at = math.inf
        #: The monotonic time from which this host deletes expired leases.
        self.evict_from = time.monotonic()
        self._renewal_requested = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="perdure-lease", daemon=True)

    def _configure_session(self) -> None:
        # A renewal or an eviction matters only to a later commit, which also flushes it.
        self._connection.fetch_rows(
            "SELECT set_config('synchronous_commit', 'off', false), set_config('lock_timeout', '200', false)"
        )

    def start(self) -> None:
        self._thread.start()

    def request_renewal(self) -> None:
        self._renewal_requested.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.request_renewal()
        if self._thread.ident is None:
            self._connection.close()

    def _run(self) -> None:
        is_failing = False
        with contextlib.closing(self._connection):
            while True:
                time.sleep(_MIN_INTERVAL_SECONDS)
                self._renewal_requested.wait(min(self._lease.seconds / _RENEWALS_PER_LEASE, _MAX_INTERVAL_SECONDS))
                self._renewal_requested.clear()
                if self._is_stopped:
                    return
                try:
                    self.renew_lease()
                except StorageError as error:
                    if not (is_failing or self._is_stopped):
                        _log.warning("%s; work waits until it is reachable again", error)
                    is_failing = True
                    continue
                except Exception:
                    if not is_failing:
                        _log.exception("renewing the lease failed, and will be retried")
                    is_failing = True
                    continue
                is_failing = False
                # The event loop may have closed meanwhile.
                with contextlib.suppress(RuntimeError):
                    self._on_view()

    def renew_lease(self) -> None:
        connection, seconds, start_time, epoch = (
            self._connection,
            self._lease.seconds,
            time.monotonic(),
            self._lease.epoch,
        )
        safe_until = 0.0
        if epoch is not None and start_time < self.seen_at + _EVENT_LOOP_TIMEOUT_SECONDS:
            renewal = "UPDATE hosts SET expires = now() + lease, rank = ? WHERE epoch = ? RETURNING 1"
            safe_until = start_time + seconds if connection.fetch_rows(renewal, [int(self.rank), epoch]) else 0
        members, now = read_members(connection), time.monotonic()
        if now - self._renewed_at > seconds * 2 / 3:
            # The outage that this host had may have kept the other hosts from renewing their leases too.
            self.evict_from = now + seconds
        self._renewed_at = now
        if now >= self.evict_from and (expired := [member for member in members if member.expired]):
            for member in expired:
                self._evict_member(member)
            members = read_members(connection)
        self.view = MembershipView(epoch, safe_until, members)

    def _evict_member(self, member: Member) -> None:
        try:
            deleted_rows = self._connection.fetch_rows(
                "DELETE FROM hosts WHERE epoch = ? AND expires < now() RETURNING 1", [member.epoch]
            )
        except ConnectionLostError:
            raise
        except StorageError:
            # That host stopped in the middle of a transaction, which locks its rows.
            for name in member.name, member.name + _CONNECTION_NAME_SUFFIX:
                self._connection.end_sessions(name)
            self.request_renewal()
        else:
            if deleted_rows:
                _log.info("the lease of the host at %s:%d expired", *member.address[:2])
