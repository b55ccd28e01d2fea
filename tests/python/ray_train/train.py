"""train.py TRAINER FOLDER: two workers of Ray Train sum their ranks."""

import sys

import ray
import ray.train


def with_torch():
    import torch

    import roundel.torch as hvd

    hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum)
    torch.distributed.all_reduce(total)
    assert total == 6
    assert hvd.rank() == ray.train.get_context().get_world_rank()


def with_tensorflow():
    import tensorflow as tf

    import roundel.tensorflow as hvd

    hvd.init()
    assert hvd.allreduce(tf.constant(hvd.rank() + 1.0), op=hvd.Sum) == 3


def with_jax():
    import jax.numpy as jnp

    import roundel.jax as hvd

    hvd.init()
    assert hvd.allreduce(jnp.array(hvd.rank() + 1.0), op=hvd.Sum) == 3


name, folder = sys.argv[1:]
ray.init(num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
options = {
    "scaling_config": ray.train.ScalingConfig(num_workers=2),
    "run_config": ray.train.RunConfig(storage_path=folder),
}
if name == "tensorflow":
    from ray.train.tensorflow import TensorflowTrainer

    TensorflowTrainer(with_tensorflow, **options).fit()
elif name == "jax":
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    DataParallelTrainer(with_jax, **options).fit()
else:
    from ray.train.torch import TorchConfig, TorchTrainer

    TorchTrainer(with_torch, torch_config=TorchConfig(backend=name), **options).fit()
print("trained")
