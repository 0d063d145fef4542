"""Runs the body of a custom operation again after an exception. All attempts are part of the one operation.

The host evaluates the policy and records each decision, so replay of an unfinished body repeats the same attempts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure._activities.started import run_and_join
from perdure._runtime import bindings
from perdure.errors import ReadOnlyError
from perdure.retry import Policy

# History that was written before the operation had a policy lacks this marker, and replays as a single attempt.
_PATCH_NAME = "@durable(retry)"


def check_exception_classes(option: str, classes: object) -> None:
    if not (
        isinstance(classes, tuple) and all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes)
    ):
        raise ValueError(f"{option} must be a tuple of exception classes, as in {option}=(ConnectionError,)")


def check_retry_options(retry: object, retry_on: object) -> None:
    if not isinstance(retry, Policy | None):
        raise ValueError('retry must be a policy, as in retry=retry.exponential("1s").max_retries(5)')
    check_exception_classes("retry_on", retry_on)


def is_retryable(
    error: BaseException, retry_on: tuple[type[Exception], ...], errors: tuple[type[Exception], ...]
) -> bool:
    """Return whether `retry_on` covers `error`. A declared error is an answer, so `Exception` does not cover it."""
    return any(isinstance(error, cls) for cls in retry_on if not (cls is Exception and isinstance(error, errors)))


def _get_retry_headers(error: Exception) -> list[tuple[str, str]]:
    """Return the Retry-After and Date headers of the response that an HTTP library's exception carries."""
    for source in getattr(error, "response", None), error:
        if callable(list_items := getattr(getattr(source, "headers", None), "items", None)):
            pairs = [(str(name).lower(), str(value)) for name, value in list_items()]
            return [(name, value) for name, value in pairs if name in ("retry-after", "date") and value.isascii()]
    return list(getattr(error, "_retry_headers", ()))


@dataclass(frozen=True)
class RetryOptions:
    #: The JSON of the retry rule.
    rule: str
    retry_on: tuple[type[Exception], ...]
    errors: tuple[type[Exception], ...]

    def run_attempts(self, run_attempt: Callable[[], Any], sleep: Callable[[float], None]) -> Any:
        """Return the result of the first attempt that succeeds, or raise the exception of the last."""
        if not bindings.updates.is_patched(_PATCH_NAME):
            return run_attempt()
        while True:
            bindings.operations.begin_attempt()
            try:
                return run_and_join(run_attempt)
            except Exception as error:
                if (delay := self._schedule_retry(error)) is None:
                    raise
            sleep(delay)

    def _schedule_retry(self, error: Exception) -> float | None:
        if isinstance(error, MemoryError | ReadOnlyError) or not is_retryable(error, self.retry_on, self.errors):
            return None
        # The message may quote a private argument.
        return bindings.operations.schedule_retry(self.rule, type(error).__name__, _get_retry_headers(error))
