"""One instance of a component, run on a fiber that asyncio polls.

An instance runs one call at a time. After a call that raised, only `close` is valid.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, thread_time
from typing import Any, NamedTuple, Protocol

from ..errors import LimitExceeded, Trap
from ..process_memory import read_private_bytes, read_thread_faulted_bytes
from ..time_slices import SLICE_SECONDS, end_slice
from . import capi, values
from .callbacks import Fiber, fibers
from .linear_memory import LinearMemory, instantiation
from .memory import MemoryAccount
from .program import Program
from .ticker import ticker
from .trap_handlers import restore_trap_handlers

_TICKS_BEFORE_OFFLOAD = 2
_OFFLOAD_AFTER_TICKS = 20
# A poll that grows by this much has probably filled or copied memory in one instruction, which cannot be preempted.
_BULK_GROWTH_BYTES = 8 << 20
_BULK_INPUT_BYTES = 2 << 20
# How many polls of a call that is expected to do so run on a worker thread. Host calls are slower there.
_EAGER_OFFLOAD_POLLS = 10
# Recycled memories that no instance uses may take this fraction of the budget, in addition to it.
_SPARE_SHARE = 32


class Supervisor(Protocol):
    """The first argument of every handler."""

    async def enforce_cpu_limit(self, busy_seconds: float) -> None:
        """Called periodically while the guest computes, with its CPU time since the previous call. May raise."""


class _Function(NamedTuple):
    """An export of one instance."""

    handle: ctypes.Array[ctypes.c_uint64]
    parameters: list[values.Lower]
    result_count: int


@functools.cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="perdure-guest")


class Instance:
    def __init__(
        self, program: Program, supervisor: Supervisor, max_memory_bytes: int, memory: MemoryAccount | None = None
    ) -> None:
        """`memory` is charged with the instance's growth, and is closed with it."""
        self._memory = memory
        self._program = program
        self._supervisor = supervisor
        self._ticker = ticker(program.component.engine)
        self._store: int = capi.store_new(program.component.engine, None, None)
        self._handle = capi.InstanceHandle()
        #: Valid until `close`.
        self.linear_memories: list[LinearMemory] = []
        self._max_memory_bytes = 0
        self.set_memory_limit(max_memory_bytes)
        self._context: int = capi.store_context(self._store)
        capi.yield_on_epoch(self._context, 1)
        self._fiber = fibers[self._context] = Fiber(self._context, supervisor, self.linear_memories)
        self._functions: dict[str, _Function] = {}
        # The buffer in which wasmtime stores a call's result, followed by its error.
        self._output = (ctypes.c_uint64 * 5)()
        self._result = ctypes.addressof(self._output)
        self._error = self._result + values.SIZE
        #: How long the guest and its immediate host calls have run.
        self.busy_seconds = 0.0
        self._poll_began = 0.0

    def set_memory_limit(self, max_memory_bytes: int) -> None:
        """Limits further growth of the memory. Must not be called while a call runs."""
        if max_memory_bytes != self._max_memory_bytes:
            self._max_memory_bytes = max_memory_bytes
            capi.store_limiter(self._store, max_memory_bytes, -1, -1, -1, -1)

    def get_busy_seconds(self) -> float:
        """Returns `busy_seconds` including the poll in progress. Only a handler may call it."""
        return self.busy_seconds + perf_counter() - self._poll_began

    async def start(self) -> None:
        program, handle = self._program, ctypes.addressof(self._handle)
        try:
            if program.image and len(program.image.data) > self._max_memory_bytes:
                raise Trap(f"its initial memory is {len(program.image.data):,} bytes")
            with instantiation.set((program.image, self.linear_memories.append)):
                component = program.component.address
                await self._run(capi.instantiate_async(program.linker, self._context, component, handle, self._error))
        except Trap as trap:
            raise LimitExceeded(f"the guest cannot be instantiated (see max_memory_bytes): {trap}") from None
        if self._memory:
            self._memory.add_growth(retained_bytes := sum(memory.retained_bytes for memory in self.linear_memories))
            # Most page faults in a new memory map shared pages, so their count would overstate its growth.
            self._memory.may_have_faulted |= not retained_bytes

    async def call(self, name: str, *arguments: Any, label: str = "") -> Any:
        """Calls with the same `label` are expected to allocate alike, in all instances of the program."""
        function, parameters, result_count = self._functions.get(name) or self._find_function(name)
        keep: list[object] = []
        resources = self._fiber.resources
        packed = b"".join([lower(arguments[i], keep, resources) for i, lower in enumerate(parameters)])
        await self._run(
            capi.func_call_async(
                function, self._context, packed, len(parameters), self._result, result_count, self._error
            ),
            label,
            # Wasmtime copies an argument into the guest in one step, which cannot be preempted.
            has_bulk_input=bool(arguments) and type(arguments[-1]) is str and len(arguments[-1]) > _BULK_INPUT_BYTES,
        )
        if not result_count:
            return None
        try:
            return values.lift_value(self._result, resources)
        finally:
            capi.val_delete(self._result)
            # The next call frees the value in this buffer, so it is reset to a boolean.
            self._output[0] = 0

    def _find_function(self, name: str) -> _Function:
        index, parameters, result_count = self._program.export(name)
        function = self._functions[name] = _Function(capi.FuncHandle(), parameters, result_count)
        capi.instance_get_func(self._handle, self._context, index, function.handle)
        return function

    @property
    def is_closed(self) -> bool:
        return not self._store

    def close(self) -> None:
        if self._store:
            del fibers[self._context]
            while self.linear_memories:
                max_spare_bytes = self._memory.budget.limit_bytes // _SPARE_SHARE if self._memory else 0
                linear_memory = self.linear_memories.pop()
                linear_memory.max_spare_bytes = max_spare_bytes
                linear_memory.may_have_new_pages = not self._memory or self._memory.may_have_faulted
            # Only a poll in progress would mistake the freed memory for less growth.
            private_bytes = read_private_bytes() if self._ticker.running else 0
            capi.store_delete(self._store)
            self._store = 0
            if self._memory:
                self._memory.budget.freed_bytes += private_bytes and max(0, private_bytes - read_private_bytes())
                self._memory.close()

    async def _run(self, future: int, label: str = "", *, has_bulk_input: bool = False) -> None:
        """Polls a call until it completes. Deleting the future earlier unwinds the guest and runs none of its code."""
        fiber, memory, ticks = self._fiber, self._memory, 0
        # Reading the CPU clock is a system call, so it is read only for a guest that has been preempted.
        preempted, cpu_seconds = False, 0.0
        growth_by_label, bulk_growth = self._program.bulk_growth_by_label, 0
        expected_growth = growth_by_label.get(label, 0)
        eager_poll_count = _EAGER_OFFLOAD_POLLS if has_bulk_input or expected_growth else 0
        slice_end_seconds = self.busy_seconds + SLICE_SECONDS
        try:
            if memory and expected_growth:
                await memory.reserve_growth(expected_growth)
            while True:
                fiber.called = False
                restore_trap_handlers()
                max_growth = None
                if memory:
                    memory.begin_poll()
                self._ticker.add_running_guest()
                self._poll_began = perf_counter()
                try:
                    if ticks >= _TICKS_BEFORE_OFFLOAD or eager_poll_count > 0:
                        eager_poll_count -= 1
                        done, cpu_seconds, max_growth = await self._poll_on_worker(future)
                    else:
                        # Two ticks, since the next may be due at once.
                        capi.set_epoch_deadline(self._context, 2)
                        cpu_began = thread_time() if preempted else 0.0
                        done = capi.future_poll(future)
                        cpu_seconds = thread_time() - cpu_began if preempted else 0.0
                finally:
                    self._ticker.running -= 1
                self.busy_seconds += perf_counter() - self._poll_began
                growth = memory.end_poll(max_growth) if memory else 0
                if growth >= _BULK_GROWTH_BYTES and label:
                    # Concurrent calls must know of it before this one has ended.
                    bulk_growth = growth_by_label[label] = max(bulk_growth, growth)
                if done:
                    break
                if fiber.parked:
                    if memory and preempted:
                        memory.budget.computing_accounts.discard(memory)
                    coroutine, write, address = fiber.parked
                    write(await coroutine, address, fiber.resources)
                    fiber.parked, ticks = None, 0
                    # A wait for a call that has finished does not give up the event loop.
                    if self.busy_seconds > slice_end_seconds:
                        await end_slice()
                        slice_end_seconds = self.busy_seconds + SLICE_SECONDS
                else:
                    # A guest that makes host calls stays on the event loop's thread, where they are cheap.
                    ticks = 0 if fiber.called else ticks + 1
                    preempted = self._ticker.has_preempted = True
                    if memory:
                        # The supervisor may wait for a guest that is paused in favour of this one.
                        memory.budget.computing_accounts.discard(memory)
                    await self._supervisor.enforce_cpu_limit(cpu_seconds)
                    if memory:
                        memory.budget.computing_accounts.add(memory)
                        if growth > 0 or bulk_growth:
                            await memory.wait_for_memory(bulk_growth)
                    await end_slice()
        finally:
            if memory and preempted:
                memory.budget.computing_accounts.discard(memory)
            capi.future_delete(future)
            if fiber.parked:
                fiber.parked[0].close()
        if not bulk_growth:
            growth_by_label.pop(label, None)
        if error := self._output[4]:
            self._output[4] = 0
            message = capi.take_message(error)
            raise fiber.cause or Trap(_extract_trap_cause(message))

    async def _poll_on_worker(self, future: int) -> tuple[bool, float, int]:
        """Lets a long computation use another core.

        Returns whether it is done, the CPU time used, and a bound of its growth, since other threads allocate too.
        """
        fiber, memory = self._fiber, self._memory

        def poll_guest() -> tuple[bool, float, int]:
            faulted_bytes = read_thread_faulted_bytes()
            self._poll_began, cpu_began = perf_counter(), thread_time()
            for _ in range(_OFFLOAD_AFTER_TICKS):
                if (done := capi.future_poll(future)) or fiber.called:
                    break
                if memory and read_thread_faulted_bytes() - faulted_bytes > memory.budget.step_bytes:
                    break
            max_growth = read_thread_faulted_bytes() - faulted_bytes if faulted_bytes else sys.maxsize
            return done, thread_time() - cpu_began, max_growth

        fiber.owner_loop = asyncio.get_running_loop()
        polling = fiber.owner_loop.run_in_executor(_get_thread_pool(), contextvars.copy_context().run, poll_guest)
        try:
            return await asyncio.shield(polling)
        finally:
            # The worker must return the fiber before it can be unwound, however often this task is cancelled.
            while not polling.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.shield(polling)
            fiber.owner_loop = None


def _extract_trap_cause(message: str) -> str:
    """Returns the cause from wasmtime's message, without the preceding backtrace of the interpreter."""
    cause = message.strip().splitlines()[-1].strip()
    return f"the guest aborted ({cause})" if "`unreachable`" in cause else cause
