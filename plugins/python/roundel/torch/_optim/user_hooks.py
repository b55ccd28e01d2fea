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
from roundel.common._types import Function
from roundel.torch._compat import HOOK_TABLES, is_compiling
from roundel.torch._optim.gradient import GradientState
from roundel.torch._optim.versions import address_of

Hook = Callable[[Tensor], Tensor | None]

_CLIPS = re.compile(r"clamp|clip|hardtanh|m(in|ax)imum|norm_?$|normalize")
_WRITES = re.compile(r"[^_]_$|^__(i[a-z]+|set|setitem)__$")
_TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__float__")


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


class _ClipDetector(TorchFunctionMode):
    """Follows which tensors depend on a clipped gradient, or on a gradient's norm."""

    def __init__(self, grad: Tensor) -> None:
        super().__init__()
        self._grad, self._derived = grad, {id(grad): grad}
        self.clipped: set[int] = set()
        self._has_left = False
        """Whether such a value has become a Python number, from which any float may now come."""

    def __torch_function__(
        self, function: Function, types: object, args: tuple[object, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result, arguments = function(*args, **kwargs), [*args, *kwargs.values()]
        given = set(map(id, _tensors_in(arguments)))
        is_derived = not given.isdisjoint(self._derived)
        clips = (
            not given.isdisjoint(self.clipped)
            or (is_derived and bool(_CLIPS.search(name)))
            or (self._has_left and any(isinstance(each, float) for each in arguments))
        )
        if is_derived or clips:
            written = [*_tensors_in(args[:1] if _WRITES.search(name) else kwargs.get("out"))]
            if address_of(self._grad) in map(address_of, written):
                written.append(self._grad)
            made = {id(tensor): tensor for tensor in _tensors_in([result, written])}
            self._derived.update(made)
            self.clipped.update(made if clips else ())
            self._has_left |= clips and name in _TO_PYTHON
        return result


def _run(state: GradientState, hook: Hook, given: Tensor) -> Tensor | None:
    """Runs the program's hook, and raises if it clips a gradient that is not reduced yet.

    `given` is the gradient, or for a hook that runs after accumulation, the parameter.
    """
    if is_compiling() or not _native.is_initialized() or place_in(state.policy.ranks)[1] == 1:
        return hook(given)
    is_parameter = given is state.parameter()
    if (grad := given.grad if is_parameter else given) is None or is_horovod_script():
        return hook(given)
    with _ClipDetector(grad) as uses:
        result = hook(given)
    after = given.grad if is_parameter else result
    is_clipped = id(grad if after is None else after) in uses.clipped
    # A hook may also step an optimizer, which reduces the gradient first.
    if is_clipped and (state.origin or not is_parameter):
        raise RuntimeError(
            f"a hook clips {state.name!r} before it is reduced, so it sees only this rank's part: "
            "call clip_grad_value_ or clip_grad_norm_ after backward() instead. If it only logs a "
            "norm, do that in a hook of its own"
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
