import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import compare, plain_loop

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
