"""The client side of a deployment: builds the app and reads its initial files."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..build import Source, build
from ..errors import InvalidRequest
from ..revisions.activities import trust_source
from ..revisions.deployment import Files
from .models import DeployResult
from .operations import Operations


async def deploy_app(
    operations: Operations,
    app: str | os.PathLike[str],
    env: Mapping[str, str] | None,
    files: Sequence[str] | None,
    cache_dir: Path,
    on_progress: Callable[[str], None],
    *,
    allow_overlay: bool = False,
) -> DeployResult:
    """Deploys a full build of `app`, unless the newest revision is one. `files` are `SRC:DEST[:rw]`.

    With `allow_overlay`, a newest revision that is an overlay of the same source is kept too.
    """
    source = Source(Path(app), cache_dir)
    return await deploy_source(
        operations, source, *read_env_and_files(env, files), cache_dir, on_progress, allow_overlay
    )


async def deploy_source(
    operations: Operations,
    source: Source,
    env: dict[str, str] | None,
    files: Files | None,
    cache_dir: Path,
    on_progress: Callable[[str], None],
    allow_overlay: bool = False,
) -> DeployResult:
    with trust_source(source):
        deployed = await operations.deploy(source.key, None, env, files, allow_overlay)
        if deployed is None:
            component = await asyncio.to_thread(build, source, cache_dir, on_progress)
            deployed = await operations.deploy(source.key, await asyncio.to_thread(component.read_bytes), env, files)
            assert deployed is not None
    return deployed


def read_env_and_files(
    env: Mapping[str, str] | None, files: Sequence[str] | None
) -> tuple[dict[str, str] | None, Files | None]:
    return None if env is None else dict(env), None if files is None else read_initial_files(files)


def read_initial_files(specifications: Sequence[str]) -> Files:
    files: Files = []
    for specification in specifications:
        writable = specification.endswith(":rw")
        source, _, destination = specification.removesuffix(":rw" if writable else ":ro").rpartition(":")
        if not source or not destination:
            raise InvalidRequest(f"--files takes SRC:DEST or SRC:DEST:rw, not {specification!r}")
        root = Path(source)
        if destination.endswith("/") and not root.is_dir():
            destination += root.name
        try:
            for path in [path for path in root.rglob("*") if path.is_file()] if root.is_dir() else [root]:
                guest_path = Path("/", destination, path.relative_to(root)).as_posix()
                files.append((guest_path, path.read_bytes(), writable))
        except OSError as error:
            raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None
    return files
