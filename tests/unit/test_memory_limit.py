"""The default memory budget follows the limit of the process's cgroups."""

import pytest

from perdure_host import settings
from perdure_host.process_memory import read_memory_limit

MIB = 1 << 20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 100 * MIB}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 100 * MIB, "other/memory.max": MIB}),
        ("5:cpu:/other\n4:memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": 100 * MIB}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 100 * MIB, "memory/memory.limit_in_bytes": 2**63 - 4096}),
    ],
)
def test_the_least_limit_of_a_cgroup_and_its_ancestors_applies(tmp_path, membership, files):
    assert read_memory_limit(tmp_path) > 100 * MIB
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_memory_limit(tmp_path) == 100 * MIB


def test_the_budget_bounds_an_instance_unless_its_limit_is_given(monkeypatch):
    monkeypatch.setattr(settings, "read_memory_limit", lambda: 512 * MIB)
    defaults = settings.load_settings()
    assert (defaults.max_resident_bytes, defaults.max_memory_bytes) == (256 * MIB, 256 * MIB)
    assert settings.load_settings(max_memory_bytes=400 * MIB).max_memory_bytes == 400 * MIB
    assert settings.load_settings(max_resident_bytes=8192 * MIB).max_memory_bytes == 2048 * MIB
