"""The thread that increments the epoch, which makes running guests yield. It sleeps while no guest runs."""

import functools
import threading
import time

from . import capi

TICK_SECONDS = 0.001
# Each tick takes the GIL from the event loop, so they are further apart while every guest returns within one of these.
_SLOW_TICK_SECONDS = 0.005
_IDLE_TICKS = 20


class Ticker:
    def __init__(self, engine: int) -> None:
        self._engine = engine
        self._wake = threading.Event()
        self._asleep = False
        self.running = 0
        #: Set when a guest is preempted, which shortens the following ticks.
        self.has_preempted = False
        threading.Thread(target=self._run_ticks, name="perdure-ticker", daemon=True).start()

    def add_running_guest(self) -> None:
        """Counts a guest as running. The caller decrements `running` when it stops."""
        self.running += 1
        if self._asleep:
            self._wake.set()

    def _run_ticks(self) -> None:
        while True:
            was_preempting, self.has_preempted = self.has_preempted, False
            for _ in range(_IDLE_TICKS):
                time.sleep(TICK_SECONDS if was_preempting or self.has_preempted else _SLOW_TICK_SECONDS)
                capi.increment_epoch(self._engine)
            # Sets the flag before reading `running`, so that a concurrent `add_running_guest` cannot be missed.
            self._wake.clear()
            self._asleep = True
            if not self.running:
                self._wake.wait()
            self._asleep = False


ticker = functools.cache(Ticker)
