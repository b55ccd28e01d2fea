"""Refuses a hook of the program's that clips a parameter's gradient.

Hooks run before the reduction. Masking or scaling each rank's part gives the same as doing so to
the total, but clipping does not.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from roundel import _native
from roundel.common._horovod import is_horovod_script
from roundel.common._process_sets import place_in
from roundel.torch._compat import HOOK_TABLES, is_compiling
from roundel.torch._optim.gradient import GradientState
from roundel.torch._optim.versions import address_of

Hook = Callable[[Tensor], Tensor | None]

_CLIPS = re.compile(r"clamp|clip|hardtanh|m(in|ax)imum|norm_?$|normalize")
_WRITES = re.compile(r"[^_]_$|^__(i[a-z]+|set|setitem)__$")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


class _Uses(TorchFunctionMode):
    """Sees whether PyTorch's functions clip or measure a gradient, and whether they write it."""

    def __init__(self, grad: Tensor) -> None:
        super().__init__()
        self._address, self._derived = address_of(grad), {id(grad): grad}
        self.clips = self.writes = False

    def __torch_function__(
        self, function: Any, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        given = _tensors_in([args, [*(kwargs or {}).values()]])
        if any(id(tensor) in self._derived for tensor in given):
            self._derived.update({id(tensor): tensor for tensor in _tensors_in(result)})
            self.clips |= bool(_CLIPS.search(name))
            written = args[:1] if _WRITES.search(name) else (kwargs or {}).get("out")
            self.writes |= self._address in map(address_of, _tensors_in(written))
        return result


def _run(state: GradientState, hook: Hook, given: Tensor) -> Tensor | None:
    """`given` is the gradient, or for a hook that runs after accumulation, the parameter."""
    if is_compiling() or not _native.is_initialized() or place_in(state.policy.ranks)[1] == 1:
        return hook(given)
    is_parameter = given is state.parameter()
    if (grad := given.grad if is_parameter else given) is None or is_horovod_script():
        return hook(given)
    with _Uses(grad) as uses:
        result = hook(given)
    after = given.grad if is_parameter else result
    is_changed = uses.writes or (after is not None and address_of(after) != address_of(grad))
    # A hook may also step an optimizer, which reduces the gradient first.
    if uses.clips and is_changed and (state.origin or not is_parameter):
        raise RuntimeError(
            f"a hook clips {state.name!r} before it is reduced, so it sees only this rank's part: "
            "call clip_grad_value_ or clip_grad_norm_ after backward() instead"
        )
    return result


class _WatchedHooks(collections.OrderedDict[int, Hook]):
    state: GradientState

    def __setitem__(self, key: int, hook: Hook) -> None:
        super().__setitem__(key, functools.partial(_run, self.state, hook))


def _run_unless_removed(hooks: Mapping[int, Hook], key: int, given: Tensor) -> Tensor | None:
    return hooks[key](given) if key in hooks else None


def watch_hooks(parameter: Tensor, state: GradientState) -> None:
    """Watches present and future hooks. The newest of each kind is Roundel's, and runs first."""
    for table in HOOK_TABLES:
        hooks, watched = getattr(parameter, table), _WatchedHooks()
        watched.state = state
        *earlier, newest = hooks
        collections.OrderedDict.__setitem__(watched, newest, hooks[newest])
        for key in earlier:  # Their handles still refer to the old table.
            watched[key] = functools.partial(_run_unless_removed, hooks, key)
        setattr(parameter, table, watched)
