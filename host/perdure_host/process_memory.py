"""The memory that this process uses, and how much the machine or its container allows."""

import contextlib
import functools
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

_TRANSPARENT_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


@functools.cache
def _open_statm() -> int:
    return os.open("/proc/self/statm", os.O_RDONLY)


os.register_at_fork(after_in_child=_open_statm.cache_clear)

if sys.platform == "linux":

    def read_private_bytes() -> int:
        """Returns the resident anonymous memory. It excludes the code and the initial heap that instances share."""
        fields = os.pread(_open_statm(), 128, 0).split(None, 3)
        return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE

    def read_thread_faulted_bytes() -> int:
        """Returns an upper bound of the memory that this thread has made resident, or 0 if faults are not counted."""
        usage = resource.getrusage(resource.RUSAGE_THREAD)
        return (usage.ru_minflt + usage.ru_majflt) * _get_max_fault_bytes()

else:

    def read_private_bytes() -> int:
        """Returns an upper bound, which never decreases."""
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * mmap.PAGESIZE

    def read_thread_faulted_bytes() -> int:
        return 0


def is_fault_size_exact() -> bool:
    """Returns whether a page fault makes at most one page of private memory resident."""
    return _get_max_fault_bytes() == mmap.PAGESIZE


@functools.cache
def _get_max_fault_bytes() -> int:
    with contextlib.suppress(OSError):
        if "[always]" in (_TRANSPARENT_HUGE_PAGES / "enabled").read_text():
            return int((_TRANSPARENT_HUGE_PAGES / "hpage_pmd_size").read_text())
    return mmap.PAGESIZE


def read_memory_limit(root: Path = Path("/")) -> int:
    """Returns the least of the physical memory and the limits of this process's cgroups, with `root` as `/`."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for path in _iterate_limit_files(root):
        # A cgroup with no limit has no such file, or the text "max".
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _iterate_limit_files(root: Path) -> Iterator[Path]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        # Every ancestor's limit applies. A container may have its own cgroup mounted as the root.
        for ancestor in group, *group.parents:
            if not controllers:
                yield root / "sys/fs/cgroup" / ancestor / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / ancestor / "memory.limit_in_bytes"
