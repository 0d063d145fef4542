"""Decodes the content codings of a response, within a limit."""

import gzip
import io
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from .messages import Response

CODINGS = frozenset({"gzip", "x-gzip", "deflate", "zstd"})
_CHUNK_BYTES = 64 << 10


class Decoded(NamedTuple):
    #: The decoded bytes, truncated shortly after the limit.
    data: bytes
    is_complete: bool


def list_codings(response: Response) -> list[str]:
    """Returns the content codings of `response`, or none if it has one that cannot be decoded."""
    names = [name for name in response.get_tokens("content-encoding") if name != "identity"]
    return names if CODINGS.issuperset(names) else []


def decode_content(codings: Sequence[str], data: bytes, max_bytes: int) -> Decoded:
    """`codings` are in the order of the Content-Encoding header."""
    is_complete = True
    for coding in reversed(codings):
        data, is_valid = (
            _decode_deflate(data, max_bytes) if coding == "deflate" else _decode_frames(coding, data, max_bytes)
        )
        is_complete &= is_valid
        if len(data) > max_bytes:
            break
    return Decoded(data, is_complete)


def _decode_deflate(data: bytes, max_bytes: int) -> Decoded:
    # Some servers leave out the zlib wrapper.
    for window_bits in (zlib.MAX_WBITS, -zlib.MAX_WBITS):
        decompressor = zlib.decompressobj(window_bits)
        try:
            return Decoded(decompressor.decompress(data, max_bytes + 1), decompressor.eof)
        except zlib.error:
            continue
    return Decoded(b"", False)


def _decode_frames(coding: str, data: bytes, max_bytes: int) -> Decoded:
    errors: tuple[type[Exception], ...] = (EOFError, OSError, zlib.error)
    reader: io.BufferedIOBase
    if coding == "zstd":
        from compression import zstd

        reader, errors = zstd.ZstdFile(io.BytesIO(data)), (*errors, zstd.ZstdError)
    else:
        reader = gzip.GzipFile(fileobj=io.BytesIO(data))
    output = io.BytesIO()
    try:
        while output.tell() <= max_bytes and (chunk := reader.read1(_CHUNK_BYTES)):
            output.write(chunk)
    except errors:
        return Decoded(output.getvalue(), False)
    return Decoded(output.getvalue(), True)


class IncrementalDecoder:
    """Decodes one content coding chunk by chunk. It returns at most `max_bytes` at a time, and keeps the rest."""

    def __init__(self, coding: str, max_bytes: int) -> None:
        self._coding, self._max_bytes = coding, max_bytes
        self._errors: tuple[type[Exception], ...] = (zlib.error,)
        self._decompressor: Any = None
        self._input = b""
        #: Whether `decode(b"")` may return more.
        self.has_pending_output = False

    @property
    def is_complete(self) -> bool:
        """Whether the input so far ends at the end of a frame."""
        return not self._input and (self._decompressor is None or self._decompressor.eof)

    def _create_decompressor(self) -> Any:
        if self._coding == "zstd":
            from compression import zstd

            self._errors = (zstd.ZstdError,)
            return zstd.ZstdDecompressor()
        if self._coding != "deflate":
            return zlib.decompressobj(16 + zlib.MAX_WBITS)
        # Some servers leave out the zlib wrapper, whose two bytes name method 8 and are a multiple of 31.
        has_wrapper = self._input[0] & 0x0F == 8 and int.from_bytes(self._input[:2]) % 31 == 0
        return zlib.decompressobj(zlib.MAX_WBITS if has_wrapper else -zlib.MAX_WBITS)

    def decode(self, data: bytes) -> bytes:
        """Raises ValueError if the data is not valid in the coding."""
        self._input += data
        if self._decompressor is None or self._decompressor.eof:
            if self._decompressor and self._coding != "zstd":
                # As in `decode_content`, gzip may be padded with zeros, and anything after deflate is ignored.
                self._input = b"" if self._coding == "deflate" else self._input.lstrip(b"\0")
            if len(self._input) < 2:
                self.has_pending_output = False
                return b""
            self._decompressor = self._create_decompressor()
        decompressor = self._decompressor
        try:
            output: bytes = decompressor.decompress(self._input, self._max_bytes)
        except self._errors as error:
            raise ValueError(str(error)) from None
        # A ZstdDecompressor keeps its unconsumed input itself.
        self._input = decompressor.unused_data if decompressor.eof else getattr(decompressor, "unconsumed_tail", b"")
        self.has_pending_output = bool(self._input) or (len(output) == self._max_bytes and not decompressor.eof)
        return output
