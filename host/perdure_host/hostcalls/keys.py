"""Derives the idempotency keys of an agent's host calls.

A key names a request, not an oplog index: after a restore or a failover to a stale standby, the same index can hold
another request. Each key is a hash of the running invocation's identity, the request's digest, and the number of
equal requests that the invocation has made before. So the same invocation making the same request gets the same key
in every history, and any other request gets another.

In an operation that may be retried, requests are counted from the beginning of each attempt.
"""

import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
import xxhash

from ..oplog import entries as e
from ..storage.journal import Journal
from ..storage.store import Store
from ..time_slices import end_slice

#: The `key_version` of new Start entries.
KEY_VERSION = 2
#: The prefix of the invocation keys that the command line generates. They do not identify a caller's request.
COMMAND_KEY = "command:"
_ENTRIES_PER_SLICE = 500
# The kind and name of the store's value from which incarnations derive.
_INCARNATION_SEED = "seed", "incarnation"
_KEY_READ = "context.idempotency-key"
#: The read that begins an attempt. Its request is the index of the operation's Start, and its response a key.
ATTEMPT_READ = "operations.begin-attempt"
# Clock readings are left out: they differ in every run, and logging reads them.
_INPUT_READS = ("context.config", "random.", "insecure.")
# Any other Start of format 1 is a custom operation.
_FORMAT_1_HOST_CALLS = frozenset(
    {"http.start", "oplog.commit"}
    | {f"agents.{name}" for name in ("invoke", "join", "schedule", "send", "withdraw")}
    | {f"promises.{name}" for name in ("complete", "create", "join")}
    | {f"websocket.{name}" for name in ("close", "connect", "receive", "send")}
)


def format_key(material: bytes) -> str:
    """Hashes `material` to a version 4 UUID."""
    text = hashlib.sha256(material).hexdigest()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-8{text[17:20]}-{text[20:32]}"


def format_items_key(call: int) -> str:
    """Returns the key under which a streaming invocation's Invoked index is stored. No caller's key is unprintable."""
    return f"\x1fitems:{call}"


def derive_incarnation(store: Store, agent_id: str) -> bytes:
    """Returns a new agent's incarnation. An agent that is created again after a restore gets the same one."""
    return hashlib.sha256(f"{load_incarnation_seed(store)} {agent_id}".encode(errors="surrogatepass")).digest()[:16]


def load_incarnation_seed(store: Store) -> str:
    """Creates the seed if the store has none. A deployment calls this, so that every later backup has it."""
    return store.get_value(*_INCARNATION_SEED) or renew_incarnation_seed(store)


def renew_incarnation_seed(store: Store) -> str:
    """Must precede each deletion, so that a later agent with the same id gets keys of its own."""
    store.set_value(*_INCARNATION_SEED, seed := os.urandom(16).hex())
    return seed


class _Attempts(msgspec.Struct):
    """The keys of an open operation that may be retried."""

    operation_index: int
    key: str
    #: The requests of the present attempt.
    request_counts: Counter[bytes] = msgspec.field(default_factory=Counter)
    #: The present attempt's calls to other agents, by the index of their Start.
    agent_calls: dict[int, bytes] = msgspec.field(default_factory=dict)
    #: An agent answers a repeated key with the same failure, so each failure gives that call a new key.
    failure_counts: Counter[bytes] = msgspec.field(default_factory=Counter)

    def derive_key(self, request: bytes, agent_call_index: int = 0) -> str:
        self.request_counts[request] += 1
        numbered = b"%d %s" % (self.request_counts[request], request)
        if agent_call_index:
            self.agent_calls[agent_call_index] = numbered
        return format_key(b"%s %d %s" % (self.key.encode(), self.failure_counts[numbered], numbered))


class InvocationKeys:
    """The keys of the running invocation. All of its state can be rebuilt from the invocation's entries."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        status = journal.status
        self.invoked_index = status.last_invocation_index
        identity: list[object] = [status.incarnation]
        #: The index of the Queued entry, unless the caller's key identifies the invocation.
        self._queued_index = 0
        if status.running:
            queued = journal.read_entry(status.running)
            assert isinstance(queued, e.Queued)
            if (queued.key or COMMAND_KEY).startswith(COMMAND_KEY):
                self._queued_index = status.running
            identity += [self._queued_index or queued.key, queued.method, queued.arguments]
        else:
            identity.append(status.last_invocation_index)
        self._seed = hashlib.sha256(msgspec.msgpack.encode(identity)).digest()
        self._request_counts: Counter[tuple[str, bytes]] = Counter()
        self._hashed_index = self._counted_index = status.last_invocation_index
        # The keys of the requests up to `_counted_index`, until replay has ended.
        self._recorded_keys: dict[int, str] = {}
        self._input_hash = self._generated_count = 0
        #: Innermost last.
        self._attempts: list[_Attempts] = []

    def _read_entries(self, first: int, last: int | None = None) -> Iterator[tuple[int, e.Entry]]:
        journal = self._journal
        return journal.read(first, journal.last if last is None else last, journal.status)

    def derive_call_key(self, index: int, start: e.Start, operation_index: int | None) -> str:
        """Returns the key of the call at `index`. Must be called once for each Start, in order.

        `operation_index` is the Start of the outermost open operation.
        """
        if start.key_version == 1:
            return self.derive_format_1_key(index, operation_index)
        # A promise's token derives from its key, and each attempt makes its own promises.
        if self._attempts and start.function != "promises.create":
            agent_call_index = index if start.function == "agents.invoke" else 0
            return self._attempts[-1].derive_key(start.digest + start.function.encode(), agent_call_index)
        request = start.function, start.digest
        self._request_counts[request] += 1
        return format_key(
            b"%s%s %d %s" % (self._seed, start.digest, self._request_counts[request], request[0].encode())
        )

    async def count_recorded_requests(self) -> None:
        """Does the work of `recover_call_keys` ahead of it, in time slices."""
        journal = self._journal
        history = journal.create_read_ahead(self._counted_index + 1, lambda: journal.last, with_payloads=False)
        entries = journal.read(self._counted_index + 1, journal.last, journal.status, history=history)
        while True:
            await history.read_ahead()
            if not self._count_entries(itertools.islice(entries, _ENTRIES_PER_SLICE)):
                return
            await end_slice()

    def recover_call_keys(self, open_calls: dict[int, int | None]) -> dict[int, str]:
        """Counts the recorded requests, those of skipped operation bodies too, and returns the keys of `open_calls`.

        `open_calls` maps the index of each Start to its `operation_index`.
        """
        self._count_entries(self._read_entries(self._counted_index + 1))
        keys, self._recorded_keys = self._recorded_keys, {}
        return {index: keys.get(index) or self.derive_format_1_key(index, open_calls[index]) for index in open_calls}

    def _count_entries(self, entries: Iterable[tuple[int, e.Entry]]) -> bool:
        """Returns whether there were at least `_ENTRIES_PER_SLICE`."""
        count = 0
        for index, entry in entries:
            count, self._counted_index = count + 1, index
            if isinstance(entry, e.Start):
                if entry.digest and entry.key_version == KEY_VERSION:
                    self._recorded_keys[index] = self.derive_call_key(index, entry, None)
            elif isinstance(entry, e.OperationEnd):
                self.end_attempts(entry.start)
            elif isinstance(entry, e.Read) and entry.function == ATTEMPT_READ:
                self.begin_attempt(entry.request, index, entry.response)
            elif isinstance(entry, e.Read) and entry.function == _KEY_READ and self._attempts:
                self.generate_key()
        return count >= _ENTRIES_PER_SLICE

    def begin_attempt(self, operation_index: int, last_index: int, recorded_key: str | None = None) -> str:
        """Restarts the count of the operation's requests, which end at `last_index`. Returns the operation's key."""
        if self._attempts and (attempts := self._attempts[-1]).operation_index == operation_index:
            for _, entry in self._read_entries(min(attempts.agent_calls, default=last_index + 1), last_index):
                match entry:
                    case e.End(outcome=("err", _)) if entry.start in attempts.agent_calls:
                        attempts.failure_counts[attempts.agent_calls[entry.start]] += 1
            attempts.request_counts.clear()
            attempts.agent_calls.clear()
            return attempts.key
        start = self._journal.read_entry(operation_index)
        assert isinstance(start, e.Start)
        request = msgspec.msgpack.encode((start.function, start.request, start.digest))
        if self._attempts:
            key = self._attempts[-1].derive_key(request)
        else:
            key = recorded_key or format_key(self.generate_key().encode() + request)
        self._attempts.append(_Attempts(operation_index, key))
        return key

    def end_attempts(self, operation_index: int) -> None:
        if self._attempts and self._attempts[-1].operation_index == operation_index:
            self._attempts.pop()

    def generate_key(self) -> str:
        """Returns a key for a request that the host cannot see yet: `idempotency_key()`.

        In place of the request's digest, it hashes every input that the invocation has received.
        """
        if self._attempts:
            return self._attempts[-1].derive_key(_KEY_READ.encode())
        for index, entry in self._read_entries(self._hashed_index + 1):
            self._hashed_index = index
            if isinstance(entry, e.Read) and entry.function in (_KEY_READ, ATTEMPT_READ):
                self._generated_count += 1
            elif (value := _get_input(entry)) is not None:
                # A sum, since concurrent calls end in any order.
                self._input_hash += xxhash.xxh3_128_intdigest(msgspec.msgpack.encode(value))
        # The agent's state is an input too. The time of the preceding entry tells one history from another.
        history_time = self._journal.read_entry(self._queued_index - 1).time if self._queued_index else 0
        return format_key(
            b"%s generated %d %d %d" % (self._seed, history_time, self._input_hash, self._generated_count)
        )

    def derive_format_1_key(self, index: int, operation_index: int | None) -> str:
        """Returns the key that format 1 gives the step at `index`, which may have been sent already.

        In an operation, keys are numbered from the start of the body's latest attempt.
        """
        ordinal = 0
        if operation_index is not None:
            ordinal = 1
            for _, entry in self._read_entries(operation_index + 1, index - 1):
                match entry:
                    case e.Attempt() if entry.start == operation_index:
                        ordinal = 1
                    case e.Start() if entry.function in _FORMAT_1_HOST_CALLS:
                        ordinal += 1
                    case e.Read() if entry.function == _KEY_READ:
                        ordinal += 1
        return format_key(b"key %d %d " % (operation_index or index, ordinal) + self._journal.status.incarnation)


def _get_input(entry: e.Entry) -> object:
    """Returns what the guest learned from `entry`, or None. Response headers, such as Date, are left out."""
    match entry:
        case e.End(outcome=(_, [*fields])):
            return [field for field in fields if not isinstance(field, list | tuple)]
        case e.End() | e.OperationEnd():
            return entry.outcome
        case e.Read() if entry.function.startswith(_INPUT_READS):
            return entry.response
    return None
