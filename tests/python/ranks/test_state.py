"""Copying state between ranks, and checking that it has stayed the same."""

import collections
import copy
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import nested_state
import roundel.torch as hvd


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.register_buffer("hidden", torch.rand(1).expand(4), persistent=False)
    return model


def trained(seed, make_optimizer, steps):
    model = make_model(seed)
    optimizer = make_optimizer(model.parameters(), lr=0.1 + seed)
    inputs = torch.randn(5, 3)

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).square().sum()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)
    elif isinstance(expected, dict):
        assert_same(sorted(actual.items()), sorted(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert (type(actual), actual) == (type(expected), expected)


@pytest.mark.parametrize("steps_on_root", [0, 2])
@pytest.mark.parametrize("make_optimizer", [torch.optim.AdamW, torch.optim.SGD, torch.optim.LBFGS])
def test_mirror_copies_state_and_changes_nothing_else(make_optimizer, steps_on_root):
    root = hvd.size() - 1
    expected_model, expected = trained(root, make_optimizer, steps_on_root)
    steps = steps_on_root if hvd.rank() == root else 2 - steps_on_root
    model, optimizer = trained(hvd.rank(), make_optimizer, steps)
    gradients = copy.deepcopy([parameter.grad for parameter in model.parameters()])
    random_state = torch.get_rng_state()

    hvd.mirror(model, optimizer, root_rank=root)

    assert_same(model.state_dict(), expected_model.state_dict())
    assert_same(model.hidden, expected_model.hidden)
    assert_same(optimizer.state_dict(), expected.state_dict())
    assert_same([parameter.grad for parameter in model.parameters()], gradients)
    assert torch.equal(torch.get_rng_state(), random_state)
    hvd.verify_mirrored(model, buffers=True)


def test_optimizer_state_keeps_its_own_dtypes_and_layout():
    weight = nn.Parameter(torch.zeros(2, 3, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([weight], lr=1)
    if hvd.rank() == 0:
        master = torch.full((3, 2), 1.0001).t()
        optimizer.state[weight] = {
            "master": master,
            "again": [master],
            "count": torch.tensor(2**53 + 1),
        }
    hvd.broadcast_optimizer_state(optimizer, 0)
    state = optimizer.state[weight]
    assert_same(state["master"], torch.full((2, 3), 1.0001))
    assert state["master"].stride() == (1, 2)
    assert state["again"][0] is state["master"]
    assert state["count"].item() == 2**53 + 1


@pytest.mark.usefixtures("several_ranks")
def test_optimizers_of_different_shapes_are_refused():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1 + hvd.rank()))], lr=1)
    with pytest.raises(hvd.HorovodInternalError, match=r"of shape \[1\]' is missing on ranks \[1"):
        hvd.broadcast_optimizer_state(optimizer, 0)


@pytest.mark.usefixtures("several_ranks")
def test_drift_of_one_bit_is_named():
    model, last = make_model(0), hvd.size() - 1
    model[1].running_mean += hvd.rank()
    hvd.verify_mirrored(model)
    with pytest.raises(hvd.HorovodInternalError, match="running_mean"):
        hvd.verify_mirrored(model, buffers=True)
    if hvd.rank() == last:
        model[2].bias.data.view(torch.int32)[1] ^= 1
    with pytest.raises(hvd.HorovodInternalError) as caught:
        hvd.verify_mirrored(model)
    assert str(caught.value).splitlines()[1:] == [
        f"  '2.bias': ranks [{last}] differ from ranks {list(range(last))}"
    ]


class Remembering(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.words, self.mean = [f"word {value}"], nn.Parameter(torch.full((1,), float(value)))
        self.doubled = 2 * value
        self.register_load_state_dict_post_hook(
            lambda module, _: setattr(module, "doubled", 2 * module.mean.item())
        )

    def get_extra_state(self):
        return {"words": self.words, "length": torch.tensor(len(self.words))}

    def set_extra_state(self, state):
        self.words = state["words"]


def test_mirror_covers_extra_state_and_what_loading_computes():
    model = nn.Sequential(Remembering(hvd.rank() + 1))
    hvd.mirror(model)
    assert (model[0].words, model[0].doubled) == (["word 1"], 2)


@pytest.mark.usefixtures("several_ranks")
def test_extra_state_in_a_state_dict_is_refused_if_it_differs():
    with pytest.raises(ValueError, match=r"'_extra_state' differs.*mirror\(model\)"):
        hvd.broadcast_parameters(Remembering(hvd.rank()).state_dict(), 0)


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_mirror_takes_lists_generators_and_plain_objects():
    own = hvd.rank()
    counters, losses, numbers = [Counter(own), Counter(own + 1)], [own] * own, random.Random(own)
    stopping = types.SimpleNamespace(best=own, log=sys.stdout)
    hvd.mirror([], counters=counters, losses=losses, numbers=numbers, stopping=stopping)
    assert ([each.count for each in counters], losses, stopping.best) == ([0, 1], [], 0)
    assert numbers.random() == random.Random(0).random()
    with pytest.raises(TypeError, match="all else by keyword"):
        hvd.mirror([], None, counters[0])


def test_mirror_reaches_modules_and_generators_inside_a_plain_object():
    own = hvd.rank()
    average = types.SimpleNamespace(module=make_model(own), noise=random.Random(own), steps=own)
    hvd.mirror([], average=average)
    assert_same(average.module.state_dict(), make_model(0).state_dict())
    assert (average.noise.random(), average.steps) == (random.Random(0).random(), 0)


def test_mirror_reaches_state_at_any_depth():
    model = make_model(hvd.rank())
    nested_state.assert_mirrors(lambda trainer: hvd.mirror([], trainer=trainer), hvd.rank(), model)
    assert_same(model.state_dict(), make_model(0).state_dict())


def test_mirror_leaves_a_rank_its_settings_and_its_data():
    nested_state.assert_keeps_what_is_the_ranks_own(
        lambda trainer: hvd.mirror([], trainer=trainer), hvd.rank(), make_model(0)
    )


def test_mirror_enters_a_shared_object_once():
    nested_state.assert_enters_each_object_once(lambda each: hvd.mirror([], a=each), hvd.rank())


def test_mirror_keeps_references_to_a_modules_tensors_and_to_mapped_files(tmp_path):
    model = make_model(hvd.rank()).requires_grad_(False)
    tokens = np.memmap(tmp_path / "tokens", mode="w+", shape=3)
    held, views = list(model.parameters()), list(model.state_dict().values())
    average = types.SimpleNamespace(held=[*held], module=model, tokens=tokens, views=[*views])
    hvd.mirror([], average=average)
    now = [*average.held, *average.views, average.tokens]
    assert list(map(id, now)) == list(map(id, [*held, *views, tokens]))


def test_mirror_keeps_trainable_tensors_and_reaches_lists_of_modules():
    own = hvd.rank()
    trained = [torch.nn.Parameter(torch.tensor(float(own))) for _ in range(3)]
    listed, named = trained[:1], {"alpha": trained[1], "epoch": own}
    agent = types.SimpleNamespace(alpha=trained[2], critics=[make_model(own)])
    hvd.mirror([], listed=listed, named=named, agent=agent)
    assert list(map(id, [listed[0], named["alpha"], agent.alpha])) == list(map(id, trained))
    assert [*trained, named["epoch"]] == [0] * 4
    assert_same(agent.critics[0].state_dict(), make_model(0).state_dict())


def test_mirror_takes_objects_by_keyword():
    own, root = hvd.rank(), hvd.size() - 1
    counter, progress, tensor = Counter(own), {"epoch": own, own: 0}, torch.tensor(own)
    average, generator = make_model(own), torch.Generator().manual_seed(own)
    hvd.mirror(
        [], root_rank=root, counter=counter, progress=progress, tensor=tensor, average=average,
        generator=generator, scaler=None,
    )  # fmt: skip
    assert (counter.count, progress, tensor) == (root, {"epoch": root, root: 0}, root)
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(root).get_state())
    assert_same(average.state_dict(), make_model(root).state_dict())
    nested = Counter(own)
    hvd.mirror([], root_rank=root, extras={"counter": nested})
    assert nested.count == root
    with pytest.raises(TypeError, match=r"epoch = broadcast_object\(epoch\)"):
        hvd.mirror([], epoch=own)


def test_mirror_copies_a_module_of_random_numbers_and_any_plain_attribute():
    random.seed(hvd.rank())
    history = types.SimpleNamespace(losses=collections.deque([hvd.rank()]), tag=bytes([hvd.rank()]))
    hvd.mirror([], rng=random, history=history)
    assert random.random() == random.Random(0).random()
    assert vars(history) == {"losses": collections.deque([0]), "tag": b"\0"}


@pytest.mark.parametrize("is_named", [True, False])
def test_a_resumed_scheduler_goes_on_alike(is_named):
    def build():
        model, kinds = nn.Linear(1, 1), torch.optim.lr_scheduler
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        parts = [kinds.LambdaLR(optimizer, lambda step: 1 + step), kinds.StepLR(optimizer, 2)]
        return model, optimizer, kinds.SequentialLR(optimizer, parts, [4])

    def rates(optimizer, scheduler, steps):
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
            yield optimizer.param_groups[0]["lr"]

    model, optimizer, scheduler = build()
    expected = list(rates(*build()[1:], 9))
    list(rates(optimizer, scheduler, 3 if hvd.rank() == 0 else 0))
    optimizer = hvd.DistributedOptimizer(optimizer)
    hvd.mirror(model, optimizer, **({"scheduler": scheduler} if is_named else {}))
    assert list(rates(optimizer, scheduler, 6)) == expected[3:]


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("is_mirrored", [True, False])
def test_batch_norms_in_different_branches_do_not_pair(is_mirrored):
    heads = nn.ModuleList(copy.deepcopy(hvd.SyncBatchNorm(2)) for _ in range(2))
    if is_mirrored:
        hvd.mirror(heads)
    with pytest.raises(hvd.HorovodInternalError, match="in different SyncBatchNorm layers"):
        heads[min(hvd.rank(), 1)](torch.randn(3, 2))


def test_batch_norms_pair_although_one_rank_has_made_more():
    for _ in range(hvd.rank()):
        hvd.SyncBatchNorm(1)
    norm = hvd.SyncBatchNorm(1, momentum=1.0)
    for _ in range(hvd.rank(), hvd.size()):  # Later tests need the ranks to have made as many.
        hvd.SyncBatchNorm(1)
    hvd.DistributedOptimizer(torch.optim.SGD(norm.parameters(), 1))
    norm(torch.full((2, 1), float(hvd.rank())))
    assert norm.running_mean == (hvd.size() - 1) / 2


@pytest.mark.parametrize("is_named", [True, False])
def test_a_scheduler_may_hold_another_and_a_log(is_named, tmp_path):
    class WarmUp(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            return self.base_lrs

    model = nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1.0))
    inner, outer = torch.optim.lr_scheduler.StepLR(optimizer, 2), WarmUp(optimizer)
    inner.last_epoch = outer.last_epoch = 5 + hvd.rank()
    with open(tmp_path / "log", "w") as outer.log:
        outer.inner = inner
        hvd.mirror(model, optimizer, **({"scheduler": outer} if is_named else {}))
    assert outer.inner is inner
    assert (inner.last_epoch, outer.last_epoch) == (5, 5)
