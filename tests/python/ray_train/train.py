"""train.py TRAINER FOLDER: two workers of Ray Train train one model."""

import sys

import ray
import ray.train

import each_adapter


def with_torch():
    import ray.train.torch
    import torch

    import roundel.torch as hvd

    each_adapter.train("torch")
    assert torch.distributed.get_backend() == name

    # Ray's own way: the same weight under DistributedDataParallel.
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 1 + 7 * hvd.rank())
    model = ray.train.torch.prepare_model(layer)
    optimizer = torch.optim.SGD(model.parameters(), each_adapter.RATE)
    for _ in range(each_adapter.STEPS):
        optimizer.zero_grad()
        model(torch.tensor([hvd.rank() + 1.0])).backward()
        optimizer.step()
    assert layer.weight == each_adapter.EXPECTED
    assert hvd.rank() == ray.train.get_context().get_world_rank()


def with_another_adapter():
    each_adapter.train(name)


name, folder = sys.argv[1:]
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
options = {
    "scaling_config": ray.train.ScalingConfig(num_workers=2),
    "run_config": ray.train.RunConfig(storage_path=folder),
}
if name in ("tensorflow", "keras"):
    from ray.train.tensorflow import TensorflowTrainer

    TensorflowTrainer(with_another_adapter, **options).fit()
elif name == "jax":
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    DataParallelTrainer(with_another_adapter, **options).fit()
else:
    from ray.train.torch import TorchConfig, TorchTrainer

    TorchTrainer(with_torch, torch_config=TorchConfig(backend=name), **options).fit()
print("trained")
