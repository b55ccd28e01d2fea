"""The functions that roundel.tensorflow has, and that the PyTorch and JAX back ends must add."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from roundel.common import _objects
from roundel.common._keras._types import Metrics, Optimizers, VariableSource
from roundel.common._keras.fit.forwarding import FitBackend
from roundel.common._keras.metrics import combine_now
from roundel.common._keras.mirror import Overwrite, mirror_all, mirror_variables, verify_variables
from roundel.common._keras.optimizer import distribute, hooks_of
from roundel.common._policy import Policy
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.common._types import Function
from roundel.common._variables import variables_of

if TYPE_CHECKING:
    from keras import Model, Optimizer, Variable

T = TypeVar("T")

errors = contextlib.nullcontext


def session() -> None:
    return None


def evaluate(result: T) -> T:
    return result


def broadcast_object(
    obj: T,
    root_rank: int = 0,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> T:
    """Sends a Python object from one rank to all.

    Args:
        obj: Anything that cloudpickle can save.
        root_rank: The rank to copy from, numbered within the whole job.
        session: Has no effect.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        The root's object: itself on the root, and a copy elsewhere.

    Raises:
        ValueError: An argument is invalid.
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    return _objects.broadcast_object(obj, root_rank, name, process_set)


def allgather_object(
    obj: T,
    session: object = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[T]:
    """Collects a Python object from each rank.

    Args:
        obj: Anything that cloudpickle can save.
        session: Has no effect.
        name: Pairs the call across ranks. Unnamed calls pair by order.
        process_set: The ranks that take part.

    Returns:
        Copies of all ranks' objects, in rank order.

    Raises:
        HorovodInternalError: The ranks disagree, or one has failed.
    """
    return _objects.allgather_object(obj, name, process_set)


def broadcast_global_variables(root_rank: int) -> None:
    raise RuntimeError("this back end has no global variables: use mirror(model)")


def combine_metrics(metrics: Metrics, process_set: ProcessSet = global_process_set) -> Any:
    """Computes metrics as one process would after all ranks' updates. No state changes.

    All ranks must call it, including those that have updated nothing.

    Args:
        metrics: A metric, a list or dict of metrics, or a model.
        process_set: The ranks that take part.

    Returns:
        The result of a metric, a list or dict of results, or for a model a dict like its logs.

    Raises:
        ValueError: An argument is not a metric.
        HorovodInternalError: The ranks have different metrics.
    """
    return combine_now(metrics, process_set)


def step_backends_of(optimizers: Iterable[Optimizer]) -> dict[Any, Optimizer]:
    """Maps each step back end that reduces on this rank to its optimizer."""
    found = {a.step_backend: each for each in optimizers if (a := hooks_of(each))}
    return {
        step_backend: each
        for step_backend, each in found.items()
        if step_backend.policy.includes_this_rank()
    }


@contextlib.contextmanager
def flagged(step_backends: Iterable[object], flag: str) -> Iterator[None]:
    for step_backend in step_backends:
        setattr(step_backend, flag, True)
    try:
        yield
    finally:
        for step_backend in step_backends:
            setattr(step_backend, flag, False)


def fit_backend(
    join: Callable[[], int],
    overwrite: Overwrite,
    make_step_backend: Callable[[Policy], Any],
    watch: Callable[[Model, list[Optimizer], Function], Function],
) -> FitBackend:
    def distribute_over(optimizer: Optimizer, process_set: ProcessSet) -> None:
        distribute(optimizer, make_step_backend(Policy(ranks_of(process_set))))

    def pair_guards(optimizers: list[Optimizer]) -> None:
        for step_backend in step_backends_of(optimizers):
            step_backend.guard.pair()

    return FitBackend(overwrite, join, errors, distribute_over, None, watch, pair_guards)


def extended(
    adapter: types.ModuleType,
    overwrite: Overwrite,
    checksum: Callable[[Variable], object],
) -> types.SimpleNamespace:
    """Returns the adapter's names, plus those for Keras's variables with TensorFlow's arguments."""

    def broadcast_variables(
        variables: Iterable[Variable],
        root_rank: int,
        process_set: ProcessSet = global_process_set,
        inplace: bool = False,
    ) -> None:
        """Overwrites the variables with the root's. On an error, none is changed.

        Args:
            variables: The variables, in the same order on all ranks.
            root_rank: The rank to copy from, numbered within the whole job.
            process_set: The ranks that take part.
            inplace: Has no effect.

        Raises:
            ValueError: An argument is invalid.
            HorovodInternalError: The ranks disagree, or one has failed.
        """
        mirror_variables(overwrite, variables, root_rank, process_set)

    def mirror(
        model: VariableSource,
        optimizer: Optimizers = None,
        root_rank: int = 0,
        process_set: ProcessSet = global_process_set,
        **objects: object,
    ) -> None:
        """Gives every rank the root's weights, vocabularies and optimizer state.

        Args:
            model: A model, a layer, or variables.
            optimizer: One, or a list. Without it, the model's own are mirrored.
            root_rank: The rank to copy from, numbered within the whole job.
            process_set: The ranks that take part.
            **objects: More to mirror in place, such as other models, callbacks, dicts, and anything
                with a `state_dict`.

        Raises:
            ValueError: The model is not built.
            TypeError: An object cannot be changed in place.
            HorovodInternalError: The ranks' variables differ in number, shape or dtype.
        """
        mirror_all(overwrite, model, optimizer, root_rank, process_set, objects)

    def verify_mirrored(
        model: VariableSource,
        *,
        buffers: bool = False,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        """Checks that all ranks' variables hold the same bits.

        Args:
            model: A model, a layer, or variables.
            buffers: Whether to compare non-trainable variables too. Those of a plain
                BatchNormalization differ by design.
            process_set: The ranks that take part.

        Raises:
            HorovodInternalError: They differ. It is raised on all ranks, and names the variables
                and ranks.
        """
        verify_variables(variables_of(model, buffers), checksum, ranks_of(process_set))

    def join() -> int:
        """Lets the others go on without this rank until all have joined.

        All ranks then hold the trained model.

        Returns:
            The last rank to join.

        Raises:
            HorovodInternalError: The ranks disagree, or one has failed.
        """
        last: int = adapter.join()
        return last

    added = (
        allgather_object,
        broadcast_object,
        join,
        broadcast_variables,
        broadcast_global_variables,
        mirror,
        verify_mirrored,
        combine_metrics,
    )
    own = {name: getattr(adapter, name) for name in adapter.__all__}
    return types.SimpleNamespace(**{**own, **{call.__name__: call for call in added}})
