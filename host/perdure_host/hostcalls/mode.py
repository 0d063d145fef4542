"""The modes of a session, which decide how each host call is answered."""

import enum


class Mode(enum.Enum):
    #: Host calls are performed and recorded.
    LIVE = enum.auto()
    #: Host calls are answered from the oplog.
    REPLAY = enum.auto()
    #: A snapshot hook, query or argument check runs. Reads are performed but not recorded, and writes are refused.
    READ_ONLY = enum.auto()
    #: A module's top-level code runs. Reads get answers that every instance shares, and writes are refused.
    IMPORT = enum.auto()
    #: A dry run has not begun to replay. Reads are performed but not recorded.
    DETACHED = enum.auto()

    def __init__(self, _value: int) -> None:
        #: Whether the guest runs code that other instances do not run at the same point of the oplog.
        self.is_unrecorded = self.name in ("READ_ONLY", "IMPORT")
