"""Defers SIGINT during host calls.

Python runs a signal handler at the first bytecode it reaches, which can be the first of a ctypes callback, before any
`try`. ctypes would discard the KeyboardInterrupt and return an undefined value to wasmtime.
"""

import asyncio
import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from .instance import Instance


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """While a guest is on the stack, the SIGINT handler runs from the event loop instead."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    loop = asyncio.get_running_loop()

    def handle_signal(number: int, frame: FrameType | None) -> None:
        if any(caller.f_code is Instance._run.__code__ for caller, _ in traceback.walk_stack(frame)):
            loop.call_soon_threadsafe(previous, number, None)
        else:
            previous(number, frame)

    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle_signal:
            signal.signal(signal.SIGINT, previous)
