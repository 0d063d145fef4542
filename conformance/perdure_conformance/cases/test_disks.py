"""Real I/O errors from the kernel, and corruption of the files beside the database."""

import contextlib
import os
import shutil
import sys

import pytest

from perdure_conformance.components import write_raw
from perdure_host.errors import Damaged, PerdureError, StorageError

pytestmark = pytest.mark.rule("O14")

DAMAGE = {
    "flipped": lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
}


def corrupt_file(path, how):
    data = path.read_bytes()
    # The old file may still be mapped.
    path.unlink()
    path.write_bytes(DAMAGE[how](data))


@contextlib.contextmanager
def redirect_descriptors(path, device):
    """Meanwhile, whatever this process has open on `path` goes to `device`."""
    with contextlib.ExitStack() as stack, open(device, "r+b") as replacement:
        opened = [name for name in os.listdir("/dev/fd") if os.path.realpath(f"/dev/fd/{name}") == str(path.resolve())]
        assert opened
        for descriptor in map(int, opened):
            stack.callback(os.close, kept := os.dup(descriptor))
            stack.callback(os.dup2, kept, descriptor, inheritable=False)
            os.dup2(replacement.fileno(), descriptor, inheritable=False)
        yield


@pytest.mark.rule("O4")
@pytest.mark.skipif(sys.platform != "linux", reason="the case needs Linux's devices")
# The second takes every write, keeps none, and fails only when it is synced.
@pytest.mark.parametrize("device", ["/dev/full", "/dev/null"], ids=["no space", "a failed sync"])
async def test_a_commit_that_does_not_reach_the_disk_lets_nothing_out(world, server, data_directory, device):
    await world.deploy("core")
    await world.agent("Payer").pay(server.url)
    await world.wait_until_idle()
    with (
        redirect_descriptors(data_directory / "perdure.db-wal", device),
        pytest.raises(StorageError, match="cannot be used"),
    ):
        await world.agent("Payer").pay(server.url)
    assert len(server.requests) == 1
    assert await world.agent("Payer").pay(server.url) == 2
    await world.crash()
    assert await world.agent("Payer").history() == [request.body.decode() for request in server.requests]


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("suffix", ["", ".sum"], ids=["content", "checksum"])
@pytest.mark.parametrize("pattern", ["*-*.sum", "*.image.sum"], ids=["code", "image"])
async def test_corrupt_compiled_code_is_compiled_again(world, server, tmp_path, pattern, suffix, how):
    await world.start(cache=tmp_path / "cache")
    await world.deploy(write_raw(tmp_path), env={"url": server.url})
    acted = await world.agent("Raw").act()
    await world.stop()
    (checksum,) = (tmp_path / "cache/compiled").glob(pattern)
    path = checksum.with_suffix(suffix)
    corrupt_file(path, how)
    damaged = path.read_bytes()

    await world.start()
    assert await world.agent("Raw").act() == acted
    assert path.read_bytes() != damaged
    assert len(server.requests) == 4


async def test_a_corrupt_bundle_is_taken_from_the_component_again(world, tmp_path):
    revision = await world.deploy("core")
    await world.agent("Counter").increment()
    digest, directory = world.host.runtime.catalog.get(revision).record.component, tmp_path / "cache/compiled"
    directory.mkdir(parents=True)
    shared_directory = world.host.settings.cache_dir / "compiled"
    # The image's metadata follows its 8-byte checksum, and names the machine code.
    code_digest = (shared_directory / f"{digest}.image.sum").read_bytes()[8:].hex()
    for path in *shared_directory.glob(f"{digest}.*"), *shared_directory.glob(f"{code_digest}.*"):
        shutil.copy(path, directory)
    await world.stop()
    for count, how in enumerate(DAMAGE, 2):
        corrupt_file(bundle := directory / f"{digest}.zip", how)
        damaged = bundle.read_bytes()
        await world.start(cache=directory.parent)
        assert await world.agent("Counter").increment() == count
        assert bundle.read_bytes() != damaged
        await world.stop()
    shutil.rmtree(directory)


@pytest.mark.parametrize("how", DAMAGE)
async def test_a_corrupt_component_is_never_compiled(world, server, data_directory, tmp_path, how):
    await world.start(cache=tmp_path / "cache")
    await world.deploy(write_raw(tmp_path), env={"url": server.url})
    acted = await world.agent("Raw").act()
    await world.stop()
    shutil.rmtree(tmp_path / "cache")
    (component,) = (data_directory / "content").iterdir()
    original = component.read_bytes()
    corrupt_file(component, how)

    await world.start()
    with pytest.raises(PerdureError, match=r"corrupt.*backup") as raised:
        await world.agent("Raw").act()
    assert raised.value.code == Damaged.code
    component.write_bytes(original)
    assert await world.agent("Raw").act() == acted
    assert len(server.requests) == 4
