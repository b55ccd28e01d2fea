"""Makes the collectives of `horovod.*` scale their gradients as Horovod's do.

Horovod's gradients are off by a power of the number of ranks, and scripts may correct for that.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from roundel.common._lifecycle import size
from roundel.common._process_sets import global_process_set, ranks_of
from roundel.common._types import Function

Scale = Callable[[object, float], object]
"""Returns the same values, but multiplies their gradient by the factor."""

# Horovod's gradient is the true one, times this power of the number of ranks.
_POWERS = {
    "allgather": -1,
    "grouped_allgather": -1,
    "broadcast": -1,
    "reducescatter": 1,
    "grouped_reducescatter": 1,
}

_SCALE_GRADIENT = {
    "torch": "roundel.torch._ops.scale_gradient",
    "tensorflow": "roundel.tensorflow._ops.scale_gradient",
    "jax": "roundel.jax._scale_gradient",
}


def is_horovod_script() -> bool:
    return "horovod" in sys.modules


def _scaling(collective: Function, power: int, scale: Scale) -> Function:
    names = list(inspect.signature(collective).parameters)
    place = names.index("process_set") if "process_set" in names else len(names)

    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> object:
        if not args and names[0] not in kwargs:
            return collective(**kwargs)  # It raises TypeError for the missing argument.
        given = args[0] if args else kwargs.pop(names[0])
        members = (
            args[place] if len(args) > place else kwargs.get("process_set", global_process_set)
        )
        factor = float(len(ranks_of(members)) or size()) ** power
        if names[0] == "tensors" and not hasattr(given, "dtype"):
            return collective([scale(tensor, factor) for tensor in given], *args[1:], **kwargs)
        return collective(scale(given, factor), *args[1:], **kwargs)

    return call


def _framework_of(adapter: str) -> str:
    if not adapter.endswith("keras"):
        return adapter.removeprefix("roundel.")
    return str(sys.modules["roundel.keras._backends.active"].keras.backend.backend())


@functools.cache
def with_horovod_factors(adapter: ModuleType) -> ModuleType:
    """Returns a copy of the adapter's module, whose collectives scale their gradients."""
    helper = importlib.import_module(_SCALE_GRADIENT[_framework_of(adapter.__name__)])
    module = ModuleType(adapter.__name__)
    vars(module).update(vars(adapter), __getattr__=functools.partial(getattr, adapter))
    for name in _POWERS.keys() & vars(adapter).keys():
        setattr(
            module, name, _scaling(getattr(adapter, name), _POWERS[name], helper.scale_gradient)
        )
    return module
