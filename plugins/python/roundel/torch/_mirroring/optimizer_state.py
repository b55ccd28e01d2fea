"""Copies an optimizer's state and hyperparameters from one rank to the others."""

from torch import Tensor
from torch.optim import Optimizer

from roundel.common._mirroring.verification import require_same_names
from roundel.common._process_sets import ProcessSet, Ranks, global_process_set, ranks_of
from roundel.torch._instances import other_schedulers_of, scaler_of, schedulers_of
from roundel.torch._mirroring.plain_state import PlainState
from roundel.torch._mirroring.sharded_state import sharded_state_of
from roundel.torch._mirroring.values import broadcast_value
from roundel.torch._tables.shard import is_mirrored


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )


def _copy_own_state(optimizer: Optimizer, root: int, ranks: Ranks) -> None:
    """Copies state and hyperparameters. `load_state_dict` would cast the state's dtypes."""
    groups = optimizer.param_groups
    places = [
        f"parameter {index} of group {number}, of shape {list(parameter.shape)}"
        for number, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
        if is_mirrored(parameter)
    ]
    require_same_names("optimizers", places, ranks)

    sharded = sharded_state_of(optimizer)
    copies = sharded is None or sharded.prepare_copy(root, ranks)
    shared = {key: state for key, state in optimizer.state.items() if copies and is_mirrored(key)}
    own = {key: state for key, state in optimizer.state.items() if key not in shared}
    settings = [{key: group[key] for key in group if key != "params"} for group in groups]
    parameters = list(filter(is_mirrored, parameters_of(optimizer)))
    if (copy := broadcast_value(lambda: (shared, settings), root, ranks, parameters)) is None:
        return
    optimizer.state.clear()
    optimizer.state.update(copy[0])
    optimizer.state.update(own)
    for group, theirs in zip(groups, copy[1], strict=True):
        for key in group.keys() - theirs.keys() - {"params"}:
            del group[key]
        group.update(theirs)


def copy_optimizer(optimizer: Optimizer, root: int, ranks: Ranks) -> None:
    """Copies the optimizer, and its schedulers and scaler where the root has them too."""
    require_optimizer(optimizer)
    _copy_own_state(optimizer, root, ranks)
    attached = schedulers_of(optimizer) | other_schedulers_of(optimizer)
    if (scaler := scaler_of(optimizer)) is not None:
        attached["scaler"] = scaler
    attached = {name: PlainState(each) for name, each in attached.items()}
    states = broadcast_value(lambda: {k: v.state_dict() for k, v in attached.items()}, root, ranks)
    for name in attached.keys() & (states or ()):
        attached[name].load_state_dict(states[name])


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: object = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the root's optimizer state, and leaves shards of tables alone.

    Args:
        optimizer: Its state and hyperparameters are copied, and so are PyTorch's schedulers and
            the `GradScaler` that act on it.
        root_rank: The rank to copy from.
        model: Is not needed, and is ignored.
        process_set: The ranks that call this.

    Raises:
        HorovodInternalError: On all ranks, if their optimizers have different parameters.
        TypeError: `optimizer` is no PyTorch optimizer.
    """
    copy_optimizer(optimizer, root_rank, ranks_of(process_set))
