"""Looks into the functions that calls, conds and loops run."""

import re
import types
from collections.abc import Iterable
from typing import Any

from tensorflow.python.framework.auto_control_deps import register_acd_resource_resolver

_COMMUNICATES = re.compile("Roundel(Start|Sparse)|XlaCallModule")  # The last is under XLA.
_NESTS = re.compile("(Stateful)?PartitionedCall|If$|While$|Case$")

# TensorFlow orders a function's stateful ops as if they wrote to a resource whose id is None.
_PROGRAM_ORDER = types.SimpleNamespace(_id=None, op=types.SimpleNamespace(type="RoundelOrder"))


def _types_in(nodes: Iterable[Any], graph: Any, seen: set[str]) -> set[str]:
    found = set()
    for node in nodes:
        found.add(node.op)
        names = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in {node.op, *names} - seen:
            seen.add(name)
            if (function := graph._get_function(name)) is not None:
                found |= _types_in(function.cached_definition.node_def, graph, seen)
    return found


def runs(op: Any, kind: re.Pattern[str]) -> bool:
    """Whether the op, or one in a function that it calls, has a type that matches."""
    if not (_NESTS.match(op.type) or op.graph._is_function(op.type)):
        return bool(kind.match(op.type))
    return any(map(kind.match, _types_in([op.node_def], op.graph, {""})))


@register_acd_resource_resolver
def _keep_collectives_in_order(op: Any, reads: Any, writes: Any) -> bool:
    """An op that uses a variable is ordered only with that variable's other users. Two such calls
    would run at once, and their collectives would pair differently on each rank."""
    if not (reads or writes) or _PROGRAM_ORDER in writes or not runs(op, _COMMUNICATES):
        return False
    writes.add(_PROGRAM_ORDER)
    return True
