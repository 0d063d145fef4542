"""Built components, cached by the key of their source."""

import contextlib
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from perdure_host.build.cache import evict_entries, open_entry
from perdure_host.build.errors import BuildError
from perdure_host.build.source import Source, get_builds_directory
from perdure_host.disk import write_checksummed

if TYPE_CHECKING:
    from perdure_host.build.plan import Plan

LIMIT_BYTES = 1 << 30


class Built(NamedTuple):
    #: The SHA-256 of the component.
    digest: str
    data: bytes | memoryview


def _get_component_path(key: str, cache_dir: Path) -> Path:
    return get_builds_directory(cache_dir) / f"{key}.wasm"


def find_built(key: str, cache_dir: Path) -> Built | None:
    # A key may come from a client, and must not name a file elsewhere.
    entry = open_entry(_get_component_path(key, cache_dir)) if key.isalnum() else None
    if entry is None:
        return None
    entry.file.close()
    return Built(entry.metadata.hex(), entry.data)


def build(source: Source, cache_dir: Path, progress: Callable[[str], None]) -> Path:
    """Return the path of the component of `source`, building it unless it is cached. Blocking, and safe to run
    concurrently.
    """
    if source.prebuilt:
        return source.app
    if not find_built(source.key, cache_dir):
        build_plan(source.make_plan(), cache_dir, lambda phase: progress(f"Building {source.app.name}: {phase}"))
    return _get_component_path(source.key, cache_dir)


def build_plan(plan: Plan, cache_dir: Path, report_phase: Callable[[str], None]) -> Built:
    if built := find_built(plan.key, cache_dir):
        return built

    from perdure_host.build.componentize import run_componentize

    path = _get_component_path(plan.key, cache_dir)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _acquire_build_lock(path.with_suffix(".lock"), report_phase):
            if not (built := find_built(plan.key, cache_dir)):
                data = run_componentize(plan, path.parent, report_phase)
                digest = hashlib.sha256(data).digest()
                write_checksummed(path, data, digest)
                built = Built(digest.hex(), data)
        evict_entries(path.parent, LIMIT_BYTES)
    except OSError as error:
        raise BuildError(f"cannot build {plan.entry.name} in {path.parent}: {error}; set PERDURE_CACHE") from None
    return built


@contextlib.contextmanager
def _acquire_build_lock(lock: Path, report_phase: Callable[[str], None]) -> Iterator[None]:
    """Keep a second process from duplicating the build. Correctness does not depend on the lock."""
    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report_phase("waiting for the same build in another process")
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)
