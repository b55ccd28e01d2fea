"""Records what a distributed tape has reduced, for an optimizer that is given it later.

A program may change a gradient or add it up before it applies it, and may do each in another
function. So the result is marked, the variable is noted in the graph that is being traced, and the
variable is stamped whenever that graph runs.

Nothing is stamped under XLA. There, a variable that both a tape and an optimizer would reduce is
refused, if twice is not as good as once.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from roundel.common._keras.variables import anchor_of
from roundel.common._process_sets import Ranks
from roundel.tensorflow._library import Tensor, on_cpu, ops
from roundel.tensorflow._xla import is_compiling

NEVER, EARLIER, SINCE_LAST_STEP = range(3)

_keys = itertools.count(1)
# A variable that is an argument of a tf.function has a stand-in there, which could be any. So each
# tape stamps "any" for stand-ins to read, and one that meets a stand-in stamps "unknown" for all.
_by_set: dict[tuple[str, Ranks], int] = {}
# The keys that have been met, by whether an optimizer met them, and whether under XLA.
_met: dict[tuple[bool, bool], set[int]] = collections.defaultdict(set)

_TWICE = (
    "under jit_compile=True Roundel cannot tell whether a distributed tape has reduced the "
    "gradients that a DistributedOptimizer gets, and a sum or a sparse gradient must be reduced "
    "only once. Wrap only the tape or only the optimizer"
)


def _notes(thing: Any, kind: str) -> dict[Any, Any]:
    notes: dict[Any, Any] = getattr(thing, f"_roundel_{kind}", {})
    setattr(thing, f"_roundel_{kind}", notes)
    return notes


def _key_in(table: dict[Any, int], name: object) -> int:
    return table.get(name) or table.setdefault(name, next(_keys))


def _key_of(variable: Any, ranks: Ranks) -> int:
    anchor = anchor_of(variable)
    if tf.is_symbolic_tensor(anchor) and anchor.graph.building_function:
        return _key_in(_by_set, ("any", ranks))
    return _key_in(_notes(anchor, "keys"), ranks)


def _exchange(read: Sequence[int], write: Sequence[int]) -> Tensor:
    with on_cpu():
        times = ops.roundel_stamps(tf.constant(read, tf.int64), tf.constant(write, tf.int64))
    return tf.ensure_shape(times, [len(read)])


def mark_total(total: Any, ranks: Ranks) -> Any:
    if total is not None:
        _notes(total, "totals")[ranks] = True
    return total


def is_total(gradient: Any, ranks: Ranks) -> bool:
    return ranks in getattr(gradient, "_roundel_totals", ())


def _meet(keys: set[int], by_optimizer: bool) -> None:
    is_compiled = is_compiling()
    others = [_met[not by_optimizer, other] for other in (True, not is_compiled)]
    if any(not keys.isdisjoint(theirs) for theirs in others):
        raise ValueError(_TWICE)
    _met[by_optimizer, is_compiled] |= keys


def claim_for_optimizer(variables: Sequence[Any], ranks: Ranks) -> None:
    """For those whose gradients a second reduction would change."""
    if variables:
        unknown = _key_in(_by_set, ("unknown", ranks))
        _meet({unknown, *(_key_of(variable, ranks) for variable in variables)}, True)


def mark_variables(variables: Sequence[Any], local: Sequence[bool], ranks: Ranks) -> Tensor:
    """Gives the tensor whose op stamps them, if any."""
    keys = [_key_of(variable, ranks) for variable in variables]
    anonymous = _key_in(_by_set, ("any", ranks))
    for variable, is_local in zip(variables, local, strict=True):
        _notes(anchor_of(variable), "local")[ranks] = is_local
    if not tf.executing_eagerly():
        _notes(tf.compat.v1.get_default_graph(), "reduced").update(dict.fromkeys(keys))
    some = [_key_in(_by_set, ("unknown", ranks))] if anonymous in keys else []
    _meet({*keys, anonymous, *some}, False)
    return None if is_compiling() else _exchange([], [*keys, anonymous, *some])


def is_local_to_tape(variable: Any, ranks: Ranks) -> bool:
    """To the last tape that has met it."""
    return bool(getattr(anchor_of(variable), "_roundel_local", {}).get(ranks))


def is_reduced_in_this_graph(variable: Any, ranks: Ranks) -> bool:
    """Other functions do not count: ranks may trace them at different times, or not again."""
    key, graph = _key_of(variable, ranks), tf.compat.v1.get_default_graph()
    while key not in _notes(graph, "reduced"):
        if not getattr(graph, "is_control_flow_graph", False):
            return False
        graph = graph.outer_graph
    return True


class Reader:
    """One optimizer's view of the stamps."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._own_keys: dict[int, int] = {}
        self._birth = next(_keys)
        if tf.compat.v1.executing_eagerly_outside_functions():
            with tf.init_scope():
                _exchange([], [self._birth])

    def take(self, variables: Sequence[Any]) -> Tensor:
        """For each, when a tape has met it: NEVER, EARLIER or SINCE_LAST_STEP."""
        if is_compiling():
            here = [is_reduced_in_this_graph(variable, self._ranks) for variable in variables]
            return tf.where(here, SINCE_LAST_STEP, NEVER)
        keys = [_key_of(variable, self._ranks) for variable in variables]
        own = [_key_in(self._own_keys, key) for key in keys]
        unknown = _key_in(_by_set, ("unknown", self._ranks))
        times = _exchange([unknown, self._birth, *keys, *own], own)
        met = tf.maximum(times[2 : 2 + len(keys)], times[0])
        stepped = tf.maximum(times[2 + len(keys) :], times[1])
        return tf.where(met > stepped, SINCE_LAST_STEP, tf.where(met > 0, EARLIER, NEVER))
