"""A gradient is reduced once, and before anything clips or unscales it."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import roundel.torch as hvd
from loops import STEPS, compare, sgd
from roundel.torch._optim import frozen
from roundel.torch._optim.versions import stored

CHANGES = {
    "in place": lambda weight: weight.grad.mul_(0.5),
    "replaced": lambda weight: setattr(weight, "grad", weight.grad * 0.5),
    "through data": lambda weight: stored(weight.grad).data.mul_(0.5),
}


def bytes_sent():
    return sum(totals["bytes"] for totals in hvd.stats()["collectives"].values())


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    ("op", "sparse"),
    [(op, False) for op in ("Average", "Sum", "Min", "Max", "Product")]
    + [("Average", True), ("Sum", True)],
)
def test_scaling_a_reduced_gradient_leaves_it_reduced(op, sparse, change, monkeypatch):
    # That check sends a checksum for each tensor that earlier tests have left on the heap.
    monkeypatch.setattr(frozen, "_is_due", lambda _: False)
    table = nn.Embedding.from_pretrained(torch.zeros(2, 1000), freeze=False, sparse=sparse)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(table.parameters(), 1), op=getattr(hvd, op)
    )
    each = torch.arange(hvd.size()) + 2.0
    total = {"Average": each.mean, "Sum": each.sum, "Min": each.min, "Max": each.max}.get(
        op, each.prod
    )()
    for step in range(1, 4):
        optimizer.zero_grad()
        (table(torch.tensor([1])).sum() * each[hvd.rank()]).backward()
        change(table.weight)
        before = bytes_sent()
        optimizer.step()
        assert bytes_sent() - before < 1000
        assert table.weight[1].unique() == -0.5 * total * step


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_assigned_gradients_are_reduced_before_they_are_clipped(op, clip):
    def loop(run):
        parameters = list(run.model.last.parameters())
        optimizer = run.wrap(sgd(parameters), op=op)
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for step in range(STEPS):
            gradients = torch.autograd.grad(run.loss(step) * scale, parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            clip(parameters, 0.1)
            optimizer.step()

    compare(loop)


def test_under_sum_gradients_written_through_data_are_new():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    weight.grad = torch.zeros(1)
    for _ in range(7):
        weight.grad.data.fill_(1)
        optimizer.step()
    assert weight == -7 * hvd.size()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="it scales only on GPUs")
def test_a_scaler_after_local_passes_sees_the_totals():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        scaler = torch.amp.GradScaler("cpu")
        for step in range(STEPS):
            optimizer.zero_grad()
            overflow = run.loss(step, lambda x: run.model(x) * torch.inf, 0) if step == 2 else 0
            with optimizer.no_sync() if run.distributed else contextlib.nullcontext():
                scaler.scale(run.loss(step) + overflow).backward()
            scaler.unscale_(optimizer)
            clip_grad_norm_(run.model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()

    compare(loop)


@pytest.mark.usefixtures("several_ranks")
def test_a_norm_that_takes_in_local_gradients_is_an_error():
    shared, local = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([shared], 1))
    (shared + local * hvd.rank()).sum().backward()
    clip_grad_norm_([shared, local], 0.1)
    with pytest.raises(hvd.HorovodInternalError, match="Clip only the optimizer's parameters"):
        optimizer.step()


@pytest.mark.usefixtures("several_ranks")
def test_a_ranks_own_term_that_is_clipped_before_it_is_averaged_is_an_error():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()
    weight.grad[0] += hvd.rank()
    clip_grad_norm_([weight], 0.1)
    with pytest.raises(hvd.HorovodInternalError, match=r"synchronize\(\) between adding"):
        optimizer.step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_written_through_data_are_reduced_before_they_are_clipped(op):
    def loop(run):
        parameters = list(run.model.last.parameters())
        optimizer = run.wrap(sgd(parameters), op=op)
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        for step in range(STEPS):
            gradients = torch.autograd.grad(run.loss(step) * scale, parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad.data.copy_(gradient)
            clip_grad_norm_(parameters, 0.1)
            optimizer.step()

    compare(loop)


@pytest.mark.parametrize("passes", [1, 2])
def test_clipping_after_local_passes_clips_the_total(passes):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()), backward_passes_per_step=3)
        for step in range(STEPS):
            optimizer.zero_grad()
            for _ in range(passes):
                run.loss(step).backward()
            clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

    compare(loop)


def test_one_rank_may_look_at_the_norm_after_a_step():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()
    optimizer.step()
    if hvd.rank() == 0:
        assert clip_grad_norm_([weight], torch.inf) == 1
    hvd.barrier()


def total_from_backward(weight):
    weight.sum().backward()
    return weight.grad


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize(
    ("total_of", "own_term"),
    [
        (total_from_backward, 0),
        (total_from_backward, 1),
        (lambda _: torch.compile(hvd.allreduce, backend="eager")(torch.ones(4), op=hvd.Sum), 0),
        (lambda _: hvd.allgather(torch.ones(1, 4)).sum(0), 1),
        (lambda _: sum(each["g"] for each in hvd.allgather_object({"g": torch.ones(4)})), 1),
        (lambda _: hvd.allreduce(torch.ones(9), op=hvd.Sum)[2:6], 1),
        (lambda _: hvd.allreduce(torch.ones(4), op=hvd.Sum), 1),
        (lambda _: hvd.allreduce_(torch.ones(4), op=hvd.Sum), 0),
        (lambda weight: hvd.allreduce(weight + 1, op=hvd.Sum).detach(), 0),
        (lambda _: hvd.allreduce(torch.ones(9), op=hvd.Sum)[2:6], 0),
        (lambda _: torch.cat(hvd.grouped_allreduce(torch.ones(4).split(2), op=hvd.Sum)), 0),
        (lambda _: torch.cat([hvd.allreduce(torch.ones(2), op=hvd.Sum) for _ in range(2)]), 1),
    ],
)
def test_an_assigned_gradient_that_may_be_a_sum_is_an_error(total_of, own_term):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    total = total_of(weight)
    optimizer.zero_grad()
    weight.grad = total * 0.5 + own_term * hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="would count twice"):
        optimizer.step()


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize(
    "change", [lambda g, total: g.add_(total), lambda g, _: hvd.allreduce_(g.data, op=hvd.Sum)]
)
def test_a_result_of_autograd_that_has_taken_in_a_total_is_an_error(change):
    weight = nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    total = total_from_backward(weight)
    optimizer.zero_grad()
    [weight.grad] = torch.autograd.grad(weight @ torch.full([4], 1.0 + hvd.rank()), [weight])
    change(weight.grad, total)
    with pytest.raises(hvd.HorovodInternalError, match="would count twice"):
        optimizer.step()


@pytest.mark.usefixtures("several_ranks")
def test_a_sum_of_one_small_gradient_is_an_error():
    body, head = nn.Parameter(torch.zeros(9)), nn.Parameter(torch.zeros(2))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([body, head], 1), op=hvd.Sum)
    head.grad = hvd.allreduce(torch.ones(2), op=hvd.Sum) + hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="would count twice"):
        optimizer.step()


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("sizes", [(20, 21), (1,)], ids=["two small ones", "one from autograd"])
def test_a_sum_of_some_gradients_is_an_error(sizes):
    body, *heads = (nn.Parameter(torch.zeros(size)) for size in (99, *sizes))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([body, *heads], 1), op=hvd.Sum)
    own = torch.autograd.grad(torch.cat(heads).sum(), heads)
    totals = hvd.allreduce(torch.cat(own) if own[1:] else own[0], op=hvd.Sum)
    for head, total in zip(heads, totals.split(sizes), strict=True):
        head.grad = total + hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="would count twice"):
        optimizer.step()


def test_equal_assigned_gradients_are_summed_beside_metrics_in_every_step():
    weights = [nn.Parameter(torch.zeros(size)) for size in (1, 5)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), op=hvd.Sum)
    for _ in range(3):
        hvd.allreduce(torch.ones(2))
        for weight in weights:
            hvd.allreduce(torch.ones(1))
            weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert torch.cat(weights).tolist() == [-3 * hvd.size()] * 6


def test_equal_results_of_autograd_are_summed_beside_metrics():
    weight = nn.Parameter(torch.zeros(4))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    hvd.allreduce(torch.ones(3))
    [weight.grad] = torch.autograd.grad(weight.sum(), [weight])
    optimizer.step()
    assert weight.tolist() == [-hvd.size()] * 4


@pytest.mark.parametrize(("metrics", "change"), [(3, torch.clone), (9, lambda g: g)])
def test_assigned_gradients_are_summed_beside_allreduced_metrics(metrics, change):
    weights = [nn.Parameter(torch.zeros(size)) for size in (1, 4)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 1), op=hvd.Sum)
    for size in (1, metrics):
        hvd.allreduce(torch.ones(size))
    own = torch.autograd.grad(torch.cat(weights).sum() * (hvd.rank() + 1), weights)
    for weight, gradient in zip(weights, own, strict=True):
        weight.grad = change(gradient)
    optimizer.step()
    assert torch.cat(weights).tolist() == [-hvd.size() * (hvd.size() + 1) / 2] * 5
