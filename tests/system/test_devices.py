from types import SimpleNamespace

import pytest
import torch

from moequant.system import devices

CPU = torch.device("cpu")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """A machine with 9,000 bytes available. Call the result with the process's groups, and the files under the root."""
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(devices, "_CGROUP_ROOT", tmp_path)

    def write(own, contents):
        for name, text in (contents | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_the_tightest_limit_above_the_process_counts_and_cached_files_do_not(cgroups):
    job = {"memory.max": 4000, "memory.current": 3000, "memory.stat": "anon 2300\nactive_file 200\ninactive_file 500"}
    step = job | {"memory.max": "max"}
    cgroups("0::/job/step", {f"job/{k}": v for k, v in job.items()} | {f"job/step/{k}": v for k, v in step.items()})
    assert devices.free_memory(CPU) == 1700


@pytest.mark.parametrize(("limit", "free"), [(4000, 1500), (2**63 - 4096, 9000)])
def test_a_version_1_container_sees_its_group_at_the_root(cgroups, limit, free):
    counters = {"limit_in_bytes": limit, "usage_in_bytes": 3000, "stat": "inactive_file 1\ntotal_inactive_file 500"}
    cgroups("4:memory:/docker/1f\n1:cpu:/\n0::/", {f"memory/memory.{k}": v for k, v in counters.items()})
    assert devices.free_memory(CPU) == free


@pytest.mark.usefixtures("cgroups")
def test_the_ranks_of_one_machine_share_its_memory(monkeypatch):
    assert devices.free_memory(CPU) == 9000
    for variable, value in {"RANK": "4", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3"}.items():
        monkeypatch.setenv(variable, value)
    assert devices.free_memory(CPU) == 3000
