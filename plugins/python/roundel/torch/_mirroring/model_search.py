"""Finds the modules around some tensors, for a program that has not named its model.

Each search returns the modules under names that all ranks agree on.
"""

import collections
import inspect
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from roundel.torch._compat import own_parameters, own_persistent_buffers
from roundel.torch._instances import find_instances, modules_among, norms
from roundel.torch._mirroring.module_buffers import replicated


def all_modules() -> list[nn.Module]:
    """Searches the heap, so it is slow."""
    found = find_instances(lambda kind: issubclass(kind, nn.Module))
    # gc.freeze() hides objects from the search.
    return modules_among({id(each): each for each in [*found, *norms.alive()]}.values())


def _tensors_in(module: nn.Module) -> dict[str, Tensor]:
    return replicated([*own_parameters(module), *own_persistent_buffers(module)])


def _namer(tensors: Mapping[str, Tensor]) -> Callable[[nn.Module], list[str]]:
    """Returns a function that lists the names of those tensors that a module holds directly."""
    names = {(t.data_ptr(), t.shape): name for name, t in replicated(tensors.items()).items()}

    def names_in(module: nn.Module) -> list[str]:
        own = _tensors_in(module).values()
        return [name for t in own if t.numel() and (name := names.get((t.data_ptr(), t.shape)))]

    return names_in


def holders_of(tensors: Mapping[str, Tensor], modules: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Returns the modules that have saved buffers, and hold one of the tensors directly."""
    names_in = _namer(tensors)
    candidates = (module for module in modules if own_persistent_buffers(module))
    return {min(names): module for module in candidates if (names := names_in(module))}


def norms_of(parameters: Mapping[str, Tensor]) -> dict[str, nn.Module]:
    """Returns the norms that hold one of the parameters. It does not search the heap."""
    return holders_of(parameters, modules_among(norms.alive()))


def source_of(state: Mapping[str, Tensor], modules: Iterable[nn.Module]) -> nn.Module | None:
    """Returns the module of which this is the whole `state_dict()`, if there is one."""
    names_in, wanted = _namer(state), {name.partition(".")[0] for name in state}
    places = {name: tensor.data_ptr() for name, tensor in replicated(state.items()).items()}
    for module in modules:
        if wanted <= {key for key, _ in module.named_children()}.union(names_in(module)):
            own = {
                f"{path}.{key}".lstrip("."): tensor.data_ptr()
                for path, part in module.named_modules(remove_duplicate=False)
                for key, tensor in _tensors_in(part).items()
            }
            if own == places:
                return module
    return None


def _has_forward(module: nn.Module) -> bool:
    # The class of a TorchScript module raises if `forward` is looked up on it.
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward


def parts_around(
    parameters: Mapping[str, Tensor], modules: Iterable[nn.Module]
) -> dict[str, nn.Module]:
    """Returns the parts of each module that has a `forward` and contains one of the parameters.

    A module without `forward` may be a trainer, whose buffers are each rank's own. A part is named
    after the nearest parameter, so a wrapper that only one rank has changes no name. One without
    such a parameter is named "PARENT: PATH".
    """
    names_in = _namer(parameters)
    nearest: dict[int, tuple[int, str] | None] = {}

    def nearest_in(module: nn.Module) -> tuple[int, str] | None:
        """Returns the depth and the name of the nearest parameter."""
        if id(module) not in nearest:
            nearest[id(module)] = None  # Modules may refer to each other.
            below = [(each[0] + 1, each[1]) for each in map(nearest_in, module.children()) if each]
            nearest[id(module)] = min([(0, n) for n in names_in(module)] + below, default=None)
        return nearest[id(module)]

    models = [m for m in modules if nearest_in(m) and _has_forward(m)]
    found = collections.defaultdict(list)
    for part in {id(p): p for model in models for p in model.modules() if nearest_in(p)}.values():
        name = f"{type(part).__name__} {nearest_in(part)}"
        found[name].append(part)
        for key, child in part.named_children():
            for path, inner in () if nearest_in(child) else child.named_modules(prefix=key):
                found[f"{name}: {path}"].append(inner)
    # Two parts with one name could not be paired across ranks.
    return {name: parts[0] for name, parts in found.items() if len(set(map(id, parts))) == 1}
