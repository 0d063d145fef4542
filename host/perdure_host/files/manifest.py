"""Converts between a tree and its manifest. Contents stay in blobs, and only chunks that have no blob are stored."""

from collections.abc import Iterable

import msgspec

from . import pages
from .chunks import CHUNK_BYTES, Chunk, ChunkStore, PutBlob, ReadBlob
from .formats import InitialFile, Manifest, StoredDirectory, StoredFile, StoredSymlink, create_corruption_error
from .nodes import Directory, File, Node, Symlink
from .paths import is_name
from .volume import ROOT_INO, Volume


class Capture(msgspec.Struct, frozen=True, eq=False):
    """A tree at one moment. `blobs` are the keys of its pages and chunks, but not of initial files."""

    manifest: bytes
    blobs: tuple[bytes, ...]


def list_blob_keys(manifest: bytes, read_blob: ReadBlob) -> tuple[bytes, ...]:
    return list_manifest_keys(*pages.load(manifest, read_blob))


def list_manifest_keys(manifest: Manifest, page_keys: list[bytes]) -> tuple[bytes, ...]:
    files = (node for node in manifest.nodes if isinstance(node, StoredFile))
    return tuple(dict.fromkeys(page_keys + [key for file in files for key in file.chunks if key is not None]))


def dump(volume: Volume, installed: Iterable[InitialFile], put_blob: PutBlob) -> tuple[Capture, list[Chunk]]:
    """Returns the capture, and the chunks that were passed to `put_blob` for it."""
    manifest = Manifest([], sorted(installed, key=lambda file: file.path))
    offered: list[Chunk] = []

    def get_chunk_key(chunk: Chunk | None) -> bytes | None:
        if chunk is None:
            return None
        if chunk.key is not None:
            return chunk.key
        chunk.offered = put_blob(bytes(volume.store.view_chunk(chunk)))
        offered.append(chunk)
        return chunk.offered

    for ino, node in sorted(volume.nodes.items()):
        if not node.links:
            _detach_node(volume.store, node)
        elif isinstance(node, Directory):
            entries = {name: child.ino for name, child in sorted(node.entries.items())}
            manifest.nodes.append(StoredDirectory(ino, node.times, entries))
        elif isinstance(node, Symlink):
            manifest.nodes.append(StoredSymlink(ino, node.times, node.target))
        elif isinstance(node, File):
            keys = [get_chunk_key(node.chunks.get(index)) for index in range(max(node.chunks, default=-1) + 1)]
            manifest.nodes.append(
                StoredFile(ino, node.times, node.size, node.writable, node.base, node.base_bytes, keys)
            )
    stored, page_keys = pages.store_pages(manifest, put_blob)
    return Capture(stored, list_manifest_keys(manifest, page_keys)), offered


def _detach_node(store: ChunkStore, node: Node) -> None:
    """Copies the chunks of a deleted, open file. It is in no manifest, so its blobs may be collected."""
    if isinstance(node, File):
        for chunk in node.chunks.values():
            if chunk.key is not None:
                store.edit_chunk(chunk)


def load(volume: Volume, manifest: Manifest) -> None:
    """Loads a manifest into an empty volume, and verifies that its records form one tree."""
    records = {record.ino: record for record in manifest.nodes}
    root = records.get(ROOT_INO)
    if len(records) != len(manifest.nodes) or not isinstance(root, StoredDirectory):
        raise create_corruption_error("it has no root, or repeats an inode")
    volume.root.times = root.times
    pending = [(volume.root, root)]
    while pending:
        directory, listing = pending.pop()
        for name, ino in listing.entries.items():
            record, node = records.get(ino), volume.nodes.get(ino)
            if record is None or isinstance(node, Directory) or not is_name(name):
                raise create_corruption_error(f"the entry {name!r} is not valid")
            if node is None:
                node = _build_node(volume.store, record)
                node.times = record.times
                volume.add(node, ino)
                if isinstance(node, Directory) and isinstance(record, StoredDirectory):
                    pending.append((node, record))
            volume.set_entry(directory, name, node)
    if len(volume.nodes) != len(records):
        raise create_corruption_error("it holds an inode with no name")


def _build_node(store: ChunkStore, record: StoredDirectory | StoredSymlink | StoredFile) -> Node:
    if isinstance(record, StoredDirectory):
        return Directory()
    if isinstance(record, StoredSymlink):
        return Symlink(record.target)
    if record.base_bytes > record.size or (len(record.chunks) - 1) * CHUNK_BYTES >= record.size:
        raise create_corruption_error(f"inode {record.ino} holds more than its size")
    file = File(store, record.base, record.base_bytes)
    file.size, file.writable = record.size, record.writable
    file.chunks = {index: Chunk(key) for index, key in enumerate(record.chunks) if key is not None}
    return file
