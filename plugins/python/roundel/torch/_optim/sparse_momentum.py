"""Keeps SGD's momentum dense for parameters that all ranks hold on a GPU.

A sparse momentum lists a row once for each step that has touched it. A GPU adds those in no fixed
order, so the ranks would round differently. A dense one gives the same update.
"""

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.torch._tables.shard import is_replicated

_sparse_gradients = weakref.WeakKeyDictionary[Optimizer, list[tuple[Tensor, Tensor]]]()


def _needs_dense(optimizer: Optimizer, parameter: Tensor, nesterov: bool) -> bool:
    if parameter.is_cuda and is_replicated(parameter) and _native.size() > 1:
        return True
    # The momentum may be dense already, from the checkpoint of a job on several GPUs. Nesterov's
    # step adds it to the gradient, and PyTorch cannot add a dense tensor to a sparse one.
    momentum = optimizer.state.get(parameter, {}).get("momentum_buffer")
    return nesterov and momentum is not None and not momentum.is_sparse


def densify_for_momentum(optimizer: Optimizer) -> None:
    """Makes sparse gradients dense where SGD's momentum must be dense.

    Call it just before the optimizer's own step, and `restore_sparse_gradients` after.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return
    replaced = [
        (p, p.grad)
        for group in optimizer.param_groups
        if group["momentum"]
        for p in group["params"]
        if p.grad is not None and p.grad.is_sparse and _needs_dense(optimizer, p, group["nesterov"])
    ]
    _sparse_gradients[optimizer] = replaced
    for parameter, grad in replaced:
        parameter.grad = grad.to_dense()
        state = optimizer.state.get(parameter, {})
        # A buffer loaded from a checkpoint may be sparse.
        if state.get("momentum_buffer") is not None:
            state["momentum_buffer"] = state["momentum_buffer"].to_dense()


def restore_sparse_gradients(optimizer: Optimizer, *_: object) -> None:
    """Puts the sparse gradients back after the step.

    If a dense gradient stayed and were zeroed in place, backward would add to it, and the whole
    dense tensor would be sent.
    """
    for parameter, grad in _sparse_gradients.pop(optimizer, ()):
        parameter.grad = grad
