"""An agent's files: a private tree that is a pure function of the guest's calls, and a revision's bundle.

This package depends on neither wasmtime nor the store, and never uses a guest's path on the host.
"""

from .bundle import Bundle
from .descriptor import Descriptor
from .errors import FileConflict, FsError, QuotaExceeded
from .formats import InitialFile
from .initial import refuse_hidden
from .journal import Mark
from .manifest import Capture, list_blob_keys
from .tree import Tree

__all__ = [
    "Bundle",
    "Capture",
    "Descriptor",
    "FileConflict",
    "FsError",
    "InitialFile",
    "Mark",
    "QuotaExceeded",
    "Tree",
    "list_blob_keys",
    "refuse_hidden",
]
