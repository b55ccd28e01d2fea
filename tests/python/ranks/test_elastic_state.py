"""Saving, restoring and synchronising a state inside one process, and the sampler."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.common._elastic.snapshot import from_bytes
from roundel.torch import sparse
from roundel.torch.elastic import state as handlers


@dataclasses.dataclass
class Best:
    loss: float


def trained(seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(
        memory_format=torch.channels_last
    )
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def step():
        model(torch.randn(2, 2, 3, 3)).sin().sum().backward()
        optimizer.step()
        scheduler.step()

    for _ in range(steps):
        step()
    return model, optimizer, scheduler, step


def all_of(model, optimizer, scheduler):
    rate = optimizer.param_groups[0]["lr"]
    parts = [model.state_dict(), optimizer.state_dict()["state"], rate, scheduler.last_epoch]
    return copy.deepcopy(parts)


def test_restoring_rolls_everything_back_each_time():
    *objects, step = trained(0, 1)
    scale = nn.Parameter(torch.ones(()))
    state = hvd.elastic.TorchState(
        *objects[:2], scheduler=objects[2], scale=scale, losses=[[1]], best=Best(1), rule=lambda: 7
    )
    state.losses[0].append(2)
    state.commit()
    expected = all_of(*objects)
    for _ in range(2):
        step()
        state.losses[0].append(3)
        state.best.loss = 0
        scale.data += 1
        state.restore()
        assert_close(all_of(*objects), expected, rtol=0, atol=0)
        assert (state.losses, state.best.loss, state.rule(), scale) == ([[1, 2]], 1, 7, 1)
        assert state.scale is scale


def test_any_tensor_comes_back_as_it_was():
    grid = torch.arange(6.0).view(2, 3)
    tensors = [grid.t(), grid[:, 1], grid.bfloat16(), grid > 2, grid[:0], grid[0, 1]]
    tensors += [(grid * 1j).conj(), grid.to_sparse(), grid[:1].expand(2, 3)]
    state = hvd.elastic.TorchState(tensors=tensors)
    state.restore()
    assert state.tensors is not tensors
    assert_close(state.tensors, tensors)
    assert state.tensors[0].stride() == grid.t().stride()


def test_a_state_of_format_1_may_name_a_function_that_has_moved():
    saved = b"croundel.torch._movement\nallgather\n."
    assert from_bytes(bytearray(b"[[%d, false]]\n%s" % (len(saved), saved))) is hvd.allgather


def test_an_optimizers_state_keeps_its_dtype():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([weight], 1.0)
    optimizer.state[weight]["master"] = torch.tensor([1.001])
    hvd.elastic.TorchState(optimizer=optimizer).restore()
    assert_close(optimizer.state[weight]["master"], torch.tensor([1.001]))


def test_run_starts_from_rank_0():
    *objects, _ = trained(hvd.rank(), 2 * (hvd.rank() == 0))
    state = hvd.elastic.TorchState(*objects[:2], scheduler=objects[2], epoch=hvd.rank())
    assert hvd.elastic.run(lambda state, more: state.epoch + more)(state, more=1) == 1
    state.restore()
    assert_close(all_of(*objects), all_of(*trained(0, 2)[:3]))


def test_unlike_states_are_refused(several_ranks):
    with pytest.raises(ValueError, match=r"rank 1 is not like rank 0's: in 'model', 'weight' is"):
        hvd.elastic.TorchState(nn.Linear(1 + hvd.rank(), 1)).sync()


def test_a_handler_of_the_programs(monkeypatch):
    class Handler(handlers.StateHandler):
        def save(self):
            self.loss = self.value.loss

        def restore(self):
            self.value.loss = self.loss

    monkeypatch.setattr(handlers, "_registry", [])
    handlers.set_handler_registry([*handlers.get_handler_registry(), (Best, Handler)])
    best = Best(hvd.rank())
    hvd.elastic.TorchState(best=best).sync()
    assert best.loss == 0


def test_what_could_not_be_restored_is_refused():
    with pytest.raises(ValueError, match="an argument of its own"):
        hvd.elastic.TorchState(models={"deep": [Best(nn.Linear(1, 1))]})
    with pytest.raises(TypeError, match="the state's 'log' cannot be saved"):
        hvd.elastic.TorchState(log=(line for line in []))
    with pytest.raises(ValueError, match="called 'save'"):
        hvd.elastic.TorchState(save=1)
    with pytest.raises(TypeError, match=r"one of hvd\.elastic's states"):
        hvd.elastic.run(print)({})
    with pytest.raises(RuntimeError, match="sharded tables are saved only inside"):
        hvd.elastic.TorchState(sparse.ShardedEmbedding(4, 2)).restore()


@pytest.mark.parametrize("samples", [0, 1, 11])
def test_the_sampler_pads_and_resumes(samples):
    sampler, size = hvd.elastic.ElasticSampler(range(samples), seed=3), hvd.size()
    own = list(sampler)
    every = [sample for share in hvd.allgather_object(own) for sample in share]
    assert set(every) == set(range(samples))
    assert len(every) == len(sampler) * size < samples + size
    sampler.record_batch(0, 2)
    sampler.load_state_dict(sampler.state_dict())
    sampler.set_epoch(0)
    assert list(sampler) == own[2:]
    sampler.set_epoch(0)
    assert list(sampler) == own
    sampler.set_epoch(1)
    assert (list(sampler) != own) == (samples > 1)


def test_tensors_that_train_outside_a_module_are_restored():
    stepped, given = nn.Parameter(torch.zeros(1)), torch.zeros(1, requires_grad=True)
    state = hvd.elastic.TorchState(nn.Linear(1, 1), torch.optim.SGD([stepped], 1), given=given)
    stepped.data += 1
    given.data += 1
    state.restore()
    assert (stepped.item(), given.item()) == (0, 0)


def test_a_sync_in_an_epoch_leaves_the_samplers_in_step():
    sampler = hvd.elastic.ElasticSampler(range(12), shuffle=False)
    state = hvd.elastic.TorchState(sampler=sampler)
    sampler.record_batch(0, 2)
    state.sync()
    assert list(sampler) == list(range(12))[hvd.rank() :: hvd.size()][2:]
