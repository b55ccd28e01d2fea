"""Lets a wrapped optimizer train a model that DistributedDataParallel reduces too.

A trainer adds that wrapper without knowing of the optimizer's. Both would write to the gradients
during backward, so Roundel leaves those alone until `step()`, clipping or unscaling.
"""

import functools
import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from roundel.common._types import Function
from roundel.torch._compat import (
    eager,
    is_dynamo_compiling,
    repeat_ddp_choice,
    wrap_ddp_choice,
    wrap_ddp_preparation,
)
from roundel.torch._optim.optimizer_hooks import OptimizerHooks

_optimizers: weakref.WeakSet[OptimizerHooks] = weakref.WeakSet()
_reduced: weakref.WeakKeyDictionary[DistributedDataParallel, set[int]] = weakref.WeakKeyDictionary()
"""For each DDP module, the ids of the parameters that were trainable when it was made."""
wrap_ddp_choice(lambda ddp, parameters: _reduced.update({ddp: set(map(id, parameters))}))


def watch_for_ddp(hooks: OptimizerHooks) -> None:
    _install()
    _optimizers.add(hooks)


def _leave_gradients_to(ddp: DistributedDataParallel) -> None:
    if ddp not in _reduced:  # It was made before Roundel was imported.
        repeat_ddp_choice(ddp)
    for hooks in list(_optimizers):
        hooks.leave_to_ddp(_reduced[ddp])


def _noting(prepare: Function) -> Function:
    @functools.wraps(prepare)
    def noting(self: DistributedDataParallel, /, *args: object, **kwargs: object) -> object:
        if torch.is_grad_enabled():
            leave = _leave_gradients_to
            (eager(leave) if is_dynamo_compiling() else leave)(self)
        return prepare(self, *args, **kwargs)

    return noting


@functools.cache
def _install() -> None:
    wrap_ddp_preparation(_noting)
