"""DistributedOptimizer's flat buckets. TEST_FLAT_BUCKETS runs the host's loops through them."""

import contextlib
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.common._gradients import buckets
from roundel.torch._optim import flat_buckets

SHAPE = (2, 3, 4, 5)
PER_BUCKET = 4


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_FLAT_BYTES", (PER_BUCKET * torch.empty(SHAPE).nbytes,))


def wrap(tensors):
    weights = [nn.Parameter(tensor) for tensor in tensors]
    return weights, hvd.DistributedOptimizer(torch.optim.SGD(weights, 1, foreach=False))


def zeros(gpu, count=3 * PER_BUCKET):
    return [torch.zeros(SHAPE).to(gpu) for _ in range(count)]


def factor(index, rank):
    return torch.arange(120.0).view(SHAPE) % 7 + index + 2 * rank


def mean_factor(index):
    return factor(index, 0) + hvd.size() - 1


def loss_of(weights):
    terms = (w * factor(i, hvd.rank()).to(w.device, w.dtype) for i, w in enumerate(weights))
    return sum(term.sum().float().cpu() for term in terms)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_step_copies_each_gradient_once_at_most(gpu, fake, without_host_waits, set_to_none):
    weights, optimizer = wrap(zeros(gpu))
    factors = [factor(index, hvd.rank()).to(gpu) for index in range(len(weights))]

    def backward():
        optimizer.zero_grad(set_to_none)
        torch.autograd.backward([w * f for w, f in zip(weights, factors, strict=True)], factors)
        optimizer.synchronize()

    for _ in range(4):  # The guard checks steps 1, 2, 4 and 8.
        backward()
        optimizer.step()
    before = fake.work_done()
    with without_host_waits():
        backward()
    launches, copied = (now - then for now, then in zip(fake.work_done(), before, strict=True))
    assert copied == (sum(weight.nbytes for weight in weights) if set_to_none else 0)
    assert 1 <= launches / (len(weights) / PER_BUCKET) <= 3


def test_a_bucket_starts_while_backward_runs(gpu, fake):
    weights, _ = wrap(zeros(gpu))
    value, copied = torch.ones(SHAPE).to(gpu), []
    for weight in weights:
        value = value + weight
    weights[0].register_hook(lambda _: copied.append(fake.work_done()[1]))
    before = fake.work_done()[1]
    value.backward(torch.ones(SHAPE).to(gpu))
    assert copied[0] - before >= 2 * PER_BUCKET * value.nbytes


def test_gradients_that_the_program_keeps_stay_as_they_were(gpu):
    weights, optimizer = wrap(zeros(gpu))
    kept = []
    for step in range(1, 4):
        optimizer.zero_grad()
        (step * loss_of(weights)).backward()
        kept.append(weights[1].grad.detach())
        optimizer.step()
    assert_close([grad.cpu() for grad in kept], [step * mean_factor(1) for step in (1, 2, 3)])


def test_dtypes_layouts_and_devices_in_one_bucket(gpu):
    first, second, third = zeros(gpu, 3)
    second = second.contiguous(memory_format=torch.channels_last)
    weights, optimizer = wrap([first, second, third.bfloat16(), torch.zeros(SHAPE)])
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(weights).backward()
        nn.utils.clip_grad_value_(weights, 5, foreach=False)
        optimizer.step()
    for index, weight in enumerate(weights):
        assert weight.grad.stride() == weight.stride()
        assert_close(weight.detach().float().cpu(), -5 * mean_factor(index).clamp(max=5))


def test_a_parameter_that_only_one_rank_uses_or_none(gpu):
    weights, _ = wrap(zeros(gpu, 2 * PER_BUCKET))
    loss_of(weights[: PER_BUCKET + 1 if hvd.rank() == 0 else 2]).backward()
    assert_close(weights[1].grad.cpu(), mean_factor(1))
    for index in (2, PER_BUCKET):
        assert_close(weights[index].grad.cpu(), factor(index, 0) / hvd.size())
    assert weights[-1].grad is None


def test_a_sparse_gradient_beside_dense_ones(gpu):
    weights, _ = wrap([*zeros(gpu, 2), torch.zeros(hvd.size(), 1).to(gpu)])
    row = nn.functional.embedding(torch.tensor([hvd.rank()]).to(gpu), weights[2], sparse=True)
    (loss_of(weights[:2]) + row.sum().cpu()).backward()
    assert_close(weights[1].grad.cpu(), mean_factor(1))
    assert_close(weights[2].grad.to_dense().cpu(), torch.full((hvd.size(), 1), 1 / hvd.size()))


@pytest.mark.parametrize("failing", range(4))
@pytest.mark.parametrize("has_unused", [False, True])
@pytest.mark.parametrize("clears_optimizer", [False, True])
def test_training_goes_on_after_a_bucket_found_no_memory(
    gpu, monkeypatch, failing, has_unused, clears_optimizer
):
    """The first bucket has two dtypes, so there are four buffers."""
    first, *others = zeros(gpu)
    weights, optimizer = wrap([first.double(), *others])
    used = weights[:-1] if has_unused else weights
    calls, copy_all = itertools.count(), flat_buckets.copy_all

    def copy_or_fail(*lists):
        if next(calls) == failing:
            raise torch.cuda.OutOfMemoryError
        copy_all(*lists)

    monkeypatch.setattr(flat_buckets, "copy_all", copy_or_fail)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        (3 * loss_of(used)).backward()
    (optimizer if clears_optimizer else nn.ParameterList(weights)).zero_grad()
    loss_of(used).backward()
    optimizer.step()
    for index, weight in enumerate(used):
        assert_close(weight.detach().float().cpu(), -mean_factor(index))


def test_no_reduction_outlives_a_pass_whose_last_bucket_found_no_memory(gpu, monkeypatch):
    weights, _ = wrap(zeros(gpu, PER_BUCKET + 2))
    pending, submit = weakref.WeakSet(), flat_buckets.submit

    def submit_one(*arguments):
        if pending:
            raise torch.cuda.OutOfMemoryError
        pending.add(arguments[-1])  # The handle owns this callback, and through it the buffer.
        return submit(*arguments)

    monkeypatch.setattr(flat_buckets, "submit", submit_one)
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        loss_of(weights[:-1]).backward()  # The incomplete bucket starts when backward ends.
        pytest.fail("the second bucket has started")
    gc.collect()
    assert not pending
    assert_close(weights[0].grad.cpu(), mean_factor(0))


def test_a_bucket_that_found_no_memory_on_one_rank_starts_later(gpu, monkeypatch):
    weights, optimizer = wrap(zeros(gpu))
    calls, copy_all = itertools.count(), flat_buckets.copy_all

    def copy_or_fail(*lists):
        if next(calls) == 0 and hvd.rank() == 0:
            raise torch.cuda.OutOfMemoryError
        copy_all(*lists)

    monkeypatch.setattr(flat_buckets, "copy_all", copy_or_fail)
    with contextlib.suppress(torch.cuda.OutOfMemoryError):
        (3 * loss_of(weights)).backward()
    optimizer.zero_grad()
    loss_of(weights).backward()
    for index, weight in enumerate(weights):
        assert_close(weight.grad.cpu(), mean_factor(index))


def test_ranks_with_different_layouts_are_refused(gpu, several_ranks):
    layout = torch.channels_last if hvd.rank() else torch.contiguous_format
    weights, _ = wrap([tensor.contiguous(memory_format=layout) for tensor in zeros(gpu, 2)])
    with pytest.raises(hvd.HorovodInternalError, match="#0 and 1 more"):
        loss_of(weights).backward()


def test_gradients_from_late_streams(real_gpu, delay):
    weights, optimizer = wrap(zeros(real_gpu))
    factors = [factor(index, hvd.rank()).to(real_gpu) for index in range(len(weights))]
    main, streams = torch.cuda.current_stream(), [torch.cuda.Stream() for _ in range(3)]
    for step in range(1, 4):
        optimizer.zero_grad()
        terms = []
        for index, weight in enumerate(weights):
            (stream := streams[index % 3]).wait_stream(main)
            with torch.cuda.stream(stream):
                product = weight * (step * factors[index])
                if index % 5 == 1:
                    product.register_hook(lambda _: delay())
                terms.append(product.sum())
            main.wait_stream(stream)
        sum(terms).backward()
        optimizer.step()
    for index, weight in enumerate(weights):
        assert_close(weight.detach().cpu(), -6 * mean_factor(index))


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(real_gpu, fused):
    def train(ranks, wrapper):
        weights = [nn.Parameter(tensor) for tensor in zeros(real_gpu)]
        optimizer = wrapper(torch.optim.AdamW(weights, 0.1, fused=fused))
        scaler = torch.amp.GradScaler(init_scale=4)
        for step in range(6):
            optimizer.zero_grad()
            terms = [
                (weight - factor(index, rank).to(real_gpu)).square().sum()
                * (torch.inf if (step, index, rank) == (2, 5, 0) else 1)
                for index, weight in enumerate(weights)
                for rank in ranks
            ]
            scaler.scale(sum(terms) / len(ranks)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(weights, 10)
            scaler.step(optimizer)
            scaler.update()
        return weights, scaler.get_scale()

    assert_close(
        train([hvd.rank()], hvd.DistributedOptimizer), train(range(hvd.size()), lambda o: o)
    )
