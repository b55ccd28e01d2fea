"""Takes some of a list's items out, and puts their results back."""

from collections.abc import Iterable, Sequence
from typing import Any


def at(indices: Iterable[int], items: Sequence[Any]) -> list[Any]:
    return [items[index] for index in indices]


def put(items: list[Any], indices: Iterable[int], values: Iterable[Any]) -> None:
    for index, value in zip(indices, values, strict=True):
        items[index] = value
