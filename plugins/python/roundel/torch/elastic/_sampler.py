"""A sampler that divides the rest of an epoch among the ranks."""

import itertools
import random
from collections.abc import Callable, Iterator, Sized

from torch.utils.data import Sampler

from roundel.common._lifecycle import rank, size


class ElasticSampler(Sampler[int]):
    """Yields this rank's share of the samples that the epoch has not yet seen.

    So that all shares are equally long, up to `size() - 1` samples come twice in an epoch.

    Args:
        dataset: Anything with a length.
        shuffle: Whether to shuffle each epoch.
        seed: Seeds the shuffles. It must be the same on all ranks.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._first = 0
        """Where in the epoch's order an iteration starts."""
        self._has_iterated = False
        self._on_first_sample: Callable[[], None] | None = None

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch from its first sample, unless it has just been restored.

        Args:
            epoch: The epoch's number.
        """
        if epoch != self.epoch or self._has_iterated:
            self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts one batch on every rank as seen.

        Args:
            batch_idx: Has no effect.
            batch_size: The size of one rank's batch.
        """
        self.processed_num += batch_size * size()

    def state_dict(self) -> dict[str, int]:
        """Returns the epoch, and how many of its samples all ranks together have seen."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        """Makes the next iteration start after the samples that have been seen.

        Args:
            state_dict: What `state_dict` returned.
        """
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
