"""The guard against drift, for one PyTorch optimizer."""

import functools
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._mirroring.dropped import TrainedParts
from roundel.common._mirroring.guard import Guard, is_due
from roundel.common._process_sets import Ranks
from roundel.common._types import Capsule
from roundel.torch._compat import is_jit_tracing, outside_of_modes
from roundel.torch._mirroring.buffers import copy_buffers
from roundel.torch._mirroring.first_forward import after_join
from roundel.torch._mirroring.known_models import (
    KnownModel,
    models_with,
    remember_around,
    remember_norms,
)
from roundel.torch._mirroring.model_search import norms_of
from roundel.torch._mirroring.model_state import (
    MIRRORED_OBJECTS,
    copy_extra_state,
    copy_objects,
    copy_tensors,
)
from roundel.torch._mirroring.module_buffers import replicated
from roundel.torch._mirroring.optimizer_state import copy_optimizer, parameters_of
from roundel.torch._mirroring.weak_tensors import weak_reference
from roundel.torch._ops.dlpack import from_dlpack
from roundel.torch._ops.tensors import from_plain, to_host_capsule
from roundel.torch._optim.gradient import OptimizerPolicy
from roundel.torch._optim.writes import WriteWatch
from roundel.torch._tables.shard import is_replicated

P = TypeVar("P")


def _copy_trained(
    parts: Mapping[str, object],
    root: int,
    ranks: Ranks,
    models: Mapping[KnownModel, bool],
    label: str,
    has_stepped: bool,
) -> None:
    """Copies tensors and other objects after a join, and the buffers of their models."""
    tensors = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
    shared = replicated(tensors.items())
    after_join(shared.values())
    copy_tensors(shared, root, ranks)
    remember_around(label, shared)
    models = {**models_with(shared.values()), **models}
    copy_buffers(models, [*shared.values()], bool(shared) and not has_stepped, root, ranks)
    copy_objects({name: part for name, part in parts.items() if name not in tensors}, root, ranks)


class TorchGuard(Guard[P]):
    def keep_when_dropped(self) -> None:
        # Garbage collection may run during a trace, which must not record this guard's parameters.
        with outside_of_modes():
            if not is_jit_tracing():
                super().keep_when_dropped()


class OptimizerGuard(TorchGuard[Tensor]):
    def __init__(
        self, optimizer: Optimizer, names: Mapping[int, str], policy: OptimizerPolicy
    ) -> None:
        super().__init__(policy.ranks)
        self._optimizer, self._names, self._policy = optimizer, names, policy
        self._watch: WriteWatch | None = None
        self._watched: list[tuple[int, str, Tensor]] = []
        self._count = 0
        """How many parameters the optimizer had when the watch was made."""
        self._label = f"the model of {self._key}"
        remember_norms(self._key, self._numbered())
        self._plan_check()

    def _plan_check(self) -> None:
        self._policy.is_checked = not self.is_alone and self.is_check_due()

    def is_on_gpu(self) -> bool:
        return any(parameter.is_cuda for parameter in parameters_of(self._optimizer))

    def _labelled(self) -> Iterator[tuple[int, str, Tensor]]:
        for index, parameter in enumerate(parameters_of(self._optimizer)):
            yield index, self._names.get(id(parameter), f"#{index}"), parameter

    def parameters(self) -> list[tuple[str, Tensor]]:
        return [(label, p) for _, label, p in self._labelled() if is_replicated(p)]

    def read(self, parameter: Tensor) -> Capsule:
        return to_host_capsule(parameter)

    @torch.no_grad()
    def write(self, parameter: Tensor, values: Capsule) -> None:
        # Through .data, since a graph that the program has kept must stay usable.
        parameter.data.copy_(from_plain(from_dlpack(values), parameter.dtype, False))

    def count_step(self) -> None:
        try:
            super().count_step()
        finally:
            self._plan_check()
        if self.is_alone:
            return
        if self.steps == 1:  # At a join, only a state_dict() may be left of the model.
            remember_around(self._label, self._numbered())
        count = sum(len(group["params"]) for group in self._optimizer.param_groups)
        if not self._watch or is_due(self.steps) or count != self._count or self._watch.is_stale():
            self._count = count
            self._watched = [entry for entry in self._labelled() if is_replicated(entry[2])]
            self._watch = WriteWatch([parameter for _, _, parameter in self._watched])
        self._watch.note_step()

    def catch_up(self, steps: Mapping[int, int]) -> None:
        super().catch_up(steps)
        # Passes left over from an epoch stay local. Ranks have different numbers of them.
        self._policy.passes_run = 0
        self._plan_check()

    def unwritten(self) -> list[tuple[int, str, Tensor]]:
        same = set() if self._watch is None else set(map(id, self._watch.unwritten()))
        return [(index, label, p) for index, label, p in self._watched if id(p) in same]

    def _numbered(self) -> dict[str, Tensor]:
        return {f"#{index}": p for index, p in enumerate(parameters_of(self._optimizer))}

    def _given(self) -> dict[str, object]:
        """Returns what the program has given to `mirror` with the optimizer."""
        return dict(vars(self._optimizer).get(MIRRORED_OBJECTS, {}))

    def trained_parts(self) -> TrainedParts[object]:
        parts: dict[str, object] = {**self._numbered()}
        models = models_with(parameters_of(self._optimizer))
        for name, module in self._given().items():
            if isinstance(module, nn.Module):  # Its tensors may outlive it in a state_dict().
                parts |= {name: module, **dict(module.named_parameters(name))}
                models |= models_with(module.parameters())
        weak = {name: weak_reference(part) for name, part in parts.items()}
        copy = functools.partial(
            _copy_trained, models=models, label=self._label, has_stepped=self.steps > 0
        )
        return TrainedParts(weak, copy)

    def copy_from(self, root: int) -> None:
        parameters = self._numbered()
        remember_norms(self._key, parameters)  # The model may have changed.
        _copy_trained(parameters, root, self.ranks, {}, self._label, self.steps > 0)
        self._copy_rest(root)

    def _copy_rest(self, root: int) -> None:
        copy_optimizer(self._optimizer, root, self.ranks)
        copy_objects(self._given(), root, self.ranks)

    def mirror(self, root: int, module: nn.Module) -> None:
        """Copies the root's training state, and all of `module` that nothing trains."""
        trained = replicated(self._numbered().items())
        known = set(map(id, trained.values()))
        untrained = [
            *module.named_parameters(),
            *module.named_buffers(),
            *(pair for key, norm in norms_of(trained).items() for pair in norm.named_buffers(key)),
        ]
        frozen = {id(t): (name, t) for name, t in untrained if not t.requires_grad}
        rest = replicated(pair for key, pair in frozen.items() if key not in known)
        after_join(trained.values())
        copy_tensors(trained | rest, root, self.ranks)
        self._copy_rest(root)
        copy_extra_state(module, root, self.ranks)
