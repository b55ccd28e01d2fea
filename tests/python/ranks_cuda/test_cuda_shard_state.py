"""`shard_state=True` on GPUs gives what one process gives on the host."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch._ops import gpu_checksum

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


WRITES = {
    "one element": lambda data: data[-1, -1:].zero_(),
    "signs": lambda data: data.neg_(),
    "order": lambda data: data.copy_(data.flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_through_data_on_one_rank_is_an_error(gpu, several_ranks, write):
    model = make_model().to(gpu)
    optimizer, data = sharded(model, foreach=False), own_batches(gpu)
    train(model, optimizer, data[:4])
    if hvd.rank() == 0:
        WRITES[write](model[3].weight.data)
    before = model[4].weight.detach().clone()
    with pytest.raises(hvd.HorovodInternalError, match=r"\n  '3\.weight'"):
        train(model, optimizer, data[4:5])
    assert torch.equal(model[4].weight, before)


def test_a_difference_in_the_last_place_is_mended(gpu, several_ranks):
    model = make_model().to(gpu)
    optimizer, data = sharded(model, foreach=False), own_batches(gpu)
    train(model, optimizer, data[:4])
    if hvd.rank() == 1:
        model[3].weight.data.view(torch.int64).add_(1)
    train(model, optimizer, data[4:])
    assert_same_weights(model, in_one_process(slice(None))[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_checksum_covers_every_element(gpu, monkeypatch, dtype):
    monkeypatch.setattr(gpu_checksum, "_CHUNK_BYTES", 1 << 15)
    lengths = [0, 3, (1 << 15) // dtype.itemsize - 3, 50_001, 0, 1]
    flats = [torch.ones(length, dtype=dtype).to(gpu) for length in lengths]
    flats.append(torch.ones(5, dtype=torch.float64).to(gpu))
    sums = [gpu_checksum.gpu_checksum(flats)]
    assert sums[0] == gpu_checksum.gpu_checksum([flat.cpu() for flat in flats])
    for flat in filter(len, flats):
        for index in sorted({0, len(flat) // 2, len(flat) - 1}):
            flat[index].neg_()
            sums.append(gpu_checksum.gpu_checksum(flats))
    assert len(set(sums)) == len(sums) == 14


def test_the_checksum_reads_channels_last_in_memory_order(gpu):
    block = torch.arange(120.0).view(2, 3, 4, 5).to(gpu)
    sums = [gpu_checksum.gpu_checksum([each]) for each in (block, block.permute(0, 3, 1, 2))]
    assert sums[0] == sums[1]
