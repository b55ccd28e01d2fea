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


def imports_of(module):
    """The package's modules that it names in import statements, also inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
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


def test_real_types_are_the_rule():
    assert sum(len(re.findall(r"\bAny\b", path.read_text())) for path in MODULES.values()) < 400
