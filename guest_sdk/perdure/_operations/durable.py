"""Custom durable operations: a function whose outcome is recorded, and whose body replay skips.

The caller must not be able to observe whether the body ran. So it always gets the value decoded from the recorded
outcome, and the body runs with the caller's event loop paused. If the body changed state that the outcome cannot
record, no outcome is stored: replay runs the body again, against its recorded host calls.
"""

import asyncio
import contextlib
import enum
import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, cast

from perdure._activities.started import run_and_join
from perdure._introspection.code import is_async_function
from perdure._operations import declared_errors
from perdure._operations.attempts import RetryOptions, check_retry_options
from perdure._operations.mutation_guard import IMMUTABLE_TYPES, create_guard
from perdure._operations.signature import Signature, create_definition_error
from perdure._patches import entropy, identity_hash, process_state
from perdure._runtime import bindings, event_loop, host_calls, secret_tags
from perdure._runtime.redaction import redact_credentials
from perdure._runtime.stored_names import pin_module_name
from perdure.codec import CodecError, dumps, loads
from perdure.errors import DefinitionError, ReadOnlyError
from perdure.retry import Policy, encode_rule

# The prefix of an outcome that is a long unescaped str, since escaping and parsing it would take longer than storing
# it.
_RAW_TEXT_PREFIX = "text:"
# JSON up to this length cannot exceed the standard parser's limits on int digits and nesting depth.
_MAX_SHORT_LENGTH = 1024
_scan_json: Callable[[str, int], tuple[Any, int]] = vars(json.JSONDecoder())["scan_once"]


@pin_module_name("perdure._durable")
class Effect(enum.Enum):
    """The kind of effect of an operation. Snapshot hooks cannot write, and remote writes are committed at once."""

    READ_LOCAL = "read-local"
    READ_REMOTE = "read-remote"
    WRITE_LOCAL = "write-local"
    WRITE_REMOTE = "write-remote"


@pin_module_name("perdure._durable")
class OperationError(RuntimeError):
    """An operation was abandoned because a change or result of its body cannot be recorded."""


class _Operation:
    def __init__(
        self, function: Callable[..., Any], effect: Effect, errors: tuple[type[Exception], ...], name: str
    ) -> None:
        self.function = function
        self.errors = errors
        self.name = name
        self.effect = bindings.operations.Effect[effect.name]

    @functools.cached_property
    def signature(self) -> Signature:
        """Resolve the signature lazily, since annotations may contain forward references."""
        return Signature(self.function)

    def call(self, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run or replay the operation. This is the hot path of replay, so the common case makes few calls."""
        signature = self.signature
        bound_arguments, private = None, ""
        if kwargs or (request := signature.encode_plain(args)) is None:
            bound_arguments = signature.bind_arguments(args, kwargs)
            request, private = signature.encode_arguments(bound_arguments)
        if private or len(request) > _MAX_SHORT_LENGTH:
            self._check_size("request", request + private)
        try:
            if private or "~" in request:
                recorded = bindings.operations.begin(
                    self.name, self.effect, *map(secret_tags.strip_tags, (request, private))
                )
            else:
                recorded = bindings.operations.begin(self.name, self.effect, request, private)
        except bindings.Err as host_error:
            raise ReadOnlyError(host_error.value) from None
        host_calls.blocking_call_count += 1
        text = self._run_body(body, args, kwargs, bound_arguments, (request, private)) if recorded is None else recorded
        if text[0] == "{" and secret_tags.PREFIX in text:
            text = secret_tags.decode_placeholders(text)
        if len(text) <= _MAX_SHORT_LENGTH:
            outcome = _scan_json(text, 0)[0]
        else:
            outcome = {"result": text[len(_RAW_TEXT_PREFIX) :]} if text.startswith(_RAW_TEXT_PREFIX) else loads(text)
        if recorded is not None and len(outcome) > 1:
            entropy.apply_changes(outcome)
        if "error" in outcome:
            raise declared_errors.deserialize_error(outcome["error"])
        result = outcome["result"]
        return (
            result
            if type(result) in signature.plain_result_types
            else signature.result.decode_state(result, strict=True)
        )

    async def call_async(self, retries: RetryOptions | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        expired: list[asyncio.TimerHandle] = []
        loop, task = event_loop.get_running_loop(), asyncio.current_task()
        timeout = None if loop is None or task is None else loop.find_earliest_timeout(task)

        async def run_with_timeout(function: Callable[[], Any]) -> Any:
            # The caller's loop is paused, so the body's loop enforces the caller's timeout.
            def cancel_body(timer: asyncio.TimerHandle, body: Any) -> None:
                expired.append(timer)
                body.cancel()

            if timeout is not None:
                asyncio.get_running_loop().call_at(timeout.when(), cancel_body, timeout, asyncio.current_task())
            result = function()
            return await result if inspect.isawaitable(result) else result

        def run_attempt() -> Any:
            return event_loop.run_coroutine(run_with_timeout(lambda: self.function(*args, **kwargs)))

        def sleep(seconds: float) -> None:
            event_loop.run_coroutine(run_with_timeout(lambda: asyncio.sleep(seconds)))

        def run_body(*_: Any, **__: Any) -> Any:
            return retries.run_attempts(run_attempt, sleep) if retries else run_attempt()

        try:
            return self.call(run_body, args, kwargs)
        except asyncio.CancelledError:
            if not expired:
                raise
        expired[0]._run()
        expired[0].cancel()
        return await asyncio.get_running_loop().create_future()  # Wait for the timeout's cancellation.

    def _run_body(
        self,
        body: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        bound_arguments: dict[str, Any] | None,
        request: tuple[str, str],
    ) -> str:
        """Run the body, close the operation, and return the outcome. `bound_arguments` is None if all are immutable."""
        process_change_count = process_state.change_count
        process_state.running_body_count += 1
        try:
            receiver = args[0] if self.signature.is_method and args else None
            guard = create_guard(self.function, receiver, bound_arguments)
            loop = event_loop.get_running_loop()
            activity = loop and loop.get_activity_counts()
            checkpoint = entropy.Checkpoint()
            if loop is None:
                outcome = self._capture_outcome(body, args, kwargs)
            else:
                with event_loop.pause_loop():
                    outcome = self._capture_outcome(body, args, kwargs)

            if changed := guard.find_forbidden_change():
                raise self._create_mutation_error(f"changed {changed}")
            if bound_arguments and self._have_arguments_changed(bound_arguments, receiver, request):
                raise self._create_mutation_error("changed its arguments")
            if loop is not None and activity != loop.get_activity_counts():
                raise self._create_mutation_error("started, woke or cancelled a task outside itself")
            side_effect = guard.find_side_effect()
            if identity_hash.assigned_count != checkpoint.assigned_count and identity_hash.list_numbered_since(
                checkpoint.assigned_count
            ):
                side_effect = side_effect or "the hash of an object that outlives it"
            recorded = _encode_outcome(outcome | checkpoint.get_changes())
            if len(recorded) > bindings.MAX_TEXT_BYTES // 4:
                self._check_size("outcome", recorded)
        except BaseException as error:
            # Any other message may quote a private argument.
            bindings.operations.abandon(str(error) if type(error) is OperationError else type(error).__name__)
            raise
        finally:
            process_state.running_body_count -= 1
        if process_state.change_count != process_change_count:
            side_effect = "cookies, the environment, the working directory or an open file"
        try:
            if side_effect is None:
                bindings.operations.end(recorded)
            else:
                bindings.operations.end_for_replay(f"the body changed {side_effect}")
        except bindings.Err as host_error:
            raise OperationError(f"{self.name}: {host_error.value}") from None
        return recorded

    def _capture_outcome(
        self, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        try:
            result = run_and_join(body, *args, **kwargs)
        except self.errors as error:
            try:
                # A message that quotes a credential stays out of the oplog.
                if redact_credentials(message := str(error)) == message:
                    return {"error": declared_errors.serialize_error(error)}
            except declared_errors.UnserializableError:
                pass
            raise  # As for an undeclared error, replay reproduces it by running the body again.
        try:
            return {"result": self.signature.result.encode_exact(result)}
        except CodecError as error:
            raise OperationError(f"{self.name} returned a bad value: {error.prepend_name('result')}") from None

    def _have_arguments_changed(
        self, bound_arguments: dict[str, Any], receiver: object, request: tuple[str, str]
    ) -> bool:
        for value in bound_arguments.values():
            if type(value) not in IMMUTABLE_TYPES and value is not receiver:
                try:
                    return self.signature.encode_arguments(bound_arguments) != request
                except TypeError:
                    return True
        return False

    def _create_mutation_error(self, change: str) -> OperationError:
        return OperationError(
            f"the body of {self.name} {change}. Replay skips the body, so the change would be lost: "
            "return a value, and make the change in the caller"
        )

    def _check_size(self, description: str, text: str) -> None:
        try:
            bindings.prepare_payload(text, f"the {description} of {self.name}")
        except ValueError as error:
            raise OperationError(str(error)) from None


def _encode_outcome(outcome: dict[str, Any]) -> str:
    result = outcome.get("result")
    if (
        type(result) is str
        and len(result) > _MAX_SHORT_LENGTH
        and len(outcome) == 1
        and not secret_tags.has_build_tag(result)
    ):
        with contextlib.suppress(UnicodeEncodeError):  # Only JSON can carry a lone surrogate to the host.
            if result.isascii() or result.encode():
                return _RAW_TEXT_PREFIX + result
    text = dumps(outcome)
    return secret_tags.encode_placeholders(text) if secret_tags.PREFIX in text else text


_unvalidated_operations: list[_Operation] | None = []


def validate_operations() -> None:
    """Validate the signatures of the operations defined so far. Later ones are validated on their first call."""
    global _unvalidated_operations
    operations, _unvalidated_operations = _unvalidated_operations or [], None
    for operation in operations:
        _ = operation.signature


def durable[F: Callable[..., Any]](
    effect: Effect,
    *,
    errors: tuple[type[Exception], ...] = (),
    name: str | None = None,
    retry: Policy | None = None,
    retry_on: tuple[type[Exception], ...] = (Exception,),
) -> Callable[[F], F]:
    """Make a function or method a custom durable operation.

    Its result, or an exception of a type in `errors`, is recorded, and replay returns that outcome without running the
    body. `name` identifies the operation in the oplog, and defaults to the function's qualified name.

    With `retry`, the body runs again after an exception of a type in `retry_on`. The same request has the same
    idempotency key in every attempt.
    """
    if not isinstance(effect, Effect):
        caller = inspect.stack(0)[1]
        message = "@durable needs an effect, as in @durable(Effect.WRITE_REMOTE)"
        raise DefinitionError(message, caller.filename, caller.lineno)

    def decorate_function(function: F) -> F:
        if isinstance(function, staticmethod | classmethod):
            return cast(F, type(function)(decorate_function(function.__func__)))
        if not inspect.isfunction(inspect.unwrap(function)):
            raise DefinitionError(f"@durable goes on a function or method, not on {function!r}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise create_definition_error(function, "a generator has no single outcome: return a list")
        if not isinstance(errors, tuple) or not all(
            isinstance(error_class, type) and issubclass(error_class, Exception) for error_class in errors
        ):
            raise create_definition_error(
                function, "errors must be a tuple of exception classes, as in errors=(NotFound,)"
            )
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise create_definition_error(function, "name must be printable text")
        try:
            check_retry_options(retry, retry_on)
        except ValueError as error:
            raise create_definition_error(function, str(error)) from None
        if not bindings.IS_WASM_GUEST:
            return function
        retries = None if retry is None else RetryOptions(encode_rule(retry, None, 0), retry_on, errors)
        operation = _Operation(function, effect, errors, name or function.__qualname__)
        if _unvalidated_operations is not None:
            _unvalidated_operations.append(operation)

        def run_attempts(*args: Any, **kwargs: Any) -> Any:
            assert retries
            return retries.run_attempts(lambda: function(*args, **kwargs), host_calls.sleep)

        body = run_attempts if retries else function

        def call(*args: Any, **kwargs: Any) -> Any:
            return operation.call(body, args, kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await operation.call_async(retries, args, kwargs)

        return cast(F, functools.wraps(function)(call_async if is_async_function(function) else call))

    return decorate_function
