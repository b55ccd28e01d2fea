"""PyTorch's own wrappers on the torch.distributed back end, against one process on the host."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("real_gpu", "group")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 301), nn.Tanh(), nn.Linear(301, 3)).double()


def train(model, rows, before_backward=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in torch.randn(4, dist.get_world_size(), 6, generator=torch.manual_seed(1)).double():
        optimizer.zero_grad()
        loss = model(batch[rows].to(next(model.parameters()).device)).square().mean()
        before_backward()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


def in_one_process():
    return dict(train(make_model(), slice(None)).state_dict())


@pytest.mark.parametrize("as_views", [False, True])
def test_ddp_with_several_buckets(real_gpu, delay, as_views):
    model = nn.parallel.DistributedDataParallel(
        make_model().to(real_gpu), bucket_cap_mb=0.001, gradient_as_bucket_view=as_views
    )
    train(model, [dist.get_rank()], delay)
    assert_close(dict(model.module.cpu().state_dict()), in_one_process())


@pytest.mark.parametrize("replicated", [False, True])
def test_fsdp2(real_gpu, delay, replicated):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, size = make_model().to(real_gpu), dist.get_world_size()
    if replicated:
        mesh = init_device_mesh("cuda", (size, 1), mesh_dim_names=("replicate", "shard"))
    else:
        mesh = init_device_mesh("cuda", (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model, [dist.get_rank()], delay)
    whole = {name: value.full_tensor().cpu() for name, value in model.state_dict().items()}
    assert_close(whole, in_one_process())
