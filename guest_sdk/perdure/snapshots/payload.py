"""The three payload formats: JSON, bytes and multipart. Reading one runs no code of the app."""

from dataclasses import dataclass, field
from typing import Any

from perdure._runtime.context import Principal
from perdure.codec import CodecError, dumps, loads
from perdure.errors import SnapshotError
from perdure.snapshots import multipart
from perdure.snapshots.parts import PART_NAME, SnapshotPart

JSON = "application/json"
BYTES = "application/octet-stream"
_SQLITE = "application/x-sqlite3"
_BYTES_FORMAT = b"\x02"
_BYTES_HEADER = 5


@dataclass
class Contents:
    """The contents of a JSON or multipart payload."""

    principal: Principal
    state: Any
    parts: dict[str, SnapshotPart] = field(default_factory=dict)
    images: dict[str, bytes] = field(default_factory=dict)
    file_databases: dict[str, str] = field(default_factory=dict)


def _create_format_error(reason: str) -> SnapshotError:
    return SnapshotError(f"malformed snapshot: {reason}")


def write_bytes(principal: Principal, data: bytes) -> list[bytes]:
    text = dumps(principal.to_json()).encode()
    return [_BYTES_FORMAT + len(text).to_bytes(4, "big") + text, data]


def read_bytes(payload: bytes) -> tuple[Principal, bytes]:
    start = _BYTES_HEADER + int.from_bytes(payload[1:_BYTES_HEADER], "big")
    if not payload.startswith(_BYTES_FORMAT) or start > len(payload):
        raise _create_format_error("a bytes payload starts with 0x02, a length and that many bytes of principal")
    return _parse_principal(_parse_object(payload[_BYTES_HEADER:start])), payload[start:]


def write_contents(contents: Contents, force_multipart: bool) -> tuple[str, list[bytes]]:
    """Return the MIME type and the payload as a list of chunks."""
    envelope = {"version": 1, "principal": contents.principal.to_json(), "state": contents.state}
    if contents.file_databases:
        envelope["fileDatabases"] = contents.file_databases
    text = dumps(envelope).encode()
    if not (force_multipart or contents.images):
        return JSON, [text]
    parts = {"state": SnapshotPart(text, JSON)}
    parts |= {f"part:{name}": contents.parts[name] for name in sorted(contents.parts)}
    parts |= {f"db:{name}": SnapshotPart(contents.images[name], _SQLITE) for name in sorted(contents.images)}
    return multipart.encode_parts(parts)


def read_contents(mime_type: str, payload: bytes) -> Contents:
    if mime_type == JSON:
        return _read_envelope(payload)
    parts = multipart.decode_parts(mime_type, payload)
    if next(iter(parts), None) != "state" or parts["state"].content_type != JSON:
        raise _create_format_error(f"the first part must be `state`, of type {JSON}")
    contents = _read_envelope(parts.pop("state").data)
    for wire_name, part in parts.items():
        namespace, _, name = wire_name.partition(":")
        if namespace == "part" and PART_NAME.fullmatch(name):
            contents.parts[name] = part
        elif namespace == "db" and name.isidentifier() and part.content_type == _SQLITE:
            contents.images[name] = part.data
        else:
            raise _create_format_error(f"{wire_name!r} is neither part:<name> nor db:<field> of type {_SQLITE}")
    if both := contents.images.keys() & contents.file_databases.keys():
        raise _create_format_error(f"database {min(both)!r} is both an image and a file")
    return contents


def _read_envelope(text: bytes) -> Contents:
    members = _parse_object(text)
    if members.keys() - {"fileDatabases"} != {"version", "principal", "state"}:
        raise _create_format_error(f"the envelope must have version, principal and state, but has {list(members)}")
    if type(members["version"]) is not int or members["version"] != 1:
        raise _create_format_error(f"the envelope's version is {members['version']!r}, not 1")
    files = members.get("fileDatabases", {})
    if not isinstance(files, dict) or not all(isinstance(path, str) for path in files.values()):
        raise _create_format_error("fileDatabases must map fields to paths")
    return Contents(_parse_principal(members["principal"]), members["state"], file_databases=files)


def _parse_principal(value: Any) -> Principal:
    if value == {"tag": "anonymous"}:
        return Principal()
    match value:
        case {"tag": str(tag), "val": dict(details)} if tag != "anonymous" and len(value) == 2:
            return Principal(tag, details)
    raise _create_format_error("the principal must be anonymous, or have a tag and a val object")


def _parse_object(data: bytes) -> dict[str, Any]:
    try:
        members = loads(data)
    except CodecError as error:
        raise _create_format_error(str(error)) from None
    if not isinstance(members, dict):
        raise _create_format_error("expected a JSON object")
    return members
