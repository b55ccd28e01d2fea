"""A program's own hooks see each rank's part of a gradient, which suits all but clipping."""

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import compare, sgd

BEFORE, AFTER = "register_hook", "register_post_accumulate_grad_hook"


def scale_to_unit_norm(grad):
    return grad / max(1.0, grad.norm().item())


def clamp_through_data(parameter):
    parameter.grad.data.clamp_(-1, 1)


def replace_with_clamped(parameter):
    parameter.grad = parameter.grad.clamp(-1, 1)


def replace_data_with_clamped(parameter):
    parameter.grad.data = parameter.grad.clamp(-1, 1)


def clip_norm(parameter):
    nn.utils.clip_grad_norm_(parameter, 0.1)


@pytest.mark.usefixtures("several_ranks")
@pytest.mark.parametrize("is_wrapped_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "hook"),
    [
        (BEFORE, lambda grad: torch.clamp(grad, -1, 1)),
        (BEFORE, scale_to_unit_norm),
        (AFTER, clamp_through_data),
        (AFTER, replace_with_clamped),
        (AFTER, replace_data_with_clamped),
        (AFTER, clip_norm),
    ],
)
def test_a_hook_that_clips_is_refused_until_it_is_removed(kind, hook, is_wrapped_first):
    weight = nn.Parameter(torch.zeros(2))
    handle = None if is_wrapped_first else getattr(weight, kind)(hook)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), [("weight", weight)])
    handle = handle or getattr(weight, kind)(hook)
    with pytest.raises(RuntimeError, match=r"a hook clips '.*weight' before it is reduced"):
        (weight * 5).sum().backward()
    handle.remove()
    optimizer.zero_grad()
    (weight * 5).sum().backward()
    optimizer.step()
    assert weight.tolist() == [-5, -5]


def test_hooks_may_mask_scale_and_measure():
    def loop(run):
        weight, norms = run.model.middle.weight, []
        weight.register_hook(lambda grad: grad * (weight.detach().clamp(min=0) > 0))
        optimizer = run.wrap(sgd(run.model.parameters()))
        weight.register_hook(lambda grad: norms.append(grad.abs().sqrt_().norm()) or grad)
        weight.register_hook(lambda grad: norms.append(grad.norm()) or grad.mul(0.5).tril_())
        weight.register_hook(lambda grad: norms.append(grad.norm().item()) or grad * (weight < 1))
        weight.register_post_accumulate_grad_hook(lambda p: norms.append(p.grad.norm()))
        run.loss(0).backward()
        optimizer.step()
        assert len(norms) == 4

    compare(loop)


def test_a_hook_may_step_the_optimizer():
    def loop(run):
        weight = run.model.middle.weight
        optimizer = run.wrap(torch.optim.Adam([weight], amsgrad=True))
        weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
        run.loss(0).backward()

    compare(loop)
