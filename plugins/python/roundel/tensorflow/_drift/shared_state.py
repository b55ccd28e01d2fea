"""Tells the state that all ranks share from that which belongs to one rank's local variables."""

from collections.abc import Sequence

from roundel.common._keras.mirror import state_of
from roundel.common._keras.slots import slots_for
from roundel.common._keras.variables import optimizer_variables
from roundel.common._process_sets import Ranks
from roundel.common._variables import key_of, name_of
from roundel.tensorflow._graph.sessions import session_of
from roundel.tensorflow._types import Optimizer, Variable


def shared_state(
    variables: list[Variable],
    local: list[Variable],
    optimizers: Sequence[tuple[Optimizer, int]],
    ranks: Ranks,
) -> list[Variable]:
    """Returns the variables and optimizer state that a join copies. All of `ranks` call it.

    Each optimizer comes with whether it applies reduced gradients. If so, it is built on a rank
    that has not stepped.
    """
    own = [*local, *of_local_layers(variables, local)]
    state = list(variables)
    for optimizer, is_shared in optimizers:
        if session_of(variables[0]) is not None:
            with variables[0].graph.as_default():
                held = optimizer_variables(optimizer)
        else:
            held = state_of(variables if is_shared else [], optimizer, ranks, bool(is_shared))
        state += held
        own += slots_for(optimizer, local) if is_shared else held
    left_out = {key_of(variable) for variable in own}
    return [v for key, v in {key_of(v): v for v in state}.items() if key not in left_out]


def of_local_layers(variables: Sequence[Variable], local: Sequence[Variable]) -> list[Variable]:
    """Returns the variables that are not trainable and share a layer with a local one."""
    layers = {_layer_of(variable) for variable in local} - {""}
    return [v for v in variables if not v.trainable and _layer_of(v) in layers]


def _layer_of(variable: Variable) -> str:
    return name_of(variable).rpartition("/")[0]
