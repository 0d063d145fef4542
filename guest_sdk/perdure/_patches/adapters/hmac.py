"""Patches `hmac`, so that the host does the computation when a key or an operand contains a secret's placeholder."""

import functools
import re
import sys
from collections.abc import Buffer, Callable
from typing import Any

from perdure._runtime import bindings, current, secret_tags

_TAGGED_PLACEHOLDER = rb"\{\{secret\.([\w.-]+)\}\}~r?[0-9a-f]{32}"


def _has_placeholder(data: bytes) -> bool:
    return any(tag.encode() in data for tag in secret_tags.tags)


def is_secret_key(key: object) -> bool:
    if not isinstance(key, bytes | bytearray | memoryview):
        return False
    if _has_placeholder(data := bytes(key)):
        return True
    if found := re.search(_TAGGED_PLACEHOLDER, data):
        raise LookupError(f"the key has an outdated placeholder of the secret {found[1].decode()}; call secret() again")
    return False


def _call_host[T](function: Callable[..., T], *arguments: object) -> T:
    try:
        return function(*arguments, secret_tags.tags)
    except bindings.Err as error:
        raise LookupError(error.value) from None


def _require_instance() -> None:
    if not current.is_sealed:
        raise LookupError("a secret has no value while the app is built; compute with it in a method")


def compute_derived_hmac(algorithm: str, key: bytes, derivation: list[bytes], message: bytes) -> str:
    """Return the hexadecimal HMAC of `message`, under the key that chaining `key` through `derivation` gives."""
    _require_instance()
    bindings.send_data(secret_tags.strip_build_tags(message))
    steps = [step.decode("latin-1") for step in derivation]
    return _call_host(bindings.secrets.derived_hmac, algorithm, key.decode("latin-1"), steps)


class _HostHmac:
    """The backend of an `hmac.HMAC` with a secret key. It buffers the message and calls the host for each digest."""

    def __init__(self, name: str, key: bytes, message: Buffer) -> None:
        self.name, self._key, self._message = name, key, bytearray(memoryview(message))

    def update(self, data: Buffer) -> None:
        self._message += memoryview(data)

    def copy(self) -> _HostHmac:
        return _HostHmac(self.name, self._key, self._message)

    def hexdigest(self) -> str:
        _require_instance()
        # The signature must be that of the body which a peer receives.
        bindings.send_data(secret_tags.strip_build_tags(bytes(self._message)))
        return _call_host(bindings.secrets.hmac, self.name.removeprefix("hmac-"), self._key.decode("latin-1"))

    def digest(self) -> bytes:
        return bytes.fromhex(self.hexdigest())


def patch_hmac(hmac: Any) -> None:
    """Patch `hmac`. The module `secrets` takes its `compare_digest` from there."""
    construct, compute_digest, compare = hmac.HMAC.__init__, hmac.digest, hmac.compare_digest

    @functools.wraps(construct)
    def construct_hmac(mac: Any, key: Any, msg: Any = None, digestmod: Any = "") -> None:
        if not is_secret_key(key):
            construct(mac, key, msg, digestmod)
            return
        # This validates the arguments, and sets the name and the sizes.
        construct(mac, key, None, digestmod)
        name = mac.name
        if mac.digest_size != hmac.HMAC(b"", None, name.removeprefix("hmac-")).digest_size:
            raise ValueError(f"with a secret as the key, {name} must have its default parameters")
        mac._hmac = _HostHmac(name, bytes(key), b"" if msg is None else msg)

    @functools.wraps(compute_digest)
    def digest(key: Any, msg: Any, digest: Any) -> Any:
        if is_secret_key(key):
            return hmac.HMAC(bytes(key), msg, digest).digest()
        return compute_digest(key, msg, digest)

    @functools.wraps(compare)
    def compare_digest(left: Any, right: Any, /) -> Any:
        # This also raises the TypeError for mixed types and for text that is not ASCII.
        is_equal = compare(left, right)
        operands = [operand.encode() if isinstance(operand, str) else bytes(operand) for operand in (left, right)]
        if not any(map(_has_placeholder, operands)):
            return is_equal
        _require_instance()
        return _call_host(bindings.secrets.compare, *(operand.decode("latin-1") for operand in operands))

    hmac.HMAC.__init__, hmac.digest, hmac.compare_digest = construct_hmac, digest, compare_digest
    if (secrets := sys.modules.get("secrets")) is not None:
        vars(secrets)["compare_digest"] = compare_digest
