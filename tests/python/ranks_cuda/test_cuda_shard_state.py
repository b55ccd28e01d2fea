"""`shard_state=True` on cards gives what one process gives on the host."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd

STEPS = 6


def make_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 5, 2), nn.Tanh(), nn.Flatten(), nn.Linear(20, 911), nn.Linear(911, 1)
    return nn.Sequential(*layers).double()


def batches():
    return torch.randn(STEPS, hvd.size(), 3, 3, 3, generator=torch.manual_seed(1)).double()


def own_batches(gpu):
    return batches()[:, [hvd.rank()]].to(gpu)


def train(model, optimizer, data, before_step=lambda: None):
    for batch in data:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        before_step()
        optimizer.step()


def sharded(model, **options):
    plain = torch.optim.AdamW(model.parameters(), 0.01, **options)
    return hvd.DistributedOptimizer(plain, model.named_parameters(), shard_state=True)


def in_one_process(steps):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer, batches()[steps])
    return model, optimizer


def assert_same_weights(model, expected):
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(ours.detach().cpu(), theirs.detach(), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kernels", ["foreach", "fused"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_training_and_saving_midway(real_gpu, delay, kernels, layout):
    model = make_model().to(real_gpu, memory_format=layout)
    optimizer, data = sharded(model, **{kernels: True}), own_batches(real_gpu)
    train(model, optimizer, data[:3], delay)
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved))  # PyTorch would count steps in `saved`.
    train(model, optimizer, data[3:], delay)

    assert_same_weights(model, in_one_process(slice(None))[0])
    expected = in_one_process(slice(3))[1].state_dict()
    assert_close(saved["state"], expected["state"], rtol=1e-5, atol=1e-7, check_device=False)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step(real_gpu, fused):
    model = make_model().float().to(real_gpu)
    optimizer, scaler = sharded(model, fused=fused), torch.amp.GradScaler(init_scale=4.0)
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round to TF32.
        for step, batch in enumerate(own_batches(real_gpu).float()):
            optimizer.zero_grad()
            factor = torch.inf if step == 2 and hvd.rank() == 0 else 1
            scaler.scale(model(batch).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2
    expected = in_one_process([0, 1, 3, 4, 5])[0].float().state_dict()
    assert_close(model.cpu().state_dict(), expected, rtol=0, atol=2e-4)


def test_a_write_through_data_on_all_ranks_is_kept(gpu):
    expected, model = make_model(), make_model().to(gpu)
    for each, optimizer, data in (
        (expected, torch.optim.AdamW(expected.parameters(), 0.01), batches()),
        (model, sharded(model, foreach=False), own_batches(gpu)),
    ):
        train(each, optimizer, data, lambda weight=each[3].weight: weight.data.clamp_(-0.1, 0.1))
    assert_same_weights(model, expected)


def test_a_write_through_data_on_one_rank_is_an_error(gpu, several_ranks):
    model = make_model().to(gpu)
    optimizer, data = sharded(model, foreach=False), own_batches(gpu)
    train(model, optimizer, data[:4])
    if hvd.rank() == 0:
        model[3].weight.data[-1, -1:].zero_()
    with pytest.raises(hvd.HorovodInternalError, match=r"before step 5.*\n  '3\.weight'"):
        train(model, optimizer, data[4:5])
