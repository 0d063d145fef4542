"""Writes the converted extension modules of a plan into its staging directory."""

import json
from pathlib import Path, PurePosixPath

from perdure_host.build.errors import BuildError
from perdure_host.build.extensions import EXTENSION_SUFFIX
from perdure_host.build.extensions.conversion import convert_module
from perdure_host.build.extensions.wheels import load_extension_modules
from perdure_host.build.plan import EXTENSION_SHIM, LIBRARIES, LINKED_VERSIONS, Plan


def stage_extension_modules(plan: Plan, staging_directory: Path, cache_directory: Path) -> list[str]:
    """Return the paths that were written, relative to `staging_directory`."""
    staged_names = []
    for name, version in json.loads(plan.contents[LINKED_VERSIONS]).items():
        distribution = plan.environment.find_distribution(name)
        assert distribution is not None
        for relative_path, data in load_extension_modules(distribution, cache_directory).items():
            path = PurePosixPath(relative_path)
            stem = path.with_name(path.name.partition(".")[0])
            try:
                converted = convert_module(data, str(stem), plan.contents[EXTENSION_SHIM].decode())
            except (ValueError, IndexError) as error:
                raise BuildError(
                    f"cannot link {relative_path} of {name} {version}: {error}. "
                    f"Install another version of {name}, or use it only in an @activity"
                ) from None
            staged_names.append(f"{LIBRARIES}/{stem}{EXTENSION_SUFFIX}")
            output_path = staging_directory / staged_names[-1]
            output_path.parent.mkdir(parents=True, exist_ok=True)
            output_path.write_bytes(converted)
    return staged_names
