"""Batch normalisation over the batches of all ranks."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from roundel.common._lifecycle import size
from roundel.common._ops import Sum
from roundel.common._types import StateDict
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import CHECK_INPUT_DIM, BatchNorm, as_batch_norm, is_compiling
from roundel.torch._instances import norms
from roundel.torch._ops.allreduce import grouped_allreduce

_OTHER_LAYER = (
    "\nThe ranks are in different SyncBatchNorm layers. All must run the same ones in the same "
    "order: give an empty batch to one that a rank does not need, or use a plain BatchNorm there. "
    "If ranks have made different numbers of layers, call mirror(model)."
)

# Each layer has a number, which the ranks compare. It gets an odd one when it is made. Ranks may
# make different numbers of layers, so it gets an even one when all ranks first mirror it or wrap
# its optimizer.
_own_numbers = itertools.count(1, 2)
_agreed_numbers = itertools.count(0, 2)


def agree_on_numbers(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if isinstance(module, SyncBatchNorm) and module._number % 2:
            module._number = next(_agreed_numbers)


def norms_with(weights: Iterable[Tensor]) -> list[nn.Module]:
    """Returns the normalisation layers that own these weights, in the order of the weights."""
    by_weight = {id(getattr(norm, "weight", None)): norm for norm in norms.alive()}
    return [by_weight[id(weight)] for weight in weights if id(weight) in by_weight]


def _add_up(own: Tensor, number: int) -> Tensor:
    # The engine compares shapes, and so the layers' numbers.
    group = [own, own.new_empty((0, number))]
    if is_compiling():
        return grouped_allreduce(group, name="roundel.batch_norm", op=Sum)[0]
    try:
        return grouped_allreduce(group, name="roundel.batch_norm", op=Sum)[0]
    except HorovodInternalError as error:
        if not str(error).startswith("Mismatched"):
            raise
        raise HorovodInternalError(f"{error}{_OTHER_LAYER}") from None


def _moments(values: Tensor, number: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the count, and each channel's mean and variance, over all ranks."""
    dims = [0, *range(2, values.dim())]
    count = values.numel() // values.shape[1]
    if count > 0:
        variance, mean = torch.var_mean(values, dims, correction=0)
    else:
        variance = mean = values.sum(dims)  # Zeros, which keep this rank in the backward pass.
    # In float64, subtracting the squares is accurate enough for float32.
    mean = mean.double()
    own = torch.stack([torch.ones_like(mean), mean, variance.double() + mean.square()]) * count
    counts, sums, squares = _add_up(own, number).unbind()
    total = counts[0].detach()
    mean = sums / total
    return total, mean, (squares / total - mean.square()).clamp_min(0)


@as_batch_norm
class SyncBatchNorm(BatchNorm):
    """A `BatchNorm1d`, `2d` or `3d` that normalises as if all ranks' batches were one.

    In training mode its forward and backward are collectives. Batches may differ in size.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: The weight of a batch in the running statistics. None gives a plain average.
        affine: Whether to learn a scale and a shift.
        track_running_stats: Whether to keep running statistics for evaluation.
        device: Where to create the parameters.
        dtype: Their dtype.
        **options: Further arguments of PyTorch's layer.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        arguments = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*arguments, **options)
        self._number = next(_own_numbers)

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._number = next(_own_numbers)  # A copy is another layer.

    def _require_channels(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected an input of shape [N, {self.num_features}, ...], not {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        """Normalises a batch. In training mode, all ranks must call it.

        Args:
            input: This rank's batch, of shape [N, num_features, ...]. It may be empty.

        Returns:
            A tensor of the same shape and dtype.

        Raises:
            ValueError: The shape is wrong, or all ranks together have only one value for a channel.
            HorovodInternalError: The ranks are in different layers.
        """
        if not self.training or size() == 1:
            return super().forward(input)
        getattr(self, CHECK_INPUT_DIM)(input)  # A subclass may override it by that name.
        values = input if input.dtype == torch.float64 else input.float()
        count, mean, variance = _moments(values, self._number)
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
