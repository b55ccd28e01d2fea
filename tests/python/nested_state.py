"""An object with state at several depths, for each adapter's test of `mirror`."""

import argparse
import dataclasses
import enum
import logging
import random
import types

import numpy as np


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    loss: float


class Phase(enum.Enum):
    WARM_UP, TRAINING = range(2)


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Shard(Plain):
    def __getitem__(self, index):
        return self.rows[index]


class Trainer:
    """`seed` decides its state, and `rank` what must stay the rank's own."""

    def __init__(self, seed, rank, model):
        self.progress = Plain(epoch=seed, best=Score(seed), phase=Phase(not seed), trainer=self)
        self.meters = {"steps": seed, "loss": Plain(sums=np.full(2, seed))}
        self.stages = (Plain(noise=random.Random(seed), average=Plain(model=model)),)
        self.history = [types.SimpleNamespace(loss=1.0)] * (2 if seed == 0 else 0)
        self.args = argparse.Namespace(rank=rank, start=seed)
        self.data, self.log = Shard(rows=[rank]), logging.Logger(f"rank {rank}")
        self.writer = Plain(path="log") if rank == 0 else None

    def outline(self):
        state = {**vars(self.progress), "trainer": self.progress.trainer is self}
        meters = self.meters["steps"], self.meters["loss"].sums.tolist()
        own = self.data[0], self.log.name, self.writer is None
        return state, meters, self.stages[0].noise.random(), self.history, self.args, own


def assert_mirrors(mirror, rank, model):
    trainer = Trainer(rank, rank, model)
    held = [trainer.progress, trainer.progress.best, trainer.meters["loss"], trainer.history]
    mirror(trainer)
    actual, expected = trainer.outline(), Trainer(0, rank, model).outline()
    assert actual == expected, actual
    now = [trainer.progress, trainer.progress.best, trainer.meters["loss"], trainer.history]
    assert list(map(id, now)) == list(map(id, held))
