"""Identity, arguments, results and failures."""

import json

import pytest

from perdure._runtime import bindings, current
from perdure._runtime.failures import create_failure
from perdure.definitions.signature import BadArguments
from support.native import App

SOURCE = """
@agent
class A:
    seen: list[list[int]] = []
    cache: Transient[list[int]] = []
    def __init__(self, name: str, /, weights: dict[str, float] = {}, *, tags: frozenset[int] = frozenset()):
        self.name = name
    def add(self, a: int = 1, b: int = 2, /, *, c: list[int] = []) -> int: return a * 100 + b * 10 + len(c)
    def echo(self, value): return value
    def wrong(self) -> list[int]: return [1, "2"]
    async def later(self, n: int) -> int: return n + 1
    def fail(self):
        try:
            {}["k"]
        except KeyError as error:
            raise ValueError("bad \\udc80") from error
    def _hidden(self): ...
    def on_restore(self, context): ...
"""


@pytest.fixture
def app(tmp_path):
    return App(tmp_path, SOURCE).create(name="a")


def test_an_identity_has_one_canonical_form(app):
    assert app.identify(name="a") == app.identify(tags=[], weights={}, name="a") == '["a",{},[]]'
    one = app.identify(name="a", weights={"x": 1, "y": 2.0}, tags=[8, 0, 16])
    assert one == app.identify(name="a", weights={"y": 2, "x": 1.0}, tags=[16, 8, 0])


def test_an_identity_that_changes_when_read_is_refused(tmp_path):
    source = """
    import uuid
    @dataclasses.dataclass
    class Key:
        n: int = 0
        name: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))
        def __post_init__(self): self.n *= 2
    @agent
    class A:
        def __init__(self, key: Key): ...
    """
    app = App(tmp_path, source)
    assert app.identify(key={"name": "a"}) == '[{"n":0,"name":"a"}]'
    for key in ({}, {"name": "a", "n": 1}):
        with pytest.raises(BadArguments, match=r"key: .* cannot identify"):
            app.identify(key=key)


def test_a_dataclass_factory_makes_state_not_identity(tmp_path):
    source = """
    import uuid
    @agent(snapshot="default")
    @dataclasses.dataclass(slots=True)
    class A:
        name: str
        token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)
        n: int = 3
    """
    app = App(tmp_path, source).create(name="a")
    assert app.identity == '["a",3]'
    assert app.restored().instance.token == app.instance.token


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("nope", "{}", "no method 'nope'; it has add, echo"),
        ("_hidden", "{}", "no method"),
        ("on_restore", "{}", "no method"),
        ("add", '{"a": 3.7}', "^a: "),
        ("add", '{"c": [1, "2"]}', r"^c\[1\]: "),
        ("add", '{"d": 1}', "^d: no such parameter"),
        ("later", "{}", "^n: this argument is required"),
        ("add", "[]", "JSON object"),
        ("add", "{", "not valid JSON"),
    ],
)
def test_bad_calls_are_refused_with_a_path(app, method, arguments, message):
    with pytest.raises(BadArguments, match=message):
        app.runner.check("A", method, arguments)


def test_every_kind_of_parameter_binds(app):
    assert (app.call("add"), app.call("add", b=5, c=[0])) == (120, 151)
    assert app.call("echo", value={"k": [1, None]}) == {"k": [1, None]}
    assert app.call("later", n=1) == 2


def test_a_result_of_the_wrong_type_fails(app):
    with pytest.raises(TypeError, match=r"A.wrong returned .* result\[1\]"):
        app.call("wrong")


def test_a_result_over_the_limit_fails_with_its_size_in_bytes(app, monkeypatch):
    monkeypatch.setattr(bindings, "MAX_TEXT_BYTES", 102)
    assert app.call("echo", value="é" * 50) == "é" * 50
    with pytest.raises(ValueError, match=r"103 bytes .* limit of 102"):
        app.call("echo", value="é" * 50 + "x")


def test_a_failure_shows_only_the_apps_frames(app):
    with pytest.raises(ValueError, match="bad") as caught:
        app.call("fail")
    kind, message, traceback = create_failure(caught.value)
    assert (kind, message) == ("ValueError", "bad \\udc80")
    assert "KeyError: 'k'" in traceback
    assert traceback.count("native_app.py") == 2
    assert "_runner.py" not in traceback


def test_a_failed_constructor_leaves_no_agent(tmp_path):
    app = App(tmp_path, "\n@agent\nclass A:\n def __init__(self): 1 / 0")
    with pytest.raises(ZeroDivisionError):
        app.create()
    assert app.runner.inspect() == "null"


def test_the_fingerprint_sees_deep_changes_but_not_transient_ones(app):
    app.instance.seen.append([1])
    before = current.capture_fields()
    app.instance.cache.append(1)
    assert before.find_difference(current.capture_fields()) is None
    app.instance.seen[0][0] = True
    assert before.find_difference(current.capture_fields()) == "self.seen"


def test_inspect_shows_state_that_a_save_would_refuse(app):
    app.instance.seen = "wrong"
    app.instance.other = object()
    assert json.loads(app.runner.inspect()) == {"seen": "wrong", "name": "a", "other": "<object>"}
