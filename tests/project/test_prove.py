"""`run.py prove`: whatever becomes of a stage, there is a report that says so."""

import os
import subprocess
import sys

import psutil
import pytest

from memory_mode.scripts.prove import Stage, prove, stages_for
from support import stand_in
from support.hosts import CHECKOUT
from support.watching import until

TESTS = """
import os, pytest
@pytest.fixture
def gpu(): pass
@pytest.fixture(params=["cpu", "gpu"])
def device(): pass
def test_without_a_device(): assert False
def test_on_both(device): assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "backend:native"
def test_wrong(gpu): assert 1 + 1 == 3
def test_elsewhere(gpu): pytest.skip("not here")
def test_crash(gpu): os._exit(9)
def test_later(gpu): pass
"""


def program(title, code):
    return Stage(title, [sys.executable, "-c", code], 1)


def test_device_tests_are_found_and_a_crash_keeps_what_came_before(tmp_path):
    (tmp_path / "test_new.py").write_text(TESTS)
    (tmp_path / "pytest.ini").touch()
    stage = stages_for([sys.executable], tmp_path, [str(tmp_path / "test_new.py")])[1]
    assert not prove([stage, program("Next", "print('it ran')")], tmp_path / "report", 600)
    report = (tmp_path / "report").read_text()
    assert "native | FAILED with status 9 |" in report and "| Next | ok |" in report
    assert "1 passed, 1 failed, 1 skipped, 1 unfinished, 1 not reached" in report
    for part in ("(1 + 1) == 3", "1 skipped: not here", "unfinished: test_new.py::test_crash"):
        assert part in report


@pytest.mark.skipif(os.name == "nt", reason="Windows has no process groups to end")
def test_a_stage_that_hangs_is_ended_with_its_processes(tmp_path, monkeypatch):
    noted, wait = tmp_path / "child", subprocess.Popen.wait
    hanging = f"sleep 600 & echo so far; echo $! > {noted}; wait"

    def time_is_up(process, seconds):
        until(lambda: noted.exists() and noted.read_text())
        monkeypatch.undo()
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", time_is_up)
    stages = [Stage("Hang", ["sh", "-c", hanging], 1), program("Next", "pass")]
    assert not prove(stages, tmp_path / "report", 600)
    report = (tmp_path / "report").read_text()
    assert "| Hang | OUT OF TIME |" in report and "so far" in report and "| Next | ok |" in report

    def has_ended():
        try:
            return psutil.Process(int(noted.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert until(has_ended)


def test_with_no_gpu_it_says_so_and_runs_nothing(tmp_path):
    report = tmp_path / "new" / "report.md"
    command = [sys.executable, CHECKOUT / "scripts" / "run.py", "prove", "--report", report]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=False)
    text = report.read_text()
    assert done.returncode == 1 and "finds no CUDA GPU" in text and text.count("not run") == 5


@pytest.mark.thorough
def test_on_the_stand_in_the_card_runs_out_and_refuses_pins_under_both_allocators(tmp_path):
    if reason := stand_in.why_unavailable():
        pytest.skip(reason)
    # ComfyUI's Python has no pytest. The folder goes last, so that its own torch wins.
    ours = os.path.dirname(os.path.dirname(pytest.__file__))
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.path.append({ours!r})")
    command = [stand_in.find_python(), CHECKOUT / "tests" / "support" / "rehearsal.py"]
    command += ["--only=tests", "-k", "test_full_card or failed_pins", "--report", tmp_path / "r"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=False)
    report = (tmp_path / "r").read_text()
    assert done.returncode == 0 and report.count("| 8 passed") == 2, report
