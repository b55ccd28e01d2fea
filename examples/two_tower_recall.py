"""Measures the recall of a model that two_tower.py has exported. It does not import Roundel.

python examples/two_tower_recall.py model.pt2
"""

import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from movielens_data import Ratings, load

TOP = 50


class Catalogue:
    """All users, and the movies that training has seen."""

    def __init__(self, training: Ratings, test: Ratings) -> None:
        self._training, self._test = training, test
        self._movies, firsts, self._counts = np.unique(
            training.movies, return_index=True, return_counts=True
        )
        users = np.arange(training.users.max() + 1)
        self.inputs = tuple(map(torch.from_numpy, (users, self._movies, training.genres[firsts])))

    def recall(self, scores: Tensor) -> float:
        """The share of held-out ratings whose movie is among the user's best unrated ones."""
        rated = self._training.users, self._movies.searchsorted(self._training.movies)
        best = scores.index_put(tuple(map(torch.from_numpy, rated)), torch.tensor(-torch.inf))
        proposed = self._movies[best.topk(TOP).indices.numpy()]
        return float((proposed[self._test.users] == self._test.movies[:, None]).any(1).mean())

    @torch.no_grad()
    def report(self, model: Callable[..., Tensor], label: str) -> None:
        scores = model(*self.inputs)
        baseline = self.recall(torch.from_numpy(self._counts).float().expand_as(scores))
        print(f"Recall@{TOP}: {self.recall(scores):.4f}; by popularity: {baseline:.4f} ({label})")


if __name__ == "__main__":
    served = torch.export.load(sys.argv[1]).module()
    label = "served with Roundel" if "roundel" in sys.modules else "served without Roundel"
    Catalogue(*load()).report(served, label)
