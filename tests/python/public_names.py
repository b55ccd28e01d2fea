"""Compares a module's public names with their record in tests/api.

As a program, it writes the records of the modules that it is given.
"""

import ast
import importlib
import inspect
import pkgutil
import sys
import textwrap
from pathlib import Path

RECORDS = Path(__file__).resolve().parents[1] / "api"

# Private classes whose instances a public function returns.
RETURNED = {
    "roundel.torch": {"DistributedOptimizer()": "roundel.torch._optim.optimizer:_Distributed"},
    "roundel.tensorflow": {
        "DistributedGradientTape()": "roundel.tensorflow._optim.tape:_Distributed"
    },
}


def parameters_of(function):
    signature = inspect.signature(function)
    plain = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else Optional()
        )
        for each in signature.parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(signature.replace(parameters=plain, return_annotation=signature.empty))


class Optional:
    def __repr__(self):
        return ""


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("roundel.")


def attributes_of(kind):
    """Those that its methods give to an instance."""
    if not any(map(inspect.isfunction, vars(kind).values())):
        return []  # It may have been made by type(), and have no source.
    tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    return [
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


def describe(name, value):
    value = getattr(value, "__func__", value)
    yield name + (parameters_of(value) if inspect.isfunction(value) else "")
    if inspect.isclass(value):
        members = {}
        for owner in filter(is_ours, reversed(value.__mro__)):
            members |= dict.fromkeys(attributes_of(owner)) | vars(owner)
        for key, member in members.items():
            if not key.startswith("_") or (key == "__init__" and inspect.isfunction(member)):
                yield from describe(f"{name}.{key}", member)


def lines_of(module_name):
    module = importlib.import_module(module_name)
    lines = {line for name in module.__all__ for line in describe(name, getattr(module, name))}
    for call, kind in RETURNED.get(module_name, {}).items():
        members = describe(call, pkgutil.resolve_name(kind))
        lines |= {line for line in members if line != call and ".__init__" not in line}
    return lines


def check_lines(record, lines):
    recorded = set((RECORDS / f"{record}.txt").read_text().splitlines())
    assert not recorded - lines, f"released programs may use {sorted(recorded - lines)}"
    assert not lines - recorded, f"record {sorted(lines - recorded)}, if it is to stay for ever"


def check(module_name):
    check_lines(module_name, lines_of(module_name))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        (RECORDS / f"{name}.txt").write_text("\n".join(sorted(lines_of(name))) + "\n")
