"""Runs the work that libraries hand to a thread in the caller instead, since a guest has no threads."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from perdure._runtime import event_loop


def _call_inline[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function` as a worker thread would: outside the running loop, and without changing the caller's context."""
    with event_loop.pause_loop():
        return contextvars.copy_context().run(function, *args, **kwargs)


def patch_executor(module: Any) -> None:
    """Patch `concurrent.futures.thread`, so that `submit` returns a finished future."""
    executor_class = module.ThreadPoolExecutor

    def submit(executor: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if executor._broken:
            raise executor.BROKEN(executor._broken)
        if executor._shutdown:
            raise RuntimeError("cannot schedule new futures after shutdown")
        future: Future[Any] = Future()
        try:
            if executor._worker_context is None:
                executor._worker_context = executor._create_worker_context()
                _call_inline(executor._worker_context.initialize)
        except Exception as error:
            executor._broken = f"the initializer raised {error!r}, so the thread pool is not usable"
            future.set_exception(executor.BROKEN(executor._broken))
            return future
        try:
            future.set_result(_call_inline(function, *args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    executor_class.submit, executor_class._worker_context = submit, None


def patch_anyio_backend(module: Any) -> None:
    """Patch `anyio._backends._asyncio`, so that `to_thread.run_sync` calls its function directly."""

    async def run_inline(backend: Any, /, func: Callable[..., Any], args: tuple[Any, ...], **_options: object) -> Any:
        await backend.checkpoint()
        return _call_inline(func, *args)

    module.AsyncIOBackend.run_sync_in_worker_thread = classmethod(run_inline)


def patch_trace_processor(module: Any) -> None:
    """Patch `agents.tracing.processors` of the OpenAI Agents SDK, so that a trace is exported when it ends."""
    module.BatchTraceProcessor._ensure_thread_started = lambda processor: None
    module.BatchTraceProcessor.on_trace_end = lambda processor, trace: processor.force_flush()
