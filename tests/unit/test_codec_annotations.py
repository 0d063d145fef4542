"""The ways in which a type can be written, and the types that have no JSON form."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, make_dataclass
from datetime import date
from pathlib import Path
from types import ModuleType
from typing import (
    Annotated,
    ClassVar,
    Final,
    Generic,
    NewType,
    NotRequired,
    Required,
    Self,
    TypedDict,
    TypeVar,
)

import pytest
from jsonschema import Draft202012Validator

from perdure.codec import CodecError, UnsupportedType, get_codec, register_handle, to_json

T = TypeVar("T")
DAY, TEXT = date(2030, 1, 31), "2030-01-31"
Birthday = NewType("Birthday", date)
Days = date | list["Days"]


@dataclass
class Tree(Generic[T]):
    value: T
    children: list[Tree[T]]
    count: ClassVar[Callable[[], int]]


@dataclass
class Calendar(Tree[date]):
    next: Self | None = None


class Options(TypedDict, Generic[T], total=False):
    start: Required[T]
    end: T


class MoreOptions(Options[date]):
    note: NotRequired[str]


@dataclass
class Inner:
    where: list[Path]


@dataclass
class Outer:
    again: Outer | None
    inner: Inner


@dataclass
class Growing(Generic[T]):
    next: Growing[list[T]] | None


@dataclass
class Failure(Exception):
    code: int


class Ticket(Generic[T]):
    def __init__(self, id, item=None):
        self.id, self.item = id, item


register_handle(
    Ticket, save=lambda in_flight_call: in_flight_call.id, load=lambda id, cls, arguments: cls(id, *arguments)
)


def check(annotation, value, data, namespace=None):
    codec = get_codec(annotation, namespace)
    assert codec.encode(value) == data
    assert codec.decode(data) == value
    definitions = {}
    schema = {**codec.build_schema(definitions), "components": {"schemas": definitions}}
    Draft202012Validator.check_schema(schema)
    Draft202012Validator(schema).validate(data)
    assert not Draft202012Validator(schema).is_valid(1.5)


@pytest.mark.parametrize("annotation", [Birthday, Final[date], Annotated[date, []], "date", "date | None"])
def test_wrappers_mean_what_they_wrap(annotation):
    check(annotation, DAY, TEXT, globals())


def test_an_alias_can_refer_to_itself_in_quotes():
    check(Days, [DAY, [[DAY]]], [TEXT, [[TEXT]]], globals())


def test_type_variables_are_bound_through_recursion_and_inheritance():
    leaf = {"value": TEXT, "children": []}
    value = Calendar(DAY, [Tree(DAY, [])], Calendar(DAY, []))
    check(Calendar, value, {"value": TEXT, "children": [leaf], "next": {**leaf, "next": None}})
    assert get_codec(Tree[date]).encode_state(Tree[date](DAY, []), {}, "tree") == leaf


def test_quoted_qualifiers_determine_which_keys_are_required():
    check(Options[date], {"start": DAY}, {"start": TEXT})
    check(MoreOptions, {"start": DAY}, {"start": TEXT})
    with pytest.raises(CodecError, match=r"start: .*missing"):
        get_codec(MoreOptions).decode({})


def run_module(monkeypatch, source):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    header = "from dataclasses import dataclass\nfrom datetime import date\nfrom typing import *\n"
    exec(compile(header + source, "example", "exec", dont_inherit=True), vars(module))
    return module


def test_type_statements_and_parameters(monkeypatch):
    source = "type Nest[T] = T | list[Nest[T]]\n@dataclass\nclass Box[T]:\n  a: Nest[T]\n  b: 'T'"
    box = run_module(monkeypatch, source).Box
    check(box[date], box([[DAY]], DAY), {"a": [[TEXT]], "b": TEXT})


def test_forward_references_need_no_quotes(monkeypatch):
    source = (
        "@dataclass\nclass A:\n  b: B\nclass B(NamedTuple):\n  c: C\n"
        "class C(TypedDict):\n  a: A | None\n  d: NotRequired[D]\nD = date"
    )
    module = run_module(monkeypatch, source)
    check(module.A, module.A(module.B({"a": None, "d": DAY})), {"b": [{"a": None, "d": TEXT}]})
    check(module.C, {"a": None}, {"a": None})


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Outer, "inner.where: Path has no JSON form"),
        (complex, "complex has no JSON form"),
        (Failure, "Failure has no JSON form"),
        (list["Missing"], "cannot resolve 'Missing'"),  # noqa: F821
        (Growing[int], "without end"),
        (dict[str], "number of type arguments"),
    ],
)
def test_o16_an_unsupported_type_is_refused_every_time(annotation, message):
    for _ in range(2):
        with pytest.raises(UnsupportedType, match=message):
            get_codec(annotation)


def test_classes_with_one_name_get_separate_schemas():
    definitions = {}
    first, second = (get_codec(make_dataclass("Item", [(name, int)])) for name in "ab")
    references = [codec.build_schema(definitions)["$ref"].rpartition("/")[2] for codec in (first, second, first)]
    assert references == ["Item", "Item_2", "Item"]
    assert definitions["Item_2"]["required"] == ["b"]


def test_a_handle_is_saved_by_id_and_infers_its_type_argument():
    codec, in_flight_call = get_codec(list[Ticket[list[date]]]), Ticket("t1")
    assert codec.encode_state([in_flight_call, in_flight_call], {}, "tickets") == ["t1", "t1"]
    [loaded] = codec.decode(to_json([in_flight_call]))
    assert (loaded.id, get_codec(loaded.item).decode([TEXT])) == ("t1", [DAY])
