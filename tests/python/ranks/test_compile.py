import contextlib
import os
import re

import pytest
import torch
from torch import nn

import roundel
import roundel.torch as hvd
from loops import STEPS, compare, plain_loop, sgd

pytestmark = pytest.mark.slow
IS_RECENT = hasattr(torch.library, "register_fake")
needs_recent = pytest.mark.skipif(not IS_RECENT, reason="this PyTorch's compiler is too old")


def check(function, backend="aot_eager", shape=(5, 2)):
    """The compiled function gives the eager one's values and gradients."""
    torch._dynamo.reset()
    outcomes = []
    for form in (function, torch.compile(function, fullgraph=True, backend=backend)):
        x = torch.randn(
            shape, generator=torch.Generator().manual_seed(hvd.rank()), requires_grad=True
        )
        before = hvd.stats()["operations"]
        y = form(x * 1)
        if y.requires_grad:
            (y.square().sum() * (hvd.rank() + 1)).backward()
        outcomes.append((y, x.grad, hvd.stats()["operations"] - before if IS_RECENT else None))
    torch.testing.assert_close(*outcomes)


def fixed_shapes(x):
    mean = hvd.allreduce(x.sin(), name="mean") * hvd.size()
    first, second = hvd.grouped_allreduce([x, x.t()], op=hvd.Sum, compression=hvd.Compression.fp16)
    return hvd.reducescatter(mean + first + second.t() + hvd.broadcast(x, 0) + hvd.rank())


def shapes_that_others_decide(x):
    gathered = hvd.allgather(x[: hvd.rank() + 1])
    exchanged, received = hvd.alltoall(x, torch.tensor([5] + [0] * (hvd.size() - 1)))
    return gathered.cos().sum(0) + exchanged.sum(0) + received.sum()


def test_fixed_shapes():
    check(fixed_shapes)


@needs_recent
def test_shapes_that_other_ranks_decide():
    check(shapes_that_others_decide)


def test_with_inductor():
    check(fixed_shapes, "inductor")


@needs_recent
def test_with_inductor_where_others_decide():
    check(shapes_that_others_decide, "inductor")


@needs_recent
def test_calls_are_neither_dropped_nor_merged():
    def function(x):
        x = x.detach()
        hvd.allreduce(x)
        hvd.barrier()
        return hvd.allreduce(x) + hvd.allreduce(x)

    check(function)


def test_in_place_and_asynchronous_forms():
    def function(x):
        y = x.detach().clone()
        hvd.allreduce_(y, op=hvd.Sum)
        handle = hvd.broadcast_async(y + hvd.rank(), 0)
        return hvd.synchronize(handle) + y

    check(function)


@pytest.mark.usefixtures("several_ranks")
def test_a_process_set():
    alone = hvd.add_process_set([1])
    if alone.included():
        check(lambda x: hvd.allreduce(x, op=hvd.Sum, process_set=alone))
    hvd.remove_process_set(alone)


def test_sync_batch_norm():
    check(hvd.SyncBatchNorm(2))


def test_training_a_compiled_model():
    def make_model():
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
        return torch.compile(model, fullgraph=True, backend="aot_eager")

    compare(plain_loop(), make_model)


def by_backward(run, optimizer, step):
    run.loss(step).backward()


def by_assignment(run, optimizer, step):
    used = [p for name, p in run.model.named_parameters() if "spare" not in name]
    for parameter, gradient in zip(used, torch.autograd.grad(run.loss(step), used), strict=True):
        parameter.grad = gradient


def by_a_local_pass(run, optimizer, step):
    with optimizer.no_sync() if run.distributed else contextlib.nullcontext():
        run.loss(step).backward()


@needs_recent
@pytest.mark.parametrize("make_gradients", [by_backward, by_assignment, by_a_local_pass])
def test_a_whole_step_with_clipping(make_gradients):
    files = set()

    def backend(graph, _inputs):
        traces = (node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        files.update(file for trace in traces for file in re.findall('File "(.*?)"', trace))
        return graph

    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))

        def train_step(step):
            optimizer.zero_grad()
            make_gradients(run, optimizer, step)
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

        torch._dynamo.reset()
        form = torch.compile(train_step, backend=backend) if run.distributed else train_step
        for step in range(STEPS):
            form(step)

    compare(loop)
    assert files
    assert not [file for file in files if file.startswith(os.path.dirname(roundel.__file__))]


@needs_recent
def test_a_compiled_update_of_sharded_state():
    def loop(run):
        optimizer = run.wrap(torch.optim.Adam(run.model.parameters(), 0.01), shard_state=True)
        torch._dynamo.reset()
        update = torch.compile(
            lambda: optimizer.step(), backend="eager", disable=not run.distributed
        )
        for step in range(10):  # The guard looks for frozen values at step 8.
            optimizer.zero_grad()
            run.loss(step).backward()
            update()

    compare(loop, tolerance=1e-5)
