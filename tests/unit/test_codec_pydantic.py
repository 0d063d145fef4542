"""pydantic models as values: validated on the wire, and restored exactly from state."""

import enum
import functools
import ipaddress
import math
import pathlib
import re
import subprocess
import sys
import threading
import uuid
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr

from perdure.codec import (
    CodecError,
    DroppedField,
    SchemaDefinitions,
    dumps,
    get_codec,
    loads,
    to_json,
    use_direction,
)


class Color(enum.Enum):
    RED = "red"


class Line(BaseModel):
    sku: str
    count: int = Field(default=1, gt=0)


class GiftLine(Line):
    message: str = ""


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")

    order_id: uuid.UUID = Field(alias="orderId", default_factory=uuid.uuid4)
    lines: list[Line] = []
    created: datetime | None = None
    total: Decimal = Decimal(0)
    _attempts: list[int] = PrivateAttr(default_factory=list)

    @functools.cached_property
    def line_count(self) -> int:
        return len(self.lines)


class Prefixed(BaseModel):
    name: Annotated[str, pydantic.AfterValidator(lambda name: f"x-{name}")]
    day: date = date(2030, 1, 31)


class Renamed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    size: int = Field(validation_alias="in", serialization_alias="out")

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.size


class Account(BaseModel):
    password: SecretStr
    url: pydantic.HttpUrl
    path: pathlib.Path
    address: ipaddress.IPv4Address
    pattern: re.Pattern[str]
    color: Color
    data: Any = None


class Page[T](BaseModel):
    items: list[T]


class Tree(BaseModel):
    children: list[Tree] = []
    payload: Any = None


class Cat(BaseModel):
    kind: Literal["cat"]
    age: int


class Dog(BaseModel):
    kind: Literal["dog"]
    age: int


@dataclass
class Envelope:
    line: Line
    renamed: Renamed | None = None


ACCOUNT = {
    "password": "hunter2",
    "url": "https://a.example",
    "path": "/a",
    "address": "10.0.0.1",
    "pattern": "a+",
    "color": "red",
}
COMPLETION = {
    "id": "c1",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Hi", "vendor": {"a": [1]}}, "finish_reason": "new"}
    ],
    "created": "not a number",
    "provider": "local",
}


def describe_exactly(value):
    """Returns every class, attribute and order in `value`, in comparable form."""
    if isinstance(value, BaseModel):
        parts = vars(value), value.model_extra, value.__pydantic_private__
        return type(value), value.model_fields_set, *map(describe_exactly, parts)
    if isinstance(value, dict):
        return type(value), [(key, describe_exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [*map(describe_exactly, value)]
    return type(value), value.get_secret_value() if isinstance(value, SecretStr) else repr(value)


def create_used_order():
    order = Order.model_validate_json('{"lines": [{"sku": "a"}], "created": "2030-01-31T09:30:00+01:00", "note": [1]}')
    order.lines.append(GiftLine(sku="b", message="Enjoy"))
    order._attempts.append(3)
    order.extra_model = Line(sku="c")
    assert order.line_count == 2
    del order.total
    return order


def create_reordered_line():
    line = Line(sku="a")
    del line.sku
    line.sku = "b"
    return line


def create_completion():
    completion = ChatCompletion.construct(**COMPLETION)
    completion._request_id = "req_1"
    return completion


EXACT_CASES = [
    (Order, create_used_order()),
    (Order, Order()),
    (Line, create_reordered_line()),
    (Line, Line.model_construct({"other"}, count="not a number")),
    (Line | None, GiftLine(sku="a")),
    (BaseModel, Page[list[Line | None]](items=[[Line(sku="a"), None]])),
    (Prefixed, Prefixed(name="a")),
    (Renamed, Renamed(**{"in": 2})),
    (Account, Account(**ACCOUNT, data={"$type": "a", "$value": (math.nan, b"\xff", Color.RED, {1})})),
    (Page[Line], Page[Line](items=[Line(sku="a")])),
    (Page, Page[int](items=[1])),
    (RootModel[int | None] | None, RootModel[int | None](None)),
    (list[Cat | Dog | dict], [Dog(kind="dog", age=1), {"kind": "cat", "age": 2}, Cat.model_construct(age=1)]),
    (Envelope, Envelope(GiftLine(sku="a"))),
    (Tree, Tree(children=[Tree(payload=[Tree(), Envelope(Line(sku="a"))])])),
    (ChatCompletion, create_completion()),
    (datetime, create_used_order().created),
]


@pytest.mark.parametrize(("annotation", "value"), EXACT_CASES)
def test_state_and_recorded_values_are_restored_exactly(annotation, value):
    codec = get_codec(annotation)
    for data in (codec.encode_state(value, {}, "field"), codec.encode_exact(value)):
        assert describe_exactly(codec.decode_state(loads(dumps(data)), strict=True)) == describe_exactly(value)


def test_state_is_readable():
    assert get_codec(Line).encode_state(Line(sku="a"), {}, "line") == {"sku": "a", "count": 1, "$unset": ["count"]}


def test_what_cannot_be_restored_is_refused():
    class Local(Line):
        pass

    class Slotted(Line):
        __slots__ = ("hidden",)

    locked, slotted, shared = Order(), Slotted(sku="a"), Line(sku="a")
    locked._attempts = threading.Lock()
    object.__setattr__(slotted, "hidden", 1)
    cyclic = Tree()
    cyclic.payload = cyclic
    deep = functools.reduce(lambda child, _: Tree(children=[child]), range(60), Tree(payload=object()))
    for annotation, value, message in [
        (Order, locked, r"field\._attempts: lock has no JSON form"),
        (Line, Local(sku="a"), "Local could not be found again by its name"),
        (Slotted, slotted, r"field\.hidden: .* would be lost"),
        (Order, Order(lines=[shared, shared]), r"field\.lines\[\d\]: this Line is also held"),
        (Tree, cyclic, "also held"),
        (Tree, deep, "object has no JSON form"),
        (Any, shared, "cannot be kept without an annotation"),
    ]:
        with pytest.raises(CodecError, match=message):
            get_codec(annotation).encode_state(value, {}, "field")
    with pytest.raises(CodecError, match="contains itself"):
        get_codec(Tree).encode_exact(cyclic)
    assert len(get_codec(Order).encode_exact(Order(lines=[shared, shared]))["lines"]) == 2


def test_state_follows_changes_to_the_class():
    restored = get_codec(Order).decode_state({"total": "1.5"}, strict=True)
    assert (restored.model_fields_set, restored.lines, restored._attempts) == ({"total"}, [], [])
    with pytest.raises(DroppedField):
        get_codec(Line).decode_state({"sku": "a", "removed": 1}, strict=True)
    assert get_codec(Line).decode_state({"sku": "a", "removed": 1}) == Line(sku="a")
    for data, message in [({}, "sku: this field of Line is missing"), ({"sku": 1}, "sku: expected str")]:
        with pytest.raises(CodecError, match=message):
            get_codec(Line).decode_state(data)


def test_input_is_validated_once_and_errors_have_a_path():
    assert get_codec(Prefixed).decode({"name": "a"}).name == "x-a"
    with pytest.raises(CodecError, match=r"^\[0\]\.lines\[1\]\.count: Input should be greater than 0$"):
        get_codec(list[Order]).decode([{"lines": [{"sku": "a"}, {"sku": "b", "count": 0}]}])
    with pytest.raises(CodecError) as raised:
        get_codec(Account).decode(ACCOUNT | {"password": ["hunter2"]})
    assert "hunter2" not in str(raised.value)


def test_a_caller_cannot_use_the_state_form_to_skip_validation():
    forged = {"sku": "a", "count": -1, "$untyped": ["count"], "$class": f"{__name__}:GiftLine"}
    for data in (forged, {"$type": "Line", "$value": forged}):
        with pytest.raises(CodecError, match="greater than 0"):
            get_codec(Line).decode(data)


def test_a_union_selects_the_model_that_validates():
    codec = get_codec(Cat | Dog | None)
    assert codec.decode({"kind": "dog", "age": 1, "unknown": 0}) == Dog(kind="dog", age=1)
    assert codec.encode(Cat(kind="cat", age=1)) == {"kind": "cat", "age": 1}
    with pytest.raises(CodecError, match="age: Input should be a valid integer"):
        codec.decode({"kind": "dog", "age": "old"})
    assert type(get_codec(Line | GiftLine).decode({"sku": "a", "message": "b"})) is GiftLine


@pytest.mark.parametrize(
    "value",
    [
        Line(sku="a"),
        Order(lines=[Line(sku="a")], created=datetime(2030, 1, 31, tzinfo=UTC), note={"$type": "a", "$value": 1}),
        Renamed(**{"in": 2}),
        Account(**ACCOUNT),
        Page[Line](items=[Line(sku="a")]),
        RootModel[list[int]]([1]),
    ],
)
def test_a_model_arrives_as_an_argument_unchanged(value):
    codec = get_codec(type(value))
    for data in (to_json(value), codec.encode_argument(value), codec.encode_identity(value)):
        assert codec.decode(loads(dumps(data))) == value
    assert get_codec(Line).decode(to_json(Line(sku="a"))).model_fields_set == {"sku"}


def test_an_argument_that_validation_would_change_is_refused():
    with pytest.raises(CodecError, match="would not arrive as it is"):
        to_json(Prefixed(name="a"))
    with pytest.raises(CodecError, match="got its subclass GiftLine"):
        get_codec(Line).encode_argument(GiftLine(sku="a"))
    codec = get_codec(Prefixed)
    data = codec.encode_argument({"name": "a", "day": date(2031, 2, 3)})
    assert codec.decode(data) == Prefixed(name="a", day=date(2031, 2, 3))


def test_a_result_is_pydantics_json_and_is_not_changed_by_its_receiver():
    assert get_codec(Line).encode(GiftLine(sku="a", message="private")) == {"sku": "a", "count": 1}
    assert get_codec(Account).encode(Account(**ACCOUNT))["password"] == "**********"
    assert get_codec(Renamed).encode(Renamed(**{"in": 2})) == {"out": 2, "double": 4}
    for value in (Page[Prefixed](items=[Prefixed(name="a")]), Renamed(**{"in": 2}), Order(note=1)):
        codec = get_codec(type(value))
        assert codec.decode_result(codec.encode(value)) == value
    codec = get_codec(ChatCompletion)
    assert codec.decode_result(data := codec.encode(create_completion())).model_dump(warnings=False) == data
    assert get_codec(GiftLine).decode_result({"sku": "a"}) == GiftLine(sku="a")


@pytest.mark.parametrize(("number", "text"), [(math.inf, "Infinity"), (-math.inf, "-Infinity"), (math.nan, "NaN")])
def test_a_float_that_is_not_finite_does_not_become_null(number, text):
    class Measurement(BaseModel):
        optional: float | None
        strict: float = Field(strict=True)
        samples: list[float]

    codec = get_codec(Measurement)
    data = codec.encode(value := Measurement(optional=number, strict=number, samples=[number]))
    assert data == {"optional": text, "strict": text, "samples": [text]}
    assert repr(codec.decode_result(data)) == repr(value)


def test_schemas_describe_each_direction_and_keep_equal_names_apart():
    definitions = SchemaDefinitions()
    other_line = pydantic.create_model("Line", text=(str, ...))
    schemas = []
    for annotation, direction in [(Renamed, "input"), (Renamed, "output"), (Envelope, "input"), (other_line, "input")]:
        with use_direction(definitions, direction):
            schemas.append(get_codec(annotation).build_schema(definitions))
    components = {"components": {"schemas": loads(dumps(definitions))}}
    samples = [{"in": 1}, {"out": 1, "double": 2}, {"line": {"sku": "a"}, "renamed": {"in": 1}}, {"text": "a"}]
    for index, schema in enumerate(schemas):
        validator = jsonschema.Draft202012Validator(schema | components)
        assert [validator.is_valid(sample) for sample in samples] == [each == index for each in range(4)]
    assert definitions["Line"]["properties"]["count"]["exclusiveMinimum"] == 0


def test_the_sdk_does_not_import_pydantic():
    code = "import sys, perdure.component, perdure_host.api.host; perdure.codec.get_codec(list[perdure.Principal])"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert not any('pydantic' in name for name in sys.modules)"], check=True
    )
