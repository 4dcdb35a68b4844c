"""A torch that lacks one of the private names that we use costs only the feature that needs it."""

import json
import subprocess
import sys

import pytest

from memory_mode.backend import internals
from support.hosts import CHECKOUT

# Torch's own code needs these names too, so they are hidden from our look-up and not deleted.
WITHOUT = """
import json, pkgutil, re, runpy, sys, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve(path + "_gone" * bool(re.search(sys.argv[1], path)))
runpy.run_path("__init__.py")
import memory_mode
for name in memory_mode.__all__:
    getattr(memory_mode, name)
pkgutil.resolve_name = resolve


def managed(wrap=lambda model: model):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4))).requires_grad_(False)
    want = model(torch.ones(8))
    memory_mode.manage(model, mode="layer", device="cpu", storage="int8")
    return torch.equal(wrap(model)(torch.ones(8)), want)


def compiled():
    return managed(lambda model: torch.compile(model, backend="eager"))


def scope():
    with memory_mode.automatic_memory_management(0):
        return True


def outcome(use):
    try:
        return use()
    except memory_mode.UnsupportedError as error:
        return str(error)


print(json.dumps([outcome(globals()[use]) for use in sys.argv[2:]]))
"""


def without(pattern, *uses):
    command = [sys.executable, "-c", WITHOUT, pattern, *uses]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    log = [line for line in result.stderr.splitlines() if line.startswith("Memory Mode cannot")]
    return json.loads(result.stdout), log


def test_this_torch_has_every_name():
    assert [name for feature in internals.FEATURES for name in feature.missing] == []


def test_the_names_of_other_features_are_logged_once_and_a_model_still_runs():
    hidden = ["_len_torch", "_disable_current", "set_eval_frame", "_scaled_mm"]
    (plain, refusal), log = without("|".join(hidden), "managed", "scope")
    assert plain is True and "cannot move the modules" in refusal and refusal in log
    # Paging, spilling and scopes share the second.
    assert [sum(name in line for line in log) for name in hidden] == [1, 3, 1, 1] and len(log) == 6


def test_with_none_of_the_names_the_pack_imports_and_refuses_by_name():
    (refusal,), log = without("", "managed")
    assert "cannot manage a model's weights" in refusal and "_storage_Use_Count" in refusal
    assert refusal in log


@pytest.mark.thorough
def test_without_the_compilers_switches_a_compiled_model_is_refused():
    (refusal, plain), log = without("set_code_exec_strategy", "compiled", "managed")
    assert [refusal] == log and "cannot run a compiled model" in refusal and plain is True
