"""An object with state at several depths, for each adapter's test of `mirror`."""

import argparse
import dataclasses
import enum
import logging
import random
import types
from pathlib import Path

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


class Silent:
    def __getattr__(self, name):
        return lambda *_: None


class Options(dict):
    __getattr__ = dict.__getitem__


def settings_of(rank):
    return {
        "is_main": rank == 0,
        "should_save": rank == 0,
        "device": f"cuda:{rank}",
        "gpu_ids": [rank],
        "seed": 42 + 1000 * rank,
        "local_rank": rank,
        "log": Path(f"run3/rank{rank:02}.csv"),
        "x_train": [rank, 7, 7],
        "weights": [rank] * 3,
    }


def assert_keeps_what_is_the_ranks_own(mirror, rank, model):
    """The root has loaded a checkpoint, and has a `model` that the others lack."""
    loaded = {"lora_rank": 8, "seed_drawn": 99, "resumed": True, "best_path": "epoch0.pt"}
    fresh = {"lora_rank": rank, "seed_drawn": 5, "resumed": False, "best_path": "epoch77.pt"}
    loaded["running_features"], fresh["running_features"] = [0.5, 0.5], [0.0, 0.0]
    state, config = fresh if rank else loaded, {"rank": rank, "is_main": rank == 0}
    trainer = Plain(
        inner=Plain(**settings_of(rank), **state),
        config={"job": {**config, **state}},
        best=None if rank else Score(0.5),
        average=None if rank else model,
        bar=(bar := Plain() if rank else None),
        log=Silent() if rank else Plain(),
        options=Options(kind=float),
        words=dict.fromkeys(["device", *map(str, range(300))], rank),
    )
    mirror(trainer)
    assert vars(trainer.inner) == settings_of(rank) | loaded, vars(trainer.inner)
    assert (trainer.config, trainer.best.loss) == ({"job": config | loaded}, 0.5)
    assert (trainer.bar, trainer.words["device"]) == (bar, 0)


def assert_enters_each_object_once(mirror, rank):
    """There are 2**30 paths to the last. On the root, `best` and `last` are one object."""
    first = end = Plain(epoch=rank)
    for _ in range(30):
        first = Plain(left=first, right=first)
    best = Plain(epoch=rank)
    trainer = Plain(best=best, graph=first, inner=Plain(last=Plain(epoch=rank) if rank else best))
    mirror(trainer)
    assert (end.epoch, trainer.inner.last.epoch) == (0, 0)
