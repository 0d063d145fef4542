"""What the guest reports after a query: whether it changed anything, at a cost that follows what it touches."""

import json
import sys

import pytest

from perdure._introspection.object_graph import ObjectGraphSnapshot
from support.native import App

SOURCE = """
import collections, copy
RECENT: Transient[list[int]] = [1, 2]

def clear_messages(owner):
    owner.messages.clear()

@agent
class A:
    def __init__(self) -> None:
        self.messages = [{{"tags": [number]}} for number in range(1000)]
        self.by_key = {{str(number): [number] for number in range(1000)}}
        self.groups = collections.defaultdict(list)
        self.numbers = {numbers}
        self.alias = self.messages[3]

    def _count(self):
        return len(self.messages)

    def _drop(self):
        self.messages.pop()

    @property
    def _dropped(self):
        return self.messages.pop()

    @query
    def read(self, key: str, count: int = 2) -> object:
        {body}
"""


def run_query(tmp_path, body, monkeypatch):
    """Return whether the query is reported to have changed state, and how many objects were watched."""
    # An iterator counts as changed whenever it is watched, which would hide a change that was missed.
    source = SOURCE.format(body=body, numbers="iter(range(10))" if "numbers" in body else 0)
    app, snapshots = App(tmp_path, source).create(), []
    # So does output that is redirected to a file, as by pytest.
    monkeypatch.setattr(sys, "stdout", sys.__stdout__)
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    initialize = ObjectGraphSnapshot.__init__
    monkeypatch.setattr(
        ObjectGraphSnapshot,
        "__init__",
        lambda self, *arguments, **options: snapshots.append(self) or initialize(self, *arguments, **options),
    )
    has_changed = app.runner.watch_for_changes("read", json.dumps({"key": "7"}))
    app.call("read", key="7")
    return has_changed(), sum(len(snapshot.list_objects()) for snapshot in snapshots)


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="the analysis reads the bytecode of the guest's Python")
@pytest.mark.parametrize(
    "body",
    [
        "return len(self.messages)",
        "return self._count() + len(self.groups)",
        "return self.messages[-1] if self.messages else None",
        "return self.messages[-count:]",
        "return self.messages[-3:]",
        "return [message['tags'] for message in self.messages[:count]]",
        "return self.by_key[key]",
        "return self.by_key.get(key, None)",
        "return self.by_key.get('missing')",
        "return key in self.by_key",
        "return self.alias",
    ],
)
def test_a_query_that_reads_a_part_of_the_state_watches_only_that(tmp_path, monkeypatch, body):
    is_changed, object_count = run_query(tmp_path, body, monkeypatch)
    assert not is_changed
    assert object_count < 20


@pytest.mark.parametrize(
    "body",
    [
        "self.messages.append({})",
        "self.messages[0] = {}",
        "del self.messages[0]",
        "self.messages[-1]['tags'].append(1)",
        "self.messages[-count]['tags'] += [1]",
        "self.messages[-count:][0].clear()",
        "count = 500; self.messages[count].clear()",
        "self.messages[count if key else 0].clear()",
        "self.messages[count + 1].clear()",
        "self.by_key[key].append(1)",
        "self.by_key.get(key).append(1)",
        "self.by_key.get('missing', self.messages).clear()",
        "(self.messages or []).clear()",
        "self.groups[key]",
        "next(self.numbers)",
        "self.alias.clear()",
        "self.extra = 1",
        "self._drop()",
        "self._dropped",
        "clear_messages(self)",
        "owner = self; owner.messages.clear()",
        "(lambda: self.messages.clear())()",
        "locals()['self'].messages.clear()",
        "self.__dict__['messages'].clear()",
        "len = list.clear; len(self.messages)",
        "(list.clear if key else len)(self.messages)",
        "count == 2 and self.read(key, 500); count == 500 and self.messages[count].clear()",
        "RECENT.pop()",
        "copy.copy(self); RECENT.pop()",
    ],
)
def test_a_change_is_reported_however_the_query_reaches_it(tmp_path, monkeypatch, body):
    assert run_query(tmp_path, body, monkeypatch)[0]
