"""`shard_state=True` trains like one process, with a part of the state on each rank."""

import copy
import functools
import inspect
import io

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import STEPS, Net, Run, compare, plain_loop, sgd
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import GradScaler

adam = functools.partial(torch.optim.AdamW, lr=0.01)
KINDS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "RMSprop": {"centered": True, "momentum": 0.5},
    **{
        name: {}
        for name in ("AdamW", "Adamax", "NAdam", "RAdam", "Rprop", "Adagrad", "Adadelta", "ASGD")
    },
}


needs_hooks = pytest.mark.skipif(
    torch.__version__ < "2.2", reason="this PyTorch's compiler is too old"
)


def take_steps(run, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        run.loss(step).backward()
        optimizer.step()


def started(steps=2):
    torch.manual_seed(0)
    run = Run(Net().double(), distributed=True)
    optimizer = run.wrap(adam(run.model.parameters()), shard_state=True)
    take_steps(run, optimizer, range(steps))
    return run, optimizer


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_optimizer_saves_midway_and_trains_like_one_process(kind, foreach):
    saved = []

    def loop(run):
        make = getattr(torch.optim, kind)
        optimizer = make(run.model.parameters(), lr=0.01, foreach=foreach, **KINDS[kind])
        optimizer = run.wrap(optimizer, shard_state=True)
        take_steps(run, optimizer, range(2))
        saved.append(copy.deepcopy(optimizer.state_dict()["state"]))
        take_steps(run, optimizer, range(2, STEPS))

    compare(loop, tolerance=1e-9)
    torch.testing.assert_close(*saved, rtol=0, atol=1e-9)


@pytest.mark.parametrize("fused", [False, True])
def test_the_bits_are_those_without_sharding_and_the_state_is_a_share(fused):
    if fused and torch.__version__ < "2.4":
        fused = None
    weights = []
    for shard_state in (False, True):
        torch.manual_seed(0)
        model = nn.Linear(301, 299, bias=False)
        optimizer = adam(model.parameters(), fused=fused)
        optimizer = hvd.DistributedOptimizer(optimizer, shard_state=shard_state)
        torch.manual_seed(hvd.rank())
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 301)).square().sum().backward()
            optimizer.step()
        weights.append(model.weight.detach())
    assert torch.equal(*weights)
    held = optimizer.state[model.weight]["exp_avg"].untyped_storage().nbytes()
    assert held == pytest.approx(model.weight.numel() * 4 / hvd.size(), rel=0.01)


class Odd(Net):
    """Has a scalar, a transposed weight, a frozen layer and sparse gradients."""

    def __init__(self):
        super().__init__()
        self.scale, self.rows = nn.Parameter(torch.tensor(1.5)), nn.Embedding(6, 2, sparse=True)
        self.first.weight = nn.Parameter(torch.randn(6, 8).t())
        self.middle.requires_grad_(False)

    def forward(self, x):
        return super().forward(x) * self.scale + self.rows(x.argmax(1))


def test_parameters_of_any_layout():
    compare(plain_loop(torch.optim.Adagrad, shard_state=True), Odd, tolerance=1e-9)


@pytest.mark.parametrize("by_hand", [False, True])
@needs_hooks
def test_clipping_accumulation_a_scheduler_and_a_new_group(by_hand):
    def loop(run):
        plain = adam(run.model.first.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5)
        optimizer = run.wrap(plain, shard_state=True, backward_passes_per_step=2)
        for step in range(STEPS):
            if step == 2:
                optimizer.add_param_group({"params": run.model.last.parameters()})
            run.model.zero_grad()
            for part in range(2):
                run.loss(2 * step + part).backward()
            if by_hand:
                run.model.first.weight.grad /= run.model.first.weight.grad.norm()
            else:
                nn.utils.clip_grad_norm_(run.model.first.parameters(), 0.01)
            optimizer.step()
            scheduler.step()

    compare(loop, tolerance=1e-9)


@needs_hooks
def test_a_closure_and_hooks_see_whole_parameters():
    seen = {False: [], True: []}

    def loop(run):
        plain = sgd(run.model.parameters())

        def note(*_):
            seen[run.distributed].append(plain.param_groups[0]["params"][0].detach().clone())

        def closure():
            optimizer.zero_grad()
            run.loss(0).backward()

        plain.register_step_post_hook(note)
        optimizer = run.wrap(plain, shard_state=True)
        optimizer.register_step_pre_hook(note)
        optimizer.step(closure)
        plain.step(closure)

    compare(loop)
    torch.testing.assert_close(seen[True], seen[False])


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step(fused):
    if torch.__version__ < "2.4":
        pytest.skip("this PyTorch scales only on GPUs")

    def loop(run):
        optimizer = run.wrap(adam(run.model.parameters(), fused=fused), shard_state=True)
        scaler = GradScaler("cpu", init_scale=4.0)
        for step in range(STEPS):
            optimizer.zero_grad()
            overflows = step == 1 and (not run.distributed or hvd.rank() == 0)
            scaler.scale(run.loss(step) * (torch.inf if overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2

    compare(loop, tolerance=1e-9)


@pytest.mark.parametrize("loaders", ["all", "rank 0"])
def test_the_state_of_one_process_loads_in_the_middle_of_training(loaders):
    file = io.BytesIO()

    def loop(run):
        optimizer = run.wrap(adam(run.model.parameters()), shard_state=True)
        take_steps(run, optimizer, range(1 if run.distributed else 3))
        if not run.distributed:
            torch.save((run.model.state_dict(), optimizer.state_dict()), file)
        elif loaders == "all" or hvd.rank() == 0:
            weights, state = torch.load(io.BytesIO(file.getvalue()))
            run.model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        if run.distributed and loaders == "rank 0":
            hvd.mirror(run.model, optimizer)
        take_steps(run, optimizer, range(3, 5))

    compare(loop, tolerance=1e-9)


@pytest.mark.parametrize("between", ["mirror", "join", "sync", "restore"])
def test_copying_keeps_each_ranks_part(between):
    def loop(run):
        optimizer = run.wrap(adam(run.model.parameters()), shard_state=True)
        state = hvd.elastic.TorchState(run.model, optimizer) if run.distributed else None
        take_steps(run, optimizer, range(2))
        if state and between == "restore":
            state.commit()
            take_steps(run, optimizer, range(7, 9))
        if state:
            calls = {"join": hvd.join, "mirror": lambda: hvd.mirror(run.model, optimizer)}
            (calls.get(between) or getattr(state, between))()
        take_steps(run, optimizer, range(2, STEPS))

    compare(loop, tolerance=1e-9)


def test_a_load_on_one_rank_is_an_error(several_ranks):
    run, optimizer = started()
    state = optimizer.state_dict()
    if hvd.rank() == 0:
        optimizer.load_state_dict(state)
    with pytest.raises(HorovodInternalError, match=r"only ranks \[0\] have loaded"):
        take_steps(run, optimizer, [2])


@pytest.mark.parametrize("counted", [False, True])
def test_gathering_does_not_hide_a_write_on_one_rank(several_ranks, counted):
    run, optimizer = started()
    if hvd.rank() == 0:
        weight = run.model.last.weight
        nn.init.zeros_((weight.detach() if counted else weight.data)[-1, -1:])
    with pytest.raises(HorovodInternalError, match=r"last\.weight"):
        take_steps(run, optimizer, [2])


def test_gathering_does_not_hide_a_write_before_a_parameters_first_gradient(several_ranks):
    early, late = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))
    names = [("early", early), ("late", late)]
    optimizer = hvd.DistributedOptimizer(adam([early, late]), names, shard_state=True)
    for _ in range(4):
        early.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    late.data.add_(hvd.rank())
    late.sum().backward()
    with pytest.raises(HorovodInternalError, match="'late'"):
        optimizer.step()


def test_a_state_dict_stays_whole_after_more_steps(several_ranks):
    run, optimizer = started()
    kept = optimizer.state_dict()
    expected = copy.deepcopy(kept["state"])
    take_steps(run, optimizer, [2, 3])
    torch.testing.assert_close(kept["state"], expected, rtol=0, atol=0)


def test_loading_a_ranks_part_is_an_error(several_ranks):
    _, optimizer = started()
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].flatten()[:1]
    with pytest.raises(ValueError, match=r"exp_avg has the shape \(1,\)"):
        optimizer.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_an_error(several_ranks):
    weight = nn.Parameter(torch.ones(4))
    optimizer = hvd.DistributedOptimizer(adam([weight, weight]), shard_state=True)
    weight.sum().backward()
    with pytest.raises(ValueError, match="list each one once"):
        optimizer.step()


def test_a_step_that_runs_no_hooks_is_an_error(several_ranks):
    run, optimizer = started()
    run.loss(2).backward()
    with pytest.raises(RuntimeError, match="needs the optimizer's step hooks"):
        inspect.unwrap(torch.optim.AdamW.step)(optimizer)


def test_a_rank_that_joins_early_is_an_error(several_ranks):
    run, optimizer = started()
    if hvd.rank():
        with pytest.raises(HorovodInternalError, match="equally many steps"):
            take_steps(run, optimizer, [2])
    hvd.join()


def test_the_original_optimizer_is_not_pickled_with_a_part(several_ranks):
    plain = adam(Net().parameters())
    hvd.DistributedOptimizer(plain, shard_state=True)
    with pytest.raises(TypeError, match=r"save the state_dict\(\)"):
        torch.save(plain, io.BytesIO())


class Lamb(torch.optim.AdamW):
    def step(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SparseAdam, Lamb])
def test_another_update_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"cannot split {kind.__name__},"):
        hvd.DistributedOptimizer(kind(list(Net().parameters())), shard_state=True)


def test_adasum_is_refused():
    with pytest.raises(ValueError, match="cannot work with Adasum"):
        hvd.DistributedOptimizer(sgd(Net().parameters()), op=hvd.Adasum, shard_state=True)
