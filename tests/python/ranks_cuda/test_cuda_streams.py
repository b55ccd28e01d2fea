"""A missing wait or an early free shows only if a stream is late and its memory is reused."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import roundel.torch as hvd

LENGTH = 3000


def late_values(gpu, delay):
    """A tensor that holds rubbish until the current stream has woken up."""
    values = torch.full((hvd.size() * LENGTH,), float("nan"), device=gpu)
    delay()
    return values.fill_(1.0 + hvd.rank())


def scribble(gpu):
    """Takes the blocks that the current stream's allocator holds free, and overwrites them."""
    for length in (LENGTH, hvd.size() * LENGTH, hvd.size() ** 2 * LENGTH):
        [torch.empty(length, device=gpu).fill_(-1) for _ in range(8)]


def by_rank(length):
    return torch.arange(1.0, hvd.size() + 1).repeat_interleave(length)


def total(length):
    return torch.full((length,), hvd.size() * (hvd.size() + 1) / 2)


COLLECTIVES = {
    "allreduce": (lambda x: hvd.allreduce_async(x, op=hvd.Sum), lambda n: total(n * LENGTH)),
    "in place": (lambda x: hvd.allreduce_async_(x, op=hvd.Sum), lambda n: total(n * LENGTH)),
    "broadcast": (lambda x: hvd.broadcast_async(x, 0), lambda n: torch.ones(n * LENGTH)),
    "allgather": (hvd.allgather_async, lambda n: by_rank(n * LENGTH)),
    "uneven allgather": (
        lambda x: hvd.allgather_async(x[: 1 + hvd.rank()]),
        lambda n: by_rank(1).repeat_interleave(by_rank(1).long()),
    ),
    "alltoall": (hvd.alltoall_async, lambda n: by_rank(LENGTH)),
    "reducescatter": (lambda x: hvd.reducescatter_async(x, op=hvd.Sum), lambda n: total(LENGTH)),
}


@pytest.mark.parametrize("kind", COLLECTIVES)
@pytest.mark.parametrize("same_stream", [True, False])
def test_a_late_producer_whose_memory_is_reused(gpu, delay, kind, same_stream):
    start, expected = COLLECTIVES[kind]
    hvd.synchronize(start(late_values(gpu, lambda: None)))  # The first call waits for the GPU.
    producer = torch.cuda.Stream()
    consumer = producer if same_stream else torch.cuda.Stream()
    with torch.cuda.stream(producer):
        handle = start(late_values(gpu, delay if hvd.rank() == 0 else lambda: None))
        scribble(gpu)
    with torch.cuda.stream(consumer):
        result = hvd.synchronize(handle)
        result = result[0] if kind == "alltoall" else result
        delay()
        copy = result.clone()
    del result
    with torch.cuda.stream(producer):
        scribble(gpu)
    with torch.cuda.stream(consumer):
        assert_close(copy.cpu(), expected(hvd.size()))


def test_the_stand_in_notices_an_input_that_is_freed_early(gpu, fake):
    hvd.allreduce(torch.ones(1).to(gpu))
    values = torch.ones(4).to(gpu)
    fake._exported.add(values.untyped_storage())
    memory = (ctypes.c_float * 4).from_address(values.data_ptr())
    unowned = fake._placed(torch.frombuffer(memory, dtype=torch.float32))
    del values
    scribble(gpu)
    assert hvd.allreduce(unowned).isnan().all()


def test_a_future_orders_the_stream_that_waits(real_gpu, delay, group):
    with torch.cuda.stream(torch.cuda.Stream()):
        future = dist.all_reduce(late_values(real_gpu, delay), async_op=True).get_future()
        scribble(real_gpu)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_close(future.wait()[0].cpu(), total(hvd.size() * LENGTH))


def test_a_barrier_waits_for_the_gpu(real_gpu, delay, group):
    dist.all_reduce(torch.ones(1, device=real_gpu))
    delay()
    event = torch.cuda.current_stream().record_event()
    dist.barrier()
    assert event.query()


def test_collectives_beside_those_of_an_nccl_group(real_gpu, group, several_ranks):
    theirs, values = dist.new_group(backend="nccl"), torch.ones(2, device=real_gpu)
    dist.all_reduce(values, group=theirs)
    assert hvd.allreduce(values, op=hvd.Sum).tolist() == [hvd.size() ** 2] * 2
    handle = hvd.allreduce_async(values.clone())
    dist.all_reduce(values, group=theirs)
    with pytest.raises(RuntimeError, match=r'init_process_group\("roundel"\)'):
        hvd.synchronize(handle)
