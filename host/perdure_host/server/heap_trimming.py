"""Returns freed memory to the system. After large payloads, glibc's `malloc` would keep hundreds of megabytes."""

import asyncio
import ctypes
from collections.abc import Callable

from ..process_memory import read_private_bytes

_PERIOD_SECONDS = 2
_MIN_GROWTH_BYTES = 32 << 20


async def trim_heap(get_instance_bytes: Callable[[], int]) -> None:
    """Trims periodically while the memory outside the instances is well above what it was at the start."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        threshold_bytes = read_private_bytes() + _MIN_GROWTH_BYTES
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            if read_private_bytes() - get_instance_bytes() > threshold_bytes:
                await asyncio.to_thread(trim, ctypes.c_size_t(0))
