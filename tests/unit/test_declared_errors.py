import dataclasses
import json
import threading
from decimal import Decimal

import pytest

from perdure import http
from perdure._operations import declared_errors


class Declined(Exception):
    def __init__(self, order, *, amount):
        super().__init__(f"declined {order}")
        self.order = order
        self.amount = amount


class Slotted(Exception):
    __slots__ = ("code", "unset")

    def __init__(self, code):
        self.code = code


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


def catch_error(function):
    with pytest.raises(Exception) as info:
        function()
    return info.value


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError(("a", 1.5, b"\0", {1: {2}}, [None, float("inf")])), []),
        (Declined("o", amount=Decimal("1.10")), ["order", "amount"]),
        (Slotted(None), ["code"]),
        (Frozen(3), ["code"]),
        (FileNotFoundError(2, "gone", "a.txt"), ["errno", "strerror", "filename"]),
        (OSError("plain"), ["errno", "filename"]),
        (catch_error(lambda: b"\xff".decode()), ["encoding", "object", "start", "end", "reason"]),
        (catch_error(lambda: json.loads("{")), ["pos", "doc"]),
        (ExceptionGroup("many", [ValueError(1), KeyError("k")]), ["message", "exceptions"]),
        (http.OutcomeUnknown("lost", "no answer"), ["kind"]),
    ],
)
def test_an_error_is_restored_the_same(error, attributes):
    rebuilt = declared_errors.deserialize_error(
        json.loads(json.dumps(declared_errors.serialize_error(error), allow_nan=False))
    )
    assert (type(rebuilt), str(rebuilt), repr(rebuilt.args)) == (type(error), str(error), repr(error.args))
    for name in attributes:
        assert repr(getattr(rebuilt, name)) == repr(getattr(error, name))


def test_what_cannot_are_restored_is_not_recorded():
    class Local(Exception):
        pass

    cycle = []
    cycle.append(cycle)
    for error in [Local(), ValueError(threading.Lock()), ValueError(cycle)]:
        with pytest.raises(declared_errors.UnserializableError):
            declared_errors.serialize_error(error)
