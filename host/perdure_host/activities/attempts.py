"""One attempt of an activity: its input and outcome, and how the function is called. Workers import this module."""

import inspect
import os
import traceback
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure._operations.attempts import is_retryable
from perdure._operations.declared_errors import UnserializableError, get_class_path, serialize_error
from perdure._runtime.redaction import redact_credentials
from perdure.codec import CodecError, dumps, loads

if TYPE_CHECKING:
    from perdure._activities.declaration import Activity

_MAX_TEXT_LENGTH = 64 << 10
_OWN_PREFIX = os.path.dirname(__file__) + os.sep


class AttemptRequest(NamedTuple):
    name: str
    #: JSON objects of the arguments by name. `private_arguments` may be empty.
    arguments: str
    private_arguments: str
    agent_id: str
    principal: str
    idempotency_key: str
    max_result_bytes: int


class AttemptFailure(NamedTuple):
    """All fields but the last are those of the WIT's `failure`."""

    code: str
    kind: str
    message: str
    traceback: str = ""
    declared: str | None = None
    #: Whether the activity's retry policy applies.
    is_retryable: bool = False


#: The result's JSON, the size in bytes of a result that is over the limit, or a failure.
type AttemptOutcome = str | int | AttemptFailure


def _sanitize_text(text: str) -> str:
    if len(text) > _MAX_TEXT_LENGTH:
        half = _MAX_TEXT_LENGTH // 2
        text = f"{text[:half]}... ({len(text) - 2 * half:,} more characters) ...{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def describe_exception(error: BaseException, source_directory: str, *, is_retryable: bool) -> AttemptFailure:
    """Returns the failure for `error`. Paths in its traceback are relative to `source_directory`."""
    report = traceback.TracebackException.from_exception(error)
    frames = report.stack
    first_own_index = next((i for i, frame in enumerate(frames) if frame.filename.startswith(source_directory)), 0)
    frames[:] = [frame for frame in frames[first_own_index:] if not frame.filename.startswith(_OWN_PREFIX)]
    text = "".join(report.format()).replace(f'File "{source_directory}{os.sep}', 'File "')
    return AttemptFailure(
        "exception", type(error).__name__, _sanitize_text(str(report)), _sanitize_text(text), None, is_retryable
    )


def _measure_text(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _describe_raised_error(
    activity: Activity, error: BaseException, request: AttemptRequest, source_directory: str
) -> AttemptOutcome:
    declared_class = next((cls for cls in type(error).__mro__ if cls in activity.errors), None)
    failure = describe_exception(
        error, source_directory, is_retryable=is_retryable(error, activity.retry_on, activity.errors)
    )
    if declared_class is None:
        return failure
    try:
        # The exception's class survives, but no credential that its text quotes reaches the oplog.
        declared = dumps(_redact_strings(serialize_error(error)) | {"base": get_class_path(declared_class)})
    except UnserializableError, CodecError:
        return failure
    size = _measure_text(declared)
    return size if size > request.max_result_bytes else failure._replace(declared=declared)


def _redact_strings(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _redact_strings(item) for key, item in data.items()}
    if isinstance(data, list):
        return [_redact_strings(item) for item in data]
    return redact_credentials(data) if isinstance(data, str) else data


def run_attempt(
    activity: Activity,
    function: Callable[..., Any],
    request: AttemptRequest,
    source_directory: str,
    run_coroutine: Callable[[Coroutine[Any, Any, Any]], Any],
) -> AttemptOutcome:
    """Calls `function` with the arguments of `request`. `activity` gives their types and the declared errors."""
    try:
        signature, arguments = activity.signature, loads(request.arguments)
        if request.private_arguments:
            arguments |= loads(request.private_arguments)
        args, kwargs = signature.decode_arguments(arguments)
    except Exception as error:
        return describe_exception(error, source_directory, is_retryable=False)
    try:
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = run_coroutine(result)
    except BaseException as error:
        return _describe_raised_error(activity, error, request, source_directory)
    try:
        text = dumps(signature.result.encode_exact(result))
    except CodecError as error:
        message = f"{activity.name} returned a value that does not fit its annotation: {error.prepend_name('result')}"
        return AttemptFailure("exception", "TypeError", _sanitize_text(message))
    size = _measure_text(text)
    return size if size > request.max_result_bytes else text
