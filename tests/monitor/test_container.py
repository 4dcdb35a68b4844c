import os
import sys

import pytest

from memory_mode.backend.hardware import ram
from memory_mode.backend.hardware.container import Container
from memory_mode.backend.planning.sizes import GB, MB

V1 = "36 27 0:32 {root} {mount} rw shared:9 - cgroup cgroup rw,memory"
V2 = "36 27 0:32 {root} {mount} rw - cgroup2 cgroup2 rw"


@pytest.fixture
def inside(tmp_path, monkeypatch):
    def enter(cgroup, mountinfo, files, root="/"):
        files = {f"groups/{name}": text for name, text in files.items()}
        files["self/cgroup"] = cgroup
        files["self/mountinfo"] = mountinfo.format(root=root, mount=tmp_path / "groups")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(os.fsencode(f"{text}\n"))
        monkeypatch.setattr(ram, "CONTAINER", Container(tmp_path / "self"))

    return enter


def test_version_2_counts_cached_files_as_available_and_bounds_auto_budgets(inside):
    stat = f"anon {100 * MB}\nactive_file {50 * MB}\ninactive_file {150 * MB}"
    inside("0::/", V2, {"memory.max": 512 * MB, "memory.current": 300 * MB, "memory.stat": stat})
    assert (ram.total_bytes(), ram.available_bytes()) == (512 * MB, 412 * MB)
    assert ram.spare_bytes() == (412 - 512 // 4) * MB


def test_version_1_with_only_its_own_group_mounted(inside):
    files = {"memory.limit_in_bytes": 512 * MB, "memory.usage_in_bytes": 400 * MB}
    files["memory.stat"] = f"inactive_file 1\ntotal_inactive_file {100 * MB}"
    inside("4:memory:/docker/abc\n1:cpu:/\n0::/", V1, files, root="/docker/abc")
    assert (ram.total_bytes(), ram.available_bytes()) == (512 * MB, 212 * MB)


def test_a_parents_limit_binds_too(inside):
    files = {"pod/memory.max": GB, "pod/memory.current": 900 * MB, "pod/app/memory.max": "max"}
    files |= {"pod/app/memory.high": 512 * MB, "pod/app/memory.current": 100 * MB}
    inside("0::/pod/app", V2, files)
    assert (ram.total_bytes(), ram.available_bytes()) == (512 * MB, 124 * MB)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows these names")
@pytest.mark.parametrize(
    "name", ["a b", "a\u2028b", "a\x0cb", "caf\udce9", "a:b", "a\\b"], ids=ascii
)
def test_a_group_may_have_any_name(inside, name):
    escaped = name.replace("\\", r"\134").replace(" ", r"\040")
    inside(f"0::/{name}/{name}", V2, {f"{name}/memory.max": 512 * MB}, root=f"/{escaped}")
    assert ram.total_bytes() == 512 * MB


def test_with_no_limit_or_no_cgroups_the_machines_figures_stand(inside, tmp_path):
    inside("4:memory:/", V1, {"memory.limit_in_bytes": 9223372036854771712})
    assert ram.CONTAINER.groups() == Container(tmp_path / "absent").groups() == []
    assert ram.total_bytes() > 512 * MB
