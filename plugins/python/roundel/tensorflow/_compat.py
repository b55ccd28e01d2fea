"""Every private API of TensorFlow that Roundel uses. Those of Keras are in common/_keras/_compat.

ranks_tensorflow/test_tensorflow_compat.py has a test for each. Functions that run for every op or
variable are bound to a name and not wrapped, which saves a Python call. Each `Overrides` table
names the private methods that the classes which it decorates override.
"""

import contextlib
import functools
import inspect
import operator
import random
import re
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.checkpoint import checkpoint, checkpoint_management
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops import shuffle_op
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.distribute import distribute_lib, input_lib
from tensorflow.python.eager import context, core, record
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import (
    auto_control_deps,
    auto_control_deps_utils,
    op_callbacks,
    random_seed,
)
from tensorflow.python.ops import (
    gen_array_ops,
    gen_candidate_sampling_ops,
    gen_image_ops,
    gen_nn_ops,
    gen_random_ops,
    gen_resource_variable_ops,
    gen_state_ops,
    gradients_util,
    resource_variable_ops,
    stateful_random_ops,
    summary_ops_v2,
)
from tensorflow.python.saved_model import save, save_context

from roundel.common._compat import Overrides
from roundel.common._types import Decorator, Function
from roundel.tensorflow._types import Tensor

# Eager execution

eager_mode = context.eager_mode
fast_path_execute = pywrap_tfe.TFE_Py_FastPathExecute
LeaveFastPath: type[Exception] = core._FallbackException
"""An op whose fast path raises this runs on the slow one."""


def set_fast_path(execute: Function) -> None:
    pywrap_tfe.TFE_Py_FastPathExecute = execute


@functools.cache
def _passing_outputs_on(callback: Function) -> Function:
    """In a graph, each callback gets what the one before it has returned as the op's outputs."""

    def passing(
        kind: object, inputs: object, attrs: object, outputs: object, *_: object, **__: object
    ) -> object:
        callback(kind, inputs, attrs, outputs)
        # The last callback must return None. Its result would replace the op's outputs, and turn a
        # list into a tuple.
        return None if context.context().op_callbacks[-1:] == [passing] else outputs

    return passing


def add_op_callback(callback: Function) -> None:
    """Has TensorFlow call it after each op, with the op's type, inputs, attributes and outputs."""
    op_callbacks.add_op_callback(_passing_outputs_on(callback))


def discard_op_callback(callback: Function) -> None:
    if (added := _passing_outputs_on(callback)) in context.context().op_callbacks:
        op_callbacks.remove_op_callback(added)


def has_started_devices() -> bool:
    """Whether eager execution has claimed its devices, which fixes how it takes their memory."""
    return context.context()._context_handle is not None


def is_eager_tensor(value: object) -> bool:
    return hasattr(value, "_numpy")


# Gradients

could_possibly_record = record.could_possibly_record
record_operation = record.record_operation
stop_recording = record.stop_recording
variable_accessed = resource_variable_ops.variable_accessed


def wrap_graph_gradients(wrap: Decorator) -> None:
    """Wraps the function behind `tf.gradients`."""
    gradients_util._GradientsHelper = wrap(gradients_util._GradientsHelper)


def wrap_in_place(function: Function, wrap: Decorator) -> None:
    """Wraps a public function of TensorFlow, also for a program that has imported it already."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if (cell := cells.get("dispatch_target")) is not None:
        cell.cell_contents = wrap(cell.cell_contents)
    else:  # `function` is a wrapper that filters tracebacks or promotes types.
        wrap_in_place((cells.get("fn") or cells["op"]).cell_contents, wrap)


# Variables and checkpoints

ResourceVariable = resource_variable_ops.ResourceVariable
BaseResourceVariable = resource_variable_ops.BaseResourceVariable
AutoTrackable = tf.__internal__.tracking.AutoTrackable
in_save_context = save_context.in_save_context
READ_VARIABLE = "_read_variable_op"
as_variable = Overrides(
    _read_variable_op="_read_tensor",
    _restore_from_tensors="_restore_checkpointed",
    _trackable_children="_checkpointed_children",
)

_WRITES = re.compile(
    r"(assign_(add_|sub_)?variable_op|resource_scatter_(nd_)?[a-z]+|resource_strided_slice_assign)"
)


def wrap_variable_writes(wrap: Decorator) -> None:
    """Wraps the generated function of each op that writes to a variable."""
    for module in (gen_array_ops, gen_resource_variable_ops, gen_state_ops):
        for name in filter(_WRITES.fullmatch, dir(module)):
            setattr(module, name, wrap(getattr(module, name)))


def eager_variables_among(objects: Iterable[object]) -> list[tf.Variable]:
    """Returns the eager variables, without the proxies that assignments return."""
    return [
        item
        for item in objects
        if issubclass(kind := type(item), BaseResourceVariable)
        and kind is not resource_variable_ops._UnreadVariable
        and is_eager_tensor(vars(item).get("_handle"))
    ]


# Functions and graphs

read_only_inputs = auto_control_deps_utils.get_read_only_resource_input_indices_graph
register_resource_resolver = auto_control_deps.register_acd_resource_resolver
PROGRAM_ORDER = types.SimpleNamespace(_id=None, op=types.SimpleNamespace(type="RoundelOrder"))
"""TensorFlow orders a function's stateful ops as if they wrote to a resource whose id is None."""
resources_used_by = auto_control_deps_utils.get_read_write_resource_inputs
"""Returns the handles that an op only reads, and those that it may write."""
enclosing_graph = operator.attrgetter("outer_graph")
"""The graph in which a function, a cond or a loop is being traced."""
graph_of_placeholders = operator.attrgetter("context_graph")
"""The graph being traced, from the context that a TraceType's `placeholder_value` gets."""
captured_inputs = operator.attrgetter("internal_captures")
"""The last of a function's inputs, which stand for what it has captured."""
v1_control_flow_of_op = operator.attrgetter("_control_flow_context")
v1_control_flow_of_graph = operator.methodcaller("_get_control_flow_context")


def captures_of(graph: tf.Graph) -> Iterable[tuple[Tensor, Tensor]]:
    """Returns each tensor that a function has captured, with its input. A v1 graph has none."""
    return getattr(graph, "captures", ())


def capture(graph: tf.Graph, tensor: Tensor) -> Tensor:
    """Returns the function's input for an outer tensor, and adds one if there is none."""
    return graph.capture(tensor)


def wrap_function_calls(hooks: Sequence[Function]) -> None:
    """Each call of a traced function goes through each `hook(graph, arguments, is_eager, call)`.

    The last hook is the outermost. The list may grow later.
    """
    inner = AtomicFunction.call_flat

    def call_flat(function: AtomicFunction, *arguments: Tensor) -> object:
        call = functools.partial(inner, function, *arguments)
        if (graph := function._cached_graph) is not None:
            is_eager = tf.executing_eagerly()
            for hook in hooks:
                call = functools.partial(hook, graph, arguments, is_eager, call)
        return call()

    AtomicFunction.call_flat = call_flat


def wrap_sessions(
    wrap_run: Decorator, wrap_make_callable: Decorator, wrap_close: Decorator
) -> None:
    """Wraps a Session's `run`, what turns `CallableOptions` into a function, and `close`."""
    BaseSession.close = wrap_close(BaseSession.close)
    BaseSession.run = wrap_run(BaseSession.run)
    BaseSession._make_callable_from_options = wrap_make_callable(
        BaseSession._make_callable_from_options
    )


def add_control_input(op: tf.Operation, earlier: tf.Operation) -> None:
    op._add_control_input(earlier)


def exclude_from_autograph(package: str) -> None:
    autograph.CONVERSION_RULES = (autograph.DoNotConvert(package), *autograph.CONVERSION_RULES)


def op_orderer(
    graph: tf.Graph, default: object = None
) -> auto_control_deps.AutomaticControlDependencies | None:
    """Returns the object that adds a function's automatic control dependencies, if it has one.

    For a graph that does not belong to a function, it returns `default`.
    """
    return getattr(graph, "experimental_acd_manager", default)


def is_branch(graph: tf.Graph, default: bool = False) -> bool:
    """Whether the graph is the body of a cond or a loop. Outside a function it is `default`."""
    return bool(getattr(graph, "is_control_flow_graph", default))


def branch_graphs(op: tf.Operation) -> list[tf.Graph]:
    """Returns the branches of a cond, or the body of a loop. Any other op has none."""
    names = ("_true_graph", "_false_graph", "_body_graph")
    return [getattr(op, name) for name in names if hasattr(op, name)]


def is_loop(op: tf.Operation) -> bool:
    return hasattr(op, "_body_graph")


def is_function_call(op: tf.Operation) -> bool:
    return bool(op.graph._is_function(op.type))


def nodes_of_function(graph: tf.Graph, name: str) -> Iterable[tf.compat.v1.NodeDef]:
    """Empty if the graph has no function of this name."""
    function = graph._get_function(name)
    return () if function is None else function.cached_definition.node_def


_PIPELINE_MODULES = {
    f"tensorflow.python.data.ops.{name}_op" for name in ("map", "flat_map", "interleave", "filter")
}


def in_input_pipeline() -> bool:
    """Whether tf.data is tracing a function that it runs ahead, or is running Python code."""
    # Python uses a _DummyThread for threads that it did not start, such as tf.data's.
    if tf.executing_eagerly():
        return type(threading.current_thread()).__name__ == "_DummyThread"
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__") in _PIPELINE_MODULES for frame, _ in frames)


def is_named_argument(placeholder: Tensor) -> bool:
    """Whether the placeholder is an argument of its function, and not a captured tensor."""
    return "_user_specified_name" in placeholder.op.node_def.attr


def refuse_saving(variable: object, message: str) -> None:
    """Makes a `tf.train.Checkpoint` that reaches the variable raise, when it saves or restores."""

    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise ValueError(message)

    vars(variable)["_trackable_children"] = refuse


def slot_key_of(variable: tf.Variable) -> dict[str, object]:
    """The attributes by which Keras 2's optimizers find a variable's slots."""
    return {"_unique_id": variable._unique_id, "_in_graph_mode": variable._in_graph_mode}


# Strategies

CompositeTensor = tf.__internal__.CompositeTensor
Trackable = tf.__internal__.tracking.Trackable
VARIABLE_VALUE = "VARIABLE_VALUE"
"""The key under which a checkpoint restores a variable."""
DistributedDataset = input_lib.DistributedDataset
"""Keras 3 knows a distributed dataset by this base class."""
UpdateContext = distribute_lib.UpdateContext
updated_replica = distribute_lib.get_update_replica_id
"""None, unless this is inside an UpdateContext."""
strategy_of = operator.methodcaller("_container_strategy")
"""Returns the strategy to which an `extended` object belongs."""
SCOPE, MERGE_CALL = "_scope", "_merge_call"
as_strategy_extended = Overrides(
    _global_batch_size="is_batch_size_global",
    _retrace_functions_for_each_device="retraces_in_scope",
    _num_replicas_in_sync="replica_count",
    _in_multi_worker_mode="has_many_workers",
    _use_merge_call="uses_merge_call",
    _get_local_replica_id="local_replica_id",
    _get_replica_id_in_sync_group="global_replica_id",
    _scope="make_scope",
    _create_variable="make_variable",
    _local_results="own_results",
    _update="update_variable",
    _update_non_slot="run_update",
    _call_for_each_replica="run_replica",
    _reduce_to="reduce_value",
    _batch_reduce_to="reduce_values",
    _gather_to_implementation="gather_value",
    _broadcast_to="broadcast_value",
    _experimental_distribute_dataset="distribute_dataset",
    _distribute_datasets_from_function="dataset_from_function",
    _experimental_distribute_values_from_function="value_from_function",
    _make_dataset_iterator="v1_dataset_iterator",
    _make_input_fn_iterator="v1_input_fn_iterator",
    _experimental_make_numpy_dataset="v1_numpy_dataset",
    _experimental_run_steps_on_iterator="v1_run_steps",
)
as_replica_context = Overrides(_merge_call="_run_merged")
as_type_spec = Overrides(
    _component_specs="source_spec",
    _serialize="as_tuple",
    _to_components="to_source",
    _from_components="from_source",
)
as_composite_tensor = Overrides(_type_spec="_own_spec")


def fetch_instead(variable: tf.Variable, value: tf.Tensor) -> None:
    """Has a Session fetch `value` for the variable."""
    variable._graph_element = value


def wrap_op_seeds(wrap: Decorator) -> None:
    """Wraps the function that turns a random op's `seed` argument into its two seeds."""
    random_seed.get_seed = wrap(random_seed.get_seed)


def record_summaries(is_on: bool) -> None:
    """Switches this thread's `tf.summary` calls, in the way that a replica's context does."""
    summary_ops_v2._summary_state.is_recording_distribution_strategy = is_on


@contextlib.contextmanager
def without_checkpoint_files() -> Iterator[None]:
    """Inside it, a Checkpoint and its manager count their saves, but write and delete nothing."""
    with (
        mock.patch.object(
            checkpoint.TrackableSaver, "save", lambda _, file_prefix, **__: file_prefix
        ),
        mock.patch.object(checkpoint_management, "update_checkpoint_state_internal"),
        mock.patch.object(checkpoint_management, "_delete_file_if_exists"),
    ):
        yield


# XLA

enclosing_xla_context = tf.__internal__.get_enclosing_xla_context
xla_call_module = gen_xla_ops.xla_call_module
XLA_LIBRARIES = ("libtensorflow_cc.so.2", "libtensorflow_framework.so.2")
GET_XLA_FFI_API = "_ZN3xla3ffi12GetXlaFfiApiEv"
"""The mangled name of XLA's function, which one of those libraries exports."""

# Random numbers

global_seed = context.global_seed
set_global_seed = context.set_global_seed


def op_seed_source() -> random.Random:
    """The `random.Random` from which eager ops draw their seeds, once there is a global seed."""
    source: random.Random = context.context()._rng
    return source


def wrap_set_seed(wrap: Decorator) -> None:
    """Wraps what `tf.random.set_seed` calls when it is eager."""
    context.set_global_seed = wrap(context.set_global_seed)


def clear_kernels() -> None:
    """Drops the cached kernels, and with them the random ops' positions."""
    context.context().clear_kernel_cache()


def wrap_random_ops(wrap: Decorator) -> None:
    """Wraps the generated function of each op with the attributes `seed` and `seed2`."""
    for module in (gen_random_ops, gen_candidate_sampling_ops, gen_image_ops, gen_nn_ops):
        for name, op in list(vars(module).items()):
            is_op = name.islower() and f"{name}_eager_fallback" in vars(module)
            if is_op and "seed2" in inspect.signature(op).parameters:
                setattr(module, name, wrap(op))


def save_with_signatures(find: Callable[[list[Tensor]], dict[str, tf.Variable]]) -> None:
    """A SavedModel also holds the variables that `find` gives for its signatures' captures."""
    own = save._AugmentedGraphView.set_signature

    def set_signature(view: Any, signatures: Mapping[str, Any], *args: object) -> None:
        own(view, signatures, *args)
        captures = {id(each): each for f in signatures.values() for each in f.captured_inputs}
        view._children_cache[view.root].update(find(list(captures.values())))

    save._AugmentedGraphView.set_signature = set_signature


def wrap_shuffle(wrap: Decorator) -> None:
    """Wraps the function behind `Dataset.shuffle`."""
    shuffle_op._shuffle = wrap(shuffle_op._shuffle)


def seeds_of_reshuffle(shuffle: tf.data.Dataset) -> tuple[int, ...]:
    """Returns the shuffle's seeds: zeros if it is unseeded, and () if it never reshuffles."""
    is_reshuffled = shuffle._reshuffle_each_iteration in (None, True)
    return (int(shuffle._seed), int(shuffle._seed2)) if is_reshuffled else ()


def sources_of_each_pass(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the input datasets that each pass reads again. A cache or snapshot has none."""
    is_stored = type(dataset).__name__.strip("_") in ("CacheDataset", "SnapshotDataset")
    return [] if is_stored else list(dataset._inputs())


def wrap_iterator_creation(wrap: Decorator) -> None:
    """Wraps `create(iterator, dataset)`, which is behind `iter(dataset)`."""
    OwnedIterator._create_iterator = wrap(OwnedIterator._create_iterator)


def global_generator_if_made() -> tf.random.Generator | None:
    return stateful_random_ops.global_generator
