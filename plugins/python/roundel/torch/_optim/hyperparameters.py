"""The numbers that steer an optimizer's step, which must be the same on all ranks."""

import numbers
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

from roundel.common._mirroring.hyperparameters import digest, reconcile
from roundel.common._process_sets import Ranks
from roundel.torch._compat import loss_scale_of

# Apart from the first, these choose a kernel, and change no result.
_NOT_COMPARED = frozenset({"params", "foreach", "fused", "capturable"})

_Place = tuple[int, str, int | None]
"""A group's number, a key of it, and a position in its value if that is a tuple."""


def _name_of(place: _Place) -> str:
    number, key, position = place
    return f"{key!r}{'' if position is None else [position]} of parameter group {number}"


class Hyperparameters:
    """An optimizer's hyperparameters just before one step."""

    def __init__(self, optimizer: Optimizer, scaler: object, step: int, reads_gpu: bool) -> None:
        self._groups, self._step, self._reads_gpu = optimizer.param_groups, step, reads_gpu
        self._values = dict(self._numbers())
        self._others = {"the number of steps taken": float(step - 1)}
        if (scale := self._number(loss_scale_of(scaler))) is not None:
            self._others["the loss scale"] = scale
        self.digest = digest([*self._values.values(), *self._others.values()])

    def reconcile(self, ranks: Ranks) -> None:
        """Compares the values, and repairs rounding or raises.

        All ranks call it once their digests have differed.
        """
        named = {_name_of(place): value for place, value in self._values.items()}
        repaired = reconcile(named | self._others, ranks, self._step)
        for place in self._values:
            if (value := repaired.get(_name_of(place))) is not None:
                self._assign(place, value)

    def _number(self, value: object) -> float | None:
        if isinstance(value, float | int | numbers.Real):
            return float(value)
        if isinstance(value, Tensor) and value.numel() == 1:
            return float(value.detach()) if self._reads_gpu or not value.is_cuda else None
        return None

    def _numbers(self) -> Iterator[tuple[_Place, float]]:
        for index, group in enumerate(self._groups):
            for key, value in group.items():
                if value is None or key in _NOT_COMPARED:
                    continue
                parts = enumerate(value) if isinstance(value, tuple) else [(None, value)]
                for position, part in parts:
                    if (number := self._number(part)) is not None:
                        yield (index, key, position), number

    def _assign(self, place: _Place, value: float) -> None:
        index, key, position = place
        group = self._groups[index]
        own = group[key] if position is None else group[key][position]
        if isinstance(own, Tensor):
            own.detach().fill_(value)
        elif position is None:
            group[key] = type(own)(value)
        else:
            group[key] = (*group[key][:position], value, *group[key][position + 1 :])
