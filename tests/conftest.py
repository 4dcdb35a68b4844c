import contextlib
import gc
import os
import runpy
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

# Makes this checkout importable as `memory_mode`, whether or not it is installed.
runpy.run_path(str(Path(__file__).parents[1] / "__init__.py"))

from memory_mode.backend.manager.manager import MANAGER
from memory_mode.backend.transfer.cleanup import finish_cleanup
from support import simulated
from support.hosts import find_hosts
from support.real_card import RealCard

HOSTS = find_hosts()


def pytest_addoption(parser):
    parser.addoption(
        "--simulated",
        action="store_true",
        help="run the device tests on the simulated device even if there is a real GPU",
    )
    parser.addoption("--thorough", action="store_true", help="also run the slow variants of tests")
    parser.addoption("--actions", type=int, help="the length of each test of random use")
    parser.addoption("--prompts", type=int, default=20, help="the length of the test of long use")
    parser.addoption("--seed", type=int, default=0, help="where the tests of random use start")


def pytest_configure(config):
    """A process has one accelerator for good, so it is chosen before any test runs."""
    config.machine = config.device = None
    if torch.accelerator.is_available() and not config.getoption("--simulated"):
        config.device = torch.device(torch.accelerator.current_accelerator().type, 0)
        # Otherwise cuDNN rounds to TF32, and its gradients differ from run to run.
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    elif simulated.why_unavailable() is None:
        config.machine, config.device = simulated.install(), torch.device("sim", 0)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--thorough"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_collection_finish(session):
    """Tests collect garbage often, and need not search the imported libraries each time."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    """One line for each reason to skip: pytest's own summary has one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")
    versions = ", ".join(host.version for host in HOSTS)
    host = f"ComfyUI {versions}" if HOSTS else "SKIPPED: no ComfyUI found (set COMFYUI_PATH)"
    terminalreporter.write_line(f"host tests: {host}")
    terminalreporter.write_line(
        f"device tests: {config.device or f'SKIPPED: {simulated.why_unavailable()}'}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI a test may skip only for something that is really absent."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        needs = set(item.fixturenames)
        needs_host, needs_device = "host" in needs, bool(needs & {"gpu", "buildable"})
        has_all = (HOSTS or not needs_host) and (simulated.compiler() or not needs_device)
        if (needs_host or needs_device) and has_all and not item.get_closest_marker("optional"):
            report.outcome = "failed"
            report.longrepr = f"skipped, although what it needs is present: {report.longrepr}"
    return report


def collect():
    gc.collect()
    finish_cleanup()  # a collected model's ring and pins are freed on another thread


@pytest.fixture(autouse=True)
def no_models_left_over():
    """A model that an earlier test left in a reference cycle would show in this one's stats."""
    if MANAGER.ours():
        gc.collect()
    finish_cleanup()


@pytest.fixture(scope="session")
def buildable():
    if reason := simulated.why_unavailable():
        pytest.skip(reason)


def make_workspaces(device):
    """cuBLAS keeps tens of megabytes for each thread, and the backward pass has its own thread."""
    with torch.enable_grad():
        x, weight = torch.ones(2, 8, 8, device=device, requires_grad=True)
        bias = torch.ones(8, device=device)

        def multiply(gradient):
            torch.nn.functional.linear(gradient, weight, bias)  # as checkpointing does

        output = torch.nn.functional.linear(x, weight, bias) @ weight
        output.register_hook(multiply)
        output.sum().backward()


@pytest.fixture
def gpu(request):
    """The real GPU or the simulated one. On the latter, any race fails the test."""
    device, machine = request.config.device, request.config.machine
    if device is None:
        pytest.skip(f"no GPU, and {simulated.why_unavailable()}")
    module = torch.get_device_module(device)
    if not hasattr(module, "max_memory_allocated"):
        pytest.skip(f"{device.type} has no memory counters to check against")
    make_workspaces(device)
    collect()
    if machine is not None:
        machine.reset()
    module.reset_peak_memory_stats()
    before = module.memory_allocated()  # includes the workspaces
    is_pooled = device.type == "cuda" and module.get_allocator_backend() == "cudaMallocAsync"
    yield types.SimpleNamespace(
        device=device,
        is_simulated=machine is not None,
        # We count a tensor in 512s of bytes, and that pool does not.
        rounding=16 * 1024 * is_pooled,
        used=lambda: module.memory_allocated() - before,
        peak=lambda: module.max_memory_allocated() - before,
        reset_peak=module.reset_peak_memory_stats,
    )
    collect()
    if machine is not None:
        machine.synchronize()
        races = machine.races
        machine.reset()  # a later test without this fixture must not find the device shrunk
        assert races == []


@pytest.fixture
def machine(request, gpu):
    """The simulated device's controls, or as many of them as a CUDA card can have."""
    if request.config.machine is not None:
        yield request.config.machine
    elif gpu.device.type == "cuda":
        with contextlib.closing(RealCard()) as card:
            yield card
    else:
        pytest.skip("needs the simulated device: run with --simulated")


@pytest.fixture
def simulated_only(request):
    if request.config.machine is None:
        pytest.skip("needs the simulated device itself")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu").device
