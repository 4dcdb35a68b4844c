"""Private names are reached through two modules, which check at the start that they exist."""

import ast

from support.hosts import CHECKOUT

DOORS = {"backend/internals.py", "nodes/adapter/private.py"}
# Public in spite of their spelling: the methods of named tuples, and a documented module.
PUBLIC = {"_replace", "_fields", "_asdict", "_thread"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in {"_", *PUBLIC}


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                yield node.id
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
                yield node.attr


def others_private_names(source):
    """Those that the source uses on another object than `self`, and does not define."""
    tree, used = ast.parse(source), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            used.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            used.update(".".join(paths).split("."))
        elif isinstance(node, ast.Call) and "attr" in ast.unparse(node.func):
            used.update(str(arg.value) for arg in node.args if isinstance(arg, ast.Constant))
    return set(filter(is_private, used)) - set(own_names(tree))


def test_each_way_to_reach_a_private_name_is_seen():
    source = "from a._b import _c\nx._d, getattr(x, '_e'), self._f, x._g, x.__dict__\ndef _g(): ..."
    assert others_private_names(source) == {"_b", "_c", "_d", "_e"}


def test_only_two_modules_use_private_names():
    paths = [path for part in ("backend", "nodes") for path in (CHECKOUT / part).rglob("*.py")]
    users = {
        path.relative_to(CHECKOUT).as_posix(): names
        for path in paths
        if (names := others_private_names(path.read_text("utf-8")))
    }
    assert {path: names for path, names in users.items() if path not in DOORS} == {}
    assert "nodes/adapter/private.py" in users
