"""Every private API of Keras that Roundel uses, with those of the TensorFlow objects inside Keras.

It is here and not in roundel.keras because roundel.tensorflow handles Keras's objects too. It
imports no Keras. ranks_keras/test_keras_compat.py has a test for each API. Each `Overrides` table
names the private methods that the classes which it decorates override.
"""

from __future__ import annotations

import importlib
import inspect
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from roundel.common._compat import Overrides
from roundel.common._types import Decorator, Function

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf
    from keras import Layer, Model, Optimizer, Variable

# Variables

STORED_VALUE = "_value"
stored_value = operator.attrgetter(STORED_VALUE)
"""The back end's array in a Keras 3 variable. Unlike `value`, it never calls the back end."""
WRAPPED_VARIABLE = (STORED_VALUE, "_variable")
"""Where Keras 3, and Keras 2's mixed precision, keep TensorFlow's own variable."""
as_keras_variable = Overrides(_initialize="_make_stored_value")

# Optimizers

trained_variables = operator.attrgetter("_trainable_variables")
"""The variables that a Keras 3 optimizer was built on."""
COMPUTE_GRADIENTS = "_compute_gradients"
"""The method that `minimize` calls in a legacy optimizer."""
BUILDERS = ("build", "_create_all_weights", "_create_slots")
"""The method that creates the slots: in current, legacy and TensorFlow 1 optimizers."""
LEGACY_LOSS_SCALE = "_loss_scale"
V1_LEARNING_RATE = "_lr"


def call_counter(optimizer: Optimizer) -> Any:
    """Returns Keras 3's count of calls, which `iterations` divides by the accumulation steps."""
    return getattr(optimizer, "_iterations", None)


def stored_learning_rate(optimizer: Optimizer) -> Any:
    """Returns the rate's variable or schedule, or None. `learning_rate` evaluates a schedule."""
    return getattr(optimizer, "_learning_rate", None)


def decays(optimizer: Optimizer, variable: Variable) -> bool:
    """False if `exclude_from_weight_decay` has named the variable."""
    # `_use_weight_decay` needs an optimizer that is built.
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    names = getattr(optimizer, "_exclude_from_weight_decay_names", ())
    patterns = filter(None, [*names, getattr(optimizer, "_exclude_from_weight_decay_pattern", "")])
    is_listed = bool(keys) and optimizer._var_key(variable) in keys
    return not (is_listed or any(re.search(pattern, variable.name) for pattern in patterns))


def legacy_loss_scale(optimizer: Optimizer) -> object:
    """The object that holds the scale of Keras 2's LossScaleOptimizer, or None."""
    return getattr(optimizer, LEGACY_LOSS_SCALE, None)


def legacy_hyperparameters(optimizer: Optimizer) -> Mapping[str, object]:
    return vars(optimizer).get("_hyper", {})  # type: ignore[no-any-return]


def legacy_slots(optimizer: Optimizer) -> Mapping[object, Any]:
    """Returns the slots by variable and then by name, or in TensorFlow 1 the other way round."""
    return getattr(optimizer, "_slots", {})


def momentum_slots(optimizer: Optimizer) -> list[Variable]:
    return getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", None) or []


def trained_indices(optimizer: Optimizer) -> Mapping[object, int]:
    """The position of each trained variable, by its key."""
    indices = getattr(optimizer, "_trainable_variables_indices", None)
    return getattr(optimizer, "_index_dict", {}) if indices is None else indices


def listed_slots(optimizer: Optimizer, variables: Iterable[Variable]) -> list[Variable]:
    """Returns the variables' slots, for an optimizer that keeps a list for each kind of slot."""
    indices = trained_indices(optimizer)
    keys = [key for key in map(optimizer._var_key, variables) if key in indices]
    kinds = [
        held
        for name, held in vars(optimizer).items()
        if isinstance(held, list) and len(held) == len(indices) and name != "_variables"
    ]
    return [s for held in kinds for key in keys if hasattr(s := held[indices[key]], "assign")]


def trained_positions_in_keras_2(optimizer: Optimizer, variables: Sequence[Variable]) -> list[int]:
    """`variables.trained_positions` for the optimizers of Keras 2 and TensorFlow 1."""
    slots = legacy_slots(optimizer)
    if hasattr(optimizer, "_non_slot_dict"):  # TensorFlow 1
        slots = next(iter(slots.values()), {})
    keys = getattr(optimizer, "_index_dict", None) or slots
    positions = {getattr(v, "_unique_id", 0): index for index, v in enumerate(variables)}
    return [positions[key] for key in keys if key in positions]


def build_legacy_optimizer(optimizer: Optimizer, trained: list[Variable]) -> None:
    if hasattr(optimizer, "_create_all_weights"):
        optimizer._create_all_weights(trained)
    elif trained:
        optimizer._create_slots(trained)


_PRIVATE_SETTINGS = ("_learning_rate", "_hyper", "_slot_names", "_exclude_from_weight_decay")


def settings_of(optimizer: Optimizer) -> dict[str, object]:
    """Returns the attributes that say how it steps, without those that hold its state."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if (name.startswith(_PRIVATE_SETTINGS) and name != "_hypers_created")
        or (name[0] != "_" and name != "built" and isinstance(value, int | float | str | None))
    }


def take_settings(optimizer: Optimizer, settings: Mapping[str, object]) -> None:
    rate, listed = stored_learning_rate(optimizer), vars(optimizer).get("_variables", [])
    vars(optimizer).update(settings)
    if hasattr(new := stored_learning_rate(optimizer), "assign"):  # Keras 3 lists it as state.
        for index in [i for i, variable in enumerate(listed) if variable is rate]:
            listed[index] = new


def _config_of(optimizer: Optimizer) -> dict[str, object]:
    """Like `get_config`, but it does not serialize schedules, which often cannot be."""
    stand_in, rate = object.__new__(type(optimizer)), stored_learning_rate(optimizer)
    vars(stand_in).update(vars(optimizer))
    if callable(rate):
        vars(stand_in)["_learning_rate"] = 0.5
    # A legacy optimizer keeps its hyperparameters in `_hyper`. Its copy will share them.
    if hyper := vars(optimizer).get("_hyper"):
        vars(stand_in)["_hyper"] = {k: 0.5 if callable(v) else v for k, v in hyper.items()}
    config: dict[str, object] = stand_in.get_config()
    if callable(rate) and "learning_rate" in config:
        config["learning_rate"] = rate
    return config


_BOOKKEEPING = re.compile(r"_?built|_lock|_hypers_created|_self_.*|_trainable_variables_indices")


def _is_plain(value: object) -> bool:
    """Whether the value holds no state. False for an empty list, which `build` may fill."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(map(_is_plain, value))
    is_array = hasattr(value, "__array__") and not hasattr(value, "assign")
    is_schedule = callable(value) and hasattr(value, "get_config")
    is_scalar = isinstance(value, int | float | str | None)
    return is_scalar or is_array or is_schedule or inspect.isfunction(value)


def fresh_copy(optimizer: Optimizer) -> Optimizer:
    """Returns an optimizer with no state, which shares this one's learning rate."""
    try:
        other = type(optimizer).from_config(_config_of(optimizer))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(
            f"OptimizerWrapper cannot copy this {type(optimizer).__name__}: have its get_config "
            "return the arguments of its constructor, or use DistributedOptimizer"
        ) from error
    # A class of the program's own may leave some of its constructor's arguments out of its config.
    for name, default in list(vars(other).items()):
        value = vars(optimizer).get(name, default)
        if value is default or _BOOKKEEPING.fullmatch(name):
            continue
        if _is_plain(value):
            vars(other)[name] = value
        elif hasattr(value, "assign") and hasattr(default, "assign"):
            default.assign(value)
    take_settings(other, settings_of(optimizer))
    return other


class _LentSlots(dict[object, Any]):
    """Finds the slots of other optimizers too, but lists only its own."""

    lenders: Sequence[Optimizer] = ()

    def __missing__(self, key: object) -> Any:
        if (slots := self.get(key)) is None:
            raise KeyError(key)
        return slots

    def get(self, key: object, default: Any = None) -> Any:
        holders = (self, *map(legacy_slots, self.lenders))
        return next((slots[key] for slots in holders if key in slots), default)


def lend_slots(optimizer: Optimizer, lenders: Sequence[Optimizer]) -> None:
    """Has a legacy optimizer's `get_slot` find the lenders' slots. Their list may grow later."""
    if hasattr(optimizer, "_slot_names"):
        slots = vars(optimizer)["_slots"] = _LentSlots(legacy_slots(optimizer))
        slots.lenders = lenders


# The restores that tf.train.Checkpoint defers until their variables are made


def deferred_restores(holder: object) -> dict[str, list[Any]]:
    """Returns the waiting restores, by attribute name or by position in a list."""
    return getattr(holder, "_deferred_dependencies", {})


def variable_list(optimizer: Optimizer) -> object:
    """Returns the list through which a checkpoint finds the optimizer's slots, or None."""
    return getattr(optimizer, "_variables", None)


class DeferredValue:
    """Stands in for TensorFlow's CheckpointPosition."""

    # Lower than any real id, so this rank's own restores take priority.
    checkpoint = types.SimpleNamespace(restore_uid=-1)

    def __init__(self, value: np.ndarray, queue: list[object]) -> None:
        self._value, self._queue = value, queue

    def restore(self, variable: Variable) -> None:
        if self._queue[-1] is self:  # Otherwise the program has restored a newer value since.
            with sys.modules["tensorflow"].init_scope():
                variable.assign(self._value)


def deferred_values(deferred: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    values = {}
    for name, positions in deferred.items():
        if positions and isinstance(last := positions[-1], DeferredValue):
            values[name] = last._value
        elif positions and last.is_simple_variable():
            values[name] = last.value_tensors()["VARIABLE_VALUE"].numpy()
    return values


# Layers

FLATTEN_LAYERS = "_flatten_layers"
"""The method that lists a layer and all inside it."""
IS_ADAPTED = "_is_adapted"
"""A flag of FeatureSpace."""
MOMENTS = "_moments"
"""The method in which BatchNormalization computes a batch's mean and variance."""
reduction_axes = operator.attrgetter("_reduction_axes")
built_input_shape = operator.attrgetter("_build_input_shape")


def graph_of(model: Layer) -> tuple[Any, Any, list[tuple[Any, Any, Any, Any]]] | None:
    """Returns a Functional or Sequential model's inputs, outputs and calls, if it has a graph.

    Each call has its layer or operation, its arguments, its keyword arguments and its outputs.
    """
    model = getattr(model, "_functional", None) or model
    if not (by_depth := getattr(model, "_nodes_by_depth", None)):
        return None
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    if hasattr(model, "_nested_inputs"):  # Keras 2
        calls = [(n.layer, n.call_args, n.call_kwargs, n.outputs) for n in nodes]
        return model._nested_inputs, model._nested_outputs, calls
    calls = [(n.operation, n.arguments.args, n.arguments.kwargs, n.outputs) for n in nodes]
    return model._inputs_struct, model._outputs_struct, calls


def is_bookkeeping(name: str) -> bool:
    """Whether TensorFlow lists a layer's parts for its checkpoints in this attribute."""
    return name.startswith(("_self_", "_obj_reference_counts"))


def is_for_training(name: str, value: object) -> bool:
    """Whether `compile` or `fit` has left this attribute on a model."""
    is_compiled = name.startswith(("compiled_", "_compile_", "_eval_", "_loss_tracker"))
    is_step = name.endswith(("train_function", "test_function", "predict_function", "tf_function"))
    is_state = name in ("compiled", "_is_compiled", "history")
    return is_compiled or is_step or is_state or hasattr(value, "apply_gradients")


def autocast_argument(variable: Variable) -> dict[str, bool]:
    """The argument of `add_weight` for a variable that mixed precision treats like this one."""
    if hasattr(variable, "_autocast"):
        return {"autocast": variable._autocast}
    return {"experimental_autocast": type(variable).__name__ == "AutoCastVariable"}


def layers_in_module(module: tf.Module) -> list[Layer]:
    """Keras 3's layers are not modules, so a tf.Module's `submodules` lacks them."""
    return list(module._flatten(predicate=lambda item: hasattr(item, FLATTEN_LAYERS)))


def moments_take_axes(batch_norm: type) -> bool:
    """Whether the `_moments` method takes the axes as an argument, as it does in Keras 2."""
    return hasattr(batch_norm, "_calculate_mean_and_var")


def unfreeze_vocabulary(layer: Layer) -> None:
    """Lets the layer take a vocabulary of another size."""
    layer._frozen_vocab_size = None


def take_place_of_table(old: tf.lookup.StaticHashTable, table: tf.lookup.StaticHashTable) -> None:
    """Gives the new table the old one's name, by which traced datasets and functions find it."""
    tf = sys.modules["tensorflow"]
    for each in (old, table):
        tf.raw_ops.DestroyResourceOp(resource=each.resource_handle)
    table._shared_name = old._shared_name
    with tf.device(old.resource_handle.device):
        table._resource_handle = table._create_resource()
        table._initialize()


def dataset_graphs_among(objects: Iterable[Any]) -> list[tf.Graph]:
    """The graphs of the functions that datasets have been mapped through."""
    functions = (o for o in objects if type(o).__name__ == "StructuredFunctionWrapper")
    return [each.function.graph for each in functions if hasattr(each, "_function")]


def captured_by(graph: tf.Graph) -> list[tf.Tensor]:
    """The outer tensors that a function's graph has captured."""
    return [outer for outer, _ in graph.captures]


# Random numbers

SEED_MODULE = "keras.src.random.seed_generator"


def initializer_seed(initializer: object) -> object:
    """Returns the seed that the program gave. Keras 3 fills `seed` with a random one if none."""
    return getattr(initializer, "_init_seed", getattr(initializer, "seed", None))


def move_seeds_to_variables(layers: Sequence[Layer]) -> bool:
    """Moves Keras 2's seeds out of TensorFlow's kernels, and returns whether there were any."""
    wrappers = [layer._random_generator for layer in layers if hasattr(layer, "_random_generator")]
    hidden = [each for each in wrappers if getattr(each, "_rng_type", "") == "legacy_stateful"]
    for wrapper in hidden:
        wrapper._rng_type, wrapper._built = "stateful", False
        wrapper._maybe_init()
    return bool(hidden)


def seed_variables(layers: Sequence[Layer]) -> list[Variable]:
    generators = [each for layer in layers for each in getattr(layer, "_seed_generators", ())]
    wrappers = (getattr(layer, "_random_generator", None) for layer in layers)
    generators += filter(None, (getattr(each, "_generator", None) for each in wrappers))
    return [generator.state for generator in generators]


def global_seed_variables(make: bool) -> list[Variable]:
    """Returns the state of Keras 3's global seed generator. With `make`, creates it if need be."""
    if (module := sys.modules.get(SEED_MODULE)) is None:
        return []
    is_made = module.global_state.get_global_attribute("global_seed_generator") is not None
    return [module.global_seed_generator().state] if make or is_made else []


# Fit and its callbacks

DATA_ADAPTERS = "keras.src.trainers.data_adapters"
SHUFFLE_COUNT = "_epoch"
"""The attribute with which a data adapter of newer versions of Keras 3 seeds its shuffles."""
INITIAL_EPOCH = "_initial_epoch"
"""Where Keras 3's BackupAndRestore tells the model from which epoch to go on."""
LOAD_INITIAL_COUNTERS = "_maybe_load_initial_counters_from_ckpt"
"""The method with which a Keras 2 model asks from which epoch to go on."""
# Methods of ModelCheckpoint.
SAVE_MODEL = "_save_model"
GET_FILE_PATH = "_get_file_path"
TENSORBOARD_STEP = "_global_train_batch"
has_train_batch_hooks = operator.methodcaller("_implements_train_batch_hooks")
has_test_batch_hooks = operator.methodcaller("_implements_test_batch_hooks")
as_callback = Overrides(
    _implements_train_batch_hooks="_wants_train_batches",
    _implements_test_batch_hooks="_wants_test_batches",
    _implements_predict_batch_hooks="_wants_predict_batches",
)


def is_default_hook(method: Function) -> bool:
    """Whether the method is the empty default of Keras's base class."""
    return hasattr(method, "_is_default")


def data_adapter_factory(model: Model) -> tuple[types.ModuleType, str]:
    """The module and the name of the function that makes an adapter, or in Keras 2 its class."""
    for kind in type(model).__mro__:
        if kind.__module__.endswith("keras.src.engine.training"):
            return sys.modules[kind.__module__].data_adapter, "select_data_adapter"
    return sys.modules[DATA_ADAPTERS], "get_data_adapter"


def after_epochs(kind: Any, done: int) -> Any:
    """Subclasses Keras 2's array adapter to skip the indices of the first `done` epochs."""
    if not (done and hasattr(kind, "slice_inputs")):
        return kind

    class Resumed(kind):  # type: ignore[misc]
        def __init__(self, *args: object, epochs: int, steps: int | None, **kwargs: object) -> None:
            self._given_steps = steps
            super().__init__(*args, epochs=epochs + done, steps=steps, **kwargs)

        def slice_inputs(self, indices: tf.data.Dataset, inputs: object) -> object:
            steps = self._given_steps or self.get_size()
            return super().slice_inputs(indices.skip(done * steps), inputs)

    return Resumed


def drops_first_iterator(adapter: Any) -> bool:
    """Whether this is a Keras 2 adapter for which `fit` makes an extra, unused iterator first."""
    return hasattr(adapter, "should_recreate_iterator") and adapter.should_recreate_iterator()


def has_keras_2_training_state(model: Model) -> bool:
    return hasattr(model, "_training_state")


def jax_state_sync_of(model: object) -> Function | None:
    """The method that writes the values in `fit` to the variables. Only JAX's models have it."""
    return getattr(model, "state_sync", None) or getattr(model, "jax_state_sync", None)


def stacks_batches_on_jax() -> bool:
    """Whether the batches of one `steps_per_execution` come as one item."""
    return hasattr(sys.modules.get(f"{DATA_ADAPTERS}.data_adapter_utils"), "PartialBatchList")


def wrap_step_reduction(model_class: type[Model], wrap: Decorator) -> None:
    """Wraps the function that combines the replicas' results of a step under a strategy."""
    names = vars(sys.modules[model_class.make_test_function.__module__])
    names["reduce_per_replica"] = wrap(names["reduce_per_replica"])


def wrap_gradient_sum(optimizer_class: type[Optimizer], wrap: Decorator) -> None:
    """Wraps the method in which Keras 3 sums `(gradient, variable)` pairs over the replicas."""
    optimizer_class._all_reduce_sum_gradients = wrap(optimizer_class._all_reduce_sum_gradients)


def build_from_specs(model_class: type[Model], applies: Callable[[Model], bool]) -> None:
    """Makes Keras 3 build the model from the dataset's element spec.

    Under a strategy, Keras would read a batch to get its shapes, and a generator would lose that
    batch.
    """
    build = model_class._maybe_symbolic_build

    def building(model: Model, iterator: Any = None, data_batch: object = None) -> None:
        if iterator is not None and applies(model):
            tree = sys.modules["keras"].tree
            specs = iterator._distributed_dataset.element_spec
            batch = tree.map_structure(lambda spec: spec if hasattr(spec, "shape") else None, specs)
            iterator, data_batch = None, batch
        build(model, iterator, data_batch)

    model_class._maybe_symbolic_build = building


def wrap_moments(batch_norm_class: type[Layer], wrap: Decorator) -> None:
    """Wraps the method that gives Keras 3's BatchNormalization a batch's mean and variance."""
    batch_norm_class._moments = wrap(batch_norm_class._moments)


def wrap_legacy_seed(keras_2: types.ModuleType, wrap: Decorator) -> None:
    """Wraps the method that gives each random op of a layer its seed, or None."""
    generator = importlib.import_module(f"{keras_2.__name__}.src.backend").RandomGenerator
    generator.make_legacy_seed = wrap(generator.make_legacy_seed)


def v1_model_class(keras_2: types.ModuleType) -> Any:
    return importlib.import_module(f"{keras_2.__name__}.src.engine.training_v1").Model


def v1_session(keras_2: types.ModuleType) -> tf.compat.v1.Session:
    return importlib.import_module(f"{keras_2.__name__}.src.backend").get_session()
