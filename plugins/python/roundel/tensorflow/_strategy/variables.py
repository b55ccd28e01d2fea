"""Variables that are made in the strategy's scope. Each rank holds its own replica's."""

import functools
import weakref
from collections.abc import Callable, Iterable

import tensorflow as tf

from roundel import _native
from roundel.common._types import Function
from roundel.common._variables import anchor_of
from roundel.tensorflow._compat import (
    READ_VARIABLE,
    VARIABLE_VALUE,
    BaseResourceVariable,
    ResourceVariable,
    as_variable,
    fetch_instead,
    stop_recording,
)
from roundel.tensorflow._graph.control_flow import in_v1_graph
from roundel.tensorflow._ops.collectives import broadcast
from roundel.tensorflow._ops.objects import broadcast_object
from roundel.tensorflow._optim.guard_hooks import is_in_optimizer, is_in_replica
from roundel.tensorflow._strategy import collectives
from roundel.tensorflow._strategy.context import is_alone, is_local, runs
from roundel.tensorflow._types import Tensor, TensorLike, Variable

Aggregation = tf.VariableAggregation
_ASSIGNMENTS = ("assign", "assign_add", "assign_sub")
_SCATTERS = tuple(name for name in vars(BaseResourceVariable) if name.startswith("scatter_"))
_NAME = "roundel.variable"
_READ = "roundel.read of a metric or another ON_READ variable, which all ranks must do"


class AggregatedVariable(BaseResourceVariable):
    """A mirrored variable that combines what the replicas write to it."""

    def _write(self, name: str, value: TensorLike, /, *args: object, **kwargs: object) -> object:
        if is_in_replica():
            value = self._aggregated(name, value)
        return getattr(BaseResourceVariable, name)(self, value, *args, **kwargs)

    def _aggregated(self, name: str, value: TensorLike) -> object:
        is_first = self.aggregation == Aggregation.ONLY_FIRST_REPLICA
        # An optimizer's counter is alike on all ranks, and comparing it would slow each step.
        if is_first and self.dtype.is_integer and (is_in_optimizer() or isinstance(value, int)):
            return value
        if name in _SCATTERS:
            if is_first or name not in ("scatter_add", "scatter_sub"):
                raise NotImplementedError(
                    f"{name} in a replica does not support aggregation={self.aggregation.name}"
                )
            return collectives.aggregate(self.aggregation, value)
        value = tf.convert_to_tensor(value, self.dtype)
        return tf.cast(collectives.aggregate(self.aggregation, value), self.dtype)


@as_variable
class OnReadVariable(BaseResourceVariable):
    """Has a value of its own in each replica. Outside the replicas it is their aggregate.

    It is no ResourceVariable, since TensorFlow's eager ops would read one of those directly.
    """

    local: tf.Variable
    """This replica's part, on the same memory."""
    _total: tuple[int, Tensor] | None = None
    """A number of runs, and the aggregate at that time. With it, one rank alone can save."""

    def _read_tensor(self, no_copy: bool = False) -> Tensor:
        if no_copy and in_v1_graph() and self.aggregation == Aggregation.SUM and not is_local():
            raise NotImplementedError(
                f"a v1 Saver cannot hold {self.name!r}, which is a sum over the replicas: leave it "
                "out, or make it a local variable"
            )
        if is_local() or (no_copy and in_v1_graph()):
            return getattr(super(), READ_VARIABLE)(no_copy)
        if self.aggregation == Aggregation.NONE:
            raise ValueError(
                f"{self.name!r} has synchronization=ON_READ and no aggregation, so only a replica "
                "can read it: give it an aggregation, or read it inside strategy.run"
            )
        if not tf.executing_eagerly():
            return self._aggregate()
        if self._total is None or self._total[0] != runs.count:
            self._total = runs.count, self._aggregate()
        return self._total[1]

    def _aggregate(self) -> Tensor:
        # With a name, a read on one rank alone cannot pair with another rank's next collective.
        own, name = self.local.read_value(), _READ if tf.executing_eagerly() else None
        return tf.cast(collectives.aggregate(self.aggregation, own, name), self.dtype)

    def sparse_read(self, indices: TensorLike, name: str | None = None) -> Tensor:
        return tf.gather(self.read_value(), indices, name=name)

    def gather_nd(self, indices: TensorLike, name: str | None = None) -> Tensor:
        return tf.gather_nd(self.read_value(), indices, name=name)

    def _restore_checkpointed(self, restored_tensors: dict[str, Tensor]) -> object:
        return self.assign(restored_tensors[VARIABLE_VALUE], read_value=False)

    def _write(self, name: str, value: TensorLike, /, *args: object, **kwargs: object) -> object:
        write = functools.partial(getattr(BaseResourceVariable, name), self)
        if is_local():
            return write(value, *args, **kwargs)
        if name in _SCATTERS:
            raise NotImplementedError(f"only a replica can {name} a variable that is ON_READ")
        value = tf.convert_to_tensor(value, self.dtype)
        if not tf.executing_eagerly():
            runs.note()
        elif name == "assign":
            self._total = runs.count, value
        elif self._total is not None:
            change = value if name == "assign_add" else -value
            self._total = self._total[0], self._total[1] + change
        result = write(self._share_of(value), *args, **kwargs)
        return self if isinstance(result, tf.Variable) and not in_v1_graph() else result

    def _share_of(self, value: Tensor) -> Tensor:
        """This replica's part of a value that is the whole job's."""
        if self.aggregation != Aggregation.SUM:
            return value
        if self.dtype.is_integer:
            return (value + _native.rank()) // _native.size()
        return value / _native.size() if self.dtype != tf.bool else value


def _writing(name: str) -> Function:
    def write(self: OnReadVariable, *args: object, **kwargs: object) -> object:
        given = (kwargs.pop(key) for key in ("value", "delta", "sparse_delta") if key in kwargs)
        return self._write(name, *given, *args, **kwargs)

    return write


for _name in (*_ASSIGNMENTS, *_SCATTERS):
    setattr(AggregatedVariable, _name, _writing(_name))
    setattr(OnReadVariable, _name, _writing(_name))


def _refusing_in_replica(assign: Function) -> Function:
    @functools.wraps(assign)
    def assigning(variable: tf.Variable, *args: object, **kwargs: object) -> object:
        if variable.aggregation in (Aggregation.SUM, Aggregation.MEAN) and is_in_replica():
            raise ValueError(
                f"{variable.name!r} was made outside strategy.scope(), so it would hold only this "
                "rank's updates: make it, or its metric or model, inside the scope"
            )
        return assign(variable, *args, **kwargs)

    return assigning


def hook_variables() -> None:
    """Refuses a replica's writes to a SUM or MEAN variable that was made outside the scope.

    It patches only ResourceVariable. Such a variable made inside the scope has another class.
    """
    for name in _ASSIGNMENTS:
        setattr(ResourceVariable, name, _refusing_in_replica(getattr(ResourceVariable, name)))


def on_read_variable(variable: Variable) -> OnReadVariable | None:
    """Returns the OnReadVariable behind `variable`, which Keras may have wrapped, or None."""
    found: OnReadVariable | None = getattr(anchor_of(variable), "_roundel_on_read", lambda: None)()
    return found


def read_totals(variables: Iterable[Variable]) -> None:
    """Caches the aggregates of ON_READ variables. All ranks must call it.

    Until the next run, a rank can then read these variables without the others.
    """
    for variable in map(on_read_variable, variables if tf.executing_eagerly() else ()):
        if variable is not None and variable.aggregation != Aggregation.NONE:
            variable.read_value()


def _from_rank_0(initial: TensorLike | Callable[[], TensorLike], dtype: tf.DType | None) -> Tensor:
    value = tf.convert_to_tensor(initial() if callable(initial) else initial, dtype)
    if value.dtype not in (tf.string, tf.variant, tf.resource):
        with tf.device("/device:CPU:0"), stop_recording():
            return broadcast(value, 0, _NAME)
    if value.dtype == tf.string and tf.executing_eagerly():
        return tf.constant(broadcast_object(value.numpy(), name=_NAME), tf.string)
    return value


def _make_on_read(variable: tf.Variable) -> None:
    local = object.__new__(BaseResourceVariable)
    vars(local).update(vars(variable))
    variable.__class__, variable.local = OnReadVariable, local
    handle = anchor_of(variable)
    handle._roundel_on_read, handle._roundel_local = weakref.ref(variable), weakref.ref(local)
    if variable.aggregation != Aggregation.NONE and in_v1_graph():
        with tf.init_scope():
            fetch_instead(variable, variable._aggregate())


def create_variable(next_creator: Function, **arguments: TensorLike) -> tf.Variable:
    """Gives the variable rank 0's initial value, and the behaviour that its arguments ask for."""
    if arguments.get("synchronization") == tf.VariableSynchronization.NONE:
        raise ValueError("a strategy's variables cannot have synchronization=NONE")
    # An optimizer's slots start alike, apart from a table's, whose shapes differ by rank.
    is_slot, initial = arguments.pop("colocate_with", None) is not None, arguments["initial_value"]
    if not (is_slot or initial is None or is_alone()):
        arguments["initial_value"] = functools.partial(_from_rank_0, initial, arguments["dtype"])
    variable = next_creator(**arguments)
    if variable.synchronization == tf.VariableSynchronization.ON_READ:
        _make_on_read(variable)
    elif variable.aggregation != Aggregation.NONE:
        variable.__class__ = AggregatedVariable
    return variable
