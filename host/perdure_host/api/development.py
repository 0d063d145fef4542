"""Deployment for `perdure run`, `serve --watch` and tests: an overlay on a cached interpreter, so that only a change of
libraries needs a build.
"""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..agents.runtime import Runtime
from ..build import BuildError, Source
from ..build.errors import ImageTooLarge, OverlayFailed
from ..build.overlay import SplitBuild, build_split, mark_for_full_build, needs_full_build
from ..errors import Trap
from ..revisions.activities import trust_source
from ..revisions.deployment import Deployed, Files
from ..revisions.manifest import Manifest
from .deployment import deploy_source, read_env_and_files
from .host import Host
from .management import complete_deployment
from .models import DeployResult

#: Each instance repeats the import of an overlay, so above this CPU time a full build is faster after a few calls.
MAX_IMPORT_SECONDS = 2.0


class _ImportTooSlow(Exception):
    """Importing an overlay took more than `max_import_seconds`."""


async def deploy_for_development(
    host: Host, app: str | os.PathLike[str], env: Mapping[str, str] | None = None, files: Sequence[str] | None = None
) -> DeployResult:
    """Like `deploy_app`, but deploys an overlay unless the app is too costly to import in each instance."""
    runtime, cache_dir = host.runtime, host.settings.cache_dir
    source = Source(Path(app), cache_dir)
    env_and_files = read_env_and_files(env, files)
    if not (source.prebuilt or needs_full_build(source.key, cache_dir)):
        # A build has more time and memory than an instance, and reports the cause if it fails too.
        with contextlib.suppress(_ImportTooSlow, ImageTooLarge, Trap):
            deployed = await _deploy_overlay(runtime, source, *env_and_files, MAX_IMPORT_SECONDS)
            return await complete_deployment(runtime, deployed)
        mark_for_full_build(source.key, cache_dir)
    return await deploy_source(host.admin, source, *env_and_files, cache_dir, runtime.on_progress, allow_overlay=True)


async def deploy_edit(host: Host, source: Source) -> Deployed:
    """Deploys `source` as an overlay, however long its import takes."""
    runtime = host.runtime
    if source.prebuilt:
        result = await deploy_source(host.admin, source, None, None, host.settings.cache_dir, runtime.on_progress)
        return Deployed(runtime.catalog.get(result["revision"]), result["new"])
    # Even if this source is deployed already, the next edit should not wait for the compiler.
    await _load_interpreter(runtime, source)
    deployed = await _deploy_overlay(runtime, source, None, None, math.inf)
    await runtime.create_scheduled_agents(deployed.revision)
    return deployed


async def _load_interpreter(runtime: Runtime, source: Source) -> SplitBuild:
    built = await asyncio.to_thread(build_split, source, runtime.settings.cache_dir, runtime.on_progress)
    await runtime.catalog.validate_component(built.interpreter, None)
    return built


async def _deploy_overlay(
    runtime: Runtime, source: Source, env: dict[str, str] | None, files: Files | None, max_import_seconds: float
) -> Deployed:
    with trust_source(source):
        if deployed := await runtime.create_deployment(source.key, env, files, allow_overlay=True).deploy_current():
            return deployed
        built = await _load_interpreter(runtime, source)
        start_seconds = time.process_time()
        manifest = await _import_overlay(runtime, source, built)
        if time.process_time() - start_seconds > max_import_seconds:
            raise _ImportTooSlow
        # Planning updates `source.key` if a file has changed meanwhile.
        deployment = runtime.create_deployment(source.key, env, files, allow_overlay=True)
        return await deployment.deploy_overlay(*built, manifest)


async def _import_overlay(runtime: Runtime, source: Source, built: SplitBuild) -> Manifest:
    try:
        return await runtime.catalog.validate_component(*built)
    except OverlayFailed as failure:
        from ..build.componentize import explain_failure

        message = explain_failure(failure.report, source.make_plan())
        raise (ImageTooLarge if failure.report["kind"] == "MemoryError" else BuildError)(message) from None
