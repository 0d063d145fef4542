"""Keeps a guest's own credentials out of the oplog when the peer echoes them.

The stored response has a reference in place of each, and the guest gets them back from its request, which replay has
matched. The substitution is lossless, so a false positive is harmless.
"""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from perdure._runtime.redaction import CREDENTIAL_NAME

from .messages import Request, Response

_IN_HEADER_NAME = re.compile(CREDENTIAL_NAME, re.IGNORECASE)
_IN_QUERY = re.compile(rf"[?&](?=[^=&?]*(?:{CREDENTIAL_NAME}))[^=&?]*=([^&]{{8,}})".encode(), re.IGNORECASE)
_WORD = re.compile(rb'[^\s;,="]{8,}')


def _list_request_texts(request: Request) -> list[bytes]:
    return [request.url.encode(), *(value.encode("latin-1", "replace") for _, value in request.headers)]


def _find_credentials(request: Request) -> Iterator[tuple[bytes, bytes]]:
    """Returns each credential with its location: the index of its text, and its start and end offsets."""
    url, *values = _list_request_texts(request)
    for found in _IN_QUERY.finditer(url):
        yield found[1], b"0.%d.%d" % found.span(1)
    for number, ((name, _), value) in enumerate(zip(request.headers, values, strict=True), 1):
        if _IN_HEADER_NAME.search(name):
            for found in _WORD.finditer(value):
                yield found[0], b"%d.%d.%d" % (number, *found.span())


def list_credentials(request: Request) -> list[bytes]:
    return [credential for credential, _ in _find_credentials(request)]


def rewrite_response(response: Response, rewrite: Callable[[bytes], bytes]) -> Response:
    """Applies `rewrite` to the reason phrase, each header's name and value, and the body."""

    def rewrite_text(text: str) -> str:
        return rewrite(text.encode("latin-1")).decode("latin-1")

    return response._replace(
        headers=[(rewrite_text(name), rewrite_text(value)) for name, value in response.headers],
        body=rewrite(response.body),
        reason=response.reason and rewrite_text(response.reason),
    )


class ChunkAligner:
    """Moves the boundaries between the chunks of a stream so that none lies within one of `patterns`.

    Each chunk that it returns can then be searched alone. It holds back only an end that may begin a pattern.
    """

    def __init__(self, patterns: Collection[bytes]) -> None:
        self._patterns = sorted(filter(None, patterns), key=len, reverse=True)
        self._held = b""

    def align_chunk(self, chunk: bytes, *, is_last: bool) -> bytes:
        data = self._held + chunk
        end = len(data) if is_last else self._find_partial_match(data, 0)
        if end < len(data) and (found := [pattern for pattern in self._patterns if pattern in data]):
            # A whole match that begins earlier takes precedence, as it does in a search of the whole body.
            for match in re.finditer(b"|".join(map(re.escape, found)), data):
                if match.start() < end < match.end():
                    end = self._find_partial_match(data, match.end())
        self._held = data[end:]
        return data[:end]

    def _find_partial_match(self, data: bytes, start: int) -> int:
        """Returns the first offset from `start` at which the rest of `data` is a proper prefix of a pattern."""
        first = len(data)
        for pattern in self._patterns:
            offset = max(start, len(data) - len(pattern) + 1)
            while (offset := data.find(pattern[0], offset, first)) >= 0 and not pattern.startswith(data[offset:]):
                offset += 1
            if offset >= 0:
                first = offset
        return first


def _encode_response(response: Response, mark: str | None) -> tuple[Any, ...]:
    if response.reason is None:
        return (*response[:3], mark) if mark else response[:3]
    return *response[:3], mark, *response[3:]


def _create_masker(request: Request, texts: list[bytes]) -> tuple[Callable[[bytes], bytes], str] | None:
    """Returns a function that replaces the credentials found in `texts` with references, and their random mark."""
    locations = {
        credential: location
        for credential, location in _find_credentials(request)
        if any(credential in text for text in texts)
    }
    if not locations:
        return None
    mark = os.urandom(8).hex()
    pattern = re.compile(b"|".join(map(re.escape, sorted(locations, key=len, reverse=True))))

    def format_reference(found: re.Match[bytes]) -> bytes:
        return b"{{request.%s.%s}}" % (locations[found[0]], mark.encode())

    return functools.partial(pattern.sub, format_reference), mark


def mask_credentials(request: Request, response: Response) -> tuple[Any, ...]:
    """The stored form: the status, headers and body, the random mark of any references, and the other fields."""
    head = "\n".join([response.reason or "", *(value for _, value in response.headers)]).encode("latin-1")
    if masker := _create_masker(request, [response.body, head]):
        return _encode_response(rewrite_response(response, masker[0]), masker[1])
    return _encode_response(response, None)


def unmask_credentials(request: Request, stored: Any) -> Response:
    response = Response(*stored[:3], *stored[4:])
    if len(stored) == 3 or stored[3] is None:
        return response
    return rewrite_response(response, lambda data: unmask_chunk(request, data, stored[3]))


def mask_chunk(request: Request, data: bytes) -> tuple[bytes, str | None]:
    """Returns the stored form of a part of a body, and the random mark of any references."""
    masker = _create_masker(request, [data])
    return (masker[0](data), masker[1]) if masker else (data, None)


def unmask_chunk(request: Request, data: bytes, mark: str | None) -> bytes:
    if mark is None:
        return data
    texts = _list_request_texts(request)

    def resolve_reference(found: re.Match[bytes]) -> bytes:
        number, start, stop = map(int, found.groups())
        return texts[number][start:stop]

    return re.sub(rb"\{\{request\.(\d+)\.(\d+)\.(\d+)\.%s\}\}" % mark.encode(), resolve_reference, data)
