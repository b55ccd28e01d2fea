"""Times a small `all_reduce` of torch.distributed, beside a back end that does nothing.

usage: roundelrun -np 2 python backend_calls.py

The other back end shows what PyTorch itself spends on a call. The two take turns.
"""

# mypy: disable-error-code="override"

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import reporting

TURNS = 101
CALLS = 200


class Done(dist.Work):
    def wait(self, timeout: object = None) -> bool:
        return True


class Nothing(dist.ProcessGroup):
    def allreduce(self, tensors: object, opts: dist.AllreduceOptions) -> Done | None:
        return Done() if opts.asyncOp else None

    def getBackendName(self) -> str:
        return "nothing"


def blocking(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def with_a_work(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work is not None
    work.wait()


def microseconds(call: Callable[..., None], group: object) -> float:
    tensor = torch.zeros(1)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        call(tensor, group)
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    dist.init_process_group("roundel")
    groups = dist.group.WORLD, Nothing(dist.get_rank(), dist.get_world_size())
    rows = []
    for name, call in (("Blocking", blocking), ("With a work", with_a_work)):
        turns = [[microseconds(call, group) for group in groups] for _ in range(TURNS)]
        columns = [*map(list, zip(*turns)), [ours - idle for ours, idle in turns]]
        rows.append([name, *(reporting.with_spread(statistics.median(c), c) for c in columns)])
    if dist.get_rank() == 0:
        reporting.print_table(["Call, µs", "distributed", "nothing", "More by"], rows)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
