"""Tables on a GPU, against one process on the whole batch and against tables on the host."""

import contextlib
import random
import sys
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from jobs import in_matrix
from ranks.tables import (
    RATE,
    Model,
    assert_holds,
    ids_for,
    optimizer_for,
    placements,
    plain_table,
    table_of,
    weights_for,
)
from roundel.common.exceptions import HorovodInternalError
from roundel.torch import sparse
from roundel.torch._compat import GradScaler, as_ordinary_tensors
from roundel.torch._optim import sparse_momentum
from roundel.torch._tables import shard
from roundel.torch.sparse import _ddp

ROWS = 9
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def host_waits(gpu):
    """Gives a context manager that appends the number of waits inside it to a list."""

    @contextlib.contextmanager
    def on_stand_in(counts):
        before = sys.modules["fake_gpu"].host_waits
        yield
        counts.append(sys.modules["fake_gpu"].host_waits - before)

    @contextlib.contextmanager
    def on_gpu(counts):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(each.message) for each in caught))

    return on_stand_in if "fake_gpu" in sys.modules else on_gpu


def moved(tensor, device):
    if tensor is None:
        return None
    return tensor.detach().to(device).clone().requires_grad_(tensor.requires_grad)


def random_bags(chance, rows, weighted):
    """Some bags are empty, and so are some batches."""
    lengths = [chance.choice([0, 1, 1, 2, 5]) for _ in range(chance.choice([0, 1, 4, 4]))]
    dtype = chance.choice([torch.int32, torch.int64])
    ids = torch.tensor([chance.randrange(rows) for _ in range(sum(lengths))], dtype=dtype)
    offsets = torch.tensor([0, *lengths]).cumsum(0)[:-1].to(dtype)
    weights = torch.tensor([chance.uniform(0.5, 2) for _ in ids], requires_grad=True)
    return ids, offsets, weights if weighted else None


def pooled(table, mode, padding, ids, offsets, weights):
    kept = torch.tensor([id != padding for id in ids.tolist()], dtype=torch.float32)
    if mode is None:
        return table(ids) * kept[:, None]
    bags = torch.bucketize(torch.arange(len(ids)), offsets, right=True) - 1
    shares = (torch.arange(len(offsets))[:, None] == bags) * kept
    shares = shares if weights is None else shares * weights
    divisors = {
        "sum": torch.ones(len(offsets)),
        "mean": shares.sum(1).clamp(min=1e-9),
        "sqrtn": shares.square().sum(1).clamp(min=1e-9).sqrt(),
    }
    return shares @ table(ids) / divisors[mode][:, None]


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [*range(8), *map(in_matrix, range(8, 24))])
def test_any_tables_train_as_in_one_process(gpu, seed):
    """Most are on the GPU. Others share the call with them, and so do ids on the host."""
    chance = random.Random(seed)
    method, op = ["sgd", "adagrad", "adam"][seed % 3], chance.choice([hvd.Average, hvd.Sum])
    poolings, tables, plain = {}, {}, nn.ModuleDict()
    for name in "abcde"[: chance.randint(1, 5)]:
        weights = weights_for(chance.choice([1, 2, 9, 50]), chance.choice([1, 16, 37]), seed)
        mode, padding = chance.choice([None, "sum", "mean", "sqrtn"]), chance.choice([None, 0, 1])
        options = {"module": sparse.ShardedEmbeddingBag, "mode": mode} if mode else {}
        options |= {"placement": chance.choice(placements()), "padding_idx": padding}
        where = "gpu" if name == "a" else chance.choice(["gpu"] * 4 + ["unfused", "fused"])
        table = table_of(weights, "fused" if where == "fused" else "unfused", method, **options)
        tables[name] = table.to(gpu) if where == "gpu" else table
        plain[name], poolings[name] = plain_table(weights), (mode, padding)
    model = sparse.ShardedEmbeddingCollection(tables)
    optimizers = optimizer_for(model, method, op=op), optimizer_for(plain, method, False)
    divisor = hvd.size() if op == hvd.Average else 1
    for _ in range(3):
        loss, inputs, expected = 0, {}, {}
        for name, (mode, padding) in poolings.items():
            for rank in range(hvd.size()):
                weighted = mode is not None and chance.random() < 0.5
                bags = random_bags(chance, plain[name].num_embeddings, weighted)
                output = pooled(plain[name], mode, padding, *bags)
                loss = loss + output.sin().sum()
                is_on_host = chance.random() < 0.2 and tables[name].gauge.is_cuda
                if rank == hvd.rank():
                    given = tuple(moved(each, "cpu" if is_on_host else gpu) for each in bags)
                    inputs[name], expected[name] = given if mode else given[0], (output, bags[2])
        (loss / divisor).backward()
        if method == "adam":  # It would move the padding's row, which the product has listed.
            for name, (_, padding) in poolings.items():
                grad = plain[name].weight.grad.coalesce()
                kept = grad.indices()[0] != (-1 if padding is None else padding)
                plain[name].weight.grad = torch.sparse_coo_tensor(
                    grad.indices()[:, kept], grad.values()[kept], grad.shape
                )
        outputs = model(inputs)
        sum(output.sin().sum() for output in outputs.values()).backward()
        for name, (output, weights) in expected.items():
            assert outputs[name].device == gpu
            assert_close(outputs[name].detach().cpu(), output, **CLOSE)
            if weights is not None:
                assert_close(inputs[name][2].grad.cpu(), weights.grad * divisor, **CLOSE)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=seed % 2 == 0)
    for name, table in tables.items():
        assert_holds(table, plain[name].weight, **CLOSE)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize("compression", ["none", "fp16", "bf16"])
def test_the_results_are_those_of_a_table_on_the_host(gpu, mode, compression):
    """The padding is outside the table, and the second bag's weights add up to zero."""
    options = {"mode": mode, "padding_idx": ROWS, "include_last_offset": True, "placement": "rows"}
    options["compression"] = getattr(hvd.Compression, compression)
    ids = torch.tensor([[hvd.rank(), ROWS, 4], [5, 8, ROWS], [ROWS] * 3])
    weights = torch.tensor([[2, torch.nan, 0.5], [1, -1, 3], [1, 1, 1]], requires_grad=True)
    results = []
    for device in ("cpu", gpu):
        table = sparse.ShardedEmbeddingBag.from_pretrained(weights_for(ROWS, 3), **options)
        table, given = table.to(device), moved(weights, device)
        offsets = torch.tensor([0, 0, 4, 9]).to(device)
        outputs = [table(ids.to(device), None, given), table(ids.flatten().to(device), offsets)]
        torch.cat(outputs).sin().sum().backward()
        with as_ordinary_tensors():
            tensors = [*outputs, given.grad, table.weight.grad.to_dense(), table.gauge.grad]
            results.append([tensor.detach().cpu() for tensor in tensors])
    assert_close(*results)


@pytest.mark.parametrize("placement", ["rows", "replicated"])
def test_a_large_batch_with_a_few_frequent_ids(gpu, placement):
    """It is larger than the fusion buffer, and PyTorch has other kernels for over 3072 ids."""
    weights = weights_for(30_000, 32)
    table = table_of(weights, "unfused", placement=placement).to(gpu)
    ids = [
        torch.cat([ids_for(0, rank, 30_000, 30_000), ids_for(1, rank, 3, 5000)])
        for rank in range(hvd.size())
    ]
    optimizer, output = optimizer_for(table, op=hvd.Sum), table(ids[hvd.rank()].to(gpu))
    assert torch.equal(output.detach().cpu(), weights[ids[hvd.rank()]])
    (output * weights[:1].to(gpu)).sum().backward()
    optimizer.step()
    counts = torch.cat(ids).bincount(minlength=30_000)[:, None]
    assert_holds(table, weights - RATE * counts * weights[:1], **CLOSE)
    hvd.verify_mirrored(table)


def collection_on(gpu):
    tables = {}
    for index, placement in enumerate(placements() * 2):
        options = {"module": sparse.ShardedEmbeddingBag} if index % 2 else {}
        weights = weights_for(ROWS, 3 + index % 3)
        tables[f"t{index}"] = table_of(weights, "unfused", placement=placement, **options)
    return sparse.ShardedEmbeddingCollection(tables).to(gpu)


def inputs_on(gpu, model):
    ids = ids_for(0, hvd.rank(), ROWS, 6).to(gpu)
    bags = ids, torch.tensor([0, 2]).to(gpu), moved(torch.ones(6, requires_grad=True), gpu)
    inputs = dict.fromkeys(model, ids.view(2, 3))
    return inputs | {"t1": bags, "t5": bags[:2]}


def test_a_lookup_waits_for_the_gpu_once_and_backward_and_step_never(gpu, host_waits):
    model = collection_on(gpu)
    optimizer, inputs = optimizer_for(model, backward_passes_per_step=2), inputs_on(gpu, model)
    for _ in range(5):  # The guard checks steps 4 and 8.
        counts = []
        for _ in range(2):
            with host_waits(counts):
                outputs = model(inputs)
            with host_waits(counts):
                sum(output.sum() for output in outputs.values()).backward()
        with host_waits(counts):
            optimizer.step()
            optimizer.zero_grad()
    assert counts == [1, 0, 1, 0, 0]


def test_tables_of_one_width_share_their_exchanges_of_distinct_ids(gpu):
    tables = {name: table_of(weights_for(64, 256), "unfused", placement="rows") for name in "abc"}
    model = sparse.ShardedEmbeddingCollection(tables).to(gpu)

    def traffic(names):
        before = hvd.stats()["collectives"]["alltoall"]
        outputs = model(dict.fromkeys(names, torch.arange(64).repeat(10).to(gpu)))
        sum(output.sum() for output in outputs.values()).backward()
        after = hvd.stats()["collectives"]["alltoall"]
        return {key: after[key] - before[key] for key in ("operations", "bytes")}

    one, three = traffic("a"), traffic("abc")
    assert one["operations"] == three["operations"]
    assert three["bytes"] < 2.1 * (3 * 64 * 256 * 4)


def pair(gpu, method="sgd", placement="rows", **options):
    weights = weights_for(ROWS, 3)
    model = Model(table_of(weights, "unfused", placement=placement)).to(gpu)
    reference = Model(plain_table(weights))
    return [
        (model, optimizer_for(model, method, **options)),
        (reference, optimizer_for(reference, method, False)),
    ]


def loss_of(model, step, ranks=None):
    """This rank's, or for a plain model the mean of the ranks'."""
    if isinstance(model.table, sparse.Table):
        return model(ids_for(step, hvd.rank(), ROWS).to(model.head.weight.device))
    ranks = range(hvd.size()) if ranks is None else ranks
    return sum(model(ids_for(step, rank, ROWS)) for rank in ranks) / hvd.size()


def assert_same_model(model, reference):
    assert_holds(model.table, reference.table.weight)
    assert_close(model.head.weight.detach().cpu(), reference.head.weight.detach(), **CLOSE)
    hvd.verify_mirrored(model)


@pytest.mark.parametrize("placement", ["rows", "replicated"])
def test_gradients_accumulate_over_lookups_and_passes(gpu, placement):
    runs = pair(gpu, "adagrad", placement, backward_passes_per_step=2)
    for model, optimizer in runs:
        for step in (0, 3):
            (loss_of(model, step) + loss_of(model, step + 1)).backward()
            loss_of(model, step + 2).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_model(runs[0][0], runs[1][0])


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("kind", ["table", "table under DDP", "embedding"])
@pytest.mark.parametrize(("nesterov", "set_to_none"), [(False, True), (True, False)])
def test_the_momentum_of_replicated_rows_is_dense(gpu, kind, nesterov, set_to_none):
    weights = weights_for(ROWS, 3)
    table = table_of(weights, "unfused", placement="replicated")
    table = plain_table(weights) if kind == "embedding" else table
    model, reference = Model(table).to(gpu), Model(plain_table(weights))
    for each in (model, reference):
        each.head.requires_grad_(False)
    optimizer, plain = (
        torch.optim.SGD(m.parameters(), RATE, 0.9, nesterov=nesterov, foreach=False)
        for m in (model, reference)
    )
    if kind == "table under DDP":  # Its C++ part does not run on the fake GPU.
        _ddp._leaving_tables(lambda *_: None)(None, model)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer)
    for step in range(5):
        model(ids_for(step, hvd.rank(), ROWS).to(gpu)).backward()
        loss_of(reference, step).backward()
        for each in (optimizer, plain):
            each.step()
        assert table.weight.grad.is_sparse
        for each in (optimizer, plain):
            each.zero_grad(set_to_none)
    assert not optimizer.state[table.weight]["momentum_buffer"].is_sparse
    assert_close(table.weight.detach().cpu(), reference.table.weight.detach(), **CLOSE)


@pytest.mark.parametrize("where", ["on one rank", "on the host"])
def test_a_dense_momentum_from_a_checkpoint_goes_on(gpu, monkeypatch, where):
    device, weights = gpu if where == "on one rank" else "cpu", weights_for(ROWS, 3)
    table = plain_table(weights).to(device)
    stock = torch.optim.SGD(table.parameters(), 1, 0.5, nesterov=True, foreach=False)
    stock.state[table.weight]["momentum_buffer"] = torch.ones(ROWS, 3).to(device)
    optimizer = hvd.DistributedOptimizer(stock)
    if where == "on one rank":
        monkeypatch.setattr(sparse_momentum, "_native", types.SimpleNamespace(size=lambda: 1))
    table(torch.tensor([0]).to(device)).sum().backward()
    optimizer.step()
    expected = weights_for(ROWS, 3) - 0.25
    expected[0] -= 1.5
    assert_close(table.weight.detach().cpu(), expected)


def test_a_gradient_that_keeps_accumulating_stays_small(gpu, monkeypatch):
    monkeypatch.setattr(shard, "_FEW_ROWS", 20)
    table = table_of(weights_for(ROWS, 1), "unfused", placement="replicated").to(gpu)
    for _ in range(10):
        table(torch.arange(5).to(gpu)).sum().backward()
        assert table.weight.grad._nnz() <= max(20, 5 * hvd.size())
    assert table.weight.grad.to_dense().flatten().tolist() == pytest.approx([10] * 5 + [0] * 4)


def test_a_table_that_is_unused_or_frozen_takes_no_step(gpu):
    weights, ids = weights_for(ROWS, 3), torch.arange(4)
    model = sparse.ShardedEmbeddingCollection({key: table_of(weights, "unfused") for key in "abc"})
    plain = nn.ModuleDict({key: plain_table(weights) for key in "abc"})
    model.to(gpu)["c"].requires_grad_(False)
    optimizers = optimizer_for(model, "adam"), optimizer_for(plain, "adam", False)
    for key in "abab":
        outputs = model(dict.fromkeys("abc", ids.to(gpu)))
        (outputs[key] + outputs["c"]).sin().sum().backward()
        (plain[key](ids) + weights[ids]).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key in "abc":
        assert_holds(model[key], plain[key].weight)


def test_one_table_under_two_keys_with_outputs_that_are_written_to(gpu):
    weights, ids = weights_for(ROWS, 3), torch.tensor([[1, 2], [2, 8]])
    table, plain = table_of(weights, "unfused", placement="rows").to(gpu), plain_table(weights)
    optimizers = optimizer_for(table), optimizer_for(plain, distributed=False)
    both = sparse.ShardedEmbeddingCollection({"a": table, "b": table})
    outputs = both({"a": ids.to(gpu).T, "b": ids.to(gpu)[0, 1]})
    for a, b in (outputs.values(), (plain(ids.T), plain(ids[0, 1]))):
        (a.sin().sum() + b.relu_().sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_holds(table, plain.weight)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lookup_without_autograd(gpu, mode):
    weights = weights_for(ROWS, 3)
    table = table_of(weights, "unfused", module=sparse.ShardedEmbeddingBag, placement="rows").to(
        gpu
    )
    with mode():
        output = table(torch.tensor([[1, 2]]).to(gpu))
        assert not output.requires_grad
        assert_close(output.cpu()[0], weights[1:3].mean(0))


def test_rows_stay_float32_under_autocast(gpu):
    model = collection_on(gpu)
    inputs = inputs_on(gpu, model)
    inputs["t1"] = *inputs["t1"][:2], inputs["t1"][2].bfloat16()
    expected = model(inputs)
    with torch.autocast("cpu" if "fake_gpu" in sys.modules else "cuda", torch.bfloat16):
        outputs = model(inputs)
    for name, output in outputs.items():
        assert output.dtype is torch.float32
        assert torch.equal(output, expected[name])


def has_sparse_norm():
    return "SparseCPU" in torch._C._dispatch_dump("aten::linalg_vector_norm")


def clip_by_norm(model, limit):
    for parameter in model.parameters():
        if not has_sparse_norm() or not isinstance(model.table, sparse.Table):
            parameter.grad = parameter.grad.to_dense()
    return nn.utils.clip_grad_norm_(model.parameters(), limit, foreach=False)


@pytest.mark.parametrize("placement", ["rows", "rank:0", "replicated"])
def test_clipping_by_norm_sees_the_whole_gradient(gpu, placement):
    runs, norms = pair(gpu, placement=placement), []
    for model, optimizer in runs:
        loss_of(model, 0).backward()
        norms.append(clip_by_norm(model, 0.1).cpu())
        optimizer.step()
    assert_close(*norms)
    assert_same_model(runs[0][0], runs[1][0])


@pytest.mark.parametrize("placement", ["rows", "rank:0"])
def test_a_write_and_a_penalty_cover_the_whole_weight(gpu, placement):
    runs = pair(gpu, placement=placement)
    for model, optimizer in runs:
        model.table.weight.data[[1, 4]] = 0
        (loss_of(model, 0) + model.table.weight.norm()).backward()
        optimizer.step()
    assert_same_model(runs[0][0], runs[1][0])


def test_a_sparse_gradient_has_the_norm_of_the_dense_one(gpu):
    (model, _), _ = pair(gpu)
    for step in range(2):
        loss_of(model, step).backward()
        gradient = model.table.weight.grad
        assert_close(gradient._values().norm().cpu(), gradient.to_dense().norm().cpu())


def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(real_gpu):
    (model, optimizer), (reference, plain) = pair(real_gpu, "adagrad")
    scaler = GradScaler(init_scale=1024)
    for step in range(3):
        overflow = model.table(torch.tensor([0]).to(real_gpu)).sum() * (1e38 if step == 1 else 0)
        scaler.scale(loss_of(model, step) + overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    for step in (0, 2):
        loss_of(reference, step).backward()
        plain.step()
        plain.zero_grad()
    assert scaler.get_scale() == 512
    assert_same_model(model, reference)


@pytest.mark.parametrize("placement", ["rows", "rank:0", "replicated"])
def test_an_overflow_in_one_shard_shows_in_a_gradient_of_every_rank(gpu, placement):
    table = table_of(weights_for(ROWS, 3), "unfused", placement=placement).to(gpu)
    (table(torch.tensor([0]).to(gpu)).sum() * (torch.inf if hvd.rank() == 0 else 1)).backward()
    assert not table.gauge.grad.cpu().isfinite().any()


@pytest.mark.parametrize("placement", ["rows", "rank:0", "replicated"])
def test_a_rank_that_has_joined_goes_on_serving_its_rows(gpu, placement):
    """The gradient is scaled between two passes and clipped after them, so both factors count."""
    (model, optimizer), (reference, plain) = pair(gpu, "sgd", placement, backward_passes_per_step=2)

    def take_step(model, optimizer, step, ranks=None):
        optimizer.param_groups[0]["lr"] = RATE / (step + 1)
        loss_of(model, step, ranks).backward()
        for parameter in model.table.parameters():
            parameter.grad /= 4
        ids = ids_for(step + 9, hvd.rank(), ROWS).to(gpu)
        if ranks is None:
            checkpoint(model, ids, use_reentrant=False).backward()
        else:
            loss_of(model, step + 9, ranks).backward()
        clip_by_norm(model, 0.5)
        optimizer.step()
        optimizer.zero_grad()

    for step in range(3 * hvd.rank()):
        take_step(model, optimizer, step)
    hvd.join()
    for step in range(3 * hvd.size() - 3):
        take_step(reference, plain, step, range(step // 3 + 1, hvd.size()))
    assert_same_model(model, reference)


def test_a_rank_that_has_joined_serves_several_tables_in_one_call(gpu):
    """It joins between a lookup and its backward. One table is frozen, and one is on the host."""
    results = []
    for device in ("cpu", gpu):
        model = collection_on(device)
        model["host"] = table_of(weights_for(ROWS, 3), "unfused", placement="rows")
        model["t4"].requires_grad_(False)
        optimizer, inputs = optimizer_for(model), inputs_on(device, model)
        for _ in range(3):
            outputs = model(inputs)
            if hvd.rank() == 0 and hvd.size() > 1:
                break
            sum(output.sin().sum() for output in outputs.values()).backward()
            optimizer.step()
            optimizer.zero_grad()
        hvd.join()
        results.append([table.gather()[1] for table in model.values()])
    assert not torch.equal(results[0][0], weights_for(ROWS, 3))
    assert_close(*results)


def test_a_join_accepts_an_old_gradient_of_a_table_without_an_optimizer(gpu):
    table = table_of(weights_for(ROWS, 1), "unfused", placement="replicated").to(gpu)
    table(torch.tensor([0]).to(gpu)).sum().backward()
    hvd.join()
    assert table.weight.grad.to_dense().sum().item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([0, 4], [0], "'users' has 4 rows, and no id 4"),
        ([-1, 0], [0], "'users' has 4 rows, and no id -1"),
        ([0, 2**63 - 1], [0], f"'users' has 4 rows, and no id {2**63 - 1}"),
        ([0.0], [0], "must be int32 or int64, not float32"),
        ([0, 1], [0.0], "must be int32 or int64, not float32"),
        ([0, 1], [1], "must start at 0, never fall, and end with the 2 ids"),
        ([0, 1], [0, 3], "must start at 0, never fall, and end with the 2 ids"),
        ([0, 1], [0, 2, 1], "must start at 0, never fall, and end with the 2 ids"),
        ([0, 1], torch.arange(0), "must start at 0, never fall, and end with the 2 ids"),
    ],
)
def test_bad_input_on_one_rank_raises_on_every_rank(gpu, ids, offsets, message):
    tables = {name: sparse.ShardedEmbeddingBag(4, 2, name=name) for name in ("users", "songs")}
    model, last = sparse.ShardedEmbeddingCollection(tables).to(gpu), hvd.size() - 1
    good = torch.tensor([[3]]).to(gpu)
    bad = tuple(torch.as_tensor(each).to(gpu) for each in (ids, offsets))
    with pytest.raises(ValueError, match=rf"{message} \(on rank {last}\)"):
        model({"users": bad if hvd.rank() == last else good, "songs": good})
    assert_close(model["users"](good).detach().cpu()[0], model["users"].gather()[1][3])


@pytest.mark.parametrize("names", ["a", "ab"])
def test_ranks_that_disagree_about_a_device_get_an_error(gpu, several_ranks, names):
    model = sparse.ShardedEmbeddingCollection({n: sparse.ShardedEmbedding(4, 2) for n in "ab"})
    inputs = dict.fromkeys(names, torch.arange(4).to(gpu))
    (model["b"] if hvd.rank() == 1 else model).to(gpu)
    with pytest.raises(HorovodInternalError, match=r"Mismatched devices.* all ranks, or on none"):
        model(inputs)
    assert_close(model.to(gpu)(inputs)["a"].detach().cpu(), model["a"].gather()[1])


def test_ranks_that_disagree_about_backward_get_an_error(gpu, several_ranks):
    table, ids = sparse.ShardedEmbedding(4, 2).to(gpu), torch.tensor([0]).to(gpu)
    output = table(ids)
    with pytest.raises(HorovodInternalError, match=r"rank 0 runs backward .* rank 1 looks rows up"):
        table(ids) if hvd.rank() == 1 else output.sum().backward()


def test_lookups_on_the_host_and_the_gpu_run_backward_in_one_thread(gpu, monkeypatch):
    """Two threads would start the exchanges in an order that differs between the ranks."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    tables = [sparse.ShardedEmbedding(4, 2).to(device) for device in ("cpu", gpu)]
    threads = set()
    with torch.autograd.set_multithreading_enabled(True):
        outputs = [table(torch.arange(4).to(table.weight.device)) for table in tables]
        for output in outputs:
            output.register_hook(lambda _: threads.add(threading.get_ident()))
        sum(output.to(gpu).sum() for output in outputs).backward()
        assert not torch._C._is_multithreading_enabled()  # The stand-in has one thread anyway.
    assert threads == {threading.get_ident()}


class Recommender(nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(2)
        self.table, self.dense = table, nn.Linear(3, 1)

    def forward(self, ids):
        return self.dense(self.table(ids))


def train(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        clip_by_norm(model, 0.5)
        optimizer.step()


@pytest.mark.parametrize("kind", ["on the GPU", "on the host", "dynamic"])
def test_tables(gpu, kind, tmp_path):
    generator = torch.Generator().manual_seed(3)
    rows = torch.randn(11, 3, generator=generator)
    ids = torch.randint(11, (30, hvd.size(), 4, 2), generator=generator)
    expected = Recommender(nn.EmbeddingBag.from_pretrained(rows.clone(), freeze=False))
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), ids.flatten(1, 2))

    def build():
        dynamic = {"keys": torch.arange(11), "optimizer": sparse.SGD()} if kind == "dynamic" else {}
        table = sparse.ShardedEmbeddingBag.from_pretrained(rows, placement="rows", **dynamic)
        model = Recommender(table)
        (model.dense if kind == "on the host" else model).to(gpu)
        stock = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        return model, hvd.DistributedOptimizer(
            stock, model.named_parameters(), sparse_as_dense=True
        )

    data, path = ids[:, hvd.rank()].to(gpu), hvd.broadcast_object(tmp_path / "checkpoint")
    model, optimizer = build()
    train(model, optimizer, data[:2])
    sparse.save(path, model, optimizer)
    model, optimizer = build()
    sparse.load(path, model, optimizer)
    train(model, optimizer, data[2:])
    assert kind == "dynamic" or model.table.weight.is_cuda == (kind == "on the GPU")
    assert_close(model.table.gather()[1], expected.table.weight.detach(), rtol=1e-3, atol=1e-5)
    assert_close(
        model.dense.weight.detach().cpu(), expected.dense.weight.detach(), rtol=1e-3, atol=1e-5
    )
