"""Buckets in registered memory, and outputs from PyTorch's allocator."""

import gc
import time
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel import _native
from roundel.torch._optim import registered_buffers

LENGTH = 1000


@pytest.fixture
def weights(gpu, several_ranks):
    if _native.registered_buffer(1, "float32", gpu.index) is None:
        pytest.skip("this GPU gets no registered memory")
    return [nn.Parameter(torch.zeros(LENGTH).to(gpu)) for _ in range(3)]


@pytest.fixture
def optimizer(weights):
    return hvd.DistributedOptimizer(torch.optim.SGD(weights, 1, foreach=False))


def backward(weights, value):
    """Makes gradients whose mean over the ranks is `value`."""
    own = torch.full((LENGTH,), value + hvd.rank() - (hvd.size() - 1) / 2).to(weights[0].device)
    torch.autograd.backward([weight * 1 for weight in weights], [own] * len(weights))


def check(tensor, value):
    assert_close(tensor.detach().cpu(), torch.full((LENGTH,), float(value)))


def is_registered(grad):
    return grad.untyped_storage().data_ptr() in registered_buffers._by_address


@pytest.mark.parametrize("set_to_none", [True, False])
def test_every_step_reuses_the_registered_memory(weights, optimizer, set_to_none):
    addresses = set()
    for step in range(1, 6):
        optimizer.zero_grad(set_to_none)
        backward(weights, step)
        assert is_registered(weights[0].grad)
        addresses.add(weights[0].grad.data_ptr())
        optimizer.step()
    assert len(addresses) == 1
    check(weights[2], -15)


def test_nccl_gets_registered_memory_only_while_all_ranks_have_it(weights, optimizer, fake):
    calls, kept = [], []
    for step in range(1, 5):
        before = fake.registered_calls()
        optimizer.zero_grad()
        backward(weights, step)
        optimizer.step()
        calls.append(fake.registered_calls() - before)
        if step == 1 and hvd.rank() == 1:
            kept.append(weights[0].grad)
        if step == 3 and kept:
            check(kept.pop(), 1)
    assert calls == [1, 0, 0, 1]
    check(weights[0], -10)


def test_a_gradient_may_go_to_any_collective_on_one_rank_alone(weights, optimizer):
    backward(weights, 2)
    grad = weights[0].grad if hvd.rank() == 0 else weights[0].grad.clone()
    check(hvd.allreduce_(grad), 2)
    check(hvd.broadcast(grad, 0), 2)
    check(hvd.allgather(grad)[-LENGTH:], 2)


def test_a_bucket_grows_when_more_parameters_are_used(weights, optimizer):
    for used in (1, 3, 2):
        optimizer.zero_grad()
        backward(weights[:used], 1)
        assert is_registered(weights[0].grad)
        optimizer.step()
    for weight, steps in zip(weights, (3, 2, 1), strict=True):
        check(weight, -steps)


def test_reuse_waits_for_a_stream_that_has_been_recorded(weights, optimizer, delay):
    backward(weights, 1)
    optimizer.step()
    side, copy = torch.cuda.Stream(), torch.zeros(LENGTH).to(weights[0].device)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        delay()
        copy.copy_(weights[1].grad)
        late = side.record_event()
    weights[1].grad.record_stream(side)
    optimizer.zero_grad()
    backward(weights, 2)
    check(weights[1].grad, 2)
    assert late.query()
    check(copy, 1)


def test_the_memory_is_freed_with_the_model(gpu, fake, several_ranks):
    def settled_allocations():
        gc.collect()
        time.sleep(0.5)  # The GPU's worker lets registered memory go when it next wakes.
        return fake.allocations()

    hvd.allreduce(torch.ones(1).to(gpu))
    before = settled_allocations()
    weights = [nn.Parameter(torch.zeros(LENGTH).to(gpu))]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1, foreach=False))
    backward(weights, 1)
    assert fake.allocations() > before
    del weights, optimizer
    assert settled_allocations() <= before


def test_nothing_is_freed_while_a_graph_is_captured(gpu, fake, several_ranks, monkeypatch):
    weights = [nn.Parameter(torch.zeros(LENGTH).to(gpu))]
    hvd.DistributedOptimizer(torch.optim.SGD(weights, 1, foreach=False))
    backward(weights, 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    (late := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    del weights
    gc.collect()
    assert registered_buffers._dropped
    assert not late.is_idle()


def test_a_new_engine_registers_the_buckets_again(weights, optimizer, fake):
    for _ in range(2):
        before = fake.registered_calls()
        optimizer.zero_grad()
        backward(weights, 1)
        optimizer.step()
        assert fake.registered_calls() == before + 1
        hvd.shutdown()
        hvd.init()


def test_a_forgotten_handle_does_not_keep_the_fusion_buffer(gpu, fake):
    handle = hvd.allreduce_async(torch.ones(LENGTH).to(gpu), op=hvd.Sum)
    hvd.barrier()
    before = fake.allocations()
    hvd.shutdown()
    after = fake.allocations()
    hvd.init()
    assert after < before
    check(hvd.synchronize(handle), hvd.size())


def test_another_allocator_gets_no_memory_that_is_not_its_own(weights, optimizer, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    backward(weights, 2)
    assert not is_registered(weights[0].grad)
    check(weights[0].grad, 2)


def test_compressed_buckets_take_ordinary_memory(weights):
    hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), compression=hvd.Compression.fp16)
    backward(weights, 2)
    assert not is_registered(weights[0].grad)
    check(weights[0].grad, 2)


def uneven_allgather(gpu):
    return hvd.allgather(torch.ones(LENGTH * hvd.rank()).to(gpu))


def uneven_alltoall(gpu):
    return hvd.alltoall(torch.ones(hvd.rank() * hvd.size()).to(gpu), [hvd.rank()] * hvd.size())[0]


@pytest.mark.parametrize("collective", [uneven_allgather, uneven_alltoall])
def test_an_output_is_the_tensor_that_pytorch_has_allocated(gpu, monkeypatch, collective):
    made, empty = [], torch.empty

    def noted_empty(*args, **kwargs):
        made.append(empty(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(torch, "empty", noted_empty)
    output = collective(gpu)
    assert [tensor.data_ptr() for tensor in made] == [output.data_ptr()]
    assert output.is_cuda
    assert output.cpu().eq(1).all()
    watched = weakref.ref(made.pop())
    del output
    assert watched() is None


def test_an_output_that_finds_no_memory_fails_on_that_rank_alone(gpu, monkeypatch):
    def full(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError

    own = torch.ones(1).to(gpu)
    if hvd.rank() == 0:
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", full)
            with pytest.raises(MemoryError, match="no memory for an output"):
                hvd.allgather(own)
    else:
        assert hvd.allgather(own).tolist() == [1] * hvd.size()
    assert hvd.allgather(own).tolist() == [1] * hvd.size()


def test_an_allgather_does_not_wait_for_later_work_in_its_stream(real_gpu):
    own = torch.ones(LENGTH, device=real_gpu)
    hvd.allgather(own)
    handle = hvd.allgather_async(own)
    torch.cuda._sleep(2_000_000_000)
    late = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert hvd.synchronize(handle).sum().item() == LENGTH * hvd.size()
    assert not late.query()
