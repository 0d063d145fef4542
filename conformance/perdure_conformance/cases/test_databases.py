"""SQLite on an agent's files: locks between connections, journals, and agreement with native SQLite."""

import random
import sqlite3

import pytest

from perdure_host import PerdureError

APP = "files/app.py"
FILL = "create table t as select 0 as x, zeroblob(3000) as body from json_each(json_array({}))".format("0," * 99 + "0")


async def connect(shell, **paths):
    await shell.run(
        [f"({name} := sqlite3.connect({path!r}, timeout=0, autocommit=True)) and None" for name, path in paths.items()]
    )


async def execute(shell, connection, statement):
    """Returns the repr of the rows, or the message of SQLite's error."""
    try:
        (rows,) = await shell.run([f"{connection}.execute({statement!r}).fetchall()"])
    except PerdureError as error:
        return str(error).rpartition("Error: ")[2]
    return rows


@pytest.mark.rule("F1")
async def test_connections_read_together_and_write_one_at_a_time(world):
    await world.deploy(APP)
    await connect(world.agent("Shell"), a="/db", b="/tmp/../db", other="/other")
    for connection, statement, expected in [
        ("a", "create table t as select 1 as x", "[]"),
        ("a", "begin", "[]"),
        ("a", "insert into t values (2)", "[]"),
        ("b", "insert into t values (3)", "database is locked"),
        ("other", "create table t (x)", "[]"),
        ("b", "begin", "[]"),
        ("b", "select x from t", "[(1,)]"),
        ("a", "commit", "database is locked"),
        ("b", "commit", "[]"),
        ("a", "commit", "[]"),
        ("b", "select x from t", "[(1,), (2,)]"),
        ("a", "begin exclusive", "[]"),
        ("b", "select x from t", "database is locked"),
    ]:
        assert await execute(world.agent("Shell"), connection, statement) == expected
        await world.crash()
    shell = world.agent("Shell")
    await shell.run(["a.close()"])
    assert await execute(shell, "b", "delete from t returning x") == "[(1,), (2,)]"


@pytest.mark.rule("F1")
@pytest.mark.parametrize(
    ("page_size", "journal_mode"), [(4096, "delete"), (512, "persist"), (65536, "truncate"), (1024, "memory")]
)
async def test_random_transactions_of_three_connections_match_native_sqlite(world, tmp_path, page_size, journal_mode):
    await world.deploy(APP)
    shell, generator = world.agent("Shell"), random.Random(page_size)
    await connect(shell, a="/db", b="/db", c="/db")
    native = {name: sqlite3.connect(tmp_path / "db", timeout=0, autocommit=True) for name in "abc"}
    setup = [f"pragma page_size = {page_size}", "pragma cache_size = 2", f"pragma journal_mode = {journal_mode}"]
    steps = [(name, statement) for name in native for statement in setup] + [("a", FILL)]
    statements = [
        *["commit", "rollback", "select count(*), total(x), total(length(body)) from t"] * 2,
        "begin",
        "savepoint s",
        "rollback to s",
        "update t set x = x + 1 where rowid % 3 = {0} % 3",
        "insert into t values ({0}, zeroblob({0}))",
        "delete from t where rowid = {0} % 100",
    ]
    name = "a"
    for _ in range(150):
        name = generator.choice("abc") if generator.random() < 0.3 else name
        steps.append((name, generator.choice(statements).format(generator.randrange(20_000))))
    try:
        for name, statement in [*steps, *((name, "rollback") for name in native), ("a", "pragma integrity_check")]:
            try:
                expected = repr(native[name].execute(statement).fetchall())
            except sqlite3.OperationalError as error:
                expected = str(error)
            assert await execute(shell, name, statement) == expected, (name, statement)
    finally:
        for connection in native.values():
            connection.close()


@pytest.mark.rule("F1")
async def test_a_copy_made_during_a_transaction_is_rolled_back_from_its_journal(world):
    await world.deploy(APP)
    shell = world.agent("Shell")
    await connect(shell, a="/db")
    for statement in FILL, "pragma cache_size = 2", "begin", "update t set x = 5":
        await execute(shell, "a", statement)
    copies = {"/copy": "/db", "/copy-journal": "/db-journal", "/torn": "/db"}
    await shell.run([f"shutil.copy({source!r}, {target!r})" for target, source in copies.items()])
    await connect(shell, copy="/copy", torn="/torn")
    assert await execute(shell, "torn", "select max(x) from t") == "[(5,)]"
    assert await execute(shell, "copy", "select max(x), count(*) from t") == "[(0, 100)]"


@pytest.mark.rule("F1")
async def test_a_transaction_spans_attached_databases(world):
    await world.deploy(APP)
    shell = world.agent("Shell")
    await connect(shell, a="/db", b="/second")
    for statement in ["attach '/second' as s", "begin", FILL, "create table s.u as select * from t", "commit"]:
        assert await execute(shell, "a", statement) == "[]"
    assert await execute(shell, "b", "select count(*) from u") == "[(100,)]"
    assert await shell.run(["os.listdir('/')"]) == ["['db', 'second', 'tmp']"]


@pytest.mark.rule("F1")
async def test_a_connection_keeps_its_file_when_another_takes_the_path(world):
    await world.deploy(APP)
    shell = world.agent("Shell")
    await connect(shell, a="/db", b="/new")
    await execute(shell, "a", FILL)
    await execute(shell, "b", "create table t as select 7 as x")
    await shell.run(["os.replace('/new', '/db')"])
    await connect(shell, c="/db")
    assert await execute(shell, "a", "select count(*), max(x) from t") == "[(100, 0)]"
    assert await execute(shell, "a", "update t set x = 1") == "attempt to write a readonly database"
    assert await execute(shell, "c", "select count(*), max(x) from t") == "[(1, 7)]"
    await shell.run(["os.remove('/db')"])
    assert await execute(shell, "c", "update t set x = 1") == "attempt to write a readonly database"


@pytest.mark.rule("F1")
async def test_a_file_that_replaces_a_database_during_a_transaction_does_not_get_its_journal(world):
    await world.deploy(APP)
    shell = world.agent("Shell")
    await connect(shell, a="/db", b="/new")
    await execute(shell, "b", "create table t as select 7 as x")
    for statement in FILL, "begin", "update t set x = 1":
        await execute(shell, "a", statement)
    await shell.run(["os.replace('/new', '/db')"])
    await connect(shell, c="/db")
    assert await execute(shell, "c", "select count(*), max(x) from t") == "[(1, 7)]"


@pytest.mark.rule("F1")
async def test_a_database_and_a_file_that_top_level_code_left_open_keep_their_content(world):
    await world.deploy(APP)
    shell = world.agent("Shell")
    await connect(shell, **dict.fromkeys("abcdef", "/db"))
    await execute(shell, "a", "create table cities as select 'own' as name")
    assert await execute(shell, "CITIES", "select name from cities") == "[('Lima',)]"
    assert await execute(shell, "CITIES", "delete from cities") == "attempt to write a readonly database"
    assert await shell.run(["SOURCE.read() == Path(__file__).read_text()"]) == ["True"]


@pytest.mark.rule("F1")
async def test_an_operation_cannot_end_the_transaction_of_its_caller(world):
    await world.deploy(APP)
    for statement in "create table t (x)", "begin", "insert into t values (1)":
        await world.agent("Ledger").sql(statement)
    with pytest.raises(PerdureError, match="changed the agent's field or database"):
        await world.agent("Ledger").roll_back()
    await world.crash()
    assert await world.agent("Ledger").sql("select x from t") == []


@pytest.mark.rule("S16", "F3")
@pytest.mark.parametrize(
    "pragmas",
    [["locking_mode = exclusive"], ["journal_mode = persist", "synchronous = off", "cache_size = 20"]],
    ids=str,
)
async def test_a_rollback_ignores_the_journal_that_an_earlier_instance_kept(world, pragmas):
    await world.deploy(APP)
    for statement in [*(f"pragma {pragma}" for pragma in pragmas), FILL]:
        await world.agent("Ledger").sql(statement)
    rolled_back = ["select max(x) from t", "begin", "update t set x = 2 where rowid < 50", "rollback"]
    # Both instances start from a snapshot, so SQLite draws the same numbers for their journals.
    for statements in ["update t set x = 1"], rolled_back:
        await world.wait_until_idle()
        await world.crash()
        for statement in statements:
            await world.agent("Ledger").sql(statement)
    assert await world.agent("Ledger").sql("select x, count(*) from t group by x") == [[1, 100]]
