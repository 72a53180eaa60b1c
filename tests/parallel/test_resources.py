import os

import pytest

from fastseg.errors import FastsegError
from fastseg.parallel import resources


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write_cgroups(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    def clear_caches():
        resources.get_memory_limit.cache_clear()
        resources._read_core_quotas.cache_clear()

    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    clear_caches()
    yield write_cgroups
    clear_caches()


def test_parent_cgroup_limits_apply_to_nested_cgroups(cgroups):
    files = {"job/memory.max": "900000000", "job/step/memory.max": "max"}
    files |= {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}
    cgroups("0::/job/step\n", files)
    assert resources.count_usable_cores() == 3
    assert resources.get_default_memory() == 300_000_000


def test_cgroup_v1_limits_are_read_inside_container(cgroups):
    files = {"memory/memory.limit_in_bytes": "600000000"}
    files |= {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    cgroups("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n", files)
    assert resources.count_usable_cores() == 1
    assert resources.get_memory_limit() == 600_000_000


def test_affinity_limits_cores_without_quota(cgroups):
    cgroups("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert resources.count_usable_cores() == 16
    assert 0 < resources.get_default_memory() <= 2**30


@pytest.mark.parametrize(
    ("size", "expected"),
    [("2GB", 2e9), ("1.5 g", 1.5e9), ("512MiB", 2**29), ("2000000000", 2e9), (4096, 4096)],
)
def test_parse_memory_accepts_valid_sizes(size, expected):
    assert resources.parse_memory(size) == expected


@pytest.mark.parametrize("size", ["4", "4096", "", "lots", "-1GB", "0GB", "1,5GB", "1e999GB", 0])
def test_parse_memory_rejects_invalid_sizes(size):
    with pytest.raises(FastsegError, match="as in 2GB"):
        resources.parse_memory(size)
