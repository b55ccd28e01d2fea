"""PyTorch's own tools on models with tables: they are right, or they raise."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch import sparse
from tables import (
    KINDS,
    Model,
    assert_holds,
    assert_same_model,
    ids_for,
    loss_of,
    optimizer_for,
    placements,
    plain_table,
    table_of,
    weights_for,
)

ROWS = weights_for(9, 3)
HAS_SHARDED_CHECKPOINTS = torch.__version__ >= "2.5"
# Other tests have compiled by then.
needs_step_hooks = pytest.mark.skipif(
    torch.__version__ < "2.2", reason="its compiler removes the hooks of steps"
)


@pytest.fixture(autouse=True, scope="module")
def _default_group():
    dist.init_process_group("roundel")
    yield
    dist.destroy_process_group()


def train(model, optimizer, steps, forward=None):
    for step in steps:
        optimizer.zero_grad()
        (forward or loss_of)(model, step, len(ROWS)).backward()
        optimizer.step()


def reference(method, steps):
    model = Model(plain_table(ROWS))
    train(model, optimizer_for(model, method, distributed=False), range(steps))
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keep", [copy.deepcopy, lambda s: {k: s[k].cpu().clone() for k in s}])
def test_a_copy_of_the_state_dict_brings_all_rows_back(kind, keep):
    model = Model(table_of(ROWS, kind, placement="rows"))
    best = keep(model.state_dict())
    train(model, optimizer_for(model), range(2))
    if kind == "dynamic":
        model(torch.tensor([100 + hvd.rank()]))
    model.load_state_dict(best)
    assert_holds(model.table, ROWS, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["unfused", "fused"])
@pytest.mark.parametrize("placement", range(3))
def test_the_state_dict_of_a_plain_embedding_loads(kind, placement):
    table = table_of(ROWS * 0, kind, "adagrad", placement=placements()[placement])
    table.load_state_dict(plain_table(ROWS).state_dict())
    assert_holds(table, ROWS)
    with pytest.raises(ValueError, match=r"must be of shape \[9, 3\], but .* \[5, 3\]"):
        table.load_state_dict({"weight": ROWS[:5]})
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight"'):
        table.load_state_dict({"gauge": torch.zeros(2)})


@pytest.mark.parametrize("kind", ["unfused", "fused"])
def test_a_moving_average_over_state_dicts_covers_all_rows(kind):
    table = table_of(ROWS, kind, placement="rows")
    average = {"weight": torch.zeros_like(table.state_dict()["weight"])}
    average["weight"].mul_(0.75).add_(table.state_dict()["weight"], alpha=0.25)
    table.load_state_dict(average)
    assert_holds(table, ROWS / 4)


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("kind", KINDS)
def test_what_would_keep_only_one_ranks_rows_is_refused(kind):
    model = Model(table_of(ROWS, kind, "adagrad", placement="rows"))
    optimizer = optimizer_for(model, "adagrad")
    weight = model.state_dict()["table.weight"]
    saved = [model.state_dict(), list(model.parameters()), optimizer.state_dict()]
    for value in saved if kind == "unfused" else saved[:2]:
        with pytest.raises(RuntimeError, match=r"call roundel\.torch\.sparse\.save"):
            torch.save(value, io.BytesIO())
    calls = weight.sum, weight.normal_, weight.numpy, weight.data_ptr
    for call in (*calls, lambda: torch.zeros_like(ROWS).copy_(weight)):
        with pytest.raises(RuntimeError, match=r"call roundel\.torch\.sparse\.save"):
            call()
    export = torch.export.export if torch.__version__ >= "2.7" else torch.jit.trace
    with pytest.raises(RuntimeError, match=r"export the result of .*to_local"):
        export(model, (torch.tensor([0]),))


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("kind", ["unfused", "fused"])
def test_a_load_on_one_rank_is_refused(kind):
    table = table_of(ROWS, kind, placement="rows")
    if hvd.rank() == 0:
        table.load_state_dict({"weight": -ROWS})
    hvd.mirror(table)
    with pytest.raises(hvd.HorovodInternalError, match="Load or write on all ranks"):
        table(torch.tensor([0]))


@pytest.mark.parametrize("kind", ["unfused", "fused"])
@pytest.mark.parametrize("placement", range(3))
def test_a_distributed_checkpoint_resumes_under_another_placement(kind, placement, tmp_path):
    def make(rows, placement):
        model = Model(table_of(rows, kind, "adagrad", placement=placements()[placement % 3]))
        optimizer = optimizer_for(model, "adagrad")
        return model, optimizer, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    folder = hvd.broadcast_object(tmp_path)
    model, optimizer, state = make(ROWS, placement)
    if not HAS_SHARDED_CHECKPOINTS:
        with pytest.raises(BaseException, match="only a part"):
            dcp.save_state_dict(make(ROWS, 0)[2], dcp.FileSystemWriter(folder))
        return
    train(model, optimizer, range(2))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, checkpoint_id=folder)
    plain = {"model": Model(plain_table(ROWS * 0)).state_dict()}
    dcp.load(plain, checkpoint_id=folder)
    assert_close(plain["model"], reference("adagrad", 2).state_dict())

    model, optimizer, state = make(ROWS * 0, placement + 1)
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    train(model, optimizer, range(2, 4))
    assert_same_model(model, reference("adagrad", 4))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("placement", [0, 2])
@pytest.mark.parametrize("uses_closure", [False, True])
@needs_step_hooks
def test_distributed_data_parallel(kind, placement, uses_closure):
    model = Model(table_of(ROWS, kind, "adagrad", placement=placements()[placement]))
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = optimizer_for(wrapped, "adagrad", distributed=False)
    wrapped.table = model.table  # For loss_of.
    for step in range(3):
        optimizer.zero_grad()
        if uses_closure:
            optimizer.step(lambda step=step: loss_of(wrapped, step, 9).backward())
        else:
            train(wrapped, optimizer, [step])
    assert_same_model(model, reference("adagrad", 3))


@needs_step_hooks
def test_distributed_data_parallel_with_an_optimizer_for_dense_gradients():
    plain = Model(nn.Embedding.from_pretrained(ROWS.clone(), freeze=False))
    model = Model(table_of(ROWS, "unfused", placement="rows"))
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.table = model.table
    for each in (plain, wrapped):
        train(each, torch.optim.AdamW(each.parameters(), 0.1, eps=1e-3), range(3))
    assert_same_model(model, plain)


@pytest.mark.parametrize(
    "fill",
    [
        nn.init.xavier_uniform_,
        lambda p: nn.init.xavier_normal_(p.data),
        lambda p: nn.init.kaiming_uniform_(p, mode="fan_out"),
        lambda p: nn.init.trunc_normal_(p, std=0.5, a=-1, b=1),
        lambda p: p.data.normal_(generator=torch.Generator().manual_seed(1)),
        lambda p: p.data.copy_(torch.randn_like(p)),
        lambda p: p.data.copy_(torch.randn(p.shape)),
    ],
)
def test_shards_that_are_filled_from_one_seed_have_one_processs_spread(fill):
    table, whole = sparse.ShardedEmbedding(3001, 8, placement="rows"), torch.empty(3001, 8)
    torch.manual_seed(0)
    fill(table.weight)
    assert len(set(hvd.allgather_object(torch.rand(()).item()))) == 1
    fill(whole)
    rows = table.gather()[1]
    assert len(rows.unique()) > 0.99 * rows.numel()
    assert_close(rows.std(), whole.std(), rtol=0.03, atol=0)


@pytest.mark.usefixtures("several_ranks")
def test_an_orthogonal_shard_is_refused():
    shard, whole = (
        sparse.ShardedEmbedding(101, 8, placement=where) for where in ("rows", "replicated")
    )
    with pytest.raises(RuntimeError, match="give it to from_pretrained"):
        nn.init.orthogonal_(shard.weight)
    rows = nn.init.orthogonal_(whole.weight).detach()
    assert_close(rows.T @ rows, torch.eye(8))


@pytest.mark.parametrize("fill", [nn.init.xavier_uniform_, lambda p: p.data.zero_()])
def test_initialising_the_parameter_of_a_fused_table_is_refused(fill):
    table = table_of(ROWS, "fused")
    for parameter in table.parameters():
        if parameter.dim() > 1:
            fill(parameter)
    with pytest.raises(ValueError, match="give the table an initializer"):
        table(torch.tensor([0]))


@pytest.mark.parametrize("kind", KINDS)
def test_copies_of_the_parameters_restore_all_rows_or_are_refused(kind):
    model = Model(table_of(ROWS, kind, placement="rows"))
    best = [parameter.detach().clone() for parameter in model.parameters()]
    train(model, optimizer_for(model), range(2))
    for parameter, kept in zip(model.parameters(), best, strict=True):
        parameter.data.copy_(kept)
    if kind == "unfused":
        assert_holds(model.table, ROWS)
        return
    with pytest.raises(ValueError, match=r"use state_dict\(\)"):
        model.table.gather()


def test_a_state_dict_that_was_averaged_from_the_parameters_is_refused():
    table = table_of(ROWS, "fused")
    average = copy.deepcopy(table.state_dict())
    for name, parameter in table.named_parameters():
        average[name].lerp_(parameter.detach(), 0.5)
    with pytest.raises(ValueError, match=r"average the entries of state_dict\(\)"):
        table.load_state_dict(average)


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_subclass_adds_to_a_table_is_saved(kind, tmp_path):
    saved, loaded = tables = [table_of(ROWS, kind, placement="rows") for _ in range(2)]
    for value, table in enumerate(tables):
        table.scale = nn.Parameter(torch.full((1,), float(value)))
    sparse.save(folder := hvd.broadcast_object(tmp_path), saved)
    sparse.load(folder, loaded)
    assert loaded.scale == 0
    with pytest.raises(RuntimeError, match=r'Missing key.*"scale"'):
        loaded.load_state_dict({k: v for k, v in saved.state_dict().items() if k != "scale"})


@pytest.mark.parametrize("kind", ["fused", "dynamic"])
@pytest.mark.parametrize("norm", [1, "inf"])
def test_clipping_a_fused_table_by_another_norm_is_refused(kind, norm):
    model = Model(table_of(ROWS, kind, placement="rows"))
    loss_of(model, 0, 9).backward()
    with pytest.raises(ValueError, match="only the 2-norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type=norm)
    with pytest.raises(ValueError, match="only the 2-norm"):
        max(parameter.grad.abs().max() for parameter in model.parameters())
    nn.utils.clip_grad_norm_(model.head.parameters(), 0.1, norm)


@pytest.mark.parametrize("kind", ["fused", "dynamic"])
def test_a_penalty_on_a_fused_table_is_refused(kind):
    table = table_of(ROWS, kind, placement="rows")
    with pytest.raises(RuntimeError, match="Leave the table out of the penalty"):
        sum(parameter.square().sum() for parameter in table.parameters()).backward()


@pytest.mark.parametrize("kind", KINDS)
def test_validation_shards_of_unequal_length(kind):
    table = table_of(ROWS, kind, placement="rows").eval()
    with torch.no_grad():
        for _ in range(2 * hvd.rank()):
            assert torch.equal(table(torch.arange(9)), ROWS)
    hvd.join()
    assert_holds(table, ROWS)


@pytest.mark.skipif(not HAS_SHARDED_CHECKPOINTS, reason="needs PyTorch 2.5")
@pytest.mark.parametrize("kind", ["unfused", "fused"])
def test_get_state_dict_resumes_into_a_fresh_optimizer(kind, tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def make(rows):
        model = Model(table_of(rows, kind, "adam", placement="rows"))
        return nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0.1)

    def run(wrapped, optimizer, steps):
        train(wrapped, optimizer, steps, lambda _, step, rows: wrapped(ids_for(step, 0, rows)))
        return wrapped.module.table.gather()[1]

    folder, first, second = hvd.broadcast_object(tmp_path), make(ROWS), make(ROWS * 0)
    run(*first, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_close(run(*second, range(2, 4)), run(*first, range(2, 4)))


@pytest.mark.skipif(not HAS_SHARDED_CHECKPOINTS, reason="needs PyTorch 2.5")
@pytest.mark.usefixtures("several_ranks")
def test_a_distributed_checkpoint_without_a_process_group_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(dcp.CheckpointException, match="init_process_group"):
        dcp.save(table_of(ROWS, "unfused", placement="rows").state_dict(), checkpoint_id=tmp_path)


def test_the_join_of_distributed_data_parallel_is_refused():
    wrapped = nn.parallel.DistributedDataParallel(Model(table_of(ROWS, "fused")))
    with pytest.raises(RuntimeError, match="equally many batches"):
        wrapped.join()


@pytest.mark.parametrize("kind", ["fused", "dynamic"])
def test_a_fused_table_has_no_weight_to_freeze_fill_or_clip(kind):
    table = table_of(ROWS, kind)
    for use in (
        lambda weight: setattr(weight, "requires_grad", False),
        lambda weight: setattr(weight, "data", ROWS),
        lambda weight: nn.utils.clip_grad_norm_(weight, 1),
        nn.init.normal_,
    ):
        with pytest.raises(AttributeError, match=r"use table\.requires_grad_\(False\)"):
            use(table.weight)


def test_a_fused_tables_state_dict_shares_its_count_of_steps():
    model = Model(table_of(ROWS, "fused", "adam", placement="rows"))
    steps = model.state_dict()["table.steps"].fill_(5)  # A distributed checkpoint loads in place.
    train(model, optimizer_for(model), range(2))
    assert steps == model.state_dict()["table.steps"] == 7


@pytest.mark.slow
@needs_step_hooks
def test_compiled_distributed_data_parallel():
    model = Model(table_of(ROWS, "fused", placement="rows"))
    compiled = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    optimizer = optimizer_for(model, distributed=False)
    train(model, optimizer, range(3), lambda _, step, n: compiled(ids_for(step, hvd.rank(), n)))
    assert_same_model(model, reference("sgd", 3))
