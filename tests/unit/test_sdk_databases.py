"""Managed SQLite fields."""

import json
import sqlite3

import pytest

from perdure import SnapshotError
from support.native import App

SOURCE = """
def as_list(cursor, row): return list(row)
@agent(snapshot="every(1)")
class A:
    n: int = 4
    db: sqlite3.Connection
    other: sqlite3.Connection | None = None
    cursor: sqlite3.Cursor | None = None
    def __init__(self, path: str = ":memory:", detect: int = 0):
        self.db = sqlite3.connect(path, detect_types=detect)
"""


def create_filled_app(tmp_path, source=SOURCE, **arguments):
    app = App(tmp_path, source).create(**arguments)
    app.instance.db.executescript(
        "pragma page_size = 1024; create table t (x pair primary key); create table u (x references t);"
        "insert into t (rowid, x) values (41, 'a')"
    )
    return app


def fetch_rows(app):
    return app.instance.db.execute("select x from t").fetchall()


@pytest.mark.parametrize("path", [":memory:", ""])
def test_a_memory_or_temporary_database_is_an_image(tmp_path, path):
    app = create_filled_app(tmp_path, path=path)
    assert b'name="db:db"\r\nContent-Type: application/x-sqlite3\r\n\r\nSQLite format 3' in app.save()[2]
    restored = app.restored().restored()
    assert (fetch_rows(restored), restored.instance.n, restored.instance.other) == ([("a",)], 4, None)


def test_an_empty_database_is_restored(tmp_path):
    assert App(tmp_path, SOURCE).create().restored().instance.db.execute("pragma page_count").fetchone() == (0,)


def test_a_file_database_is_only_listed_and_must_exist(tmp_path):
    file = tmp_path / "my data.db"
    app = create_filled_app(tmp_path, path=str(file))
    snapshot = app.save()
    assert json.loads(snapshot[2])["fileDatabases"] == {"db": str(file)}
    assert fetch_rows(app.restored()) == [("a",)]
    file.unlink()
    with pytest.raises(SnapshotError, match="does not exist"):
        app.load(*snapshot)


def test_the_lists_must_be_complete_and_disjoint(tmp_path):
    app = create_filled_app(tmp_path)
    mime_type, runtime, payload = app.save()
    with pytest.raises(SnapshotError, match="both an image and a file"):
        app.load(mime_type, runtime, payload.replace(b'"state":', b'"fileDatabases":{"db":"/x"},"state":'))
    with pytest.raises(SnapshotError, match="db: the database is missing"):
        app.load(mime_type, runtime, payload.replace(b"db:db", b"db:removed"))


def test_a_restored_connection_behaves_the_same(tmp_path, monkeypatch):
    monkeypatch.setitem(sqlite3.converters, "PAIR", lambda data: (data, data))
    app = create_filled_app(tmp_path, detect=sqlite3.PARSE_DECLTYPES)
    db = app.instance.db
    db.executescript("pragma foreign_keys = on; pragma case_sensitive_like = on")
    db.row_factory, db.text_factory, db.isolation_level = sqlite3.Row, bytes, None
    for db in (app.restored().instance.db, app.instance.db):
        row = db.execute("select x, 'text' as text, 'a' like 'A', last_insert_rowid() from t").fetchone()
        assert (row["x"], row["text"], row[2], row[3], db.isolation_level) == (
            (b"a", b"a"),
            b"text",
            0,
            41,
            None,
        )
        with pytest.raises(sqlite3.IntegrityError):
            db.execute("insert into u values ('missing')")


def test_a_module_level_row_factory_is_found_again(tmp_path):
    app = create_filled_app(tmp_path)
    app.instance.db.row_factory = app.module.as_list
    assert fetch_rows(app.restored()) == [["a"]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: a.db.execute("insert into t values (1)"), "'db' .* transaction is open"),
        (lambda a: a.db.execute("attach ':memory:' as extra"), "'extra' is attached"),
        (lambda a: a.db.execute("create temp table scratch (x)"), "'scratch' is temporary"),
        (lambda a: a.db.close(), "'db' .* closed"),
        (lambda a: setattr(a, "cursor", a.db.cursor()), "'cursor' holds a cursor"),
        (lambda a: setattr(a, "other", a.db), "db holds the same connection"),
        (lambda a: setattr(a.db, "row_factory", lambda c, r: r), "row_factory cannot be found"),
        (lambda a: a.db.create_function("twice", 1, abs), "twice would be lost"),
        (lambda a: a.db.create_collation("odd", max), "odd would be lost"),
    ],
)
def test_what_would_not_are_restored_is_refused(tmp_path, spoil, message):
    app = create_filled_app(tmp_path)
    spoil(app.instance)
    with pytest.raises(SnapshotError, match=message):
        app.save()


def test_on_restore_must_register_functions_again(tmp_path):
    source = SOURCE + "    def on_restore(self, context): self.db.create_function('size', 1, len)"
    app = create_filled_app(tmp_path, source)
    app.instance.db.create_function("size", 1, len)
    assert app.restored().instance.db.execute("select size('abc')").fetchone() == (3,)
    app.instance.db.create_function("forgotten", 1, len)
    with pytest.raises(SnapshotError, match="did not register forgotten"):
        app.restored()


@pytest.mark.parametrize("make", ["cls()", "object.__new__(cls)"])
def test_a_database_goes_with_user_parts(tmp_path, make):
    source = f"""{SOURCE}
    def save_snapshot_parts(self): return MultipartSnapshot(None, {{"db": SnapshotPart(b"own")}})
    @classmethod
    def load_snapshot_parts(cls, snapshot, context):
        self = {make}
        self.own = {{name: part.data for name, part in snapshot.parts.items()}}
        return self
    """
    restored = create_filled_app(tmp_path, source).restored()
    assert (fetch_rows(restored), restored.instance.own) == ([("a",)], {"db": b"own"})
