"""Copies the saved buffers of a trained model, after a join."""

import gc
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from roundel.common._exchange import exchange_json
from roundel.common._mirroring.dropped import PARTS_ARE_GONE
from roundel.common._process_sets import Ranks
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._mirroring.known_models import Evidence, KnownModel, storages_of
from roundel.torch._mirroring.model_state import copy_tensors
from roundel.torch._mirroring.module_buffers import Buffer, Weights
from roundel.torch._ops.tensors import checksum

_UNKNOWN_BUFFER = (
    "join() cannot copy the buffer {!r} to a rank that took no step, since that rank does not have "
    "it: register it in __init__, if need be as None, and call join() while all ranks have the "
    "model"
)


class _Description(NamedTuple):
    identity: str
    """The same for all names of one buffer on one rank."""
    shape: list[int] | None
    """None if it is not set yet."""
    dtype: str
    is_on_host: bool
    is_replaced: bool
    has_module: bool
    weights: list[str]
    """For each of its owner's sets of weights a digest, or "" if the optimizer trains any."""


def _describer(trained: Iterable[Tensor]) -> Callable[[Buffer], _Description | None]:
    shared = storages_of(trained)
    digests: dict[int, str] = {}

    def digest_of(around: Weights) -> str:
        if id(around) not in digests:  # Many buffers may share the weights of a large part.
            weights = [weight for weak in around if (weight := weak()) is not None]
            text = "" if shared & storages_of(weights) else " ".join(map(checksum, weights))
            digests[id(around)] = text and hashlib.sha256(text.encode()).hexdigest()
        return digests[id(around)]

    def describe(buffer: Buffer) -> _Description | None:
        if buffer.is_freed:
            return None
        owner, key, tensor, is_replaced = buffer
        return _Description(
            f"{id(owner)} {key}",
            None if tensor is None else list(tensor.shape),
            "" if tensor is None else str(tensor.dtype).removeprefix("torch."),
            tensor is None or tensor.is_cpu,
            is_replaced,
            owner.module() is not None,
            list(map(digest_of, owner.weights)),
        )

    return describe


def _is_local(own: _Description, roots: _Description) -> bool:
    """Whether the buffer is meant to differ between ranks.

    It is if the ranks train its part separately, or if forward resizes it differently on each.
    """
    pairs = zip(own.weights, roots.weights, strict=False)
    is_trained_alone = any(ours and theirs and ours != theirs for ours, theirs in pairs)
    return is_trained_alone or (own.is_replaced and own.shape != roots.shape)


def _writable(buffer: Buffer, roots: _Description) -> Tensor:
    tensor, module = buffer.tensor, buffer.owner.module()
    if tensor is None:
        device = "cpu" if roots.is_on_host else "cuda"
        tensor = torch.empty(0, dtype=getattr(torch, roots.dtype), device=device)
        setattr(module, buffer.key, tensor)
    elif (buffer.is_replaced or roots.is_replaced) and module is not None:
        setattr(module, buffer.key, tensor := tensor.detach().clone())
    # The observers of quantization size their buffers in the first forward pass.
    return tensor if list(tensor.shape) == roots.shape else tensor.resize_(roots.shape or ())


def _buffers_of(models: Mapping[KnownModel, bool]) -> dict[str, tuple[Buffer, bool]]:
    """Returns each buffer, and whether its model is certain to be the one that is trained."""
    buffers = {}
    for model, is_trained in models.items():
        has_parameters = model.has_parameters()
        for name, buffer in model.buffers():
            # With the whole model gone, only the dataset can hold what forward had put there.
            is_data = buffer.is_replaced and buffer.owner.module() is None and not has_parameters
            if (is_trained or not buffer.is_freed) and not is_data:
                buffers[name] = buffer, model.evidence is not Evidence.FOUND
    return buffers


def _try_to_copy(
    models: Mapping[KnownModel, bool], trained: list[Tensor], is_idle: bool, root: int, ranks: Ranks
) -> str:
    """Returns an error's text, on all ranks, if a rank cannot get a buffer that it needs."""
    buffers, describe = _buffers_of(models), _describer(trained)
    own = {name: describe(buffer) for name, (buffer, _) in buffers.items()}
    needed = [(d.identity, name) for name, d in own.items() if d and d.dtype and buffers[name][1]]
    replies = exchange_json((is_idle, needed, own), "roundel.buffers", ranks)
    by_rank = {rank: described for rank, (_, _, described) in replies.items()}
    paired, copies = set(), {}
    for name in sorted(set(buffers).intersection(*by_rank.values())):
        held = {rank: _Description(*d) for rank, of in by_rank.items() if (d := of[name])}
        others = [each for rank, each in held.items() if rank != root]
        if len(held) < len(by_rank) and others:
            return PARTS_ARE_GONE
        if (roots := held.get(root)) is None or roots.identity in paired:
            continue
        paired.add(roots.identity)
        if others and roots.dtype and not any(_is_local(each, roots) for each in others):
            if any(each.is_replaced and not each.has_module for each in others):
                return PARTS_ARE_GONE
            copies[name] = roots
    unpaired = [name for identity, name in replies[root][1] if identity not in paired]
    if unpaired and any(idle for idle, _, _ in replies.values()):
        return _UNKNOWN_BUFFER.format(unpaired[0].partition(" of ")[0])
    tensors = {name: _writable(buffers[name][0], roots) for name, roots in copies.items()}
    copy_tensors(tensors, root, ranks)
    return ""


def copy_buffers(
    models: Mapping[KnownModel, bool], trained: list[Tensor], is_idle: bool, root: int, ranks: Ranks
) -> None:
    """Call it after the copy of the parameters. It skips a model that only some ranks know.

    `is_idle` says that this rank wants the model, and has taken no step.
    """
    if _try_to_copy(models, trained, is_idle, root, ranks):
        gc.collect()  # A model may be garbage that only some ranks have collected.
        if problem := _try_to_copy(models, trained, is_idle, root, ranks):
            raise HorovodInternalError(problem)
