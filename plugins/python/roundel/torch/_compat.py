"""Every private API of PyTorch that Roundel uses. ranks/test_compat.py has a test for each.

Functions that run for every parameter or collective are bound to a name and not wrapped, which
saves a Python call. Each `Overrides` table names the private methods that the classes which it
decorates override. What depends on PyTorch's version is here too.
"""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef as StorageWeakRef
from torch.nn.modules import batchnorm
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary as WeakIdKeyDictionary

from roundel.common._compat import Overrides
from roundel.common._types import Capsule, Decorator, Function

T = TypeVar("T")
F = TypeVar("F", bound=Function)

# Tensors

write_count: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A counter that grows with each in-place write, except those through `.data`."""
tensor_address: Callable[[Tensor], int] = operator.attrgetter("_cdata")
"""The address of the C++ tensor, which outlives the Python objects that wrap it."""
sparse_indices: Callable[[Tensor], Tensor] = operator.methodcaller("_indices")
sparse_values: Callable[[Tensor], Tensor] = operator.methodcaller("_values")
"""Unlike `indices()` and `values()`, these take a tensor that is not coalesced."""
from_capsule: Callable[[Capsule], Tensor] = torch._C._from_dlpack
"""`from_dlpack` without its search for other kinds of argument."""
copy_all: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
"""Copies the second list's tensors to the first's. On a GPU, one kernel takes many of them."""
without_view_tracking = functools.partial(
    torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
)
"""Inside it, a view is made in half the time, and has a write counter of its own."""


def storage_behind(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """Returns the storage, or None if it has been freed."""
    return torch.UntypedStorage._new_with_weak_ptr(reference.cdata)


Operator: TypeAlias = torch._ops.OpOverload
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it leaves all operators to `__torch_dispatch__`."""
as_ordinary_tensors = torch._C.DisableTorchFunctionSubclass
"""Inside it, no subclass's `__torch_function__` runs."""


# The names of private functions and operators, as a tensor subclass sees them.
FOREACH = "_foreach_"
"""The prefix of the functions that take lists of tensors."""
RAW_INDICES, RAW_VALUES, TO_COPY = "_indices", "_values", "_to_copy"
PRIVATE_QUERIES = frozenset({"_nnz", "_is_view", "_has_compatible_shallow_copy_type"})


@contextlib.contextmanager
def outside_of_modes() -> Iterator[None]:
    """Hides operators from torch function and dispatch modes, and so from `torch.export`.

    Other tracers that use these modes do not see them either.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def tensor_without_data(subclass: Any, shape: tuple[int, ...], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(subclass, shape, dtype=like.dtype, device=like.device)


def current_raw_stream(device: int) -> int:
    """Returns the stream's address. A build without CUDA lacks the function, so it is not bound."""
    return torch._C._cuda_getCurrentRawStream(device)


# Autograd

current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the pass that is running, or -1."""
when_backward_ends = torch.autograd.Variable._execution_engine.queue_callback
will_backward_run = torch._C._will_engine_execute_node
below_autograd = torch._C._AutoDispatchBelowAutograd
"""Inside it, an operator skips its Autograd kernel."""
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor's attributes that hold its hooks, by the ids of their handles. They may be replaced."""


# Compilers

is_compiling: Callable[[], bool] = (
    getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
)
# It costs a fifth as much as is_compiling, but is false under non-strict torch.export.
is_dynamo_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_dynamo_compiling", is_compiling
)
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", is_compiling)
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
HAS_FAKE_KERNELS = hasattr(torch.library, "register_fake")
"""Whether `torch.library.register_fake` exists, as it does since PyTorch 2.4."""
NO_CUDA_GRAPH: dict[str, Any] = (
    {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
"""For `Library.define`: keeps Inductor from capturing the operator. It came with PyTorch 2.8."""


def eager(function: F) -> F:
    """Keeps Dynamo out of the function and all that it calls. A call breaks the graph."""
    return cast(F, torch.compiler.disable(function))


def eager_hook(function: F) -> F:
    """The same for a function that only C++ calls. Since PyTorch 2.7, this slows no call."""
    frames: Any = importlib.import_module("torch._dynamo.eval_frame")
    if not hasattr(frames, "FrameExecStrategy"):
        return eager(function)
    skip = frames.FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames.FrameExecStrategy(skip, skip))
    return function


def keep_calls_in_order(op: torch._ops.OpOverload) -> None:
    """Keeps the compiler from dropping, merging or reordering calls differently on each rank."""
    try:
        from torch._higher_order_ops import effects
    except ImportError:
        # Before PyTorch 2.3. A backward pass then repeats its forward's calls, on all ranks alike.
        torch.fx.node._side_effectful_functions.add(op)
    else:
        kinds = getattr(effects, "EffectType", None) or effects._EffectType
        effects._register_effectful_op(op, kinds.ORDERED)


@functools.cache
def keep_out_of_cuda_graphs(op: Function) -> None:
    """Makes Inductor leave the operator out of CUDA graphs.

    Inductor misses the tag `cudagraph_unsafe` on an operator whose calls are kept in order.
    """
    utils: Any = importlib.import_module("torch._inductor.utils")
    if is_unsafe := getattr(utils, "is_cudagraph_unsafe_fx_node", None):
        # Such a call is `with_effects(token, op, ...)`.
        utils.is_cudagraph_unsafe_fx_node = lambda node: op in node.args[1:2] or is_unsafe(node)


def keep_from_compiler(*subclasses: type) -> None:
    """Has Dynamo leave code on these tensors to run eagerly, as it did by default before 2.7."""
    known: set[type] = getattr(torch._dynamo.config, "nontraceable_tensor_subclasses", set())
    known.update(subclasses)


def uncompiled(module: T) -> T:
    """Returns the module that `torch.compile` was given, or else the argument itself."""
    return getattr(module, "_orig_mod", module)


def is_compilers_graph(module: nn.Module) -> bool:
    """Whether Dynamo has made it. Its buffers are any tensors that the compiled code reads."""
    return "compile_subgraph_reason" in vars(module)


def is_read_by_compiled_code(tensor: Tensor) -> bool:
    """Whether Dynamo has met this parameter or buffer. Always False before PyTorch 2.5."""
    return hasattr(tensor, "_dynamo_static_input_type")


# Modules

NormBase: TypeAlias = batchnorm._NormBase
BatchNorm: TypeAlias = batchnorm._BatchNorm
EXTRA_STATE = "_extra_state"
"""How the key of `get_extra_state()` ends in a state_dict."""
APPLY, SAVE_STATE, LOAD_STATE = "_apply", "_save_to_state_dict", "_load_from_state_dict"
CHECK_INPUT_DIM = "_check_input_dim"
as_module = Overrides(
    _apply="_convert_tensors",
    _save_to_state_dict="_save_own_entries",
    _load_from_state_dict="_load_own_entries",
)
as_batch_norm = Overrides(_check_input_dim="_require_channels")


def own_parameters(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    """Returns the module's direct parameters with their names."""
    return [(k, v) for k, v in module._parameters.items() if v is not None]


def buffer_reader(module: nn.Module) -> Callable[[], list[tuple[str, Tensor | None]]]:
    """Returns a function that lists its direct saved buffers, and does not keep it alive.

    A buffer that is registered but not yet set is None.
    """
    buffers, unsaved = module._buffers, module._non_persistent_buffers_set
    return lambda: [(k, v) for k, v in buffers.items() if k not in unsaved]


def own_persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(k, v) for k, v in buffer_reader(module)() if v is not None]


def is_built(module: nn.Module) -> bool:
    """Whether `Module.__init__` has run."""
    return "_modules" in vars(module)


def reacts_to_loading(module: nn.Module) -> bool:
    """Whether it has loading hooks, which may derive and cache values from the loaded state."""
    is_stock = type(module)._load_from_state_dict.__module__.startswith(("torch.", "roundel."))
    return not is_stock or bool(module._load_state_dict_post_hooks)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def wrap_fans(wrap: Decorator) -> None:
    """Wraps the function from which `nn.init` learns a weight's numbers of inputs and outputs."""
    nn.init._calculate_fan_in_and_fan_out = wrap(nn.init._calculate_fan_in_and_fan_out)


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Makes DistributedDataParallel neither broadcast nor reduce these parameters."""
    hidden = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    ddp = nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(module, [*hidden, *names])


def wrap_ddp_preparation(wrap: Decorator) -> None:
    """Wraps DistributedDataParallel's start of a forward pass. `replicate` calls only this."""
    ddp: Any = nn.parallel.DistributedDataParallel
    ddp._pre_forward = wrap(ddp._pre_forward)


def wrap_ddp_choice(
    note: Callable[[nn.parallel.DistributedDataParallel, list[Tensor]], None],
) -> None:
    """Calls `note(ddp, parameters)` whenever a DDP wrapper lists the parameters that it reduces.

    Its constructor does so.
    """
    ddp: Any = nn.parallel.DistributedDataParallel
    choose = ddp._build_params_for_reducer

    @functools.wraps(choose)
    def choosing(self: Any) -> object:
        chosen = choose(self)
        note(self, [*chosen[0], *self._delay_all_reduce_params])
        return chosen

    ddp._build_params_for_reducer = choosing


def repeat_ddp_choice(ddp: nn.parallel.DistributedDataParallel) -> None:
    ddp._build_params_for_reducer()


def is_sharded_by_torch(parameter: Tensor) -> bool:
    """Whether it is a DTensor, as under `fully_shard`, or FullyShardedDataParallel holds it."""
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "_fsdp_flattened")


# Optimizers, clipping and loss scaling

# Before PyTorch 2.3 there is only the one for CUDA.
GradScaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """False for a wrapper that has not called Optimizer's constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def has_own_update(optimizer: Optimizer) -> bool:
    """Whether a class that is neither PyTorch's nor Roundel's takes part in its step."""
    return any(
        not vars(kind)[name].__module__.startswith(("torch.", "roundel."))
        for kind in type(optimizer).__mro__
        for name in vars(kind).keys() & {"step", "_init_group"}
    )


def choose_stepped_parameters(
    optimizer: Optimizer, choose: Callable[[list[Tensor]], list[Tensor]]
) -> None:
    """Has a stock optimizer update `choose(group["params"])`. Its hooks see no change."""
    collect = optimizer._init_group  # type: ignore[attr-defined]

    def collecting(group: dict[str, list[Tensor]], *args: object, **kwargs: object) -> object:
        return collect({**group, "params": choose(group["params"])}, *args, **kwargs)

    vars(optimizer)["_init_group"] = collecting


def run_first_after_step(optimizer: Optimizer, hook: Callable[..., None]) -> None:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def leave_overflows_to_step(optimizer: Optimizer) -> None:
    """Makes GradScaler always call step(), after it has set `found_inf` and `grad_scale`."""
    vars(optimizer)["_step_supports_amp_scaling"] = True


def is_scaler_enabled(scaler: object) -> bool:
    return bool(getattr(scaler, "_enabled", False))


def loss_scale_of(scaler: object) -> Tensor | None:
    """None until it has scaled a loss. Unlike `get_scale()`, this does not wait for a GPU."""
    return getattr(scaler, "_scale", None)


def wrap_clipping(wrap: Decorator) -> None:
    """Wraps the function to which PyTorch's clipping passes the gradients, as `[gradients]`."""
    name = "_group_tensors_by_device_and_dtype"
    setattr(clip_grad, name, wrap(getattr(clip_grad, name)))


def wrap_total_norm(check: Callable[[list[Tensor | None], float], None]) -> None:
    """Has `clip_grad_norm_` and `get_total_norm` first call `check(gradients, norm_type)`.

    Since PyTorch 2.6, `check` can edit the list to change what the norm covers.
    """
    is_split = hasattr(clip_grad, "_get_total_norm")  # Since PyTorch 2.6.
    names = ("_get_total_norm", "get_total_norm") if is_split else ("clip_grad_norm_",) * 2
    inner = getattr(clip_grad, names[0])
    signature = inspect.signature(inner)

    @functools.wraps(inner)
    def checked(*args: object, **kwargs: object) -> object:
        if is_compiling():
            return inner(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        first = next(iter(given))
        given[first] = [given[first]] if isinstance(given[first], Tensor) else list(given[first])
        gradients = given[first] if is_split else [p.grad for p in given[first]]
        check(gradients, given.get("norm_type", 2))
        return inner(**given)

    setattr(clip_grad, names[0], checked)
    setattr(nn.utils, names[1], checked)


def wrap_unscaling(wrap: Decorator) -> None:
    """Wraps the method in which GradScaler reads gradients. Its first argument is the optimizer."""
    GradScaler._unscale_grads_ = wrap(GradScaler._unscale_grads_)


# torch.distributed

as_process_group = Overrides(
    _set_group_name="_take_name",
    _set_group_desc="_take_description",
    _get_backend="_backend_for",
    _device_types="_served_devices",
    _allgather_base="all_gather_single",
    _reduce_scatter_base="reduce_scatter_single",
)
as_work = Overrides(_source_rank="source_rank")
HANGS_ON_FREED_WORK = torch.__version__ < "2.7"
"""Whether PyTorch's C++ code hangs in the wait for a `Work` whose Python object is freed."""


def groups_on(backend: str) -> list[Any]:
    """Returns this rank's process groups that use the back end, which PyTorch may have chosen."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map.items())
    return [group for group, (name, _) in groups if backend in name or name == "undefined"]


def count_calls_on(backend: str, device: str) -> int:
    """Returns how many collectives the process groups of this back end have run."""
    return sum(
        group._get_backend(torch.device(device))._get_sequence_number_for_group()
        for group in groups_on(backend)
    )


def is_registered(group: object) -> bool:
    """Returns whether `init_process_group` or `new_group` has finished making the group."""
    return group in torch.distributed.distributed_c10d._world.pg_map


def rendezvous_handlers() -> dict[str, Function]:
    """Returns the handlers by URL scheme. The public API cannot replace PyTorch's own."""
    from torch.distributed.rendezvous import _rendezvous_handlers

    return _rendezvous_handlers


def default_store() -> "torch.distributed.Store":
    """Returns the store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()


def has_old_store_protocol() -> bool:
    """Returns whether TCPStore speaks the protocol of PyTorch 2.1, which the engine does not."""
    return torch.__version__ < "2.2"


def spawn_index() -> int | None:
    """Returns this process's number if `torch.multiprocessing.spawn` has started it."""
    process = vars(multiprocessing.current_process())
    is_spawned = getattr(process.get("_target"), "__module__", "") == "torch.multiprocessing.spawn"
    return int(process["_args"][1]) if is_spawned else None
