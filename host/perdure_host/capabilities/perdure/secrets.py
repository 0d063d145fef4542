"""`perdure:agent/secrets`: computations with a secret's value. The oplog has the result and a hash of the inputs."""

import hashlib
import hmac
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...hostcalls.mode import Mode
from ...hostcalls.registry import Interface
from ...hostcalls.session import Session
from ...net import vault
from ...net.secrets import expand_placeholders, strip_tags
from ...oplog.entries import Effect, Read
from ...settings import format_limit_error

secrets = Interface("perdure:agent/secrets@1")
#: The kind of the store's named values that are secrets.
SECRETS = "secret"
#: The kind that marks each secret whose value the host has replaced in a peer's data.
REDACTED_SECRETS = "redacted-secret"


class StoredSecrets:
    """The SecretSource of one agent. It holds no instance, which a job may outlive."""

    def __init__(self, session: Session) -> None:
        self._store, self._salt = session.services.store, session.status.salt
        self._services = session.services

    async def fetch_sealed(self) -> Mapping[str, str]:
        return await self._services.fetch_values(SECRETS)

    def derive_redaction_tag(self, sealed: str) -> bytes:
        return hashlib.sha256(b"redaction " + self._salt + sealed.encode()).hexdigest()[:32].encode()

    def mark_redacted(self, name: str) -> None:
        if not self.was_redacted(name):
            self._store.set_value(REDACTED_SECRETS, name, "true")

    def was_redacted(self, name: str) -> bool:
        return self._store.get_value(REDACTED_SECRETS, name) is not None


class _ComputationError(Exception):
    """The guest gets the message as the function's error."""


def _expand_template(session: Session, template: bytes, tags: Sequence[str]) -> bytes:
    def get_value(name: str) -> bytes:
        if (sealed := session.services.store.get_value(SECRETS, name)) is None:
            raise _ComputationError(f"the secret {name} is not set; use `perdure secret set {name}`")
        return vault.decrypt_secret(name, sealed)

    return expand_placeholders(template, tags, get_value)


def _record_computation(session: Session, function: str, inputs: Sequence[bytes], compute: Callable[[], object]) -> Any:
    """Returns the WIT result of `compute`, or on replay the recorded one."""
    label = secrets.format_label(function)
    if session.mode is Mode.IMPORT:
        return "err", f"{label} is refused while a module is imported; compute it in a method"
    request = session.compute_digest(inputs).hex()
    if recorded := session.replay_read(label, request):
        return recorded.response
    try:
        result = "ok", compute()
    except (_ComputationError, vault.DecryptionError) as error:
        result = "err", str(error)
    if session.mode is Mode.LIVE:
        session.record_step(Read(session.services.clock.now(), label, request, result))
    return result


@secrets.declare_recorder("hmac", effect=Effect.READ_LOCAL)
def compute_hmac(session: Session, algorithm: str, key: str, tags: Sequence[str]) -> Any:
    return _record_hmac(session, "hmac", algorithm, [key], tags)


@secrets.declare_recorder("derived-hmac", effect=Effect.READ_LOCAL)
def compute_derived_hmac(
    session: Session, algorithm: str, key: str, derivation: Sequence[str], tags: Sequence[str]
) -> Any:
    return _record_hmac(session, "derived-hmac", algorithm, [key, *derivation], tags)


def _record_hmac(session: Session, function: str, algorithm: str, key_chain: Sequence[str], tags: Sequence[str]) -> Any:
    """`key_chain` has the key's template, and then the messages from which the final key is derived."""
    chunks, size, message_digest = session.transfer.take_payload()
    template, *derivation = [text.encode("latin-1", "replace") for text in key_chain]

    def compute() -> str:
        if size > (limit := session.settings.max_payload_bytes):
            raise _ComputationError(format_limit_error("the message", size, "max_payload_bytes", limit))
        try:
            digest = _expand_template(session, template, tags)
            for message in (*derivation, b"".join(chunks)):
                digest = hmac.digest(digest, message, algorithm)
            return digest.hex()
        except ValueError, TypeError:
            raise _ComputationError(f"the host has no HMAC for the algorithm {algorithm!r}") from None

    inputs = [algorithm.encode(), strip_tags(template, tags), *derivation, message_digest]
    return _record_computation(session, function, inputs, compute)


@secrets.declare_recorder("compare", effect=Effect.READ_LOCAL)
def compare_values(session: Session, left: str, right: str, tags: Sequence[str]) -> Any:
    templates = [text.encode("latin-1", "replace") for text in (left, right)]

    def compute() -> bool:
        return hmac.compare_digest(*(_expand_template(session, template, tags) for template in templates))

    return _record_computation(session, "compare", [strip_tags(template, tags) for template in templates], compute)
