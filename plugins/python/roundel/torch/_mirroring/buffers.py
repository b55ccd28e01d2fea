"""Copies the saved buffers of a trained model, after a join."""

import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, cast

from torch import Tensor

from roundel.common._exchange import exchange_json
from roundel.common._mirroring.dropped import PARTS_ARE_GONE
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._mirroring.known_models import KnownModel, storages_of
from roundel.torch._mirroring.model_state import copy_tensors
from roundel.torch._mirroring.module_buffers import Buffer, Weights
from roundel.torch._ops.tensors import checksum


class _Description(NamedTuple):
    identity: str
    """The same for all names of one buffer on one rank."""
    shape: list[int]
    is_replaced: bool
    has_module: bool
    weights: str
    """The checksums of the weights around it, or "" if the optimizer trains any of them."""


def _describer(trained: Iterable[Tensor]) -> Callable[[Buffer], _Description | None]:
    shared = storages_of(trained)

    @functools.cache
    def checksums_of(around: Weights) -> str:
        weights = [weight for weak in around if (weight := weak()) is not None]
        return "" if shared & storages_of(weights) else " ".join(map(checksum, weights))

    def describe(buffer: Buffer) -> _Description | None:
        owner, key, tensor, is_replaced = buffer
        if tensor is None:
            return None
        identity, has_module = f"{id(owner)} {key}", owner.module() is not None
        weights = checksums_of(owner.weights)
        return _Description(identity, [*tensor.shape], is_replaced, has_module, weights)

    return describe


def _is_local(held: Iterable[_Description], roots: _Description) -> bool:
    """Whether the buffer is meant to differ between ranks.

    It is if the ranks train its part separately, or if forward resizes it differently on each.
    """
    return any(
        (each.weights and roots.weights and each.weights != roots.weights)
        or (each.is_replaced and each.shape != roots.shape)
        for each in held
    )


def _writable(buffer: Buffer, shape: list[int], is_replaced: bool) -> Tensor:
    tensor = cast(Tensor, buffer.tensor)
    if is_replaced and (module := buffer.owner.module()) is not None:
        setattr(module, buffer.key, tensor := tensor.detach().clone())
    # The observers of quantization size their buffers in the first forward pass.
    return tensor if list(tensor.shape) == shape else tensor.resize_(shape)


def _buffers_of(models: Mapping[KnownModel, bool]) -> dict[str, Buffer]:
    buffers = {}
    for model, is_trained in models.items():
        has_parameters = model.has_parameters()
        for name, buffer in model.buffers():
            # With the whole model gone, only the dataset can hold what forward had put there.
            is_data = buffer.is_replaced and buffer.owner.module() is None and not has_parameters
            if (is_trained or buffer.tensor is not None) and not is_data:
                buffers[name] = buffer
    return buffers


def _copy_if_all_are_left(
    models: Mapping[KnownModel, bool],
    trained: list[Tensor],
    is_idle: bool,
    root: int,
    ranks: Ranks,
) -> bool:
    """Returns False, on all ranks, if one rank cannot get or write a buffer that it needs."""
    buffers, describe = _buffers_of(models), _describer(trained)
    own = {name: describe(buffer) for name, buffer in buffers.items()}
    replies = exchange_json((is_idle, own), "roundel.buffers", ranks)
    by_rank = {rank: described for rank, (_, described) in replies.items()}
    unpaired = {each[0] for each in by_rank[root].values() if each}
    copies = {}
    for name in sorted(set(buffers).intersection(*by_rank.values())):
        held = {rank: _Description(*d) for rank, of in by_rank.items() if (d := of[name])}
        others = [each for rank, each in held.items() if rank != root]
        if len(held) < len(by_rank) and others:
            return False
        if (roots := held.get(root)) is None or roots.identity not in unpaired:
            continue
        unpaired.remove(roots.identity)
        if others and not _is_local(others, roots):
            if any(each.is_replaced and not each.has_module for each in others):
                return False
            copies[name] = roots.shape, any(each.is_replaced for each in held.values())
    # A rank without a batch may have freed a model that it has never seen run.
    if unpaired and any(idle for idle, _ in replies.values()):
        return False
    copy_tensors(
        {name: _writable(buffers[name], *how) for name, how in copies.items()}, root, ranks
    )
    return True


def copy_buffers(
    models: Mapping[KnownModel, bool],
    trained: list[Tensor],
    is_idle: bool,
    root: int,
    ranks: Ranks,
) -> None:
    """Call it after the copy of the parameters. It skips a model that only some ranks know.

    `is_idle` says that this rank wants the model, and has taken no step.
    """
    if not _copy_if_all_are_left(models, trained, is_idle, root, ranks):
        gc.collect()  # A model may be garbage that only some ranks have collected.
        if not _copy_if_all_are_left(models, trained, is_idle, root, ranks):
            raise HorovodInternalError(PARTS_ARE_GONE)
