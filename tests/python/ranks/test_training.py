import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from loops import STEPS, Run, compare, plain_loop, sgd
from roundel.common._gradients.buckets import EAGER_BYTES


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("make_optimizer", [sgd, torch.optim.AdamW, torch.optim.Adagrad])
def test_plain_loop(make_optimizer, set_to_none):
    compare(plain_loop(make_optimizer, set_to_none))


def test_predivide_and_groups():
    compare(plain_loop(gradient_predivide_factor=3.0, num_groups=2))


class Doubling:
    compress = staticmethod(lambda tensor: (tensor * 2, None))
    decompress = staticmethod(lambda tensor, _: tensor / 2)


@pytest.mark.parametrize(
    ("compression", "tolerance"),
    [(hvd.Compression.fp16, 1e-3), (hvd.Compression.bf16, 1e-2), (Doubling, 1e-12)],
)
def test_compression(compression, tolerance):
    compare(plain_loop(compression=compression), tolerance=tolerance)


@pytest.mark.parametrize(
    ("options", "given", "expected"),
    [
        ({"compression": hvd.Compression.fp16}, 1 + 2**-14, 1),
        ({"gradient_predivide_factor": 4.0}, 2.0**127, 2.0**127),  # A plain sum would overflow.
    ],
)
def test_options_take_effect(several_ranks, options, given, expected):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options)
    (weight * given).sum().backward()
    optimizer.step()
    assert -weight.item() == pytest.approx(expected, rel=1e-6)


def test_the_passes_may_be_set_later(several_ranks):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 1)
    optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum, groups=[[weight]])
    optimizer.set_backward_passes_per_step(2)
    for expected in (1, 2 * hvd.size()):
        weight.sum().backward()
        assert weight.grad == expected


def test_channels_last():
    def make_model():
        layers = [
            nn.Unflatten(1, (2, 3, 1)),
            nn.Conv2d(2, 4, (2, 1)),
            nn.Flatten(),
            nn.Linear(8, 2),
        ]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def loop(run):
        plain_loop()(run)
        weight = run.model[1].weight
        assert not weight.is_contiguous()
        assert weight.grad.stride()[:3] == weight.stride()[:3]

    compare(loop, make_model)


def test_gradients_are_reduced_in_the_arena_while_backward_runs():
    count = EAGER_BYTES // 4
    early, late = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(count))
    middle = nn.Parameter(torch.zeros(1))
    hvd.DistributedOptimizer(torch.optim.SGD([early, middle, late], lr=1), op=hvd.Sum)

    def wait_for_the_sum(_):
        while not late.grad.eq(3 * hvd.size()).all():
            pass

    hidden = early * 1
    hidden.register_hook(wait_for_the_sum)
    (late * (hidden.sum() + middle)).sum().backward()
    assert hvd.in_arena(early.grad)
    assert hvd.in_arena(late.grad)
    assert early.grad.tolist() == [count * hvd.size()] * 3


@pytest.mark.parametrize("explicit", [False, True])
def test_clipping(explicit):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        for step in range(STEPS):
            run.model.zero_grad()
            run.loss(step).backward()
            if explicit and run.distributed:
                optimizer.synchronize()
                nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
                optimizer.step()

    compare(loop)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("declared", [1, 2, 3, 4])
def test_accumulation(declared, op, set_to_none):
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()), backward_passes_per_step=declared, op=op)
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=set_to_none)
            for micro in range(3):
                spare = run.loss(step, run.model.spare, only_rank=micro) if micro < 2 else 0
                ((run.loss(10 * step + micro) + spare) * scale).backward()
            optimizer.step()

    compare(loop)


def test_a_rank_that_skips_backward():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        for step in range(STEPS):
            optimizer.zero_grad()
            loss = run.loss(step, only_rank=step % hvd.size())
            if torch.is_tensor(loss):
                loss.backward()
                nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

    compare(loop)


@pytest.mark.usefixtures("gradients_start_at_once")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_a_layer_that_is_used_twice(reentrant):
    def make_model():
        return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 2))

    def loop(run):
        first, middle, last = run.model

        def forward(x):
            return last(middle(checkpoint(middle, first(x), use_reentrant=reentrant).tanh()))

        optimizer = run.wrap(torch.optim.SGD(run.model.parameters(), lr=0.01))
        for step in range(2):
            optimizer.zero_grad()
            run.loss(step, forward).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()

    compare(loop, make_model)


def test_closure():
    def loop(run):
        optimizer = run.wrap(
            torch.optim.LBFGS(run.model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        )

        def closure():
            optimizer.zero_grad()
            loss = run.loss(0)
            loss.backward()
            return loss

        optimizer.step(closure)

    compare(loop, tolerance=1e-9)


@pytest.mark.parametrize("how", ["assigned", "copied", "after a discarded backward"])
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_the_program_writes(op, how):
    def loop(run):
        parameters = list(run.model.last.parameters())
        optimizer = run.wrap(sgd(parameters), op=op)
        scale = 1 / hvd.size() if run.distributed and op == hvd.Sum else 1
        for step in range(STEPS):
            if how == "after a discarded backward":
                run.loss(9).backward()
                optimizer.zero_grad()
            gradients = torch.autograd.grad(run.loss(step) * scale, parameters)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if how == "copied" and step > 0:
                    (parameter.grad.data if op == hvd.Average else parameter.grad).copy_(gradient)
                else:
                    parameter.grad = gradient
            optimizer.step()

    compare(loop)


def test_assigned_gradients_that_share_memory():
    a, b, c = (nn.Parameter(torch.zeros(3)) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([a, b, c], lr=1), op=hvd.Sum)
    for _ in range(2):
        loss = ((a + b) * torch.ones(3)).sum() + c.sum()
        a.grad, b.grad, c.grad = torch.autograd.grad(loss, [a, b, c])
        assert a.grad.data_ptr() == b.grad.data_ptr()
        assert c.grad.stride() == (0,)
        optimizer.step()
    assert torch.cat([a, b, c]).tolist() == [-2 * hvd.size()] * 9


def test_gradients_in_a_buffer_of_the_programs():
    def loop(run):
        bias, buffer = run.model.last.bias, torch.zeros(5, dtype=torch.float64)
        optimizer = run.wrap(sgd([bias]))
        torch.autograd.grad(run.loss(9), [bias])
        bias.grad = buffer[3:]
        for step in range(STEPS):
            buffer.zero_()
            run.loss(step).backward()
            buffer.mul_(0.5)
            optimizer.step()

    compare(loop)


@pytest.mark.filterwarnings("ignore:.*create_graph=True")
def test_a_penalty_on_the_gradient():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward(create_graph=True)
            penalty = run.model.last.weight.grad.square().sum()
            optimizer.zero_grad()
            penalty.backward()
            optimizer.step()

    compare(loop)


def test_sums_accumulate_without_cancellation():
    weight = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    (weight * (512 if hvd.rank() == 0 else 0)).sum().backward()
    torch.autograd.grad(weight.sum(), [weight])
    assert weight.grad.item() == 512
    (weight * (-512 if hvd.rank() == 0 else 1)).sum().backward()
    assert weight.grad.item() == hvd.size() - 1


def test_a_closure_that_a_subclass_passes_on_is_reduced_once():
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    weight = nn.Parameter(torch.zeros(1))
    torch.optim.SGD([weight], lr=1)  # From now on the base class's step() runs the hooks too.
    optimizer = hvd.DistributedOptimizer(Subclass([weight], lr=1), op=hvd.Sum)
    assert optimizer.step(lambda: 1.0) == hvd.size()


def test_a_gradient_that_the_program_keeps_is_not_overwritten():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        previous = 0
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            run.model.last.weight.data -= previous
            previous = run.model.last.weight.grad
            optimizer.step()

    compare(loop)


def test_unfreezing_and_adding_parameters():
    def loop(run):
        model = run.model
        model.middle.requires_grad_(False)
        optimizer = run.wrap(sgd([*model.middle.parameters(), *model.last.parameters()]))
        model.first.requires_grad_(False)
        for step in range(STEPS):
            if step == 1:
                model.middle.requires_grad_(True)
            if step == 2:
                optimizer.add_param_group({"params": model.first.requires_grad_().parameters()})
            optimizer.zero_grad()
            run.loss(step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()

    compare(loop)


def test_wrapping_keeps_state_and_schedulers():
    def loop(run):
        original = torch.optim.Adam(run.model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(original, 1, gamma=0.5)
        Run(run.model, distributed=False).loss(9).backward()
        original.step()
        optimizer = run.wrap(original)
        assert type(optimizer).__name__ == "Adam"
        assert isinstance(optimizer, torch.optim.Adam)
        for step in range(STEPS):
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.zero_grad()
            run.loss(step).backward()
            optimizer.step()
            scheduler.step()

    compare(loop)


def test_two_optimizers():
    def loop(run):
        model = run.model
        optimizers = [run.wrap(sgd(part.parameters())) for part in (model.first, model.last)]
        for step in range(STEPS):
            optimizer = optimizers[step % 2]
            optimizer.zero_grad()
            run.loss(step).backward()
            optimizer.step()

    compare(loop)


def test_sparse_as_dense():
    def loop(run):
        table = run.model
        optimizer = run.wrap(torch.optim.SGD(table.parameters(), lr=0.1), sparse_as_dense=True)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step, lambda x: table(x.argmax(1))).backward()
            optimizer.step()
            assert table.weight.grad.is_sparse != run.distributed

    compare(loop, lambda: nn.Embedding(6, 2, sparse=True))


@pytest.mark.usefixtures("gradients_start_at_once")
def test_a_backward_that_raises_leaves_training_intact():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        hook = run.model.first.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run.loss(9).backward()
        hook.remove()
        for step in range(STEPS):
            run.model.zero_grad()
            run.loss(step).backward()
            optimizer.step()

    compare(loop)


@pytest.mark.usefixtures("gradients_start_at_once", "several_ranks")
@pytest.mark.parametrize("is_cleared_again", [False, True])
def test_zeroing_what_a_failed_pass_is_still_reducing(is_cleared_again):
    weights = nn.ParameterList(torch.zeros(200) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(sgd(weights.parameters()))

    def backward(hook):
        (value := torch.zeros(200, requires_grad=True).clone()).register_hook(hook)
        sum(weights, value).sum().backward()

    def fail():
        with pytest.raises(ZeroDivisionError):
            backward(lambda _: 1 / 0)

    def zero():
        weights.zero_grad(set_to_none=False)

    # Rank 0's zeros come before the reduction, which overwrites them. The others' come after it.
    first = hvd.rank() == 0
    for act in (
        (fail, zero, hvd.barrier, hvd.barrier) if first else (hvd.barrier, fail, hvd.barrier, zero)
    ):
        act()
    if first and not is_cleared_again:
        with pytest.raises(RuntimeError, match=r"changed in place.*optimizer.zero_grad\(\)"):
            backward(lambda _: None)
    if first or is_cleared_again:
        optimizer.zero_grad(set_to_none=False)
    backward(lambda _: None)
    assert all(weight.grad.eq(1).all() for weight in weights)


def test_a_step_in_inference_mode_reduces_local_gradients():
    def loop(run):
        optimizer = run.wrap(
            torch.optim.SGD(run.model.parameters(), 0.1), backward_passes_per_step=9
        )
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            with torch.inference_mode():
                optimizer.step()

    compare(loop)


def test_sparse_as_dense_with_an_optimizer_that_takes_only_sparse_gradients():
    def loop(run):
        table = run.model
        stock = torch.optim.SparseAdam(list(table.parameters()), lr=0.1)
        optimizer = run.wrap(stock, sparse_as_dense=True)
        for step in range(STEPS):
            optimizer.zero_grad(set_to_none=step != 2)
            run.loss(step, lambda x, first=step: table(x.argmax(1) + first)).backward()
            optimizer.step()

    compare(loop, lambda: nn.Embedding(12, 2, sparse=True), 1e-10)
