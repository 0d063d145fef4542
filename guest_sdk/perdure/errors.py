"""The SDK's general exceptions."""


class ReadOnlyError(RuntimeError):
    """Read-only code, such as a snapshot hook or a query, tried to cause an effect."""


class RemoteError(Exception):
    """A call to another agent failed.

    If that agent raised an exception, `code` is "exception" and `type` is its class's name.
    """

    def __init__(self, code: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(code, type, message, traceback)
        self.code = code
        self.type = type
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type else self.message


class StreamReset(Exception):
    """A stream withdrew all but its first `kept_count` items, after a crash. Iterate again to get their successors."""

    def __init__(self, kept_count: int) -> None:
        super().__init__(kept_count)
        self.kept_count = kept_count

    def __str__(self) -> str:
        return f"the stream withdrew all but its first {self.kept_count} items; iterate again to continue from there"


class ActivityError(Exception):
    """An activity failed, other than with one of its declared errors.

    `code` is "exception", "timeout", "worker-died", "too-large", "cancelled" or "not-found". For an exception, `type`
    is its class's name.
    """

    def __init__(self, code: str, type: str, message: str, traceback: str = "") -> None:
        super().__init__(code, type, message, traceback)
        self.code = code
        self.type = type
        self.message = message
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.type else self.message


class SnapshotError(ValueError):
    """A snapshot cannot be saved or loaded."""


class DefinitionError(Exception):
    """The definition of an agent or operation is invalid. `file` and `line` give its location, if that is known."""

    def __init__(self, message: str, file: str | None = None, line: int | None = None) -> None:
        super().__init__(message, file, line)
        self.message = message
        self.file = file
        self.line = line

    def __str__(self) -> str:
        if self.file is None:
            return self.message
        location = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{location}: {self.message}"
