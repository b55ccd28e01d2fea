"""Finds a write through `.data` on some ranks only, which `shard_state` would overwrite in part.

PyTorch does not count such a write, and a checksum would copy the parameters to the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from roundel import _native
from roundel.common._mirroring.verification import verify
from roundel.common._process_sets import Ranks, members_of
from roundel.torch._compat import norms_in_float64

# About 1e-9 of a norm. Cards of different kinds may add in different orders.
_TOLERANCE_IN_LAST_PLACES = 1 << 22


def _as_floats(parameter: Tensor) -> Tensor:
    if parameter.is_floating_point() and parameter.element_size() > 1:
        return parameter
    # The optimizer may list frozen integers and 8-bit floats, which have no norm.
    return torch.view_as_real(parameter) if parameter.is_complex() else parameter.float()


class GpuNorms:
    """The parameters' norms before an update. The host reads them while the GPU updates."""

    @torch.no_grad()
    def __init__(self, parameters: Sequence[tuple[str, Tensor]]) -> None:
        self._names = [name for name, _ in parameters]
        norms = torch.stack(norms_in_float64([_as_floats(p) for _, p in parameters]))
        self._bits = norms.to("cpu", non_blocking=True).view(torch.int64)
        self._arrival = torch.cuda.current_stream(norms.device).record_event()

    def verify(self, ranks: Ranks, step: int) -> None:
        """Raises on all ranks if a norm differs between them."""
        self._arrival.synchronize()
        # A norm's bits grow with it. Only a NaN can have a sign.
        own = [bits % (1 << 63) for bits in self._bits.tolist()]
        extremes = _native.maxima(own + [-bits for bits in own], "roundel.norms", members_of(ranks))
        differing = {
            name: own[index]
            for index, name in enumerate(self._names)
            if extremes[index] + extremes[len(own) + index] > _TOLERANCE_IN_LAST_PLACES
        }
        if differing:
            verify(differing, ranks, f" before step {step}, by a write on some ranks only")
