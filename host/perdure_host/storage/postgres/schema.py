"""The tables. Those that also exist in a data directory have the same columns, in the same order."""

import hashlib
import time

from psycopg import sql

from ...errors import NotFound, StorageError
from ...settings import Settings
from ..outcomes import index_stored_rows
from ..sql import FORMAT_3_STATEMENTS, check_format
from ..store import FORMAT_VERSION
from .connection import ReconnectingConnection

SHARDS = 256
SHARD_OF_ID = "get_byte(sha256(convert_to(id, 'UTF8')), 0)"
#: An entry of an ordered index holds 2,700 bytes, and an id may be longer.
ID_ORDER = "left({}, 600)"
#: The SQLSTATE of a write that its lease does not cover.
FENCED = "PD001"
#: The column types of each table that also exists in a data directory.
COLUMN_TYPES = {
    "agents": "int8 text text int8 int8 bytea int8",
    "oplog": "int8 int8 int8 bytea int8 int8",
    "blobs": "int8 bytea bytea",
    "keys": "int8 text int8 int8",
    "revisions": "int8 bytea",
    "named": "text bytea bytea",
    "content": "text bytea",
    "acknowledged": "int8 int8",
}
_TABLES = f"""
CREATE TABLE agents (number int8 PRIMARY KEY, id text COLLATE "C" NOT NULL, state text NOT NULL,
    revision int8 NOT NULL, wake_at int8, checkpoint bytea NOT NULL, EXCLUDE USING hash (id WITH =))
    WITH (fillfactor = 70);
CREATE SEQUENCE agent_numbers;
CREATE INDEX listing ON agents ({ID_ORDER.format("id")});
CREATE INDEX waking ON agents (wake_at, number) WHERE wake_at IS NOT NULL;
CREATE TABLE oplog (position int8 PRIMARY KEY, first int8 NOT NULL, checksum int8 NOT NULL, data bytea NOT NULL);
CREATE TABLE blobs (agent int8, key bytea, data bytea NOT NULL, PRIMARY KEY (agent, key));
CREATE TABLE keys (agent int8, key text COLLATE "C", call int8 NOT NULL, outcome int8 NOT NULL,
    PRIMARY KEY (agent, key));
CREATE TABLE revisions (number int8 PRIMARY KEY, record bytea NOT NULL);
CREATE TABLE named (kind text, name bytea, value bytea NOT NULL, PRIMARY KEY (kind, name));
CREATE TABLE content (digest text PRIMARY KEY, data bytea NOT NULL);
-- Compression would hold up each commit for longer than the writing that it saves.
ALTER TABLE oplog ALTER data SET STORAGE EXTERNAL;
ALTER TABLE blobs ALTER data SET STORAGE EXTERNAL;
ALTER TABLE content ALTER data SET STORAGE EXTERNAL;

CREATE TABLE hosts (epoch int8 PRIMARY KEY, name text NOT NULL, host text NOT NULL, port int8 NOT NULL,
    certificate text NOT NULL, token bytea NOT NULL, rank int8 NOT NULL, lease interval NOT NULL,
    expires timestamptz NOT NULL);
-- Apart from hosts, so that a long commit does not hold up the renewal of its own lease.
CREATE TABLE fences (epoch int8 PRIMARY KEY REFERENCES hosts ON DELETE CASCADE, commits int8 NOT NULL);
CREATE TABLE shards (number int8 PRIMARY KEY, epoch int8 REFERENCES hosts ON DELETE SET NULL);
INSERT INTO shards SELECT generate_series(0, {SHARDS - 1});
CREATE FUNCTION pass_fence(holder int8, number int8) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE fences SET commits = number WHERE epoch = holder AND commits = number - 1;
    IF NOT FOUND THEN RAISE 'the lease is over' USING ERRCODE = '{FENCED}'; END IF;
END $$;

CREATE TABLE format (version int8 NOT NULL);
INSERT INTO format VALUES (1);
"""
#: The statements that turn each format into the next. `_TABLES` creates format 1.
_MIGRATIONS = {
    1: """
    -- A format 1 host that was suspended during the migration does not fill this column, so it cannot rejoin.
    ALTER TABLE hosts ADD format int8 NOT NULL;
    -- The index of each agent's last committed entry, by which the loss of its newest rows is detected.
    CREATE TABLE acknowledged (agent int8 PRIMARY KEY, last int8 NOT NULL) WITH (fillfactor = 50);
    """,
    2: ";".join(FORMAT_3_STATEMENTS),
}
_LEASE_POLL_SECONDS = 0.1
_MIGRATION_SECONDS = 3600
#: Selects the rows of `hosts` whose lease has expired. No host could renew its lease while the server was down.
LEASE_EXPIRED = "greatest(expires, pg_postmaster_start_time() + lease) < now()"


def get_shard(agent_id: str) -> int:
    return hashlib.sha256(agent_id.encode()).digest()[0]


def prepare_schema(link: ReconnectingConnection, settings: Settings, *, writable: bool) -> int:
    """Returns the schema's format version. With `writable`, first creates the schema or migrates it."""
    if not _has_schema(link, settings.database_schema):
        if not writable:
            raise NotFound(f"there is no data in {link.display_name} yet")
        _create_schema(link, settings.database_schema)
    deadline = time.monotonic() + settings.lock_seconds
    while (version := _read_version(link)) < FORMAT_VERSION and writable:
        if not link.fetch_rows(f"SELECT FROM hosts WHERE NOT {LEASE_EXPIRED}"):
            _migrate_schema(link)
        elif time.monotonic() < deadline:
            time.sleep(_LEASE_POLL_SECONDS)
        elif _read_version(link) == version:
            raise StorageError(
                f"{link.display_name} has format version {version} and hosts of an earlier release are using it; "
                f"stop them all, and the first host of this release migrates it to version {FORMAT_VERSION}"
            )
    return version


def _read_version(link: ReconnectingConnection) -> int:
    version: int = link.fetch_rows("SELECT version FROM format")[0][0]
    check_format(version, link.display_name)
    return version


def _migrate_schema(link: ReconnectingConnection) -> None:
    """Migrates by one version, unless a host has joined or has completed the migration meanwhile."""
    for (name,) in link.fetch_rows(f"SELECT name FROM hosts WHERE {LEASE_EXPIRED}"):
        link.end_sessions(name)
    with link.open_transaction():
        link.fetch_rows("LOCK hosts")
        version = _read_version(link)
        if version < FORMAT_VERSION and not link.fetch_rows(f"SELECT FROM hosts WHERE NOT {LEASE_EXPIRED}"):
            link.fetch_rows("DELETE FROM hosts")
            link.run_script(sql.Composed([sql.SQL(_MIGRATIONS[version])]), _MIGRATION_SECONDS)
            if version == 2:
                index_stored_rows(link.fetch_rows)
            link.fetch_rows("UPDATE format SET version = version + 1")


def _has_schema(link: ReconnectingConnection, schema: str) -> bool:
    return bool(link.fetch_rows("SELECT FROM pg_tables WHERE schemaname = ? AND tablename = 'format'", [schema]))


def _create_schema(link: ReconnectingConnection, schema: str) -> None:
    if (encoding := link.fetch_rows("SELECT current_setting('server_encoding')")[0][0]) != "UTF8":
        raise StorageError(f"{link.display_name} has the encoding {encoding}; create one with ENCODING 'UTF8'")
    # Serialises hosts that start concurrently.
    link.fetch_rows("SELECT pg_advisory_lock(hashtext('perdure'))")
    if not _has_schema(link, schema):
        # Even with IF NOT EXISTS this takes a privilege that the owner of a ready-made schema may lack.
        missing = not link.fetch_rows("SELECT FROM pg_namespace WHERE nspname = ?", [schema])
        link.run_script(
            sql.SQL("CREATE SCHEMA {};" if missing else "").format(sql.Identifier(schema)) + sql.SQL(_TABLES)
        )
    link.fetch_rows("SELECT pg_advisory_unlock(hashtext('perdure'))")
