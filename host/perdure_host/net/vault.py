"""The stored form of a secret: its hosts unencrypted, and its value under a key that is kept outside the store."""

import asyncio
import contextlib
import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from ..disk import sync_directory
from ..errors import InvalidRequest, StorageError
from .guard import Targets

NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]*"
KEY_VARIABLE = "PERDURE_SECRET_KEY"
# Responses are searched for the value, so a shorter one would cause false matches.
_MIN_CHARACTERS = 4
_MAX_CHARACTERS = 32 << 10
# The stored secrets whose keys `_derive_key` has cached.
_derived_records: set[str] = set()


class Record(msgspec.Struct, frozen=True):
    hosts: list[str]
    salt: bytes
    nonce: bytes
    ciphertext: bytes


class DecryptionError(Exception):
    """The key is not the one that the secret was set with."""


def decode_record(stored: str) -> Record:
    return msgspec.json.decode(stored, type=Record)


@functools.lru_cache(maxsize=1024)
def read_allowed_hosts(stored: str) -> Targets:
    return Targets(decode_record(stored).hosts, "--for")


def encrypt_secret(name: str, value: str, hosts: Sequence[str]) -> str:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    if not re.fullmatch(NAME, name):
        raise InvalidRequest(f"{name!r} cannot name a secret: use letters, digits, '_', '.' and '-'")
    Targets(hosts, "--for")
    if not _MIN_CHARACTERS <= len(value) <= _MAX_CHARACTERS:
        raise InvalidRequest(f"a secret has {_MIN_CHARACTERS} to {_MAX_CHARACTERS:,} characters, not {len(value):,}")
    if not value.isprintable() or value != value.strip():
        raise InvalidRequest("a secret goes in a header, so it is one line of text with no space at either end")
    salt, nonce = os.urandom(16), os.urandom(12)
    ciphertext = AESGCM(_derive_key(_load_key(create=True), salt)).encrypt(
        nonce, value.encode(), _build_associated_data(name, hosts)
    )
    return msgspec.json.encode(Record(list(hosts), salt, nonce, ciphertext)).decode()


def decrypt_secret(name: str, stored: str) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    record = decode_record(stored)
    try:
        cipher = AESGCM(_derive_key(_load_key(create=False), record.salt))
        return cipher.decrypt(record.nonce, record.ciphertext, _build_associated_data(name, record.hosts))
    except InvalidTag, StorageError:
        raise DecryptionError(
            f"the secret {name} was set under another key; give the host that key in {KEY_VARIABLE}, "
            "or set the secret again"
        ) from None


async def derive_keys(sealed: Mapping[str, str], host: str, port: int) -> None:
    """Decrypts each secret of `host` and `port` once on a thread, since deriving its key takes about 50 ms."""
    for name, stored in sealed.items():
        if stored not in _derived_records and read_allowed_hosts(stored).has(host, port):
            # The error is reported if the request uses the secret.
            with contextlib.suppress(DecryptionError):
                await asyncio.to_thread(decrypt_secret, name, stored)
            _derived_records.add(stored)


def _build_associated_data(name: str, hosts: Sequence[str]) -> bytes:
    """Returns the data that is authenticated with the value, so that write access to the store cannot redirect a
    secret.
    """
    return msgspec.json.encode([name, list(hosts)])


@functools.lru_cache(maxsize=1024)
def _derive_key(key: bytes, salt: bytes) -> bytes:
    """Derives an encryption key from `key`, which may be a passphrase."""
    return hashlib.scrypt(key, salt=salt, n=2**14, r=8, p=1, dklen=32)


def _load_key(*, create: bool) -> bytes:
    if given := os.environ.get(KEY_VARIABLE):
        return os.fsencode(given).strip()
    from platformdirs import user_config_path

    path = user_config_path("perdure") / "secret.key"
    try:
        if create and not path.exists():
            _create_key_file(path)
        return path.read_bytes().strip()
    except OSError as error:
        raise StorageError(f"cannot use the key file {path} ({error.strerror}); set {KEY_VARIABLE}") from None


def _create_key_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Only its owner can read such a file. A link, unlike a rename, leaves another process's key in place.
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(f"{os.urandom(32).hex()}\n".encode())
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)
    sync_directory(path.parent)
