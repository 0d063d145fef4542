"""Schedules the garbage collector's full collections, each of which stops the event loop.

Python runs one whenever the heap has grown by a quarter, which during a large fan-out is every few seconds. Little is
then found, since the objects of an evicted agent form no cycle. Collections of young objects stay automatic.
"""

import asyncio
import gc
import sys
from time import monotonic

_CHECK_SECONDS = 1
_MIN_INTERVAL_SECONDS = 60
_MIN_GROWTH_RATIO = 1.25
# Growth by this share of the memory budget starts a collection before the interval has passed.
_MAX_BUDGET_SHARE = 0.1
_BYTES_PER_BLOCK = 100
# Python's default, which keeps a collection of young objects short. The command line raises it for its imports.
_YOUNG_THRESHOLD = 2000
_NEVER = 2**31 - 1


async def run_full_collections(budget_bytes: int) -> None:
    """Replaces the automatic full collections of this process until it is cancelled."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_YOUNG_THRESHOLD, thresholds[1], _NEVER)
    try:
        while True:
            start_time, base_count = monotonic(), sys.getallocatedblocks()
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                base_count = min(base_count, count := sys.getallocatedblocks())
                if is_collection_due(base_count, count, monotonic() - start_time, budget_bytes):
                    break
            gc.collect()
    finally:
        gc.set_threshold(*thresholds)


def is_collection_due(base_count: int, count: int, elapsed_seconds: float, budget_bytes: int) -> bool:
    """`count` is the number of allocated blocks, and `base_count` its minimum since the last collection."""
    is_large = (count - base_count) * _BYTES_PER_BLOCK > budget_bytes * _MAX_BUDGET_SHARE
    return count > base_count * _MIN_GROWTH_RATIO and (is_large or elapsed_seconds >= _MIN_INTERVAL_SECONDS)
