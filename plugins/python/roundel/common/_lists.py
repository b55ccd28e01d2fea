"""Selects a list's items by position, and writes results back to those positions."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def at(indices: Iterable[int], items: Sequence[T]) -> list[T]:
    return [items[index] for index in indices]


def put(items: list[T], indices: Iterable[int], values: Iterable[T]) -> None:
    for index, value in zip(indices, values, strict=True):
        items[index] = value
