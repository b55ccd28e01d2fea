"""Compares a module's public names with their record in tests/api, and checks their docstrings.

As a program, it writes the records of the modules that it is given.
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import sys
import textwrap
from pathlib import Path

RECORDS = Path(__file__).resolve().parents[1] / "api"

# Private classes whose instances a public function returns.
RETURNED = json.loads((RECORDS / "returned_classes.json").read_text())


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


def walk(name, value):
    """Yields the name and the value, and those of a class's public members."""
    value = getattr(value, "__func__", value)
    yield name, value
    if inspect.isclass(value):
        members = {}
        for owner in filter(is_ours, reversed(value.__mro__)):
            members |= dict.fromkeys(attributes_of(owner)) | vars(owner)
        for key, member in members.items():
            if not key.startswith("_") or (key == "__init__" and inspect.isfunction(member)):
                yield from walk(f"{name}.{key}", member)


def public_values(module_name):
    module = importlib.import_module(module_name)
    values = dict(pair for name in module.__all__ for pair in walk(name, getattr(module, name)))
    for function, kind in RETURNED.get(module_name, {}).items():
        call = f"{function}()"
        members = walk(call, pkgutil.resolve_name(kind))
        values |= {name: v for name, v in members if name != call and ".__init__" not in name}
    return values


def lines_of(module_name):
    return {
        name + (parameters_of(value) if inspect.isfunction(value) else "")
        for name, value in public_values(module_name).items()
    }


def omissions(name, values):
    """What the docstring lacks. A constructor is documented by its class, or by a base class."""
    value = values[name]
    if not (inspect.isfunction(value) or inspect.isclass(value) or isinstance(value, property)):
        return []
    if is_constructor := name.endswith(".__init__"):
        kinds = values[name.removesuffix(".__init__")].__mro__
        text = inspect.getdoc(next(k for k in kinds if vars(k).get("__init__") is value))
    else:
        text = inspect.getdoc(value)
    if not text:
        return ["a docstring"]
    if not inspect.isfunction(value):
        return []
    signature = inspect.signature(value)
    documented = {"self", "cls", *re.findall(r"^ +\**(\w+):", text.partition("Args:")[2], re.M)}
    missing = [parameter for parameter in signature.parameters if parameter not in documented]
    result = getattr(signature.return_annotation, "_name", None) or signature.return_annotation
    has_result = not is_constructor and result not in (None, "None", "NoReturn")
    return missing + (["its result"] if has_result and "Returns" not in text else [])


def check_docstrings(module_name):
    values = public_values(module_name)
    lacking = {name: omissions(name, values) for name in values}
    lacking = {name: missing for name, missing in lacking.items() if missing}
    assert not lacking, f"document {lacking}"


def check_lines(record, lines):
    recorded = set((RECORDS / f"{record}.txt").read_text().splitlines())
    assert not recorded - lines, f"released programs may use {sorted(recorded - lines)}"
    assert not lines - recorded, f"record {sorted(lines - recorded)}, if it is to stay for ever"


def check(module_name):
    check_lines(module_name, lines_of(module_name))
    check_docstrings(module_name)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        (RECORDS / f"{name}.txt").write_text("\n".join(sorted(lines_of(name))) + "\n")
