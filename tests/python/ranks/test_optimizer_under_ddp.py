"""DistributedOptimizer on a model that is wrapped in DistributedDataParallel, as trainers do."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from loops import STEPS, Net, compare, sgd
from roundel.torch._optim import ddp


@pytest.fixture(autouse=True, scope="module")
def _default_group():
    dist.init_process_group("roundel")
    yield
    dist.destroy_process_group()


class Layers(Net):
    def __init__(self, recomputes=False):
        super().__init__()
        del self.spare
        self.recomputes = recomputes

    def forward(self, x):
        x = self.first(x).tanh()
        x = checkpoint(self.middle, x, use_reentrant=True) if self.recomputes else self.middle(x)
        return self.last(x.tanh())


def in_ddp(run, **options):
    return DistributedDataParallel(run.model, **options) if run.distributed else run.model


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "static_graph"])
def test_training_equals_one_process(option, passes, set_to_none):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        model = in_ddp(run, bucket_cap_mb=1e-4, **({option: True} if option else {}))
        can_skip = run.distributed and option != "static_graph"
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=set_to_none)
            for left in reversed(range(passes)):
                with model.no_sync() if left and can_skip else contextlib.nullcontext():
                    run.loss(2 * step + left, model).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    compare(loop, Layers)


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_closure_that_clears_after_forward_and_clips_by_hand(recomputes):
    def loop(run):
        model = in_ddp(run, gradient_as_bucket_view=True)
        optimizer = run.wrap(sgd(run.model.parameters()))

        def closure(step):
            loss = run.loss(step, model)
            optimizer.zero_grad()
            loss.backward()
            for parameter in model.parameters():
                parameter.grad.clamp_(-0.1, 0.1)

        for step in range(STEPS):
            optimizer.step(lambda step=step: closure(step))

    compare(loop, lambda: Layers(recomputes))


def test_a_layer_that_was_frozen_when_ddp_was_made_is_reduced_in_backward():
    def loop(run):
        run.model.last.requires_grad_(False)
        optimizer, model = run.wrap(sgd(run.model.parameters())), in_ddp(run)
        run.model.last.requires_grad_(True)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step, model).backward()
            run.model.last.bias.grad.clamp_(-0.1, 0.1)
            optimizer.step()

    compare(loop, Layers)


def test_a_step_that_bypasses_ddp_is_reduced_in_backward():
    def loop(run):
        optimizer, model = run.wrap(sgd(run.model.parameters())), in_ddp(run)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step, run.model if step % 2 else model).backward()
            run.model.last.bias.grad.clamp_(-0.01, 0.01)
            optimizer.step()

    compare(loop, Layers)


@pytest.mark.slow
@pytest.mark.matrix
def test_compiled():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        model = torch.compile(in_ddp(run, gradient_as_bucket_view=True), backend="aot_eager")
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step, model).backward()
            optimizer.step()

    compare(loop, Layers)


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Max, hvd.Adasum])
def test_another_op_is_refused(several_ranks, op):
    model, other = nn.Linear(1, 1), nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=op)
    DistributedDataParallel(other)(torch.ones(1)).backward()
    with pytest.raises(ValueError, match="use op=Average, or only one"):
        DistributedDataParallel(model)(torch.ones(1))
    assert not optimizer.state


def test_replicate_counts_as_ddp():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        if run.distributed:
            replicate(run.model, gradient_as_bucket_view=True)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            optimizer.step()

    compare(loop, Layers)


def test_replicate_refuses_another_op_too(several_ranks):
    model = replicate(nn.Linear(1, 1))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Sum)
    with pytest.raises(ValueError, match="use op=Average, or only one"):
        model(torch.ones(1))
    assert not optimizer.state


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_fsdp2_is_refused(op):
    from torch.distributed import fsdp

    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this PyTorch has no FSDP2")
    model = nn.Linear(4, 4)
    earlier = hvd.DistributedOptimizer(sgd(model.parameters()), op=op)
    hvd.broadcast_parameters(model.state_dict(), 0)
    fsdp.fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (hvd.size(),)))
    with pytest.raises(ValueError, match="use the plain optimizer"):
        hvd.DistributedOptimizer(sgd(model.parameters()), op=op)
    earlier.param_groups[0]["params"] = list(model.parameters())  # As accelerate does.
    model(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match="use the plain optimizer"):
        earlier.step()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="needs PyTorch 2.5")
def test_the_first_fsdp_is_refused(several_ranks):
    from torch.distributed.fsdp import FullyShardedDataParallel

    torch.manual_seed(hvd.rank())
    model = nn.Linear(4, 4)
    earlier = hvd.DistributedOptimizer(sgd(model.parameters()))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="use the plain optimizer"):
        hvd.DistributedOptimizer(sgd(model.parameters()))
    with pytest.raises(ValueError, match="use the plain optimizer"):
        model(torch.ones(4))
    assert not earlier.state


@pytest.mark.parametrize("was_seen", [True, False])
def test_the_private_api_that_lists_ddps_parameters(was_seen):
    model = nn.Sequential(nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1).requires_grad_(False))
    wrapped = DistributedDataParallel(model)
    if not was_seen:
        del ddp._reduced[wrapped]
        ddp._leave_gradients_to(wrapped)
    assert ddp._reduced[wrapped] == {id(model[0].weight)}
