"""The C callbacks through which a guest calls handlers.

No exception may propagate out of a callback. It is stored on the fiber, the guest traps, and the guest's caller gets
the exception. Handlers always run on the event loop's thread.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine
from ctypes import c_void_p, cast
from struct import Struct
from types import CoroutineType
from typing import Any

from ..errors import Trap
from . import capi
from .linear_memory import LinearMemory
from .resources import Resources
from .signature import FunctionType
from .values import Write, build_lifter, build_writer, lift_all

_POINTER = Struct("=Q")
_POINTERS = Struct("=QQ")


class Fiber:
    """The state that callbacks share with the calling instance."""

    __slots__ = ("called", "cause", "linear_memories", "owner_loop", "parked", "resources", "supervisor")

    def __init__(self, context: int, supervisor: object, linear_memories: list[LinearMemory]) -> None:
        self.supervisor = supervisor
        self.resources = Resources(context)
        self.cause: BaseException | None = None
        #: The coroutine that the guest waits for, how to store its result, and where.
        self.parked: tuple[Coroutine[Any, Any, Any], Write, int] | None = None
        #: The event loop, while a worker thread runs the guest.
        self.owner_loop: asyncio.AbstractEventLoop | None = None
        #: Whether the guest has made a host call since it was last polled.
        self.called = False
        #: Valid until the instance is closed.
        self.linear_memories = linear_memories

    def store_exception(self, cause: BaseException) -> int:
        self.cause = cause
        return capi.create_error("the host stopped the guest")

    def call_on_event_loop(self, handler: Callable[..., Any], *arguments: Any) -> Any:
        """From a worker thread, runs a handler on the event loop and waits for its result."""
        assert self.owner_loop is not None
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                result.set_result(handler(*arguments))
            except BaseException as cause:
                result.set_exception(cause)

        self.owner_loop.call_soon_threadsafe(run)
        return result.result()


#: By the address of the store's context, which every callback is given.
fibers: dict[int, Fiber] = {}


def create_sync_callback(handler: Callable[..., Any], function: FunctionType) -> object:
    """Creates the callback of a non-blocking import.

    The result's writer is built at the first call, since most imports are never called.
    """
    write: Write | None = None

    def callback(_env: int, context: int, _type: int, arguments: int, count: int, result: int) -> int:
        nonlocal write
        fiber = fibers[context]
        fiber.called = True
        try:
            if fiber.owner_loop:
                value = fiber.call_on_event_loop(
                    handler, fiber.supervisor, *lift_all(arguments, count, fiber.resources)
                )
            elif count:
                value = handler(fiber.supervisor, *lift_all(arguments, count, fiber.resources))
            else:
                value = handler(fiber.supervisor)
            if write is None:
                write = build_writer(function.result)
            write(value, result, fiber.resources)
        except BaseException as cause:
            return fiber.store_exception(cause)
        return 0

    return capi.Callback(callback)


def create_buffer_callback(handler: Callable[..., Any], function: FunctionType) -> object:
    """Creates the callback of a non-blocking import whose last two parameters are a range of the guest's memory."""
    lift, write = build_lifter(function.parameters), build_writer(function.result)

    def callback(_env: int, context: int, _type: int, arguments: int, _count: int, result: int) -> int:
        fiber = fibers[context]
        fiber.called = True
        try:
            *leading, address, length = lift(arguments, fiber.resources)
            memories = fiber.linear_memories
            if not (memories and 0 <= address <= address + length <= memories[0].size):
                raise Trap(f"the guest passed {length} bytes at address {address}, which is outside its memory")
            start = memories[0].address + address
            given = fiber.supervisor, *leading, capi.MEMORY[start : start + length]
            value = fiber.call_on_event_loop(handler, *given) if fiber.owner_loop else handler(*given)
            write(value, result, fiber.resources)
        except BaseException as cause:
            return fiber.store_exception(cause)
        return 0

    return capi.Callback(callback)


def create_async_callback(handler: Callable[..., Any], function: FunctionType) -> object:
    write: Write | None = None

    def callback(
        _env: int,
        context: int,
        _type: int,
        arguments: int,
        count: int,
        result: int,
        _: int,
        error: int,
        then: int,
    ) -> None:
        nonlocal write
        fiber = fibers[context]
        fiber.called = True
        try:
            given = fiber.supervisor, *lift_all(arguments, count, fiber.resources)
            value = fiber.call_on_event_loop(handler, *given) if fiber.owner_loop else handler(*given)
            if write is None:
                write = build_writer(function.result)
            if type(value) is CoroutineType:
                fiber.parked = value, write, result
            else:
                write(value, result, fiber.resources)
            _POINTERS.pack_into(capi.MEMORY, then, _IS_READY, context)
        except BaseException as cause:
            _POINTER.pack_into(capi.MEMORY, error, fiber.store_exception(cause))

    return capi.AsyncCallback(callback)


def _drop_resource(_env: int, context: int, number: int) -> int:
    fiber = fibers[context]
    try:
        if fiber.owner_loop:
            fiber.call_on_event_loop(fiber.resources.drop_handle, number)
        else:
            fiber.resources.drop_handle(number)
    except BaseException as cause:
        return fiber.store_exception(cause)
    return 0


drop = capi.Destructor(_drop_resource)
_is_ready = capi.Continuation(lambda context: fibers[context].parked is None)
_IS_READY = cast(_is_ready, c_void_p).value
