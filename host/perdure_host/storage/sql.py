"""The statements that the SQLite and PostgreSQL stores share."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import StorageError
from .checkpoints import decode_checkpoint
from .store import FORMAT_VERSION, INDEX_BITS, MAX_INDEX, AgentMetadata, AgentSummary, OutcomeRow, Row, Write

PAGE_BYTES = 1 << 20
#: Each pair nests one function call, and the parser of SQLite before 3.46 has a stack of 100 entries.
_MAX_CASE_PAIRS = 24
#: No id or key contains these characters, and a database may reject them in a query.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

#: A statement and its parameters. The changes of one transaction touch different rows, so their order is irrelevant.
Change = tuple[str, tuple[Any, ...]]
PUT_AGENT = """INSERT INTO agents VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (number) DO UPDATE
    SET state = excluded.state, revision = excluded.revision, wake_at = excluded.wake_at,
    checkpoint = excluded.checkpoint, check_time = excluded.check_time"""
PUT_ROW = "INSERT INTO oplog VALUES (?, ?, ?, ?, ?, ?)"
REPLACE_ROW = f"""{PUT_ROW} ON CONFLICT (position) DO UPDATE SET first = excluded.first, checksum = excluded.checksum,
    data = excluded.data, outcome_time = excluded.outcome_time, failure_time = excluded.failure_time"""
DROP_ROW = "DELETE FROM oplog WHERE (position) = (?)"
DROP_KEY = "DELETE FROM keys WHERE (agent, key) = (?, ?)"
#: The statements that turn format 2 into format 3, in either database. `outcomes.index_stored_rows` follows them.
FORMAT_3_STATEMENTS = (
    "ALTER TABLE agents ADD check_time int8",
    "CREATE INDEX checking ON agents (check_time) WHERE check_time IS NOT NULL",
    "ALTER TABLE oplog ADD outcome_time int8",
    "ALTER TABLE oplog ADD failure_time int8",
    "CREATE INDEX outcomes ON oplog (outcome_time, position) WHERE outcome_time IS NOT NULL",
    "CREATE INDEX failures ON oplog (failure_time, position) WHERE failure_time IS NOT NULL",
)
PUT_BLOB = "INSERT INTO blobs VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
DROP_BLOB = "DELETE FROM blobs WHERE (agent, key) = (?, ?)"
PUT_KEY = """INSERT INTO keys VALUES (?, ?, ?, ?)
    ON CONFLICT (agent, key) DO UPDATE SET call = excluded.call, outcome = excluded.outcome"""


class Dialect(NamedTuple):
    #: The indexed expression that orders agents by id, or by as much of it as an index can hold.
    id_order: str
    #: Reads a column as bytes, even if corruption has changed its type.
    as_bytes: str


def get_position_range(number: int, index: int = 0) -> tuple[int, int]:
    # An oplog row's position has its agent's number in the high bits and the index of its last entry in the low bits.
    # As the primary key it clusters each oplog, with no secondary index to write at every commit.
    return (number << INDEX_BITS) + index, (number + 1 << INDEX_BITS) - 1


def _list_row_columns(number: int, row: Row) -> tuple[Any, ...]:
    return number << INDEX_BITS | row.last, row.first, row.checksum, row.data, row.outcome_time, row.failure_time


def _encode(text: str) -> bytes:
    """Escapes a name or value, which may contain a NUL that PostgreSQL's text cannot."""
    return text.encode(errors="surrogatepass")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def check_format(version: int, where: object) -> None:
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{where} has format version {version}, and this Perdure reads up to {FORMAT_VERSION}; upgrade Perdure"
        )


class SqlStore(ABC):
    is_remote = False

    def __init__(self, dialect: Dialect) -> None:
        self.host_name = f"perdure {os.urandom(8).hex()}"
        self.unused_keys: set[str] = set()
        self._id_order = dialect.id_order
        self._data = dialect.as_bytes.format("data")

    @abstractmethod
    def _fetch_all(self, query: str, *parameters: object) -> list[Any]:
        """Runs one statement outside a transaction. It may be retried, so it must be idempotent."""

    @abstractmethod
    def _execute_transaction(self, changes: list[Change]) -> None:
        """Applies all changes to agents atomically and exactly once."""

    @abstractmethod
    def _change_catalog(self, statement: str, *parameters: object, erase: bool = False) -> None:
        """Runs an idempotent write to `revisions` or `named`. `erase` says that it removes confidential data."""

    @abstractmethod
    def _remove_history(self, number: int, changes: list[Change], last_index: int) -> None:
        """Makes `changes` and lowers the agent's acknowledged index to `last_index`, which is 0 for a deletion."""

    @abstractmethod
    def get_acknowledged_index(self, number: int) -> int: ...

    @abstractmethod
    def _select_truncated(self, numbers: list[int]) -> set[int]:
        """Returns those of the agent `numbers` whose oplog ends before its acknowledged index."""

    @abstractmethod
    def _new_number(self) -> int: ...

    @abstractmethod
    def _fetch_page(self, query: str, *parameters: object) -> list[Row]:
        """Returns the query's rows, up to and including the one at which their size exceeds PAGE_BYTES."""

    def _fetch_one(self, query: str, *parameters: object) -> Any:
        rows = self._fetch_all(query, *parameters)
        return rows[0] if rows else None

    def _build_statements(self, writes: Sequence[Write]) -> list[Change]:
        changes: list[Change] = []
        for write in writes:
            if write.number is None:
                assert write.head is not None
                write.number = self._new_number()
            number = write.number
            if write.head:
                changes.append((PUT_AGENT, (number, write.agent_id, *write.head)))
            if row := write.row:
                if row.last > MAX_INDEX:
                    raise StorageError(f"index {row.last:,} of {write.agent_id} exceeds the maximum, {MAX_INDEX:,}")
                changes.append((PUT_ROW, _list_row_columns(number, row)))
            for index, new_row in write.replaced_rows.items():
                changes.append(
                    (REPLACE_ROW, _list_row_columns(number, new_row))
                    if new_row
                    else (DROP_ROW, (number << INDEX_BITS | index,))
                )
            for name in write.dropped_keys:
                if name not in write.keys:
                    changes.append((DROP_KEY, (number, name)))
            for key in write.collected:
                if key not in write.blobs:
                    changes.append((DROP_BLOB, (number, key)))
            for key, data in write.blobs.items():
                changes.append((PUT_BLOB, (number, key, data)))
            for name, indexes in write.keys.items():
                changes.append((PUT_KEY, (number, name, *indexes)))
        return changes

    def commit(self, writes: Sequence[Write]) -> None:
        self._execute_transaction(self._build_statements(writes))

    def find_agent(self, agent_id: str) -> tuple[int, AgentMetadata] | None:
        # A read-only host may have opened an earlier format, which has fewer columns.
        row = self._fetch_one("SELECT * FROM agents WHERE id = ?", agent_id)
        return None if row is None else (row[0], AgentMetadata(*row[2:]))

    def list_agents(self, after: str, limit: int, state: str | None = None, contains: str = "") -> list[AgentSummary]:
        if _NOT_TEXT.search(contains + (state or "")):
            return []
        order = self._id_order
        # `lower` converts only ASCII letters in SQLite, and in PostgreSQL's C locale.
        cased_letters = (c for c in dict.fromkeys(contains) if not c.isascii() and c.lower() != c.upper())
        case_pairs = list({c.upper(): c.lower() for c in cased_letters if len(c.upper() + c.lower()) == 2}.items())
        lowered_id, replacements = "lower(id)", list[str]()
        for upper, lower in case_pairs[:_MAX_CASE_PAIRS]:
            lowered_id, contains = f"replace({lowered_id}, ?, ?)", contains.replace(upper, lower)
            replacements += upper, lower
        query = f"""SELECT number, id, state, revision, wake_at FROM agents
            WHERE {order.format("id")} >= {order.format("?")} AND id > ?
            AND state = coalesce(?, state) AND {lowered_id} LIKE ? ESCAPE '!'
            ORDER BY {order.format("id")}, id LIMIT ?"""
        after, pattern = _NOT_TEXT.split(after)[0], re.sub("[%_!]", r"!\g<0>", contains.encode().lower().decode())
        rows = self._fetch_all(query, after, after, state, *replacements, f"%{pattern}%", limit)
        listed = {row[0]: AgentSummary(*row[1:]) for row in rows}
        for number in self._select_truncated(list(listed)):
            listed[number] = listed[number]._replace(state="blocked")
        return list(listed.values())

    def count_agents(self) -> dict[str, int]:
        return dict(self._fetch_all("SELECT state, count(*) FROM agents GROUP BY state"))

    def list_due_agents(self, after: tuple[int, int], until: int, limit: int) -> list[tuple[int, int, str]]:
        return self._select_due_agents("TRUE", *after, until, limit)

    def _select_due_agents(self, condition: str, *parameters: object) -> list[tuple[int, int, str]]:
        query = f"""SELECT wake_at, number, id FROM agents
            WHERE {condition} AND (wake_at, number) > (?, ?) AND wake_at <= ? ORDER BY wake_at, number LIMIT ?"""
        return self._fetch_all(query, *parameters)

    def list_agents_to_check(self, until: int, limit: int) -> list[tuple[int, str]]:
        return self._select_agents_to_check("TRUE", until, limit)

    def _select_agents_to_check(self, condition: str, *parameters: object) -> list[tuple[int, str]]:
        query = f"SELECT check_time, id FROM agents WHERE {condition} AND check_time <= ? ORDER BY check_time LIMIT ?"
        return self._fetch_all(query, *parameters)

    def set_check_time(self, agent_id: str, time: int) -> None:
        self._execute_transaction([("UPDATE agents SET check_time = ? WHERE id = ?", (time, agent_id))])

    def list_outcome_rows(
        self, since: int, before: tuple[int, int], id_prefix: str, limit: int, *, failed: bool
    ) -> list[OutcomeRow]:
        column, agent_id = (
            "failure_time" if failed else "outcome_time",
            f"(SELECT id FROM agents WHERE number = position >> {INDEX_BITS})",
        )
        query = f"""SELECT {column}, position, {agent_id} FROM oplog
            WHERE {column} >= ? AND ({column}, position) < (?, ?)
            AND substr({agent_id}, 1, CAST(? AS integer)) = ? ORDER BY {column} DESC, position DESC LIMIT ?"""
        return list(map(OutcomeRow._make, self._fetch_all(query, since, *before, len(id_prefix), id_prefix, limit)))

    def list_keys(self, number: int, after: str, limit: int) -> list[tuple[str, int, int]]:
        query = "SELECT key, call, outcome FROM keys WHERE agent = ? AND key > ? ORDER BY key LIMIT ?"
        return self._fetch_all(query, number, after, limit)

    def list_blob_sizes(self, number: int, after: bytes, limit: int) -> list[tuple[bytes, int]]:
        query = "SELECT key, length(data) FROM blobs WHERE agent = ? AND key > ? ORDER BY key LIMIT ?"
        return self._fetch_all(query, number, after, limit)

    def delete_agent(self, number: int) -> bool:
        changes: list[Change] = [
            ("DELETE FROM oplog WHERE position BETWEEN ? AND ?", get_position_range(number)),
            ("DELETE FROM blobs WHERE agent = ?", (number,)),
            ("DELETE FROM keys WHERE agent = ?", (number,)),
            ("DELETE FROM agents WHERE number = ?", (number,)),
        ]
        self._remove_history(number, changes, 0)
        return False

    def _describe_loss(self, number: int) -> list[str]:
        """Returns a line that names the agent's missing entries, or none if its oplog is complete."""
        acknowledged = self.get_acknowledged_index(number)
        if row := self._fetch_one("SELECT id, checkpoint FROM agents WHERE number = ?", number):
            acknowledged = max(acknowledged, decode_checkpoint(row[1]).index)
        if (last := self.last_index(number)) >= acknowledged:
            return []
        if row is None:
            return [f"agent number {number} is missing, with its {acknowledged} entries"]
        return [f"entries {last + 1} to {acknowledged} of {row[0]} are missing"]

    def accept_loss(self, number: int) -> list[str]:
        losses, last = self._describe_loss(number), self.last_index(number)
        if losses and last:
            changes: list[Change] = [
                # The scheduler opens the agent, which folds its status again and stores new metadata.
                ("UPDATE agents SET checkpoint = ?, state = 'running', wake_at = 0 WHERE number = ?", (b"", number)),
                ("DELETE FROM keys WHERE agent = ? AND call > ?", (number, last)),
                ("UPDATE keys SET outcome = 0 WHERE agent = ? AND call <= ? AND outcome > ?", (number, last, last)),
            ]
            self._remove_history(number, changes, last)
        elif losses:
            self.delete_agent(number)
        return losses

    def last_index(self, number: int) -> int:
        query = "SELECT position FROM oplog WHERE position BETWEEN ? AND ? ORDER BY position DESC LIMIT 1"
        row = self._fetch_one(query, *get_position_range(number))
        return 0 if row is None else int(row[0]) - get_position_range(number)[0]

    def read_rows(self, number: int, index: int, limit: int) -> list[Row]:
        query = f"""SELECT first, position - ? AS last, {self._data}, checksum FROM oplog
            WHERE position BETWEEN ? AND ? ORDER BY position LIMIT ?"""
        return self._fetch_page(query, get_position_range(number)[0], *get_position_range(number, index), limit)

    def read_blob(self, number: int, key: bytes) -> bytes | None:
        row = self._fetch_one(f"SELECT {self._data} FROM blobs WHERE agent = ? AND key = ?", number, key)
        return None if row is None else bytes(row[0])

    def find_key(self, number: int, key: str) -> tuple[int, int] | None:
        if key in self.unused_keys or _NOT_TEXT.search(key):
            return None
        row = self._fetch_one("SELECT call, outcome FROM keys WHERE agent = ? AND key = ?", number, key)
        return None if row is None else (row[0], row[1])

    def add_revision(self, record: bytes) -> int:
        while True:
            # Another host may take the number first.
            number = int(self._fetch_one("SELECT coalesce(max(number), 0) + 1 FROM revisions")[0])
            self._change_catalog("INSERT INTO revisions VALUES (?, ?) ON CONFLICT DO NOTHING", number, record)
            if self._fetch_one("SELECT 1 FROM revisions WHERE number = ? AND record = ?", number, record):
                return number

    def read_revisions(self, after: int) -> list[tuple[int, bytes]]:
        return self._fetch_all("SELECT number, record FROM revisions WHERE number > ? ORDER BY number", after)

    def set_value(self, kind: str, name: str, value: str | None) -> None:
        if value is None:
            self._change_catalog("DELETE FROM named WHERE kind = ? AND name = ?", kind, _encode(name), erase=True)
        else:
            query = "INSERT INTO named VALUES (?, ?, ?) ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value"
            self._change_catalog(query, kind, _encode(name), _encode(value))

    def add_value(self, kind: str, name: str, value: str) -> bool:
        query = "INSERT INTO named VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self._change_catalog(query, kind, _encode(name), _encode(value))
        return self.get_value(kind, name) == value

    def replace_value(self, kind: str, name: str, expected: str | None, value: str) -> bool:
        if expected is None:
            return self.add_value(kind, name, value)
        query = "UPDATE named SET value = ? WHERE kind = ? AND name = ? AND value = ?"
        self._change_catalog(query, _encode(value), kind, _encode(name), _encode(expected))
        return self.get_value(kind, name) == value

    def list_live_hosts(self) -> set[str]:
        return set()

    def get_value(self, kind: str, name: str) -> str | None:
        row = self._fetch_one("SELECT value FROM named WHERE kind = ? AND name = ?", kind, _encode(name))
        return None if row is None else _decode(row[0])

    def list_values(self, kind: str) -> dict[str, str]:
        rows = self._fetch_all("SELECT name, value FROM named WHERE kind = ? ORDER BY name", kind)
        return {_decode(name): _decode(value) for name, value in rows}
