"""CPU quotas, as containers and job schedulers set them."""

import math

import pytest

from torchrl_ext.devices import cores

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "quota"),
    [
        (None, {}, math.inf),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/job/step\n", {"job/cpu.max": "4000 1000\n", "job/step/cpu.max": "max 1000\n"}, 4),
        ("0::/a:b\n", {"cpu.max": "8000 1000\n", "a:b/cpu.max": "3000 1000\n"}, 3),
        ("4:cpu,cpuacct:/docker/1f\n", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "50000\n"}, 0.5),
        ("4:cpu,cpuacct:/\n3:memory:/\n", {**V1, "cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, math.inf),
    ],
)
def test_the_strictest_quota_counts(tmp_path, listing, files, quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "usable"), [(0.5, 1), (2.5, 2), (math.inf, 8), (100, 8)])
def test_usable_cores_are_whole_ones_within_quota_and_affinity(monkeypatch, quota, usable):
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cores.usable_cores() == usable
