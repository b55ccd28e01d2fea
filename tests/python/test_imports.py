"""Reads the package's sources, and imports none of them."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).resolve().parents[2] / "plugins" / "python"
MODULES = {
    ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCES / "roundel").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


def imports_of(module):
    """The package's modules that it names in import statements, also inside functions."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                if submodule in MODULES:
                    yield submodule
                elif node.module in MODULES and submodule != "roundel._native":
                    yield node.module


def require_no_circle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail("these import each other: " + " -> ".join(reversed(error.args[1])))


def test_no_imports_go_in_a_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert "roundel.torch._ops.allreduce" in graph["roundel.torch"]
    require_no_circle(graph)


@pytest.mark.parametrize("package", ["", "common.", "jax.", "keras.", "tensorflow.", "torch."])
def test_no_folders_import_each_other(package):
    """Each folder in the package counts as one module."""
    prefix, graph = f"roundel.{package}", {}
    parts = {m: m.removeprefix(prefix).split(".")[0] for m in MODULES if m.startswith(prefix)}
    if not package:  # Horovod's layout puts this adapter, which uses `keras`, inside `tensorflow`.
        parts |= {m: "tensorflow.keras" for m in parts if m.startswith("roundel.tensorflow.keras")}
    for module, part in parts.items():
        imported = {parts[other] for other in imports_of(module) if other in parts}
        graph.setdefault(part, set()).update(imported - {part})
    require_no_circle(graph)


def test_only_compat_modules_reach_into_the_frameworks_private_modules():
    private = re.compile(
        r"\b(torch|jax|threading|multiprocessing)(\.\w+)*\._[a-zA-Z]"
        r"|\btensorflow\.(python|compiler)\b|tf\.__internal__"
        r"|\bfrom (torch|jax)[\w.]* import _|\.src\."
    )
    found = [
        f"{module}: {line.strip()}"
        for module, path in MODULES.items()
        for line in path.read_text().splitlines()
        if path.name != "_compat.py" and private.search(re.sub(r"roundel[\w.]*", "", line))
    ]
    assert not found


def nodes_of(*kinds, in_compat=False):
    for module, tree in TREES.items():
        if module.endswith("._compat") == in_compat:
            yield from ((module, node) for node in ast.walk(tree) if isinstance(node, kinds))


def test_only_compat_modules_use_private_attributes_that_are_not_roundels():
    """Roundel's are those that it defines in a class, sets on `self`, or marks as its own."""
    own = {"_asdict", "_fields", "_make", "_replace", "_exit"}  # Public in namedtuple and os.
    for _, kind in nodes_of(ast.ClassDef):
        own |= {getattr(node, "name", None) or getattr(node, "id", "") for node in ast.walk(kind)}
    used = set()
    for module, node in nodes_of(ast.Attribute):
        used.add((module, node.attr))
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    for module, node in nodes_of(ast.Call):
        if getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr", "delattr"):
            used.add((module, str(getattr(node.args[1], "value", ""))))
    for module, node in nodes_of(ast.Subscript):
        used.add((module, key := str(getattr(node.slice, "value", ""))))
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "vars(self)":
            own.add(key)
    private = re.compile(r"_(?!_|roundel)\w+")
    assert not {(m, name) for m, name in used if private.fullmatch(name) and name not in own}


def test_private_methods_are_overridden_through_their_tables():
    rows = [
        (node.targets[0].id, row.arg, row.value.value)
        for _, node in nodes_of(ast.Assign, in_compat=True)
        if ast.unparse(node.value).startswith("Overrides(")
        for row in node.value.keywords
    ]
    unused = set(rows)
    for module, kind in nodes_of(ast.ClassDef):
        names = {node.name for node in kind.body if isinstance(node, ast.FunctionDef)}
        names |= {ast.unparse(name) for node in kind.body for name in getattr(node, "targets", ())}
        for table, private, own in rows:
            where = f"{module}.{kind.name}"
            if table in map(ast.unparse, kind.decorator_list):
                assert private not in names, f"{where} must call {private} {own}"
                unused -= {(table, private, own)} if own in names else set()
            else:
                assert own not in names, f"{where} needs @{table}, or its {own} overrides nothing"
    assert rows
    assert not unused


def test_real_types_are_the_rule():
    assert sum(len(re.findall(r"\bAny\b", path.read_text())) for path in MODULES.values()) < 400
