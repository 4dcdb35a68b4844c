"""Sets up what is missing, then runs Memory Mode or its checks. Needs only Python.

python scripts/run.py [ComfyUI's flags]   start ComfyUI with the pack; with no ComfyUI, the demo
python scripts/run.py demo [--help]       run a small transformer in every mode
python scripts/run.py test [pytest's flags]
python scripts/run.py lint
"""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
ENVIRONMENT = CHECKOUT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def hosts_module() -> Any:
    """The tests' way of finding ComfyUI, so that both agree."""
    sys.path.insert(0, str(CHECKOUT / "tests"))
    return importlib.import_module("support.hosts")


def run(*command: str | Path, folder: Path = CHECKOUT, **variables: str) -> None:
    status = subprocess.run(command, cwd=folder, env=os.environ | variables, check=False).returncode
    if status:
        sys.exit(status)


def set_up(extra: str = "") -> None:
    """Installs into `.venv`, once for each version of pyproject.toml."""
    project = (CHECKOUT / "pyproject.toml").read_bytes() + bytes(CHECKOUT)
    stamp = ENVIRONMENT / f"installed-{extra}-{hashlib.sha256(project).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}; torch is large, so the first time is slow.", flush=True)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else ".")
    stamp.touch()


def demo(arguments: list[str]) -> None:
    set_up()
    run(PYTHON, "-m", "memory_mode.demo", *arguments)


def start(arguments: list[str]) -> None:
    hosts = hosts_module()
    host = hosts.find_host()
    if host is None:
        print("No ComfyUI found (COMFYUI_PATH names one), so here is the demo.", flush=True)
        demo(arguments)
        return
    has_gpu = "import sys, torch; sys.exit(not torch.accelerator.is_available())"
    if subprocess.run([host.python, "-c", has_gpu], check=False).returncode:
        arguments = ["--cpu", *arguments]
    with tempfile.TemporaryDirectory() as folder:
        if CHECKOUT.parent != (host.path / "custom_nodes").resolve():
            # An extra custom_nodes folder, so that the user's own is left as it is.
            packs, paths = Path(folder, "custom_nodes"), Path(folder, "paths.yaml")
            packs.mkdir()
            hosts.link_folder(packs / "memory-mode", CHECKOUT)
            paths.write_text(json.dumps({"memory_mode": {"custom_nodes": str(packs)}}))
            arguments = ["--extra-model-paths-config", str(paths), *arguments]
        run(host.python, "main.py", *arguments, folder=host.path)


def test(arguments: list[str]) -> None:
    set_up("test")
    pytest = ["-m", "pytest", "-q", "--numprocesses=2", "--dist=loadgroup"]
    run(PYTHON, *pytest, *arguments, OMP_NUM_THREADS="1")


def lint(arguments: list[str]) -> None:
    set_up("lint")
    run(PYTHON, "-m", "ruff", "check", ".", *arguments)
    run(PYTHON, "-m", "ruff", "format", "--check", ".")
    with tempfile.TemporaryDirectory() as name:
        # The checkout's folder may have any name, and these tools go by the folder's.
        folder = Path(name)
        hosts_module().link_folder(folder / "memory_mode", CHECKOUT)
        config = CHECKOUT / "pyproject.toml"
        sources = ["__init__.py", "backend", "nodes", "demo", "scripts"]
        mypy = [
            "-m",
            "mypy",
            "--config-file",
            str(config),
            f"--cache-dir={CHECKOUT / '.mypy_cache'}",
        ]
        run(PYTHON, *mypy, *(f"memory_mode/{source}" for source in sources), folder=folder)
        run(PYTHON.with_name("lint-imports"), "--config", config, "--no-cache", folder=folder)
    lint_web()


def lint_web() -> None:
    npm = shutil.which("npm")
    if npm is None:
        print("SKIPPED: the JavaScript checks need Node.js and npm.")
        return
    lock = hashlib.sha256((CHECKOUT / "package-lock.json").read_bytes()).hexdigest()[:12]
    stamp = CHECKOUT / "node_modules" / f".installed-{lock}"
    if not stamp.exists():
        # The frontend's types name Vue as a peer, which checking our files does not need.
        run(npm, "ci", "--silent", "--ignore-scripts", "--legacy-peer-deps")
        stamp.touch()
    run(npm, "run", "--silent", "lint")


def main(arguments: list[str]) -> None:
    commands = {"demo": demo, "test": test, "lint": lint}
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif arguments and arguments[0] in commands:
        commands[arguments[0]](arguments[1:])
    elif arguments and not arguments[0].startswith("-"):
        sys.exit(f"There is no command {arguments[0]!r}.\n\n{__doc__}")
    else:
        start(arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
