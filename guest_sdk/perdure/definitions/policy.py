"""Snapshot policies, parsed from the text that `@agent` takes."""

import contextlib
import re
from dataclasses import dataclass
from typing import Literal

from perdure._runtime.durations import parse_duration

_EVERY = re.compile(r"every(?:_n)?\(\s*(\d+)\s*\)")
_PERIODIC = re.compile(r"periodic\((.*)\)")


@dataclass(frozen=True)
class Policy:
    kind: Literal["disabled", "default", "every", "periodic"]
    every: int | None = None
    seconds: float | None = None


def parse_policy(text: object) -> Policy:
    """Parse a snapshot policy. Raise ValueError, listing the valid forms, if `text` is not one."""
    if text == "disabled":
        return Policy("disabled")
    if text in ("default", "enabled"):
        return Policy("default")
    if isinstance(text, str):
        if (every := _EVERY.fullmatch(text)) and int(every[1]) > 0:
            return Policy("every", every=int(every[1]))
        with contextlib.suppress(ValueError):
            if (period := _PERIODIC.fullmatch(text)) and parse_duration(period[1]) > 0:
                return Policy("periodic", seconds=parse_duration(period[1]))
    raise ValueError(
        f'{text!r} is not a snapshot policy; use "disabled", "default", "every(10)" or "periodic(5s)", '
        "with a count or duration above zero"
    )
