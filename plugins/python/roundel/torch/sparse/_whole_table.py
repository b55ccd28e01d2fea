"""Corrects or refuses PyTorch's tools that would take one rank's shard for the whole table."""

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from roundel import _native
from roundel.common._types import Function
from roundel.torch._compat import wrap_fans, wrap_total_norm, wrap_truncated_normal
from roundel.torch._shard import shard_of, torch_shards


def _of_whole_table(fans: Function) -> Function:
    @functools.wraps(fans)
    def whole(tensor: Tensor) -> object:
        shard = shard_of(tensor)
        return (shard.width, shard.rows) if shard and tensor.dim() == 2 else fans(tensor)

    return whole


def _with_own_numbers(truncated_normal: Function) -> Function:
    """From one seed it would fill shards almost alike, which their checksums cannot show."""

    @functools.wraps(truncated_normal)
    def fill(tensor: Tensor, *args: float, generator: torch.Generator | None = None) -> object:
        if (shard := shard_of(tensor)) and not shard.is_seen_whole:
            device = "cpu" if generator is None else generator.device
            seed = int(torch.randint(2**62, (), generator=generator, device=device))
            generator = torch.Generator(tensor.device).manual_seed(seed + _native.rank())
        return truncated_normal(tensor, *args, generator=generator)

    return fill


def _refusing_shards(orthogonal: Function) -> Function:
    @functools.wraps(orthogonal)
    def fill(tensor: Tensor, *args: object, **kwargs: object) -> object:
        if (shard := shard_of(tensor)) and not shard.is_seen_whole:
            raise ValueError(
                f"orthogonal_ needs all rows, but this rank has only a shard of table "
                f"{shard.name!r}: fill a whole tensor, and give it to from_pretrained"
            )
        return orthogonal(tensor, *args, **kwargs)

    return fill


def _require_whole_norm(gradients: Iterable[Tensor | None], norm_type: float) -> None:
    given = {id(gradient) for gradient in gradients if gradient is not None}
    for shard in torch_shards():
        has_rows, has_gauge = id(shard.weight.grad) in given, id(shard.gauge.grad) in given
        if shard.is_seen_whole or not (has_rows or has_gauge):
            continue
        if float(norm_type) != 2:
            raise ValueError(
                f"only the 2-norm of the gradient of table {shard.name!r} is known on each rank, "
                f"and not its {norm_type}-norm: use norm_type=2, or leave the table out"
            )
        if has_rows and not has_gauge and shard.gauge.grad is not None:
            raise ValueError(
                f"the weight of table {shard.name!r} has only this rank's part of the gradient: "
                "take the norm of all of table.parameters() together"
            )


def cover_norms_and_initializers() -> None:
    wrap_fans(_of_whole_table)
    wrap_truncated_normal(_with_own_numbers)
    nn.init.orthogonal_ = _refusing_shards(nn.init.orthogonal_)
    wrap_total_norm(_require_whole_norm)
