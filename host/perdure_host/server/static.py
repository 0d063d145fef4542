"""Serves the inspector's static files. They contain no data: the page requests it from /admin, with the token."""

from pathlib import Path

from ..errors import NotFound
from .responses import NOSNIFF_HEADER, Response

_DIRECTORY = Path(__file__).parent / "inspector"
_CONTENT_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    NOSNIFF_HEADER,
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-cache"),
)


def serve_inspector_file(name: str) -> Response:
    """Returns the file `name`. To prevent path traversal, `name` is matched against the directory listing."""
    for path in _DIRECTORY.glob("*"):
        if path.name == (name or "index.html") and path.suffix in _CONTENT_TYPES:
            return Response(200, path.read_bytes(), ((b"content-type", _CONTENT_TYPES[path.suffix]), *_HEADERS))
    raise NotFound("the inspector has no such file")
