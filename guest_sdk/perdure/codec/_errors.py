"""The codec's errors. The path is built while an error propagates, so it costs nothing on success."""

from typing import Any, Self

_MAX_PREVIEW_LENGTH = 40


class _PathError(Exception):
    def __init__(self, reason: str, path: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.path = path

    def prepend_name(self, name: str) -> Self:
        """Put the name of a field or parameter in front of the path."""
        separator = "." if name and self.path and not self.path.startswith("[") else ""
        self.path = name + separator + self.path
        return self

    def prepend_key(self, key: object) -> Self:
        """Prepend an index or a dict key to the path."""
        return self.prepend_name(f"[{format_value(key)}]")

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}" if self.path else self.reason


class CodecError(_PathError, ValueError):
    """A value or its JSON does not match the annotation."""


class DroppedField(CodecError):
    """Saved state has a field that its class lacks."""

    def __init__(self, class_name: str, path: str) -> None:
        super().__init__(
            f"the saved value would be dropped, since {class_name} no longer saves this field; raise `version` in "
            "@agent to drop it, and also define migrate_snapshot to rename it",
            path,
        )


class UnsupportedType(_PathError, TypeError):
    """An annotation has no JSON form."""


class TooDeep(CodecError):
    """The nesting exceeds the limit. Every member of a union would fail too, so no other is tried."""

    def prepend_name(self, name: str) -> Self:
        """Prepend the name of a field or parameter to the path."""
        # Keep only the outer segments of the path; the rest repeats for hundreds of levels.
        if len(self.path) > 2 * _MAX_PREVIEW_LENGTH:
            self.path = self.path[:_MAX_PREVIEW_LENGTH] + "..."
        return super().prepend_name(name)


def format_value(value: Any) -> str:
    """Return a representation of `value` of bounded length, for a message. This runs no user code."""
    kind = type(value)
    if kind in (str, bytes):
        return repr(value[:_MAX_PREVIEW_LENGTH]) + ("..." if len(value) > _MAX_PREVIEW_LENGTH else "")
    if kind is int and value.bit_length() > 128:
        return f"<{value.bit_length()} bits>"
    if value is None or kind in (bool, int, float):
        return repr(value)
    return f"<{kind.__name__}>"


def describe_value(value: object) -> str:
    """Return the type name of `value`, followed by the value if it is a scalar."""
    if value is None:
        return "None"
    name = type(value).__name__
    return f"{name} {format_value(value)}" if type(value) in (bool, int, float, str, bytes) else name
