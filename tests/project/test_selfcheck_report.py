import signal
from pathlib import Path

import pytest

from memory_mode.selfcheck import command
from memory_mode.selfcheck.privacy import scrub
from support import troubled_checks


@pytest.fixture(autouse=True)
def signals_untouched(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)


def test_the_report_outlives_crashes_and_names_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "_checks", troubled_checks.checks)
    assert command.main(["--folder", str(tmp_path)]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert "Checks passed: 2. FAILED: raises, dies." in report
    assert "directory: 'model.safetensors' at troubled_checks.py:" in report
    assert "status 3. troubled_checks.py: last words" in report
    assert "/" not in report and list(tmp_path.iterdir()) == []


def test_a_torch_that_cannot_load_is_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "_checks", troubled_checks.broken_torch)
    assert command.main(["--folder", str(tmp_path)]) == 1
    assert "ImportError: DLL load failed" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["--folder", "no/such/folder"], ["--size", "400"]])
def test_bad_input_is_one_line(arguments, capsys):
    assert command.main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert arguments[0] in line


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (r'File "C:\Users\A B\Comfy UI\x.py", line 3', 'File "x.py", line 3'),
        (r"denied: 'D:\\A B\\m.safetensors'", "denied: 'm.safetensors'"),
        (r"\\server\share\a.dll is missing", "a.dll is missing"),
        ("/mnt/Диск 2/private is full", "... is full"),
        ("no torchinductor_someone", "no torchinductor_USER"),
        ("2 GB/s, or 5 s, on n/a, 1 / 2", "2 GB/s, or 5 s, on n/a, 1 / 2"),
    ],
)
def test_paths_and_the_users_name_are_taken_out(text, wanted, monkeypatch):
    monkeypatch.setenv("LOGNAME", "someone")
    assert scrub(text, Path("/mnt/Диск 2/private")) == wanted
