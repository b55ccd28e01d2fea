"""Reads the package's sources, and imports none of them."""

import ast
import graphlib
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


def test_no_imports_go_in_a_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    assert "roundel.torch._ops.allreduce" in graph["roundel.torch"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail("these import each other: " + " -> ".join(reversed(error.args[1])))
