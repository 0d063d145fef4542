"""A store in memory for file trees, and ways to change and compare them."""

import hashlib

import pytest

from perdure_host.files import (
    FsError,
    InitialFile,
    Tree,
)
from perdure_host.files.chunks import CHUNK_BYTES
from perdure_host.files.nodes import Directory, Symlink

MIB = 2**20


class Store:
    """Blobs by digest, with a count of the bytes that cross."""

    def __init__(self):
        self.blobs = {}
        self.shipped = {}
        self.put_bytes = self.read_bytes = self.now = 0

    def put(self, data):
        key = hashlib.sha256(data).digest()
        self.blobs[key] = data
        self.put_bytes += len(data)
        return key

    def read(self, key):
        self.read_bytes += len(self.blobs[key])
        return self.blobs[key]

    def ship(self, path, data, writable=False):
        digest = hashlib.sha256(data).digest()
        self.shipped[digest] = data
        return InitialFile(path, digest, len(data), writable)

    def tree(self, *files, quota=2**31):
        tree = Tree(quota, lambda: self.now, self.read)
        self.install(tree, *files)
        return tree

    def install(self, tree, *files):
        tree.install_files(files, self.shipped.__getitem__)

    def save(self, tree):
        """Capture, settle, and delete every blob that the capture does not list."""
        capture = tree.capture_manifest(self.put)
        tree.mark_capture_stored(capture)
        self.blobs = {key: self.blobs[key] for key in capture.blobs}
        return capture.manifest

    def restore(self, manifest):
        tree = self.tree()
        tree.restore(manifest, self.shipped.__getitem__)
        return tree


def open_file(tree, path, *how):
    return tree.open_root().open(path, True, how, True, True)


def write(tree, path, data):
    file = open_file(tree, path, "create", "truncate")
    file.write(0, data)
    file.drop()


def read(tree, path):
    node = tree.open_root().find_node(path, True)
    return node.read(0, node.size)


def content(node):
    if isinstance(node, Directory):
        return None
    return node.target if isinstance(node, Symlink) else hashlib.sha1(node.read(0, node.size)).digest()


def state(tree):
    """All that a guest can find out about the tree by name."""
    return [(path, n.ino, n.links, n.size, n.times, n.writable, content(n)) for path, n in tree.walk()]


def get_error_code(operation, *arguments):
    with pytest.raises(FsError) as caught:
        operation(*arguments)
    return caught.value.code


def random_write(rng):
    offset = rng.choice([0, 1, 100, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 7])
    return offset, bytes([rng.randrange(1, 256)]) * rng.choice([1, 50, CHUNK_BYTES, CHUNK_BYTES + 9])


def random_size(rng):
    return rng.choice([0, 1, 60, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES])
