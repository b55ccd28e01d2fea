"""Process sets and join."""

import copy
import types

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import STEPS, Net, Run, sgd


@pytest.fixture
def ends(several_ranks):
    """The first and the last rank; with two ranks, the last alone."""
    process_set = hvd.add_process_set([hvd.size() - 1, 0][: hvd.size() - 1])
    yield process_set
    assert hvd.remove_process_set(process_set)


def test_a_set_describes_itself(ends):
    assert ends.ranks == sorted(ends.ranks)
    assert ends.process_set_id > 0
    assert ends.size() == len(ends.ranks)
    assert ends.included() == (hvd.rank() in ends.ranks)
    if ends.included():
        assert ends.ranks[ends.rank()] == hvd.rank()
    else:
        with pytest.raises(ValueError, match="is not in"):
            ends.rank()
    everyone = hvd.global_process_set
    assert (everyone.process_set_id, everyone.size(), everyone.rank()) == (
        0,
        hvd.size(),
        hvd.rank(),
    )
    assert not hvd.remove_process_set(everyone)
    unknown = hvd.ProcessSet([0])
    assert (unknown.size(), unknown.rank(), hvd.remove_process_set(unknown)) == (None, None, False)


def test_bad_sets_are_refused(ends):
    for ranks in (ends.ranks, range(hvd.size())):
        with pytest.raises(ValueError, match="exists already"):
            hvd.add_process_set(ranks)
    for ranks in ([], [0, 0], [-1], [hvd.size()]):
        with pytest.raises(ValueError, match="distinct ranks"):
            hvd.add_process_set(ranks)
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 adds \[0\], but rank 1 adds \[1\]"):
        hvd.add_process_set([hvd.rank()])


def test_collectives_in_a_set(ends):
    tensor = torch.full((ends.size(),), float(hvd.rank()), requires_grad=True)
    if not ends.included():
        with pytest.raises(ValueError, match="is not in its process set"):
            hvd.allreduce(tensor, process_set=ends)
        return
    assert hvd.allreduce(tensor, process_set=ends)[0] == sum(ends.ranks) / ends.size()
    assert hvd.broadcast(tensor, ends.ranks[-1], process_set=ends)[0] == ends.ranks[-1]
    assert hvd.alltoall(tensor, process_set=ends).tolist() == ends.ranks
    assert hvd.reducescatter(tensor, op=hvd.Sum, process_set=ends) == sum(ends.ranks)
    assert hvd.broadcast_object(hvd.rank(), ends.ranks[-1], process_set=ends) == ends.ranks[-1]
    (hvd.allgather(tensor[:1], process_set=ends) * torch.tensor(ends.ranks)).sum().backward()
    assert tensor.grad[0] == hvd.rank() * ends.size()
    hvd.barrier(ends)


def test_a_set_can_be_removed_with_work_in_flight_and_added_again(several_ranks):
    for _ in range(3):
        alone = hvd.add_process_set([1])
        handle = alone.included() and hvd.allreduce_async(torch.ones(1), process_set=alone)
        assert hvd.remove_process_set(alone)
        assert not hvd.remove_process_set(alone)
        assert hvd.rank() != 1 or hvd.synchronize(handle) == 1


def test_optimizers_in_a_set_and_in_the_job_side_by_side(ends):
    shared, special = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizers = [
        hvd.DistributedOptimizer(torch.optim.SGD([special], lr=1), op=hvd.Sum, process_set=ends),
        hvd.DistributedOptimizer(torch.optim.SGD([shared], lr=1), op=hvd.Sum),
    ]
    for _ in range(2):
        ((shared + special) * (hvd.rank() + 1)).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert shared == -2 * sum(rank + 1 for rank in range(hvd.size()))
    assert special == -2 * sum(
        rank + 1 for rank in (ends.ranks if ends.included() else [hvd.rank()])
    )


@pytest.mark.parametrize("passes", [1, 2])
def test_training_on_uneven_data(passes):
    """Rank r has r + 1 batches. A rank that has joined counts as a gradient of zeros."""
    torch.manual_seed(0)
    alone = Net().double()
    replica = copy.deepcopy(alone)
    for model, distributed in [(alone, False), (replica, True)]:
        run = Run(model, distributed)
        optimizer = run.wrap(sgd(model.parameters()), backward_passes_per_step=passes)
        for step in range(hvd.rank() + 1 if distributed else hvd.size()):
            optimizer.zero_grad()
            for micro in range(passes):
                ranks = range(step, hvd.size())
                sum(run.loss(STEPS * micro + step, only_rank=rank) for rank in ranks).backward()
            optimizer.step()
    last = hvd.join()
    assert hvd.allgather_object(last) == [last] * hvd.size()
    torch.testing.assert_close(replica.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)


def test_reducing_twice_beside_a_joined_rank_is_an_error(several_ranks):
    weight = nn.Parameter(torch.zeros(1))
    hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
    if hvd.rank() > 0:
        weight.sum().backward()
        with pytest.raises(hvd.HorovodInternalError, match="no_sync"):
            weight.sum().backward()
        weight.grad.zero_()
        weight.sum().backward()
    hvd.join()


@pytest.mark.parametrize("longest", ["first", "last"])
def test_join_after_each_epoch_leaves_all_with_the_trained_model(longest):
    batches = [3 * rank for rank in range(hvd.size())][:: -1 if longest == "first" else 1]
    torch.manual_seed(0)
    alone = Net().double()
    replica = copy.deepcopy(alone)
    for model, distributed in [(alone, False), (replica, True)]:
        run = Run(model, distributed)
        optimizer = run.wrap(sgd(model.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for _ in range(3):
            for step in range(batches[hvd.rank()] if distributed else max(batches)):
                optimizer.zero_grad()
                ranks = [rank for rank, count in enumerate(batches) if step < count]
                sum(run.loss(step, only_rank=rank) for rank in ranks).backward()
                optimizer.step()
                scheduler.step()
            if distributed:
                hvd.join()
    torch.testing.assert_close(replica.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)


def test_passes_left_over_at_a_join_go_into_the_next_step():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], 1)
    optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, op=hvd.Sum)
    for batches in (2 + (hvd.rank() == 0), 2):
        for index in range(batches):
            weight.sum().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        hvd.join()
    assert weight.item() == -(4 * hvd.size() + 1)


def test_join_gives_batch_statistics_to_a_rank_without_data(several_ranks):
    norm = nn.BatchNorm1d(1, momentum=1.0)
    optimizer = hvd.DistributedOptimizer(sgd(norm.parameters()))
    hvd.broadcast_parameters(norm.state_dict(), 0)
    if hvd.rank() > 0:
        norm(torch.tensor([[4.0], [6.0]])).sum().backward()
        optimizer.step()
    hvd.join()
    assert norm.running_mean == 5


class WarmUp:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = self.steps

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@pytest.mark.parametrize(
    "holding",
    [
        lambda average: average,
        lambda average: {"slow": [[average]]},
        lambda average: types.SimpleNamespace(parts=types.SimpleNamespace(average=average)),
    ],
    ids=["itself", "collections", "attributes"],
)
def test_join_covers_a_moving_average_and_a_scheduler_of_the_programs_own(holding):
    model = nn.Linear(1, 1)
    average = torch.optim.swa_utils.AveragedModel(model)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    scheduler = WarmUp(optimizer)
    hvd.mirror(model, optimizer, average=holding(average))
    for _ in range(hvd.rank() + 1):
        optimizer.step()
        scheduler.step()
        average.update_parameters(model)
    hvd.join()
    assert average.n_averaged == scheduler.steps == hvd.size()


def test_a_rank_without_data_may_join_although_nothing_has_mirrored_the_model():
    torch.manual_seed(hvd.rank())
    model = nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    if hvd.rank() == 0:
        model(torch.ones(1)).backward()
        optimizer.step()
    hvd.join()
    hvd.verify_mirrored(model)
