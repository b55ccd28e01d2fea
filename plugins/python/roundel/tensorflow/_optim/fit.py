"""What Keras's `fit` needs of TensorFlow."""

import inspect
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import tensorflow as tf

from roundel.common._keras._compat import v1_session
from roundel.common._keras.fit.forwarding import FitBackend
from roundel.common._keras.layers import PACKAGES, is_keras_2, loaded_packages, package_of
from roundel.common._keras.optimizer import distribute
from roundel.common._policy import Policy
from roundel.common._process_sets import ranks_of
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._mirroring.variables import overwrite
from roundel.tensorflow._ops.collectives import join
from roundel.tensorflow._optim.step_backend import StepBackend
from roundel.tensorflow._random.seeded_ops import sequences
from roundel.tensorflow._random.shuffles import shuffles

if TYPE_CHECKING:
    import keras


def _is_absent(part: object) -> bool:
    return isinstance(part, tf.experimental.Optional | tf.OptionalSpec)


def _is_compiled(function: object) -> bool:
    return hasattr(function, "get_concrete_function")


def _call_once(model: "keras.Model", batch: object) -> None:
    """Builds the model by calling it, for a step that cannot be traced."""
    if type(model).call.__qualname__ == "Model.call":  # The model does not override `call`.
        return
    x, *targets = batch if isinstance(batch, tuple) else (batch,)
    predictions = model(x, training=False)
    if package_of(model.train_step) in PACKAGES:
        model.compute_metrics(x, *(*targets, None)[:1], predictions, None)
        model.reset_metrics()


def _build(model: "keras.Model", iterator: tf.data.Iterator) -> Iterator[object]:
    """Makes the model's variables without training, and returns an iterator of all batches."""
    # A compiled function takes only TensorFlow's own iterators, and sees only their specs.
    is_compiled = _is_compiled(inspect.unwrap(model.train_function, stop=_is_compiled))
    first = [] if is_compiled else list(itertools.islice(iterator, 1))
    batch = first[0] if first else iterator.element_spec
    batch = tf.nest.map_structure(lambda part: None if _is_absent(part) else part, batch)
    if not model.run_eagerly:
        tf.function(model.train_step).get_concrete_function(batch)
    elif first:
        _call_once(model, batch)
    return itertools.chain(first, iterator) if first else iterator


def session() -> tf.compat.v1.Session | None:
    """Returns Keras 2's Session in a v1 graph, or None. Asking initialises new variables."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return None
    return next(map(v1_session, filter(is_keras_2, loaded_packages())), None)


def _end_epoch() -> None:
    sequences.end_epoch()
    shuffles.end_epoch()


BACKEND = FitBackend(
    overwrite,
    join,
    as_op_errors,
    lambda optimizer, process_set: distribute(
        optimizer, StepBackend(Policy(ranks_of(process_set)))
    ),
    _build,
    session=session,
    end_epoch=_end_epoch,
    expect_unread_iterator=shuffles.expect_unread_iterator,
)
