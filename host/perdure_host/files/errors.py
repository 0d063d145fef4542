"""Errors of file operations.

Only `FsError` may reach a guest. It depends only on the tree, so replay raises it again. A failure of the host's disk
or store is any other exception, and stops the instance.
"""

from ..errors import Conflict


class FsError(Exception):
    """An error that the guest sees. `code` is a case of WASI's `error-code`."""

    def __init__(self, code: str) -> None:
        super().__init__(code)
        self.code = code


class QuotaExceeded(FsError):
    """The change would exceed the tree's quota, and was not made."""

    def __init__(self, needed_bytes: int, first: bool) -> None:
        super().__init__("insufficient-space")
        self.first = first
        self.needed_bytes = needed_bytes


class FileConflict(Conflict):
    """An initial file would overwrite another node."""
