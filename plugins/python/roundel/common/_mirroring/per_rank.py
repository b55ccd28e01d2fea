"""What each rank saves for itself: above all, its random generators."""

import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from roundel import _native
from roundel.common._types import Function

Saved = dict[str, bytes]
"""Maps the name of each of a rank's parts to its pickled state."""

_NAME = "roundel.elastic.per_rank"


class RankPart(Protocol):
    """Something whose state differs between ranks, and which each rank saves for itself."""

    def capture(self) -> object: ...

    def apply(self, saved: Any, /) -> object: ...


class Accessors(NamedTuple):
    capture: Callable[[], object]
    apply: Callable[[Any], object]


adapters_generators: list[Callable[[], dict[str, RankPart]]] = []
"""Each adapter appends a function that returns its framework's global generators."""
before_commit: list[Callable[[], None]] = []
"""Each rank calls these before it saves its parts for a commit of an elastic job."""


def _torch_generator(get: Function, put: Function) -> Accessors:
    """Saves the state as bytes, since equal tensors do not give equal pickles."""
    torch = sys.modules["torch"]
    return Accessors(
        lambda: bytes(get().tolist()),
        lambda saved: put(torch.tensor([*saved], dtype=torch.uint8, device="cpu")),
    )


def global_generators() -> dict[str, RankPart]:
    """Returns the global generators of Python and of the libraries that the program has loaded."""
    found: dict[str, RankPart] = {"random": Accessors(random.getstate, random.setstate)}
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy"] = Accessors(numpy.random.get_state, numpy.random.set_state)
    if (torch := sys.modules.get("torch")) is not None:
        found["torch"] = _torch_generator(torch.get_rng_state, torch.set_rng_state)
        if torch.cuda.is_initialized():
            found["torch.cuda"] = _torch_generator(
                torch.cuda.get_rng_state, torch.cuda.set_rng_state
            )
    for find in adapters_generators:
        found |= find()
    return found


def generators_among(values: Mapping[str, Any]) -> dict[str, RankPart]:
    """Returns the values that are random generators of Python, NumPy or PyTorch."""
    found: dict[str, RankPart] = {}
    for name, value in values.items():
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            found[name] = Accessors(value.getstate, value.setstate)
        elif hasattr(type(value), "bit_generator"):
            place = value.bit_generator, "state"
            found[name] = Accessors(partial(getattr, *place), partial(setattr, *place))
        elif type(value).__name__ == "RandomState":
            found[name] = Accessors(value.get_state, value.set_state)
        elif type(value) is getattr(sys.modules.get("torch"), "Generator", None):
            found[name] = _torch_generator(value.get_state, value.set_state)
    return found


def capture(parts: Mapping[str, RankPart]) -> Saved:
    return {name: pickle.dumps(part.capture(), 5) for name, part in parts.items()}


def apply(parts: Mapping[str, RankPart], saved: Saved) -> None:
    for name in parts.keys() & saved.keys():
        parts[name].apply(pickle.loads(saved[name]))


def gather(own: Saved) -> list[Saved]:
    """Returns what each rank has saved, in rank order. All ranks must call it."""
    return list(map(pickle.loads, _native.exchange(pickle.dumps(own), _NAME, None).values()))


def parts_for_this_rank(by_rank: Sequence[Saved], parts: Mapping[str, RankPart]) -> Saved:
    """Returns the saved parts that this rank should load from a commit. All ranks must call it.

    A rank that is new to the job keeps its own generators. The exception is a generator that the
    script has seeded as on rank 0: it gets rank 0's state, so that both go on drawing the same
    numbers.
    """
    rank = _native.rank()
    if not by_rank:
        return {}
    fresh = gather(capture(parts)) if len(by_rank) < _native.size() else []
    if rank < len(by_rank):
        return by_rank[rank]
    alike = {name: saved for name, saved in by_rank[0].items() if name in fresh[rank]}
    return {name: s for name, s in alike.items() if fresh[rank][name] == fresh[0].get(name)}
