"""More loops that are right in one process; see loops.py."""

import contextlib
import copy
import time

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import STEPS, Net, Run, compare, plain_loop, sgd

needs_grad_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on GPUs"
)


def no_sync(run, optimizer):
    return optimizer.no_sync() if run.distributed else contextlib.nullcontext()


def test_no_sync_skips_the_traffic_and_lets_ranks_differ_in_passes():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        for step in range(STEPS):
            optimizer.zero_grad()
            before = hvd.stats()["operations"]
            with no_sync(run, optimizer):
                run.loss(10 + step).backward()
                if torch.is_tensor(extra := run.loss(20, run.model.spare, only_rank=0)):
                    extra.backward()
            assert hvd.stats()["operations"] == before
            run.loss(step).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

    compare(loop)


def unscale(weight):
    torch._amp_foreach_non_finite_check_and_unscale_(
        [weight.grad], torch.zeros(1), torch.tensor(0.5)
    )


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("then", ["step", "backward"])
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.grad.data.clamp_(max=0.1),
        lambda weight: setattr(weight, "grad", weight.grad.clamp(max=0.1)),
        pytest.param(unscale, marks=needs_grad_scaler),
    ],
)
def test_changing_unreduced_gradients_is_an_error(change, then):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), backward_passes_per_step=2)
    weight.sum().backward()
    change(weight)
    with pytest.raises(RuntimeError, match=r"call optimizer\.synchronize"):
        optimizer.step() if then == "step" else weight.sum().backward()
    assert weight.item() == 0


@pytest.mark.usefixtures("gradients_start_at_once")
def test_a_programs_own_hook_may_write_the_gradient():
    def halve(parameter):
        time.sleep(0.02)  # Time for a reduction that had started to run.
        parameter.grad.mul_(0.5)

    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        run.model.middle.weight.register_post_accumulate_grad_hook(halve)
        run.loss(0).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        optimizer.step()

    compare(loop)


def test_a_ranks_own_change_to_one_element_of_a_large_gradient():
    weight = nn.Parameter(torch.zeros(100_000))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()
    weight.grad[1234 + hvd.rank()] += hvd.size()
    optimizer.step()
    assert weight[1233 : 1235 + hvd.size()].tolist() == [-1] + [-2] * hvd.size() + [-1]


def test_sum_keeps_what_ranks_write_before_backward():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Sum)
    weight.sum().backward()
    optimizer.zero_grad(set_to_none=False)
    weight.grad += hvd.rank()
    weight.sum().backward()
    assert weight.grad == sum(range(hvd.size())) + hvd.size()
    if hvd.size() > 1:
        weight.grad += hvd.rank()
        with pytest.raises(hvd.HorovodInternalError, match="changed reduced gradients"):
            weight.sum().backward()


def test_a_closure_may_return_anything():
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([nn.Parameter(torch.zeros(1))], 1))
    assert optimizer.step(lambda: {"rank": hvd.rank()}) == {"rank": hvd.rank()}


def test_an_optimizer_that_wraps_another():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults

        def zero_grad(self, set_to_none):
            self.inner.zero_grad(set_to_none)

        def step(self):
            self.inner.step()

    compare(plain_loop(lambda parameters: Wrapper(sgd(parameters)), backward_passes_per_step=2))


@needs_grad_scaler
def test_adasum_skips_on_all_ranks():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu")
    for step, expected in enumerate([-1, -1, -2]):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * (torch.inf if (step, hvd.rank()) == (1, 0) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.item() == expected


def test_a_parameter_that_no_rank_uses_does_not_decay():
    def loop(run):
        before = run.model.spare.weight.clone()
        plain_loop()(run)
        assert run.model.spare.weight.grad is None
        assert torch.equal(run.model.spare.weight, before)

    compare(loop)


@pytest.mark.parametrize("how", ["add_", "data", "assign"])
def test_a_ranks_own_term_added_after_backward(how):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        weight = run.model.last.weight
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            [term] = torch.autograd.grad(run.loss(10 + step), [weight])
            if how == "assign":
                weight.grad = weight.grad + term
            else:
                (weight.grad.data if how == "data" else weight.grad).add_(term)
            optimizer.step()

    compare(loop)


@pytest.mark.usefixtures("several_ranks")
def test_that_term_under_sum_is_an_error():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("w", weight)], op=hvd.Sum)
    weight.sum().backward()
    weight.grad += hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match=r"changed reduced gradients[\s\S]*\.w'"):
        optimizer.step()


@needs_grad_scaler
@pytest.mark.parametrize("passes", [1, 2])
def test_grad_scaler_skips_on_all_ranks(passes):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()), backward_passes_per_step=passes)
        scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=100)
        for step in range(STEPS):
            optimizer.zero_grad()
            for micro in range(passes):
                loss = run.loss(10 * micro + step)
                if step == 1 and micro == 0:
                    loss = loss + run.loss(step, lambda x: run.model(x) * torch.inf, hvd.size() - 1)
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32

    compare(loop)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_gan(op, set_to_none):
    def loop(run):
        maker, critic = run.model
        optimizers = [
            run.wrap(torch.optim.Adam(part.parameters(), 0.01), op=op) for part in run.model
        ]
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for step in range(STEPS):
            critic.zero_grad(set_to_none)
            (run.loss(step, critic) * scale).backward()
            (run.loss(step, lambda x: -critic(maker(x).detach())) * scale).backward()
            optimizers[1].step()
            maker.zero_grad(set_to_none)
            (run.loss(step, lambda x: critic(maker(x))) * scale).backward()
            optimizers[0].step()

    compare(loop, lambda: nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 2)]), tolerance=1e-10)


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_scheduler_on_the_wrapped_optimizer(make_scheduler):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        scheduler = make_scheduler(optimizer)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            optimizer.step()
            scheduler.step()

    compare(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize(
    "make_optimizer", [torch.optim.SGD, torch.optim.SparseAdam, torch.optim.Adagrad]
)
def test_sparse_gradients(make_optimizer, op):
    def loop(run):
        always, sometimes = run.model
        optimizer = run.wrap(make_optimizer(list(run.model.parameters()), lr=0.1), op=op)
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=step != 2)
            for micro in range(2):
                loss = run.loss(step + 10 * micro, lambda x: always(x.argmax(1)))
                loss = loss + run.loss(step, lambda x: sometimes(x.argmin(1)), only_rank=0)
                (loss * scale).backward()
            assert always.weight.grad.is_sparse
            optimizer.step()

    compare(loop, lambda: nn.ModuleList(nn.Embedding(6, 2, sparse=True) for _ in range(2)), 1e-10)


def test_a_gradient_that_is_dense_on_one_rank_only():
    def loop(run):
        table = run.model
        optimizer = run.wrap(torch.optim.SGD(table.parameters(), lr=0.1))
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(step, lambda x: table(x.argmax(1)))
            (loss + run.loss(step, lambda x: x @ table.weight, only_rank=0)).backward()
            optimizer.step()

    compare(loop, lambda: nn.Embedding(6, 2, sparse=True))


def test_complex_parameters():
    class Complex(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 2, dtype=torch.complex128))

        def forward(self, x):
            return (x.to(torch.complex128) @ self.weight.conj()).abs()

    compare(plain_loop(), Complex)


@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}])
def test_sync_batch_norm_equals_one_large_batch(options):
    # With several ranks, rank 0's batch is empty.
    counts = [3 * rank if hvd.size() > 1 else 4 for rank in range(hvd.size())]
    norms = [nn.BatchNorm2d(3, **options).double(), hvd.SyncBatchNorm(3, **options).double()]
    own = slice(sum(counts[: hvd.rank()]), sum(counts[: hvd.rank() + 1]))
    for step in range(2):
        torch.manual_seed(step)
        images, weights = torch.randn(2, sum(counts), 3, 2, 2, dtype=torch.float64) + 5
        whole, share = images.clone().requires_grad_(), images[own].clone().requires_grad_()
        expected, output = norms[0](whole), norms[1](share)
        (expected * weights).sum().backward()
        (output * weights[own]).sum().backward()
        torch.testing.assert_close(output, expected[own])
        torch.testing.assert_close(share.grad, whole.grad[own])
    torch.testing.assert_close(norms[1].state_dict(), norms[0].state_dict())
    for theirs, ours in zip(*(norm.parameters() for norm in norms), strict=True):
        torch.testing.assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)
    if hvd.rank() == 0:
        torch.testing.assert_close(norms[1].eval()(images), norms[0].eval()(images))


def test_adasum_combines_the_ranks_steps():
    torch.manual_seed(0)
    model = Net().double()
    alone = copy.deepcopy(model)
    optimizers = [
        hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()), op=hvd.Adasum),
        torch.optim.Adam(alone.parameters()),
    ]
    start = model.first.weight.detach().clone()
    for each, optimizer in zip([model, alone], optimizers, strict=True):
        Run(each, distributed=True).loss(0).backward()
        optimizer.step()
    steps = hvd.allgather((alone.first.weight.detach() - start).flatten()[None])
    total = steps[0]
    for step in steps[1:]:  # Up to three ranks, the tree is a chain.
        dot = total @ step
        total = (1 - dot / (2 * total @ total)) * total + (1 - dot / (2 * step @ step)) * step
    torch.testing.assert_close(model.first.weight, start + total.view_as(start), rtol=0, atol=1e-12)
    hvd.verify_mirrored(model)
