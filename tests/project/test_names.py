"""One name stands for one thing."""

import ast
from collections import defaultdict

from support.hosts import CHECKOUT


def test_no_two_classes_have_one_name():
    files = defaultdict(list)
    for path in (path for part in ("backend", "nodes") for path in (CHECKOUT / part).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(path.relative_to(CHECKOUT).as_posix())
    assert files["MemoryManager"] == ["backend/manager/manager.py"]
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
