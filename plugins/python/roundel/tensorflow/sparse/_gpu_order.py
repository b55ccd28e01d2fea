"""Orders the tables' traffic in a backward graph that has no order of its own."""

import functools
import itertools
import re

import tensorflow as tf

from roundel.common._types import Function
from roundel.tensorflow._compat import add_control_input, op_orderer, wrap_graph_gradients
from roundel.tensorflow._graph.nesting import runs
from roundel.tensorflow._tables.gpu_exchange import PREFIX

_TABLE_OP = re.compile("RoundelSparse")


def _is_table_traffic(op: tf.Operation) -> bool:
    if not op.type.startswith(("RoundelStart", "RoundelWait")):
        return runs(op, _TABLE_OP)
    request = tf.get_static_value(op.inputs[0])
    return request is not None and PREFIX.encode() in request.tobytes()


def _ordering_table_traffic(differentiate: Function) -> Function:
    """Wraps `differentiate`, so that the tables' exchanges in a backward graph run in order.

    For a tape around a tf.function, TensorFlow builds that graph without an order. The exchanges of
    two lookups would run at once, and pair differently on each rank.
    """

    @functools.wraps(differentiate)
    def ordering(*args: object, **kwargs: object) -> object:
        graph = tf.compat.v1.get_default_graph()
        if not graph.building_function or op_orderer(graph) is not None:
            return differentiate(*args, **kwargs)
        before = len(graph.get_operations())
        gradients = differentiate(*args, **kwargs)
        traffic = list(filter(_is_table_traffic, graph.get_operations()[before:]))
        for earlier, later in itertools.pairwise(traffic):
            add_control_input(later, earlier)
        return gradients

    return ordering


@functools.cache
def hook_backward_graphs() -> None:
    wrap_graph_gradients(_ordering_table_traffic)
