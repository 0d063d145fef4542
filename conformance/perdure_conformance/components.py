"""Components written by hand, for cases that need a manifest which no SDK would give, or no slow build."""

import json
import re
from pathlib import Path
from typing import Any

from wasmtime import wat2wasm

from .external_guest import GUESTS

RAW = (GUESTS / "raw.wat").read_text(encoding="utf-8")
_DESCRIBING = """(component
  (core module $module
    (memory (export "memory") 1)
    (data (i32.const 0) "{data}")
    (func (export "describe") (result i32) i32.const 0))
  (core instance $instance (instantiate $module))
  (func $describe (result string)
    (canon lift (core func $instance "describe") (memory (core memory $instance "memory"))))
  (instance $guest (export "describe" (func $describe)))
  (export "perdure:agent/guest@1.0.0" (instance $guest)))"""

_SAVING = """(data (i32.const 32768) "{data}")
    (func (export "save") (result i32)
      (call $send (i32.const 32768) (i32.const {size}))
      (call $ok (i32.const {end}) (i32.const {type_size})))"""


def _escape_bytes(data: bytes) -> str:
    return "".join(f"\\{byte:02x}" for byte in data)


def write_describing(directory: Path, *agents: dict[str, Any]) -> Path:
    """Writes a component whose manifest lists `agents`. It can be deployed, and do nothing else."""
    manifest = json.dumps({"agents": agents}).encode()
    # A string is returned as its address and its length.
    data = (8).to_bytes(4, "little") + len(manifest).to_bytes(4, "little") + manifest
    path = directory / "describing.wasm"
    path.write_bytes(wat2wasm(_DESCRIBING.format(data=_escape_bytes(data))))
    return path


def write_raw(directory: Path, text: str = RAW) -> Path:
    """Assembles `guests/raw.wat`, or a variant of it."""
    path = directory / "raw.wasm"
    path.write_bytes(wat2wasm(text))
    return path


def write_saving(directory: Path, agent_type: str, mime_type: str, payload: bytes) -> Path:
    """A `Raw` under another name, whose every snapshot is `payload`."""
    sent = payload.decode("latin-1").encode()
    data = _escape_bytes(sent + mime_type.encode())
    save = _SAVING.format(data=data, size=len(sent), end=32768 + len(sent), type_size=len(mime_type))
    text = re.sub(r'\(func \(export "save"\).*?(?=\n\n)', lambda _: save, RAW, count=1, flags=re.S)
    return write_raw(directory, text.replace(r"\"Raw\"", rf"\"{agent_type}\""))
