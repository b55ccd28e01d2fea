"""What roundel.keras needs of a back end, on PyTorch."""

from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

import roundel.torch
from roundel import _native
from roundel.common._census import take_census
from roundel.common._keras.mirror import verify_variables
from roundel.common._keras.optimizer import Update
from roundel.common._lifecycle import settings
from roundel.common._lists import at, put
from roundel.common._ops import Adasum, Request
from roundel.common._policy import CHANGED_VARIABLES, GRADIENTS, Policy
from roundel.common._process_sets import ProcessSet, place_in, ranks_of
from roundel.keras._adapter import errors, evaluate, extended, session
from roundel.keras._torch_overlap import Overlap, is_in_stock_step
from roundel.torch._calls import run_reduction
from roundel.torch._compression import split_compressor
from roundel.torch._shard import is_mirrored, is_of_table
from roundel.torch._start import start_into
from roundel.torch._tensors import checksum

__all__ = ["Stepper", "adapter", "errors", "evaluate", "session", "tables_of", "to_tensor"]


to_tensor = keras.ops.convert_to_tensor


def _tensor_of(variable: Any) -> Tensor:
    tensor: Tensor = getattr(variable, "value", variable)
    return tensor


def _checksum(variable: Any) -> str:
    tensor = _tensor_of(variable)
    return checksum(tensor) if is_mirrored(tensor) else "sharded"


def tables_of(variables: list[Any], optimizers: list[Any]) -> None:
    if any(is_of_table(_tensor_of(variable)) for variable in variables):
        raise ValueError(
            "a KerasState cannot save the tables of roundel.torch.sparse: use a TorchState"
        )


class Stepper:
    def __init__(self, policy: Policy) -> None:
        if policy.op == Adasum:
            raise ValueError("on Keras's PyTorch back end, an optimizer cannot use op=Adasum")
        self.policy = policy
        self._steps = 0
        self._windows: dict[tuple[int, ...], tuple[int, list[Any]]] = {}
        in_engine, custom = split_compressor(policy.compression)
        self._overlap = Overlap(policy.request()._replace(compression=in_engine))
        self._overlaps = policy.passes == 1 and custom is None

    @torch.compiler.disable
    def expect_backward(self, variables: Sequence[Any]) -> None:
        policy = self.policy
        if self._overlaps and policy.includes_this_rank() and is_in_stock_step():
            shared = [variable for variable in variables if not policy.is_local(variable)]
            self._overlap.expect_backward(list(map(_tensor_of, shared)))

    def take_tables(
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update, optimizer: Any
    ) -> tuple[Sequence[Any], Update]:
        if any(is_of_table(_tensor_of(variable)) for variable in variables):
            raise ValueError("a Keras optimizer cannot step the tables of roundel.torch.sparse")
        return gradients, update

    @torch.compiler.disable
    @torch.no_grad()
    def step(
        self, gradients: Sequence[Any], variables: Sequence[Any], update: Update, counter: Any
    ) -> Any:
        own = [None if gradient is None else to_tensor(gradient) for gradient in gradients]
        sums = own if self.policy.passes == 1 else self._add_to_window(own, variables)
        if sums is None:
            counter.assign_add(1)
            return counter
        if not self.policy.includes_this_rank():
            return update(sums)
        result = update(self._reduce(sums, variables))
        if settings.verify_every and self._steps % settings.verify_every == 0:
            shared = [variable for variable in variables if not self.policy.is_local(variable)]
            verify_variables(shared, _checksum, self.policy.ranks, f" by step {self._steps}")
        return result

    def _add_to_window(self, gradients: list[Any], variables: Sequence[Any]) -> list[Any] | None:
        """Gives the sums after the window's last pass."""
        policy, key = self.policy, tuple(map(id, variables))
        passes, sums = self._windows.pop(key, (0, [None] * len(variables)))
        if any(not set(other).isdisjoint(key) for other in self._windows):
            raise ValueError(CHANGED_VARIABLES)
        sums = [
            total if gradient is None else gradient.clone() if total is None else total + gradient
            for total, gradient in zip(sums, gradients, strict=True)
        ]
        if passes + 1 < policy.passes:
            self._windows[key] = (passes + 1, sums)
            return None
        return [None if total is None else total / policy.window_divisor for total in sums]

    def _reduce(self, gradients: list[Any], variables: Sequence[Any]) -> list[Any]:
        policy = self.policy
        shared = [i for i, variable in enumerate(variables) if not policy.is_local(variable)]
        divisor = place_in(policy.ranks)[1] if policy.scales_local else 1
        totals = [
            g / divisor if g is not None and policy.is_local(variable) else g
            for g, variable in zip(gradients, variables, strict=True)
        ]
        put(totals, shared, self._reduce_shared(at(shared, gradients), at(shared, variables)))
        return totals

    def _reduce_shared(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        def dense(index: int) -> Tensor:
            own: Tensor | None = gradients[index]
            return torch.zeros_like(_tensor_of(variables[index])) if own is None else own.to_dense()

        overlap = self._overlap
        flags = [overlap.has_sent_other_than(gradients), *(g is not None for g in gradients)]
        # A rank that has joined takes no steps meanwhile.
        values = [self._steps + 1, *map(int, flags)]
        census = take_census(f"{GRADIENTS}.forms", overlap.started, values, self.policy.ranks)
        self._steps, were_changed, *anywhere = census.maxima
        totals = overlap.finish(census.items_by_rank or {}, dense)
        if were_changed:  # This program is likely to do so again.
            totals, self._overlaps = {}, False
        rest = [index for index, wanted in enumerate(anywhere) if wanted and index not in totals]
        reduced = run_reduction(
            self.policy.request(), list(map(dense, rest)), self.policy.compression
        )
        totals.update(zip(rest, reduced, strict=True))
        return [totals.get(index) for index in range(len(gradients))]


def _overwrite(variables: list[Any], root_rank: int, process_set: ProcessSet) -> None:
    tensors = list(filter(is_mirrored, map(_tensor_of, variables)))
    request = Request("broadcast", None, ranks_of(process_set), root=root_rank)
    _native.synchronize(start_into(request, tensors, tensors, list))


adapter = extended(roundel.torch, _overwrite, _checksum)
