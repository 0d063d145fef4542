"""The `@activity` decorator. In a guest it replaces the function by a host call, and elsewhere it only registers it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

from perdure._activities import calls
from perdure._introspection.code import is_app_code, is_async_function
from perdure._operations.attempts import check_exception_classes, check_retry_options
from perdure._operations.durable import Effect
from perdure._operations.signature import Signature, create_definition_error
from perdure._runtime import bindings, secret_tags
from perdure._runtime.durations import Duration, parse_duration
from perdure.errors import DefinitionError
from perdure.retry import Policy, encode_rule

_DECORATOR = "@activity"


@dataclass(frozen=True, eq=False)
class Activity:
    function: Callable[..., Any]
    name: str
    retry: Policy | None
    retry_on: tuple[type[Exception], ...]
    timeout_seconds: float
    errors: tuple[type[Exception], ...]
    effect: Effect

    @functools.cached_property
    def signature(self) -> Signature:
        """Resolve the signature lazily, since annotations may contain forward references."""
        return Signature(self.function, _DECORATOR)

    @functools.cached_property
    def _parameters(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def start_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        """Start the host call, and return its handle. Raise TypeError if the arguments do not fit the signature."""
        signature, private = self.signature, ""
        if kwargs or len(args) not in signature.positional_counts or (stored := signature.encode_plain(args)) is None:
            try:
                arguments = self._parameters.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{self.function.__name__}(): {error}") from None
            stored, private = signature.encode_arguments(arguments, exact=True)
        if secret_tags.has_build_tag(stored) or secret_tags.has_build_tag(private):
            raise TypeError(
                f"an argument of {self.name} holds a placeholder from secret(), which only an agent's requests can "
                "use; an activity reads its credentials from the host's environment"
            )
        return calls.start_activity(self.name, self.effect.name, stored, private)

    def decode_outcome(self, outcome: calls.Outcome) -> Any:
        return calls.decode_outcome(outcome, self.signature.result)


#: The activities that this process has defined, by module and name.
activities: dict[tuple[str, str], Activity] = {}


def find_activity(function: object) -> Activity | None:
    """Return the activity that `@activity` made of `function`, if any."""
    found: Activity | None = getattr(function, "__dict__", {}).get("__perdure_activity__")
    # `functools.wraps` copies the attribute to an outer wrapper, whose own code `start` would bypass.
    if found and bindings.IS_WASM_GUEST and getattr(function, "__wrapped__", None) is not found.function:
        raise TypeError(f"start() cannot run the decorator above @activity on {found.name}; put it below @activity")
    return found


def validate_activities() -> None:
    """Raise DefinitionError for an activity with an invalid signature, or with the name of another."""
    modules_by_name: dict[str, str] = {}
    for (module, name), declared in activities.items():
        _ = declared.signature
        if modules_by_name.setdefault(name, module) != module:
            reason = f"the module {modules_by_name[name]} also has an activity named {name!r}; give one a name= option"
            raise create_definition_error(declared.function, reason, _DECORATOR)


def describe_activities() -> list[dict[str, Any]]:
    """Return the manifest's list of activities."""
    return [
        {
            "name": name,
            "module": module,
            "timeout": declared.timeout_seconds,
            "retry": declared.retry and encode_rule(declared.retry, None, 0),
        }
        for (module, name), declared in activities.items()
    ]


def _validate_activity(declared: Activity) -> None:
    """Raise ValueError for an invalid function or option."""
    function = declared.function
    if function.__qualname__ != function.__name__ or not function.__name__.isidentifier():
        raise ValueError("an activity must be a function at the top level of its module")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError("a generator has no single outcome: return a list")
    if not isinstance(declared.effect, Effect):
        raise ValueError("effect must be a member of Effect, as in effect=Effect.READ_REMOTE")
    if not (isinstance(declared.name, str) and declared.name and declared.name.isprintable()):
        raise ValueError("name must be printable text")
    if not declared.timeout_seconds:
        raise ValueError("timeout must be greater than 0")
    check_retry_options(declared.retry, declared.retry_on)
    check_exception_classes("errors", declared.errors)
    if bindings.IS_WASM_GUEST:
        if not is_app_code(inspect.unwrap(function)):
            raise ValueError("an installed package cannot define an activity, since a revision stores only the app")
        if (function.__module__, declared.name) in activities:
            raise ValueError(f"its module already has an activity named {declared.name!r}")


def _create_stub(declared: Activity) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return declared.decode_outcome(calls.wait_for_outcome(declared.start_call(args, kwargs)))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return declared.decode_outcome(await calls.await_outcome(declared.start_call(args, kwargs)))

    return functools.wraps(declared.function)(call_async if is_async_function(declared.function) else call)


@overload
def activity[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def activity[F: Callable[..., Any]](
    *,
    retry: Policy | None = None,
    retry_on: tuple[type[Exception], ...] = (Exception,),
    timeout: Duration = "10m",
    errors: tuple[type[Exception], ...] = (),
    effect: Effect = Effect.WRITE_REMOTE,
    name: str | None = None,
) -> Callable[[F], F]: ...
def activity(
    function: Callable[..., Any] | None = None,
    /,
    *,
    retry: Policy | None = None,
    retry_on: tuple[type[Exception], ...] = (Exception,),
    timeout: Duration = "10m",
    errors: tuple[type[Exception], ...] = (),
    effect: Effect = Effect.WRITE_REMOTE,
    name: str | None = None,
) -> object:
    """Make a top-level function an activity, which the host runs on native CPython, outside the sandbox.

    An agent's call of it is recorded, and replay never runs it again. Outside an agent it is the plain function.

    Args:
        retry: The policy for failed attempts. By default an exception or a timeout is not retried.
        retry_on: The exceptions that `retry` applies to. A timeout counts as TimeoutError.
        timeout: The limit of each attempt, after which its process is killed.
        errors: The exceptions that reach the agent as themselves. Any other is raised as ActivityError.
        effect: The effect class in the oplog.
        name: Identifies the activity in the oplog. By default it is the function's name.
    """

    def declare_activity(function: Callable[..., Any]) -> Callable[..., Any]:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise DefinitionError(f"@activity decorates a function, and takes options by name, not {function!r}")
        try:
            stored_name = function.__name__ if name is None else name
            declared = Activity(function, stored_name, retry, retry_on, parse_duration(timeout), errors, effect)
            _validate_activity(declared)
        except ValueError as error:
            raise create_definition_error(function, str(error), _DECORATOR) from None
        activities[function.__module__, declared.name] = declared
        decorated = _create_stub(declared) if bindings.IS_WASM_GUEST else function
        vars(decorated)["__perdure_activity__"] = declared
        return decorated

    return declare_activity if function is None else declare_activity(function)
