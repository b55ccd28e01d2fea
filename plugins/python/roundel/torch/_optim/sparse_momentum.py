"""Keeps SGD's momentum dense for parameters that all ranks hold on a GPU.

A sparse momentum lists a row once for each step that has touched it. A GPU adds those in no fixed
order, so the ranks would round differently. A dense one gives the same update.
"""

import torch
from torch.optim import Optimizer

from roundel.torch._shard import is_replicated


def densify_for_momentum(optimizer: Optimizer) -> None:
    """Call it just before the optimizer's own step."""
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["momentum"] else ():
            grad = parameter.grad
            if grad is not None and grad.is_sparse and grad.is_cuda and is_replicated(parameter):
                parameter.grad = grad.to_dense()
                state = optimizer.state.get(parameter, {})
                if state.get("momentum_buffer") is not None:  # A checkpoint's may be sparse.
                    state["momentum_buffer"] = state["momentum_buffer"].to_dense()
