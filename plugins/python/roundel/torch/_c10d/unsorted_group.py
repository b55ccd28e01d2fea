"""A group whose ranks do not ascend, as a permuted device mesh has them.

The engine orders a group's ranks by their numbers in the job. So each collective that has a part
for each rank reorders those parts.
"""

# mypy: disable-error-code="override, assignment"

import torch
from torch import Tensor

from roundel.torch._c10d.process_group import ProcessGroupRoundel, Reducing
from roundel.torch._c10d.work import Work


class UnsortedGroup(ProcessGroupRoundel):
    def _in_job_order(self, parts: list[Tensor]) -> list[Tensor]:
        return [parts[self._given_ranks.index(rank)] for rank in self._ranks]

    def _rows_for_each(self, tensor: Tensor, splits: list[int] | None = None) -> list[Tensor]:
        if not splits and len(tensor) % self.size():
            raise ValueError(f"{len(tensor)} rows cannot be split evenly among {self.size()} ranks")
        return list(tensor.detach().split(splits or [len(tensor) // self.size()] * self.size()))

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None
    ) -> Work:
        work = super().allgather(list(map(self._in_job_order, outputs)), inputs)
        return work.giving([tensor for parts in outputs for tensor in parts])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None
    ) -> Work:
        parts = [self._rows_for_each(o.view(-1) if o.is_contiguous() else o) for o in outputs]
        return self.allgather(parts, inputs).giving(outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Reducing = None
    ) -> Work:
        parts = [self._in_job_order(self._rows_for_each(each.reshape(-1))) for each in inputs]
        return super().reduce_scatter_single_coalesced(outputs, list(map(torch.cat, parts)), opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> Work:
        work = super().alltoall(self._in_job_order(outputs), self._in_job_order(inputs))
        return work.giving(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: object = None,
    ) -> Work:
        outputs = self._rows_for_each(output, output_splits)
        return self.alltoall(outputs, self._rows_for_each(input, input_splits)).giving([output])

    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
