"""The only module that imports the bindings generated from `wit/`.

Outside a component the bindings do not exist: `IS_WASM_GUEST` is False, and the interfaces are not defined.
"""

import io
import sys
from binascii import a2b_hex

from perdure._runtime.secret_tags import strip_tags

__all__ = [
    "IS_WASM_GUEST",
    "Err",
    "Ok",
    "activities",
    "agents",
    "calls",
    "context",
    "guest",
    "http",
    "http_streams",
    "items",
    "operations",
    "oplog",
    "prepare_payload",
    "promises",
    "receive_data",
    "secrets",
    "send_data",
    "updates",
    "websocket",
]

IS_WASM_GUEST: bool = sys.platform == "wasi"

if IS_WASM_GUEST:
    from componentize_py_types import Err, Ok
    from wit_world.exports import guest
    from wit_world.imports import (
        activities,
        agents,
        calls,
        context,
        http,
        http_streams,
        items,
        operations,
        oplog,
        promises,
        secrets,
        transfer,
        updates,
        websocket,
    )

MAX_TEXT_BYTES = 120 * 1024 * 1024
# Small enough to stay in the processor's cache while it is converted and copied.
_CHUNK_BYTES = 256 * 1024


def prepare_payload(text: str, description: str) -> str:
    """Return the JSON `text` without secret tags. Raise ValueError if it is too long, since the host would trap."""
    if len(text) > MAX_TEXT_BYTES // 4:
        size = len(text) if text.isascii() else len(text.encode())
        if size > MAX_TEXT_BYTES:
            raise ValueError(
                f"{description} is {size} bytes as JSON, over the limit of {MAX_TEXT_BYTES}; pass it in pieces"
            )
    return strip_tags(text) if "~" in text else text


def send_data(data: bytes | bytearray | memoryview) -> None:
    """Append `data` to the transfer buffer, which the next host call that takes data consumes."""
    view = memoryview(data).cast("B")
    for start in range(0, len(view), _CHUNK_BYTES):
        chunk = view[start : start + _CHUNK_BYTES]
        if (text := str(chunk, "latin-1")).isascii():
            transfer.send(text)
        else:
            transfer.send_hex(chunk.hex())


def receive_data() -> bytes:
    """Read all data that the host last placed in the transfer buffer."""
    data = io.BytesIO()  # It grows in place and returns its buffer, whereas a join would copy.
    chunk = b""
    # Each chunk is most likely of the same kind as the one before.
    while chunk := transfer.receive().encode("latin-1") if chunk.isascii() else a2b_hex(transfer.receive_hex()):
        data.write(chunk)
    return data.getvalue()
