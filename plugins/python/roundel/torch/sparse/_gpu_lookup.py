"""The part of a lookup whose tables are on a GPU. It waits for the GPU once, to read counts."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from roundel.torch._compat import current_backward_pass
from roundel.torch._tables.gpu_exchange import (
    Gradient,
    exchange_gradients,
    exchange_rows,
    some_have_joined,
)
from roundel.torch._tables.shard import TorchShard, weights_of
from roundel.torch.sparse._gpu_pooling import Bags
from roundel.torch.sparse._gpu_routes import Routes
from roundel.torch.sparse._input import Input

T = TypeVar("T")


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _beside_table(given: Input) -> Input:
    device = given.device
    return given._replace(
        ids=given.ids.to(device, non_blocking=True),
        offsets=None if given.offsets is None else given.offsets.to(device, non_blocking=True),
        weights=None if given.weights is None else given.weights.to(device),
    )


def _has_valid_types(given: Input) -> bool:
    tensors = [given.ids] if given.offsets is None else [given.ids, given.offsets]
    are_integers = all(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
    return are_integers and (given.offsets is None or len(given.offsets) > 0)


class _Split(torch.autograd.Function):
    """Cuts a matrix into the outputs, and notes the tables whose outputs get a gradient."""

    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, bags: Bags, passes: dict[TorchShard, int]
    ) -> tuple[Tensor, ...]:
        ctx.shards, ctx.passes = [given.shard for given in bags.inputs], passes
        ctx.counts, width = list(map(math.prod, bags.shapes)), matrix.shape[1]
        ctx.set_materialize_grads(False)
        # Autograd must not take these for views, or the program could not write to them.
        parts = zip(matrix.unsafe_split_with_sizes(ctx.counts), bags.shapes, strict=True)
        return tuple(part.view(*shape, width).detach() for part, shape in parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, None, None]:
        like = next((gradient for gradient in gradients if gradient is not None), None)
        if like is None:
            return None, None, None
        parts, width = [], like.shape[-1]
        for gradient, count, shard in zip(gradients, ctx.counts, ctx.shards, strict=True):
            if gradient is None:
                parts.append(like.new_zeros(count, width))
            else:
                parts.append(gradient.reshape(count, width))
                ctx.passes[shard] = current_backward_pass()
        return torch.cat(parts), None, None


class GpuExchange:
    """Fetches the distinct rows of each group, and sends their gradients back."""

    def __init__(self, shards: list[TorchShard], routes: list[Routes]) -> None:
        self._shards, self._routes = shards, routes
        self.passes: dict[TorchShard, int] = {}
        """The last backward pass in which an output of each table had a gradient."""

    def has_gradient(self, shard: TorchShard) -> bool:
        return self.passes.get(shard) == current_backward_pass()

    def fetch_rows(self, compression: int) -> list[Tensor]:
        """Returns a matrix for each group, with a last row of zeros for padding."""
        requests = [routes.requests() for routes in self._routes]
        _, rows = exchange_rows(weights_of(self._shards), requests, compression)
        return [functional.pad(matrix, (0, 0, 0, 1)) for matrix in rows]

    def send_gradients(
        self, sums: Sequence[Tensor | None], wanted: Sequence[TorchShard]
    ) -> dict[int, Gradient]:
        """Takes the gradients of what `fetch_rows` gave, and returns those of the shards."""
        # A carry is the factor for the gradient from earlier passes. Only a rank that has joined
        # needs it, and reading it waits for the GPU.
        may_wait = some_have_joined()
        carries = [(shard.native.id, shard.begin_backward(may_wait)) for shard in wanted]
        sent = set(filter(self.has_gradient, wanted))
        outgoing = [r.gradients(own, sent) for r, own in zip(self._routes, sums, strict=True)]
        return exchange_gradients(weights_of(self._shards), outgoing, carries)


class GpuLookup:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.exchange: GpuExchange | None = None
        """None if an input is invalid."""
        if not all(map(_has_valid_types, inputs)):
            return
        self._inputs = list(map(_beside_table, inputs))
        self._groups: list[tuple[Tensor, list[Bags]]] = []
        routes, flags = [], []
        for group in _grouped(self._inputs, lambda given: given.shard.width):
            bags = list(map(Bags, _grouped(group, lambda given: given.pooling)))
            shards = list(dict.fromkeys(given.shard for given in group))
            routes.append(Routes(shards, [given for each in bags for given in each.inputs]))
            flags += [routes[-1].is_wrong, *(flag for b in bags for flag in b.wrong_offsets)]
            self._groups.append((routes[-1].numbers, bags))
        is_wrong = torch.stack(flags).any()[None]
        numbers = iter(torch.cat([is_wrong, *(each.starts for each in routes)]).tolist())
        if next(numbers):
            return
        for each in routes:
            each.set_starts([next(numbers) for _ in range(len(each.starts))])
        self.exchange = GpuExchange(list(dict.fromkeys(x.shard for x in inputs)), routes)

    def pool(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """Takes what `exchange.fetch_rows` gave, and returns the output for each input."""
        assert self.exchange is not None
        outputs: dict[int, Tensor] = {}
        for matrix, (numbers, all_bags) in zip(rows, self._groups, strict=True):
            parts = numbers.split_with_sizes([sum(bags.lengths) for bags in all_bags])
            for bags, part in zip(all_bags, parts, strict=True):
                results = _Split.apply(bags.pool(matrix, part), bags, self.exchange.passes)
                outputs.update(zip(map(id, bags.inputs), results, strict=True))
        return [outputs[id(given)] for given in self._inputs]
