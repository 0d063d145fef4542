"""Authentication by token, and the Host and Origin checks that block cross-site requests to a local server."""

import contextlib
import hmac
import re
import time
from collections.abc import Mapping
from pathlib import Path

from ..agents.runtime import Runtime
from ..api import tokens
from ..client.server_info import write_privately
from ..errors import InvalidRequest, StorageError, Unauthorized, Unavailable
from ..net.loopback import is_loopback
from ..settings import Settings, format_setting_name
from .responses import Forbidden

_MIN_TOKEN_CHARACTERS = 16
#: Proxies add these headers. A client that connects directly does not send them.
_PROXY_HEADERS = frozenset(
    {b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto", b"x-real-ip"}
)
_PORT_SUFFIX = re.compile(r":\d*\Z")


def check_bind(settings: Settings) -> None:
    if not is_loopback(settings.bind) and len(settings.token) < _MIN_TOKEN_CHARACTERS:
        raise InvalidRequest(
            f"{settings.bind} is not a loopback address, so the server needs a token: set PERDURE_TOKEN to "
            f"at least {_MIN_TOKEN_CHARACTERS} random characters, as from `openssl rand -hex 24`"
        )


def load_admin_token(directory: Path) -> str:
    """Returns the admin token in `directory`, creating it if needed. It persists, so sign-in links stay valid."""
    path = directory / "token"
    try:
        token = path.read_text("utf-8-sig").strip() if path.exists() else ""
        if token:
            path.chmod(0o600)
    except (OSError, UnicodeError) as error:
        raise StorageError(f"cannot read {path}: {error}") from None
    if not token:
        token = tokens.generate_token()
        write_privately(path, f"{token}\n".encode())
    return token


def get_host_name(host_header: bytes) -> str:
    return _PORT_SUFFIX.sub("", host_header.decode("latin-1").lower())


class AccessControl:
    """Authenticates requests.

    With `require_token`, no call is anonymous. `local_token` is an admin token for commands on this machine.
    `mounted_admin_token` is given if another application serves the requests, under any Host header.
    """

    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        local_token: str,
        *,
        require_token: bool,
        mounted_admin_token: str = "",
    ) -> None:
        self._allow_anonymous = settings.allow_anonymous and not require_token
        # A proxy forwards its client's Host header, so with `allow_host` any request may be proxied.
        self._require_token = require_token or bool(settings.allow_host)
        self._runtime = runtime
        self._cache_seconds = tokens.NO_TOKENS_CACHE_SECONDS if settings.database else 0
        self._no_tokens_until = 0.0
        self._token = (mounted_admin_token or settings.token).encode()
        self._local_token = local_token.encode()
        self._is_loopback = is_loopback(settings.bind) and not mounted_admin_token
        self._allowed_hosts = {_PORT_SUFFIX.sub("", name.lower()) for name in settings.allow_host}
        self._last_allowed_host: bytes | None = None

    def check_origin(self, host: bytes, origin: bytes | None) -> None:
        if self._is_loopback and host != self._last_allowed_host:
            # DNS rebinding: another site can resolve its own name to 127.0.0.1, which makes its pages same-origin.
            name = get_host_name(host)
            if name and not is_loopback(name) and name not in self._allowed_hosts:
                raise Forbidden(
                    f"the Host {name[:200]!r} is not allowed; to allow it, use {format_setting_name('allow_host')}"
                )
            self._last_allowed_host = host
        if origin is not None and origin.lower() not in (b"http://" + host.lower(), b"https://" + host.lower()):
            raise Forbidden(f"cross-origin requests are not allowed; see {format_setting_name('allow_origin')}")

    async def requires_token(self, headers: Mapping[bytes, bytes]) -> bool:
        """Returns whether a request with `headers` must have a token."""
        if self._allow_anonymous:
            return False
        if not self._require_token and (now := time.monotonic()) >= self._no_tokens_until:
            # While the database is unavailable, the cached result applies and the call waits.
            with contextlib.suppress(Unavailable):
                if await self._runtime.run_read(lambda: tokens.has_issued_tokens(self._runtime.store)):
                    self._require_token = True
                self._no_tokens_until = now + self._cache_seconds
        return self._require_token or not _PROXY_HEADERS.isdisjoint(headers)

    def _is_admin_token(self, token: bytes) -> bool:
        is_match = hmac.compare_digest(token, self._token) or hmac.compare_digest(token, self._local_token)
        return is_match and bool(token)

    def require_admin(self, authorization: bytes | None) -> None:
        if not self._is_admin_token(_parse_bearer_token(authorization)):
            raise Unauthorized(
                "this needs the admin token: the server's PERDURE_TOKEN, or else the file `token` in its data directory"
            )

    async def authenticate_request(self, headers: Mapping[bytes, bytes]) -> str | None:
        """Returns the caller's principal as JSON, or None if it is anonymous. Raises Unauthorized otherwise."""
        authorization = headers.get(b"authorization")
        if authorization is None and not await self.requires_token(headers):
            return None
        token = _parse_bearer_token(authorization)
        if self._is_admin_token(token):
            return tokens.ADMIN_PRINCIPAL
        if token and (
            principal := await self._runtime.run_read(lambda: tokens.find_principal(self._runtime.store, token))
        ):
            return principal
        raise Unauthorized("the token is not known" if token else "this needs the header `Authorization: Bearer TOKEN`")


def _parse_bearer_token(authorization: bytes | None) -> bytes:
    scheme, _, token = (authorization or b"").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
