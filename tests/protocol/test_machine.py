import os
import resource

import pytest

from envpool_svc.errors import LimitError
from envpool_svc.protocol import machine

V1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/\n"
V2 = "0::/job/step\n"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lay out cgroup files as the kernel does, on a node with 16 CPUs."""
    monkeypatch.setattr(machine, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("own", "files", "cpus"),
    [
        (V2, {}, 16),
        (V2, {"job/step/cpu.max": "max 100000\n", "job/cpu.max": "350000 100000\n"}, 3),
        (V2, {"job/step/cpu.max": "200000 100000\n", "cpu.max": "800000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        (V1, v1_quota("cpu/job/step", -1), 16),
        (V1, {**v1_quota("cpu/job/step", -1), **v1_quota("cpu/job", 500000)}, 5),
        (V1, v1_quota("cpu", 400000), 4),
    ],
)
def test_every_cpu_quota_counts(own, files, cpus, cgroups):
    cgroups(own, files)
    assert machine.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("ranks", "bound_to", "quota", "cpus"),
    [("4", 16, "max", 4), ("4", 4, "max", 4), ("4", 16, 8, 2), ("32", 16, "max", 1), ("", 16, "max", 16)],
)
def test_ranks_take_their_share_once(ranks, bound_to, quota, cpus, cgroups, monkeypatch):
    cgroups(V2, {"job/cpu.max": f"{quota} 1"})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16 if pid else bound_to))
    assert machine.usable_cpus() == cpus


def test_a_memory_limit_on_a_parent_cgroup_counts(cgroups):
    files = {"max": "9000", "current": "5000", "stat": "anon 1\ninactive_file 300\n"}
    cgroups(V2, {"job/step/memory.max": "max", **{f"job/memory.{k}": text for k, text in files.items()}})
    assert machine.available_memory() == 4300


def test_having_no_descriptor_left_is_a_limit_error():
    machine.available_memory()
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(LimitError, match="ulimit -n"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
            machine.available_memory()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, before)
