"""Training on GPUs gives what one process gives on the host, on the whole batch."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd

STEPS = 4
ROWS = 4  # On each rank.


def dense_model(norm, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7, bias=False), norm(7), nn.Tanh(), nn.Linear(7, 1))


def batches():
    return torch.randn(STEPS, hvd.size() * ROWS, 5, generator=torch.Generator().manual_seed(1))


def own_part(data):
    return data[:, hvd.rank() * ROWS :][:, :ROWS]


def clip_by_norm(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=False)


def clip_by_value(model):
    for parameter in model.parameters():
        parameter.grad.clamp_(-0.1, 0.1)


def train(model, optimizer, data, passes=1, clip=clip_by_norm):
    for batch in data:
        optimizer.zero_grad()
        for _ in range(passes):
            model(batch).square().mean().backward()
        clip(model)
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_dense_model_waits_for_the_gpu_only_in_checked_steps(gpu, without_host_waits, passes):
    expected = dense_model(nn.BatchNorm1d)
    train(expected, sgd(expected), batches().repeat(2, 1, 1)[:7], passes, clip_by_value)

    model = dense_model(hvd.SyncBatchNorm, hvd.rank()).to(gpu)
    optimizer = hvd.DistributedOptimizer(
        sgd(model), model.named_parameters(), backward_passes_per_step=passes
    )
    hvd.mirror(model, optimizer)
    data = own_part(batches()).to(gpu)
    train(model, optimizer, data, passes, clip_by_value)
    with without_host_waits():  # The guard checks steps 4 and 8.
        train(model, optimizer, data[:3], passes, clip_by_value)
    hvd.verify_mirrored(model)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(ours.detach().cpu(), theirs.detach(), rtol=1e-3, atol=1e-5)


def test_freeing_an_optimizer_does_not_wait_for_the_gpu(gpu, without_host_waits):
    model = nn.Linear(5, 1).to(gpu)
    train(model, hvd.DistributedOptimizer(sgd(model)), batches().to(gpu))
    with without_host_waits():
        gc.collect()


def test_optimizer_state_reaches_each_ranks_gpu(gpu):
    model = nn.Linear(5, 1).to(gpu)
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    if hvd.rank() == 0:
        train(model, optimizer, batches().to(gpu))
    hvd.mirror(model, optimizer)
    state = optimizer.state[model.weight]
    assert (state["exp_avg"].device, state["step"].is_cpu) == (gpu, True)
    hvd.verify_mirrored(state)


def test_a_ranks_own_term_is_averaged_also_between_checks(gpu, several_ranks):
    weight = nn.Parameter(torch.zeros(1).to(gpu))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1, foreach=False))
    for _ in range(7):
        optimizer.zero_grad()
        weight.sum().backward()
        weight.grad += hvd.size() * (hvd.rank() == 1)
        optimizer.step()
    assert weight.tolist() == [-14]


def test_drift_on_the_gpu_is_found_at_the_next_check(gpu, several_ranks):
    model = nn.Linear(5, 1).to(gpu)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    data = batches().to(gpu)
    train(model, optimizer, data)
    model.bias.data += hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="by step 8:\n  'bias'"):
        train(model, optimizer, data)


def test_a_whole_step_under_the_compiler(real_gpu):
    expected = dense_model(nn.LayerNorm)
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), batches())

    model = dense_model(nn.LayerNorm).to(real_gpu)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    step = torch.compile(lambda batch: train(model, optimizer, [batch]))
    for batch in own_part(batches()):
        step(batch.to(real_gpu))
    assert_close(model.state_dict(), expected.state_dict(), check_device=False)


@pytest.mark.parametrize("left", ["optimizer", "model", "state_dict"])
def test_a_join_gives_every_rank_the_trained_model(real_gpu, left):
    model = dense_model(nn.BatchNorm1d).to(real_gpu)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.1))
    hvd.mirror(model, optimizer)
    last = hvd.size() - 1
    for batch in own_part(batches())[: STEPS if hvd.rank() == last else 2]:
        optimizer.zero_grad()
        model(batch.to(real_gpu)).sin().sum().backward()
        optimizer.step()
    state = model.state_dict()
    trained = {key: value.cpu() for key, value in state.items()}
    if left != "optimizer":
        del optimizer
    if left == "state_dict":
        del model
    gc.collect()
    hvd.join()
    expected = hvd.broadcast_object(trained, last)
    assert_close(dict(state), expected, rtol=0, atol=0, check_device=False)
