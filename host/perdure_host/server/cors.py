"""Cross-origin resource sharing, for the origins in the setting `allow_origin`."""

from collections.abc import Iterable, Mapping

from ..api import wire
from ..errors import InvalidRequest
from .responses import Headers, Response

_EXPOSED_HEADERS = f"idempotency-key, retry-after, {wire.ERROR_HEADER}".encode()


def parse_origins(origins: Iterable[str]) -> frozenset[bytes]:
    """Returns each origin as a browser serializes it: in lower case and Punycode, without a default port."""
    return frozenset(map(_parse_origin, origins))


def _parse_origin(text: str) -> bytes:
    from yarl import URL

    try:
        url = URL(text)
        if url.scheme and url.host and "*" not in text and url.path_qs in ("", "/") and not (url.user or url.fragment):
            return str(url.origin()).encode()
    except ValueError:
        pass
    raise InvalidRequest(f"allow_origin takes one origin, such as https://app.example.com, and no path; not {text!r}")


def build_cors_headers(origin: bytes) -> Headers:
    return (b"access-control-allow-origin", origin), (b"access-control-expose-headers", _EXPOSED_HEADERS)


def build_preflight_response(request_headers: Mapping[bytes, bytes], methods: Iterable[str]) -> Response:
    headers = (
        (b"access-control-allow-methods", ", ".join(methods).encode()),
        (b"access-control-allow-headers", request_headers.get(b"access-control-request-headers", b"")),
        (b"access-control-max-age", b"600"),
    )
    return Response(200, b"", headers)
