"""A program's code on an unfused table's weight and gradient: as in one process, or it raises."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.common._mirroring.guard import catch_up
from roundel.torch import sparse
from tables import (
    KINDS,
    Model,
    assert_holds,
    assert_same_model,
    loss_of,
    optimizer_for,
    plain_table,
    table_of,
    weights_for,
)

ROWS, OTHER = weights_for(9, 3), weights_for(9, 3, seed=5)
IDS = torch.tensor([7, 0, 2])

pytestmark = pytest.mark.usefixtures("several_ranks")


@pytest.fixture(params=["rows", "rank:1"])
def table(request):
    return table_of(ROWS, "unfused", placement=request.param)


def pair(table, **options):
    """The second is one process's, with dense gradients."""
    model, reference = Model(table), Model(plain_table(ROWS))
    reference.table.sparse = False
    return [
        (model, optimizer_for(model, **options)),
        (reference, optimizer_for(reference, distributed=False)),
    ]


def run(statement, weight):
    names = {"w": weight, "ids": IDS, "other": OTHER, "F": functional, "torch": torch, "nn": nn}
    exec(statement, names)
    return names.get("result")


@pytest.mark.parametrize(
    "statement",
    [
        "w.data[4] = 0",
        "w.data[-1].zero_()",
        "w.data[3] += 1",
        "w[ids.numpy()[0]].zero_()",
        "w[2] = other[:1]",
        "w[3, 1:].copy_(other[0, 1:])",
        "w[ids] = other[:3]",
        "w[[1, 2], 0] = 5",
        "w[2:7] = other[0]",
        "w[:, :2] = other[:, :2]",
        "w[other[:, 0] > 0] = 1",
        "w[w.abs() < 0.5] = 0",
        "w[w.norm(dim=1) > 1.5] = 0",
        "w.data.copy_(other)",
        "w.data = other.clone()",
        "w.data = F.normalize(w.data)",
        "w.div_(w.norm(dim=1, keepdim=True)).clamp_(-0.5, 0.5)",
        "w.renorm_(2, 0, 1)",
        "w -= w.mean(0)",
        "mask = torch.ones_like(w); mask[ids] = 0; w *= mask",
        "torch._foreach_mul_([w], 0.5)",
        "nn.init.constant_(w, 2)",
    ],
)
@torch.no_grad()
def test_a_write_goes_to_the_rows_owners(table, statement):
    run(statement, table.weight)
    run(statement, whole := ROWS.clone())
    assert_holds(table, whole)


@pytest.mark.parametrize(
    "expression",
    [
        "w.shape, len(w), w.size(0), w.numel()",
        "w.sum(), w.mean(), w.std(), w.max(), w.abs().min()",
        "w.norm(), w.norm(1), torch.linalg.vector_norm(w, torch.inf), w.view(-1).norm(3)",
        "w.mean(0), w.amax(0, keepdim=True), w.norm(dim=1).max(), w.max(1).values.sum()",
        "w.nbytes, w.sum(0, keepdims=True), torch.min(w, other=other).sum()",
        "w.isfinite().all(), (w > 2).any(), (w > 0).sum(0), (w - other).square().mean()",
    ],
)
def test_sizes_and_reductions_are_those_of_the_whole_table(table, expression):
    assert_close(*(run(f"result = {expression}", weight) for weight in (table.weight, ROWS)))


@pytest.mark.parametrize(
    "statement",
    [
        "w[ids]",
        "w[0].tolist()",
        "w.data[:2]",
        "other @ w.T",
        "F.linear(other, w)",
        "F.embedding(ids, w)",
        "F.normalize(w.detach().cpu()).mm(other.T)",
        "F.normalize(w, dim=0)",
        "(other[:, None] * w).sum(-1)",
        "(w * other[0]).sum(1).topk(2)",
        "torch.cat([w, other])",
        "w.detach().numpy()",
        "w.data_ptr()",
        "w.new_tensor(w)",
        "other.clone().copy_(w)",
        "w.grad.to_dense()[ids]",
        "w.grad.coalesce().indices()",
    ],
)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_what_needs_other_ranks_rows_is_refused(statement, has_gradients):
    table = table_of(ROWS, "unfused", placement="rows")
    table(IDS).sum().backward()
    with (
        torch.set_grad_enabled(has_gradients),
        pytest.raises(RuntimeError, match=r"only a part of table .* table\.gather\(\)"),
    ):
        run(statement, table.weight)


def test_no_copy_of_a_shard_passes_for_the_table(tmp_path):
    table = table_of(ROWS, "unfused", placement="rows")
    weight = table.weight
    for value in (weight, weight.data, weight.detach().cpu().clone(), copy.deepcopy(weight)):
        assert "table.gather()" in f"{value}"
        with pytest.raises(RuntimeError, match=r"call roundel\.torch\.sparse\.save"):
            torch.save(value, io.BytesIO())
    with pytest.raises(RuntimeError, match="cannot fill another table"):
        table_of(weight, "dynamic")
    table.register_buffer("average", weight.detach().clone())
    with pytest.raises(RuntimeError, match="cannot save model/average"):
        sparse.save(tmp_path, table)


@torch.no_grad()
def test_the_rank_that_has_all_rows_may_read_them():
    weight = table_of(ROWS, "unfused", placement="rank:0").weight
    if hvd.rank() == 0:
        assert_close(OTHER @ weight.T, OTHER @ ROWS.T)


@torch.no_grad()
def test_a_write_that_not_all_ranks_make_is_refused(table):
    with pytest.raises(RuntimeError, match="must write to the same ids"):
        table.weight[[hvd.rank()]] = 0
    with pytest.raises(RuntimeError, match="must write to the same ids"):
        table.weight[hvd.rank()].zero_()
    with pytest.raises(RuntimeError, match=r"a mask of the shape \[9\]"):
        table.weight[OTHER[:4, 0] > 0] = 0
    with pytest.raises(IndexError, match="has 9 rows"):
        table.weight[9] = 0
    if hvd.rank() == 0:
        table.weight.copy_(OTHER)
    hvd.mirror(table)
    with pytest.raises(hvd.HorovodInternalError, match="on all ranks"):
        table(IDS)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_any_penalty_is_right_in_any_step(table, op):
    penalties = [
        lambda p: p.square().sum(),
        lambda p: p.norm(1),
        torch.norm,
        lambda p: p.norm(dim=-1).sum(),
        lambda p: p.abs().mean(),
        lambda p: p.square().sum().sqrt() / p.numel(),
    ]
    runs = pair(table, op=op)
    for step, penalty in enumerate(penalties):
        for (model, optimizer), is_plain in zip(runs, (False, True), strict=True):
            factor = hvd.size() if is_plain and op == hvd.Sum else 1
            loss = loss_of(model, step, 9) + 0.1 * sum(map(penalty, model.parameters()))
            optimizer.zero_grad()
            (factor * loss).backward()
            optimizer.step()
    assert_same_model(runs[0][0], runs[1][0])


@pytest.mark.slow
def test_a_compiled_model_trains():
    (model, optimizer), (reference, plain) = pair(table_of(ROWS, "unfused", placement="rows"))
    model.forward = torch.compile(model.forward, backend="eager")
    train(model, optimizer, range(2), clip_by_hand)
    train(reference, plain, range(2), clip_by_hand)
    assert_same_model(model, reference)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def clip_by_hand(model):
    norm = sum(gradient.data.norm(2).item() ** 2 for gradient in gradients(model)) ** 0.5
    for gradient in gradients(model):
        gradient.mul_(0.1 / norm)


def scale_out_of_place(model):
    norm = sum((gradient**2).sum() for gradient in gradients(model)).sqrt()
    for parameter in model.parameters():
        parameter.grad = parameter.grad / norm


def clip_by_value(model):
    nn.utils.clip_grad_value_(model.parameters(), 0.05)


def scale_the_table_and_clip(model):
    model.table.weight.grad *= 0.1
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def scale_a_view_and_clip(model):
    model.table.weight.grad = model.table.weight.grad.to_dense()
    model.table.weight.grad.unsqueeze(1).mul_(3)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def penalize_and_clip(model):
    model.table.weight.square().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


SCALINGS = [clip_by_hand, scale_out_of_place]
EDITS = [
    clip_by_value,
    lambda model: model.table.weight.grad.mul_(0.1),
    lambda model: nn.utils.clip_grad_norm_(model.table.weight, 0.1),
]
REDUCTIONS = [
    scale_the_table_and_clip,
    scale_a_view_and_clip,
    penalize_and_clip,
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, 1),
    lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1, "inf"),
]


def train(model, optimizer, steps, edit, ranks=None):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, 9, ranks).backward()
        edit(model)
        optimizer.step()


@pytest.mark.parametrize("edit", SCALINGS + EDITS + REDUCTIONS)
def test_an_edit_of_the_gradient_is_right(table, edit):
    runs = pair(table)
    for model, optimizer in runs:
        train(model, optimizer, range(2), edit)
    assert_same_model(runs[0][0], runs[1][0])


def test_one_rank_may_log_the_gradients_norm_and_all_get_the_same_bits(table):
    (model, _), (reference, _) = pair(table)
    for each in (model, reference):
        loss_of(each, 0, 9).backward()
    if hvd.rank() == 0:
        assert_close(table.weight.grad.norm(), reference.table.weight.grad.norm())
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
    assert len(set(hvd.allgather_object(norm))) == 1


def test_a_copy_of_a_gradient_keeps_its_own_norm(table):
    table(IDS).sum().backward()
    first = table.weight.grad.clone()
    table(IDS).sum().backward()
    assert (first.norm().item(), table.weight.grad.norm().item()) == pytest.approx((3, 6))


@pytest.mark.parametrize("edit", SCALINGS + EDITS)
def test_a_rank_that_has_joined_follows_a_scaling_and_refuses_another_edit(edit):
    (model, optimizer), (reference, plain) = pair(table_of(ROWS, "unfused", placement="rows"))
    train(model, optimizer, range(2 if hvd.rank() else 0), edit)
    if edit in EDITS and hvd.rank() == 0:
        with pytest.raises(RuntimeError, match="the others have changed its gradient"):
            hvd.join()
        catch_up()  # The others wait for the rest of its join.
        return
    hvd.join()
    if edit in SCALINGS:
        train(reference, plain, range(2), edit, range(1, hvd.size()))
        assert_same_model(model, reference)


def test_a_penalty_is_refused_while_a_rank_has_joined(table):
    if hvd.rank():
        with pytest.raises(RuntimeError, match="sum while a rank has joined"):
            table.weight.square().sum()
    hvd.join()


@pytest.mark.skipif(torch.__version__ < "2.2", reason="its compiler removes the hooks of steps")
def test_an_optimizer_that_is_not_wrapped_sees_the_shard(table):
    tables = table, plain_table(ROWS)
    for each in tables:
        optimizer = optimizer_for(nn.ParameterList([each.weight]), "adagrad", distributed=False)
        optimizer.step(lambda each=each: each(IDS).sin().sum().backward())
    assert_holds(table, tables[1].weight)
    assert table.weight.shape == ROWS.shape


@pytest.mark.parametrize(
    "norm_of",
    [
        lambda p: p.data.norm(),
        lambda p: (p.grad**2).mean(),
        lambda p: p.grad.abs().max(),
        lambda p: p.grad.std(),
        lambda p: (p.grad.T @ p.grad).diagonal(),
        lambda p: p.grad.T.sum(1),
        lambda p: p.grad.flatten().topk(1).values,
        lambda p: functional.normalize(p.grad, dim=0),
        lambda p: torch._foreach_mul([p.grad], 2.0)[0].norm(),
    ],
)
def test_an_optimizer_of_the_programs_own_that_needs_all_rows_is_refused(table, norm_of):
    class Normalized(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, is_warm=True):
            weight = self.param_groups[0]["params"][0]
            weight -= weight.grad / (norm_of(weight) if is_warm else 1)

    optimizer = Normalized(table.parameters(), {})
    optimizer = hvd.DistributedOptimizer(optimizer, sparse_as_dense=True)
    table(IDS).sum().backward()
    optimizer.step(is_warm=False)
    optimizer.zero_grad()
    table(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="works element by element"):
        optimizer.step()


def test_an_optimizer_of_the_programs_own_adds_other_noise_to_each_row():
    class Noisy(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            weight = self.param_groups[0]["params"][0]
            weight += torch.randn_like(weight)

    table = table_of(torch.zeros(9, 3), "unfused", placement="rows")
    optimizer = hvd.DistributedOptimizer(Noisy(table.parameters(), {}))
    torch.manual_seed(0)
    table(IDS).sum().backward()
    optimizer.step()
    assert len(table.gather()[1].unique(dim=0)) == 9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_that_would_miss_the_gradient_is_refused(kind, register):
    table = table_of(ROWS, kind, placement="rows")
    handles = [getattr(parameter, register)(print) for parameter in table.parameters()]
    with pytest.raises(RuntimeError, match="hook the result of a lookup"):
        table(IDS)
    for handle in handles:
        handle.remove()
    table(IDS)
