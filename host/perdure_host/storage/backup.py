"""Backs up a data directory to one tar file while a host continues to write, and restores it. Both functions block."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import sqlite3
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import IO

from ..disk import sync_directory
from ..errors import Conflict, InvalidRequest, StorageError
from . import watermarks
from .locks import FileLocks
from .sql import check_format
from .sqlite import MIGRATED_FILE_NAME

_DATABASE = "perdure.db"
#: Lists every other member with its SHA-256, as `sha256sum` does. Backups made by format 1 hosts lack it.
_MANIFEST = "SHA256SUMS"
_CONTENT = re.compile(r"content/([0-9a-f]{64})")


def take_backup(directory: Path) -> IO[bytes]:
    """Returns the backup as an unnamed temporary file. It holds neither the admin token nor the secrets' key."""
    try:
        with (
            contextlib.ExitStack() as on_error,
            contextlib.closing(FileLocks()) as locks,
            tempfile.TemporaryDirectory(dir=directory, prefix=".backup-") as scratch,
        ):
            file = on_error.enter_context(tempfile.TemporaryFile(dir=directory))
            copy = Path(scratch, _DATABASE)
            # The copy may refer to a revision that becomes unused before its content is archived.
            locks.share_content_lock(directory)
            # Copied before the database, so that they are not ahead of it.
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(directory / watermarks.FILE_NAME, scratch)
            # One read transaction, which in WAL mode blocks no writer.
            with contextlib.closing(sqlite3.connect(directory / _DATABASE, timeout=30)) as database:
                database.execute("VACUUM INTO ?", (str(copy.resolve()),))
            copy.chmod(0o600)
            # Content is stored before anything refers to it, so a listing made now has all that the copy needs.
            paths = {f"content/{path.name}": path for path in sorted((directory / "content").iterdir())}
            paths = {name: path for name, path in paths.items() if _CONTENT.fullmatch(name)}
            digests = {name: path.name for name, path in paths.items()}
            # The database is the last member, so that a truncated archive is detected.
            for path in filter(Path.exists, [Path(scratch, watermarks.FILE_NAME), copy]):
                paths[path.name], digests[path.name] = path, _hash_file(path)
            with tarfile.open(fileobj=file, mode="w") as archive:
                manifest, member = _format_manifest(digests), tarfile.TarInfo(_MANIFEST)
                member.size = len(manifest)
                archive.addfile(member, io.BytesIO(manifest))
                for name, path in paths.items():
                    archive.add(path, name)
            on_error.pop_all()
            return file
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot back up {directory}: {error}") from None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_manifest(digests: dict[str, str]) -> bytes:
    return "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items())).encode()


def restore_backup(file: Path, directory: Path) -> None:
    """Creates a data directory from a backup. The database is moved in last, after everything has been verified."""
    try:
        if (directory / _DATABASE).exists():
            raise Conflict(f"{directory} has data already; move it away, or name another directory with --data")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory, prefix=".restore-") as name:
            scratch = Path(name)
            _unpack_backup(file, scratch)
            (directory / "content").mkdir(mode=0o700, exist_ok=True)
            for path in (scratch / "content").iterdir():
                path.replace(directory / "content" / path.name)
            sync_directory(directory / "content")
            # These files would be applied to the new database: SQLite would replay the WAL into it.
            for stale in f"{_DATABASE}-wal", f"{_DATABASE}-shm", watermarks.FILE_NAME, MIGRATED_FILE_NAME:
                (directory / stale).unlink(missing_ok=True)
            if (scratch / watermarks.FILE_NAME).exists():
                (scratch / watermarks.FILE_NAME).replace(directory / watermarks.FILE_NAME)
            (scratch / _DATABASE).replace(directory / _DATABASE)
        sync_directory(directory)
    except (tarfile.TarError, EOFError, zlib.error, sqlite3.DatabaseError) as error:
        raise InvalidRequest(f"{file} is not a whole backup: {str(error).partition(':')[0]}") from None
    except OSError as error:
        raise StorageError(f"cannot restore {file} to {directory}: {error}") from None


def _unpack_backup(file: Path, scratch: Path) -> None:
    (scratch / "content").mkdir()
    digests: dict[str, str] = {}
    with tarfile.open(file) as archive:
        for member in archive:
            content = _CONTENT.fullmatch(member.name)
            source = archive.extractfile(member) if member.isfile() else None
            if source is None or not (content or member.name in (_DATABASE, _MANIFEST, watermarks.FILE_NAME)):
                raise tarfile.ReadError(f"it holds {member.name!r}")
            path = scratch / member.name
            path.touch(mode=0o600)
            with path.open("wb") as target:
                shutil.copyfileobj(source, target)
                target.flush()
                os.fsync(target.fileno())
            digests[member.name] = _hash_file(path)
            if content and digests[member.name] != content[1]:
                raise tarfile.ReadError(f"{member.name} is damaged")
    if _DATABASE not in digests:
        raise tarfile.ReadError("it has no database")
    has_manifest = digests.pop(_MANIFEST, None) is not None
    if has_manifest and (scratch / _MANIFEST).read_bytes() != _format_manifest(digests):
        raise tarfile.ReadError(f"its files do not match the checksums in {_MANIFEST}")
    with contextlib.closing(sqlite3.connect(scratch / _DATABASE)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        check_format(version, file)
        if version >= 2 and not has_manifest:
            raise tarfile.ReadError(f"it has no {_MANIFEST}")
        if database.execute("PRAGMA integrity_check").fetchone() != ("ok",):
            raise tarfile.ReadError("its database is damaged")
        database.execute("PRAGMA journal_mode = WAL")
