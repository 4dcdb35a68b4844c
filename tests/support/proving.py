"""A pytest plugin for `prove`: keeps the tests that use the GPU, and logs each as it runs.

The log has a line of JSON for each start and each outcome, so a crash loses nothing before it.
"""

import json
import sys
from pathlib import Path


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, required=True, help="the file for the log")


def uses_gpu(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return "gpu" in item.fixturenames or parameters.get("device") == "gpu"


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not uses_gpu(item)])
    # The device's own tests go first, in case time runs out.
    items[:] = sorted(filter(uses_gpu, items), key=lambda item: item.path.parent.name != "device")


def pytest_runtest_teardown():
    """A failure's traceback would keep its models on the card, and fail the next tests too."""
    for name in ("last_exc", "last_value", "last_traceback"):
        vars(sys).pop(name, None)


class Log:
    """Writes the outcomes."""

    def __init__(self, path):
        self._path = path

    def _write(self, test, outcome, detail=""):
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps({"test": test, "outcome": outcome, "detail": detail}), file=file)

    def _write_trouble(self, report):
        if report.skipped:
            self._write(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            self._write(report.nodeid, "failed", report.longreprtext)

    def pytest_collectreport(self, report):
        self._write_trouble(report)

    def pytest_collection_finish(self, session):
        for item in session.items:
            self._write(item.nodeid, "not reached")

    def pytest_runtest_logstart(self, nodeid):
        self._write(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed:
            self._write(report.nodeid, "passed")
        self._write_trouble(report)


def pytest_configure(config):
    config.pluginmanager.register(Log(config.getoption("--outcomes")))
