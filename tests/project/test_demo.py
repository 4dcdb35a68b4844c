import json
import socket
import subprocess
import sys
import time

from support.models import MODES
from support.server import OPENER

DEMO = [sys.executable, "-m", "memory_mode.demo", "--heads", "2", "--blocks", "4"]


def test_the_demo_runs_every_mode_and_serves_the_stats(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*DEMO, "--budget", "2 MB", "--serve", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            rows = []
            while (line := demo.stdout.readline()) and not line.startswith("Serving"):
                rows.append(line.split())
            assert [row[0] for row in rows if row[-1:] == ["identical"]] == list(MODES)
            for _ in range(100):
                try:
                    stats = json.load(OPENER.open(f"http://127.0.0.1:{port}/memory_mode/stats"))
                    break
                except OSError:
                    time.sleep(0.1)
            assert stats["models"][0]["effective_mode"] == "stream"
        finally:
            demo.terminate()


def test_a_bad_budget_is_one_line(tmp_path):
    result = subprocess.run(
        [*DEMO, "--budget", "lots"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "'lots' is not a size" in result.stderr
