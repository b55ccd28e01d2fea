"""A sampler that divides the rest of an epoch among the ranks."""

import itertools
import random
from collections.abc import Callable, Iterator, Sized

from torch.utils.data import Sampler

from roundel.common._lifecycle import rank, size


class ElasticSampler(Sampler[int]):
    """Gives this rank's share of the samples that the epoch has not yet seen.

    So that all shares are equally long, up to `size() - 1` samples come twice in an epoch.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._first = 0
        """Where in the epoch's order an iteration starts."""
        self._has_iterated = False
        self._on_first_sample: Callable[[], None] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Starts the epoch, unless it is the one that has just been restored."""
        if epoch != self.epoch or self._has_iterated:
            self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts a batch of this size on every rank as seen."""
        self.processed_num += batch_size * size()

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch, and how many of its samples all ranks together have seen."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self._first = self.processed_num = state_dict["processed_num"]
        self._has_iterated, self._on_first_sample = False, None

    def __len__(self) -> int:
        return -(-max(len(self.dataset) - self._first, 0) // size())

    def __iter__(self) -> Iterator[int]:
        self._has_iterated = True
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        # Padding repeats the epoch's first samples, so it is the same wherever the epoch resumed.
        places = itertools.islice(itertools.count(self._first + rank(), size()), len(self))
        return self._yield([order[place % len(order)] for place in places])

    def _yield(self, indices: list[int]) -> Iterator[int]:
        callback, self._on_first_sample = self._on_first_sample, None
        if callback is not None:
            callback()
        yield from indices
