"""The values that multipart hooks exchange with the SDK."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, ClassVar, cast, overload

from perdure.codec import CodecError, UnsupportedType, get_codec, to_json
from perdure.errors import SnapshotError

PART_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_CONTENT_TYPE = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+/[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def normalize_content_type(text: str) -> str:
    if not isinstance(text, str) or not _CONTENT_TYPE.fullmatch(text):
        raise SnapshotError(f"{text!r} is not a content type; use a bare type/subtype, such as text/plain")
    return text.lower()


def require_bytes(data: object, description: str) -> bytes:
    """Return `data` as bytes. A bytearray is not copied, since it is only read and may be large."""
    if isinstance(data, memoryview):
        return data.tobytes()
    if not isinstance(data, bytes | bytearray):
        raise SnapshotError(f"{description} must be bytes, not {type(data).__name__}")
    return cast(bytes, data)


@dataclass(frozen=True, init=False)
class SnapshotPart:
    """A binary part of a multipart snapshot, with its content type. A `bytearray` is not copied."""

    data: bytes = field(repr=False)
    content_type: str

    def __init__(self, data: bytes | bytearray | memoryview, content_type: str = "application/octet-stream") -> None:
        object.__setattr__(self, "data", require_bytes(data, "a part's data"))
        object.__setattr__(self, "content_type", normalize_content_type(content_type))


@dataclass(frozen=True, init=False)
class MultipartSnapshot:
    """A snapshot with a small `state`, saved as JSON, and named binary `parts`. A load hook gets `state` as JSON."""

    state: Any
    parts: Mapping[str, SnapshotPart]
    #: `decode_state` rejects a saved field that would be dropped, when it reads the state as this class.
    _strict_class_name: ClassVar[str | None] = None

    def __init__(self, state: object = None, parts: Mapping[str, SnapshotPart] | None = None) -> None:
        object.__setattr__(self, "state", state)
        object.__setattr__(self, "parts", dict(parts or {}))
        for name, part in self.parts.items():
            if not isinstance(name, str) or not PART_NAME.fullmatch(name):
                raise SnapshotError(f"{name!r} is not a part name; names match {PART_NAME.pattern}")
            if not isinstance(part, SnapshotPart):
                raise SnapshotError(f"part {name!r} must be a SnapshotPart, not {type(part).__name__}")

    def _get_json_state(self) -> Any:
        cls: type = type(self.state)
        try:
            if is_dataclass(cls) or hasattr(cls, "_fields"):
                return get_codec(cls).encode_state(self.state, {}, "state")
            return to_json(self.state)
        except (CodecError, UnsupportedType) as error:
            raise SnapshotError(f"the snapshot's state cannot be saved: {error}") from None

    @overload
    def decode_state[T](self, annotation: type[T]) -> T: ...
    @overload
    def decode_state(self, annotation: object) -> Any: ...
    def decode_state(self, annotation: object) -> Any:
        """Return the state as a value of the type `annotation`. Raise SnapshotError if it does not match."""
        try:
            codec = get_codec(annotation)
            return codec.decode_state(self._get_json_state(), strict=codec.tag == self._strict_class_name)
        except CodecError as error:
            raise create_schema_error(str(error.prepend_name("state"))) from None

    def require_part(self, name: str, content_type: str) -> bytes:
        """Return the bytes of the part `name`. Raise SnapshotError if it is missing or has another content type."""
        part = self.parts.get(name)
        if part is None:
            raise SnapshotError(f"the snapshot has no part {name!r}; it has {', '.join(self.parts) or 'none'}")
        if part.content_type != normalize_content_type(content_type):
            raise SnapshotError(f"part {name!r} has the content type {part.content_type}, not {content_type}")
        return part.data


class LoadedSnapshot(MultipartSnapshot):
    """The snapshot that a load hook receives. Its state is already JSON."""

    def __init__(self, state: object, parts: Mapping[str, SnapshotPart], strict_class_name: str | None = None) -> None:
        super().__init__(state, parts)
        object.__setattr__(self, "_strict_class_name", strict_class_name)

    def _get_json_state(self) -> Any:
        return self.state


def create_schema_error(details: str) -> SnapshotError:
    return SnapshotError(f"snapshot state does not match its declared schema: {details}")
