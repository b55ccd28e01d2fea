"""The guard against drift on JAX, outside jit."""

import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from keras import Optimizer, Variable

from roundel import _native
from roundel.common._keras._compat import stored_value
from roundel.common._lifecycle import before_shutdown
from roundel.common._types import Capsule
from roundel.jax._trees import on_host
from roundel.keras._backends.guard import KerasGuard

_HOST = 1, 0

_dropped: list[tuple[str, int, list[tuple[str, str, jax.Array]]]] = []
"""Guards that are gone, with their ranks and their last arrays."""


@before_shutdown
def _keep_dropped_for_exit() -> None:
    while _dropped:
        owner, rank, arrays = _dropped.pop()
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The step that made them failed.
            _native.keep_for_exit(owner, rank, ((k, label, on_host(a)) for k, label, a in arrays))


class _CapsuleWrapper:
    """Wraps a DLPack capsule in an object, since JAX does not import bare capsules."""

    def __init__(self, capsule: Capsule) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Capsule:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST


class JaxGuard(KerasGuard):
    def keep_when_dropped(self) -> None:
        # Only keep references. The garbage collector may run this in the middle of a JAX call, and
        # calling JAX again would corrupt that call.
        arrays = [(key, label, stored_value(v)) for key, label, v in self._final_parameters()]
        _dropped.append((self._key, self._rank, arrays))

    def note_step(
        self, optimizer: Optimizer, variables: Sequence[Variable], versions: Sequence[object]
    ) -> None:
        _keep_dropped_for_exit()
        super().note_step(optimizer, variables, versions)

    def read(self, parameter: Variable) -> Capsule:
        return on_host(parameter.value)

    def write(self, parameter: Variable, values: Capsule) -> None:
        parameter.assign(jnp.asarray(np.array(jax.dlpack.from_dlpack(_CapsuleWrapper(values)))))

    def is_unchanged(self, variable: Variable, version: object) -> bool:
        return stored_value(variable) is version
