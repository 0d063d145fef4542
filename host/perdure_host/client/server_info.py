"""Server discovery: a server writes `server.json` to its data directory, where commands find it.

A killed server leaves the file behind, and any process may then bind its port. So a client sends the token only to a
process that has just proved that it knows the file's `secret`, which is regenerated at each start.
"""

import contextlib
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ..errors import StorageError

PROOF_HEADER = "perdure-proof"
_FILE_NAME = "server.json"


class ServerInfo(msgspec.Struct, frozen=True):
    url: str
    #: An admin token that is valid until this server stops. It is never the configured one.
    token: str
    secret: str = msgspec.field(default_factory=secrets.token_hex)
    #: The data directory's inode. A copy of the directory has this file too, but does not belong to that server.
    inode: int | None = None

    def compute_proof(self, challenge: bytes) -> str:
        return hmac.new(self.secret.encode(), challenge, "sha256").hexdigest()


@contextlib.contextmanager
def publish_server_info(server_info: ServerInfo, directory: Path) -> Iterator[None]:
    write_privately(
        directory / _FILE_NAME, msgspec.json.encode(msgspec.structs.replace(server_info, inode=directory.stat().st_ino))
    )
    try:
        yield
    finally:
        (directory / _FILE_NAME).unlink(missing_ok=True)


def read_server_info(directory: Path) -> ServerInfo | None:
    try:
        server_info = msgspec.json.decode((directory / _FILE_NAME).read_bytes(), type=ServerInfo)
        return server_info if server_info.inode in (None, directory.stat().st_ino) else None
    except OSError, msgspec.DecodeError:
        return None


def write_privately(path: Path, data: bytes) -> None:
    """Writes `data` to `path` atomically. The file has mode 0600 from its creation."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary_path, path)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from None
