"""The training loops that guard.py times. Each imports only its own framework."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import keras
    from jax import Array

LAYERS, HEADS, BATCH, LENGTH, RATE = 6, 4, 4, 32, 1e-4


def nothing(*_: object) -> None:
    pass


def keras_transformer(width: int) -> keras.Model:
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    x = inputs = keras.Input([LENGTH, width])
    for _ in range(LAYERS):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(HEADS, width // HEADS)(x, x))
        hidden = layers.Dense(4 * width, activation="relu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return keras.Model(inputs, x)


class Loop(abc.ABC):
    def __init__(self, width: int) -> None:
        self.x, self.y = np.random.default_rng().normal(size=(2, BATCH, LENGTH, width)).astype("f")

    @staticmethod
    @abc.abstractmethod
    def guard_stubs() -> dict[str, object]:
        """What to put in the place of the guard's entry points, to switch it off."""

    def step(self) -> None:
        raise NotImplementedError

    def train(self, steps: int, before_step: Callable[[], None]) -> None:
        for _ in range(steps):
            before_step()
            self.step()


class Torch(Loop):
    def __init__(self, width: int) -> None:
        import torch

        import roundel.torch as hvd

        super().__init__(width)
        layer = torch.nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, LAYERS)
        self._optimizer = hvd.DistributedOptimizer(torch.optim.SGD(self._model.parameters(), RATE))
        self._x, self._y = torch.from_numpy(self.x), torch.from_numpy(self.y)
        hvd.mirror(self._model, self._optimizer)

    @staticmethod
    def guard_stubs() -> dict[str, object]:
        settings = type("Settings", (), {"digest": 0})
        return {
            "roundel.torch._optim.optimizer_hooks.GuardedHooks._settings": lambda *_: settings,
            "roundel.torch._optim.optimizer_hooks.GuardedHooks._count_step": nothing,
            "roundel.torch._optim.guard.OptimizerGuard._plan_check": nothing,
        }

    def step(self) -> None:
        self._optimizer.zero_grad()
        (self._model(self._x) - self._y).square().mean().backward()
        self._optimizer.step()


class Tape(Loop):
    def __init__(self, width: int) -> None:
        import keras
        import tensorflow as tf

        import roundel.tensorflow as hvd

        super().__init__(width)
        model, optimizer = keras_transformer(width), keras.optimizers.SGD(RATE)

        def step(x: tf.Tensor, y: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - y))
            gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
            optimizer.apply(gradients, model.trainable_variables)

        self._step = tf.function(step, autograph=False)

    @staticmethod
    def guard_stubs() -> dict[str, object]:
        return {
            "roundel.tensorflow._optim.guard_hooks.guard_for": nothing,
            "roundel.tensorflow._drift.registry.guard_for": nothing,
        }

    def step(self) -> None:
        self._step(self.x, self.y)


class Optax(Loop):
    """It needs KERAS_BACKEND=jax for its model."""

    def __init__(self, width: int) -> None:
        import jax
        import optax

        import roundel.jax as hvd

        super().__init__(width)
        model, optimizer = keras_transformer(width), hvd.DistributedOptimizer(optax.sgd(RATE))

        def loss(params: list[Array], x: Array, y: Array) -> Array:
            return jax.numpy.square(model.stateless_call(params, [], x)[0] - y).mean()

        def step(params: list[Array], state: object, x: Array, y: Array) -> tuple[object, object]:
            updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params)
            return optax.apply_updates(params, updates), state

        params = [variable.value for variable in model.trainable_variables]
        self._state, self._step = (params, optimizer.init(params)), jax.jit(step, donate_argnums=0)

    @staticmethod
    def guard_stubs() -> dict[str, object]:
        return {"roundel.jax._guard.OptaxGuard.step": lambda _, update, *__: update(())[:2]}

    def step(self) -> None:
        self._state = self._step(*self._state, self.x, self.y)
        self._state[0][0].block_until_ready()


class Fit(Loop):
    def __init__(self, width: int) -> None:
        import keras

        import roundel.keras as hvd

        super().__init__(width)
        self._model = keras_transformer(width)
        self._model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(RATE)), "mse")

    @staticmethod
    def guard_stubs() -> dict[str, object]:
        import keras

        place = f"roundel.keras._backends.on_{keras.backend.backend()}"
        if place.endswith("tensorflow"):
            return Tape.guard_stubs()
        if place.endswith("torch"):
            names = ["_version_of", "_Guard.note_step", "_Guard.count_step"]
            stubs: dict[str, object] = {f"{place}.{name}": nothing for name in names}
            return stubs | {f"{place}._numbers_of": lambda *_: {}}
        from roundel.jax._optimizer import reduce_gradients

        return {
            f"{place}._WatchedStep._count": nothing,
            f"{place}.StepBackend._reduce": lambda self, own, _: reduce_gradients(own, self.policy),
        }

    def train(self, steps: int, before_step: Callable[[], None]) -> None:
        import keras

        timer = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: before_step())
        x, y = np.tile(self.x, (steps, 1, 1)), np.tile(self.y, (steps, 1, 1))
        self._model.fit(x, y, BATCH, verbose=0, callbacks=[timer])


LOOPS: dict[str, type[Loop]] = {"torch": Torch, "tape": Tape, "optax": Optax, "fit": Fit}
