"""Tells at the job's end which parameters the program has written since the last step."""

import collections
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from roundel.torch._compat import write_count

_EXCERPT_LENGTH = 8


def _samples_of(parameter: Tensor) -> list[Tensor]:
    """Returns views of a few elements: at the start, and for a matrix also in the middle."""
    length, first = min(parameter.numel(), _EXCERPT_LENGTH), int(parameter.storage_offset())
    starts = (first, first + (parameter.numel() - length) // 2)
    return [
        parameter.detach().as_strided((length,), (1,), start)
        for start in starts[: parameter.dim() or 1]
    ]


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    """Compares bytes and not numbers, so that a NaN equals its copy."""
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


class _ParameterSamples:
    """A few elements of each parameter.

    All have one device and dtype, so one kernel copies them.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._by_parameter = list(map(_samples_of, parameters))
        self._samples = [sample for own in self._by_parameter for sample in own]
        self._addresses = [parameter.data_ptr() for parameter in parameters]

    def is_stale(self) -> bool:
        return [parameter.data_ptr() for parameter in self._parameters] != self._addresses

    def note_step(self) -> None:
        self._versions = [write_count(parameter) for parameter in self._parameters]
        self._copy = torch.cat(self._samples)

    def unwritten(self) -> Iterator[Tensor]:
        copies = iter(self._copy.split([len(sample) for sample in self._samples]))
        for index, parameter in enumerate(self._parameters):
            are_equal = [_have_same_bits(own, next(copies)) for own in self._by_parameter[index]]
            if (
                write_count(parameter) == self._versions[index]
                and parameter.data_ptr() == self._addresses[index]
                and all(are_equal)
            ):
                yield parameter


class WriteWatch:
    """Notes each parameter's version after a step, and a few elements for writes through
    `.data`."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        by_kind = collections.defaultdict(list)
        for parameter in parameters:
            by_kind[parameter.device, parameter.dtype].append(parameter)
        self._groups = list(map(_ParameterSamples, by_kind.values()))

    def is_stale(self) -> bool:
        """Whether a parameter has other memory now, as after a cast."""
        return any(group.is_stale() for group in self._groups)

    def note_step(self) -> None:
        for group in self._groups:
            group.note_step()

    def unwritten(self) -> list[Tensor]:
        """Returns the parameters that are as the last `note_step` left them."""
        return [parameter for group in self._groups for parameter in group.unwritten()]
