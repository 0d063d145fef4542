"""Assigns shards to hosts. Every host computes the same assignment from the list of hosts."""

import enum
import functools
import hashlib
from collections.abc import Mapping

from ..storage.postgres.schema import SHARDS


class HostPriority(enum.IntEnum):
    """The shards are assigned to the hosts with the highest priority in the cluster."""

    #: A command, or a host that is joining or leaving. It claims a shard only to handle a request.
    TRANSIENT = 0
    EMBEDDED = 1
    SERVER = 2


def assign_shards(name: str, priorities: Mapping[str, int]) -> frozenset[int] | None:
    """Returns the shards of the host `name`, or None if every host has the lowest priority."""
    max_priority = max(priorities.values())
    return (
        _assign_shards(name, frozenset(other for other, priority in priorities.items() if priority == max_priority))
        if max_priority
        else None
    )


@functools.lru_cache(16)
def _assign_shards(name: str, names: frozenset[str]) -> frozenset[int]:
    """Rendezvous hashing: when a host joins or leaves, only its own shards move."""

    def find_owner(shard: int) -> str:
        return max(names, key=lambda other: hashlib.sha256(f"{other} {shard}".encode()).digest())

    return frozenset(shard for shard in range(SHARDS) if find_owner(shard) == name)
