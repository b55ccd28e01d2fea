"""What join() copies from the rank that took the most steps."""

import gc
import weakref

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import is_last, replica, sgd, train
from roundel.common._mirroring import guard

pytestmark = pytest.mark.usefixtures("several_ranks")


def test_a_join_outlasts_a_guard_that_is_collected_at_any_moment(monkeypatch):
    class Vanishing(weakref.WeakValueDictionary):
        def keys(self):
            yield from super().keys()
            yield "collected since"

    monkeypatch.setattr(guard, "_guards", Vanishing())
    model, optimizer = replica()
    train(model, optimizer, 1 + is_last())
    hvd.join()
    hvd.verify_mirrored(model)


def train_with_a_local_optimizer(model, average):
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.mirror(model, optimizer, average=average)
    for step in range(3 + 2 * is_last()):
        optimizer.zero_grad()
        model(torch.arange(8.0).view(4, 2) * (step + 1)).pow(3).sum().backward()
        optimizer.step()
        average.bias.data += model[0].bias.data
    return optimizer


@pytest.mark.parametrize("keeper", [None, 0, 1])
def test_a_join_copies_a_model_whose_optimizer_is_gone(keeper):
    model, average = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    optimizer = train_with_a_local_optimizer(model, average)
    state = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    if hvd.rank() != keeper:
        del optimizer
        gc.collect()
        assert state() is None
    hvd.join()
    assert model[1].num_batches_tracked == 5
    hvd.verify_mirrored(model, buffers=True)
    hvd.verify_mirrored(average)


def test_a_join_copies_the_buffers_of_the_part_that_is_left():
    kept = nn.Linear(2, 2)
    kept.register_buffer("count", torch.zeros(()))
    train_with_a_local_optimizer(nn.Sequential(kept, nn.Linear(2, 2)), nn.Linear(2, 2))
    kept.count += is_last()
    gc.collect()
    hvd.join()
    assert kept.count == 1


@pytest.mark.parametrize("collector", [0, 1, None])
def test_a_join_reaches_a_state_dict_that_has_outlived_its_model(collector):
    model = nn.Sequential(nn.Linear(2, 2))
    train_with_a_local_optimizer(model, nn.Linear(2, 2))
    state = model.state_dict()
    trained = [value.tolist() for value in state.values()]
    del model
    if hvd.rank() == collector:
        gc.collect()
    hvd.join()
    assert [v.tolist() for v in state.values()] == hvd.broadcast_object(trained, hvd.size() - 1)


def test_a_join_leaves_alone_what_was_once_a_buffer():
    model, optimizer = replica()
    batch = torch.full((2,), float(hvd.rank()))
    model.register_buffer("previous", batch)
    train(model, optimizer, 2 + is_last())
    model.previous = None
    hvd.join()
    assert batch.tolist() == [hvd.rank()] * 2


def test_a_join_copies_nothing_if_only_the_furthest_rank_has_kept_the_model():
    model = nn.Sequential(nn.Linear(2, 2))
    train_with_a_local_optimizer(model, nn.Linear(2, 2))
    trained = model[0].bias.tolist()
    if not is_last():
        del model
        gc.collect()
    hvd.join()
    assert not is_last() or model[0].bias.tolist() == trained


def test_a_join_raises_if_the_trained_model_is_gone():
    model = nn.Sequential(nn.Linear(2, 2))
    train_with_a_local_optimizer(model, nn.Linear(2, 2))
    if is_last():
        del model
        gc.collect()
    with pytest.raises(hvd.HorovodInternalError, match="before the optimizer goes out of scope"):
        hvd.join()


def test_the_step_after_a_join_is_checked():
    model, optimizer = replica()
    train(model, optimizer, 5 - is_last())
    hvd.join()
    model.bias.data[3] += is_last()
    with pytest.raises(hvd.HorovodInternalError, match=r"by step 6:\n  'bias'"):
        train(model, optimizer, 1)


@pytest.mark.parametrize(("first", "others"), [(0, 1), (2, 1)])
def test_a_join_does_not_overwrite_drift_between_ranks_that_stop_together(first, others):
    if hvd.size() < 3:
        pytest.skip("it names rank 2")
    model, optimizer = replica()
    train(model, optimizer, 4)
    model.bias.data[3] += is_last()
    train(model, optimizer, others if hvd.rank() else first)
    with pytest.raises(hvd.HorovodInternalError, match=r"by step 5:\n  'bias'"):
        hvd.join()
    hvd.mirror(model, optimizer)
    hvd.join()


class Averaging(nn.Module):
    """Has no parameter, and rebinds its buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("own", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        self.mean = 0.5 * self.mean + inputs.detach().mean(0)
        self.own += hvd.rank()
        return inputs


def with_buffers():
    torch.manual_seed(0)
    frozen = nn.Sequential(nn.BatchNorm1d(2), Averaging()).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), Averaging())


STARTS = {
    "mirror": hvd.mirror,
    "broadcast": lambda model: hvd.broadcast_parameters(model.state_dict(), 0),
    "seed": lambda _: None,
}


def train_unevenly(model, fewest=5, start="mirror", run=None):
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(trained, 0.01))
    STARTS[start](model)
    for step in range(6 if is_last() else fewest):
        optimizer.zero_grad()
        (run or model)(torch.arange(8.0).view(4, 2) * (step + hvd.rank())).sin().sum().backward()
        optimizer.step()
    return optimizer


def join_and_compare(state):
    trained = {key: value.tolist() for key, value in state.items()}
    hvd.join()
    assert {k: v.tolist() for k, v in state.items()} == hvd.broadcast_object(
        trained, hvd.size() - 1
    )


@pytest.mark.parametrize("start", STARTS)
def test_a_join_copies_all_saved_buffers_however_the_model_was_mirrored(start):
    model = with_buffers()
    _optimizer = train_unevenly(model, start=start)
    own = model[3].own.item()
    join_and_compare(model.state_dict())
    assert model[3].own == own


@pytest.mark.parametrize(("fewest", "start"), [(5, "mirror"), (0, "mirror"), (5, "broadcast")])
@pytest.mark.parametrize("left", ["state_dict", "frozen part"])
@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_a_join_reaches_buffers_that_have_outlived_their_model(
    keeps_optimizer, left, fewest, start
):
    model = with_buffers()
    optimizer = train_unevenly(model, fewest, start)
    state = (model if left == "state_dict" else model[0]).state_dict()
    del model
    if not keeps_optimizer:
        del optimizer
        gc.collect()
    join_and_compare(state)


def test_a_join_reaches_the_state_dict_of_a_moving_average():
    model, average = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)
    train_with_a_local_optimizer(model, average)
    state = average.state_dict()
    del model, average
    join_and_compare(state)


def test_a_join_leaves_alone_a_wrapper_that_one_rank_has():
    model = with_buffers()
    _optimizer = train_unevenly(model)
    wrapper = nn.Sequential(Averaging(), model) if hvd.rank() == 0 else None
    join_and_compare(model.state_dict())
    assert wrapper is None or not wrapper[0].mean.any()


@pytest.mark.parametrize("runs_the_second", [False, True])
def test_a_join_raises_for_buffers_that_differ_and_cannot_be_told_apart(runs_the_second):
    shared = nn.Linear(2, 2)
    models = [nn.Sequential(shared, Averaging()) for _ in range(2)]
    _optimizer = train_unevenly(shared, run=models[1] if runs_the_second else None)
    if runs_the_second:
        with pytest.raises(hvd.HorovodInternalError, match="different attribute names"):
            hvd.join()
    else:
        join_and_compare(models[0].state_dict())


@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_a_join_leaves_alone_the_buffers_of_a_part_that_each_rank_trains_alone(keeps_optimizer):
    shared, head = nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2), Averaging())
    model = nn.Sequential(shared, head)
    optimizer = hvd.DistributedOptimizer(sgd(shared.parameters()))
    hvd.mirror(model)
    _local_optimizer = sgd(head.parameters())
    for _ in range(2 + is_last()):
        model(torch.arange(8.0).view(4, 2)).sin().sum().backward()
        optimizer.step()
    own = [buffer.tolist() for buffer in head.buffers()]
    if not keeps_optimizer:
        del optimizer
        gc.collect()
    join_and_compare(shared.state_dict())
    assert [buffer.tolist() for buffer in head.buffers()] == own


def test_the_optimizer_does_not_keep_frozen_weights_alive():
    model = with_buffers()
    _optimizer = train_unevenly(model, fewest=6)
    weight = weakref.ref(model[0][0].weight)
    del model
    gc.collect()
    assert weight() is None
