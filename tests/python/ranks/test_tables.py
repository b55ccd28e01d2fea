"""Sharded tables, against one process on the whole batch."""

import copy
import random
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from jobs import in_matrix
from roundel.common._lifecycle import settings
from roundel.common.exceptions import HorovodInternalError
from roundel.torch import sparse
from roundel.torch._optim.backward_hooks import backward_hooks
from tables import (
    KINDS,
    OPTIMIZERS,
    RATE,
    Model,
    assert_holds,
    assert_same_model,
    loss_of,
    optimizer_for,
    placements,
    plain_table,
    table_of,
    weights_for,
)


def random_bags(chance, rows, weighted):
    """Some bags are empty, and so are some batches."""
    lengths = [chance.choice([0, 1, 1, 2, 5]) for _ in range(chance.choice([0, 1, 4]))]
    ids = torch.tensor([chance.randrange(rows) for _ in range(sum(lengths))], dtype=torch.int64)
    offsets = torch.tensor([0, *lengths]).cumsum(0)[:-1]
    weights = torch.tensor([chance.uniform(0.5, 2) for _ in ids], requires_grad=True)
    return ids, offsets, weights if weighted else None


def pooled(table, mode, ids, offsets, weights):
    if mode is None:
        return table(ids)
    bags = torch.bucketize(torch.arange(len(ids)), offsets, right=True) - 1
    weights = torch.ones(len(ids)) if weights is None else weights

    def by_bag(values):
        return torch.zeros(len(offsets), values.shape[1]).index_add(0, bags, values)

    sums = by_bag(table(ids) * weights[:, None])
    if mode == "sum":
        return sums
    divisors = by_bag(weights[:, None] if mode == "mean" else weights[:, None] ** 2).clamp(min=1e-9)
    return sums / (divisors if mode == "mean" else divisors.sqrt())


@pytest.mark.parametrize("seed", [*range(20), *map(in_matrix, range(20, 40))])
def test_any_tables_train_as_in_one_process(seed):
    chance = random.Random(seed)
    method, op = list(OPTIMIZERS)[seed % 4], chance.choice([hvd.Average, hvd.Sum])
    modes, tables, plain = {}, {}, nn.ModuleDict()
    for name in "abc"[: chance.randint(1, 3)]:
        weights = weights_for(chance.choice([1, 2, 9, 50]), chance.choice([1, 3, 16, 37]), seed)
        modes[name] = mode = chance.choice([None, "sum", "mean", "sqrtn"])
        options = {"module": sparse.ShardedEmbeddingBag, "mode": mode} if mode else {}
        placement = chance.choice(placements())
        tables[name] = table_of(
            weights, chance.choice(KINDS), method, placement=placement, **options
        )
        plain[name] = plain_table(weights)
    model = sparse.ShardedEmbeddingCollection(tables)
    optimizers = optimizer_for(model, method, op=op), optimizer_for(plain, method, False)
    for _ in range(3):
        loss, inputs, expected = 0, {}, {}
        for name, mode in modes.items():
            weighted = mode is not None and chance.random() < 0.5
            for rank in range(hvd.size()):
                bags = random_bags(chance, plain[name].num_embeddings, weighted)
                output = pooled(plain[name], mode, *bags)
                loss = loss + output.sin().sum()
                if rank == hvd.rank():
                    inputs[name] = copy.deepcopy(bags) if mode else bags[0]
                    expected[name] = output, bags[2]
        divisor = hvd.size() if op == hvd.Average else 1
        (loss / divisor).backward()
        outputs = model(inputs)
        sum(output.sin().sum() for output in outputs.values()).backward()
        for name, (output, weights) in expected.items():
            assert_close(outputs[name], output, rtol=1e-4, atol=1e-4)
            if weights is not None:
                assert_close(inputs[name][2].grad, weights.grad * divisor, rtol=1e-3, atol=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
    for name, table in tables.items():
        assert_holds(table, plain[name].weight, atol=1e-4)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def pair(kind, method="sgd", rows=9, width=3, placement="rows", **options):
    weights = weights_for(rows, width)
    model = Model(table_of(weights, kind, method, placement=placement))
    reference = Model(plain_table(weights))
    return [
        (model, optimizer_for(model, method, **options)),
        (reference, optimizer_for(reference, method, False)),
    ]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_bag_is_called_as_pytorchs_is(mode):
    weights, ids = weights_for(5, 3), torch.tensor([[1, 4, 4], [0, 1, 1]], dtype=torch.int32)
    options = {"mode": mode, "padding_idx": -1, "include_last_offset": True}
    table = sparse.ShardedEmbeddingBag.from_pretrained(weights, **options)
    plain = nn.EmbeddingBag.from_pretrained(weights, **options)
    offsets = torch.tensor([0, 1, 1, 3, 6], dtype=torch.int32)
    # PyTorch 2.1 loses the last row of a matrix under include_last_offset.
    assert_close(table(ids), plain(ids.flatten(), offsets.new_tensor([0, 3, 6])))
    assert_close(table(ids.flatten(), offsets), plain(ids.flatten(), offsets))


def test_outputs_that_are_larger_than_the_cache():
    weights = {
        "a": weights_for(40_000, 64),
        "odd": weights_for(40_000, 3),
        "b": weights_for(40_000, 16),
    }
    model = sparse.ShardedEmbeddingCollection(
        {k: table_of(w, "fused", padding_idx=7) for k, w in weights.items()}
    )
    ids = torch.randperm(40_000)[:39_999]
    for name, rows in model(dict.fromkeys(weights, ids)).items():
        assert torch.equal(rows, weights[name][ids] * (ids != 7)[:, None])


def test_no_gradient_overwrites_another(kind):
    sent = [[0, 1, 1, 3, 3], [0, 1, 2, 2, 3], [], [3]]
    table = table_of(torch.zeros(4, 2), kind, placement="rows")
    optimizer = optimizer_for(table, op=hvd.Sum)
    table(torch.tensor(sent[hvd.rank()], dtype=torch.int64)).sum().backward()
    optimizer.step()
    counts = torch.tensor([id for ids in sent[: hvd.size()] for id in ids]).bincount()
    assert_holds(table, -RATE * counts[:, None].expand(4, 2))


def test_one_table_looked_up_twice(kind):
    runs = pair(kind, "adagrad", rows=4091)
    for model, optimizer in runs:
        (loss_of(model, 0, 4091) + loss_of(model, 0, 4091) + loss_of(model, 1, 4091)).backward()
        optimizer.step()
    assert_same_model(runs[0][0], runs[1][0])


def test_a_table_whose_rows_are_not_used_takes_no_step(kind):
    weights = weights_for(9, 3)
    model = sparse.ShardedEmbeddingCollection(
        {key: table_of(weights, kind, "adam") for key in "ab"}
    )
    plain = nn.ModuleDict({key: plain_table(weights) for key in "ab"})
    optimizers, ids = (
        (optimizer_for(model, "adam"), optimizer_for(plain, "adam", False)),
        torch.arange(4),
    )
    for key in "abab":
        model({"a": ids, "b": ids})[key].sin().sum().backward()
        plain[key](ids).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key in "ab":
        assert_holds(model[key], plain[key].weight)


def test_two_micro_batches_equal_a_double_batch(kind):
    (model, optimizer), (reference, plain) = pair(kind, "adagrad", backward_passes_per_step=2)
    for step in (0, 2):
        loss_of(model, step, 9).backward()
        loss_of(model, step + 1, 9).backward()
        (loss_of(reference, step, 9) + loss_of(reference, step + 1, 9)).backward()
        for each in (optimizer, plain):
            each.step()
            each.zero_grad()
    assert_same_model(model, reference)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_drops_the_gradient(kind, set_to_none):
    runs = pair(kind)
    for model, optimizer in runs:
        loss_of(model, 0, 9).backward()
        optimizer.zero_grad(set_to_none)
        optimizer.step(lambda model=model: loss_of(model, 1, 9).backward())
    assert_same_model(runs[0][0], runs[1][0])


@pytest.mark.parametrize("placement", ["rows", "replicated"])
def test_clipping_by_norm_sees_the_whole_gradient(kind, placement):
    is_ordinary = kind == "unfused" and (placement == "replicated" or hvd.size() == 1)
    if is_ordinary and torch.__version__ < "2.2":
        pytest.skip("this PyTorch cannot clip sparse gradients")
    runs, norms = pair(kind, placement=placement), []
    runs[1][0].table.sparse = False
    for model, optimizer in runs:
        loss_of(model, 0, 9).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    assert_close(*norms)
    assert_same_model(runs[0][0], runs[1][0])


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this PyTorch scales only on GPUs")
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(kind):
    (model, optimizer), (reference, plain) = pair(kind, "adagrad")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        overflow = model.table(torch.tensor([0])).sum() * (1e38 if step == 1 else 0)
        scaler.scale(loss_of(model, step, 9) + overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    for step in (0, 2):
        loss_of(reference, step, 9).backward()
        plain.step()
        plain.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_model(model, reference)


@pytest.mark.parametrize("by", ["scheduler", "function", "attribute"])
def test_a_scheduled_rate(by):
    table = sparse.ShardedEmbedding(1, 1, optimizer=sparse.SGD(), initializer=0)
    optimizer = optimizer_for(table)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 if by == "scheduler" else 0)
    for step in range(3):
        rates = {"scheduler": None, "function": lambda n: RATE / 2**n, "attribute": RATE / 2**step}
        table.optimizer.lr = rates[by]
        table(torch.tensor([0])).sum().backward()
        optimizer.step()
        scheduler.step()
    assert_holds(table, torch.tensor([[-1.75 * RATE]]))


@pytest.mark.parametrize("method", ["sgd", "adagrad"])
@pytest.mark.parametrize("placement", ["rows", "rank:0", "replicated"])
def test_a_rank_that_has_joined_goes_on_serving_its_rows(kind, method, placement):
    (model, optimizer), (reference, plain) = pair(kind, method, placement=placement)
    for step in range(2 * hvd.rank()):
        optimizer.param_groups[0]["lr"] = RATE / (step + 1)
        (4 * loss_of(model, step, 9)).backward()
        for parameter in model.parameters():
            parameter.grad /= 4
        optimizer.step()
        optimizer.zero_grad()
    hvd.join()
    hvd.broadcast_parameters(model.head.state_dict(), hvd.size() - 1)
    for step in range(2 * hvd.size() - 2):
        plain.param_groups[0]["lr"] = RATE / (step + 1)
        loss_of(reference, step, 9, range(step // 2 + 1, hvd.size())).backward()
        plain.step()
        plain.zero_grad()
    assert_same_model(model, reference)


def test_a_stock_optimizer_may_need_dense_gradients():
    weights = weights_for(9, 3)
    models = Model(table_of(weights, "unfused", placement="rows")), Model(plain_table(weights))
    models[1].table.sparse = False
    optimizers = [torch.optim.AdamW(model.parameters(), RATE, eps=1e-3) for model in models]
    optimizers[0] = hvd.DistributedOptimizer(optimizers[0], sparse_as_dense=True)
    for model, optimizer in zip(models, optimizers, strict=True):
        for step in range(2):
            loss_of(model, step, 9).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_model(*models)


def test_broadcasts_and_checks_leave_shards_alone(kind, monkeypatch):
    monkeypatch.setattr(settings, "verify_every", 1)
    runs = pair(kind, "adagrad")
    for step in range(2):
        for model, optimizer in runs:
            loss_of(model, step, 9).backward()
            optimizer.step()
            optimizer.zero_grad()
        model, optimizer = runs[0]
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.mirror(model, optimizer, trainer=types.SimpleNamespace(clipped=[*model.parameters()]))
    assert_same_model(model, runs[1][0])


def test_all_tables_share_three_exchanges_of_distinct_ids():
    tables = {name: table_of(weights_for(64, 256), "fused", placement="rows") for name in "abc"}
    model = sparse.ShardedEmbeddingCollection(tables)
    optimizer, counts = optimizer_for(model), [hvd.stats()["collectives"]["alltoall"]]
    outputs = model({name: torch.arange(64).repeat(10) for name in tables})
    counts.append(hvd.stats()["collectives"]["alltoall"])
    sum(output.sum() for output in outputs.values()).backward()
    optimizer.step()
    counts.append(hvd.stats()["collectives"]["alltoall"])
    # Two that carry no data say how large the gradient is, and that the ranks step.
    assert [after["operations"] - counts[0]["operations"] for after in counts[1:]] == [2, 5]
    assert counts[2]["bytes"] - counts[0]["bytes"] < 2 * (3 * 64 * 256 * 4)


def test_dense_gradients_are_reduced_while_the_tables_are_under_way(several_ranks):
    """Rank 0 holds its tables' gradient back until the others' dense one has come. If they
    waited for the tables first, this would end in the error of a deadlock."""
    (model, optimizer), _ = pair("fused")
    rows = model.table(torch.arange(9))
    loss = model.head(rows).sum()
    if hvd.rank() == 0:
        rows.register_hook(lambda _: backward_hooks.end_backward())
    loss.backward()
    optimizer.step()
    hvd.verify_mirrored(model)


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_rows_may_travel_in_16_bits(kind, compression):
    weights, dtype = weights_for(9, 3), {"fp16": torch.float16, "bf16": torch.bfloat16}[compression]
    table = table_of(weights, kind, compression=getattr(hvd.Compression, compression))
    assert torch.equal(table(torch.arange(9)), weights.to(dtype).float())


def test_16_bits_halve_the_traffic(several_ranks):
    def sent(**options):
        table = table_of(weights_for(64, 256), "fused", placement="rank:0", **options)
        before = hvd.stats()["collectives"]["alltoall"]["bytes"]
        table(torch.arange(64 if hvd.rank() else 0))  # Its own rows would count, too.
        return hvd.broadcast_object(hvd.stats()["collectives"]["alltoall"]["bytes"] - before)

    assert sent(compression=hvd.Compression.fp16) < 0.6 * sent()


def test_tables_whose_names_and_seeds_count_up_start_differently():
    tables = [sparse.ShardedEmbedding(1, 4, name=f"t{n}", seed=n) for n in range(10, 30)]
    assert len({tuple(table.gather()[1][0].tolist()) for table in tables}) == len(tables)


def test_initial_rows_depend_only_on_seed_name_and_key():
    def rows(count=500, name="a", **options):
        table = sparse.ShardedEmbedding(count, 40, name=name, **options)
        return table(torch.arange(500)).detach()

    first = rows(placement="rank:0")
    for placement in placements():
        assert torch.equal(rows(900, placement=placement), first)
        assert torch.equal(rows(None, placement=placement, optimizer=sparse.SGD()), first)
    samples = torch.stack([first, rows(name="b"), rows(seed=1), first.roll(1, 0), first.roll(1, 1)])
    assert_close(samples.flatten(1).cov(), torch.eye(5), rtol=0, atol=0.04)
    chances = torch.tensor([0.01, 0.2, 0.5, 0.8, 0.99])
    assert_close(torch.special.ndtr(first.quantile(chances)), chances, rtol=0, atol=0.01)
    uniform = rows(initializer=sparse.Uniform(1, 3))
    assert_close(uniform.quantile(chances), 1 + 2 * chances, rtol=0, atol=0.03)
    assert 0.95 < rows(initializer=sparse.TruncatedNormal(0, 0.5)).abs().max() <= 1


def test_short_names_may_be_used_again_and_again():
    tables = [sparse.ShardedEmbedding(2, 1, name=f"t{n}") for _ in range(4) for n in range(26)]
    assert all(table(torch.tensor([0])).shape == (1, 1) for table in tables)


def test_the_plan_is_the_same_on_all_ranks():
    large = sparse.ShardedEmbedding(100_000, 8, name="large", optimizer=sparse.SGD())
    assert "large: 100000 x 8, rows\nrank 0: holds about" in sparse.plan(large)
    assert len(set(hvd.allgather_object(sparse.ShardedEmbedding(1, 8).placement))) == 1


def test_an_id_out_of_range_raises_on_every_rank_and_changes_nothing():
    dynamic = sparse.ShardedEmbedding(None, 2, optimizer=sparse.SGD())
    model = sparse.ShardedEmbeddingCollection(
        {"a": dynamic, "b": sparse.ShardedEmbedding(4, 2, name="users")}
    )
    last = hvd.size() - 1
    for wrong in (4, -1):
        ids = torch.tensor([0, wrong if hvd.rank() == last else 1])
        with pytest.raises(
            ValueError, match=rf"'users' has 4 rows, and no id {wrong} \(on rank {last}\)"
        ):
            model({"a": ids, "b": ids})
    assert dynamic.gather()[0].tolist() == []


def test_ranks_that_disagree_get_an_error(several_ranks):
    ids, odd = torch.tensor([0]), hvd.rank() == 1
    with pytest.raises(HorovodInternalError, match="'odd' with other options"):
        sparse.ShardedEmbedding(4, 2 + odd, name="odd", placement="rank:0")(ids)
    table = sparse.ShardedEmbedding(4, 2, optimizer=sparse.SGD(1 + odd))
    output = table(ids)
    with pytest.raises(HorovodInternalError, match=r"rank 0 runs backward .* rank 1 looks rows up"):
        table(ids) if odd else output.sum().backward()
    optimizer = optimizer_for(table)
    table(ids).sum().backward()
    with pytest.raises(HorovodInternalError, match="learning rate is 2 on rank 1"):
        optimizer.step()
    if odd:
        hvd.join()
        return
    with pytest.raises(HorovodInternalError, match=r"gathers .* rank 1 has joined"):
        table.gather()
    hvd.join()


def test_what_would_train_wrongly_is_refused():
    table = sparse.ShardedEmbedding(4, 2, optimizer=sparse.SGD(1))
    with pytest.raises(ValueError, match="only op=Average or Sum"):
        optimizer_for(table, op=hvd.Adasum)
    if hasattr(torch.optim, "Adafactor"):
        stock = sparse.ShardedEmbedding(4, 2, placement="rows")
        with pytest.raises(ValueError, match="Adafactor needs a whole variable"):
            hvd.DistributedOptimizer(torch.optim.Adafactor(stock.parameters()))
    with pytest.raises(RuntimeError, match=r"use backward\(\)"):
        torch.autograd.grad(table(torch.tensor([0])).sum(), list(table.parameters()))
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(table)
    table(torch.tensor([0])).sum().backward()
    nn.utils.clip_grad_value_(table.parameters(), 0.01)
    with pytest.raises(ValueError, match="can be scaled"):
        optimizer_for(table).step()
    optimizer_for(table, distributed=False).step()
    with pytest.raises(RuntimeError, match="wrap the optimizer"):
        table(torch.tensor([0]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sparse.ShardedEmbedding(4, 0), "width must be from 1"),
        (lambda: sparse.ShardedEmbedding(-1, 2), "number of rows"),
        (lambda: sparse.ShardedEmbedding(4.5, 2), "must be an integer"),
        (lambda: sparse.ShardedEmbedding(4, 2, placement="row"), "'row' is not a placement"),
        (lambda: sparse.ShardedEmbedding(4, 2, placement="rank:9"), "rank 9 is not among"),
        (lambda: sparse.ShardedEmbedding(4, 2, capacity=3), "for dynamic tables"),
        (lambda: sparse.ShardedEmbedding(None, 2), "needs a fused optimizer"),
        (lambda: sparse.ShardedEmbedding(4, 2, optimizer="sgd"), "must be a fused one"),
        (lambda: sparse.ShardedEmbedding(4, 2, optimizer=sparse.Adam(betas=(1, 1))), "betas"),
        (lambda: sparse.ShardedEmbedding(4, 2)(torch.ones(2)), "must be int32 or int64"),
        (lambda: sparse.ShardedEmbedding(4, 2).double()(torch.tensor([0])), "must stay float32"),
        (lambda: sparse.ShardedEmbeddingBag(4, 2, "max"), "mode must be"),
        (lambda: sparse.ShardedEmbeddingBag(4, 2)(*torch.tensor([[0, 0], [0, 3]])), "offsets"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
