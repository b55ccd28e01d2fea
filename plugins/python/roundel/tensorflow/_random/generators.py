"""TensorFlow's random generators, as parts that each rank of an elastic job saves for itself."""

from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from roundel.common._mirroring.per_rank import Accessors, RankPart, adapters_generators
from roundel.tensorflow._compat import (
    global_generator_if_made,
    global_seed,
    op_seed_source,
    set_global_seed,
)
from roundel.tensorflow._random.seeded_ops import sequences
from roundel.tensorflow._random.shuffles import shuffles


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


def _global_generators() -> dict[str, RankPart]:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return {}
    return {
        "tensorflow": Accessors(_capture_global, _apply_global),
        "tensorflow.seed": Accessors(_capture_seed, _apply_seed),
        "tensorflow.commits": sequences,
        "tensorflow.shuffles": shuffles,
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
