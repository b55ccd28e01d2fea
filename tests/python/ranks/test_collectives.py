import os
import threading

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies
from hypothesis.extra.numpy import array_shapes

import roundel.torch as hvd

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


def test_gradients_follow_horovods_conventions():
    rank, size = hvd.rank(), hvd.size()
    mean_weight = (size + 1) / 2

    def gradient_of(collective, rows=2):
        x = torch.ones(rows, requires_grad=True)
        y = collective(x)
        (y * torch.arange(1, len(y) + 1) * (rank + 1)).sum().backward()
        return x.grad.tolist()

    assert gradient_of(lambda x: hvd.allreduce(x, op=hvd.Sum))[1] == 2 * size * mean_weight
    assert gradient_of(lambda x: hvd.broadcast(x, 0))[1] == (2 * mean_weight if rank == 0 else 0)
    first = rank * (rank + 1) // 2 + 1
    assert gradient_of(hvd.allgather, rank + 1) == [
        (first + i) * mean_weight for i in range(rank + 1)
    ]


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


def test_init_after_shutdown():
    old = hvd.empty(100_000).fill_(1)
    hvd.barrier()
    hvd.shutdown()
    assert not hvd.is_initialized()
    for call in [hvd.rank, hvd.size, hvd.barrier, lambda: hvd.allreduce(old), lambda: hvd.empty(1)]:
        with pytest.raises(ValueError, match="has not been initialized"):
            call()
    hvd.init()
    assert hvd.allreduce_(old, op=hvd.Sum).unique().tolist() == [hvd.size()]
