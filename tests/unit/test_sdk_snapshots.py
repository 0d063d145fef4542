"""Typed and custom snapshots: what is restored, and what is rejected."""

import contextlib
import decimal
import itertools
import json
import os
import random
import re
import textwrap

import pytest

from perdure import SnapshotError
from support.native import App

COUNTER = """
@agent(snapshot="every(1)")
class A:
    name: str
    n: int = 0
    total: float = 0
    index: Transient[dict[str, int]] = {}
    def __init__(self, name: str): self.name = name; self.n = 7
"""

BYTES = """
import random
@agent
class A:
    n: int = 0
    lock: object = None
    async def save_snapshot(self): random.random(); return bytes([self.n]) + b"\\r\\n"
    @classmethod
    async def load_snapshot(cls, data, context):
        random.random()
        self = cls()
        self.n = data[0]
        return self
    async def on_restore(self, context): self.context = context
"""

PARTS = """
@dataclasses.dataclass
class State:
    n: int
@agent
class A:
    def save_snapshot_parts(self):
        return MultipartSnapshot(State(3), {"state": SnapshotPart(b"x", "Text/Plain")})
    @classmethod
    def load_snapshot_parts(cls, snapshot, context):
        self = cls()
        self.found = snapshot.decode_state(State).n, snapshot.require_part("state", "text/plain")
        return self
"""


def test_s12_json_payload(tmp_path):
    mime_type, _, payload = App(tmp_path, COUNTER).create(name="a").save()
    assert mime_type == "application/json"
    state = {"name": "a", "n": 7, "total": 0}
    assert json.loads(payload) == {"version": 1, "principal": {"tag": "anonymous"}, "state": state}


def test_s12_bytes_payload(tmp_path):
    mime_type, _, payload = App(tmp_path, BYTES).create().save()
    assert (mime_type, payload) == ("application/octet-stream", b'\x02\0\0\0\x13{"tag":"anonymous"}\0\r\n')


def test_s8_attributes_are_restored_alike_and_in_order(tmp_path):
    app = App(tmp_path, COUNTER).create(name="a")
    assert repr(vars(app.restored().instance)) == repr(vars(app.instance))


def test_s6_added_and_removed_fields(tmp_path):
    source = """
    @agent(version=2)
    class A:
        n: int = 0
        new: list[int] = [1]
        def __init__(self, name: str, added: int = 1): 1 / 0
    """
    app = App(tmp_path, COUNTER).create(name="a")
    snapshot, target = app.save(), App(tmp_path, source)
    target.identity = app.identity
    target.load(*snapshot).instance.new.append(2)
    assert vars(target.load(*snapshot).instance) == {"n": 7, "new": [1]}


@pytest.mark.parametrize("field", ["label: str", "n: str"])
def test_s6_a_missing_or_changed_field_fails_by_name(tmp_path, field):
    source = f"\n@agent\nclass A:\n {field}\n def __init__(self, name: str): self.label = ''"
    with pytest.raises(SnapshotError, match=f"does not match its declared schema: {field.partition(':')[0]}"):
        App(tmp_path, COUNTER).create(name="a").restored(source)


RECORDS = """
@dataclasses.dataclass
class Wallet:
    dollars: int = 0
class Row(typing.TypedDict, total=False):
    cents: int
class Pair(typing.NamedTuple):
    left: int = 0
@agent(version=1)
class A:
    total: int = 0
    wallets: dict[str, list[Wallet | None]] = {}
    row: Row = {}
    pair: Pair = Pair()
    db: sqlite3.Connection | None = None
    def __init__(self):
        self.wallets["a"] = [Wallet(500)]
        self.row = {"cents": 5}
        self.db = sqlite3.connect(":memory:")
"""


@pytest.mark.parametrize(
    ("old", "new", "path"),
    [
        ("total:", "balance:", "total"),
        ("total: int", "total: Transient[int]", "total"),
        ("dollars:", "balance:", "wallets['a'][0].dollars"),
        ("cents:", "balance:", "row.cents"),
        ("left:", "right:", "pair.left"),
        ("db:", "database:", "db"),
    ],
)
def test_s6_a_saved_field_is_dropped_only_under_another_version(tmp_path, old, new, path):
    source = RECORDS.replace(old, new).replace("self.db", "self.database" if old == "db:" else "self.db")
    app = App(tmp_path, RECORDS).create()
    with contextlib.closing(app.instance.db):
        with pytest.raises(SnapshotError, match=re.escape(f"{path}: the saved value would be dropped")):
            app.restored(source)
        app.instance.db = None
        assert app.restored(source.replace("version=1", "version=2")).instance.pair == (0,)


def test_s6_a_multipart_state_class_drops_no_field_but_another_class_may_read_part_of_it(tmp_path):
    with pytest.raises(SnapshotError, match=r"state\.n: the saved value would be dropped"):
        App(tmp_path, PARTS).create().restored(PARTS.replace("n: int", "m: int = 0"))
    partial = PARTS.replace("decode_state(State).n", "decode_state(dataclasses.make_dataclass('Empty', []))")
    assert App(tmp_path, PARTS).create().restored(partial).instance.found[1] == b"x"


def test_s6_a_new_optional_field_loads_as_none_at_any_depth(tmp_path):
    source = RECORDS.replace("    total:", "    label: str | None\n    total:")
    for field in ("dollars", "left"):
        source = source.replace(f"    {field}:", f"    label: str | None\n    {field}:")
    source = source.replace("= Pair()", "= Pair(None)")
    source = source.replace("    cents:", "    label: typing.Required[str | None]\n    cents:")
    app = App(tmp_path, RECORDS).create()
    app.instance.db.close()
    app.instance.db = None
    loaded = app.restored(source).instance
    assert [loaded.label, loaded.wallets["a"][0].label, loaded.pair.label, loaded.row["label"]] == [None] * 4


CONVERTER = """
    @classmethod
    def convert_snapshot(cls, snapshot, context):
        self = cls()
        self.n = snapshot[0] if isinstance(snapshot, bytes) else snapshot.state["n"]
        return self
"""
COUNTING_SOURCES = {"typed": "\n@agent\nclass A:\n    n: int = 0\n", "bytes": BYTES, "multipart": PARTS}


@pytest.mark.parametrize(("old_mode", "new_mode"), list(itertools.permutations(COUNTING_SOURCES, 2)))
def test_s11_convert_snapshot_moves_an_agent_between_any_two_modes(tmp_path, old_mode, new_mode):
    app = App(tmp_path, COUNTING_SOURCES[old_mode]).create()
    app.instance.n = 3
    with pytest.raises(SnapshotError, match=f"a {old_mode} snapshot cannot be loaded.*define.*convert_snapshot"):
        app.restored(COUNTING_SOURCES[new_mode])
    assert app.restored(COUNTING_SOURCES[new_mode] + CONVERTER).instance.n == 3


def test_s6_a_migration_runs_once(tmp_path):
    source = """
    @agent(version=2)
    class A:
        cents: int
        def __init__(self, name: str): ...
        @classmethod
        def migrate_snapshot(cls, state, from_version): return {"cents": state["n"] * 100 + from_version}
    """
    migrated = App(tmp_path, COUNTER).create(name="a").restored(source)
    assert migrated.instance.cents == migrated.restored().instance.cents == 701


def test_s3_the_context_gives_the_saved_principal(tmp_path):
    principal = b'{"tag":"token","val":{"name":"ops"}}'
    payload = b"\x02" + len(principal).to_bytes(4, "big") + principal + b"\x05"
    app = App(tmp_path, BYTES).load("application/octet-stream", "", payload)
    assert (app.instance.n, app.instance.context.principal.val) == (5, {"name": "ops"})
    assert principal in app.save()[2]


def test_s3_a_failed_load_installs_nothing(tmp_path):
    app = App(tmp_path, BYTES)
    with pytest.raises(IndexError):
        app.load("application/octet-stream", "", b'\x02\0\0\0\x13{"tag":"anonymous"}')
    assert app.runner.inspect() == "null"


def test_s8_hooks_do_not_move_the_random_generator(tmp_path):
    app, state = App(tmp_path, BYTES).create(), random.getstate()
    snapshot = app.save()
    assert random.getstate() == state
    random.seed(1)
    app.load(*snapshot)
    assert random.getstate() == state


def test_s8_interpreter_settings_are_restored(tmp_path, monkeypatch):
    monkeypatch.chdir("/")
    monkeypatch.setenv("SDK_TEST", "old")
    with decimal.localcontext() as context:
        app = App(tmp_path, COUNTER).create(name="a")
        os.chdir(tmp_path)
        context.prec, os.environ["SDK_TEST"] = 50, "new"
        snapshot = app.save()
        for _ in range(2):
            os.chdir("/")
            context.prec, os.environ["SDK_TEST"] = 28, "old"
            snapshot = app.load(*snapshot).save()
            assert (os.getcwd(), context.prec, os.environ["SDK_TEST"]) == (str(tmp_path), 50, "new")


def test_s5_a_saver_that_changes_the_agent_ends_the_instance(tmp_path):
    app = App(tmp_path, BYTES.replace("(self): random.random()", "(self): self.n += 1")).create()
    with pytest.raises(SystemExit, match=r"save_snapshot changed self\.n"):
        app.save()


def test_multipart_hooks_round_trip(tmp_path):
    app = App(tmp_path, PARTS).create()
    assert b'"state":{"n":3}}' in app.save()[2]
    assert app.restored().instance.found == (3, b"x")


MODES = {"typed": "\n@agent\nclass A: pass", "bytes": BYTES, "multipart": PARTS}


@pytest.mark.parametrize(("saver", "loader"), [(a, b) for a in MODES for b in MODES if a != b])
def test_s11_a_snapshot_loads_in_no_other_mode(tmp_path, saver, loader):
    with pytest.raises(SnapshotError, match=f"a {saver} snapshot cannot be loaded"):
        App(tmp_path, MODES[saver]).create().restored(MODES[loader])


def test_o17_an_ephemeral_agent_is_never_saved(tmp_path):
    with pytest.raises(SnapshotError, match="A is ephemeral"):
        App(tmp_path, "\n@agent(ephemeral=True)\nclass A: pass").create().save()


def create_changing_app(tmp_path, setup, statement):
    source = f"""
    import collections, enum, functools, io, itertools, logging, pathlib, queue, random, re, types, warnings
    @agent
    class A:
        a: list[int] = []
        b: list[int] = []
        count: typing.ClassVar[int] = 0
        hits: typing.ClassVar[Transient[int]] = 0
        file: Transient[typing.Any] = None
        def run(self):
            global G
            {statement}
    """
    app = App(tmp_path, textwrap.dedent(source) + setup).create()
    app.save()
    app.call("run")
    return app


@pytest.mark.parametrize(
    ("setup", "statement", "name"),
    [
        ("", "setattr(self, 'extra', 1)", "self.extra"),
        ("", "self.a.append('x')", r"a\[0\]"),
        ("", "self.a = self.b", "b"),
        ("G = [1]", "self.a = G", "native_app.G"),
        ("", "G = 1", "native_app.G"),
        ("G = 1", "del G", "native_app.G"),
        ("G = 1", "G = True", "native_app.G"),
        ("G = {'k': ([],)}", "G['k'][0].append(1)", "native_app.G"),
        ("G = bytearray(2)", "G[0] = 1", "native_app.G"),
        ("G = random.Random(1)", "G.random()", "native_app.G"),
        ("G = itertools.count().__next__", "G()", "native_app.G"),
        ("G = io.StringIO()", "G.write('x')", "native_app.G"),
        ("G = queue.Queue()", "G.put(1)", "native_app.G"),
        ("G = types.SimpleNamespace(n=0)", "G.n += 1", "native_app.G"),
        ("G = collections.OrderedDict(a=1, b=2)", "G.move_to_end('a')", "native_app.G"),
        ("G = sqlite3.connect(':memory:')", "G.execute('create table t (x)')", "native_app.G"),
        ("class C: __slots__ = ('n',)\nG = C()", "G.n = 1", "native_app.G"),
        ("", "A.count += 1", "native_app.A.count"),
        ("", "A.a.append(1)", "native_app.A.a"),
        ("def f(memo={}): memo[1] = 1", "f()", "native_app.f.memo"),
        ("G = (lambda seen: lambda: seen.append(1))([])", "G()", "native_app.G.seen"),
    ],
)
def test_s7_a_lossy_save_is_refused_by_name(tmp_path, setup, statement, name):
    with pytest.raises(SnapshotError, match=rf"\b{name}"):
        create_changing_app(tmp_path, setup, statement).save()


def test_s7_a_global_iterator_is_refused_because_it_cannot_be_read(tmp_path):
    with pytest.raises(SnapshotError, match=r"native_app\.G"):
        create_changing_app(tmp_path, "G = itertools.cycle('ab')", "pass")


@pytest.mark.parametrize(
    ("setup", "statement"),
    [
        ("G: Transient[dict[int, int]] = {}", "G[1] = 1"),
        ("G: Transient[int]", "G = 1"),
        ("", "A.hits += 1"),
        ("from random import choice, random as draw", "choice([1, 2]), draw()"),
        ("G = 1000", "G += 1; G -= 1"),
        ("G = functools.lru_cache(lambda n: n)", "G(1)"),
        ("G = logging.getLogger('x')", "G.debug('x'); G.setLevel(5)"),
        ("G = pathlib.Path('/a/b')", "str(G), G.parts, hash(G)"),
        ("G = re.compile('a')", "G.match('a')"),
        ("G = enum.Flag('G', 'X Y', module=__name__)", "G.X | ~G.Y"),
        ("@functools.singledispatch\ndef G(x): ...", "G(1)"),
        ("class C:\n @functools.cached_property\n def n(self): return 1\nG = C()", "G.n"),
        ("import copy\n@dataclasses.dataclass\nclass G: n: int", "repr(copy.deepcopy(G(1)))"),
        ("G = typing.TypeVar('G')\nclass C(typing.Generic[G]): ...", "C[int]()"),
        ("from os import environ; from sys import modules, path, stdout", "import colorsys, wave; print()"),
    ],
)
def test_s7_irrelevant_changes_do_not_block_a_save(tmp_path, setup, statement):
    assert create_changing_app(tmp_path, setup, statement).save()[0] == "application/json"


@pytest.mark.parametrize(
    ("mode", "data"), [("w", "x"), ("w", "\n"), ("a", "é"), ("w+", "utf-8"), ("wb", b"x"), ("w+b", b"x")]
)
def test_s7_unflushed_data_is_refused_and_stays_unflushed(tmp_path, mode, data):
    path = tmp_path / "log"
    app = create_changing_app(tmp_path, "", f"self.file = open({str(path)!r}, {mode!r}); self.file.write({data!r})")
    with app.instance.file as file:
        with pytest.raises(SnapshotError, match="log' has unflushed data"):
            app.save()
        assert path.read_bytes() == b""
        file.flush()
        app.save()
        assert path.read_bytes() == (data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(("old", "new"), [("date", "date | str"), ("list[date]", "list[date | str]")])
def test_a_saved_value_does_not_load_as_another_member_of_a_widened_union(tmp_path, old, new):
    source = f"""
    from datetime import date
    @agent(version=1)
    class A:
        due: ANNOTATION = {"date(2030, 1, 31)" if old == "date" else "[date(2030, 1, 31)]"}
    """
    app = App(tmp_path, source.replace("ANNOTATION", old)).create()
    with pytest.raises(SnapshotError, match="due: a saved date has no tag"):
        app.restored(source.replace("ANNOTATION", new))
    assert app.restored(source.replace("ANNOTATION", f"{old} | None")).instance.due == app.instance.due
