"""Makes the draws of TensorFlow's seeded random ops the same after an elastic reset.

Such an op keeps its position in its kernel, where it cannot be saved. So in an elastic job each
commit starts a new sequence for each op, which depends only on the op's seeds and on the number of
commits. That number is all that has to be saved, and ops with equal seeds still draw alike.
"""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from roundel.common._elastic.world import current_world
from roundel.common._mirroring.per_rank import before_commit
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    BaseResourceVariable,
    clear_kernels,
    in_input_pipeline,
    in_save_context,
    save_with_signatures,
    wrap_random_ops,
    wrap_set_seed,
)
from roundel.tensorflow._graph.control_flow import hidden_variable, in_v1_graph
from roundel.tensorflow._types import Tensor

Seeds = tuple[int, int]

_PER_EPOCH = 1 << 32


def _seed(generator: tf.random.Generator) -> Tensor:
    return generator.uniform_full_int([2], tf.int32)


def _per_parameter(shape: Tensor, parameters: Tensor) -> Tensor:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


def _shuffled(generator: tf.random.Generator, value: Tensor) -> Tensor:
    """Sorts random keys, since XLA cannot compile `stateless_shuffle`."""
    if (value := tf.convert_to_tensor(value)).shape.rank == 0:
        return value
    count = tf.shape(value)[0]
    order = tf.math.top_k(generator.uniform_full_int([count], tf.int32), count).indices
    return tf.ensure_shape(tf.gather(value, order), value.shape)


_FROM_GENERATOR: dict[str, Function] = {
    "random_standard_normal": lambda g, shape, dtype: g.normal(shape, dtype=dtype),
    "truncated_normal": lambda g, shape, dtype: g.truncated_normal(shape, dtype=dtype),
    "random_uniform": lambda g, shape, dtype: g.uniform(shape, dtype=dtype),
    "random_uniform_int": lambda g, shape, low, high: g.uniform(shape, low, high, low.dtype),
    "random_shuffle": _shuffled,
    "multinomial": lambda g, logits, count, output_dtype: tf.random.stateless_categorical(
        logits, count, _seed(g), output_dtype
    ),
    "random_gamma": lambda g, shape, alpha: tf.random.stateless_gamma(
        _per_parameter(shape, alpha), _seed(g), alpha, dtype=alpha.dtype
    ),
    "random_poisson_v2": lambda g, shape, rate, dtype: tf.random.stateless_poisson(
        _per_parameter(shape, rate), _seed(g), rate, dtype
    ),
}
"""Maps a random op to its equivalent that draws from a generator."""


def _mixed(*numbers: int) -> Seeds:
    digest = hashlib.blake2b(np.array(numbers, np.int64).tobytes(), digest_size=16).digest()
    first, second = np.frombuffer(digest, np.int64).tolist()
    return first, second


class SeededOpSequences:
    def __init__(self) -> None:
        self._commits = 0
        """The commits since the script last set the global seed."""
        self._states: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        """The handle of each traced op's generator, which lives as long as its function."""

    def capture(self) -> int:
        return self._commits

    def apply(self, saved: int, /) -> None:
        if current_world() is not None:
            self._start(saved)
            clear_kernels()  # Eager ops may have drawn from these sequences already.

    def count_commit(self) -> None:
        self._start(self._commits + 1)

    def end_epoch(self) -> None:
        """Advances the commit count to the next multiple of `_PER_EPOCH`.

        This hides the extra commit that `fit` may make in an epoch of unknown length.
        """
        if current_world() is not None:
            self._start(self._commits + _PER_EPOCH - self._commits % _PER_EPOCH)

    def _start(self, commits: int) -> None:
        self._commits = commits
        with tf.init_scope():
            for handle in list(self._states.values()):
                state = self._first_state(handle._roundel_seeds)
                tf.raw_ops.AssignVariableOp(resource=handle, value=state)

    def _first_state(self, seeds: Seeds) -> np.ndarray:
        return np.array([0, *_mixed(*seeds, self._commits)], np.int64)

    def _new_generator(self, seeds: Seeds) -> tf.random.Generator:
        state = hidden_variable(lambda: self._first_state(seeds))
        state.handle._roundel_seeds = seeds
        self._states[id(state.handle)] = state.handle
        return tf.random.Generator(state=state, alg="philox")

    def restarting(self, set_seed: Function) -> Function:
        def set_seed_and_restart(seed: int | None) -> None:
            set_seed(seed)
            self._start(0)

        return set_seed_and_restart

    def drawing(self, op: Function) -> Function:
        twin = _FROM_GENERATOR.get(op.__name__)
        names = list(inspect.signature(op).parameters)
        first = names.index("seed")

        @functools.wraps(op)
        def draw(*args: Any, **kwargs: Any) -> object:
            if (world := current_world()) is None:
                return op(*args, **kwargs)
            args, kwargs = (
                args[:first],
                dict(zip(names[first:], args[first:], strict=False)) | kwargs,
            )
            seed, seed2 = kwargs.pop("seed", 0) or 0, kwargs.pop("seed2", 0) or 0
            # An op in a pipeline runs ahead of the commits. It starts anew in each pass anyway.
            if not (seed or seed2) or in_save_context() or in_input_pipeline():
                return op(*args, seed=seed, seed2=seed2, **kwargs)
            if tf.executing_eagerly():
                shift = [self._commits]  # Other seeds get a new kernel.
            elif twin is None or in_v1_graph():
                shift = [self._commits, world.number]  # This only keeps draws from repeating.
            else:
                kwargs.pop("name", None)
                return twin(self._new_generator((seed, seed2)), *args, **kwargs)
            seed, seed2 = _mixed(seed, seed2, *shift) if any(shift) else (seed, seed2)
            return op(*args, seed=seed, seed2=seed2, **kwargs)

        return draw


def _states_among(captures: Iterable[Tensor]) -> dict[str, tf.Variable]:
    """Returns the generator states among a signature's captures, for the SavedModel to hold.

    A signature that was traced before `tf.saved_model.save` still uses those generators.
    """
    return {
        f"roundel_{index}": BaseResourceVariable(False, [3], tf.int64, handle, handle_name="seeds")
        for index, handle in enumerate(captures)
        if hasattr(handle, "_roundel_seeds")
    }


sequences = SeededOpSequences()
before_commit.append(sequences.count_commit)
wrap_random_ops(sequences.drawing)
wrap_set_seed(sequences.restarting)
save_with_signatures(_states_among)
