"""One test for each private API of TensorFlow that Roundel uses, to say which a release broke."""

import ctypes
import inspect
import os
import pkgutil
import re
from pathlib import Path

import pytest
import tensorflow as tf

from roundel.tensorflow import _compat


@pytest.mark.parametrize(
    "name",
    [
        "__internal__:get_enclosing_xla_context",
        "__internal__:tracking.Trackable",
        "python.checkpoint.checkpoint:TrackableSaver.save",
        "python.checkpoint.checkpoint_management:_delete_file_if_exists",
        "python.checkpoint.checkpoint_management:update_checkpoint_state_internal",
        "python.distribute.distribute_lib:UpdateContext",
        "python.distribute.input_lib:DistributedDataset",
        "python.framework.random_seed:get_seed",
        "python.distribute.distribute_lib:get_update_replica_id",
        "python.ops.summary_ops_v2:_summary_state.is_recording_distribution_strategy",
        "__internal__:tracking.AutoTrackable",
        "compiler.tf2xla.ops.gen_xla_ops:xla_call_module",
        "core.function.trace_type:InternalPlaceholderContext.context_graph",
        "python.pywrap_tfe:TFE_Py_FastPathExecute",
        "python.autograph.core.config:CONVERSION_RULES",
        "python.autograph.core.config:DoNotConvert",
        "python.client.session:BaseSession._make_callable_from_options",
        "python.eager.context:Context.op_callbacks",
        "python.eager.context:eager_mode",
        "python.eager.core:_FallbackException",
        "python.eager.record:could_possibly_record",
        "python.eager.record:record_operation",
        "python.eager.record:stop_recording",
        "python.eager.polymorphic_function.atomic_function:AtomicFunction.call_flat",
        "python.framework.auto_control_deps:register_acd_resource_resolver",
        "python.framework.op_callbacks:add_op_callback",
        "python.framework.op_callbacks:remove_op_callback",
        "python.ops.gen_array_ops:resource_strided_slice_assign",
        "python.ops.gen_resource_variable_ops:assign_variable_op",
        "python.ops.gen_state_ops:resource_scatter_nd_update",
        "python.ops.gradients_util:_GradientsHelper",
        "python.ops.resource_variable_ops:BaseResourceVariable",
        "python.ops.resource_variable_ops:ResourceVariable._trackable_children",
        "python.ops.resource_variable_ops:_UnreadVariable",
        "python.ops.resource_variable_ops:variable_accessed",
        "python.saved_model.save_context:in_save_context",
    ],
)
def test_it_exists(name):
    pkgutil.resolve_name(f"tensorflow.{name}")


def test_stateful_ops_are_ordered_by_a_resource_without_an_id():
    source = inspect.getsource(_compat.auto_control_deps.AutomaticControlDependencies)
    assert f"last_write_to_resource[{_compat.PROGRAM_ORDER._id}] = op" in source
    assert "input_id = ops.tensor_id(inp)" in source


def test_each_op_callback_gets_the_outputs_in_a_graph():
    seen = []
    callbacks = [lambda _kind, _inputs, _attrs, outputs: seen.append(len(outputs)) for _ in "ab"]
    with tf.Graph().as_default():
        x = tf.constant(1.0)
        for callback in callbacks:
            _compat.add_op_callback(callback)
        try:
            tf.raw_ops.Neg(x=x)
        finally:
            for callback in callbacks:
                _compat.discard_op_callback(callback)
    assert seen == [1, 1]


def test_context_handle(monkeypatch):
    tf.constant(0)
    assert _compat.has_started_devices()
    monkeypatch.setattr(_compat.context, "context", _compat.context.Context)
    assert not _compat.has_started_devices()


@pytest.fixture
def graph():
    """Of a function that reads a variable, writes another, and has a cond and a loop."""
    read, written = tf.Variable(1.0), tf.Variable(1.0)

    @tf.function(autograph=False)
    def function(x):
        x = tf.cond(x > read, lambda: x + 1, lambda: x - 1)
        written.assign(tf.while_loop(lambda y: y < 3, lambda y: [y + 1], [x])[0])

    yield function.get_concrete_function(tf.constant(1.0)).graph  # noqa: PT022


def op_in(graph, kind):
    return next(op for op in graph.get_operations() if op.type.endswith(kind))


def test_only_eager_tensors_have_numpy(graph):
    assert _compat.is_eager_tensor(tf.ones(1))
    assert not _compat.is_eager_tensor(graph.inputs[0])


def test_a_variables_handle():
    variable = tf.Variable(1.0)
    [found] = _compat.eager_variables_among([variable, variable.assign(2.0), 1])
    assert found is variable


def test_cached_graph(monkeypatch):
    monkeypatch.setattr(_compat.AtomicFunction, "call_flat", _compat.AtomicFunction.call_flat)
    graphs, function = [], tf.function(lambda: tf.ones(1), autograph=False).get_concrete_function()
    _compat.wrap_function_calls([lambda graph, _, __, call: graphs.append(graph) or call()])
    function()
    assert graphs == [function.graph]


def test_dispatch_target():
    @tf.__internal__.dispatch.add_dispatch_support
    def double(x):
        return 2 * x

    _compat.wrap_in_place(double, lambda inner: lambda x: inner(x) + 1)
    assert double(3) == 7


def test_read_only_resource_inputs(graph):
    assert list(_compat.read_only_inputs(graph)) == [1]


def test_the_resources_that_an_op_uses(graph):
    for kind, counts in [("ReadVariableOp", [1, 0]), ("AssignVariableOp", [0, 1])]:
        assert list(map(len, _compat.resources_used_by(op_in(graph, kind)))) == counts


def test_outer_graph(graph):
    assert _compat.enclosing_graph(_compat.branch_graphs(op_in(graph, "If"))[0]) is graph


def test_internal_captures(graph):
    assert [inner.dtype for inner in _compat.captured_inputs(graph)] == [tf.resource] * 2


def test_captures(graph):
    assert [id(inner) for _, inner in _compat.captures_of(graph)] == [*map(id, graph.inputs[1:])]


def test_capture(graph):
    outer, inner = next(iter(_compat.captures_of(graph)))
    assert _compat.capture(graph, outer) is inner


def test_add_control_input():
    with tf.Graph().as_default():
        op, earlier = tf.no_op(), tf.no_op()
    _compat.add_control_input(op, earlier)
    assert op.control_inputs == [earlier]


def test_user_specified_name(graph):
    assert _compat.is_named_argument(graph.inputs[0])


@pytest.mark.parametrize(("kind", "count"), [("If", 2), ("While", 1)])
def test_the_graphs_of_control_flow(graph, kind, count):
    assert len(_compat.branch_graphs(op_in(graph, kind))) == count
    assert _compat.is_loop(op_in(graph, kind)) == (kind == "While")


def test_is_control_flow_graph(graph):
    assert not _compat.is_branch(graph, True)
    assert all(map(_compat.is_branch, _compat.branch_graphs(op_in(graph, "If"))))


def test_a_graphs_functions(graph):
    cond = op_in(graph, "If")
    nodes = _compat.nodes_of_function(graph, cond.get_attr("then_branch").name)
    assert "AddV2" in {node.op for node in nodes}
    assert not _compat.is_function_call(cond)


def test_v1_control_flow_contexts(graph):
    assert _compat.v1_control_flow_of_graph(graph) is None
    assert _compat.v1_control_flow_of_op(op_in(graph, "If")) is None


def test_experimental_acd_manager():
    seen = []

    def function():
        seen.append(_compat.op_orderer(tf.compat.v1.get_default_graph()))

    tf.function(function, autograph=False)()
    assert callable(seen[0].run_independently)


def test_a_checkpoint_asks_a_variable_for_its_children(tmp_path):
    _compat.refuse_saving(variable := tf.Variable(1.0), "refused")
    with pytest.raises(ValueError, match="refused"):
        tf.train.Checkpoint(variable=variable).write(f"{tmp_path}/checkpoint")


def test_the_key_of_a_variables_slots():
    assert _compat.slot_key_of(tf.Variable(1.0)) != _compat.slot_key_of(tf.Variable(1.0))


def test_the_source_of_seeds():
    before = _compat.global_seed()
    _compat.set_global_seed(1)
    try:
        assert _compat.op_seed_source().getstate()
    finally:
        _compat.set_global_seed(before)


def test_setting_the_seed_reaches_the_context(monkeypatch):
    seeds = []
    monkeypatch.setattr(_compat.context, "set_global_seed", seeds.append)
    tf.random.set_seed(3)
    assert seeds == [3]


def test_clearing_kernels_restarts_a_seeded_op():
    first = float(tf.random.normal([], seed=91))
    _compat.clear_kernels()
    assert float(tf.random.normal([], seed=91)) == first


def test_random_ops_are_called_through_their_modules(monkeypatch):
    assert "seeded_ops" in _compat.gen_nn_ops.fractional_max_pool.__code__.co_filename
    monkeypatch.setattr(_compat.gen_random_ops, "random_shuffle", lambda *_, **kwargs: kwargs)
    assert tf.random.shuffle([1], seed=4)["seed2"] == 4


def test_a_saved_model_lists_the_children_of_its_root():
    view = _compat.save._AugmentedGraphView(root := tf.train.Checkpoint(held=tf.Module()))
    list(view.list_children(root))
    view.set_signature({}, {})
    assert "signatures" in view._children_cache[root]


def test_shuffles_and_iterators(monkeypatch):
    shuffle, seen = tf.data.Dataset.range(2).shuffle(2, seed=4), []
    assert _compat.seeds_of_reshuffle(shuffle)[1] == 4
    assert not _compat.seeds_of_reshuffle(shuffle.shuffle(2, 4, reshuffle_each_iteration=False))
    assert _compat.sources_of_each_pass(shuffle.batch(1)) == [shuffle]
    assert _compat.sources_of_each_pass(shuffle.cache()) == []
    monkeypatch.setattr(_compat.shuffle_op, "_shuffle", lambda *_, **__: "ours")
    monkeypatch.setattr(_compat.OwnedIterator, "_create_iterator", lambda _, of: seen.append(of))
    iter(shuffle)
    assert (shuffle.shuffle(2), seen) == ("ours", [shuffle])


def test_the_global_generator():
    assert tf.random.get_global_generator() is _compat.global_generator_if_made()


def test_xla_exports_its_ffi():
    libraries = [ctypes.CDLL(name, os.RTLD_NOLOAD | os.RTLD_LAZY) for name in _compat.XLA_LIBRARIES]
    is_exported = any(hasattr(library, _compat.GET_XLA_FFI_API) for library in libraries)
    assert is_exported or tf.__version__.startswith("2.15.")


def test_a_build_for_cuda_exports_the_symbols_that_lead_to_its_stream():
    source = Path(__file__).parents[3] / "plugins/tensorflow/device.cpp"
    symbols = re.findall(r'Symbol\("(\w+)"\)', source.read_text())
    library = ctypes.CDLL("libtensorflow_framework.so.2", os.RTLD_NOLOAD | os.RTLD_LAZY)
    missing = [symbol for symbol in symbols if not hasattr(library, symbol)]
    assert symbols
    assert missing == [] or not tf.test.is_built_with_cuda()


def test_an_input_pipeline_is_recognised():
    ids = tf.data.Dataset.range(1)
    assert not _compat.in_input_pipeline()
    assert next(iter(ids.map(lambda _: _compat.in_input_pipeline())))
    called = ids.map(lambda _: tf.py_function(_compat.in_input_pipeline, [], tf.bool))
    assert next(iter(called.prefetch(1)))


@pytest.mark.parametrize("name", _compat.as_strategy_extended)
def test_the_methods_of_a_strategy_that_roundel_overrides(name):
    assert hasattr(tf.distribute.MirroredStrategy(["/cpu:0"]).extended, name)


@pytest.mark.parametrize(
    ("base", "name"),
    [
        *((tf.distribute.ReplicaContext, name) for name in _compat.as_replica_context),
        *((tf.TypeSpec, name) for name in _compat.as_type_spec),
        *((_compat.CompositeTensor, name) for name in _compat.as_composite_tensor),
        *((_compat.BaseResourceVariable, name) for name in _compat.as_variable),
    ],
)
def test_the_other_methods_that_roundel_overrides(base, name):
    assert hasattr(base, name)


def test_container_strategy():
    strategy = tf.distribute.get_strategy()
    assert _compat.strategy_of(strategy.extended) is strategy


def test_graph_element():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.Variable(1.0)
        _compat.fetch_instead(variable, tf.constant(2.0))
        assert session.run(variable) == 2
