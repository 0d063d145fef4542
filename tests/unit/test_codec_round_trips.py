"""Random values of random types round-trip with the same value and the same types, through every encoder."""

import dataclasses
import enum
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import reduce
from typing import Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from perdure.codec import CodecError, dumps, get_codec, loads, to_json

T = TypeVar("T")


class Color(enum.Enum):
    RED = "red"
    ONE = 1
    NOTHING = None


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Planet(enum.Enum):
    EARTH = (5.9, 6.3)
    MARS = (0.6, 3.3)


class Pair(NamedTuple):
    left: int
    right: str = ""


class Row(TypedDict):
    value: int
    note: NotRequired[str]


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    value: int


@dataclasses.dataclass
class Box(Generic[T]):
    value: T


def describe_exactly(value):
    """Return a representation that is equal for two values only if they are indistinguishable."""
    cls = type(value)
    if dataclasses.is_dataclass(value):
        return cls, [describe_exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        return (
            cls,
            getattr(value, "default_factory", None),
            [(describe_exactly(k), describe_exactly(v)) for k, v in value.items()],
        )
    if isinstance(value, set | frozenset):
        return cls, sorted(repr(describe_exactly(item)) for item in value)
    if isinstance(value, list | tuple | deque):
        return cls, getattr(value, "maxlen", None), [describe_exactly(item) for item in value]
    return cls, repr(value)


# Strings that are also the JSON of some other type.
LOOKALIKES = [
    "$type",
    "$value",
    "$$type",
    "$$value",
    "1",
    "red",
    "NaN",
    "aGk=",
    "2030-01-31",
    "PT0S",
    "value",
]
texts = st.sampled_from(LOOKALIKES) | st.text(max_size=4) | st.just("\0\udc80")
ints = st.integers(0, 2) | st.integers()
zones = st.sampled_from([None, timezone(timedelta(0)), timezone(timedelta(hours=-5), "E]ST"), ZoneInfo("Europe/Paris")])
BUILT_IN_SCALARS = [
    (type(None), st.none()),
    (bool, st.booleans()),
    (int, ints),
    (float, st.floats()),
    (str, texts),
    (bytes, st.binary(max_size=4)),
    (date, st.dates()),
    (time, st.times(timezones=zones)),
    (datetime, st.datetimes(timezones=zones)),
    (timedelta, st.timedeltas()),
    (Decimal, st.decimals().filter(lambda number: not number.is_snan())),
    (UUID, st.uuids()),
]
HASHABLE = [
    *BUILT_IN_SCALARS,
    *((cls, st.sampled_from(cls)) for cls in (Color, Level, Access, Planet)),
    (Literal["red", 1, b"hi", Level.HIGH], st.sampled_from(["red", 1, b"hi", Level.HIGH])),
    (Pair, st.builds(Pair, ints, texts)),
    (Point, st.builds(Point, ints)),
]


def generate_lists(values):
    return st.lists(values, max_size=3)


def generate_dicts(keys, values):
    return st.dictionaries(keys, values, max_size=3)


def union(members):
    return reduce(operator.or_, (cls for cls, _ in members)), st.one_of([values for _, values in members])


def list_collection_strategies(key, item):
    (k, keys), (t, items) = key, item
    factories = st.sampled_from([None, int, list])
    return [
        (list[t], generate_lists(items)),
        (tuple[t, ...], generate_lists(items).map(tuple)),
        (tuple[k, t], st.tuples(keys, items)),
        (deque[t], st.builds(deque, generate_lists(items), st.sampled_from([None, 3]))),
        (set[k], generate_lists(keys).map(set)),
        (frozenset[k], generate_lists(keys).map(frozenset)),
        (dict[k, t], generate_dicts(keys, items)),
        (dict[str, t], st.fixed_dictionaries({"$type": items, "$value": items})),
        (OrderedDict[k, t], generate_dicts(keys, items).map(OrderedDict)),
        (defaultdict[k, t], st.builds(defaultdict, factories, generate_dicts(keys, items))),
        (Counter[k], generate_dicts(keys, ints).map(Counter)),
        (Sequence[t], generate_lists(items) | generate_lists(items).map(tuple)),
        (Mapping[k, t], generate_dicts(keys, items) | generate_dicts(keys, items).map(OrderedDict)),
    ]


built_in_keys = st.one_of([values for _, values in BUILT_IN_SCALARS])
built_ins = st.recursive(
    built_in_keys | st.binary(max_size=4).map(bytearray),
    lambda items: st.one_of([values for _, values in list_collection_strategies((Any, built_in_keys), (Any, items))]),
    max_leaves=6,
)
key_types = st.lists(st.sampled_from(HASHABLE), min_size=1, max_size=2).map(union)
rows = st.fixed_dictionaries({"value": ints}, optional={"note": texts})


def generate_composite_types(types):
    collections = st.builds(list_collection_strategies, key_types, types).flatmap(st.sampled_from)
    boxes = types.map(lambda inner: (Box[inner[0]], st.builds(Box, inner[1])))
    return collections | boxes | st.lists(types | collections, min_size=2, max_size=4).map(union)


types = st.recursive(st.sampled_from([*HASHABLE, (Row, rows)]), generate_composite_types, max_leaves=5)
seeded = settings(derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck))


def round_trip_json(data):
    return loads(dumps(data).encode())


def check_round_trips(annotation, value):
    codec = get_codec(annotation)
    encoded = round_trip_json(codec.encode(value))
    assert describe_exactly(codec.decode(encoded)) == describe_exactly(value)
    assert describe_exactly(
        codec.decode_state(round_trip_json(codec.encode_state(value, {}, "field")))
    ) == describe_exactly(value)
    identity = codec.encode_identity(value)
    assert codec.encode_identity(codec.decode(round_trip_json(identity))) == identity
    definitions = {}
    schema = {**codec.build_schema(definitions), "components": {"schemas": definitions}}
    Draft202012Validator(round_trip_json(schema)).validate(encoded)


@seeded
@given(types, st.data())
def test_o16_typed_values_are_restored_exactly(typed, data):
    annotation, values = typed
    for value in data.draw(st.lists(values, min_size=1, max_size=3)):
        check_round_trips(annotation, value)


@seeded
@given(built_ins)
def test_o16_unannotated_values_are_restored_exactly(value):
    check_round_trips(Any, value)
    assert describe_exactly(get_codec(Any).decode(round_trip_json(to_json(value)))) == describe_exactly(value)


@seeded
@given(st.sampled_from(HASHABLE), st.sampled_from(HASHABLE), st.data())
def test_to_json_fits_the_type_of_its_value(key, item, data):
    annotation, values = data.draw(st.sampled_from(list_collection_strategies(key, item)))
    value = data.draw(values.filter(lambda value: not isinstance(value, defaultdict)))
    assert describe_exactly(
        get_codec(Box[annotation]).decode(round_trip_json(to_json(Box(value))))
    ) == describe_exactly(Box(value))


json_values = st.recursive(
    st.none() | st.booleans() | ints | st.floats(allow_nan=False) | texts,
    lambda inner: st.one_of(
        generate_lists(inner),
        generate_dicts(texts | st.sampled_from(["items", "maxlen", "default"]), inner),
        st.fixed_dictionaries(
            {"$type": st.sampled_from(["dict", "defaultdict", "deque", "set", "Point", 1]), "$value": inner}
        ),
    ),
    max_leaves=6,
)


@seeded
@given(types | st.just((Any, None)), st.lists(json_values, max_size=8))
def test_o9_any_json_is_read_or_refused_cleanly(typed, inputs):
    codec = get_codec(typed[0])
    for data in inputs:
        try:
            value = codec.decode(data)
        except CodecError as error:
            assert error.reason
        else:
            assert codec.encode(codec.decode(codec.encode(value))) == codec.encode(value)
