"""Paging against none on torch's samples: the same bits, dtype, strides and aliasing, or named."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.fixtures import thorough

SCRIPT = Path(__file__).parents[1] / "support" / "operator_samples.py"
# Each of these shows a way in which a dispatch mode is not neutral.
TELLING = [
    "linalg.svdvals",
    "linalg.eigvalsh",
    "unsafe_split",
    "wider bias",
    "beyond its view",
    "Linear",
    "TransformerEncoderLayer",
    "running_mean",
    "vmap",
    "quantize",
]


@pytest.mark.parametrize("options", [["--others=120", *TELLING], thorough([])], ids=["some", "all"])
def test_every_operator_gives_what_it_gives_with_no_paging(request, options):
    command = [sys.executable, SCRIPT, f"--seed={request.config.getoption('--seed')}", *options]
    # A CPU rounds the end of a row differently from its whole vectors, and a GPU does not.
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr[-3000:]
    *differences, tally = run.stdout.splitlines()
    assert differences == []
    tally = json.loads(tally)
    assert tally["same"] and tally["same in pieces"]
    assert tally["refused"] + tally["unsupported"] < sum(tally.values()) // 10
