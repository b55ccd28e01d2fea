"""train.py TRAINER FOLDER: two workers of Ray Train train one model."""

import sys

import ray
import ray.train

import each_adapter


def with_torch():
    import torch

    import roundel.torch as hvd

    each_adapter.train("torch")
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total == 2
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
