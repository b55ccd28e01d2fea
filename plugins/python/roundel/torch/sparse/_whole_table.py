"""Corrects or refuses PyTorch's tools that would take one rank's shard for the whole table."""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel.common._types import Function
from roundel.torch._compat import as_ordinary_tensors, wrap_fans, wrap_total_norm, wrap_unscaling
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._optim.optimizer_hooks import Arguments
from roundel.torch._shard_tensor.reductions import gauge_of
from roundel.torch._shard_tensor.stepping import cover_shards, expose_shards
from roundel.torch._shard_tensor.tensor import ShardTensor, edits_of
from roundel.torch._tables.shard import is_of_table


def _of_whole_table(fans: Function) -> Function:
    @functools.wraps(fans)
    def whole(tensor: Tensor) -> object:
        if isinstance(tensor, ShardTensor) and tensor.part.has_rows and tensor.dim() == 2:
            return tensor.shape[1], tensor.part.length
        return fans(tensor)

    return whole


def _refusing_shards(orthogonal: Function) -> Function:
    @functools.wraps(orthogonal)
    def fill(tensor: Tensor, *args: object, **kwargs: object) -> object:
        if isinstance(tensor, ShardTensor):
            tensor.part.refuse(
                "make it orthogonal", "Fill a whole tensor, and give it to from_pretrained"
            )
        return orthogonal(tensor, *args, **kwargs)

    return fill


def _use_gauges(gradients: list[Tensor | None], norm_type: float) -> None:
    """Leaves one ordinary tensor for each table, so that the norm has PyTorch's fastest kernels."""
    if float(norm_type) != 2:
        return
    kept: list[Tensor | None] = []
    with as_ordinary_tensors():
        for gradient in gradients:
            if not isinstance(gradient, ShardTensor):
                kept.append(gradient)
            elif gradient.part.layout.is_fused:
                gradient.__class__ = Tensor  # type: ignore[assignment]  # For the scaling too.
                kept.append(gradient)
            elif gradient.part.role != "gauge":
                gauge = gauge_of(gradient)
                kept.append(gradient if gauge is None else gauge.detach())
    gradients[:] = kept


def before_update(
    action: Callable[[], None], args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments:
    """For a hook before a step: runs the action now, or after the step's closure if it has one."""
    closure = kwargs.get("closure") or (*args, None)[1]
    if not callable(closure):
        action()
        return args, kwargs

    def both() -> object:
        loss = closure()
        action()
        return loss

    return args[:1], {**kwargs, "closure": both}


def _steps_tables_unwrapped(optimizer: Optimizer) -> bool:
    return not hasattr(optimizer, "_roundel") and any(map(is_of_table, parameters_of(optimizer)))


def _before_step(
    optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments:
    if not _steps_tables_unwrapped(optimizer):
        return args, kwargs
    return before_update(lambda: expose_shards(optimizer), args, kwargs)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _steps_tables_unwrapped(optimizer):
        cover_shards()


def _on_shards(unscale: Function) -> Function:
    @functools.wraps(unscale)
    def unscaling(scaler: object, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        expose_shards()
        try:
            edit = object()
            for parameter in filter(is_of_table, parameters_of(optimizer)):
                edits_of(parameter.grad).append(edit)
            return unscale(scaler, optimizer, *args, **kwargs)
        finally:
            cover_shards()

    return unscaling


def cover_tools() -> None:
    wrap_fans(_of_whole_table)
    nn.init.orthogonal_ = _refusing_shards(nn.init.orthogonal_)
    wrap_total_norm(_use_gauges)
    wrap_unscaling(_on_shards)
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
