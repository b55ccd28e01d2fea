"""Looks into the functions that calls, conds and loops run."""

import re
from collections.abc import Iterable, MutableSet, Set

import tensorflow as tf

from roundel.tensorflow._compat import (
    PROGRAM_ORDER,
    is_function_call,
    nodes_of_function,
    register_resource_resolver,
)

_COMMUNICATES = re.compile("Roundel(Start|Sparse)|XlaCallModule")  # The last is under XLA.
_NESTS = re.compile("(Stateful)?PartitionedCall|If$|While$|Case$")


def _types_in(nodes: Iterable[tf.compat.v1.NodeDef], graph: tf.Graph, seen: set[str]) -> set[str]:
    found = set()
    for node in nodes:
        found.add(node.op)
        names = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in {node.op, *names} - seen:
            seen.add(name)
            found |= _types_in(nodes_of_function(graph, name), graph, seen)
    return found


def runs(op: tf.Operation, kind: re.Pattern[str]) -> bool:
    """Whether the op, or one in a function that it calls, has a type that matches."""
    if not (_NESTS.match(op.type) or is_function_call(op)):
        return bool(kind.match(op.type))
    return any(map(kind.match, _types_in([op.node_def], op.graph, {""})))


@register_resource_resolver
def _keep_collectives_in_order(
    op: tf.Operation, reads: Set[object], writes: MutableSet[object]
) -> bool:
    """Makes an op that contains collectives run in program order. Returns whether it changed that.

    TensorFlow orders an op that uses a variable only with that variable's other users. Two such
    calls could run at once, and their collectives would pair differently on each rank.
    """
    if not (reads or writes) or PROGRAM_ORDER in writes or not runs(op, _COMMUNICATES):
        return False
    writes.add(PROGRAM_ORDER)
    return True
