import json
import os
import threading

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies
from hypothesis.extra.numpy import array_shapes

import roundel.torch as hvd
from roundel.torch import sparse

NAMES = "uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in NAMES.split() if hasattr(torch, name)]
OPS = {
    hvd.Sum: np.sum,
    hvd.Average: np.mean,
    hvd.Min: np.min,
    hvd.Max: np.max,
    hvd.Product: np.prod,
}


def of_all_ranks(shape, high=4):
    return np.random.default_rng(0).integers(1, high, (hvd.size(), *shape))


def mine(values, dtype=torch.float32):
    return torch.tensor(values[hvd.rank()]).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_allreduce_matches_numpy(dtype):
    values = of_all_ranks((5, 7))
    for op, reference in OPS.items():
        result = hvd.allreduce(mine(values, dtype), op=op)
        assert result.dtype == dtype
        assert result.tolist() == torch.tensor(reference(values, axis=0)).to(dtype).tolist()


# Ranks must draw the same examples, and shrinking would put them out of step.
@hypothesis.settings(
    derandomize=True, database=None, deadline=None, phases=[hypothesis.Phase.generate]
)
@hypothesis.given(array_shapes(min_dims=1, max_dims=4, min_side=0), strategies.data())
def test_any_shape_and_strides(shape, data):
    order = data.draw(strategies.permutations(range(len(shape))))
    stride = data.draw(strategies.integers(1, 2))
    values = of_all_ranks(shape, high=100)
    views = [block[::stride].transpose(order) for block in values]

    def view():
        return mine(values)[::stride].permute(order)

    def same(tensor, array):
        return tensor.shape == array.shape and np.array_equal(tensor.numpy(), array)

    assert same(hvd.allreduce(view(), op=hvd.Sum), sum(views))
    assert same(hvd.broadcast(view(), hvd.size() - 1), views[-1])
    assert same(hvd.allgather(view()), np.concatenate(views))
    target = view()
    assert hvd.allreduce_(target, op=hvd.Sum) is target
    assert same(target, sum(views))
    target = view()
    assert hvd.broadcast_(target, 0) is target
    assert same(target, views[0])


def test_results_keep_the_layout():
    images = torch.rand(2 * hvd.size(), 3, 4, 5).to(memory_format=torch.channels_last)
    for tensor in (images, images.clone().requires_grad_()):
        for collective in [
            hvd.allreduce,
            hvd.allgather,
            hvd.alltoall,
            hvd.reducescatter,
            lambda t: hvd.broadcast(t, 0),
        ]:
            result = collective(tensor)
            assert result.is_contiguous(memory_format=torch.channels_last)
            assert torch.equal(result, collective(tensor.contiguous()))
    assert hvd.allreduce(torch.ones(3, 4).t()).stride() == (1, 4)
    # Layouts may differ between ranks.
    values = torch.arange(12.0).view(3, 4)
    assert torch.equal(hvd.allreduce(values.t().contiguous().t() if hvd.rank() else values), values)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name", ["complex32", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"]
)
def test_dtypes_beyond_horovods(name):
    dtype = getattr(torch, name)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    base = torch.tensor([1 + 2j, -1j] if dtype.is_complex else [1, -0.5], dtype=wide)
    tensor = base.to(dtype)
    for result, expected in [
        (hvd.allreduce(tensor, op=hvd.Sum), base * hvd.size()),
        (hvd.allreduce_(tensor.clone()), base),
        (hvd.allreduce(tensor.conj()), base.conj()),
        (hvd.broadcast_((base * (hvd.rank() + 1)).to(dtype), 0), base),
        (hvd.allgather(tensor), base.repeat(hvd.size())),
    ]:
        assert result.dtype == dtype
        assert result.to(wide).tolist() == expected.tolist()


def test_alltoall():
    rank, size = hvd.rank(), hvd.size()
    assert hvd.alltoall(torch.arange(size) + 10 * rank).tolist() == [
        10 * r + rank for r in range(size)
    ]
    splits = [rank + destination for destination in range(size)]
    rows = torch.tensor([[rank, d] for d in range(size) for _ in range(splits[d])]).view(-1, 2)
    for output, received in [
        hvd.alltoall(rows, torch.tensor(splits, dtype=torch.int32)),
        hvd.alltoall(rows, splits),
        hvd.synchronize(hvd.alltoall_async(rows, np.array(splits))),
    ]:
        assert output.tolist() == [
            [source, rank] for source in range(size) for _ in range(source + rank)
        ]
        assert received.tolist() == splits
        assert received.dtype == torch.int32
    assert hvd.synchronize(hvd.alltoall_async(torch.ones(size)))[1].tolist() == [1] * size


def test_reducescatter():
    values = of_all_ranks((7, 2))
    expected = np.array_split(values.sum(0), hvd.size())[hvd.rank()].tolist()
    assert hvd.reducescatter(mine(values), op=hvd.Sum).tolist() == expected
    handle = hvd.reducescatter_async(
        mine(values), "w", hvd.Average, hvd.global_process_set, 2.0, hvd.size() / 2
    )
    torch.testing.assert_close(hvd.synchronize(handle), torch.tensor(expected).float())


def test_groups():
    values = of_all_ranks((hvd.size(), 2))

    def group():
        return [mine(values), mine(values, torch.int64).t().contiguous().t()]

    total, own = values.sum(0).tolist(), values.sum(0)[hvd.rank()][None].tolist()
    for results, expected in [
        (hvd.grouped_allreduce(iter(group()), op=hvd.Sum), total),
        (hvd.grouped_allreduce_(group(), op=hvd.Sum), total),
        (hvd.synchronize(hvd.grouped_allreduce_async(group(), op=hvd.Sum)), total),
        (hvd.synchronize(hvd.grouped_allreduce_async_(group(), op=hvd.Sum)), total),
        (hvd.grouped_allgather(group()), np.concatenate(values).tolist()),
        (hvd.synchronize(hvd.grouped_allgather_async(group())), np.concatenate(values).tolist()),
        (hvd.grouped_reducescatter(group(), op=hvd.Sum), own),
        (hvd.synchronize(hvd.grouped_reducescatter_async(group(), op=hvd.Sum)), own),
    ]:
        assert [result.tolist() for result in results] == [expected] * 2
        assert [result.dtype for result in results] == [torch.float32, torch.int64]
    assert hvd.grouped_allreduce([]) == []


@pytest.mark.parametrize("compression", [hvd.Compression.fp16, hvd.Compression.bf16])
def test_compression_in_the_engine_equals_casting(compression):
    tensor = torch.rand(5000, generator=torch.Generator().manual_seed(hvd.rank()))
    compressed, context = compression.compress(tensor)
    assert compressed.element_size() == 2
    for collective in (hvd.allreduce, hvd.reducescatter):
        expected = compression.decompress(collective(compressed), context)
        assert torch.equal(collective(tensor, compression=compression), expected)


def test_adasum_adds_orthogonal_vectors_and_averages_parallel_ones():
    group = [torch.eye(hvd.size())[hvd.rank()], torch.ones(3)]
    orthogonal, parallel = hvd.grouped_allreduce(group, op=hvd.Adasum)
    assert orthogonal.tolist() == [1] * hvd.size()
    torch.testing.assert_close(parallel, torch.ones(3))


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_sparse_allreduce_merges_duplicates_before_sending(op):
    def of_rank(rank):
        rows = [1, 1, 1, 2 + rank] if rank != 1 else []
        indices = torch.tensor([rows], dtype=torch.int64)
        return torch.sparse_coo_tensor(
            indices, torch.ones(len(rows), 2), (9, 2), check_invariants=True
        )

    before = hvd.stats()["bytes"]
    wait = hvd.sparse_allreduce_async(of_rank(hvd.rank()), "rows", op)
    expected = sum(of_rank(rank).to_dense() for rank in range(hvd.size()))
    assert torch.equal(wait().to_dense(), expected / (hvd.size() if op == hvd.Average else 1))
    assert hvd.stats()["bytes"] - before == (0 if hvd.rank() == 1 else 2 * (8 + 8))


def test_objects():
    rank, last = hvd.rank(), hvd.size() - 1
    assert hvd.broadcast_object(lambda: rank, last)() == last
    assert hvd.allgather_object({"x": "y" * rank}) == [{"x": "y" * r} for r in range(hvd.size())]
    with pytest.raises(TypeError if rank == 0 else hvd.HorovodInternalError, match="cannot pickle"):
        hvd.broadcast_object(threading.Lock())


def test_stats():
    before = hvd.stats()
    hvd.grouped_allreduce([torch.ones(3), torch.ones(5)], name="g")
    after = json.loads(json.dumps(hvd.stats()))
    assert [after[key] - before[key] for key in ("operations", "tensors", "bytes", "batches")] == [
        1,
        2,
        32,
        1,
    ]
    assert after["operations_per_batch"] == after["operations"] / after["batches"]
    assert (
        after["collectives"]["allreduce"]["bytes"]
        == before["collectives"]["allreduce"]["bytes"] + 32
    )
    assert len(after["seconds_waited"]) == hvd.size()


def test_operations_that_are_ready_together_fuse(several_ranks):
    before = hvd.stats()["batches"]
    for handle in [hvd.allreduce_async(torch.ones(1)) for _ in range(500)]:
        hvd.synchronize(handle)
    assert hvd.stats()["batches"] - before < 500


def test_copy_collectives_in_the_background():
    own = torch.tensor([hvd.rank()])
    assert hvd.synchronize(hvd.allgather_async(own)).tolist() == list(range(hvd.size()))
    assert hvd.synchronize(hvd.broadcast_async_(own, 0)) is own
    assert own == 0


def test_cross_ranks_count_the_hosts_that_have_this_local_rank():
    seats = hvd.allgather_object(hvd.local_rank())
    assert hvd.cross_size() == seats.count(hvd.local_rank())
    assert hvd.cross_rank() == seats[: hvd.rank()].count(hvd.local_rank())


def test_horovods_positional_arguments():
    tensor = torch.ones(2)
    assert hvd.allreduce(tensor, False, "a").tolist() == [hvd.size()] * 2
    assert hvd.allreduce(tensor, None, "a", hvd.Compression.fp16, hvd.Max, 2.0, 3.0)[0] == 6
    handle = hvd.allreduce_async(tensor, None, "a", hvd.Average, 2.0, 3.0, hvd.global_process_set)
    assert hvd.synchronize(handle)[0] == 6
    assert tensor.tolist() == [1, 1]


def test_int64_average_is_exact():
    assert hvd.allreduce(torch.tensor(2**53 + 1)).item() == 2**53 + 1


def test_bool():
    flags = torch.tensor([True, False, hvd.rank() == 0])
    assert hvd.allreduce(flags, op=hvd.Sum).tolist() == [True, False, True]
    assert hvd.allreduce(flags, op=hvd.Min).tolist() == [True, False, hvd.size() == 1]


def test_a_lazily_negated_view_keeps_its_sign():
    negated = torch.tensor([1 + 2j]).conj().imag
    assert hvd.allreduce(negated).item() == -2
    assert hvd.allreduce_(negated, op=hvd.Sum).item() == -2 * hvd.size()


def test_an_allreduce_in_place_writes_only_its_own_elements():
    whole = torch.ones(8)
    # A lazy clone shares its memory until one of the two is written.
    clone = getattr(torch, "_lazy_clone", torch.clone)(whole)
    hvd.allreduce_(clone[3:5], op=hvd.Sum)
    assert clone.tolist() == [1, 1, 1, hvd.size(), hvd.size(), 1, 1, 1]
    assert whole.tolist() == [1] * 8


def test_a_callers_denormal_mode_changes_nothing():
    tiny = torch.full((100,), 2.0**-140)
    assert torch.set_flush_denormal(hvd.rank() == 0)
    try:
        result = hvd.allreduce(tiny, op=hvd.Sum)
    finally:
        torch.set_flush_denormal(False)
    assert result[0].item() == 2.0**-140 * hvd.size()


def test_allgather_of_uneven_rows():
    result = hvd.allgather(torch.full((hvd.rank(), 2), hvd.rank()))
    assert result.tolist() == [[rank] * 2 for rank in range(hvd.size()) for _ in range(rank)]


def test_handles_in_any_order():
    order = np.random.default_rng(hvd.rank()).permutation(200).tolist()
    # Nothing but the handles keeps these tensors alive.
    handles = {i: hvd.allreduce_async_(torch.full((50,), float(i)), name=f"ü {i}") for i in order}
    while not hvd.poll(handles[0]):
        pass
    assert [hvd.synchronize(handles[i]).mean().item() for i in range(200)] == list(range(200))
    assert hvd.synchronize(handles[0]) is None


def test_arena_tensors():
    tensor = hvd.empty((300, 1000), dtype=torch.float64).fill_(hvd.rank())
    assert hvd.in_arena(tensor)
    assert hvd.in_arena(tensor[1:].t())
    assert not hvd.in_arena(tensor.clone())
    hvd.allreduce_(tensor, op=hvd.Sum)
    assert tensor.unique().tolist() == [sum(range(hvd.size()))]
    assert hvd.empty(3).dtype == torch.float32
    assert hvd.empty((0, 2), torch.bool).shape == (0, 2)


def test_waiting_releases_the_gil():
    # Rank 0's second thread must run while its first waits, or the other ranks never come.
    if hvd.rank() == 0:
        thread = threading.Timer(0.1, hvd.allreduce, [torch.ones(1)], {"name": "second"})
        thread.start()
    else:
        hvd.allreduce(torch.ones(1), name="second")
    assert hvd.allreduce(torch.ones(1), name="first", op=hvd.Sum) == hvd.size()
    if hvd.rank() == 0:
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_no_harm():
    tensor = hvd.empty(1000).fill_(7)
    child = os.fork()
    if child == 0:
        refused = False
        try:
            del tensor
            hvd.empty(1000).zero_()
            hvd.barrier()
        except ValueError as error:
            refused = "forked" in str(error)
            hvd.shutdown()
        finally:
            os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert hvd.allreduce_(tensor).unique().tolist() == [7]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_gradients_of_its_own():
    weight = torch.nn.Parameter(torch.zeros(5000))
    hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
    weight.sum().backward()
    shared, (readable, writable) = hvd.empty(1).zero_(), os.pipe()
    assert hvd.in_arena(weight.grad)
    if (child := os.fork()) == 0:
        os.read(readable, 1)
        shared[0] = weight.grad[-1].item()
        weight.grad[:100] = 3
        os._exit(0)
    weight.grad[-1] = 2
    os.write(writable, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(readable)
    os.close(writable)
    assert weight.grad.tolist() == [1] * 4999 + [2]
    assert shared == 1


class _TriesACollective(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(ValueError, match="forked"):
            hvd.allreduce(torch.ones(1))
        return hvd.rank() + index


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers():
    loader = torch.utils.data.DataLoader(
        _TriesACollective(), num_workers=2, multiprocessing_context="fork"
    )
    totals = [hvd.allreduce(batch, op=hvd.Min).item() for batch in loader]
    assert totals == [0, 1, 2, 3]


def test_a_backward_through_a_table_that_raised_does_not_outlive_shutdown():
    table = sparse.ShardedEmbedding(4, 2, optimizer=sparse.SGD(1))
    before = torch.ones(1, requires_grad=True) * 2  # Made first, so backward reaches it last.
    before.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (table(torch.arange(4)) * before).sum().backward()
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    assert sparse.ShardedEmbedding(4, 2, initializer=3.0)(torch.arange(4)).unique().tolist() == [3]


def test_init_after_shutdown():
    old = hvd.empty(100_000).fill_(1)
    hvd.barrier()
    hvd.shutdown()
    assert not hvd.is_initialized()
    for call in [hvd.rank, hvd.size, hvd.barrier, lambda: hvd.allreduce(old), lambda: hvd.empty(1)]:
        with pytest.raises(ValueError, match="has not been initialized"):
            call()
    hvd.init(process_sets="dynamic")
    assert hvd.allreduce_(old, op=hvd.Sum).unique().tolist() == [hvd.size()]
