"""Sharded tables in an elastic state."""

from roundel.common._elastic.state import Tables
from roundel.common._keras.variables import is_of_table
from roundel.tensorflow._mirroring.variables import mirror
from roundel.tensorflow._tables.shard import shard_of
from roundel.tensorflow._types import Optimizer, Variable
from roundel.tensorflow.sparse._checkpoint import dump, load


def tables_of(variables: list[Variable], optimizers: list[Optimizer]) -> Tables | None:
    parts = list(filter(is_of_table, variables))
    if not parts:
        return None
    if any(shard_of(part) is None for part in parts):
        raise ValueError(
            "an optimizer's state for a sharded table is saved only with that optimizer: give the "
            "state the optimizer as an argument, and not its variables"
        )
    return Tables(
        lambda folder: dump(folder, variables, optimizers),
        lambda folder: load(folder, variables, optimizers),
        lambda: mirror(variables, optimizers),
    )
