import os

import pytest

from demur import cli
from demur.system import machine
from samples import run_cli


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/system.slice/demur", {"system.slice/cpu.max": "50000 100000", "system.slice/demur/cpu.max": "max 1"}, 1),
        (
            "4:cpu,cpuacct:/docker/1f",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_quota_is_read(membership, files, expected, tmp_path):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.cpu_quota(tmp_path, tmp_path / "cgroup") == expected


def test_no_more_threads_compute_than_the_quota_allows(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "cpu_quota", lambda: 2)
    assert machine.cores() == 2


def test_a_command_tells_torch_and_numpy_of_the_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    for module in (machine, cli):
        monkeypatch.setattr(module, "cpu_quota", lambda: 1)
    assert run_cli("--version") == 0 and os.environ["OMP_NUM_THREADS"] == "1"
