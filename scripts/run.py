"""Runs Memory Mode or its checks, and sets up what is missing. Needs only Python.

python scripts/run.py [ComfyUI's flags]   start ComfyUI with the pack; with no ComfyUI, the demo
python scripts/run.py check [--help]      test this machine, and print a report for a bug ticket
python scripts/run.py demo [--help]       run a small transformer in every mode
python scripts/run.py prove [--help]      the device tests and benchmark on this GPU, as one report
python scripts/run.py test [pytest's flags]
python scripts/run.py wine [pytest's flags]   the same tests on Windows' Python, under Wine
python scripts/run.py lint
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
runpy.run_path(str(Path(__file__).resolve().parents[1] / "__init__.py"))  # makes `memory_mode`

from memory_mode.scripts import hosts  # noqa: E402
from memory_mode.scripts import prove as proving  # noqa: E402
from memory_mode.scripts.wine import run_python as run_under_wine  # noqa: E402

CHECKOUT = hosts.CHECKOUT
ENVIRONMENT = (CHECKOUT / ".venv").resolve()
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
NO_TORCH = (
    "ComfyUI's Python was not found: {} lacks torch or another of its packages. "
    "Run this with the Python that runs ComfyUI, or name that in COMFYUI_PYTHON."
)


def run(*command: str | Path, folder: Path = CHECKOUT, **variables: str) -> None:
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables) as process:
        before = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            status = process.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)  # Ctrl+C reached it too; let it clean up
            process.terminate()
            raise
        finally:
            signal.signal(signal.SIGTERM, before)
    if status:
        sys.exit(status)


def call_of(python: Path) -> list[str | Path]:
    """The portable build shuts out the user's own packages, which may hold another torch."""
    return [python, "-s"] if python.parent.name == hosts.EMBEDDED else [python]


def holds(python: Path, claim: str) -> bool:
    return not subprocess.run([*call_of(python), "-c", f"raise SystemExit(not {claim})"]).returncode


def has_requirements(python: Path) -> bool:
    lines = (CHECKOUT / "requirements.txt").read_text().splitlines()
    names = [line for line in lines if line.isidentifier()]
    return holds(python, f"all(map(__import__('importlib.util').util.find_spec, {names}))")


def set_up(extra: str = "") -> None:
    """Installs into `.venv`, once for each version of pyproject.toml."""
    project = (CHECKOUT / "pyproject.toml").read_bytes() + bytes(CHECKOUT)
    version = hashlib.sha256(project).hexdigest()[:12]
    stamp = ENVIRONMENT / f"installed-{extra}-{version}"
    if stamp.exists():
        return
    if sys.version_info < (3, 10):  # noqa: UP036 - this script may be started by any Python
        sys.exit("This Python is too old for Memory Mode. Run this with Python 3.10 or later.")
    print(f"Installing into {ENVIRONMENT}; torch is large, so the first time is slow.", flush=True)
    has_pip = PYTHON.with_stem("pip").exists()  # a `venv` that failed leaves a Python without it
    if not has_pip and subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT]).returncode:
        sys.exit("This Python cannot make a virtual environment. Use one with the venv module.")
    run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]" if extra else ".")
    for other in ENVIRONMENT.glob("installed-*"):
        if not other.name.endswith(version):  # it may have served another checkout
            other.unlink()
    stamp.touch()


def python_with_torch() -> Path:
    """ComfyUI's if it is found, since its torch is the one built for this machine's device."""
    host = hosts.find_host()
    if host is not None:
        print(f"Using the Python of ComfyUI {host.version}.", flush=True)
    python = host.python if host else hosts.named_python()
    if python is None and CHECKOUT.parent.name == "custom_nodes":
        # The desktop app keeps its packs and its Python apart from its code.
        python = hosts.python_of(CHECKOUT.parent.parent)
    chosen = python or Path(sys.executable)
    if has_requirements(chosen):
        return chosen
    if python is not None:
        sys.exit(NO_TORCH.format(python))
    set_up()
    return PYTHON


def launch(module: str, arguments: list[str]) -> None:
    call = [*call_of(python_with_torch()), "-B", CHECKOUT / "scripts" / "launch.py"]
    run(*call, f"memory_mode.{module}", *arguments, folder=Path.cwd())


def check(arguments: list[str]) -> None:
    launch("selfcheck", arguments)


def demo(arguments: list[str]) -> None:
    launch("demo", arguments)


def start(arguments: list[str]) -> None:
    host = hosts.find_host()
    if host is None:
        print("No ComfyUI found (COMFYUI_PATH names one), so here is the demo.", flush=True)
        demo(arguments)
        return
    if not has_requirements(host.python):
        sys.exit(NO_TORCH.format(host.python))
    if not holds(host.python, "__import__('torch').accelerator.is_available()"):
        arguments = ["--cpu", *arguments]
    with tempfile.TemporaryDirectory() as folder:
        if CHECKOUT not in map(Path.resolve, host.path.glob("custom_nodes/*")):
            # An extra custom_nodes folder, so that the user's own is left as it is.
            packs, paths = Path(folder, "custom_nodes"), Path(folder, "paths.yaml")
            packs.mkdir()
            hosts.link_folder(packs / "memory-mode", CHECKOUT)
            paths.write_text(json.dumps({"memory_mode": {"custom_nodes": str(packs)}}))
            arguments = ["--extra-model-paths-config", str(paths), *arguments]
        run(*call_of(host.python), "main.py", *arguments, folder=host.path)


def test(arguments: list[str]) -> None:
    set_up("test")
    pytest = ["-m", "pytest", "-q", "--numprocesses=2", "--dist=loadgroup"]
    run(PYTHON, *pytest, *arguments, OMP_NUM_THREADS="1")


def wine(arguments: list[str]) -> None:
    # Wine 8 aborts in pip's build of a wheel, and does not count another process's RAM.
    left_out = [
        "tests/host/test_large_model.py",
        "tests/project/test_packaging.py::test_the_wheel_holds_the_whole_product_and_runs_it",
    ]
    pytest = ["-m", "pytest", "-q", *(f"--deselect={name}" for name in left_out)]
    sys.exit(run_under_wine(hosts.find_host(), [*pytest, *arguments]))


def prove(arguments: list[str]) -> None:
    """Installs nothing, so it takes the first Python that has torch."""
    has_torch = "__import__('importlib.util').util.find_spec('torch')"
    host = hosts.find_host()
    for python in (Path(sys.executable), PYTHON, host.python if host else hosts.named_python()):
        if python is not None and python.exists() and holds(python, has_torch):
            sys.exit(proving.main([*call_of(python), "-B"], arguments))
    sys.exit("No Python with torch was found. Run this with one that has a CUDA build, and pytest.")


def lint(arguments: list[str]) -> None:
    set_up("lint")
    run(PYTHON, "-m", "ruff", "check", ".", *arguments)
    run(PYTHON, "-m", "ruff", "format", "--check", ".")
    with tempfile.TemporaryDirectory() as name:
        # The checkout's folder may have any name, and these tools go by the folder's.
        folder = Path(name)
        hosts.link_folder(folder / "memory_mode", CHECKOUT)
        config = CHECKOUT / "pyproject.toml"
        sources = ["__init__.py", "backend", "nodes", "demo", "selfcheck", "scripts"]
        mypy = ["-m", "mypy", f"--config-file={config}", f"--cache-dir={CHECKOUT / '.mypy_cache'}"]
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
    in_a_clone = {"prove": prove, "test": test, "wine": wine, "lint": lint}
    commands = {"check": check, "demo": demo, **in_a_clone}
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif arguments and arguments[0] in in_a_clone and not (CHECKOUT / "tests").is_dir():
        sys.exit(f"This copy comes without tests. Run {arguments[0]!r} in a git clone, or 'check'.")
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
