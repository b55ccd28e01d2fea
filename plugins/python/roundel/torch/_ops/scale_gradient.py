"""Scales a gradient, for the `horovod.*` modules; see common/_horovod.py."""

from typing import Any

import torch
from torch import Tensor


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


def scale_gradient(value: object, factor: float) -> object:
    is_differentiable = isinstance(value, Tensor) and value.requires_grad
    return _ScaledGradient.apply(value, factor) if is_differentiable else value
