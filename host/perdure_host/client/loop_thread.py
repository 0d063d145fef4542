"""An event loop on a background thread, on which synchronous code and other event loops can run coroutines."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

type _Cleanup = Callable[[], Coroutine[Any, Any, None]]


class LoopThread:
    """Has its own loop, so that a blocking call works even if the caller is inside one, as in a notebook.

    `cleanup` runs on the loop after `stop` is called or this object is garbage collected.
    """

    def __init__(self, name: str, cleanup: _Cleanup) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=(self._loop, cleanup), name=name, daemon=True)
        thread.start()
        self.stop = weakref.finalize(self, _stop_loop, self._loop, thread)

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs `coroutine` on the loop and blocks until it returns. Cancels it if the wait is interrupted."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run_async[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Runs `coroutine` on the loop and awaits it from another loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))


def _run_loop(loop: asyncio.AbstractEventLoop, cleanup: _Cleanup) -> None:
    # Closing the runner cancels the tasks that other threads are still waiting for.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
        runner.run(cleanup())


def _stop_loop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join()
