import asyncio
import json
from dataclasses import dataclass
from typing import Annotated

import pytest

from perdure import DefinitionError, Effect, Private, durable
from perdure._operations.signature import Signature


@dataclass
class Login:
    user: str
    password: Private[str]


def encode(function, *args, **kwargs):
    signature = Signature(function)
    return [json.loads(text or "{}") for text in signature.encode_arguments(signature.bind_arguments(args, kwargs))]


def test_natively_an_operation_is_its_function():
    @durable(Effect.READ_LOCAL)
    async def double(number: int) -> int:
        return number * 2

    assert asyncio.run(double(2)) == 4


def test_a_request_is_the_same_however_the_arguments_are_passed():
    def method(self, a: int, b: str, c: int = 0) -> None: ...

    assert encode(method, None, 1, "x") == encode(method, None, b="x", a=1) == [{"a": 1, "b": "x"}, {}]


def test_variadic_arguments_are_in_the_request():
    def function(*numbers: int, **labels: str) -> None: ...

    assert encode(function, 1, 2, a="x") == [{"numbers": [1, 2], "labels": {"a": "x"}}, {}]


def test_an_argument_with_a_private_part_is_private():
    def function(a: int, b: Private[str], c: Annotated[str, Private] | None, d: list[Login]) -> None: ...

    stored, private = encode(function, 1, "b", "c", [Login("u", "p")])
    assert (list(stored), list(private)) == (["a"], ["b", "c", "d"])


def test_a_bad_private_argument_is_not_quoted():
    def function(pin: Private[int]) -> None: ...

    with pytest.raises(TypeError, match="pin") as info:
        encode(function, "hunter2")
    assert "hunter2" not in str(info.value)


def untyped(value) -> None: ...
def no_result(value: int): ...
def unsupported(value: asyncio.Lock) -> None: ...
def unresolved(value: "Missing") -> None: ...  # noqa: F821
def private_result() -> Private[str]: ...


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (untyped, "parameter value needs a type annotation"),
        (no_result, "the result needs a type annotation"),
        (unsupported, "parameter value cannot be recorded"),
        (unresolved, "Missing"),
        (private_result, "cannot be Private"),
    ],
)
def test_a_bad_annotation_is_refused_with_its_location(function, problem):
    with pytest.raises(DefinitionError, match=problem) as info:
        Signature(function)
    assert (info.value.file, info.value.line) == (__file__, function.__code__.co_firstlineno)


def test_a_misused_decorator_is_refused():
    def generator():
        yield

    with pytest.raises(DefinitionError, match="needs an effect"):
        durable(untyped)
    with pytest.raises(DefinitionError, match="generator"):
        durable(Effect.READ_LOCAL)(generator)
    with pytest.raises(DefinitionError, match="tuple of exception classes"):
        durable(Effect.READ_LOCAL, errors=KeyError)(untyped)
