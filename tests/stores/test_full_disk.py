"""A data directory on a small file system of its own, which only root can mount."""

import os
import subprocess

import pytest

from perdure_conformance.world import GUESTS
from perdure_host import Host
from perdure_host.errors import StorageError


@pytest.fixture
def small_disk(tmp_path):
    (directory := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=120m", "tmpfs", directory], capture_output=True).returncode:
        pytest.skip("this user cannot mount a file system")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


async def test_an_agent_can_be_deleted_on_a_full_disk(small_disk):
    async with Host(small_disk / "data") as host:
        await host.deploy(GUESTS / "core")
        await host.agent("Counter", "a").increment()
        with pytest.raises(StorageError, match="full"):
            while await host.agent("Glutton", "a").measure(os.urandom(500_000).hex()):
                pass
        with pytest.raises(OSError, match="No space"), open(small_disk / "filler", "wb", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass
        assert await host.admin.delete('Glutton("a")')
        assert (await host.admin.gc())["freed_bytes"] > 20 << 20
        assert await host.agent("Counter", "a").increment() == 2
