"""Batch normalisation over the batches of all ranks."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from roundel.common._lifecycle import size
from roundel.common._ops import Sum
from roundel.torch._allreduce import allreduce
from roundel.torch._operator import is_compiling


def _moments(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, and each channel's mean and variance, over all ranks."""
    dims = [0, *range(2, values.dim())]
    count = values.numel() // values.shape[1]
    if count > 0:
        variance, mean = torch.var_mean(values, dims, correction=0)
    else:
        variance = mean = values.sum(dims)  # Zeros, which keep this rank in the backward pass.
    # In float64, the squares lose nothing that float32 could show.
    mean = mean.double()
    own = torch.stack([torch.ones_like(mean), mean, variance.double() + mean.square()]) * count
    counts, sums, squares = allreduce(own, name="roundel.batch_norm", op=Sum).unbind()
    total = counts[0].detach()
    mean = sums / total
    return total, mean, (squares / total - mean.square()).clamp_min(0)


class SyncBatchNorm(_BatchNorm):
    """`BatchNorm1d`, `2d` or `3d` that normalises as if all ranks' batches were one.

    In training mode its forward and backward are collectives. Batches may differ in size.
    """

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [N, {self.num_features}, ...], not {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        values = input if input.dtype == torch.float64 else input.float()
        count, mean, variance = _moments(values)
        # Looking at the count would wait for a GPU.
        if not is_compiling() and input.numel() <= self.num_features and count <= 1:
            raise ValueError("training needs more than 1 value for each channel over all ranks")
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach() * count / (count - 1))

        by_channel = [-1] + [1] * (input.dim() - 2)
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        output = values - mean.to(values.dtype).view(by_channel)
        output = output * scale.to(values.dtype).view(by_channel)
        if self.bias is not None:
            output = output + self.bias.view(by_channel)
        return output.to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        if batches is None or self.running_mean is None or self.running_var is None:
            return
        batches.add_(1)
        factor = 1 / batches.double() if self.momentum is None else self.momentum
        self.running_mean.copy_(self.running_mean * (1 - factor) + mean * factor)
        self.running_var.copy_(self.running_var * (1 - factor) + variance * factor)
