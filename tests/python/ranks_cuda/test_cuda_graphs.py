"""Inductor and CUDA graphs, which need a real GPU."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd

STEPS = 6


def dense_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def batches():
    return torch.randn(STEPS, hvd.size(), 4, 8, generator=torch.Generator().manual_seed(1))


def train(forward, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        forward(batch).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_a_collective(real_gpu, mode):
    torch.compiler.reset()
    function = torch.compile(lambda x: hvd.allreduce(x * 2).sin() + 1, fullgraph=True, mode=mode)
    for batch in batches():
        result = function(batch[hvd.rank()].to(real_gpu))
        assert_close(result.cpu(), (2 * batch.mean(0)).sin() + 1)


@pytest.mark.parametrize("how", ["reduce-overhead", "make_graphed_callables"])
def test_the_reduction_stays_out_of_a_models_graphs(real_gpu, how):
    expected = dense_model()
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), batches())

    model, data = dense_model().to(real_gpu), batches()[:, hvd.rank()].to(real_gpu)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    if how == "reduce-overhead":
        forward = torch.compile(model, mode=how)
    else:
        forward = torch.cuda.make_graphed_callables(model, (data[0].clone(),))
    train(forward, optimizer, data)
    for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("start", [hvd.allreduce_async, hvd.allgather_async])
def test_a_capture_may_run_while_a_collective_is_under_way(real_gpu, start):
    values, graph = torch.ones(4, device=real_gpu), torch.cuda.CUDAGraph()
    hvd.allreduce(values)
    others = values.clone()
    handle = start(others, name="beside") if hvd.rank() == 0 else None
    with torch.cuda.graph(graph):
        values.add_(1)
        hvd.barrier()
        while handle is not None and not hvd.poll(handle):
            pass
    if handle is None:
        handle = start(others, name="beside")
    graph.replay()
    assert (values.tolist(), set(hvd.synchronize(handle).tolist())) == ([2] * 4, {1})


def test_capturing_a_whole_step_is_refused(real_gpu):
    model, data = dense_model().to(real_gpu), batches()[:, hvd.rank()].to(real_gpu)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        train(model, optimizer, data[:3])
    with (
        pytest.raises(ValueError, match="a CUDA graph cannot capture a collective"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
    ):
        train(model, optimizer, data[:1])
    assert hvd.allreduce(torch.ones(1, device=real_gpu)).item() == 1
