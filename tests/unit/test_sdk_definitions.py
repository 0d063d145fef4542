"""What `@agent` accepts and rejects, and the manifest that it produces."""

import dataclasses
import subprocess
import sys

import pytest

from perdure import (
    DefinitionError,
    Promise,
    RestoreContext,
    WebhookRequest,
    agent,
    agent_id,
    config,
    idempotency_key,
    principal,
    remote,
    webhook,
)
from perdure._activities.attempt import AttemptContext, thread_attempt
from perdure.definitions.manifest import build_manifest
from perdure.definitions.policy import Policy, parse_policy
from support.native import PRELUDE, App


def describe(app):
    return build_manifest(app.runner.definitions.values(), [])


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("disabled", Policy("disabled")),
        ("default", Policy("default")),
        ("enabled", Policy("default")),
        ("every(10)", Policy("every", every=10)),
        ("periodic(5s)", Policy("periodic", seconds=5)),
        ("periodic(500ms)", Policy("periodic", seconds=0.5)),
        ("periodic(1m)", Policy("periodic", seconds=60)),
        ("periodic(5 seconds)", Policy("periodic", seconds=5)),
        ("periodic(5)", Policy("periodic", seconds=5)),
    ],
)
def test_policy_formats(text, policy):
    assert parse_policy(text) == policy


@pytest.mark.parametrize("text", ["every(0)", "every(-1)", "every(1.5)", "periodic(0s)", "periodic(5 x)", "", 5, None])
def test_bad_policies(text):
    with pytest.raises(ValueError, match="not a snapshot policy"):
        parse_policy(text)


# The invalid line ends in `#`.
BAD = {
    "not a snapshot policy": "@agent(snapshot='often') #\nclass A: pass",
    "takes options by name": "@agent('every(1)') #\nclass A: pass",
    "agent A: an ephemeral agent": "@agent(snapshot='default', ephemeral=True) #\nclass A: pass",
    "version must be": "@agent(version='2') #\nclass A: pass",
    "no load_snapshot;": "@agent #\nclass A:\n def save_snapshot(self): ...",
    "no save_snapshot_parts": "@agent #\nclass A:\n @classmethod\n def load_snapshot_parts(cls, s, c): ...",
    "keep one pair": "@agent #\nclass A:\n save_snapshot = load_snapshot = 1\n"
    " save_snapshot_parts = load_snapshot_parts = 1",
    "write @classmethod def migrate": "@agent #\nclass A:\n def migrate_snapshot(self, state, version): ...",
    "on_restore has the wrong parameters": "@agent #\nclass A:\n def on_restore(self): ...",
    "field 'lock' has an unsupported type": "class L: pass\n@agent\nclass A:\n n: int\n lock: list[L] #",
    "field 'x' cannot be evaluated": "@agent\nclass A:\n x: 'Missing' #",
    "parameter 'p' of f": "class P: pass\n@agent\nclass A:\n def f(self, p: P): ... #",
    "the result of f": "class P: pass\n@agent\nclass A:\n def f(self) -> P: ... #",
    r"takes \*rest": "@agent\nclass A:\n def f(self, *rest): ... #",
    r"takes \*\*rest": "@agent\nclass A:\n def __init__(self, **rest): ... #",
    "no self parameter": "@agent\nclass A:\n def f(): ... #",
    "is a generator": "@agent\nclass A:\n def f(self) -> int: yield #",
    "cannot be a generator": "from perdure import query\n@agent\nclass A:\n @query #\n def f(self): yield",
    "a webhook has one parameter": "from perdure import webhook\n@agent\nclass A:\n @webhook #\n def f(self, x): ...",
    "cannot be async": "@agent\nclass A:\n async def __init__(self): ... #",
    "default of 'n' does not fit": "@agent\nclass A:\n def __init__(self, n: int = None): ... #",
    "already defined at .*:2": "@agent\nclass A: pass\n@agent #\nclass A: pass",
    "name of a method": "@agent\nclass A:\n count: int = 0 #\n def count(self): ...",
    "built-in type": "@agent #\nclass A(dict): pass",
    "outside a @dataclass": "@agent\nclass A:\n x: list[int] = dataclasses.field(default_factory=list) #",
    "self.x is assigned": "@agent(snapshot='every(1)')\nclass A:\n def _f(self):\n  a, self.x = 1, 2 #",
    "self.n is assigned": "@agent(snapshot='default')\nclass A:\n n = 0\n def f(self):\n  self.n += 1 #",
    "self._B__y is": "class B:\n def f(me):\n  me.__y = 1 #\n@agent(snapshot='default')\nclass A(B): pass",
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_definition_is_refused_with_its_location(tmp_path, message):
    source = "\n" + BAD[message]
    with pytest.raises(DefinitionError, match=message) as caught:
        App(tmp_path, source)
    line = next(number for number, text in enumerate(source.splitlines(), 1) if text.endswith("#"))
    assert (caught.value.file, caught.value.line) == (str(tmp_path / "native_app.py"), line)


def test_an_app_needs_an_agent(tmp_path):
    with pytest.raises(DefinitionError, match="no agent"):
        App(tmp_path, "\nclass A: pass")


def test_an_undeclared_attribute_only_warns_without_a_policy(tmp_path):
    app = App(tmp_path, "\n@agent\nclass A:\n def f(self):\n  self.x = 1\n  self.x = 2")
    [warning] = describe(app)["warnings"]
    assert "native_app.py:5: agent A: self.x is assigned but not declared" in warning


def test_assignments_that_lose_nothing_are_not_reported(tmp_path):
    source = """
    @agent(snapshot="every(1)")
    class A:
        _n: int = 0
        cache: Transient[object] = None
        @property
        def n(self): return self._n
        @n.setter
        def n(self, value): self._n = value
        def f(self, other):
            self.n = self.cache = other.x = 1
            class Inner:
                def __init__(self): self.y = 1
    """
    assert describe(App(tmp_path, source))["warnings"] == []


def test_the_manifest_lists_the_interface_and_nothing_else(tmp_path):
    source = '''
    class Base:
        def inherited(self): ...
    @agent(snapshot="every(3)")
    class A(Base):
        """Counts."""
        def __init__(self, name: str, *, shard: int = 0): ...
        async def add(self, by: int = 1) -> int:
            """Adds."""
        def _private(self): ...
        def on_restore(self, context): ...
        @classmethod
        def make(cls): ...
        @property
        def size(self): ...
    '''
    [described] = describe(App(tmp_path, source))["agents"]
    assert (described["doc"], described["snapshot"]) == ("Counts.", {"kind": "every", "every": 3})
    assert [(p["name"], p["required"], p["keyword_only"]) for p in described["parameters"]] == [
        ("name", True, False),
        ("shard", False, True),
    ]
    assert [(m["name"], m["doc"]) for m in described["methods"]] == [("inherited", ""), ("add", "Adds.")]
    assert described["methods"][1]["result"]["type"] == "integer"


def test_postponed_annotations_see_later_classes_and_not_methods(tmp_path):
    source = """
    @agent(snapshot="default")
    class A:
        LIMIT: typing.ClassVar[Unknown] = 3
        items: list[Item] = []
        session: Transient[OnlyForTheChecker] = None
        def list(self) -> list[Item]: return self.items
        def add(self, item: Item) -> None: self.items.append(item)
    @dataclasses.dataclass
    class Item:
        n: int
    """
    app = App(tmp_path, source, f"from __future__ import annotations; {PRELUDE}").create()
    app.call("add", item={"n": 1})
    assert app.restored().call("list") == [{"n": 1}]


def test_each_plain_instance_gets_its_own_defaults():
    class Base:
        inherited: dict[str, list[int]] = {"a": []}

    class Counter(Base):
        seen: list[int] = []

    assert agent(Counter) is Counter
    first = Counter()
    first.seen.append(1)
    first.inherited["a"].append(1)
    for other in (Counter(), object.__new__(Counter), Counter):
        assert (other.seen, other.inherited) == ([], {"a": []})
    assert first.seen == [1]


def test_dataclass_and_agent_combine_in_either_order():
    for decorate in (lambda c: agent(dataclasses.dataclass(c)), lambda c: dataclasses.dataclass(agent(c))):

        @decorate
        class Cart:
            name: str
            items: list[int] = dataclasses.field(default_factory=list)

        assert dataclasses.astuple(Cart("a")) == ("a", [])


def test_context_functions_work_outside_a_component(monkeypatch):
    monkeypatch.setenv("PERDURE_CONFIG_REGION", "eu")
    assert (config("region"), config("other"), config("other", 5)) == ("eu", None, 5)
    assert (agent_id(), principal().tag) == ("Local()", "anonymous")
    assert idempotency_key() != idempotency_key()
    assert RestoreContext().config("region", "us") == "eu"


def test_the_phantom_id_is_read_from_the_agent_id():
    phantom = "0b0f3a5e-7c1d-4e0a-9d55-2f6c8b1a9e11"
    assert str(RestoreContext(agent_id=f'A("[x]")[{phantom}]').phantom_id) == phantom
    assert RestoreContext(agent_id='A("[x]")').phantom_id is None


def test_a_class_with_a_webhook_can_be_referenced_outside_its_app():
    class Account:
        unsupported_field: complex

        def __init__(self, name: str) -> None: ...

        @webhook
        def on_payment(self, request: WebhookRequest) -> None: ...

    assert repr(remote(Account)("a")) == 'Account("a")'


def test_the_codec_imports_without_other_sdk_modules():
    others = "[m for m in sys.modules if m.startswith('perdure.') and 'codec' not in m]"
    script = f"import sys, perdure.codec; print({others})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_an_activity_that_completes_a_promise_is_told_to_use_agent_code():
    context = AttemptContext('A("a")', "{}", "key", lambda name: None)
    with thread_attempt.set(context), pytest.raises(RuntimeError, match="only in agent code, not in an activity"):
        Promise.complete("id", True)
