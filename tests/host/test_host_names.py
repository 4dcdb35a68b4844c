"""What happens when ComfyUI changes under us."""

import ast

import pytest
import torch

from memory_mode import UnsupportedError
from memory_mode.nodes import extension
from memory_mode.nodes.adapter import private
from support.hosts import CHECKOUT
from support.server import PromptError
from support.workflows import sampled, scenario

HOST_PACKAGES = ("comfy", "comfy_api", "comfy_execution", "folder_paths", "nodes")


def host_names_in(path):
    return host_names_in_text(path.read_text(encoding="utf-8"))


def aliases_in(nodes):
    """The short names that imports and assignments give to the host's modules and classes."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
        elif isinstance(node, ast.Assign):
            sides = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(*sides, strict=False):
                if isinstance(target, ast.Name) and isinstance(value, ast.Attribute):
                    if ast.unparse(value).partition(".")[0] in HOST_PACKAGES:
                        yield target.id, ast.unparse(value)


def host_names_in_text(source):
    nodes = list(ast.walk(ast.parse(source)))
    aliases = {"nodes": "a_variable"} | dict(aliases_in(nodes))  # we import it only as `stock`
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition("(")[0].partition(".")
            yield f"{aliases.get(first, first)}.{rest}"


def test_a_name_that_is_reached_through_an_alias_is_seen():
    source = "import nodes as stock\nm, n = comfy.model_management, 1\nm.gone(stock.ALSO_GONE)"
    assert {"comfy.model_management.gone", "nodes.ALSO_GONE"} <= set(host_names_in_text(source))


def test_every_name_that_we_take_from_the_host_is_checked_first():
    tables = [table for name, table in vars(private).items() if name.startswith("NEEDED_")]
    checked = [f"{module}.{name}." for t in tables for module in t for name in t[module]]
    used = {name for path in (CHECKOUT / "nodes").rglob("*.py") for name in host_names_in(path)}
    used = {f"{name}." for name in used if name.partition(".")[0] in HOST_PACKAGES}
    unchecked = [n for n in used if not any(n.startswith(c) or c.startswith(n) for c in checked)]
    assert len(used) > 40 and unchecked == []


def test_an_old_torch_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.6.0+cu124"))
    with pytest.raises(UnsupportedError, match=r"torch 2\.7 or later, and this is 2\.6\.0"):
        extension()


def test_a_missing_name_is_one_message_on_our_node_and_stock_still_runs(cpu, host):
    cpu.unload()
    scenario(cpu, "hide_private_name")
    try:
        with pytest.raises(PromptError, match=f"ModelPatcher._load_list.*{host.version}.*0.20.1"):
            sampled(cpu, "flux", {"mode": "layer"})
    finally:
        scenario(cpu, "restore_private_name")
    assert sampled(cpu, "flux", {"mode": "layer"}) == sampled(cpu)


def test_a_name_that_is_missing_at_the_start_is_one_line_and_comfyui_goes_on(cpu, host):
    before = len(cpu.log())
    gone = {"module": "comfy_execution.progress", "name": "add_progress_handler"}
    folder = str(cpu.base / "custom_nodes" / "Memory-Mode.main")
    assert cpu.call("start_without", folder=folder, **gone) == {"loaded": False}
    (line,) = (line for line in cpu.log()[before:].splitlines() if "add_progress" in line)
    assert host.version in line and private.TESTED_VERSIONS in line
    assert "Traceback" not in cpu.log()[before:] and sampled(cpu)
