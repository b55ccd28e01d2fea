"""TensorFlow's random generators, as parts that each rank of an elastic job saves for itself."""

import uuid
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from roundel.common._mirroring.per_rank import Accessors, RankPart, adapters_generators
from roundel.common._types import Function
from roundel.tensorflow._compat import (
    could_possibly_record,
    global_generator_if_made,
    global_seed,
    op_seed_source,
    set_global_seed,
    wrap_op_seeds,
)


def _capture_global() -> tuple[int, np.ndarray] | None:
    """Returns None if TensorFlow has not yet made its global generator."""
    generator = global_generator_if_made()
    return None if generator is None else (generator.algorithm, generator.state.numpy())


def _apply_global(saved: tuple[int, np.ndarray] | None) -> None:
    if saved is None:
        return
    algorithm, state = saved
    generator = global_generator_if_made()
    if generator is not None and generator.algorithm == algorithm:
        generator.reset(state)
    else:
        tf.random.set_global_generator(tf.random.Generator.from_state(state, algorithm))


def _capture_seed() -> tuple[int, tuple[object, ...]] | None:
    """Under a global seed, each eager op draws its own seed from a generator of Python's."""
    seed = global_seed()
    return None if seed is None else (seed, op_seed_source().getstate())


def _apply_seed(saved: tuple[int, tuple[object, ...]] | None) -> None:
    if saved is not None and saved != _capture_seed():
        set_global_seed(saved[0])  # This also drops the cached kernels, which count their draws.
        op_seed_source().setstate(saved[1])


class _TracedSeeds:
    """Changes the seeds of a forward pass's traced random ops after each reset.

    Such an op's position in its sequence cannot be saved. With the same seeds, a new process would
    train on the first steps' dropout masks again. Ops outside a tape may make what must not change,
    such as the order of the data.
    """

    _STRIDE = 1_000_003  # The ops of one function have consecutive seeds.

    def __init__(self) -> None:
        self._process, self._resets = uuid.uuid4().hex, 0

    def capture(self) -> tuple[str, int]:
        return self._process, self._resets

    def apply(self, saved: tuple[str, int], /) -> None:
        if saved[0] != self._process:
            self._resets = max(self._resets, saved[1] + 1)  # `fit` also applies older saves.

    def shifting(self, get_seeds: Function) -> Function:
        def get_shifted_seeds(op_seed: int | None) -> tuple[int | None, int | None]:
            first, second = get_seeds(op_seed)
            is_forward = tf.inside_function() and could_possibly_record()
            if self._resets and is_forward and second is not None:
                return first, second + self._resets * self._STRIDE
            return first, second

        return get_shifted_seeds


_traced_seeds = _TracedSeeds()
wrap_op_seeds(_traced_seeds.shifting)


def _global_generators() -> dict[str, RankPart]:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return {}
    return {
        "tensorflow": Accessors(_capture_global, _apply_global),
        "tensorflow.seed": Accessors(_capture_seed, _apply_seed),
        "tensorflow.resets": _traced_seeds,
    }


adapters_generators.append(_global_generators)


def _held(name: str, value: object) -> Iterator[tuple[str, tf.random.Generator]]:
    if isinstance(value, tf.random.Generator):
        yield name, value
    elif isinstance(value, tf.Module) and not hasattr(value, "weights"):
        for index, module in enumerate([value, *value.submodules]):
            for key, held in vars(module).items():
                if isinstance(held, tf.random.Generator):
                    yield f"{name}.{index}.{key}", held


def generators_in(attributes: Mapping[str, object]) -> dict[str, RankPart]:
    """Returns the generators among a state's attributes, and inside its modules."""
    return {
        f"tensorflow {name}": Accessors(generator.state.numpy, generator.reset)
        for pair in attributes.items()
        for name, generator in _held(*pair)
    }
