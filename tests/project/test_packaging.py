import json
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

from support.hosts import CHECKOUT


def python(code, folder, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    env = os.environ | variables
    return subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True).stdout


def test_importing_the_pack_patches_nothing_and_starts_no_thread(tmp_path):
    code = """
        import threading, torch
        places = (torch, torch.Tensor, torch.nn, torch.nn.Module, torch.nn.functional)
        before = [dict(vars(place)) for place in places]
        import memory_mode
        for name in memory_mode.__all__:
            getattr(memory_mode, name)
        changed = [k for p, b in zip(places, before) for k, v in b.items() if vars(p)[k] is not v]
        print(changed, threading.active_count())
    """
    assert python(code, tmp_path).split() == [b"[]", b"1"]


def test_the_wheel_holds_the_whole_product_and_runs_it(tmp_path):
    source = tmp_path / "any name"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "node_modules")
    shutil.copytree(CHECKOUT, source, ignore=ignored)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--wheel-dir", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if name.startswith("memory_mode/")}
    parts = ("backend", "nodes", "demo", "selfcheck", "web", "example_workflows")
    product = (path for part in parts for path in (source / part).rglob("*"))
    wanted = {f"memory_mode/{p.relative_to(source).as_posix()}" for p in product if p.is_file()}
    assert shipped == wanted | {"memory_mode/__init__.py"}

    code = """
        import json, memory_mode, torch
        layer, x = torch.nn.Linear(4, 4), torch.ones(4)
        want = layer(x)
        memory_mode.manage(layer, device="cpu")
        print(json.dumps([memory_mode.__file__, torch.equal(layer(x), want)]))
    """
    path, is_equal = json.loads(python(code, tmp_path, PYTHONPATH=str(tmp_path / "site")))
    assert is_equal and path.startswith(str(tmp_path / "site"))


def tracked(*flags):
    listing = subprocess.check_output(["git", "ls-files", "-z", *flags], cwd=CHECKOUT, text=True)
    return set(listing.split("\0")[:-1])


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="the Registry packs what git tracks")
def test_what_the_registry_packs_checks_the_machine_from_any_folder_with_no_install(tmp_path):
    left_out = tracked("--cached", "--ignored", "--exclude-from=.comfyignore")
    assert {name for name in left_out if name.startswith(("web", "example"))} == {"web/types.d.ts"}
    pack = tmp_path / "custom_nodes" / "内存 Mode.v1-main"
    for name in tracked() - left_out:
        (pack / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, pack / name)
    before = set(tmp_path.rglob("*"))
    command = [sys.executable, "-I", pack / "scripts" / "run.py", "check", "--device", "cpu"]
    command += ["--size", "3 MB", "--folder", "."]
    env = os.environ | {"COMFYUI_PYTHON": sys.executable}
    report = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    assert report.count("the same bits") == 6 and "\nok      ram_budget" in report
    assert "Not checked here: vram_budget, release, pinning, link, overlap" in report
    assert "commit" not in report  # so it was this copy that ran, and not the checkout
    assert not (pack / "tests").exists() and set(tmp_path.rglob("*")) == before


def test_copies_under_any_name_share_one_library_even_if_a_stranger_has_its_name(tmp_path):
    code = f"""
        import runpy, sys, types
        sys.modules["memory_mode"] = stranger = types.ModuleType("memory_mode")
        copies = [runpy.run_path({str(CHECKOUT / "__init__.py")!r}) for _ in range(2)]
        first, second = (copy["__getattr__"]("BudgetError") for copy in copies)
        print(first is second, sys.modules["memory_mode"] is stranger)
    """
    assert python(code, tmp_path).split() == [b"True", b"True"]


@pytest.mark.thorough
@pytest.mark.skipif(os.name == "nt", reason="symbolic links need a privilege there")
def test_with_no_comfyui_the_summary_has_one_line_for_all_host_tests(tmp_path):
    (tmp_path / ".cache").symlink_to(Path.home() / ".cache")
    env = {name: value for name, value in os.environ.items() if not name.startswith("COMFYUI")}
    command = [sys.executable, "-m", "pytest", "-q", "tests/host/test_nodes.py"]
    env["HOME"] = str(tmp_path)
    output = subprocess.run(command, cwd=CHECKOUT, env=env, capture_output=True, text=True).stdout
    assert output.count("no ComfyUI found; set COMFYUI_PATH") == 1
