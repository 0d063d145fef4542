"""The framing of `multipart/mixed` payloads.

The boundary occurs in no body, and depends only on the bodies. The decoder accepts exactly what the encoder
produces, except that header names may have any case and order. The standard library's parser is not used:
it repairs corrupt input, and is slow on large bodies.
"""

import hashlib
import re
from collections.abc import Mapping

from perdure.errors import SnapshotError
from perdure.snapshots.parts import SnapshotPart

_MIME_TYPE = re.compile(r"multipart/mixed; boundary=([A-Za-z0-9'+_.-]{1,70})")
_DISPOSITION = re.compile(r'attachment; name="([^"\r\n]+)"')
_FIRST_BOUNDARY = "perdure-3f9c1e7a5b2d4c68a0e1f7d39b5c2e84"


def _choose_boundary(bodies: list[bytes]) -> str:
    boundary = _FIRST_BOUNDARY
    while any(boundary.encode() in body for body in bodies):
        # A body cannot feasibly contain its own hash, so this loop runs at most once.
        digest = hashlib.sha256(boundary.encode())
        for body in bodies:
            digest.update(body)
        boundary = f"perdure-{digest.hexdigest()[:32]}"
    return boundary


def encode_parts(parts: Mapping[str, SnapshotPart]) -> tuple[str, list[bytes]]:
    """Return the MIME type and the payload as a list of chunks. Bodies are not copied."""
    boundary = _choose_boundary([part.data for part in parts.values()])
    chunks = []
    for name, part in parts.items():
        headers = f'Content-Disposition: attachment; name="{name}"\r\nContent-Type: {part.content_type}'
        chunks += [f"--{boundary}\r\n{headers}\r\n\r\n".encode(), part.data, b"\r\n"]
    return f"multipart/mixed; boundary={boundary}", [*chunks, f"--{boundary}--\r\n".encode()]


def _create_format_error(reason: str) -> SnapshotError:
    return SnapshotError(f"malformed multipart snapshot: {reason}")


def decode_parts(mime_type: str, payload: bytes) -> dict[str, SnapshotPart]:
    """Return the parts by their encoded names, in order."""
    match = _MIME_TYPE.fullmatch(mime_type)
    if match is None:
        raise _create_format_error(f"the MIME type {mime_type!r} gives no valid boundary")
    boundary = match[1].encode()
    opening, closing = b"--%b\r\n" % boundary, b"--%b--\r\n" % boundary
    parts: dict[str, SnapshotPart] = {}
    position = 0
    while payload.startswith(opening, position):
        position += len(opening)
        headers_end = payload.find(b"\r\n\r\n", position)
        if headers_end < 0:
            raise _create_format_error("a part's headers do not end")
        name, content_type = _read_headers(payload[position:headers_end])
        start = headers_end + 4
        end = payload.find(boundary, start) - 4
        if end < start or not payload.startswith(b"\r\n--", end):
            raise _create_format_error(f"part {name!r} does not end at a boundary")
        if name in parts:
            raise _create_format_error(f"part {name!r} is repeated")
        parts[name] = SnapshotPart(payload[start:end], content_type)
        position = end + 2
    if len(payload) != position + len(closing) or not payload.endswith(closing):
        raise _create_format_error(f"expected a boundary, or the closing one and nothing more, at byte {position}")
    return parts


def _read_headers(block: bytes) -> tuple[str, str]:
    try:
        lines = [line.partition(": ") for line in block.decode().split("\r\n")]
    except UnicodeDecodeError:
        raise _create_format_error("a header is not UTF-8") from None
    headers = {name.lower(): value for name, _, value in lines}
    if len(lines) != 2 or headers.keys() != {"content-disposition", "content-type"}:
        raise _create_format_error("a part must have one Content-Disposition, one Content-Type and no other header")
    disposition = _DISPOSITION.fullmatch(headers["content-disposition"])
    if disposition is None:
        raise _create_format_error('Content-Disposition must be attachment; name="..."')
    return disposition[1], headers["content-type"]
