"""`shard_state=True`: each rank keeps the optimizer's state for a part of every parameter.

The part is a range of the flattened parameter. A rank updates its parts, and gathers the others.
The state is whole after loading or saving, and the next step cuts it again.
"""

import collections
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _native
from roundel.common._ops import Request, synchronize_all
from roundel.common._process_sets import Ranks, members_of, place_in
from roundel.common.exceptions import HorovodInternalError
from roundel.torch._compat import (
    choose_stepped_parameters,
    eager,
    has_own_update,
    run_first_after_step,
)
from roundel.torch._ops.gpu_checksum import gpu_checksum
from roundel.torch._ops.submit import start_into
from roundel.torch._ops.tensors import to_host_capsule
from roundel.torch._tables.shard import is_of_table

_ELEMENTWISE = "SGD Adam AdamW Adamax NAdam RAdam RMSprop Rprop Adagrad Adadelta ASGD"
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
"""The state of those optimizers that has no value for each element."""
_VECTOR = 64
"""Long parts start at a multiple of it, so that SIMD kernels round as for the whole tensor."""
_NAME = "roundel.shard_state"
_ATTRIBUTE = "_roundel_sharded_state"


def require_elementwise(optimizer: Optimizer) -> None:
    kinds = tuple(getattr(torch.optim, name) for name in _ELEMENTWISE.split())
    if not isinstance(optimizer, kinds) or has_own_update(optimizer):
        raise ValueError(
            f"shard_state cannot split {type(optimizer).__name__}, whose update is not known to "
            f"work element by element. Leave it out, or use one of PyTorch's own: {_ELEMENTWISE}"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("shard_state cannot split a differentiable step: leave one of the two out")


def sharded_state_of(optimizer: Optimizer) -> "ShardedState | None":
    return vars(optimizer).get(_ATTRIBUTE)


def gather_state(optimizers: Iterable[Optimizer]) -> list["ShardedState"]:
    """Makes these optimizers' state whole, and returns those states that are sharded.

    All ranks call it.
    """
    found = list(filter(None, map(sharded_state_of, optimizers)))
    for sharded in found:
        sharded.gather()
    return found


def _refuse_pickling(_protocol: object) -> NoReturn:
    raise TypeError("with shard_state this rank has a part of the state: save the state_dict()")


def _keys_by_element(state: Mapping[str, object]) -> list[str]:
    return [k for k, value in state.items() if k not in _SCALARS and isinstance(value, Tensor)]


def _detach_state(_optimizer: Optimizer, saved: dict[str, dict[int, dict[str, object]]]) -> None:
    """Copies the per-parameter dicts of a `state_dict`.

    PyTorch shares them with the optimizer, whose next step would replace their tensors by parts.
    """
    saved["state"] = {
        index: {
            key: copy.deepcopy(value) if key in _SCALARS else value for key, value in own.items()
        }
        for index, own in saved["state"].items()
    }


def _flat(tensor: Tensor) -> Tensor:
    """A view if the tensor is contiguous, and otherwise a copy."""
    return tensor.detach().contiguous().view(-1)


def _filled(tensor: Tensor, flat: Tensor) -> Tensor:
    """Brings what was written to `_flat(tensor)` into the tensor."""
    return tensor if tensor.is_contiguous() else tensor.copy_(flat.view(tensor.shape))


class _Views:
    """Views of one parameter. They are kept, since making them takes a tenth of an update."""

    def __init__(self, parameter: Tensor, own: slice) -> None:
        self.parameter, self.own, self.flat = parameter, own, _flat(parameter)
        self.part, self.address = self.flat[own], self.flat.data_ptr()

    def are_current(self) -> bool:
        return self.parameter.data_ptr() == self.address and self.parameter.is_contiguous()


class ShardedState:
    def __init__(self, optimizer: Optimizer, ranks: Ranks) -> None:
        self._optimizer, self._ranks = optimizer, ranks
        self._position, self._size = place_in(ranks)
        self._is_cut = False
        self._was_loaded = False
        self._is_in_step = False
        self._views: dict[int, _Views] = {}
        self._stepped: list[_Views] = []
        vars(optimizer).update({_ATTRIBUTE: self, "__reduce_ex__": _refuse_pickling})
        choose_stepped_parameters(optimizer, self._parts_of)
        run_first_after_step(optimizer, lambda *_: self.end_step())
        optimizer.register_state_dict_pre_hook(lambda _: self.gather())
        optimizer.register_state_dict_post_hook(_detach_state, prepend=True)
        optimizer.register_load_state_dict_post_hook(lambda _: self._note_load())

    def prepare_copy(self, root: int, ranks: Ranks) -> bool:
        """Returns whether the root's state is whole. If not, each rank must keep its own part."""
        is_cut = _native.exchange(b"1" * self._is_cut, _NAME, members_of(ranks))
        if is_cut[root] and not all(is_cut.values()):
            raise HorovodInternalError(
                f"rank {root} has only its part of the optimizer's state, and another rank has "
                "loaded a state over its own part: load on the rank that the others copy from"
            )
        self._is_cut, self._was_loaded = bool(is_cut[root]), False
        return not self._is_cut

    def note_sync(self) -> None:
        """All ranks have just got one rank's whole state."""
        self._was_loaded = False

    def begin_step(self, is_checked: bool, check_parameters: Callable[[], None]) -> None:
        """Finds differences between the ranks now, since gathering would overwrite them."""
        self._forget_parts()
        own = b"%d %d" % (self._was_loaded, self._checksum())
        by_rank = _native.exchange(own, _NAME, members_of(self._ranks))
        if len(by_rank) < self._size:
            raise HorovodInternalError(
                "a rank has joined, but with shard_state every rank updates a part of the model: "
                "give all ranks equally many steps, or leave shard_state out"
            )
        loaded = [rank for rank, theirs in by_rank.items() if theirs.startswith(b"1")]
        if 0 < len(loaded) < self._size:
            raise HorovodInternalError(
                f"only ranks {loaded} have loaded the optimizer's state: load it on all ranks, or "
                "call mirror(model, optimizer) afterwards"
            )
        self._was_loaded = False
        if is_checked or len(set(by_rank.values())) > 1:
            check_parameters()
        self._is_in_step = True

    @eager
    @torch.no_grad()
    def end_step(self) -> None:
        self._is_in_step = False
        if not (stepped := self._forget_parts()):
            return
        self._gather(f"{_NAME}.parameters", [(views.part, views.flat) for views in stepped])
        for views in stepped:
            _filled(views.parameter, views.flat)

    @torch.no_grad()
    def gather(self) -> None:
        self._forget_parts()
        if not self._is_cut:
            return
        entries = [
            (state, key, torch.empty_like(parameter, dtype=state[key].dtype))
            for parameter in self._parameters()
            if (state := self._optimizer.state.get(parameter))
            for key in sorted(self._cut(parameter, state))
        ]
        try:
            pairs = [(state[key], _flat(whole)) for state, key, whole in entries]
            self._gather(f"{_NAME}.state_dict", pairs)
        except (HorovodInternalError, ValueError) as error:
            raise HorovodInternalError(
                "with shard_state, all ranks must call optimizer.state_dict(), even if only one "
                f"saves the result. It failed: {error}"
            ) from None
        for (state, key, whole), (_, flat) in zip(entries, pairs, strict=True):
            state[key] = _filled(whole, flat)
        self._is_cut = False

    def _checksum(self) -> int:
        """Returns a checksum of the parameters that this step will update.

        It shows writes through `.data`, which PyTorch's version counters miss.
        """
        stepped = [p for p in self._parameters() if p.grad is not None]
        sums = [_native.checksum(to_host_capsule(p)) for p in stepped if p.is_cpu]
        return hash((*sums, gpu_checksum(p for p in stepped if p.is_cuda)))

    def _note_load(self) -> None:
        for parameter in self._parameters():
            state = self._optimizer.state.get(parameter, {})
            for key in _keys_by_element(state):
                if state[key].shape != parameter.shape:
                    raise ValueError(
                        f"the loaded {key} has the shape {tuple(state[key].shape)}, and its "
                        f"parameter {tuple(parameter.shape)}: load a state_dict() of this model"
                    )
        self._is_cut, self._was_loaded = False, True

    def _parameters(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if not is_of_table(p)]

    def _own_range(self, count: int) -> slice:
        length = -(-count // self._size)
        if length >= _VECTOR * _VECTOR:
            length += -length % _VECTOR
        return slice(min(self._position * length, count), min((self._position + 1) * length, count))

    def _cut(self, parameter: Tensor, state: dict[str, Tensor]) -> list[str]:
        """Keeps this rank's part of whatever is whole. Returns the keys of the parts."""
        keys = _keys_by_element(state)
        for key in keys:
            if state[key].shape == parameter.shape:
                own = self._own_range(parameter.numel())
                state[key] = state[key].to_dense().flatten()[own].clone()
        return keys

    @eager
    def _parts_of(self, parameters: list[Tensor]) -> list[Tensor]:
        """Gives the optimizer this rank's parts in place of a group's parameters."""
        if not self._is_in_step:
            raise RuntimeError(
                "shard_state needs the optimizer's step hooks, which PyTorch 2.1 drops once "
                "torch.compile has been used: step the optimizer that DistributedOptimizer has "
                "returned, and make any scheduler from that one"
            )
        if len(set(parameters)) < len(parameters):
            raise ValueError("shard_state cannot step a parameter twice: list each one once")
        parts, state = [], self._optimizer.state
        for parameter in parameters:
            if is_of_table(parameter):
                parts.append(parameter)
                continue
            if parameter in state:
                self._cut(parameter, state[parameter])
            if (grad := parameter.grad) is None:
                continue
            views = self._views.get(id(parameter))
            if views is None or not views.are_current():
                views = _Views(parameter, self._own_range(parameter.numel()))
                self._views[id(parameter)] = views
            views.part.grad = (grad.to_dense() if grad.is_sparse else grad).flatten()[views.own]
            state[views.part] = state[parameter]
            self._stepped.append(views)
            parts.append(views.part)
        self._is_cut = True
        return parts

    def _forget_parts(self) -> list[_Views]:
        stepped, self._stepped = self._stepped, []
        state = self._optimizer.state
        for views in stepped:
            views.part.grad = None
            if not state.pop(views.part, None):
                state.pop(views.parameter, None)  # SGD without momentum has no state.
        return stepped

    def _gather(self, name: str, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Fills each pair's flat tensor with all ranks' parts."""
        by_device = collections.defaultdict(list)
        for pair in pairs:
            by_device[pair[0].device].append(pair)
        handles = []
        for index, group in enumerate(by_device.values()):
            parts, wholes = zip(*group, strict=True)
            request = Request("allgather", f"{name}.{index}", self._ranks)
            handles.append(start_into(request, parts, wholes, len))
        synchronize_all(handles)
