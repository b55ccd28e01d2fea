"""Gradients through collectives."""

import pytest
import torch
from numpy.testing import assert_allclose

import roundel.torch as hvd
import true_gradients
from roundel.common._horovod import with_horovod_factors


def gradient_of(call, x, weights):
    x = torch.tensor(x, requires_grad=True)
    (call(x) @ torch.tensor(weights)).backward()
    return x.grad


@pytest.mark.parametrize(("kind", "op"), true_gradients.CASES)
def test_they_are_those_of_one_process(kind, op):
    call, x, weights, expected = true_gradients.case(hvd, kind, op)
    assert_allclose(gradient_of(call, x, weights), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "op", "power"),
    [
        ("allgather", None, -1),
        ("broadcast", None, -1),
        ("reducescatter", "Sum", 1),
        ("reducescatter", "Average", 1),
        ("allreduce", "Sum", 0),
    ],
)
def test_horovods_modules_keep_its_factors(kind, op, power):
    call, x, weights, true = true_gradients.case(with_horovod_factors(hvd), kind, op)
    assert_allclose(gradient_of(call, x, weights), true * hvd.size() ** power, atol=1e-4)


def test_uneven_rows_groups_and_alltoall():
    rank, size = hvd.rank(), hvd.size()
    total = size * (size + 1) / 2

    def pulled(collective, rows=2):
        x = torch.ones(rows, requires_grad=True)
        y = collective(x)
        (y * torch.arange(1, len(y) + 1) * (rank + 1)).sum().backward()
        return x.grad.tolist()

    first = rank * (rank + 1) // 2 + 1
    assert pulled(hvd.allgather, rank + 1) == [(first + i) * total for i in range(rank + 1)]
    assert pulled(hvd.alltoall, size) == [(rank + 1) * (other + 1) for other in range(size)]
    to_rank_0 = [2] + [0] * (size - 1)
    assert pulled(lambda x: hvd.alltoall(x, to_rank_0)[0]) == [2 * rank + 1, 2 * rank + 2]
    assert pulled(lambda x: hvd.grouped_allreduce([torch.tensor(1), x, x])[2])[1] == size + 1
    assert pulled(lambda x: hvd.grouped_allgather([x[0], x])[0], 1) == [(rank + 1) * total]


def test_second_derivatives():
    x = torch.tensor([3.0], requires_grad=True)
    for collective, expected in ((hvd.allreduce, 18), (hvd.allgather, 18 * hvd.size())):
        [slope] = torch.autograd.grad(collective(x).pow(3).sum(), x, create_graph=True)
        assert torch.autograd.grad(slope, x)[0] == expected


@pytest.mark.parametrize("kind", ["allreduce", "allgather", "reducescatter"])
def test_each_result_of_a_group_may_get_its_own_backward(kind):
    inputs = [torch.ones(hvd.size(), requires_grad=True) for _ in range(3)]
    for factor, result in enumerate(getattr(hvd, f"grouped_{kind}")(inputs), 1):
        result.backward(torch.full_like(result, factor))
    unit = {"allreduce": 1, "allgather": hvd.size(), "reducescatter": 1 / hvd.size()}[kind]
    assert_allclose([x.grad[0] for x in inputs], [unit, 2 * unit, 3 * unit], rtol=1e-6)


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("name", [None, "same"])
@pytest.mark.parametrize("kind", ["allreduce", "allgather", "alltoall", "reducescatter"])
def test_backwards_of_different_calls_do_not_pair(kind, name):
    x = torch.ones(hvd.size(), requires_grad=True)
    results = [getattr(hvd, kind)(x, name=name) for _ in range(2)]
    with pytest.raises(hvd.HorovodInternalError, match="must use the results of the same calls"):
        results[min(hvd.rank(), 1)].sum().backward()


def test_adasum_has_none():
    with pytest.raises(NotImplementedError, match="Adasum has no gradient"):
        hvd.allreduce(torch.ones(1, requires_grad=True), op=hvd.Adasum).backward()


@pytest.mark.parametrize("overwrite", [hvd.allreduce_, lambda tensor: hvd.broadcast_(tensor, 0)])
def test_backward_raises_if_a_collective_has_overwritten_what_it_needs(overwrite):
    result = torch.full([2], float(hvd.rank()), requires_grad=True).exp()
    loss = result.sum()
    overwrite(result)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_raises_through_an_in_place_collective_unless_that_is_of_the_loss():
    weight = torch.ones(2, requires_grad=True)
    activation = weight + 1
    loss = activation.sum()
    hvd.grouped_allreduce_([activation, weight.repeat(2).chunk(2)[0]])
    hvd.allreduce_(loss).backward()
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="passes through an in-place collective"):
        activation.sum().backward()
