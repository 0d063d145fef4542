"""Splits a large manifest into blobs, so that a snapshot stores only the pages that have changed.

Page boundaries are content-defined, so an insertion shifts no later boundary. Inode numbers and blob keys are hashes,
so any given pair of bytes occurs at random positions.
"""

import re

from . import formats
from .chunks import PutBlob, ReadBlob
from .formats import Manifest, Pages

_MIN_BYTES, _MAX_BYTES = 4 << 10, 64 << 10
_LAST_BYTES = 2 * _MIN_BYTES
_BOUNDARY = re.compile(rb"\xa5[\x80-\x9f]")


def store_pages(manifest: Manifest, put_blob: PutBlob) -> tuple[bytes, list[bytes]]:
    """Returns the manifest's representation in a snapshot, and the keys of its pages."""
    data = formats.encode(manifest)
    keys, start = [], 0
    while len(data) - start > _LAST_BYTES:
        boundary = _BOUNDARY.search(data, start + _MIN_BYTES, start + _MAX_BYTES)
        end = boundary.end() if boundary else start + _MAX_BYTES
        keys.append(put_blob(data[start:end]))
        start = end
    return formats.encode(Pages(keys, data[start:])), keys


def load(stored: bytes, read_blob: ReadBlob) -> tuple[Manifest, list[bytes]]:
    """The inverse of `store_pages`."""
    pages = formats.decode(stored, Pages)
    return formats.decode(b"".join([*map(read_blob, pages.keys), pages.last]), Manifest), pages.keys
