"""The readers at the end of the process."""

import subprocess
import sys
import textwrap

from support.models import Stack, saved, seeded

PROGRAM = """
    import atexit, sys, threading, torch
    import memory_mode

    layers = torch.nn.ModuleList(torch.nn.Linear(192, 192) for _ in range(12))
    module = torch.nn.ModuleDict({"layers": layers}).requires_grad_(False)

    def run(when):
        handle.offload("release")
        print(when, layers[3](torch.ones(192)).sum().item())

    def outlive_the_main_thread():
        threading.main_thread().join()
        run("after-main")

    atexit.register(run, "at-exit")
    handle = memory_mode.manage(module, mode="disk", source=sys.argv[1], device="cpu")
    run("at-first")
    threading.Thread(target=outlive_the_main_thread).start()
"""


def test_a_model_still_runs_after_the_main_thread_has_ended(tmp_path):
    command = [sys.executable, "-c", textwrap.dedent(PROGRAM), saved(seeded(Stack), tmp_path)]
    words = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.split()
    assert words[::2] == [b"at-first", b"after-main", b"at-exit"]
    assert len(set(words[1::2])) == 1
