"""Has gradients reduced before PyTorch's own clipping and unscaling read them.

Each passes its gradients through one private function, however the program has imported it.
"""

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._types import Function
from roundel.torch._compat import eager, is_compiling, wrap_clipping, wrap_unscaling
from roundel.torch._optim.optimizer_hooks import all_hooks
from roundel.torch._optim.versions import address_of
from roundel.torch._tables.shard import table_gradients


def _before_clipping(group: Function) -> Function:
    @eager
    @functools.wraps(group)
    def grouping(lists: Sequence[Sequence[Tensor]], *args: object, **kwargs: object) -> object:
        if not is_compiling() and all_hooks and _native.is_initialized():
            given = set(map(address_of, lists[0]))
            alive = list(all_hooks.values())
            held = [hooks.before_clipping(given) for hooks in alive]
            if given - set().union(*held, map(address_of, table_gradients())):
                for hooks, own in zip(alive, held, strict=True):
                    hooks.policy.is_clipped_early |= bool(own)
        return group(lists, *args, **kwargs)

    return grouping


def _around_unscaling(unscale: Function) -> Function:
    @eager
    @functools.wraps(unscale)
    def unscaling(scaler: object, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        if (hooks := getattr(optimizer, "_roundel", None)) is None:
            return unscale(scaler, optimizer, *args, **kwargs)
        with hooks.unscaling(scaler):
            return unscale(scaler, optimizer, *args, **kwargs)

    return unscaling


@functools.cache
def install() -> None:
    wrap_clipping(_before_clipping)
    wrap_unscaling(_around_unscaling)
