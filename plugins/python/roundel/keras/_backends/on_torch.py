"""What roundel.keras needs of a back end, on PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras
import torch
from torch import Tensor

import roundel.torch
from roundel import _native
from roundel.common._compression import Unchanged, split_compressor
from roundel.common._gradients.accumulator import GradientAccumulator
from roundel.common._keras._types import Gradient
from roundel.common._keras.hyperparameters import hyperparameters_of
from roundel.common._keras.optimizer import Update
from roundel.common._lists import at, put
from roundel.common._mirroring import hyperparameters
from roundel.common._mirroring.key_agreement import agree_on_keys
from roundel.common._ops import Adasum, Request
from roundel.common._policy import GRADIENTS, Policy
from roundel.common._process_sets import ProcessSet, place_in, ranks_of
from roundel.common._types import Capsule, Function
from roundel.keras._backends.guard import KerasGuard
from roundel.keras._backends.shared import (
    errors,
    evaluate,
    extended,
    fit_backend,
    flagged,
    session,
    step_backends_of,
)
from roundel.keras._backends.torch_overlap import Overlap
from roundel.torch._compat import eager, write_count
from roundel.torch._ops.dispatch import run_reduction
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.submit import start_into
from roundel.torch._ops.tensors import checksum, from_plain, to_host_capsule
from roundel.torch._optim.guard import TorchGuard
from roundel.torch._tables.shard import is_mirrored, is_of_table

if TYPE_CHECKING:
    from keras import Model, Optimizer, Variable

__all__ = [
    "FIT",
    "StepBackend",
    "adapter",
    "errors",
    "evaluate",
    "session",
    "tables_of",
    "to_tensor",
]


to_tensor = keras.ops.convert_to_tensor


def _tensor_of(variable: Variable) -> Tensor:
    tensor: Tensor = getattr(variable, "value", variable)
    return tensor


def _checksum(variable: Variable) -> str:
    tensor = _tensor_of(variable)
    return checksum(tensor) if is_mirrored(tensor) else "sharded"


def tables_of(variables: list[Variable], optimizers: list[Optimizer]) -> None:
    if any(is_of_table(_tensor_of(variable)) for variable in variables):
        raise ValueError(
            "a KerasState cannot save the tables of roundel.torch.sparse: use a TorchState"
        )


def _version_of(variable: Variable) -> tuple[int, int]:
    tensor = _tensor_of(variable)
    return id(tensor), write_count(tensor)


def _numbers_of(optimizer: Optimizer, may_wait: bool) -> dict[str, float]:
    """Returns the hyperparameters. Those on a GPU are read only if `may_wait`."""
    held = {name: _tensor_of(value) for name, value in hyperparameters_of(optimizer).items()}
    return {n: float(v) for n, v in held.items() if may_wait or getattr(v, "is_cpu", True)}


class _Guard(TorchGuard["Variable"], KerasGuard):
    def read(self, parameter: Variable) -> Capsule:
        return to_host_capsule(_tensor_of(parameter))

    def write(self, parameter: Variable, values: Capsule) -> None:
        tensor = _tensor_of(parameter)
        tensor.data.copy_(from_plain(from_dlpack(values), tensor.dtype, False))

    def is_on_gpu(self) -> bool:
        return any(_tensor_of(variable).is_cuda for _, variable in self.parameters())

    def is_unchanged(self, variable: Variable, version: object) -> bool:
        return bool(_version_of(variable) == version)


class StepBackend:
    def __init__(self, policy: Policy) -> None:
        if policy.op == Adasum:
            raise ValueError("on Keras's PyTorch back end, an optimizer cannot use op=Adasum")
        self.policy = policy
        self.is_in_stock_step = False
        """Whether Keras's own `train_step` is running. A custom one may change gradients unseen."""
        self._optimizer: Optimizer | None = None
        self._accumulator = GradientAccumulator(policy)
        in_engine, custom = split_compressor(policy.compression)
        self._overlap = Overlap(policy.request()._replace(compression=in_engine))
        self._overlaps = policy.passes == 1 and custom is Unchanged

    @functools.cached_property
    def guard(self) -> _Guard:
        """The guard.

        It is created on first use, since one rank may load a model that it never trains.
        """
        return _Guard(self.policy, FIT)

    @eager
    def expect_backward(self, variables: Sequence[Variable]) -> None:
        policy = self.policy
        if self._overlaps and self.is_in_stock_step:
            shared = [variable for variable in variables if not policy.is_local(variable)]
            self._overlap.expect_backward(list(map(_tensor_of, shared)))

    def take_tables(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        optimizer: Optimizer,
    ) -> tuple[Sequence[Gradient], Update]:
        if any(is_of_table(_tensor_of(variable)) for variable in variables):
            raise ValueError("a Keras optimizer cannot step the tables of roundel.torch.sparse")
        self._optimizer = optimizer
        return gradients, update

    @eager
    @torch.no_grad()
    def step(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        update: Update,
        counter: Variable,
    ) -> object:
        sums = [None if gradient is None else to_tensor(gradient) for gradient in gradients]
        if self.policy.passes > 1:
            if not self._accumulator.add(sums, variables):
                counter.assign_add(1)
                return counter
            sums = self._accumulator.take(variables)
        if not self.policy.includes_this_rank():
            return update(sums)
        result = update(self._reduce(sums, variables))
        if result is None:  # A stateless step has left the variables as they were.
            self.guard.note_step(self._optimizer, variables, list(map(_version_of, variables)))
            self.guard.count_step()
        return result

    def _reduce(
        self, gradients: list[Tensor | None], variables: Sequence[Variable]
    ) -> list[Tensor | None]:
        policy = self.policy
        shared = [i for i, variable in enumerate(variables) if not policy.is_local(variable)]
        divisor = place_in(policy.ranks)[1] if policy.scales_local else 1
        totals = [
            g / divisor if g is not None and policy.is_local(variable) else g
            for g, variable in zip(gradients, variables, strict=True)
        ]
        put(totals, shared, self._reduce_shared(at(shared, gradients), at(shared, variables)))
        return totals

    def _reduce_shared(
        self, gradients: list[Tensor | None], variables: list[Variable]
    ) -> list[Tensor | None]:
        def dense(index: int) -> Tensor:
            own: Tensor | None = gradients[index]
            return torch.zeros_like(_tensor_of(variables[index])) if own is None else own.to_dense()

        overlap, guard, optimizer = self._overlap, self.guard, self._optimizer
        numbers = {} if optimizer is None else _numbers_of(optimizer, guard.is_check_due())
        digest = hyperparameters.digest(numbers.values())
        flags = [overlap.has_sent_other_than(gradients), *(g is not None for g in gradients)]
        # Send the step count too, since a rank that was in join() has missed steps.
        values = [guard.steps, digest, -digest, *map(int, flags)]
        agreement = agree_on_keys(f"{GRADIENTS}.forms", overlap.started, values, self.policy.ranks)
        guard.steps, highest, negated_lowest, were_changed, *anywhere = agreement.maxima
        totals = overlap.finish(agreement.keys_by_rank or {}, dense)
        if highest != -negated_lowest:
            guard.reconcile(optimizer, numbers)
        # The program changed gradients that were already sent, and will probably do so again.
        if were_changed:
            totals, self._overlaps = {}, False
        rest = [index for index, wanted in enumerate(anywhere) if wanted and index not in totals]
        reduced = run_reduction(
            self.policy.request(), list(map(dense, rest)), self.policy.compression
        )
        totals.update(zip(rest, reduced, strict=True))
        return [totals.get(index) for index in range(len(gradients))]


def _overwrite(variables: list[Variable], root_rank: int, process_set: ProcessSet) -> None:
    tensors = list(filter(is_mirrored, map(_tensor_of, variables)))
    request = Request("broadcast", None, ranks_of(process_set), root=root_rank)
    _native.synchronize(start_into(request, tensors, tensors, list))


def _watch(model: Model, optimizers: list[Optimizer], step: Function) -> Function:
    step_backends = step_backends_of(optimizers)
    for step_backend, optimizer in step_backends.items():
        step_backend.guard.follow(model, optimizer)
    if (
        model.jit_compile
        or getattr(model.train_step, "__func__", None) is not keras.Model.train_step
    ):
        return step

    def announced(batches: object) -> object:
        with flagged(step_backends, "is_in_stock_step"):
            return step(batches)

    return announced


adapter = extended(roundel.torch, _overwrite, _checksum)
FIT = fit_backend(adapter.join, _overwrite, StepBackend, _watch)
