"""The JSON of each type, which stored data depends on, and what is rejected."""

import enum
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from perdure.codec import MAX_DEPTH, CodecError, dumps, get_codec, loads, to_json

PARIS = ZoneInfo("Europe/Paris")


class Color(enum.Enum):
    RED = "red"


class Access(enum.Flag, boundary=enum.CONFORM):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    left: int
    right: int = 0


class Span(NamedTuple):
    start: int
    end: int


class Row(TypedDict):
    id: int


@dataclass
class Line:
    price: Decimal
    count: int = 1

    def __post_init__(self):
        if self.count < 0:
            raise ValueError("count is negative")


@dataclass
class Order:
    lines: list[Line] = field(default_factory=list)


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


@dataclass
class Add:
    operands: "Sequence[Add | Multiply | int]"
    kind: Literal["add"] = "add"


@dataclass
class Multiply:
    operands: "Sequence[Add | Multiply | int]"
    kind: Literal["multiply"] = "multiply"


def tag(name, value):
    return {"$type": name, "$value": value}


FORMS = [
    (float, -0.0, "-0.0"),
    (float, -math.inf, '"-Infinity"'),
    (float, math.nan, '"NaN"'),
    (int, 2**64, "18446744073709551616"),
    (str, "é\0\udc80", '"é\\u0000\\udc80"'),
    (bytes, b"hi", '"aGk="'),
    (Decimal, Decimal("1.10"), '"1.10"'),
    (UUID, UUID(int=1), '"00000000-0000-0000-0000-000000000001"'),
    (date, date(2030, 1, 31), '"2030-01-31"'),
    (time, time(9, 30), '"09:30:00"'),
    (datetime, datetime(2030, 1, 31, tzinfo=UTC), '"2030-01-31T00:00:00+00:00"'),
    (
        datetime,
        datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
        '"2030-10-27T02:30:00+01:00[Europe/Paris][_fold=1]"',
    ),
    (timedelta, -timedelta(days=1, minutes=2, microseconds=500), '"-P1DT2M0.0005S"'),
    (Color, Color.RED, '"red"'),
    (Access, Access.READ | Access.WRITE, "3"),
    (Pair, Pair(1, 2), "[1,2]"),
    (Order, Order([Line(Decimal(2))]), '{"lines":[{"price":"2","count":1}]}'),
    (set[int], {10, 9, -1}, "[-1,9,10]"),
    (set[str | None], {"b", None, "a"}, '["a","b",null]'),
    (deque[int], deque([1], 5), '{"items":[1],"maxlen":5}'),
    (dict[int, str], {2: "b", 1: "a"}, '{"2":"b","1":"a"}'),
    (dict[date, int], {date(2030, 1, 31): 1}, '{"2030-01-31":1}'),
    (dict[tuple[int, int], str], {(1, 2): "a"}, '[[[1,2],"a"]]'),
    (defaultdict[str, list[int]], defaultdict(list, a=[1]), '{"a":[1]}'),
    (Counter[str], Counter("aa"), '{"a":2}'),
    (date | None, date(2030, 1, 31), '"2030-01-31"'),
    (date | str, "2030-01-31", '"2030-01-31"'),
    (date | str, date(2030, 1, 31), '{"$type":"date","$value":"2030-01-31"}'),
    (Cat | Order, Cat("a"), '{"name":"a"}'),
    (Cat | Dog, Dog("a"), '{"$type":"Dog","$value":{"name":"a"}}'),
    (Add | Multiply, Multiply([1]), '{"operands":[1],"kind":"multiply"}'),
    (list[int] | list[str], ["a"], '["a"]'),
    (list[int] | list[float], [1], "[1]"),
    (dict | dict[str, date], {"a": "2030-01-31"}, '{"$type":"dict","$value":{"a":"2030-01-31"}}'),
    (Any, {"a": [1, 1.5, None]}, '{"a":[1,1.5,null]}'),
    (Any, (1,), '{"$type":"tuple","$value":[1]}'),
    (Any, {1: 2}, '{"$type":"dict","$value":[[1,2]]}'),
    (Any, tag("bytes", "aGk="), '{"$$type":"bytes","$$value":"aGk="}'),
]


@pytest.mark.parametrize(("annotation", "value", "text"), FORMS)
def test_o16_each_type_has_its_form(annotation, value, text):
    codec = get_codec(annotation)
    assert dumps(codec.encode(value)) == text
    assert dumps(codec.encode(codec.decode(loads(text)))) == text


@pytest.mark.parametrize(
    ("annotation", "data", "value"),
    [
        (float, 3, 3.0),
        (Decimal, 3, Decimal(3)),
        (datetime, "2030-01-31 09:30Z", datetime(2030, 1, 31, 9, 30, tzinfo=UTC)),
        (datetime, "2030-01-31T09:30[Europe/Paris]", datetime(2030, 1, 31, 9, 30, tzinfo=PARIS)),
        (datetime, "2030-01-31T08:30Z[Europe/Paris]", datetime(2030, 1, 31, 9, 30, tzinfo=PARIS)),
        (
            datetime,
            "2030-10-27T02:30+01:00[Europe/Paris]",
            datetime(2030, 10, 27, 2, 30, 0, 0, PARIS, fold=1),
        ),
        (Pair, {"left": 1}, Pair(1)),
        (Pair, to_json((1, 2)), Pair(1, 2)),
        (Pair | Span, to_json(Span(1, 2)), Span(1, 2)),
        (tuple[int, int] | None, to_json(Span(1, 2)), (1, 2)),
        (list[int], to_json((1, 2)), [1, 2]),
        (list[int] | bytes, to_json(bytearray(b"x")), b"x"),
        (dict[str, int] | None, to_json(defaultdict(int, a=1)), {"a": 1}),
        (Row, to_json(OrderedDict(id=1)), {"id": 1}),
        (Cat | Dog, to_json(Dog("a")), Dog("a")),
        (list[date], tag("list[date]", ["2030-01-31"]), [date(2030, 1, 31)]),
    ],
)
def test_other_formats_are_read(annotation, data, value):
    assert repr(get_codec(annotation).decode(data)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "data", "path", "reason"),
    [
        (int, 3.7, "", "expected int, got float 3.7"),
        (int, True, "", "got bool"),
        (str, 5, "", "expected str"),
        (str, to_json(b"x"), "", "got bytes"),
        (float, 2**53 + 1, "", "exactly"),
        (float, 10**400, "", "exactly"),
        (list[float], loads("[1e999" + ",0.5" * 9 + "]"), "[0]", "out of range"),
        (Decimal, 1.1, "", '"1.10"'),
        (bytes, "a b", "", "base64"),
        (date, "2030-01-31T09:30", "", "ISO 8601"),
        (datetime, "2030-01-31T09:30:00.", "", "ISO 8601"),
        (datetime, "2030-01-31T09:30[Europe/Nowhere]", "", "unknown time zone"),
        (datetime, "2030-01-31T09:30+05:00[Europe/Paris]", "", "offset"),
        (timedelta, "P1M", "", "ISO 8601"),
        (Color, "RED", "", "use one of 'red'"),
        (Access, 4, "", "expected Access"),
        (Literal[1], True, "", "expected Literal[1]"),
        (set[int], [1, 1], "", "repeated"),
        (set, [[1]], "", "hashable"),
        (dict[Decimal, int], {"1": 1, "1.0": 2}, "", "repeated"),
        (dict[int, int], {"01": 1}, "", "int as the key"),
        (dict[str, int], to_json({1: 1}), "keys()[0]", "expected str"),
        (deque[int], {"items": [1, 2], "maxlen": 1}, "", "maxlen"),
        (tuple[int, int], [1], "", "length of 1"),
        (list[int], to_json({1: 2}), "", "got dict"),
        (Row, {}, "id", "missing"),
        (Order, {"line": []}, "", "no field 'line'"),
        (Order, {"lines": [{"price": 1, "count": -1}]}, "lines[0]", "count is negative"),
        (dict[str, Order | None], {"a": {"lines": [{"price": []}]}}, "['a'].lines[0].price", "Decimal"),
        (Cat | Dog, {"name": "a"}, "", "Cat or Dog"),
        (Cat | Order, {"lines": 5}, "lines", "expected list"),
        (Cat, to_json(Dog("a")), "", "got Dog"),
        (Any, [to_json(Dog("a"))], "[0]", "annotation"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_o9_mistyped_json_is_refused_with_its_path(annotation, data, path, reason):
    with pytest.raises(CodecError) as caught:
        get_codec(annotation).decode(data)
    assert caught.value.path == path
    assert reason in caught.value.reason


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (list[int], [1] * 20 + [True], "result[20]: expected int, got bool True"),
        (date, datetime(2030, 1, 31), "result: expected date, got its subclass datetime"),
        (Any, {"a": [object()]}, "result['a'][0]: object cannot be kept"),
        (Row, {"id": 1, "other": 2}, "result: Row has no field 'other'"),
    ],
)
def test_mistyped_values_are_refused_with_their_path(annotation, value, message):
    with pytest.raises(CodecError) as caught:
        get_codec(annotation).encode(value)
    assert str(caught.value.prepend_name("result")).startswith(message)


def test_ints_have_no_digit_limit():
    limit = sys.get_int_max_str_digits()
    value = {-(10**5000): {10**5000}}
    for codec in (get_codec(dict[int, set[int]]), get_codec(Any)):
        assert codec.decode(loads(dumps(codec.encode(value)))) == value
    assert sys.get_int_max_str_digits() == limit


@pytest.mark.parametrize("text", ['{"a":1,"a":2}', "NaN", "[1,", b"\xff", "[" * 1_000_000], ids=range(5))
def test_bad_text_is_refused(text):
    with pytest.raises(CodecError):
        loads(text)


def test_brackets_in_strings_are_not_nesting():
    value = ["\\", "[" * 2000, '"' + "{" * 2000, "", "é\\"] + [[]] * 2000
    assert loads(dumps(value)) == value


def test_a_split_surrogate_pair_is_refused_since_json_would_join_it():
    with pytest.raises(CodecError, match="surrogate"):
        dumps(chr(0xD83D) + chr(0xDE00))


def build_nested_value(depth, wrap, value=1):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"a": v}, lambda v: {1: v}])
def test_nesting_is_bounded(wrap):
    codec, deepest = get_codec(Any), build_nested_value(MAX_DEPTH, wrap)
    assert codec.decode(codec.encode(deepest)) == deepest
    with pytest.raises(CodecError, match="200 levels"):
        codec.encode(wrap(deepest))
    with pytest.raises(CodecError, match="200 levels"):
        codec.decode([codec.encode(deepest)])


def test_a_cycle_is_refused_in_few_words():
    cycle = Add([])
    cycle.operands.append(cycle)
    with pytest.raises(CodecError, match="contains itself") as caught:
        get_codec(Add).encode(cycle)
    assert len(str(caught.value)) < 200


def test_a_fault_deep_in_a_recursive_union_is_found_without_backtracking():
    data = build_nested_value(80, lambda inner: {"kind": "add", "operands": [inner]}, "x")
    with pytest.raises(CodecError) as caught:
        get_codec(Add | Multiply).decode(data)
    assert caught.value.path == ".".join(["operands[0]"] * 80)


@pytest.mark.parametrize("annotation", [Any, dict, dict[str | int, int]])
@pytest.mark.parametrize("key", ["b", 2])
def test_an_identity_ignores_the_order_of_a_dict(annotation, key):
    encode = get_codec(annotation).encode_identity
    assert dumps(encode({"a": 1, key: 2})) == dumps(encode({key: 2, "a": 1}))


def test_an_identity_keeps_the_order_of_an_ordered_dict():
    codec = get_codec(OrderedDict[str, int])
    assert list(codec.decode(codec.encode_identity(OrderedDict(b=1, a=2)))) == ["b", "a"]
