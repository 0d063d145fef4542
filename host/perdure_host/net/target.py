"""Parses a request's URL. The guard, the secrets and the connection all use this one result."""

import base64
import re
from typing import NamedTuple
from urllib.parse import urlsplit

from yarl import URL

from .guard import normalize_host
from .messages import HttpError

_PATH_AND_QUERY = re.compile(r"[^/]*//[^/?#]*([^#]*)")


class Target(NamedTuple):
    is_secure: bool
    #: ASCII, and without brackets.
    host: str
    port: int
    #: The path and query, escaped.
    path: str = "/"
    #: The Basic credentials for the URL's userinfo, as a header value.
    authorization: str | None = None

    @property
    def authority(self) -> str:
        """The value of the Host header."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.is_secure else 80) else f"{host}:{self.port}"


def parse_target(url: str, scheme: str) -> Target:
    """Raises HttpError unless `url` is valid, and has `scheme` or its secure form."""
    try:
        parsed = URL(url)
        # Retry rules read the URL with urlsplit, which rejects ports that yarl accepts.
        _ = urlsplit(url).port
        host, port, path = parsed.raw_host, parsed.port, parsed.raw_path_qs
        normalize_host(host or "")
    except ValueError:
        raise HttpError("invalid", "the URL is malformed") from None
    if parsed.scheme not in (scheme, f"{scheme}s") or not host or port is None:
        raise HttpError("invalid", f"the URL must begin with {scheme}:// or {scheme}s:// and name a host")
    if url.isascii() and url.isprintable() and " " not in url and (found := _PATH_AND_QUERY.match(url)):
        # A path that is already escaped goes out as it is, since it may be signed.
        path = found[1] if found[1].startswith("/") else f"/{found[1]}"
    authorization = None
    if parsed.raw_user or parsed.raw_password:
        authorization = "Basic " + base64.b64encode(f"{parsed.user or ''}:{parsed.password or ''}".encode()).decode()
    return Target(parsed.scheme != scheme, host, port, path, authorization)
