"""Sagas: undo the finished steps of a block that fails.

A saga records nothing itself. Replay runs the block again and so registers the same compensations, and those that had
finished are replayed from the oplog like any other code.
"""

import asyncio
import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Self

from perdure._runtime.stored_names import pin_module_name


@pin_module_name("perdure._saga")
class CompensationError(ExceptionGroup[Exception]):
    """Compensations failed. `exceptions` has their errors, and `__cause__` is the exception that ended the block."""


@pin_module_name("perdure._saga")
class Saga:
    """The context manager that `saga` returns. Call it after each step with a compensation and its arguments."""

    def __init__(self) -> None:
        self._compensations: list[functools.partial[object]] = []
        self._failures: list[tuple[str, Exception]] = []
        self._is_open = False
        self._is_async = False

    def __call__[**P](self, compensation: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._is_open:
            raise RuntimeError("register compensations inside `with saga() as undo:`")
        if not callable(compensation):
            raise TypeError("give the function and its arguments, as in undo(refund, receipt), not its result")
        if inspect.iscoroutinefunction(compensation) and not self._is_async:
            raise TypeError(f"{_get_function_name(compensation)} is async: use `async with saga()`")
        self._compensations.append(functools.partial(compensation, *args, **kwargs))

    def __enter__(self) -> Self:
        self._compensations, self._failures, self._is_open, self._is_async = [], [], True, False
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        for compensation in self._take_compensations(error):
            try:
                if inspect.iscoroutine(result := compensation()):
                    result.close()
                    raise TypeError("the compensation returned a coroutine: use `async with saga()`")
            except Exception as failure:
                self._failures.append((_get_function_name(compensation.func), failure))
        self._raise_failures(error)

    async def __aenter__(self) -> Self:
        self.__enter__()
        self._is_async = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        cancellation = None
        for compensation in self._take_compensations(error):
            # It runs in a separate task, so that cancelling the saga does not interrupt it.
            task = asyncio.create_task(self._run_compensation(compensation))
            while not task.done():
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError as cancelled:
                    cancellation = cancelled
            if task.cancelled():
                self._failures.append((_get_function_name(compensation.func), RuntimeError("it was cancelled")))
        self._raise_failures(error)
        if cancellation is not None:
            raise cancellation

    async def _run_compensation(self, compensation: functools.partial[object]) -> None:
        try:
            if inspect.isawaitable(result := compensation()):
                await result
        except Exception as failure:
            self._failures.append((_get_function_name(compensation.func), failure))

    def _take_compensations(self, error: BaseException | None) -> list[functools.partial[object]]:
        """Close the saga and return the compensations to run, newest first."""
        self._is_open = False
        return [] if error is None or isinstance(error, GeneratorExit) else self._compensations[::-1]

    def _raise_failures(self, error: BaseException | None) -> None:
        if self._failures:
            failed = "; ".join(f"{name} raised {failure!r}" for name, failure in self._failures)
            message = f"could not undo every step after {error!r}: {failed}"
            raise CompensationError(message, [failure for _, failure in self._failures]) from error


def saga() -> Saga:
    """Return a context manager for `with` or `async with` that runs its compensations, newest first, if the block
    raises.
    """
    return Saga()


def _get_function_name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)
