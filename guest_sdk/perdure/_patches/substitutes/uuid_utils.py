"""Replaces `uuid_utils`, whose generator keeps its state in native memory, where no snapshot or outcome records it."""

import os
import sys
import uuid
from uuid import *  # noqa: F403 - `uuid_utils` has the interface of `uuid`.

# `uuid_utils.compat` returns the standard library's UUIDs, as this module does.
compat = sys.modules[f"{__name__}.compat"] = sys.modules[__name__]
__path__: list[str] = []


def uuid7(*, nanoseconds: int | None = None) -> uuid.UUID:  # type: ignore[no-redef]
    """Return a UUID of version 7 for the Unix time `nanoseconds`, or for the current time."""
    if nanoseconds is None:
        return uuid.uuid7()
    return uuid.UUID(bytes=(nanoseconds // 1_000_000).to_bytes(6) + os.urandom(10), version=7)


def reseed_rng() -> None:
    """Do nothing, since each UUID takes its entropy from the host."""
