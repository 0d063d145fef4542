"""Splits a plan in two, so that an edit needs no build.

The interpreter is a component with the SDK and the app's libraries, and none of the app. The overlay is a
zip of the app's own files. Each instance of the interpreter imports the app from it before anything else.
"""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from perdure_host.build.cache import evict_entries, open_entry
from perdure_host.build.components import LIMIT_BYTES, Built, build_plan, find_built
from perdure_host.build.source import Source, get_builds_directory
from perdure_host.disk import write_checksummed

if TYPE_CHECKING:
    from perdure_host.build.plan import Plan

# Any other module of the standard library is compiled by each instance that imports it.
_PRELOADED_MODULES = (
    *("asyncio", "base64", "bisect", "calendar", "csv", "dataclasses", "datetime", "decimal", "difflib"),
    *("email.message", "fractions", "gzip", "hashlib", "heapq", "hmac", "html.parser", "importlib.resources"),
    *("json", "logging", "math", "pathlib", "pprint", "secrets", "shutil", "statistics", "string", "textwrap"),
    *("tomllib", "urllib.parse", "urllib.request", "uuid", "xml.etree.ElementTree"),
    # The SDK imports this when it locates an agent's fields.
    "_ast_unparse",
)
# pydantic and the SDK import these on first use, which would take each instance seconds.
_PRELOADED_PYDANTIC_MODULES = (
    *("pydantic.main", "pydantic.dataclasses", "pydantic.fields", "pydantic.functional_serializers"),
    *("pydantic.functional_validators", "pydantic.json_schema", "pydantic.networks", "pydantic.plugin._loader"),
    *("pydantic.root_model", "pydantic.type_adapter", "pydantic.types", "perdure.codec._pydantic"),
)


class SplitBuild(NamedTuple):
    interpreter: Built
    overlay: bytes


def _get_overlay_path(key: str, cache_dir: Path) -> Path:
    return get_builds_directory(cache_dir) / f"{key}.overlay"


def _get_marker_path(key: str, cache_dir: Path) -> Path:
    return get_builds_directory(cache_dir) / f"{key}.needs-full-build"


def find_split_build(key: str, cache_dir: Path) -> SplitBuild | None:
    """Return the cached overlay of the source with `key`, if its interpreter is cached too."""
    if (entry := open_entry(_get_overlay_path(key, cache_dir))) is None:
        return None
    entry.file.close()
    interpreter = find_built(entry.metadata.decode(), cache_dir)
    return None if interpreter is None else SplitBuild(interpreter, bytes(entry.data))


def build_split(source: Source, cache_dir: Path, on_progress: Callable[[str], None]) -> SplitBuild:
    """Return the interpreter and the overlay of `source`, building those that are not cached. Blocking."""
    if cached := find_split_build(source.key, cache_dir):
        return cached
    plan = source.make_plan()
    interpreter_plan = plan_interpreter(plan)
    interpreter = build_plan(
        interpreter_plan, cache_dir, lambda phase: on_progress(f"Building the interpreter: {phase}")
    )
    overlay = _create_overlay(plan)
    # A read-only cache is still usable.
    with contextlib.suppress(OSError):
        write_checksummed(_get_overlay_path(plan.key, cache_dir), overlay, interpreter_plan.key.encode())
        evict_entries(get_builds_directory(cache_dir), LIMIT_BYTES)
    return SplitBuild(interpreter, overlay)


def is_cached_overlay(key: str, cache_dir: Path, interpreter_digest: str, overlay_digest: str) -> bool:
    """Return whether the cached split build of the source with `key` has these SHA-256 digests."""
    cached = find_split_build(key, cache_dir)
    return (
        cached is not None
        and cached.interpreter.digest == interpreter_digest
        and hashlib.sha256(cached.overlay).hexdigest() == overlay_digest
    )


def needs_full_build(key: str, cache_dir: Path) -> bool:
    return _get_marker_path(key, cache_dir).exists()


def mark_for_full_build(key: str, cache_dir: Path) -> None:
    """Record that the source with `key` is unsuitable as an overlay, so that a later run does not try it again."""
    with contextlib.suppress(OSError):
        _get_marker_path(key, cache_dir).touch()


def plan_interpreter(plan: Plan) -> Plan:
    """Return the interpreter's plan, which is the same for all apps that import the same libraries."""
    from perdure_host.build.plan import APP, JOB, LIBRARIES, compute_key

    has_pydantic = f"{LIBRARIES}/pydantic/__init__.py" in plan.contents
    job = {
        "compiler": json.loads(plan.contents[JOB])["compiler"],
        "preload": [*_PRELOADED_MODULES, *plan.app.libraries, *(_PRELOADED_PYDANTIC_MODULES if has_pydantic else ())],
    }
    contents = {name: content for name, content in plan.contents.items() if not name.startswith(f"{APP}/")}
    contents[JOB] = json.dumps(job).encode()
    return dataclasses.replace(plan, key=compute_key(contents), contents=contents)


def _create_overlay(plan: Plan) -> bytes:
    """Return the overlay's zip. It stores the time and a seed, so that top-level code computes the same values in every
    instance.
    """
    from perdure_host.build.plan import APP, JOB

    job = json.loads(plan.contents[JOB]) | {"time": time.time_ns() // 1000, "seed": os.urandom(16).hex()}
    members = {JOB: json.dumps(job).encode()}
    members |= {name: plan.contents[name] for name in sorted(plan.contents) if name.startswith(f"{APP}/")}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for name, content in members.items():
            files.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return archive.getvalue()
