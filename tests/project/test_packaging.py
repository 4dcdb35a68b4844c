import json
import os
import shutil
import subprocess
import sys
import textwrap
import zipfile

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
    parts = ("backend", "nodes", "demo", "web", "example_workflows")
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
