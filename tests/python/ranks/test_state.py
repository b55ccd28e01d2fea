"""Copying state between ranks, and checking that it has stayed the same."""

import copy

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from roundel.common._lifecycle import settings


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("hidden", torch.rand(1).expand(4), persistent=False)
    return model


def trained(seed, make_optimizer, steps):
    model = make_model(seed)
    optimizer = make_optimizer(model.parameters(), lr=0.1 + seed)
    inputs = torch.randn(5, 3)

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, dict):
        assert_same(sorted(actual.items()), sorted(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.parametrize("steps_on_root", [0, 2])
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.LBFGS])
def test_mirror_copies_state_and_changes_nothing_else(make_optimizer, steps_on_root):
    root = hvd.size() - 1
    expected_model, expected = trained(root, make_optimizer, steps_on_root)
    steps = steps_on_root if hvd.rank() == root else 2 - steps_on_root
    model, optimizer = trained(hvd.rank(), make_optimizer, steps)
    gradients = copy.deepcopy([parameter.grad for parameter in model.parameters()])
    random_state = torch.get_rng_state()

    hvd.mirror(model, optimizer, root_rank=root)

    assert_same(model.state_dict(), expected_model.state_dict())
    assert_same(model.hidden, expected_model.hidden)
    assert_same(optimizer.state_dict(), expected.state_dict())
    assert_same([parameter.grad for parameter in model.parameters()], gradients)
    assert torch.equal(torch.get_rng_state(), random_state)
    hvd.verify_mirrored(model, buffers=True)


def test_optimizer_state_keeps_its_own_dtypes_and_layout():
    weight = nn.Parameter(torch.zeros(2, 3, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([weight], lr=1)
    if hvd.rank() == 0:
        master = torch.full((3, 2), 1.0001).t()
        optimizer.state[weight] = {
            "master": master,
            "again": [master],
            "count": torch.tensor(2**53 + 1),
        }
    hvd.broadcast_optimizer_state(optimizer, 0)
    state = optimizer.state[weight]
    assert_same(state["master"], torch.full((2, 3), 1.0001))
    assert state["master"].stride() == (1, 2)
    assert state["again"][0] is state["master"]
    assert state["count"].item() == 2**53 + 1


@pytest.mark.usefixtures("several_ranks")
def test_optimizers_of_different_shapes_are_refused():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1 + hvd.rank()))], lr=1)
    with pytest.raises(hvd.HorovodInternalError, match=r"of shape \[1\]' is missing on ranks \[1"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@pytest.mark.usefixtures("several_ranks")
def test_drift_of_one_bit_is_named():
    model, last = make_model(0), hvd.size() - 1
    model[1].running_mean += hvd.rank()
    hvd.verify_mirrored(model)
    with pytest.raises(hvd.HorovodInternalError, match="running_mean"):
        hvd.verify_mirrored(model, buffers=True)
    if hvd.rank() == last:
        model[2].bias.data.view(torch.int32)[1] ^= 1
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.verify_mirrored(model)
    assert str(caught.value).splitlines()[1:] == [
        f"  '2.bias': ranks [{last}] differ from ranks {list(range(last))}"
    ]


@pytest.mark.usefixtures("several_ranks")
def test_optimizers_verify_every_few_steps(monkeypatch):
    monkeypatch.setattr(settings, "verify_every", 2)
    model = make_model(0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 1), model.named_parameters()
    )
    for _ in range(2):
        optimizer.step()
    model[0].bias.data += hvd.rank()
    optimizer.step()
    with pytest.raises(hvd.HorovodInternalError, match=r"by step 4:\n  '0.bias'"):
        optimizer.step()
