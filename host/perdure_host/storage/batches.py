"""Copies and deletes a large agent in small transactions, so that other agents' commits can run between them.

Rows whose number has no row in `agents` are invisible. Such an orphan has a marker in `named`, whose value identifies
the host that is working on it. Once that host can no longer write, any other may delete the orphan.
"""

from abc import abstractmethod
from typing import Any

from ..errors import Unavailable
from ..oplog.encoding import ENTRY_BLOB
from .sql import Change, SqlStore, get_position_range
from .store import INDEX_BITS, StagedCopy, Write

#: The kind of the markers. Their names are agent numbers.
ORPHANS = "orphan"
BATCH_BYTES = 1 << 20
_BATCH_ROWS = 256
# What a row costs in addition to its data.
_ROW_BYTES = BATCH_BYTES // _BATCH_ROWS
_BLOB_SIZES = f"""SELECT key, length(data) AS size FROM blobs WHERE agent = ? AND key > ?
    ORDER BY key LIMIT {_BATCH_ROWS}"""
_ROW_SIZES = f"""SELECT position, length(data) AS size FROM oplog WHERE position BETWEEN ? AND ?
    ORDER BY position LIMIT {_BATCH_ROWS}"""
_KEY_SIZES = f"SELECT key, 0 AS size FROM keys WHERE agent = ? ORDER BY key LIMIT {_BATCH_ROWS}"
_FIRST_BATCH_SIZE = " + ".join(
    f"(SELECT coalesce(sum(size + {_ROW_BYTES}), 0) FROM ({query}) AS found)"
    for query in (_BLOB_SIZES, _ROW_SIZES, _KEY_SIZES)
)
_COPY_ROWS = """INSERT INTO oplog (position, first, checksum, data) SELECT position + ?, first, checksum, data
    FROM oplog WHERE position BETWEEN ? AND ?"""
_COPY_BLOBS = "INSERT INTO blobs SELECT ?, key, data FROM blobs WHERE agent = ? AND key > ? AND key <= ?"
_COPY_MISSING_BLOBS = """INSERT INTO blobs SELECT ?, key, data FROM blobs AS source WHERE agent = ?
    AND NOT EXISTS (SELECT 1 FROM blobs WHERE agent = ? AND key = source.key) ON CONFLICT DO NOTHING"""
_LIST_EXTRA_BLOBS = """SELECT key FROM blobs AS staged WHERE agent = ?
    AND NOT EXISTS (SELECT 1 FROM blobs WHERE agent = ? AND key = staged.key)"""


def _build_unmarking(number: int) -> Change:
    return "DELETE FROM named WHERE kind = ? AND name = ?", (ORPHANS, b"%d" % number)


class BatchingStore(SqlStore):
    @abstractmethod
    def _get_owner_id(self) -> str:
        """Returns the value of this host's markers. It changes whenever the host loses its right to write."""

    @abstractmethod
    def _list_owner_ids(self) -> set[str]:
        """Returns the owner ids of all hosts that may still write."""

    def _build_marking(self, number: int) -> list[Change]:
        return [("INSERT INTO named VALUES (?, ?, ?)", (ORPHANS, b"%d" % number, self._get_owner_id().encode()))]

    def _is_large(self, number: int) -> bool:
        (size,) = self._fetch_one(f"SELECT {_FIRST_BATCH_SIZE}", number, b"", *get_position_range(number), number)
        return bool(size >= BATCH_BYTES)

    def _find_batch_end(self, query: str, *parameters: object) -> Any:
        """Returns the key of the last row of the next batch, or None if `query` finds no row."""
        last_key, total_size = None, 0
        for key, size in self._fetch_all(query, *parameters):
            if total_size and total_size + size > BATCH_BYTES:
                break
            last_key, total_size = key, total_size + size + _ROW_BYTES
        return last_key

    def begin_copy(self, number: int) -> StagedCopy | None:
        if not self._is_large(number):
            return None
        staged = StagedCopy(number, self._new_number(), self._get_owner_id(), self.last_index(number))
        self._execute_transaction(self._build_marking(staged.number))
        return staged

    def _check_owner(self, staged: StagedCopy) -> None:
        if staged.owner_id != self._get_owner_id():
            raise Unavailable("this host lost its lease during the fork; try again")

    def copy_batch(self, staged: StagedCopy) -> bool:
        self._check_owner(staged)
        source, number = staged.source, staged.number
        # Blobs come first. A compaction deletes them after their rows, so no copied row lacks a blob that it deleted.
        if staged.blob_key is not None:
            if (last_key := self._find_batch_end(_BLOB_SIZES, source, staged.blob_key)) is not None:
                self._execute_transaction([(_COPY_BLOBS, (number, source, staged.blob_key, last_key))])
            staged.blob_key = last_key
            return True
        start = get_position_range(source)[0]
        if (end := self._find_batch_end(_ROW_SIZES, start + staged.index + 1, start + staged.last_index)) is None:
            return False
        self._execute_transaction([(_COPY_ROWS, (number - source << INDEX_BITS, start + staged.index + 1, end))])
        staged.index = end - start
        return True

    def copy_agent(self, number: int, write: Write, staged: StagedCopy | None = None) -> None:
        changes, first_index = list[Change](), 1
        if staged:
            self._check_owner(staged)
            write.number, first_index = staged.number, staged.index + 1
            # The source has collected these since they were copied.
            extra_keys = (bytes(key) for (key,) in self._fetch_all(_LIST_EXTRA_BLOBS, staged.number, number))
            write.collected = [*write.collected, *(key for key in extra_keys if key[:1] != ENTRY_BLOB)]
            changes.append(_build_unmarking(staged.number))
        changes += self._build_statements([write])
        assert write.number is not None and write.row is not None
        # Another host may have appended to the source since it was read.
        start = get_position_range(number)[0]
        offset = write.number - number << INDEX_BITS
        changes.append((_COPY_ROWS, (offset, start + first_index, start + write.row.first - 1)))
        changes.append((_COPY_MISSING_BLOBS, (write.number, number, write.number)))
        self._execute_transaction(changes)

    def delete_agent(self, number: int) -> bool:
        if not self._is_large(number):
            return super().delete_agent(number)
        self._orphan_agent(number)
        return True

    def _orphan_agent(self, number: int) -> None:
        self._remove_history(
            number, [("DELETE FROM agents WHERE number = ?", (number,)), *self._build_marking(number)], 0
        )

    def delete_orphan_batch(self, number: int) -> bool:
        start, end = get_position_range(number)
        change: Change
        if (last := self._find_batch_end(_BLOB_SIZES, number, b"")) is not None:
            change = "DELETE FROM blobs WHERE agent = ? AND key <= ?", (number, last)
        elif (last := self._find_batch_end(_ROW_SIZES, start, end)) is not None:
            change = "DELETE FROM oplog WHERE position BETWEEN ? AND ?", (start, last)
        elif (last := self._find_batch_end(_KEY_SIZES, number)) is not None:
            change = "DELETE FROM keys WHERE agent = ? AND key <= ?", (number, last)
        else:
            self._remove_history(number, [_build_unmarking(number)], 0)
            return False
        self._execute_transaction([change])
        return True

    def list_orphans(self) -> dict[int, str]:
        rows = self._fetch_all("SELECT name, value FROM named WHERE kind = ?", ORPHANS)
        return {int(name): value.decode() for name, value in rows}

    def claim_orphan(self, number: int, owner_id: str) -> bool:
        own_id = self._get_owner_id()
        if owner_id != own_id and owner_id in self._list_owner_ids():
            return False
        return self.replace_value(ORPHANS, str(number), owner_id, own_id)
