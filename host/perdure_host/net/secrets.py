"""Injects secrets into a request's headers, and redacts them from everything that the peer sends.

A placeholder is expanded only if a tag follows it. The guest's own tags mark the results of `secret`. A redaction tag
marks a placeholder that the host put into a peer's data, so that the data is restored when the agent sends it back.
"""

import base64
import binascii
import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol
from urllib.parse import quote, quote_plus, unquote, urlsplit

from . import vault
from .guard import format_host_port
from .messages import HttpError, Request

_PLACEHOLDER = re.compile(rb"\{\{secret\.(%s)\}\}(~r?[0-9a-f]{32})?" % vault.NAME.encode())
# Also as a form or a query escapes it.
_REDACTED_VALUE = re.compile(
    rb"(?:\{\{|%%7[Bb]%%7[Bb])secret\.(%s)(?:\}\}|%%7[Dd]%%7[Dd])(~r[0-9a-f]{32})?" % vault.NAME.encode()
)
_BASIC = b"basic "


class SecretSource(Protocol):
    """The stored secrets, as one agent uses them."""

    async def fetch_sealed(self) -> Mapping[str, str]:
        """The stored form of each secret, by name."""

    def derive_redaction_tag(self, sealed: str) -> bytes:
        """32 hexadecimal digits that are specific to the agent and to this value of the secret."""

    def mark_redacted(self, name: str) -> None:
        """Records that some peer's data has had the secret's value replaced."""

    def was_redacted(self, name: str) -> bool: ...


def expand_placeholders(data: bytes, tags: Sequence[str], get_value: Callable[[str], bytes]) -> bytes:
    """Replaces each placeholder that has one of `tags`, and leaves any other as it is."""
    return _PLACEHOLDER.sub(
        lambda found: get_value(found[1].decode()) if found[2] and found[2].decode() in tags else found[0], data
    )


def strip_tags(data: bytes, tags: Sequence[str]) -> bytes:
    for tag in tags:
        data = data.replace(tag.encode(), b"")
    return data


def rewrite_header(value: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
    """Applies `rewrite` to a header's value or, since libraries encode a Basic login, to the login in it."""
    if value[: len(_BASIC)].lower() == _BASIC:
        with contextlib.suppress(binascii.Error):
            if _PLACEHOLDER.search(login := base64.b64decode(value[len(_BASIC) :], validate=True)):
                return value[: len(_BASIC)] + base64.b64encode(rewrite(login))
    return rewrite(value)


class Secrets:
    """The secrets of one host and port. `private` means that the connection is encrypted or trusted.

    With `tags=None` the guest's placeholders have no tag, so every one in a header is expanded.
    """

    def __init__(
        self,
        source: SecretSource,
        sealed: Mapping[str, str],
        tags: Sequence[str] | None,
        host: str,
        port: int,
        *,
        private: bool,
    ) -> None:
        self._source, self._tags, self._host, self._port, self._private = source, tags, host, port, private
        self._sealed = sealed
        self.values: dict[str, bytes] = {}
        self._locked: dict[str, str] = {}
        #: For each encoding in which a peer may echo a value: its replacement, and the secret's name.
        self._replacements: dict[bytes, tuple[bytes, str | None]] = {}
        self._redacted_names: set[str] = set()
        self._has_placeholder = False
        # A peer may echo a value from an earlier request, so all of its secrets are searched for.
        for name, stored in self._sealed.items():
            if vault.read_allowed_hosts(stored).has(host, port):
                try:
                    value = self.values[name] = vault.decrypt_secret(name, stored)
                except vault.DecryptionError as locked:
                    self._locked[name] = str(locked)
                else:
                    placeholder = b"{{secret.%s}}" % name.encode()
                    self._replacements |= dict.fromkeys(_list_encodings(value), (placeholder, name))
                    if tags is not None:
                        self._replacements[value] = placeholder + self._get_redaction_tag(name), name

    def _get_redaction_tag(self, name: str) -> bytes:
        return b"~r" + self._source.derive_redaction_tag(self._sealed.get(name, ""))

    def fill_path(self, url: str, path: str) -> str:
        """Returns the escaped `path` of `url` with a peer's data restored. A secret in `url` is an error."""
        for found in _PLACEHOLDER.finditer(unquote(url).encode()):
            if not (found[2] or b"").startswith(b"~r"):
                raise HttpError("invalid", "a secret is filled in only in headers, not in the URL")
        return self.restore_redacted_values(path.encode()).decode()

    def fill_headers(self, request: Request) -> list[tuple[str, bytes]]:
        """Call this last: it refuses a custom Host header if any part of the request has a placeholder."""
        filled = [(name, self._fill_header(value.encode("latin-1", "replace"))) for name, value in request.headers]
        # Virtual hosts share one address, and this header selects among them.
        hosts = {value for name, value in request.headers if name.lower() == "host"}
        if self._has_placeholder and hosts - {urlsplit(request.url).netloc}:
            raise HttpError("denied", "a request with a secret cannot set the Host header")
        return filled

    def _fill_header(self, value: bytes) -> bytes:
        def remove_tags(data: bytes) -> bytes:
            return strip_tags(data, self._tags or ())

        filled = rewrite_header(value, lambda data: remove_tags(_PLACEHOLDER.sub(self._expand_placeholder, data)))
        if filled != value and value[: len(_BASIC)].lower() == _BASIC:
            inert_token = rewrite_header(value, remove_tags)[len(_BASIC) :]
            self._replacements = (
                dict.fromkeys(_list_encodings(filled[len(_BASIC) :]), (inert_token, None)) | self._replacements
            )
        return filled

    def _expand_placeholder(self, placeholder: re.Match[bytes]) -> bytes:
        name, tag = placeholder[1].decode(), placeholder[2]
        self._has_placeholder = True
        if self._tags is None:
            return self._get_value(name) + (tag or b"")
        if tag is None:
            return placeholder[0]
        if tag.decode() not in self._tags and tag != self._get_redaction_tag(name):
            raise HttpError("denied", f"a header has an outdated placeholder of the secret {name}; call secret() again")
        return self._get_value(name)

    def _get_value(self, name: str) -> bytes:
        target = format_host_port(self._host, self._port)
        if name in self._locked:
            raise HttpError("denied", self._locked[name])
        if name not in self.values:
            missing = f"is not for {target}" if name in self._sealed else "is not set"
            raise HttpError(
                "denied", f"the secret {name} {missing}; use `perdure secret set {name} --for {self._host}`"
            )
        if not self._private:
            raise HttpError(
                "denied", f"the secret {name} would travel unencrypted; use https, or name {target} with --allow-net"
            )
        return self.values[name]

    def restore_redacted_values(self, data: bytes) -> bytes:
        """Undoes `redact_secrets` in outgoing data. Raises HttpError for a redacted value that it cannot restore."""
        return _REDACTED_VALUE.sub(self._restore_value, data) if b"secret." in data else data

    def _restore_value(self, placeholder: re.Match[bytes]) -> bytes:
        name, tag = placeholder[1].decode(), placeholder[2]
        if tag == self._get_redaction_tag(name):
            # The host cannot know how the surrounding format escapes a value with special characters.
            if len(_list_encodings(value := self._get_value(name))) == 1:
                self._has_placeholder = True
                return value
        elif tag is None and not (name in self._sealed and self._source.was_redacted(name)):
            return placeholder[0]
        raise HttpError(
            "denied",
            f"the data has a placeholder of the secret {name}, which has replaced that secret's value in a peer's data "
            "and cannot be restored here; give the secret a random value that occurs in no data",
        )

    def list_encoded_values(self) -> list[bytes]:
        return list(self._replacements)

    def redact_secrets(self, data: bytes) -> bytes:
        # Longest first, and in one pass: one secret may be part of another, or of a placeholder.
        found = sorted((echo for echo in self._replacements if echo in data), key=len, reverse=True)
        return re.sub(b"|".join(map(re.escape, found)), self._redact_value, data) if found else data

    def _redact_value(self, found: re.Match[bytes]) -> bytes:
        replacement, name = self._replacements[found[0]]
        if name and name not in self._redacted_names:
            self._source.mark_redacted(name)
            self._redacted_names.add(name)
        return replacement

    def hide_text(self, text: str) -> str:
        return self.redact_secrets(text.encode(errors="replace")).decode(errors="replace")


def _list_encodings(value: bytes) -> set[bytes]:
    """Returns `value` verbatim and in its JSON and URL encodings. Servers often decode a header's bytes as Latin-1."""
    texts = {value.decode(), value.decode("latin-1")}
    escaped = {json.dumps(text, ensure_ascii=only_ascii)[1:-1] for text in texts for only_ascii in (True, False)}
    quoted = {quote(value), quote(value, safe=""), quote_plus(value)}
    return {text.encode() for text in texts | escaped | quoted | {text.replace("/", "\\/") for text in escaped}}
