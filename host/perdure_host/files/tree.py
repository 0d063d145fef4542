"""One agent's private files: the interface for the rest of the host.

The tree is a function of its initial files or manifest, the guest's calls, `now_ns` and the quota. One thread uses it
at a time; only `mark_capture_stored` may be called while a guest runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from . import changes, initial, manifest, pages
from .chunks import Chunk, ChunkStore, PutBlob, ReadBlob
from .descriptor import Descriptor
from .errors import FsError
from .formats import InitialFile
from .journal import Mark
from .locks import Locks
from .manifest import Capture
from .nodes import Directory, File, Node
from .paths import PathLocation, locate_entry
from .volume import Volume


def _raise_closed(*_: object) -> NoReturn:
    raise ValueError("the tree is closed")


class Tree:
    def __init__(self, quota_bytes: int, now_ns: Callable[[], int], read_blob: ReadBlob) -> None:
        self._store = ChunkStore(read_blob)
        self._volume = Volume(self._store, quota_bytes, now_ns)
        self._volume.create(self._volume.root, "tmp", Directory())
        self.locks = Locks()
        self._installed: dict[str, InitialFile] = {}
        self._latest: Capture | None = None
        self._latest_version = 0
        self._offered: list[Chunk] = []
        self._settled: Capture | None = None

    @property
    def read_only(self) -> bool:
        """While set, every change by the guest fails."""
        return self._volume.read_only

    @read_only.setter
    def read_only(self, read_only: bool) -> None:
        self._volume.read_only = read_only

    @property
    def semantics_version(self) -> int:
        """The semantics version of file operations. Replay must set it at the same entry as the live run."""
        return self._volume.semantics_version

    @semantics_version.setter
    def semantics_version(self, version: int) -> None:
        self._volume.semantics_version = version

    def set_quota(self, quota_bytes: int) -> None:
        """Sets the quota, and keeps any content above it. Replay must call this at the same entry as the live run."""
        self._volume.quota_bytes, self._volume.refused = quota_bytes, False

    @property
    def quota_bytes(self) -> int:
        return self._volume.quota_bytes

    @property
    def version(self) -> int:
        """Incremented by every change after the tree was created or restored."""
        return self._volume.version

    @property
    def used_bytes(self) -> int:
        """The size that counts against the quota."""
        return self._volume.used_bytes

    @property
    def pristine(self) -> bool:
        """Whether it holds nothing but its read-only initial files and an empty /tmp."""
        volume = self._volume
        tmp = initial.find_node_at(volume, initial.TMP)
        return (
            isinstance(tmp, Directory)
            and not any(file.writable for file in self._installed.values())
            and all(
                node in (volume.root, tmp) or node in volume.pinned or not node.writable or not node.links
                for node in volume.nodes.values()
            )
        )

    def open_root(self) -> Descriptor:
        return Descriptor(self._volume, self._volume.root, can_write=True)

    def locate_file(self, path: str) -> PathLocation | None:
        """Returns the location of the absolute `path`, or None unless it names a regular file."""
        try:
            location = locate_entry(self._volume.root, path[1:])
        except FsError:
            return None
        return location if isinstance(location.node, File) else None

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Yields every absolute path with its node, each directory before its entries, in name order."""
        pending: list[tuple[str, Node]] = [("", self._volume.root)]
        while pending:
            path, node = pending.pop()
            yield path or "/", node
            if isinstance(node, Directory):
                pending += [(f"{path}/{name}", child) for name, child in sorted(node.entries.items())][::-1]

    def install_files(self, files: Sequence[InitialFile], read: ReadBlob) -> None:
        """Installs a revision's initial files, or raises FileConflict and changes nothing.

        `read` must also resolve the digests of the agent's earlier revisions, whose writable files are kept.
        """
        if not (files or self._installed):
            return
        installed = initial.install_files(self._volume, self._installed, files)
        if installed != self._installed:
            self._volume.version += 1
        self._set_installed(installed, read)

    def capture_manifest(self, put_blob: PutBlob) -> Capture:
        """Captures the tree, and passes to `put_blob` only the chunks that no stored capture holds."""
        if self._latest is not None and self._settled is self._latest:
            for chunk in self._offered:
                self._store.mark_stored(chunk)
            self._offered = []
            if self._latest_version == self._volume.version:
                return self._latest
        self._latest = None
        self._latest, self._offered = manifest.dump(self._volume, self._installed.values(), put_blob)
        self._latest_version = self._volume.version
        return self._latest

    def mark_capture_stored(self, capture: Capture) -> None:
        """Records that `capture` and its blobs are committed. The next capture reuses them."""
        if capture is self._latest:
            self._settled = capture

    def restore(self, stored: bytes, read: ReadBlob) -> None:
        """Loads a captured tree, before the guest has opened anything. Contents are read lazily."""
        decoded, page_keys = pages.load(stored, self._store.read_blob)
        volume = Volume(self._store, self._volume.quota_bytes, self._volume.now_ns)
        manifest.load(volume, decoded)
        volume.read_only, volume.semantics_version = self.read_only, self.semantics_version
        self._volume = volume
        self._set_installed({file.path: file for file in decoded.installed}, read)
        self._latest = self._settled = Capture(stored, manifest.list_manifest_keys(decoded, page_keys))
        self._latest_version, self._offered = volume.version, []

    def create_mark(self) -> Mark:
        """Starts tracking changes, until the returned mark is released. Marks may overlap."""
        return self._volume.create_mark()

    def encode_changes(self, mark: Mark) -> bytes | None:
        return changes.dump(mark)

    def apply_changes(self, change_set: bytes) -> None:
        """Applies the result of `encode_changes`, or raises Divergence and changes nothing."""
        changes.apply_changes(self._volume, change_set)

    def close(self) -> None:
        """Also drops the references that form cycles with the tree's owner and among its nodes."""
        self._store.close()
        self._store.read_blob = self._store.read_initial = self._volume.now_ns = _raise_closed
        for node in self._volume.nodes.values():
            if isinstance(node, Directory):
                node.parent = None

    def _set_installed(self, installed: dict[str, InitialFile], read: ReadBlob) -> None:
        self._installed = installed
        self._store.read_initial = read
        self._volume.pinned = initial.find_pinned_nodes(self._volume, installed)
