"""train.py TRAINER WAY FOLDER: trains with a real trainer, and compares with one process.

The ways are `group` (the manual's recipe), `both` (with a wrapped optimizer too), and `optimizer`
(a wrapped optimizer, and no group).
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

RANKS, BATCH, PASSES, STEPS, NORM = 2, 4, 2, 5, 0.5


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 1))

    def forward(self, x):
        return {"loss": (self.layers(x) - x[:, :1]).square().mean()}


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def optimizer_of(model):
    if way == "group":
        return sgd(model)
    return hvd.DistributedOptimizer(sgd(model), model.named_parameters())


def with_transformers(model):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return range(len(samples))

    arguments = TrainingArguments(
        folder, per_device_train_batch_size=BATCH, gradient_accumulation_steps=PASSES,
        num_train_epochs=1, max_grad_norm=NORM, lr_scheduler_type="constant", report_to=[],
    )  # fmt: skip
    optimizers = optimizer_of(model), None
    InOrder(model, arguments, train_dataset=samples, optimizers=optimizers).train()


def with_accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=PASSES)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer_of(model), DataLoader(samples, BATCH)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), NORM)
            optimizer.step()
            optimizer.zero_grad()


def with_lightning(model):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy
    from torch.utils.data import DistributedSampler

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer_of(self)

    options, sampler = {}, None
    if way != "optimizer":
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        options = {"devices": devices, "num_nodes": RANKS // devices}
        options["strategy"] = DDPStrategy(process_group_backend="roundel")
        sampler = DistributedSampler(samples, RANKS, rank, shuffle=False)
    trainer = lightning.Trainer(
        default_root_dir=folder, max_epochs=1, accumulate_grad_batches=PASSES,
        gradient_clip_val=NORM, logger=False, **options,
    )  # fmt: skip
    trainer.fit(Module(), DataLoader(samples, BATCH, sampler=sampler))


def in_one_process(batch):
    model = Model(0)
    optimizer = sgd(model)
    for x in data.split(batch):
        optimizer.zero_grad()
        model(x)["loss"].backward()
        nn.utils.clip_grad_norm_(model.parameters(), NORM)
        optimizer.step()
    return model


trainer, way, folder = sys.argv[1:]
rank = int(os.environ["RANK"])
data = torch.randn(STEPS * PASSES * RANKS * BATCH, 5, generator=torch.Generator().manual_seed(1))
samples = [{"x": x} for x in data]
if way != "optimizer" and trainer != "lightning":
    dist.init_process_group("roundel")
if way != "group":
    import roundel.torch as hvd

    hvd.init()
trained = Model(rank)
globals()[f"with_{trainer}"](trained)
# A trainer that finds no group gives every rank all samples.
expected = in_one_process(PASSES * BATCH * (1 if way == "optimizer" else RANKS))
torch.testing.assert_close(trained.cpu().state_dict(), expected.state_dict())
assert way == "optimizer" or dist.get_backend() == "roundel"
print("trained alike")
