"""State round-trips exactly or is rejected, and it loads after its classes have changed."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

import pytest

from perdure.codec import CodecError, dumps, get_codec, loads


@dataclass
class Item:
    name: str


class Special(Item):
    pass


@dataclass(frozen=True, slots=True, kw_only=True)
class Price:
    cents: int
    label: str = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "cents", self.cents * 100)
        object.__setattr__(self, "label", f"{self.cents}c")


def round_trip_state(annotation, value, as_annotation=None):
    text = dumps(get_codec(annotation).encode_state(value, {}, "field"))
    return get_codec(as_annotation or annotation).decode_state(loads(text))


def get_encode_error(annotation, value):
    with pytest.raises(CodecError) as caught:
        get_codec(annotation).encode_state(value, {}, "field")
    return str(caught.value)


def test_s7_an_int_in_a_float_field_stays_an_int():
    assert repr(round_trip_state(list[float | None], [0, 2**53 + 1, 1.0])) == repr([0, 2**53 + 1, 1.0])


def test_s7_restoring_a_dataclass_runs_none_of_its_code():
    assert round_trip_state(Price, Price(cents=2)) == Price(cents=2)
    assert get_codec(Price).decode({"cents": 2}) == Price(cents=2)


def test_s7_a_subclass_is_refused():
    assert get_encode_error(list[Item], [Special("a")]).startswith("field[0]: expected Item, got its subclass Special")
    assert "name defaultdict in the annotation" in get_encode_error(dict[str, int], defaultdict(int))
    assert get_codec(dict[str, int]).encode(defaultdict(int, a=1)) == {"a": 1}


def test_s7_an_undeclared_attribute_is_refused():
    item = Item("a")
    item.colour = "red"
    assert get_encode_error(Item, item).startswith("field.colour: ")


@pytest.mark.parametrize("shared", [[], {}, set(), bytearray(), Item("a")])
def test_s7_a_mutable_object_with_two_references_is_refused(shared):
    codec, seen = get_codec(tuple[type(shared)]), {}
    codec.encode_state((shared,), seen, "first")
    with pytest.raises(CodecError, match=r"second\[0\]: .* also held in first"):
        codec.encode_state((shared,), seen, "second")


def test_s7_immutable_objects_may_be_shared():
    value = [(Price(cents=1), "a")] * 2
    assert round_trip_state(list[tuple[Price, str]], value) == value


def test_s7_a_cycle_is_refused():
    cycle = []
    cycle.append(cycle)
    assert get_encode_error(Any, cycle).startswith("field[0]: this list is also held in field")


def test_s7_trying_the_members_of_a_union_is_no_sharing():
    assert round_trip_state(list[list[int]] | list[list[str]], [["a"]]) == [["a"]]


@pytest.mark.parametrize(
    "factory", [list, int, lambda: 7, lambda: [0, 0], lambda: float("inf"), lambda: {"seen": set()}]
)
def test_s7_a_defaultdict_keeps_its_default(factory):
    value = round_trip_state(defaultdict, round_trip_state(defaultdict, defaultdict(factory)))
    assert repr(value["a"]) == repr(factory())
    assert value["a"] is not value["b"] or isinstance(value["a"], int | float)


def test_s7_nested_defaultdicts_keep_their_defaults():
    value = defaultdict(lambda: defaultdict(int))
    value["a"]["b"] += 1
    value = round_trip_state(defaultdict[str, defaultdict[str, int]], value)
    value["c"]["d"] += 2
    assert value == {"a": {"b": 1}, "c": {"d": 2}}


def test_s7_a_factory_with_effects_is_refused_and_never_called():
    numbers = itertools.count()
    for factory in (lambda: next(numbers), numbers.__next__, lambda: datetime.now().year):
        assert "factory cannot be saved" in get_encode_error(defaultdict[str, int], defaultdict(factory))
    assert next(numbers) == 0


def test_s6_fields_come_and_go_at_any_depth():
    old = make_dataclass("Entry", [("kept", int), ("removed", int)])
    new = make_dataclass("Entry", [("kept", int), ("added", list, field(default_factory=list))])
    value = round_trip_state(dict[str, list[old | Item]], {"a": [old(1, 2)]}, dict[str, list[new | Item]])
    assert value == {"a": [new(1, [])]}


def test_s6_a_new_field_without_a_default_is_named():
    new = make_dataclass("Item", [("name", str), ("size", int)])
    with pytest.raises(CodecError, match=r"\[0\]\.size: .*missing"):
        round_trip_state(list[Item], [Item("a")], list[new])


def test_s6_removing_a_field_of_a_named_tuple_shifts_nothing():
    class Old(NamedTuple):
        removed: int
        kept: int

    class New(NamedTuple):
        kept: int
        added: int = 9

    assert round_trip_state(Old, Old(1, 2), New) == New(2, 9)


def test_a_change_to_the_rules_of_a_time_zone_keeps_the_wall_time():
    assert get_codec(datetime).decode_state("2030-01-31T09:30:00+05:00[Europe/Paris]").hour == 9


class Left(TypedDict):
    next: "Left | Right | None"
    values: list[list[int]]


class Right(TypedDict):
    next: "Left | Right | None"
    values: list[list[str]]


def test_members_that_differ_only_far_down_do_not_double_the_work_at_each_level():
    codec, chain = get_codec(Left | Right), None
    for _ in range(60):
        chain = {"next": chain, "values": [["text"]]}
    assert codec.decode_state(codec.encode_state(chain, {}, "chain")) == chain
    assert codec.decode(chain) == chain
    innermost = chain
    while innermost["next"]:
        innermost = innermost["next"]
    innermost["values"] = [[None]]
    for convert in (codec.encode, codec.decode):
        with pytest.raises(CodecError, match=r"^(next\.){59}values\[0\]\[0\]: expected"):
            convert(chain)
