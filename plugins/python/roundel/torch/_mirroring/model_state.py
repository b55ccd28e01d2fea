"""Copies a model's state from one rank to the others, and checks that it has stayed the same."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._mirroring.attributes import entries_of, refill
from roundel.common._mirroring.nested import nested_in
from roundel.common._mirroring.objects import accessors_of
from roundel.common._mirroring.per_rank import RankPart
from roundel.common._mirroring.verification import find_differences, require_same_names, verify
from roundel.common._ops import Request, synchronize_all
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of
from roundel.torch._compat import EXTRA_STATE, reacts_to_loading
from roundel.torch._mirroring.first_forward import before_mirroring, was_mirrored
from roundel.torch._mirroring.known_models import (
    Evidence,
    next_label,
    remember_by_tensors,
    remember_whole,
)
from roundel.torch._mirroring.optimizer_state import copy_optimizer
from roundel.torch._mirroring.plain_state import PlainState
from roundel.torch._mirroring.values import broadcast_value
from roundel.torch._ops.submit import start_into
from roundel.torch._ops.tensors import check_tensor, checksum, overlaps_itself
from roundel.torch._sync_batch_norm import agree_on_numbers
from roundel.torch._tables.shard import is_mirrored, is_of_table

Variables = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor]

MIRRORED_OBJECTS = "_roundel_mirrored_objects"


def _by_name(variables: Variables, what: str) -> dict[str, Tensor]:
    if isinstance(variables, Tensor) or not isinstance(variables, Iterable):
        raise ValueError(
            f"{what} must be a dict or a list of tensors, such as model.state_dict(), "
            f"not a {type(variables).__name__}"
        )
    items = variables.items() if isinstance(variables, Mapping) else variables
    pairs = [item if isinstance(item, tuple) else (i, item) for i, item in enumerate(items)]
    pairs = [pair for pair in pairs if is_mirrored(pair[1])]
    tensors = {str(key): tensor for key, tensor in pairs}
    if len(tensors) < len(pairs):
        keys = [str(key) for key, _ in pairs]
        raise ValueError(f"{what} repeats the name {max(keys, key=keys.count)!r}")
    for key, tensor in tensors.items():
        check_tensor(tensor, key)
    return tensors


def _variables_of(model: nn.Module | Variables, buffers: bool) -> dict[str, Tensor]:
    if isinstance(model, nn.Module):
        model = [*model.named_parameters(), *(model.named_buffers() if buffers else [])]
    return _by_name(model, "model")


def _unexpanded(tensor: Tensor) -> Tensor:
    if not overlaps_itself(tensor):
        return tensor
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]


def copy_tensors(tensors: Mapping[str, Tensor], root: int, ranks: Ranks) -> None:
    before_mirroring(tensors.values())
    require_same_names("parameters", tensors, ranks)
    handles = []
    for key, tensor in tensors.items():
        group = [_unexpanded(tensor)]
        request = Request("broadcast", f"parameter.{key}", ranks, root=root)
        handles.append(start_into(request, group, group, list))
    synchronize_all(handles)


def _require_equal(extra_states: Mapping[str, object], ranks: Ranks) -> None:
    """Raises if extra states differ. A state_dict holds only copies, so we cannot fix them."""
    checksums = {
        key: checksum(state) if isinstance(state, Tensor) else cloudpickle.dumps(state).hex()
        for key, state in extra_states.items()
    }
    if differences := find_differences(checksums, ranks):
        raise ValueError(
            f"{next(iter(differences))!r} differs between the ranks, and a module's extra state "
            "cannot be changed through its state_dict: call mirror(model)"
        )


def broadcast_parameters(
    params: Variables, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites the tensors with those of the root.

    Args:
        params: `model.state_dict()`, `model.named_parameters()` or `model.parameters()`.
        root_rank: The rank to copy from.
        process_set: The ranks that call this.

    Raises:
        HorovodInternalError: On all ranks, if some lack a tensor, or have it in another shape.
        ValueError: `params` is no collection of tensors, or holds a module's extra state
            that differs between the ranks.
    """
    ranks = ranks_of(process_set)
    if isinstance(params, Mapping) and (
        extra := {key: params[key] for key in params if str(key).endswith(EXTRA_STATE)}
    ):
        _require_equal(extra, ranks)
        params = {key: params[key] for key in params if key not in extra}
    tensors, label = _by_name(params, "params"), next_label(ranks)
    is_known = any(map(was_mirrored, tensors.values()))
    copy_tensors(tensors, root_rank, ranks)
    if not is_known:
        remember_by_tensors(label, tensors)


def copy_module(module: nn.Module, root: int, ranks: Ranks) -> None:
    copy_tensors(_variables_of(module, buffers=True), root, ranks)
    remember_whole(next_label(ranks), Evidence.GIVEN, module)
    agree_on_numbers(module.modules())
    copy_extra_state(module, root, ranks)


def copy_extra_state(module: nn.Module, root: int, ranks: Ranks) -> None:
    """Copies the entries of a state_dict that are no parameters or buffers, by loading them."""
    copied = {id(tensor) for tensor in [*module.parameters(), *module.buffers()]}
    state = module.state_dict(keep_vars=True)
    for key in [key for key, value in state.items() if is_of_table(value)]:
        del state[key]
    rest = {key: value for key, value in state.items() if id(value) not in copied}
    theirs = broadcast_value(lambda: rest, root, ranks)
    if theirs is not None and (theirs or any(map(reacts_to_loading, module.modules()))):
        state.update(theirs)
        module.load_state_dict(state, strict=False)


def _has_state_dict(value: object, outer: tuple[int, ...] = ()) -> bool:
    """Whether it has one, or is a list, a tuple or a dict that holds something that does."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        path = (*outer, id(value))
        return id(value) not in outer and any(_has_state_dict(item, path) for item in items)
    return hasattr(value, "load_state_dict")


def _are_equal(own: Tensor, theirs: Tensor) -> bool:
    is_dense = own.layout is theirs.layout is torch.strided and not own.is_meta
    is_alike = (own.dtype, own.device) == (theirs.dtype, theirs.device)
    return is_dense and is_alike and torch.equal(own, theirs)


def _keeping_trained(own: Any, theirs: Any) -> Any:
    """Returns `theirs`, but keeps this rank's trainable tensors and copies the new values in.

    An optimizer or a loss may refer to those tensors. Tensors that are already equal are kept too,
    since they may be views of a module's tensors.
    """
    if isinstance(own, Tensor) and isinstance(theirs, Tensor):
        if own is theirs or _are_equal(own, theirs):
            return own
        if own.requires_grad and own.is_leaf and own.shape == theirs.shape:
            own.detach().copy_(theirs.detach())
            return own
    elif isinstance(own, dict) and isinstance(theirs, dict):
        theirs.update({k: _keeping_trained(own[k], v) for k, v in theirs.items() if k in own})
    elif isinstance(own, list) and isinstance(theirs, list):
        theirs[: len(own)] = map(_keeping_trained, own, theirs)
    elif type(own) is type(theirs) is tuple and len(own) == len(theirs):
        return tuple(map(_keeping_trained, own, theirs))
    return theirs


def _copy_object(name: str, value: object, root: int, ranks: Ranks) -> None:
    if isinstance(value, nn.Module):
        copy_module(value, root, ranks)
    elif isinstance(value, Optimizer):
        copy_optimizer(value, root, ranks)
    elif isinstance(value, Tensor):
        copy_tensors(_by_name({name: value}, name), root, ranks)
    elif isinstance(value, list | tuple) and _has_state_dict(value):
        copy_objects({f"{name}[{index}]": item for index, item in enumerate(value)}, root, ranks)
    elif isinstance(value, dict):
        held = {key: item for key, item in value.items() if _has_state_dict(item)}
        copy_objects({f"{name}[{key!r}]": item for key, item in held.items()}, root, ranks)
        plain = {key: item for key, item in value.items() if key not in held}
        if (entries := broadcast_value(lambda: plain, root, ranks)) is not None:
            refill(value, _keeping_trained(plain, entries) | held)
    elif hasattr(value, "load_state_dict"):
        part = accessors_of(name, PlainState(value) if hasattr(value, "optimizer") else value)
        if (state := broadcast_value(part.capture, root, ranks)) is not None:
            part.apply(state)
    else:
        _copy_parts({name: accessors_of(name, value, tensors=(Tensor,))}, root, ranks)


def _copy_parts(
    parts: Mapping[str, RankPart], root: int, ranks: Ranks, known: Sequence[Tensor] = ()
) -> None:
    def capture() -> dict[str, object]:
        return {name: part.capture() for name, part in parts.items()}

    for name, state in (broadcast_value(capture, root, ranks, known) or {}).items():
        parts[name].apply(_keeping_trained(parts[name].capture(), state))


def copy_objects(objects: Mapping[str, object], root: int, ranks: Ranks) -> None:
    require_same_names("arguments of mirror", objects, ranks)
    for name in sorted(objects):
        _copy_object(name, objects[name], root, ranks)


def _is_whole(value: object) -> bool:
    return hasattr(value, "load_state_dict")


def _stateful_in(objects: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yields the paths and objects that have a `state_dict`, also in lists, tuples and dicts."""
    for name, value in objects.items():
        if _is_whole(value):
            yield name, value
        elif _has_state_dict(value):
            yield from _stateful_in({f"{name}[{k!r}]": v for k, v in entries_of(value).items()})


def _copy_keywords(
    objects: Mapping[str, object], done: Mapping[str, object], root: int, ranks: Ranks
) -> dict[str, object]:
    """Copies the objects and all that is in them, except what is `done`. Modules come first.

    Returns the objects with a `state_dict` that it has found in attributes.
    """
    require_same_names("arguments of mirror", objects, ranks)
    parts = {}
    for name, value in sorted(objects.items()):
        if _is_whole(value) or isinstance(value, Tensor | list | tuple | dict):
            _copy_object(name, value, root, ranks)
        else:
            parts[name] = accessors_of(name, value, tensors=(Tensor,))
    if not parts:
        return {}
    given = {
        name: value
        for name, value in {**objects, **done}.items()
        if name in parts or _is_whole(value)
    }
    nested = nested_in(given, _is_whole, ranks)
    whole = {path: nested.pop(path) for path in list(nested) if _is_whole(nested[path])}
    copy_objects(whole, root, ranks)
    parts |= {path: accessors_of(path, value, True, (Tensor,)) for path, value in nested.items()}
    # An attribute such as `list(model.parameters())` must go on referring to this rank's tensors.
    modules = [each for _, each in sorted((given | whole).items()) if isinstance(each, nn.Module)]
    known = [tensor for each in modules for tensor in (*each.parameters(), *each.buffers())]
    _copy_parts(parts, root, ranks, known)
    return whole


def mirror(
    model: nn.Module | Variables,
    optimizer: Optimizer | None = None,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
    **objects: object,
) -> None:
    """Gives every rank the root's model, optimizer and other objects, in place.

    Args:
        model: A module, whose parameters, buffers and extra state are copied, or tensors.
        optimizer: Its state is copied, with the schedulers and the `GradScaler` that act on it.
        root_rank: The rank to copy from.
        process_set: The ranks that call this.
        **objects: More modules and optimizers, tensors, generators, lists, dicts, anything with
            `state_dict` and `load_state_dict`, and other objects, whose plain data, generators
            and objects with a `state_dict` are copied, at any depth. None is skipped.

    Raises:
        HorovodInternalError: On all ranks, if some lack a variable or an object.
        TypeError: An object cannot be changed in place.
    """
    if hasattr(root_rank, "state_dict") or (
        isinstance(model, list | tuple) and any(isinstance(each, nn.Module) for each in model)
    ):
        raise TypeError(
            "mirror takes one model and one optimizer, and all else by keyword, as in "
            "mirror(model, optimizer, scheduler=scheduler, critic=critic)"
        )
    ranks = ranks_of(process_set)
    objects = {name: value for name, value in objects.items() if value is not None}
    if isinstance(model, nn.Module):
        copy_module(model, root_rank, ranks)
    else:
        broadcast_parameters(model, root_rank, process_set)
    if optimizer is not None:
        copy_optimizer(optimizer, root_rank, ranks)
    nested = _copy_keywords(objects, {"model": model, "optimizer": optimizer}, root_rank, ranks)
    if optimizer is not None and objects:
        # A join copies those that steps change, such as a moving average.
        vars(optimizer)[MIRRORED_OBJECTS] = {
            name: value
            for name, value in _stateful_in(objects | nested)
            if not isinstance(value, Optimizer)
        }


def verify_mirrored(
    model: nn.Module | Variables,
    *,
    buffers: bool = False,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Checks now that all ranks hold the same bits.

    Args:
        model: A module, or tensors.
        buffers: Whether a module's buffers count too. Those of a plain BatchNorm differ by design.
        process_set: The ranks that call this.

    Raises:
        HorovodInternalError: On all ranks, with the variables and the ranks that differ.
    """
    variables = _variables_of(model, buffers)
    verify({name: checksum(tensor) for name, tensor in variables.items()}, ranks_of(process_set))
