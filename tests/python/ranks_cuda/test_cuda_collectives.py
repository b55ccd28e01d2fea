import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import roundel.torch as hvd


def of_rank(rank, dtype=torch.float32):
    return (torch.arange(6.0 * hvd.size()).view(-1, 3) % 5 + rank).to(dtype)


def of_all(dtype=torch.float32):
    return torch.stack([of_rank(rank, dtype) for rank in range(hvd.size())])


def check(result, expected):
    assert result.is_cuda
    assert_close(result.detach().cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.int64])
def test_every_collective(gpu, dtype):
    own, every = of_rank(hvd.rank(), dtype).to(gpu), of_all(dtype)
    mine = slice(2 * hvd.rank(), 2 * hvd.rank() + 2)
    check(hvd.allreduce(own, op=hvd.Sum), every.sum(0, dtype=dtype))
    check(hvd.allreduce(own.t(), op=hvd.Max), every[-1].t())
    check(hvd.broadcast(own, hvd.size() - 1), every[-1])
    check(hvd.allgather(own), every.flatten(0, 1))
    check(hvd.alltoall(own), every[:, mine].flatten(0, 1))
    check(hvd.reducescatter(own, op=hvd.Sum), every.sum(0, dtype=dtype)[mine])
    hvd.allreduce_(own[:, 1], op=hvd.Min)
    check(own[:, 1], every[0, :, 1])


def test_calls_in_place_on_whole_tensors(gpu, delay):
    """In host memory, these take the short path."""
    summed, copied = (of_rank(hvd.rank()).to(gpu) for _ in range(2))
    delay()
    check(hvd.allreduce_(summed.mul_(2), op=hvd.Sum), 2 * of_all().sum(0))
    delay()
    check(hvd.broadcast_(copied.mul_(2), 0), 2 * of_rank(0))


def test_the_stream_that_waits_gets_the_result(gpu):
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(producer):
        handle = hvd.allreduce_async(of_rank(hvd.rank()).to(gpu) * 2, op=hvd.Sum)
    with torch.cuda.stream(consumer):
        check(hvd.synchronize(handle) + 0, 2 * of_all().sum(0))


def test_the_allocator_learns_of_the_stream_that_waits(gpu, monkeypatch):
    told = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: told.append(stream))
    handle = hvd.allreduce_async(of_rank(hvd.rank()).to(gpu))
    with torch.cuda.stream(consumer := torch.cuda.Stream()):
        hvd.synchronize(handle)
    assert consumer in told


def test_gradients_of_collectives(gpu):
    own = of_rank(hvd.rank()).to(gpu).requires_grad_()
    (hvd.allgather(own).sum() + hvd.broadcast(own, 0).sum() + hvd.allreduce(own).sum()).backward()
    check(own.grad, torch.full(own.shape, hvd.size() * (1.0 + (hvd.rank() == 0)) + 1))


def test_sparse_tensors(gpu):
    own = of_rank(hvd.rank()).to_sparse(1).to(gpu)
    check(hvd.sparse_allreduce_async(own, op=hvd.Sum)().to_dense(), of_all().sum(0))


def test_ranks_on_different_kinds_of_device(gpu, several_ranks):
    with pytest.raises(hvd.HorovodInternalError, match="device is cpu on rank 0 but cuda on"):
        hvd.allreduce(torch.ones(2).to(gpu if hvd.rank() else "cpu"))


def test_torch_distributed(gpu, group):
    own, every = of_rank(hvd.rank()).to(gpu), of_all()
    parts = [torch.empty_like(own) for _ in every]
    dist.all_gather(parts, own)
    check(torch.stack(parts), every)
    work = dist.all_reduce(own, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        check(own + 0, every.sum(0))


@pytest.mark.parametrize("any_source", [False, True])
def test_a_message_into_a_larger_buffer(gpu, group, several_ranks, any_source):
    before, buffer = (hvd.rank() - 1) % hvd.size(), torch.zeros(2 * hvd.size() + 1, 3).to(gpu)
    work = dist.isend(of_rank(hvd.rank()).to(gpu), (hvd.rank() + 1) % hvd.size())
    assert dist.recv(buffer, None if any_source else before) == before
    work.wait()
    check(buffer, torch.cat([of_rank(before), torch.zeros(1, 3)]))


def test_distributed_data_parallel(real_gpu, group):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(real_gpu))
    model(of_rank(hvd.rank()).to(real_gpu)).sum().backward()
    check(model.module.weight.grad[0], of_all().sum(1).mean(0))


def test_compiled(real_gpu):
    function = torch.compile(
        lambda x: hvd.allreduce(x * 2) + 1, fullgraph=True, backend="aot_eager"
    )
    check(function(of_rank(hvd.rank()).to(real_gpu)), 2 * of_all().mean(0) + 1)
