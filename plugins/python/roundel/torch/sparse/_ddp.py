"""Lets DistributedDataParallel train the dense part of a model, while its tables train as ever."""

import functools

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from roundel.common._types import Function
from roundel.torch._compat import hide_from_ddp
from roundel.torch._mirroring.model_state import copy_tensors
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._optim.gradient import OptimizerPolicy
from roundel.torch._optim.optimizer_hooks import Arguments
from roundel.torch._optim.sparse_momentum import densify_for_momentum, restore_sparse_gradients
from roundel.torch._optim.table_updater import TableUpdater
from roundel.torch._tables.shard import is_mirrored, is_of_table, shard_of
from roundel.torch.sparse._whole_table import before_update

_UPDATER = "_roundel_tables"
_TAKE_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def _is_under_ddp(parameter: Tensor) -> bool:
    return (shard := shard_of(parameter)) is not None and shard.is_under_ddp


def _updater_of(optimizer: Optimizer) -> TableUpdater:
    if _UPDATER not in vars(optimizer):
        decays = any(group.get("weight_decay") for group in optimizer.param_groups)
        policy = OptimizerPolicy(sparse_as_dense=decays or not isinstance(optimizer, _TAKE_SPARSE))
        vars(optimizer)[_UPDATER] = TableUpdater(optimizer, policy, optimizer.step)
    updater: TableUpdater = vars(optimizer)[_UPDATER]
    return updater


def _before_step(
    optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]
) -> Arguments:
    """Steps the tables of an optimizer that is not wrapped."""
    if hasattr(optimizer, "_roundel"):
        return args, kwargs
    if parameters := list(filter(_is_under_ddp, parameters_of(optimizer))):
        updater = _updater_of(optimizer)
        for parameter in parameters:
            updater.track(parameter)

        def prepare() -> None:
            updater.step()
            densify_for_momentum(optimizer)

        return before_update(prepare, args, kwargs)
    return args, kwargs


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(restore_sparse_gradients)


def _leaving_tables(constructor: Function) -> Function:
    @functools.wraps(constructor)
    def construct(self: object, module: nn.Module, *args: object, **kwargs: object) -> None:
        named = module.named_parameters(remove_duplicate=False)
        if tables := {name: p for name, p in named if is_of_table(p)}:
            hide_from_ddp(module, tables)
            copy_tensors({name: p for name, p in tables.items() if is_mirrored(p)}, 0, ())
            for shard in filter(None, map(shard_of, tables.values())):
                shard.is_under_ddp = True
            _watch_steps()
        constructor(self, module, *args, **kwargs)

    return construct


def _refusing_tables(join_hook: Function) -> Function:
    @functools.wraps(join_hook)
    def hook(self: nn.Module, **kwargs: object) -> object:
        if any(map(is_of_table, self.parameters())):
            raise RuntimeError(
                "a rank that waits in DistributedDataParallel's join cannot serve its rows of a "
                "table: give all ranks equally many batches, which may be empty, or use "
                "DistributedOptimizer and hvd.join()"
            )
        return join_hook(self, **kwargs)

    return hook


def cover_ddp() -> None:
    ddp = nn.parallel.DistributedDataParallel
    ddp.__init__ = _leaving_tables(ddp.__init__)  # type: ignore[method-assign]
    ddp.join_hook = _refusing_tables(ddp.join_hook)  # type: ignore[method-assign]
