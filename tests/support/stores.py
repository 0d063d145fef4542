"""Stores and writes for tests that need no guest."""

import contextlib
import socket
import threading

from perdure_host.settings import load_settings
from perdure_host.storage.postgres.lease import Address
from perdure_host.storage.postgres.schema import SHARDS
from perdure_host.storage.postgres.store import PostgresStore


def open_leased_store(**settings):
    """A PostgreSQL store that has taken every free shard."""
    store = PostgresStore.open(load_settings(**settings), writable=True)
    store.lease.join_cluster(Address(), 0)
    store.lease.claim_shards(range(SHARDS))
    return store


class Relay:
    """A TCP proxy between a store and the test's PostgreSQL that injects faults.

    `fault` applies to the next message that contains `mark`: "request" or "reply" is lost with the connection, "stall"
    withholds the reply and keeps the connection open, and "hang up" leaves the server waiting for more.
    """

    def __init__(self, port):
        self.fault, self.mark = None, b""
        self.requests = 0
        self._port = port
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"postgresql://perdure@127.0.0.1:{self._sockets[0].getsockname()[1]}/postgres"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        for connection in self._sockets:
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._sockets[0].accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._sockets += client, server
                fate = []
                threading.Thread(target=self._relay_requests, args=(client, server, fate), daemon=True).start()
                threading.Thread(target=self._relay_replies, args=(client, server, fate), daemon=True).start()

    def _relay_requests(self, client, server, fate):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 20):
                self.requests += 1
                if self.fault and self.mark in data:
                    fate.append(self.fault)
                    self.fault = None
                if fate == ["hang up"]:
                    # All but the closing Sync: the statement has run, and holds its locks uncommitted.
                    server.sendall(data[:-5])
                    client.shutdown(socket.SHUT_RDWR)
                    return
                if fate == ["request"]:
                    client.shutdown(socket.SHUT_RDWR)
                    break
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _relay_replies(self, client, server, fate):
        with contextlib.suppress(OSError):
            while (data := server.recv(1 << 20)) and fate != ["reply"]:
                if not fate:
                    client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
