"""The torch.distributed back end."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import roundel.torch as hvd
from loops import STEPS, Net, Run, compare, sgd


@pytest.fixture(autouse=True, scope="module")
def _default_group():
    dist.init_process_group("roundel")
    yield
    dist.destroy_process_group()


def own(*shape):
    return of_rank(dist.get_rank(), *shape)


def of_rank(rank, *shape):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(rank)).float()


def of_all(*shape):
    return torch.stack([of_rank(rank, *shape) for rank in range(hvd.size())])


def test_it_is_the_engines_job():
    assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
    assert dist.get_backend() == "roundel"
    before = hvd.stats()["operations"]
    dist.barrier()
    assert hvd.stats()["operations"] == before + 1


def test_a_barrier_with_device_ids_needs_no_gpu():
    dist.barrier(device_ids=[hvd.local_rank()])


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("SUM", torch.sum),
        ("AVG", torch.mean),
        ("MIN", torch.amin),
        ("MAX", torch.amax),
        ("PRODUCT", torch.prod),
    ],
)
def test_reductions(op, reference):
    op, size, rank = getattr(dist.ReduceOp, op), hvd.size(), hvd.rank()
    expected = reference(of_all(size, 3), 0)
    tensor = own(size, 3).t()
    dist.all_reduce(tensor, op)
    assert torch.equal(tensor.t(), expected)
    tensor = own(size, 3)
    dist.reduce(tensor, size - 1, op)
    assert torch.equal(tensor, expected if rank == size - 1 else own(size, 3))
    outputs = torch.zeros(2, 3)
    dist.reduce_scatter_tensor(outputs[0], own(size, 3).flatten(), op)
    dist.reduce_scatter(outputs[1], list(own(size, 3)), op)
    assert torch.equal(outputs, expected[rank].expand(2, 3))


def test_bitwise_ops():
    bits = torch.tensor([1 << hvd.rank()])
    dist.all_reduce(bits, dist.ReduceOp.BOR)
    assert bits == (1 << hvd.size()) - 1


def test_copy_collectives():
    size, rank = hvd.size(), hvd.rank()
    last, everything = size - 1, of_all(size, 2)
    tensor = own(size, 2)
    dist.broadcast(tensor, last)
    assert torch.equal(tensor, everything[last])

    outputs = torch.zeros(3, size, size, 2)
    dist.all_gather(list(outputs[0]), own(size, 2))
    dist.all_gather_into_tensor(outputs[1].view(-1, 2), own(size, 2))
    dist.gather(own(size, 2), list(outputs[2]) if rank == last else None, last)
    assert all(torch.equal(output, everything) for output in outputs[: 3 if rank == last else 2])

    dist.scatter(tensor, list(everything) if rank == last else None, last)
    assert torch.equal(tensor, own(size, 2))
    outputs = torch.zeros(2, size, 2)
    dist.all_to_all(list(outputs[0]), list(own(size, 2)))
    dist.all_to_all_single(outputs[1], own(size, 2))
    assert all(torch.equal(output, everything[:, rank]) for output in outputs)

    uneven = torch.zeros(size * rank)
    dist.all_to_all_single(
        uneven, torch.ones(sum(range(size))) * rank, [rank] * size, list(range(size))
    )
    assert uneven.tolist() == [source for source in range(size) for _ in range(rank)]


def test_objects():
    gathered = [None] * hvd.size()
    dist.all_gather_object(gathered, "x" * hvd.rank())
    assert gathered == ["x" * rank for rank in range(hvd.size())]


def test_a_callback_may_wait_for_other_futures():
    def start():
        return dist.all_reduce(torch.ones(1), async_op=True).get_future()

    if hvd.rank() > 0:
        hvd.barrier()
    first, second = start(), start()
    both = first.then(lambda _: second.wait()[0] + start().wait()[0])
    if hvd.rank() == 0:
        hvd.barrier()
    assert both.wait() == 2 * hvd.size()


@pytest.mark.parametrize("barrier", [dist.barrier, hvd.barrier])
def test_works_that_nobody_waits_for_are_let_go(barrier):
    tensor = torch.ones(1)
    dist.all_reduce(tensor, async_op=True)
    watched = weakref.ref(tensor)
    del tensor
    for _ in range(600):
        dist.all_reduce(torch.ones(1), async_op=True)
        barrier()
    assert watched() is None


@pytest.mark.parametrize("disguise", [nn.Parameter, lambda tensor: torch._neg_view(-tensor)])
@pytest.mark.parametrize("async_op", [False, True])
def test_the_native_path_matches_the_general_one(disguise, async_op):
    size, rank = hvd.size(), hvd.rank()

    def result(collective, *tensors, **options):
        given = [disguise(tensor) if rank == 0 else tensor for tensor in tensors]
        work = collective(*given, async_op=async_op, **options)
        assert not async_op or work.wait()
        return given[0].tolist()

    whole = of_all(size, 3)
    assert result(dist.all_reduce, own(size, 3)) == whole.sum(0).tolist()
    assert result(dist.broadcast, own(size, 3), src=size - 1) == whole[-1].tolist()
    gathered = result(dist.all_gather_into_tensor, torch.zeros(size * size, 3), own(size, 3))
    assert gathered == whole.view(-1, 3).tolist()
    share = result(dist.reduce_scatter_tensor, torch.zeros(3), own(size, 3), op=dist.ReduceOp.MAX)
    assert share == whole.amax(0)[rank].tolist()


def test_a_reduce_scatter_that_does_not_divide_fails_on_all_ranks(several_ranks):
    with pytest.raises(ValueError, match="times the output's 2"):
        dist.reduce_scatter_tensor(torch.empty(2), torch.ones(2 * hvd.size() + 1))


def test_futures():
    future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] * 2).wait().tolist() == [2 * hvd.size()] * 2


@pytest.mark.usefixtures("several_ranks")
def test_a_disagreement_reaches_waits_and_futures():
    with pytest.raises(RuntimeError, match="Mismatched allreduce"):
        dist.all_reduce(torch.ones(1 + hvd.rank()))
    with pytest.raises(RuntimeError, match="Mismatched allreduce"):
        dist.all_reduce(torch.ones(1 + hvd.rank()), async_op=True).get_future().wait()


def test_overlapping_subgroups():
    size = hvd.size()
    memberships = [list(range(size))[:2], list(range(size))[-2:], [size - 1]]
    groups = [(ranks, dist.new_group(ranks)) for ranks in memberships]
    started = []
    for ranks, group in groups[:: 1 if hvd.rank() % 2 else -1]:
        if hvd.rank() in ranks:
            tensor = own(3)
            started.append((ranks, tensor, dist.all_reduce(tensor, group=group, async_op=True)))
    for ranks, tensor, work in started:
        work.wait()
        assert torch.equal(tensor, of_all(3)[ranks].sum(0))


@pytest.mark.parametrize("make_model", [Net, lambda: nn.Embedding(6, 2, sparse=True)])
def test_distributed_data_parallel(make_model):
    def loop(run):
        model, sparse = run.model, isinstance(run.model, nn.Embedding)
        if run.distributed:
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=not sparse)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step, lambda x: model(x.argmax(1) if sparse else x)).backward()
            optimizer.step()

    compare(loop, make_model)


@pytest.mark.slow
@pytest.mark.matrix
def test_compiled_ddp_broadcasts_its_buffers():
    class Shifted(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.randn(6))

        def forward(self, x):
            return super().forward(x + self.shift)

    def loop(run):
        model = run.model
        if run.distributed:
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            model = torch.compile(model, backend="aot_eager")
        optimizer = sgd(run.model.parameters())
        for step in range(STEPS):
            run.model.shift += hvd.rank() if run.distributed else 0
            optimizer.zero_grad()
            run.loss(step, model).backward()
            optimizer.step()

    compare(loop, Shifted)


@pytest.mark.slow
@pytest.mark.parametrize("replicated", [False, True])
def test_fsdp2(replicated):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(fsdp, "fully_shard"):
        pytest.skip("this PyTorch has no FSDP2")
    from torch.distributed.device_mesh import init_device_mesh

    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 2)).double()
    sharded = copy.deepcopy(alone)
    if replicated:
        mesh = init_device_mesh("cpu", (hvd.size(), 1), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh("cpu", (hvd.size(),))
    for module in (sharded[0], sharded):
        fsdp.fully_shard(module, mesh=mesh)
    for run in (Run(alone, False), Run(sharded, True)):
        optimizer = sgd(run.model.parameters())
        for step in range(STEPS):
            optimizer.zero_grad()
            run.loss(step).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            optimizer.step()
    whole = {name: value.full_tensor() for name, value in sharded.state_dict().items()}
    torch.testing.assert_close(whole, dict(alone.state_dict()), rtol=0, atol=1e-12)


def test_ddp_on_a_subgroup(several_ranks):
    ranks = list(range(hvd.size()))[1:]
    group = dist.new_group(ranks)
    if hvd.rank() in ranks:
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), process_group=group)
        model(torch.tensor([float(hvd.rank())])).sum().backward()
        assert model.module.weight.grad == sum(ranks) / len(ranks)


@pytest.mark.parametrize("later", ["barrier", "collective", "future", "poll"])
def test_later_work_ends_after_earlier_outputs_are_filled(later):
    gathered, transposed = [torch.zeros(3) for _ in range(dist.get_world_size())], own(2, 3).t()
    dist.all_gather(gathered, own(3), async_op=True)
    dist.all_reduce(transposed, async_op=True)
    if later == "barrier":
        dist.barrier()
    elif later == "collective":
        dist.all_reduce(own(1))
    elif later == "future":
        dist.all_reduce(own(1), async_op=True).get_future().wait()
    else:
        work = dist.all_reduce(own(1), async_op=True)
        while not work.is_completed():
            pass
    assert all(torch.equal(part, of_rank(rank, 3)) for rank, part in enumerate(gathered))
    assert torch.equal(transposed.t(), sum(of_rank(r, 2, 3) for r in range(len(gathered))))


@pytest.mark.usefixtures("several_ranks")
def test_a_barrier_raises_if_earlier_outputs_were_not_filled():
    dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
        dist.barrier()
