"""The interface of every store. A store handles bytes, and does not decode entries.

Every method may raise StorageError. When a writing method returns, its changes are on disk. One thread may write while
another reads.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

FORMAT_VERSION = 3
#: An entry's index takes this many bits of its row's position.
INDEX_BITS = 32
MAX_INDEX = (1 << INDEX_BITS) - 1


class AgentMetadata(NamedTuple):
    """Cached beside an oplog so that it need not be read. All of it can be rebuilt from the oplog."""

    state: str
    revision: int
    #: When the agent next has work, in microseconds since 1970: 0 for now, None for never.
    wake_at: int | None
    checkpoint: bytes
    #: When retention next checks the agent, or None. Any call sets it again if it is lost.
    check_time: int | None = None


class Row(msgspec.Struct, frozen=True, gc=False):
    """The entries of one commit."""

    first: int
    last: int
    data: bytes
    checksum: int
    #: The time of the last outcome of an invocation among them, and that of the last failure. Reads omit these.
    outcome_time: int | None = None
    failure_time: int | None = None


class Write(msgspec.Struct):
    """One agent's part of a commit."""

    agent_id: str
    #: None for a new agent, which needs `head`. The store then assigns it.
    number: int | None
    row: Row | None = None
    head: AgentMetadata | None = None
    blobs: dict[bytes, bytes] = {}
    collected: list[bytes] = []
    #: For each invocation key, the index of its Queued entry and that of its outcome, or 0.
    keys: dict[str, tuple[int, int]] = {}
    #: For a compaction: by the index of a stored row's last entry, the row to store there or None to delete it.
    replaced_rows: dict[int, Row | None] = {}
    dropped_keys: list[str] = []

    @property
    def has_only_blobs(self) -> bool:
        """Whether it is a part of a large value, which precedes the write that has its entry."""
        return bool(self.blobs) and self.row is None and self.head is None


class StagedCopy(msgspec.Struct):
    """The progress of copying the agent `source` to `number`, which is an orphan until `copy_agent`."""

    source: int
    number: int
    owner_id: str
    #: The source's last index when the copy began.
    last_index: int
    #: The key of the last blob that was copied, or None after all of them.
    blob_key: bytes | None = b""
    #: The index of the last entry that was copied.
    index: int = 0


class OutcomeRow(NamedTuple):
    """A row that holds the outcome of an invocation."""

    time: int
    position: int
    agent_id: str

    @property
    def number(self) -> int:
        return self.position >> INDEX_BITS

    @property
    def index(self) -> int:  # type: ignore[override]
        return self.position & MAX_INDEX


class AgentSummary(NamedTuple):
    id: str
    state: str
    revision: int
    wake_at: int | None


class Store(Protocol):
    #: Differs for each time that a store is opened.
    host_name: str
    #: Whether each read is a round trip to a server.
    is_remote: bool
    #: Idempotency keys that this host has just generated, which `find_key` need not look up.
    unused_keys: set[str]

    def close(self) -> None: ...

    @property
    def needs_maintenance(self) -> bool: ...

    def run_maintenance(self) -> None:
        """Does deferred work, such as erasing deleted data. A host calls it periodically."""

    def can_read_promptly(self, *, is_writing: bool) -> bool:
        """Returns whether a read is unlikely to wait: for a write in progress, or for a server that has stalled."""

    def check_connection(self) -> None:
        """Returns once the database has answered."""

    def commit(self, writes: Sequence[Write]) -> None:
        """Stores all of the writes or none."""

    async def wait_for_replicas(self, copies: int) -> int:
        """Returns once all commits so far are on that many durable copies, or on all that are configured.

        The result is the lesser of the two numbers. The store that takes the writes is one of the copies.
        """

    def find_agent(self, agent_id: str) -> tuple[int, AgentMetadata] | None:
        """Returns an agent's number, which is never reused, and its metadata."""

    def list_agents(self, after: str, limit: int, state: str | None = None, contains: str = "") -> list[AgentSummary]:
        """Returns agents in order of id. `contains` is a literal substring of the id, matched in either case."""

    def count_agents(self) -> dict[str, int]:
        """Returns the number of agents in each state."""

    def list_due_agents(self, after: tuple[int, int], until: int, limit: int) -> list[tuple[int, int, str]]:
        """Returns the `wake_at`, number and id of this host's agents that have work by `until`, sorted by the first
        two.
        """

    def list_agents_to_check(self, until: int, limit: int) -> list[tuple[int, str]]:
        """Returns the `check_time` and id of this host's agents for which it is at most `until`, earliest first."""

    def set_check_time(self, agent_id: str, time: int) -> None: ...

    def list_outcome_rows(
        self, since: int, before: tuple[int, int], id_prefix: str, limit: int, *, failed: bool
    ) -> list[OutcomeRow]:
        """Returns the rows with an outcome, or a failure, whose time and position precede `before`, newest first."""

    def list_keys(self, number: int, after: str, limit: int) -> list[tuple[str, int, int]]: ...

    def list_blob_sizes(self, number: int, after: bytes, limit: int) -> list[tuple[bytes, int]]: ...

    def measure_size(self) -> int:
        """Returns how many bytes the store takes on disk."""

    def reclaim_space(self) -> bool:
        """Returns some free space to the file system. Returns whether there is more."""

    def delete_agent(self, number: int) -> bool:
        """Returns whether the agent was large, so that its data remains as an orphan, which no agent refers to."""

    def delete_orphan_batch(self, number: int) -> bool:
        """Deletes about a megabyte of an orphan. Returns whether there is more."""

    def list_orphans(self) -> dict[int, str]:
        """Returns the id of each orphan's owner, by the orphan's number."""

    def claim_orphan(self, number: int, owner_id: str) -> bool:
        """Makes this host the orphan's owner and returns True, unless another host that can write is."""

    def begin_copy(self, number: int) -> StagedCopy | None:
        """Creates an orphan for `copy_batch` to fill. Returns None if the agent is small enough for one transaction."""

    def copy_batch(self, staged: StagedCopy) -> bool:
        """Copies about a megabyte. Returns whether there is more."""

    def copy_agent(self, number: int, write: Write, staged: StagedCopy | None = None) -> None:
        """Creates the agent of `write` from a copy of another agent's blobs and earlier rows, and applies `write`.

        It copies only what `staged` lacks. The source must not have been compacted further since that began.
        """

    def last_index(self, number: int) -> int: ...

    def get_acknowledged_index(self, number: int) -> int:
        """Returns a lower bound of the last index ever committed. If it exceeds `last_index`, entries were lost."""

    def accept_loss(self, number: int) -> list[str]:
        """Lets an agent that has lost its last entries run from those that remain. Returns what it had lost."""

    def read_rows(self, number: int, index: int, limit: int) -> list[Row]:
        """Returns rows in order from the one that holds `index`: at most `limit`, and about a megabyte."""

    def read_blob(self, number: int, key: bytes) -> bytes | None: ...

    def find_key(self, number: int, key: str) -> tuple[int, int] | None: ...

    def put_content(self, digest: str, data: bytes | memoryview) -> None:
        """Stores a component or an initial file under its SHA-256. Unlike the rest, any thread may call it."""

    def read_content(self, digest: str) -> bytes | None: ...

    def has_content(self, digest: str) -> bool: ...

    def delete_content(self, digest: str) -> None: ...

    def add_revision(self, record: bytes) -> int: ...

    def read_revisions(self, after: int) -> list[tuple[int, bytes]]: ...

    def set_value(self, kind: str, name: str, value: str | None) -> None:
        """Sets or removes a named value, such as a configuration key."""

    def add_value(self, kind: str, name: str, value: str) -> bool:
        """Atomically sets a named value unless it exists. Returns whether the stored value is now `value`."""

    def replace_value(self, kind: str, name: str, expected: str | None, value: str) -> bool:
        """Like `add_value`, but sets the value only if it is `expected`, where None means that it does not exist."""

    def list_live_hosts(self) -> set[str]:
        """Returns a set with the `host_name` of every other host that may still run agents."""

    def get_value(self, kind: str, name: str) -> str | None: ...

    def list_values(self, kind: str) -> dict[str, str]: ...
