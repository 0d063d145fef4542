"""Agents for the rules about traps and limits."""

import os
import sys
import time
from typing import Any

from perdure import agent, config


@agent
class Glutton:
    """Consumes as much of a resource as its arguments specify."""

    calls: int = 0

    def __init__(self, name: str) -> None:
        pass

    def measure(self, text: str) -> int:
        """Returns the length of `text`."""
        return len(text)

    def produce(self, size: int) -> str:
        """Returns `size` times the letter `x`."""
        self.calls += 1
        return "x" * size

    def produced(self) -> int:
        """Returns how often `produce` has run."""
        return self.calls

    def take(self, value: Any) -> None:
        """Takes any JSON value."""

    def allocate(self, size: int) -> int:
        """Allocates `size` bytes of memory, and returns `size`."""
        return len(bytearray(size))

    def accumulate(self, size: int) -> int:
        """Allocates `size` bytes in small parts, and returns how often it and `produce` have run."""
        parts = [bytes([number % 256]) * 1024 for number in range(size // 1024)]
        self.calls += bool(parts)
        return self.calls

    def read_clock(self, count: int) -> int:
        """Reads the wall clock `count` times, and returns `count`."""
        for _ in range(count):
            time.time()
        return count

    def read_config(self, name: str, count: int) -> int:
        """Reads a configuration key `count` times, and returns the sum of the lengths."""
        return sum(len(config(name, "")) for _ in range(count))

    def compute(self, rounds: int) -> int:
        """Counts to `rounds` with no host call, and returns `rounds`."""
        return sum(1 for _ in range(rounds))

    def trap(self, how: str) -> None:
        """`abort` aborts, `exit` exits with status 3, `stack` exhausts the stack, and `spin` computes forever."""
        if how == "abort":
            os.abort()
        elif how == "exit":
            sys.exit(3)
        elif how == "stack":
            # Python guards its stack against recursion, but not in the hash of a tuple.
            nested = ()
            for _ in range(1_000_000):
                nested = (nested,)
            hash(nested)
        while how == "spin":
            pass
