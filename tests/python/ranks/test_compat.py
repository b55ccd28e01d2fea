"""One test for each private API of PyTorch that Roundel uses, to say which one a release broke."""

import collections
import inspect
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from roundel.torch import _compat


def in_backward(observe):
    """What `observe(leaf's node)` gives in the middle of a backward pass."""
    seen, result = [], torch.ones(1, requires_grad=True) * 2
    node = result.grad_fn.next_functions[0][0]
    result.register_hook(lambda _: seen.append(observe(node)))
    result.backward()
    return seen[0]


def sgd():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    return torch.optim.SGD([weight], 0.1)


def noting(calls):
    return lambda inner: lambda *args, **kwargs: calls.append(args) or inner(*args, **kwargs)


def test_version_counts_writes():
    tensor = torch.ones(1)
    before = _compat.write_count(tensor)
    assert _compat.write_count(tensor.add_(1)) > before


def test_cdata_tells_tensors_apart():
    one, other = torch.ones(1), torch.ones(1)
    assert _compat.tensor_address(one) != _compat.tensor_address(other)


@pytest.mark.parametrize(("name", "expected"), [("indices", [[1, 1]]), ("values", [2, 3])])
def test_parts_of_an_uncoalesced_tensor(name, expected):
    tensor = torch.sparse_coo_tensor([[1, 1]], [2, 3], (2,))
    assert getattr(_compat, f"sparse_{name}")(tensor).tolist() == expected


def test_foreach_copy():
    targets = [torch.zeros(1), torch.zeros(2)]
    _compat.copy_all(targets, [torch.ones(1), torch.ones(2)])
    assert torch.cat(targets).tolist() == [1, 1, 1]


def test_a_step_updates_the_chosen_parameters_before_any_other_hook():
    optimizer, other, seen = sgd(), sgd().param_groups[0]["params"], []
    optimizer.register_step_post_hook(lambda *_: seen.append("later"))
    _compat.run_first_after_step(optimizer, lambda *_: seen.append("first"))
    _compat.choose_stepped_parameters(optimizer, lambda _: other)
    optimizer.step()
    assert optimizer.param_groups[0]["params"][0].tolist() == [1, 1]
    assert (other[0].tolist(), seen) == (pytest.approx([0.9, 0.9]), ["first", "later"])
    assert not _compat.has_own_update(optimizer)


def test_a_capsule_becomes_a_tensor_on_the_same_memory():
    tensor = torch.ones(2)
    _compat.from_capsule(torch.utils.dlpack.to_dlpack(tensor)).add_(1)
    assert tensor.tolist() == [2, 2]


def test_views_without_tracking_count_their_own_writes():
    flat = torch.zeros(2)
    with _compat.without_view_tracking():
        first, second = (flat.as_strided((1,), (1,), offset) for offset in range(2))
    first.add_(1)
    assert flat.tolist() == [1, 0]
    assert [_compat.write_count(tensor) for tensor in (first, second, flat)] == [1, 0, 0]


def test_storage_weak_ref():
    reference = _compat.StorageWeakRef((tensor := torch.ones(1)).untyped_storage())
    assert reference in {_compat.StorageWeakRef(tensor.untyped_storage())}
    assert _compat.storage_behind(reference).data_ptr() == tensor.data_ptr()
    del tensor
    assert reference.expired()
    assert _compat.storage_behind(reference) is None


def test_weak_id_key_dictionary():
    table, tensor = _compat.WeakIdKeyDictionary(), torch.ones(2)
    table[tensor] = 1
    assert (table.get(tensor), table.get(tensor.clone())) == (1, None)


def test_cuda_get_current_raw_stream():
    assert hasattr(torch._C, "_cuda_getCurrentRawStream") or torch.version.cuda is None


def test_current_graph_task_id():
    assert _compat.current_backward_pass() == -1
    assert in_backward(lambda _: _compat.current_backward_pass()) >= 0


def test_queue_callback():
    calls = []
    assert (
        in_backward(lambda _: _compat.when_backward_ends(lambda: calls.append(1)) or calls[:]) == []
    )
    assert calls == [1]


def test_will_engine_execute_node():
    assert in_backward(_compat.will_backward_run)


def test_auto_dispatch_below_autograd():
    weight = torch.ones(1, requires_grad=True)
    with _compat.below_autograd():
        assert (weight * 2).grad_fn is None


@pytest.mark.parametrize("name", ["is_compiling", "is_dynamo_compiling", "is_jit_tracing"])
def test_nothing_traces_eager_code(name):
    assert getattr(_compat, name)() is False


def test_ordered_effects():
    library = torch.library.Library("roundel_compat_test", "DEF")
    library.define("ordered(Tensor tensor) -> Tensor")
    _compat.keep_calls_in_order(torch.ops.roundel_compat_test.ordered.default)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch's compiler is too old")
def test_is_cudagraph_unsafe_fx_node():
    from torch._higher_order_ops.effects import with_effects
    from torch._inductor import ir, utils

    def is_unsafe(op):
        kernel = object.__new__(ir.ExternKernel)
        kernel.fx_node = torch.fx.Graph().call_function(with_effects, (None, op))
        return utils.is_cudagraph_unsafe_op(kernel)

    _compat.keep_out_of_cuda_graphs(torch.ops.roundel.collective.default)
    assert is_unsafe(torch.ops.roundel.collective.default)
    assert not is_unsafe(torch.ops.aten._print.default)


def test_the_tag_against_cuda_graphs():
    assert _compat.NO_CUDA_GRAPH or torch.__version__ < "2.8"


def test_dynamo_static_input_type():
    module = nn.Linear(1, 1)
    assert not _compat.is_read_by_compiled_code(module.weight)
    torch.compile(lambda x: module(x), backend="eager")(torch.ones(1))
    assert _compat.is_read_by_compiled_code(module.weight) or torch.__version__ < "2.5"


@pytest.mark.parametrize("table", _compat.HOOK_TABLES)
def test_a_table_of_hooks_may_be_replaced(table):
    weight, calls = torch.ones(1, requires_grad=True), []
    setattr(weight, table, collections.OrderedDict({0: calls.append}))
    weight.sum().backward()
    assert len(calls) == 1


def test_a_tensor_without_data_dispatches_its_operators():
    class Named(torch.Tensor):
        __torch_function__ = _compat.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, *_):
            seen.append((isinstance(op, _compat.Operator), op.overloadpacket.__name__))
            return torch.ones(1)

    seen = []
    _compat.tensor_without_data(Named, (1,), torch.ones(1)).neg()
    assert seen == [(True, "neg")]


def test_calculate_fan_in_and_fan_out(monkeypatch):
    name, calls = "_calculate_fan_in_and_fan_out", []
    monkeypatch.setattr(nn.init, name, getattr(nn.init, name))
    _compat.wrap_fans(noting(calls))
    nn.init.xavier_uniform_(torch.ones(2, 2))
    assert len(calls) == 1


def test_get_total_norm(monkeypatch):
    for module in (nn.utils, nn.utils.clip_grad):
        for name in vars(module).keys() & {"_get_total_norm", "get_total_norm", "clip_grad_norm_"}:
            monkeypatch.setattr(module, name, getattr(module, name))
    calls, [weight] = [], sgd().param_groups[0]["params"]
    _compat.wrap_total_norm(lambda gradients, norm: calls.append((gradients, norm)))
    assert nn.utils.clip_grad_norm_(iter([weight]), 9, 1) == 2
    assert calls == [([weight.grad], 1)]


def test_set_params_and_buffers_to_ignore_for_model():
    module = nn.Linear(1, 1)
    for name in ("weight", "bias"):
        _compat.hide_from_ddp(module, [name])
    assert module._ddp_params_and_buffers_to_ignore == ["weight", "bias"]


def test_disable_torch_function_subclass():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    tensor = torch.ones(1).as_subclass(Refusing)
    with _compat.as_ordinary_tensors():
        assert type(tensor + 1) is torch.Tensor


@pytest.mark.parametrize(
    "name", [_compat.RAW_INDICES, _compat.RAW_VALUES, *sorted(_compat.PRIVATE_QUERIES)]
)
def test_names_of_private_methods(name):
    assert getattr(torch.Tensor, name, getattr(torch, name, None)).__name__ == name


def test_the_names_of_foreach_functions():
    assert getattr(torch, f"{_compat.FOREACH}add_").__name__ == f"{_compat.FOREACH}add_"


def test_the_operator_behind_a_cast():
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    tensor = torch.ones(1)
    with Noting():
        tensor.double()
    assert seen == [_compat.TO_COPY]


def test_is_exporting():
    class Telling(nn.Module):
        def forward(self, x):
            return x + int(_compat.is_exporting())

    assert Telling()(torch.zeros(1)) == 0
    exported = torch.export.export(Telling(), (torch.zeros(1),))
    assert (exported.module() if _compat.HAS_FAKE_KERNELS else exported)(torch.zeros(1)) == 1


def test_apply_moves_a_modules_parameters():
    calls = []
    module = nn.Sequential(nn.Identity())
    module[0]._apply = calls.append
    module.double()
    assert len(calls) == 1


def test_nontraceable_tensor_subclasses():
    assert hasattr(torch._dynamo.config, "nontraceable_tensor_subclasses") or (
        torch.__version__ < "2.7"
    )


def test_orig_mod():
    module = nn.Linear(1, 1)
    assert _compat.uncompiled(torch.compile(module, backend="eager")) is module


def test_bases_of_norms():
    assert issubclass(nn.InstanceNorm1d, _compat.NormBase)
    assert issubclass(nn.BatchNorm1d, _compat.BatchNorm)


def test_key_of_extra_state():
    class Module(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(Module().state_dict()) == [_compat.EXTRA_STATE]


def test_a_modules_parameters():
    assert list(dict(_compat.own_parameters(nn.Linear(1, 1)))) == ["weight", "bias"]


def test_a_modules_persistent_buffers():
    module = nn.Module()
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("cached", torch.ones(1), persistent=False)
    assert list(dict(_compat.own_persistent_buffers(module))) == ["saved"]
    read = _compat.buffer_reader(module)
    module.saved = torch.zeros(1)
    assert dict(read())["saved"] is module.saved


def test_a_half_built_module():
    assert _compat.is_built(nn.Module())
    assert not _compat.is_built(nn.Module.__new__(nn.Module))


@pytest.mark.parametrize("mark", [_compat.eager, _compat.eager_hook])
def test_a_hook_that_is_kept_from_the_compiler(mark):
    seen = []

    def note(grad):
        seen.append(_compat.is_dynamo_compiling())
        return grad + 1

    def backward(x):
        (2 * x).backward()

    x = torch.ones((), requires_grad=True)
    x.register_hook(mark(lambda grad: note(2 * grad)))
    torch._dynamo.reset()
    torch.compile(backward, backend="eager")(x)
    assert (seen, x.grad) == ([False], 5)


def test_a_graph_of_the_compilers():
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda gm, _: graphs.append(gm) or gm)(torch.ones(1))
    assert _compat.is_compilers_graph(graphs[0])
    assert not _compat.is_compilers_graph(torch.fx.symbolic_trace(nn.Linear(1, 1)))


def test_load_state_dict_post_hooks():
    module = nn.Linear(1, 1)
    assert not _compat.reacts_to_loading(module)
    module.register_load_state_dict_post_hook(lambda *_: None)
    assert _compat.reacts_to_loading(module)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks(register):
    module = nn.Identity()
    assert not _compat.has_forward_hooks(module)
    getattr(module, register)(print)
    assert _compat.has_forward_hooks(module)


def test_optimizer_step_pre_hooks():
    assert _compat.takes_step_hooks(sgd())


def test_step_supports_amp_scaling():
    _compat.leave_overflows_to_step(optimizer := sgd())
    [flag] = vars(optimizer).keys() - vars(sgd()).keys()
    assert flag in inspect.getsource(_compat.GradScaler.step)


@pytest.mark.parametrize("name", ["_enabled", "_scale"])
def test_a_scalers_attributes(name):
    assert f"self.{name}" in inspect.getsource(_compat.GradScaler.scale)


def test_clipping_groups_its_gradients(monkeypatch):
    module, name, calls = nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", []
    monkeypatch.setattr(module, name, getattr(module, name))
    _compat.wrap_clipping(noting(calls))
    [weight] = sgd().param_groups[0]["params"]
    nn.utils.clip_grad_norm_([weight], 1)
    assert calls[0][0][0][0].data_ptr() == weight.grad.data_ptr()


def test_unscale_grads():
    scaler = _compat.GradScaler
    assert list(inspect.signature(scaler._unscale_grads_).parameters)[1] == "optimizer"
    assert "self._unscale_grads_(" in inspect.getsource(scaler.unscale_)


def test_sequence_numbers_count_a_groups_collectives():
    # It outlives the group. PyTorch 2.1 deadlocks if gloo's thread frees it while the group ends.
    tensor = torch.ones(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        before = _compat.count_calls_on("gloo", "cpu")
        dist.all_reduce(tensor)
        assert _compat.count_calls_on("gloo", "cpu") == before + 1
        assert _compat.count_calls_on("nccl", "cuda") == 0
    finally:
        dist.destroy_process_group()


def test_rendezvous_handlers():
    assert callable(_compat.rendezvous_handlers()["env"])


@pytest.mark.parametrize(
    ("base", "name"),
    [
        *((nn.Module, name) for name in _compat.as_module),
        *((_compat.BatchNorm, name) for name in _compat.as_batch_norm),
        *((dist.Work, name) for name in _compat.as_work),
        *((dist.ProcessGroup, name) for name in _compat.as_process_group),
    ],
)
def test_methods_that_roundel_overrides(base, name):
    is_newer = name.startswith("_set_group_")
    assert hasattr(base, name) or (is_newer and torch.__version__ < "2.5")


def test_is_registered(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    group = dist.group.WORLD
    was_registered = _compat.is_registered(group)
    dist.destroy_process_group()
    assert (was_registered, _compat.is_registered(group)) == (True, False)


def test_default_store(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert isinstance(_compat.default_store(), dist.Store)
    finally:
        dist.destroy_process_group()


def test_spawn_index(monkeypatch):
    assert _compat.spawn_index() is None
    made = []
    context = multiprocessing.get_context("spawn")
    monkeypatch.setattr(context.Process, "start", lambda process: made.append(process))
    monkeypatch.setattr(context.Process, "sentinel", property(id))
    torch.multiprocessing.spawn(print, nprocs=2, join=False)
    monkeypatch.setattr(multiprocessing, "current_process", lambda: made[1])
    assert _compat.spawn_index() == 1


def test_a_data_loaders_worker_sets_its_signal_handlers_by_this_name():
    source = inspect.getsource(torch.utils.data._utils.worker._worker_loop)
    assert "signal_handling._set_worker_signal_handlers()" in source


def test_outside_of_modes():
    with torch.device("meta"), _compat.outside_of_modes():
        assert torch.ones(1).is_cpu


def test_ddp_prepares_its_forward_by_this_name():
    assert "self._pre_forward(" in inspect.getsource(nn.parallel.DistributedDataParallel.forward)


def test_ddp_lists_what_it_reduces_by_these_names():
    source = inspect.getsource(nn.parallel.DistributedDataParallel.__init__)
    assert "parameters, expect_sparse_gradient = self._build_params_for_reducer()" in source
    assert "self._delay_all_reduce_params = []" in source


def test_is_sharded_by_torch():
    from torch.distributed.fsdp import _common_utils

    parameter = nn.Parameter(torch.ones(1))
    assert not _compat.is_sharded_by_torch(parameter)
    _common_utils._set_fsdp_flattened(parameter)
    assert _compat.is_sharded_by_torch(parameter)
