"""The archive of an app's source that a revision stores for its activities: a zip of the app's own files."""

import contextlib
import hashlib
import importlib.util
import io
import os
import shutil
import tempfile
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

#: The archive's path among the files of a build, and in the bundle of a component.
ARCHIVE_PATH = "0/_perdure_activities.zip"
_METADATA_NAME = ".perdure-activities.json"
_UNUSED_DIRECTORY_SECONDS = 30 * 24 * 3600


class SourceMetadata(msgspec.Struct, frozen=True):
    #: The path of each module that defines activities, by its name.
    modules: dict[str, str]
    #: For each top-level package that those modules need from the host, the file and line that import it.
    requirements: dict[str, str]


def create_archive(files: Mapping[str, bytes], metadata: SourceMetadata) -> bytes:
    """Returns the archive, which depends only on the arguments."""
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_METADATA_NAME), msgspec.json.encode(metadata, order="sorted"))
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return output.getvalue()


def compute_digest(archive: bytes) -> str:
    return hashlib.sha256(archive).hexdigest()


class ActivitySource:
    """An archive that workers run with `search_path` as their `sys.path`. It is extracted under `cache_dir`."""

    def __init__(self, archive: bytes, cache_dir: Path, search_path: list[str]) -> None:
        self.search_path = search_path
        self._archive = zipfile.ZipFile(io.BytesIO(archive))
        self._directory = cache_dir.absolute() / "activities" / compute_digest(archive)
        self.metadata = msgspec.json.decode(self._archive.read(_METADATA_NAME), type=SourceMetadata)

    def find_missing_requirements(self) -> dict[str, str]:
        """Returns the entries of `metadata.requirements` that are not installed. Imports nothing."""
        requirements = self.metadata.requirements
        if not all(map(importlib.util.find_spec, requirements)):
            # The package may have been installed since this process last searched. This imports `importlib.metadata`.
            importlib.invalidate_caches()
        return {
            package: location for package, location in requirements.items() if not importlib.util.find_spec(package)
        }

    def extract_files(self) -> str:
        """Returns the directory that has the archive's files, creating it if the cache lacks it."""
        directory = self._directory
        if not self._is_extracted():
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _remove_unused_directories(directory.parent)
            with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
                # Each file is replaced atomically, since workers of another host may be using the directory.
                for name in self._archive.namelist():
                    staged = Path(self._archive.extract(name, staging_directory))
                    target = directory / staged.relative_to(staging_directory)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    staged.replace(target)
        os.utime(directory)
        return str(directory)

    def _is_extracted(self) -> bool:
        try:
            return all(
                (self._directory / name).read_bytes() == self._archive.read(name) for name in self._archive.namelist()
            )
        except OSError:
            return False


def _remove_unused_directories(parent: Path) -> None:
    for directory in parent.iterdir():
        with contextlib.suppress(OSError):
            if directory.stat().st_mtime < time.time() - _UNUSED_DIRECTORY_SECONDS:
                shutil.rmtree(directory)
