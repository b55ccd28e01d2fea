"""PyTorch's objects as parts of a state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._elastic.snapshot import concatenated, from_bytes, to_pieces
from roundel.common._elastic.state import Restorable, first_difference
from roundel.common._types import StateDict
from roundel.torch._compat import NormBase, uncompiled
from roundel.torch._mirroring.optimizer_state import parameters_of
from roundel.torch._optim.optimizer_hooks import GradientHooks
from roundel.torch.elastic._sampler import ElasticSampler
from roundel.torch.elastic._tensors import reduce


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return type(value).__name__
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"


class Stateful:
    """Anything with a state_dict, such as a scheduler."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def _outline(self) -> dict[str, object]:
        return {}

    def capture(self) -> StateDict:
        return {"outline": self._outline(), "state": self._value.state_dict()}

    def mismatch(self, saved: StateDict) -> str:
        return first_difference(self._outline(), saved["outline"])

    def apply(self, saved: StateDict) -> None:
        self._value.load_state_dict(saved["state"])


class _Sampler(Stateful):
    def _outline(self) -> dict[str, object]:
        sampler = self._value
        seed = sampler.seed if sampler.shuffle else "unused"
        return {"the number of samples": len(sampler.dataset), "the seed": seed}


class _Module(Stateful):
    def __init__(self, module: Any) -> None:
        super().__init__(uncompiled(module))

    def capture(self) -> StateDict:
        state = self._value.state_dict()
        # A lazy layer has nothing to save before its first call.
        for key in [key for key, value in state.items() if nn.parameter.is_lazy(value)]:
            del state[key]
        return {"state": state}

    def mismatch(self, saved: StateDict) -> str:
        ours, theirs = self._value.state_dict(), saved["state"]
        lazy = {key for key, value in ours.items() if nn.parameter.is_lazy(value)}
        return first_difference(
            *(
                {repr(k): _describe(v) for k, v in s.items() if k not in lazy}
                for s in (ours, theirs)
            )
        )

    def apply(self, saved: StateDict) -> None:
        self._value.load_state_dict(saved["state"], strict=False)


class _Optimizer(Stateful):
    def _outline(self) -> dict[str, object]:
        sizes = [len(group["params"]) for group in self._value.param_groups]
        return {"the class": type(self._value).__name__, "the list of its groups' sizes": sizes}

    def apply(self, saved: StateDict) -> None:
        super().apply(saved)
        # load_state_dict has cast the state to the parameters' dtypes. Undo that.
        for index, parameter in enumerate(parameters_of(self._value)):
            state = self._value.state.get(parameter, {})
            for key, value in saved["state"].get("state", {}).get(index, {}).items():
                if isinstance(value, Tensor) and key in state and state[key].dtype != value.dtype:
                    state[key] = value.to(state[key].device)


class TrainedTensor:
    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter

    def capture(self) -> Tensor:
        return self._parameter.detach()

    def mismatch(self, saved: Tensor) -> str:
        return first_difference({"it": _describe(self._parameter)}, {"it": _describe(saved)})

    @torch.no_grad()
    def apply(self, saved: Tensor) -> None:
        self._parameter.copy_(saved)


class UnappliedGradients:
    """The reduced gradients that backward has accumulated since the optimizer's last step."""

    def __init__(self, hooks: GradientHooks) -> None:
        self._policy, self._tracked = hooks.policy, list(hooks.tracked.values())

    def capture(self) -> StateDict | None:
        if not self._policy.passes_run or self._policy.has_local_passes:
            return None
        gradients = [parameter.grad for parameter, _ in self._tracked]
        return {"passes": self._policy.passes_run, "gradients": gradients}

    def mismatch(self, saved: StateDict) -> str:
        return ""

    def apply(self, saved: StateDict | None) -> None:
        if saved is None:
            return
        self._policy.passes_run, self._policy.has_local_passes = saved["passes"], False
        for (parameter, gradient), grad in zip(self._tracked, saved["gradients"], strict=True):
            parameter.grad = None if grad is None else grad.to(parameter.device)
            gradient.mark_reduced(parameter.grad)


class BatchStatistics:
    """The running statistics of normalisation layers, which each rank saves for itself."""

    def __init__(self, values: Iterable[object]) -> None:
        self._models = [value for value in values if isinstance(value, nn.Module)]

    def _buffers(self) -> list[Tensor]:
        norms = [m for model in self._models for m in model.modules() if isinstance(m, NormBase)]
        return [b for norm in norms for b in norm.buffers() if not nn.parameter.is_lazy(b)]

    def capture(self) -> bytearray:
        return concatenated(to_pieces(self._buffers(), {Tensor: reduce}))

    def apply(self, saved: bytearray) -> None:
        buffers, values = self._buffers(), from_bytes(saved)
        # The counts differ if a lazy layer has been initialised since.
        for buffer, value in (
            zip(buffers, values, strict=True) if len(buffers) == len(values) else ()
        ):
            buffer.copy_(value)


class HandlerPart:
    """An object with a program's `StateHandler`. The handler's attributes are what is committed."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler

    def capture(self) -> StateDict:
        self._handler.save()
        own = self._handler.value
        return {name: value for name, value in vars(self._handler).items() if value is not own}

    def mismatch(self, saved: StateDict) -> str:
        return ""

    def apply(self, saved: StateDict) -> None:
        vars(self._handler).update(saved)
        self._handler.restore()


def part_for(value: object) -> Restorable | None:
    if isinstance(value, Tensor):
        is_trained = isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf)
        return TrainedTensor(value) if is_trained else None
    for kind, part in ((nn.Module, _Module), (Optimizer, _Optimizer), (ElasticSampler, _Sampler)):
        if isinstance(value, kind):
            return part(value)
    is_stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return Stateful(value) if is_stateful else None
