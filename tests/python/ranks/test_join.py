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


@pytest.mark.parametrize("kept_on", [None, 0, 1])
def test_a_join_copies_a_model_whose_optimizer_is_gone(kept_on):
    model, average = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    optimizer = train_with_a_local_optimizer(model, average)
    state = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    if hvd.rank() != kept_on:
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
    """Has buffers, and no parameter."""

    def __init__(self, replaces=False):
        super().__init__()
        self.replaces = replaces
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("own", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        if self.replaces:
            self.mean = inputs.detach()[0]
        else:
            self.mean += inputs.detach().mean(0)
        self.own += hvd.rank()
        return inputs


def with_buffers(start="mirror"):
    torch.manual_seed(hvd.rank() * (start != "seed"))
    frozen = nn.Sequential(nn.BatchNorm1d(2), Averaging()).requires_grad_(False)
    return nn.Sequential(frozen, nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False), Averaging())


STARTS = {
    "mirror": hvd.mirror,
    "broadcast": lambda model: hvd.broadcast_parameters(model.state_dict(), 0),
    "seed": lambda _: None,
    "first forward": lambda _: None,
}


def dataset():
    return torch.arange(48.0).view(6, 4, 2) * (1 + hvd.rank())


def train_unevenly(model, fewest=5, start="mirror", trained=None, data=None):
    parameters = [p for p in (trained or model).parameters() if p.requires_grad]
    optimizer = hvd.DistributedOptimizer(sgd(parameters))
    STARTS[start](model)
    for batch in (dataset() if data is None else data)[: 6 if is_last() else fewest]:
        optimizer.zero_grad()
        model(batch).sin().sum().backward()
        optimizer.step()
    return optimizer


def values_of(state):
    return {key: value.tolist() for key, value in state.items()}


def join_and_compare(state):
    trained = values_of(state)
    hvd.join()
    assert values_of(state) == hvd.broadcast_object(trained, hvd.size() - 1)


@pytest.mark.parametrize(
    ("fewest", "start"), [*((5, start) for start in STARTS), (0, "mirror"), (0, "broadcast")]
)
@pytest.mark.parametrize("left", ["model", "state_dict", "frozen part"])
@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_a_join_copies_the_saved_buffers(keeps_optimizer, left, fewest, start):
    model = with_buffers(start)
    optimizer = train_unevenly(model, fewest, start)
    state = (model[0] if left == "frozen part" else model).state_dict()
    if left != "model":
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
    gc.collect()
    join_and_compare(state)


def test_a_join_raises_if_the_trained_buffers_are_gone():
    model = with_buffers()
    train_unevenly(model)
    _frozen = None if is_last() else model[0]
    del model
    with pytest.raises(hvd.HorovodInternalError, match="while all ranks have the model"):
        hvd.join()


def test_a_join_does_not_write_to_the_dataset_behind_a_buffer():
    model, data = nn.Sequential(Averaging(replaces=True), nn.Linear(2, 2)), dataset()
    _optimizer = train_unevenly(model, data=data)
    hvd.join()
    assert torch.equal(data, dataset())
    assert torch.equal(model[0].mean, hvd.broadcast(data[5, 0], hvd.size() - 1))


def test_a_join_raises_if_a_replaced_buffer_has_outlived_its_module():
    model, data = nn.Sequential(Averaging(replaces=True), nn.Linear(2, 2)), dataset()
    _optimizer = train_unevenly(model, data=data)
    _state = model.state_dict()
    del model
    with pytest.raises(hvd.HorovodInternalError, match="while all ranks have the model"):
        hvd.join()
    assert torch.equal(data, dataset())


def test_a_join_leaves_alone_the_dataset_of_a_model_that_is_gone():
    data = dataset()
    train_unevenly(nn.Sequential(Averaging(replaces=True), nn.Linear(2, 2)), data=data)
    gc.collect()
    hvd.join()
    assert torch.equal(data, dataset())


def test_a_join_reaches_the_state_dict_of_a_model_that_was_cast_after_mirroring():
    hvd.mirror(model := with_buffers())
    _optimizer = train_unevenly(model.double(), start="seed", data=dataset().double())
    state = model.state_dict()
    del model
    join_and_compare(state)


@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_a_rank_without_a_batch_gets_the_buffers_of_a_model_that_was_not_mirrored(keeps_optimizer):
    model = with_buffers("seed")
    optimizer = train_unevenly(model, fewest=0, start="seed")
    if not keeps_optimizer:
        del optimizer
        gc.collect()
    join_and_compare(model.state_dict())


def test_a_join_raises_if_a_rank_without_a_batch_has_freed_a_model_that_was_not_mirrored():
    model = with_buffers("seed")
    _optimizer = train_unevenly(model, fewest=0, start="seed")
    _state = model.state_dict()
    del model
    with pytest.raises(hvd.HorovodInternalError, match="while all ranks have the model"):
        hvd.join()


class Recurrent(nn.Module):
    def __init__(self, registers):
        super().__init__()
        if registers:
            self.register_buffer("state", None)

    def forward(self, inputs):
        self.register_buffer("state", inputs.detach().sum(0).double())
        return inputs


@pytest.mark.parametrize("start", ["mirror", "broadcast", "seed"])
@pytest.mark.parametrize(("fewest", "registers"), [(0, True), (5, True), (5, False)])
def test_a_join_copies_a_buffer_that_forward_makes(start, fewest, registers):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), Recurrent(registers))
    _optimizer = train_unevenly(model, fewest, start)
    trained = values_of(model.state_dict())
    hvd.join()
    assert values_of(model.state_dict()) == hvd.broadcast_object(trained, hvd.size() - 1)
    assert model[1].state.dtype == torch.float64


def test_a_join_names_a_buffer_that_a_rank_without_a_batch_has_not_registered():
    _optimizer = train_unevenly(model := nn.Sequential(nn.Linear(2, 2), Recurrent(False)), 0)
    with pytest.raises(hvd.HorovodInternalError, match=r"'1\.state' .* register it in __init__"):
        hvd.join()
    hvd.verify_mirrored(model)


def test_a_join_skips_a_wrapper_that_only_the_furthest_rank_has():
    model = with_buffers("seed")
    _wrapper = nn.Sequential(Averaging(), model) if is_last() else None
    _optimizer = train_unevenly(model, fewest=0, start="seed")
    join_and_compare(model.state_dict())


def test_a_join_finds_a_model_whose_class_hides_forward_as_torchscript_does():
    class OnInstancesOnly:
        def __get__(self, instance, _):
            return nn.Sequential.forward.__get__(instance) if instance else instance.missing

    class Scripted(nn.Sequential):
        forward = OnInstancesOnly()

    model = Scripted(*with_buffers("seed"))
    _optimizer = train_unevenly(model.forward, start="seed", trained=model)
    join_and_compare(model.state_dict())


def test_different_weights_are_refused_if_rank_0_has_no_batch():
    # Training from another rank's weights would lose a checkpoint that rank 0 has loaded.
    model = with_buffers("first forward")
    _optimizer = hvd.DistributedOptimizer(sgd(model[1].parameters()))
    if hvd.rank() != 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"call mirror\(\) before training"):
            model(dataset()[0])
    hvd.join()


def test_a_join_leaves_alone_a_part_that_each_rank_has_trained_alone_and_then_frozen():
    torch.manual_seed(0)
    head = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.Linear(2, 2))
    model = nn.Sequential(shared := nn.Linear(2, 2), head)
    _optimizer = train_unevenly(model, start="seed", trained=shared)
    sgd(head.parameters()).step()
    own = values_of(head.requires_grad_(False).state_dict())
    join_and_compare(shared.state_dict())
    assert values_of(head.state_dict()) == own


CALLS = {
    "forward": lambda model: model.forward,
    "in parts": lambda model: lambda batch: model[3](model[2](model[1](model[0](batch)))),
    "compiled": lambda model: torch.compile(lambda batch: model(batch), backend="eager"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("keeps_model", [False, True])
def test_a_join_finds_a_model_that_is_neither_mirrored_nor_called(call, keeps_model):
    model = with_buffers("seed")
    _optimizer = train_unevenly(CALLS[call](model), start="seed", trained=model)
    _wrapper = nn.Sequential(model) if hvd.rank() == 0 and keeps_model else None
    state, _frozen = model.state_dict(), model[0]
    if not keeps_model:
        del model
        gc.collect()
    join_and_compare(state)


def test_a_join_gives_a_buffer_the_size_that_forward_has_given_it_elsewhere():
    model = nn.Sequential(nn.Linear(2, 2))
    model.register_buffer("lowest", torch.zeros(0))

    @model.register_forward_hook
    def observe(*_):
        model.lowest.resize_(2).fill_(7)

    _optimizer = train_unevenly(model, fewest=0)
    hvd.join()
    assert model.lowest.tolist() == [7, 7]


def test_a_join_leaves_alone_a_checkpoint_of_a_norm_that_has_been_removed():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    _optimizer = train_unevenly(model)
    _checkpoint = model.state_dict() if hvd.rank() == 0 else None
    del model[1]
    join_and_compare(model.state_dict())


def test_a_join_leaves_alone_a_checkpoint_of_an_earlier_model_with_the_same_encoder():
    encoder = nn.Linear(2, 2)
    hvd.mirror(model := nn.Sequential(encoder, nn.BatchNorm1d(2)))
    _checkpoint = model.state_dict() if hvd.rank() == 0 else None
    model = nn.Sequential(encoder, nn.Linear(2, 2))
    _optimizer = train_unevenly(model)
    join_and_compare(model.state_dict())


def test_a_join_does_not_depend_on_which_rank_has_collected_the_model():
    model = with_buffers()
    _optimizer = train_unevenly(model)
    vars(model)["cycle"], trained = model, model[1]
    del model
    if is_last():
        gc.collect()
    join_and_compare(trained.state_dict())


def test_a_join_leaves_alone_what_is_each_ranks_own():
    model, trainer = with_buffers("seed"), nn.Module()
    trainer.model = model
    trainer.register_buffer("data", dataset())
    _optimizer = train_unevenly(model, start="seed")
    removed, model[3] = model[3], Averaging()
    own = [trainer.data, model[0][1].own, removed.mean]
    before = [tensor.tolist() for tensor in own]
    join_and_compare(model.state_dict())
    assert [tensor.tolist() for tensor in own] == before


@pytest.mark.parametrize("keeps_optimizer", [False, True])
@pytest.mark.parametrize("start", ["mirror", "broadcast", "seed"])
@pytest.mark.parametrize("affine", [False, True])
def test_a_join_leaves_alone_a_norm_that_each_rank_trains_alone(keeps_optimizer, start, affine):
    torch.manual_seed(0)
    norm = nn.Sequential(nn.BatchNorm1d(2, affine=affine), nn.Linear(2, 2))
    model = nn.Sequential(shared := nn.Linear(2, 2), norm)
    local = sgd(norm.parameters())
    norm.register_forward_pre_hook(lambda *_: local.step())
    optimizer = train_unevenly(model, start=start, trained=shared)
    own = values_of(norm.state_dict())
    if not keeps_optimizer:
        del optimizer
        gc.collect()
    join_and_compare(shared.state_dict())
    assert values_of(norm.state_dict()) == own


def test_a_join_copies_the_statistics_of_a_part_that_no_optimizer_has():
    model = nn.Sequential(nn.BatchNorm1d(2), head := nn.Linear(2, 2))
    _optimizer = train_unevenly(model, trained=head)
    join_and_compare(model.state_dict())


def test_the_optimizer_keeps_no_frozen_tensor_alive():
    model = with_buffers()
    _optimizer = train_unevenly(model, fewest=6)
    tensors = [weakref.ref(tensor) for tensor in (model[0][0].weight, *model.buffers())]
    del model
    gc.collect()
    assert all(tensor() is None for tensor in tensors)
