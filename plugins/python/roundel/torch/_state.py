"""Copies a model's state from one rank to the others, and checks that it has stayed the same."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from roundel.common._mirror import require_same_names, verify
from roundel.common._ops import Request, synchronize_all
from roundel.common._process_sets import ProcessSet, global_process_set, ranks_of
from roundel.torch._optimizer_state import broadcast_optimizer_state
from roundel.torch._shard import is_mirrored
from roundel.torch._start import start_into
from roundel.torch._tensors import check_tensor, checksum, overlaps_itself

Variables = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Tensor]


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


def broadcast_parameters(
    params: Variables, root_rank: int, process_set: ProcessSet = global_process_set
) -> None:
    """Overwrites the tensors with those of the root.

    Takes `model.state_dict()`, `model.named_parameters()` or `model.parameters()`.
    """
    tensors, ranks = _by_name(params, "params"), ranks_of(process_set)
    require_same_names("parameters", tensors, ranks)
    handles = []
    for key, tensor in tensors.items():
        group = [_unexpanded(tensor)]
        request = Request("broadcast", f"parameter.{key}", ranks, root=root_rank)
        handles.append(start_into(request, group, group, list))
    synchronize_all(handles)


def mirror(
    model: nn.Module | Variables,
    optimizer: Optimizer | None = None,
    root_rank: int = 0,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's parameters, buffers and optimizer state."""
    broadcast_parameters(_variables_of(model, buffers=True), root_rank, process_set)
    if optimizer is not None:
        broadcast_optimizer_state(optimizer, root_rank, process_set=process_set)


def verify_mirrored(
    model: nn.Module | Variables,
    *,
    buffers: bool = False,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Raises on all ranks, naming the variables and the ranks, unless all hold the same bits.

    Buffers count only on request, since those of a plain BatchNorm differ by design.
    """
    variables = _variables_of(model, buffers)
    verify({name: checksum(tensor) for name, tensor in variables.items()}, ranks_of(process_set))
