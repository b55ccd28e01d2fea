"""The guard against drift."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import STEPS, Net, Run, compare, is_last, plain_loop, replica, sgd, train
from roundel.common._mirroring.guard import is_due

pytestmark = pytest.mark.usefixtures("several_ranks")
needs_grad_scaler = pytest.mark.skipif(
    not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on GPUs"
)


def test_the_intervals_grow_to_a_limit():
    due = [step for step in range(1, 13000) if is_due(step)]
    assert due == [2**power for power in range(13)] + [8192, 12288]


@pytest.mark.parametrize(
    ("change", "op"), [(1e-3, hvd.Average), (torch.nan, hvd.Sum), (1e-3, hvd.Adasum)]
)
def test_drift_of_one_element_is_named(change, op):
    model, optimizer = replica(op=op)
    train(model, optimizer, 4)
    if is_last():
        model.weight.data[7, 13] += change
    train(model, optimizer, 3)
    with pytest.raises(hvd.HorovodInternalError) as caught:
        train(model, optimizer, 1)
    title, line, cause = str(caught.value).splitlines()
    assert title == "Mirrored variables have drifted apart by step 8:"
    others = list(range(hvd.size() - 1))
    assert line == f"  'weight': ranks [{hvd.size() - 1}] differ from ranks {others}"
    assert cause.startswith("They agreed at step 4.")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_rounding_is_mended_from_rank_0(dtype):
    model, optimizer = replica(dtype)
    expected = model.weight.detach().clone()
    if is_last():
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.element_size()]
        model.weight.data.view(bits).add_(1)
    optimizer.step()
    assert torch.equal(model.weight, expected)


def test_a_commit_compares():
    model, optimizer = replica()
    state = hvd.elastic.TorchState(model, optimizer)
    train(model, optimizer, 2)
    state.commit()
    model.bias.data += hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="by step 2:\n  'bias'"):
        state.commit()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("lr", 0.5, r"'lr' of parameter group 0 is 0.01 on ranks \[0.*, 0.5 on ranks"),
        ("betas", (0.9, 0.5), r"'betas'\[1\] of parameter group 0"),
    ],
)
def test_hyperparameters_are_compared_before_each_step(key, value, text, op):
    model, optimizer = replica(op=op)
    train(model, optimizer, 2)
    if is_last():
        optimizer.param_groups[0][key] = value
    with pytest.raises(hvd.HorovodInternalError, match=f"in step 3:\n  {text}"):
        train(model, optimizer, 1)
    hvd.verify_mirrored(model)


def test_a_rate_that_is_rounded_differently_is_mended():
    model, optimizer = replica()
    optimizer.param_groups[0]["lr"] *= 1 + 1e-9 * hvd.rank()
    train(model, optimizer, 1)
    assert optimizer.param_groups[0]["lr"] == 0.01


@needs_grad_scaler
def test_the_loss_scale_is_compared():
    model, optimizer = replica()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (1 + is_last()))
    scaler.scale(model.weight.sum()).backward()
    with pytest.raises(hvd.HorovodInternalError, match="the loss scale is 2 on ranks"):
        scaler.step(optimizer)


def test_a_step_between_checks_sends_only_its_gradients_and_two_small_messages():
    model, optimizer = replica()
    train(model, optimizer, 4)
    before = hvd.stats()["operations"]
    train(model, optimizer, 3)
    assert hvd.stats()["operations"] - before == 3 * 4


def test_local_state_does_not_trip_it():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    optimizer = hvd.DistributedOptimizer(sgd(model[:2].parameters()))
    local = sgd(model[2].parameters())
    hvd.mirror(model, optimizer)
    for step in range(STEPS):
        model.zero_grad()
        Run(model, True).loss(step).backward()
        optimizer.step()
        local.step()
    for own in (model[1].running_mean, model[2].bias):
        first, second, *_ = hvd.allgather(own.detach()[None])
        assert not torch.equal(first, second)


@pytest.mark.parametrize("root", [None, -1])
def test_a_model_is_mirrored_before_its_first_forward_unless_the_program_does_so(root):
    def build(seed):
        torch.manual_seed(seed)
        model = Net().double()
        model.first.requires_grad_(False)
        return model

    source = 0 if root is None else hvd.size() - 1
    alone, model = build(source), build(hvd.rank())
    plain_loop(lambda parameters: sgd(p for p in parameters if p.requires_grad))(Run(alone, False))
    optimizer = hvd.DistributedOptimizer(sgd(p for p in model.parameters() if p.requires_grad))
    if root is not None:
        for parameter in model.parameters():
            hvd.broadcast_(parameter.data, source)
    for step in range(STEPS):
        optimizer.zero_grad()
        Run(model, True).loss(step).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


def test_one_rank_may_run_a_forward_of_its_own_on_a_model_that_all_have_alike():
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    before = copy.deepcopy(model.state_dict())
    if hvd.rank() == 0:
        model(torch.ones(2))
    hvd.barrier()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), before)


def test_loose_parameters_that_start_apart_are_refused():
    weight = nn.Parameter(torch.full((1,), float(hvd.rank())))
    optimizer = hvd.DistributedOptimizer(sgd([weight]))
    weight.square().sum().backward()
    with pytest.raises(hvd.HorovodInternalError, match=r"by step 1:[\s\S]*call mirror\(\)"):
        optimizer.step()


def test_writes_through_data_in_every_step_stay_right_between_checks():
    def loop(run):
        optimizer = run.wrap(sgd(run.model.parameters()))
        for step in range(7):
            optimizer.zero_grad()
            run.loss(step).backward()
            [term] = torch.autograd.grad(run.loss(10 + step), [run.model.middle.weight])
            run.model.middle.weight.grad.data[3, 5] += term[3, 5]
            optimizer.step()

    compare(loop)


def test_one_rank_may_run_a_forward_of_its_own_before_mirror():
    torch.manual_seed(hvd.rank())
    model = nn.Linear(2, 2)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    expected = hvd.broadcast(model.weight.detach(), 1)
    if hvd.rank() == 0:
        model(torch.ones(2))
    hvd.mirror(model, optimizer, root_rank=1)
    assert torch.equal(model.weight, expected)


@pytest.mark.parametrize("use", ["targets", "prompt"])
def test_weights_that_were_used_before_the_first_forward_are_not_mirrored_in_silence(use):
    torch.manual_seed(hvd.rank())
    model, prompt = nn.Linear(2, 2), nn.Parameter(torch.randn(2))
    optimizer = hvd.DistributedOptimizer(sgd([prompt, *model.parameters()]))
    with torch.no_grad():
        x = model(torch.ones(2)) if use == "targets" else None
    model(2 * prompt if x is None else x).sum().backward()
    with pytest.raises(hvd.HorovodInternalError, match=r"by step 1(.|\n)*call mirror\(\)"):
        optimizer.step()


def test_extra_state_is_mirrored_before_the_first_forward():
    class Scaled(nn.Linear):
        factor = 1 + hvd.rank()

        def get_extra_state(self):
            return self.factor

        def set_extra_state(self, state):
            self.factor = state

    torch.manual_seed(hvd.rank())
    model = Scaled(2, 2)
    _optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    model(torch.ones(2))
    assert model.factor == 1


class Shift(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("shift", torch.randn(2), persistent)

    def forward(self, x):
        return x + self.shift


def distil(teacher, mirrors, after_step=lambda: None, steps=3):
    model = nn.Linear(2, 2)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    if mirrors:
        hvd.mirror(model)
    for _ in range(steps):
        (model(torch.ones(2)) - teacher(torch.ones(2))).sum().backward()
        optimizer.step()
        after_step()
    hvd.verify_mirrored(model)


def test_weights_that_were_never_mirrored_or_used_are_freed():
    weight = nn.Parameter(torch.ones(2))
    hvd.DistributedOptimizer(sgd([weight]))
    weight = weakref.ref(weight)
    gc.collect()
    assert weight() is None


def test_an_optimizer_that_has_stopped_keeps_no_other_module_alive():
    torch.manual_seed(hvd.rank())
    other = Shift()
    model, optimizer = replica()
    train(model, optimizer, 1)
    other(torch.ones(2))
    other = weakref.ref(other)
    gc.collect()
    assert other() is None


def test_a_buffer_that_each_forward_replaces_may_differ():
    class Moving(Shift):
        def forward(self, x):
            self.shift = self.shift + hvd.rank() + 1
            return x

    distil(Moving(), True)


def test_a_teacher_that_differs_is_refused_under_functional_call():
    torch.manual_seed(hvd.rank())
    template, teacher = nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False)
    hvd.mirror(template)
    with pytest.raises(hvd.HorovodInternalError, match="also on those that are not trained"):
        distil(
            lambda x: torch.func.functional_call(template, dict(teacher.named_parameters()), x),
            True,
        )


def test_modules_that_differ_by_design_are_accepted():
    torch.manual_seed(hvd.rank())
    head, memory, _unused = nn.Linear(2, 2), Shift(), nn.Linear(2, 2)
    _local_optimizer = sgd(head.parameters())
    distil(nn.Sequential(head, memory, Shift(False)), True, lambda: memory.shift.add_(1), 9)


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.Linear(2, 2), Shift])
def test_a_teacher_that_nothing_has_mirrored_is_refused(make, mirrors):
    torch.manual_seed(hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match="also on those that are not trained"):
        distil(make(), mirrors)


@pytest.mark.parametrize("form", ["module", "function"])
def test_a_compiled_teacher_that_nothing_has_mirrored_is_refused(form):
    if form == "function" and torch.__version__ < "2.5":
        form = "module"  # Older compilers leave no mark on the tensors of a function.
    torch.manual_seed(hvd.rank())
    teacher = nn.Sequential(nn.Linear(2, 2))
    compiled = torch.compile(teacher if form == "module" else lambda x: teacher(x), backend="eager")
    with pytest.raises(hvd.HorovodInternalError, match="also on those that are not trained"):
        distil(compiled, True)


def test_one_rank_may_run_a_copy_of_its_own_beside_the_teacher():
    teacher, own = nn.Linear(2, 2), None if hvd.rank() else nn.Linear(2, 2)
    hvd.mirror(teacher)
    distil(teacher, True, lambda: hvd.rank() or own(torch.ones(2)), 9)


def test_a_target_that_one_rank_updates_is_refused():
    target, steps = nn.Linear(2, 2).requires_grad_(False), iter(range(9))
    hvd.mirror(target)

    def update():
        if next(steps) == 4 and hvd.rank() == 0:
            target.weight.data.mul_(2)

    with pytest.raises(hvd.HorovodInternalError, match=r"frozen values: Linear\.weight"):
        distil(target, True, update, 9)


@needs_grad_scaler
def test_an_unnamed_scaler_is_mirrored_beside_one_that_is_in_use():
    gc.collect()
    other = torch.amp.GradScaler("cpu")
    other.scale(torch.ones(1))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** hvd.rank())
    replica()
    assert scaler.get_scale() == 1


def test_a_guard_that_is_collected_during_a_trace_adds_nothing_to_it():
    from torch.fx.experimental.proxy_tensor import make_fx

    def trained():
        model = torch.nn.Linear(1, 1)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))
        hvd.mirror(model, optimizer)
        model(torch.ones(1)).backward()
        optimizer.step()
        return [optimizer]

    def collect_and_negate(x):
        kept.clear()
        gc.collect()
        return -x

    for pre_dispatch in (False, True):
        kept = trained()
        graph = make_fx(collect_and_negate, pre_dispatch=pre_dispatch)(torch.ones(1)).graph
        assert [node.op for node in graph.nodes] == ["placeholder", "call_function", "output"]
