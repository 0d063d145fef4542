"""Methods that run on a schedule. The host parses the expressions, and keeps the timers."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from perdure.definitions.signature import REQUIRED, InvalidDefinition, Signature
from perdure.errors import DefinitionError


class Schedule(NamedTuple):
    expression: str
    timezone: str
    file: str
    line: int


#: Every schedule that this process has declared, which a build validates.
declared_schedules: list[Schedule] = []


def cron[Function: Callable[..., Any]](expression: str, /, *, timezone: str = "UTC") -> Callable[[Function], Function]:
    """Invoke a method on a schedule, for each agent of its type. The method has no required parameter.

    Args:
        expression: The five fields of a crontab line, such as "0 2 * * *". A sixth, leading field is the second.
        timezone: The IANA name of the time zone in which the expression is evaluated.
    """
    caller = sys._getframe(1)
    location = caller.f_code.co_filename, caller.f_lineno
    if not (isinstance(expression, str) and isinstance(timezone, str)):
        raise DefinitionError('@cron takes strings, as in @cron("0 2 * * *", timezone="Europe/Berlin")', *location)

    def add_schedule(method: Function) -> Function:
        if isinstance(method, staticmethod | classmethod | property) or not inspect.isfunction(inspect.unwrap(method)):
            raise DefinitionError(f"@cron decorates a method of an agent, not {method!r}", *location)
        owner_name = method.__qualname__.rpartition(".")[0]
        if method.__name__.startswith("_") or not owner_name or owner_name.endswith("<locals>"):
            raise DefinitionError(f"@cron decorates a public method of an agent, not {method.__qualname__}", *location)
        declared_schedules.append(schedule := Schedule(expression, timezone, *location))
        vars(method)["__perdure_cron__"] = (schedule, *getattr(method, "__perdure_cron__", ()))
        return method

    return add_schedule


def resolve_schedules(name: str, method: object, signature: Signature) -> tuple[Schedule, ...]:
    """Return the schedules of `method`. Raise InvalidDefinition if a schedule cannot invoke it."""
    schedules: tuple[Schedule, ...] = getattr(method, "__perdure_cron__", ())
    if schedules and hasattr(method, "__perdure_query__"):
        raise InvalidDefinition(f"{name} is a query, which has no effect; remove @query or @cron")
    for parameter in signature.parameters.values() if schedules else ():
        if parameter.default is REQUIRED:
            raise InvalidDefinition(f"@cron invokes {name} with no arguments; give {parameter.name!r} a default")
    return schedules
