"""What programs that were written for gloo expect of a back end, beyond the collectives."""

import inspect
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from test_distributed import _default_group, of_all, own  # noqa: F401

MOMENT = timedelta(milliseconds=50)


def test_all_to_all_in_place():
    tensor = own(hvd.size(), 3)
    dist.all_to_all_single(tensor, tensor)
    assert torch.equal(tensor, of_all(hvd.size(), 3)[:, hvd.rank()])


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="this PyTorch sorts a group's ranks",
)
def test_a_group_whose_ranks_do_not_ascend():
    size = hvd.size()
    ranks = [*range(1, size), 0]
    group, place = dist.new_group(ranks, sort_ranks=False), ranks.index(hvd.rank())
    everyones, result = of_all(size, 2)[ranks], torch.empty(size, 2)
    assert dist.get_rank(group) == place

    whole = torch.empty(size * size, 2)
    work = dist.all_gather_into_tensor(whole, own(size, 2), group, async_op=True)
    assert work.get_future().wait()[0] is whole
    assert torch.equal(whole, everyones.flatten(0, 1))
    dist.all_gather(list(result), own(size, 2)[0], group)
    assert torch.equal(result, everyones[:, 0])
    dist.reduce_scatter_tensor(result[0], own(size, 2).flatten(), group=group)
    dist.reduce_scatter(result[-1], list(own(size, 2)), group=group)
    assert torch.equal(result[[0, -1]], everyones.sum(0)[[place, place]])
    dist.all_to_all_single(result, own(size, 2), group=group)
    assert torch.equal(result, everyones[:, place])

    dist.gather(own(size, 2)[0], list(result) if hvd.rank() == 0 else None, 0, group)
    assert hvd.rank() or torch.equal(result, everyones[:, 0])
    dist.scatter(result[0], list(own(size, 2)) if hvd.rank() == 0 else None, 0, group)
    assert torch.equal(result[0], everyones[-1, place])
    dist.broadcast(result.copy_(own(size, 2)), 0, group)
    assert torch.equal(result, everyones[-1])
    if size > 1 and hvd.rank() < 2:
        (dist.recv if hvd.rank() == 0 else dist.send)(
            result.copy_(own(size, 2)), 1 - hvd.rank(), group
        )
        assert torch.equal(result, everyones[0])


def test_a_groups_timeout(several_ranks):
    group = dist.new_group(timeout=MOMENT)
    if hvd.rank() == 0:
        with pytest.raises(RuntimeError, match=r"Timed out waiting 0\.05 s .* longer timeout"):
            dist.all_reduce(torch.ones(1), group=group)
        assert dist.barrier(group, async_op=True).get_future_result().wait() == 1
    hvd.barrier()
    if hvd.rank():  # This ends rank 0's two calls.
        group.set_timeout(timedelta(minutes=1))
        dist.all_reduce(torch.ones(1), group=group)
        dist.barrier(group)
    hvd.barrier()


def test_a_wait_that_has_timed_out_may_be_repeated(several_ranks):
    tensor = own(3)
    if hvd.rank() == 0:
        work = dist.all_reduce(tensor, async_op=True)
        with pytest.raises(RuntimeError, match="Timed out"):
            work.wait(MOMENT)
    hvd.barrier()
    work = dist.all_reduce(tensor, async_op=True) if hvd.rank() else work
    assert work.get_future_result().wait() == 0
    assert torch.equal(tensor, of_all(3).sum(0))


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this PyTorch monitors only gloo's barriers")
def test_a_monitored_barrier_names_a_late_rank(several_ranks):
    dist.monitored_barrier()
    group = dist.new_group()
    if hvd.rank() == 0:
        with pytest.raises(RuntimeError, match="Rank 1 failed to pass monitoredBarrier in 50 ms"):
            dist.monitored_barrier(group, MOMENT)
    hvd.barrier()
    if hvd.rank():
        with pytest.raises(RuntimeError, match="That rank names who was late"):
            dist.monitored_barrier(group)
    dist.monitored_barrier(group)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="this PyTorch has no FSDP2")
def test_fsdp2_loads_from_rank_0_and_saves_in_the_background(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, weight = init_device_mesh("cpu", (hvd.size(),)), of_all(4, 4)[0]
    model = fully_shard(torch.nn.Linear(4, 4, bias=False), mesh=mesh)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if hvd.rank() else {"weight": weight}, options=options)
    folder, loaded = hvd.broadcast_object(tmp_path), {"weight": torch.empty(4, 4)}
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    dcp.load(loaded, checkpoint_id=folder)
    assert torch.equal(loaded["weight"], weight)
