"""One test for each private API of Keras that Roundel uses, to say which one a release broke."""

import gc
import inspect
import sys

import numpy as np
import pytest

from roundel.common._keras import _compat
from roundel.common._keras.layers import is_keras_2
from roundel.keras._backends.active import keras

IS_KERAS_2 = is_keras_2(keras)


def only_if(condition):
    """Leaves the test out, since another Keras does not have the API at all."""
    return lambda test: test if condition else None


keras_2, keras_3 = only_if(IS_KERAS_2), only_if(not IS_KERAS_2)
on_tensorflow = only_if(keras.backend.backend() == "tensorflow")


@pytest.fixture
def model():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


@pytest.fixture
def optimizer(model):
    built = keras.optimizers.SGD(0.5, momentum=0.9)
    built.build(model.weights)
    return built


def source_of(kind):
    """With its bases, for attributes that exist only at certain times."""
    return "".join(inspect.getsource(k) for k in kind.__mro__ if "keras" in k.__module__)


@keras_3
def test_a_variables_value(model):
    assert _compat.stored_value(model.weights[0]) is model.weights[0].value


@keras_3
def test_trainable_variables(model, optimizer):
    assert list(map(id, _compat.trained_variables(optimizer))) == list(map(id, model.weights))


def test_trained_indices(optimizer):
    assert list(_compat.trained_indices(optimizer).values()) == [0, 1]


def test_iterations(optimizer):
    assert hasattr(_compat.call_counter(optimizer), "assign")


def test_learning_rate(optimizer):
    assert _compat.stored_learning_rate(optimizer) is optimizer.learning_rate


def test_var_key_and_lists_of_slots(model, optimizer):
    slots = _compat.listed_slots(optimizer, model.weights[1:])
    assert [id(s) in map(id, slots) for s in _compat.momentum_slots(optimizer)] == [False, True]


def test_an_optimizers_list_of_variables(optimizer):
    assert len(_compat.variable_list(optimizer)) >= 2


@keras_2
def test_legacy_optimizers(model):
    legacy = keras.optimizers.legacy.SGD(0.5, momentum=0.9)
    _compat.build_legacy_optimizer(legacy, model.weights)
    assert _compat.trained_positions_in_keras_2(legacy, model.weights[::-1]) == [1, 0]
    assert "learning_rate" in _compat.legacy_hyperparameters(legacy)
    assert hasattr(legacy, _compat.COMPUTE_GRADIENTS)
    assert all(hasattr(legacy, name) for name in _compat.BUILDERS[1:])
    assert vars(legacy).keys() >= {"_slot_names", "_hypers_created"}


def test_a_fresh_copy(model):
    first = keras.optimizers.AdamW(0.5)
    first.exclude_from_weight_decay(model.weights[1:])
    other = _compat.fresh_copy(first)
    assert other.learning_rate is first.learning_rate
    assert other.iterations is not first.iterations
    assert [_compat.decays(other, weight) for weight in model.weights] == [True, False]


@keras_2
def test_lent_slots(model):
    first, other = (keras.optimizers.legacy.Adam() for _ in range(2))
    _compat.lend_slots(first, [other])
    _compat.build_legacy_optimizer(other, model.weights)
    assert first.get_slot(model.weights[0], "m") is other.get_slot(model.weights[0], "m")


@keras_2
def test_loss_scale(optimizer):
    scale = _compat.legacy_loss_scale(keras.mixed_precision.LossScaleOptimizer(optimizer))
    assert hasattr(scale.current_loss_scale, "assign")


@keras_2
def test_the_variable_inside_one_of_mixed_precision():
    layer = keras.layers.Dense(1, dtype=keras.mixed_precision.Policy("mixed_float16"))
    layer.build((None, 2))
    assert hasattr(vars(layer.kernel)[_compat.WRAPPED_VARIABLE[1]], "assign")


@on_tensorflow
def test_a_v1_optimizers_lr():
    adam = sys.modules["tensorflow"].compat.v1.train.AdamOptimizer(0.5)
    assert vars(adam)[_compat.V1_LEARNING_RATE] == 0.5


@on_tensorflow
def test_a_v1_optimizers_non_slot_dict():
    tf = sys.modules["tensorflow"]
    variables = [tf.Variable(1.0), tf.Variable(2.0)]
    momentum = tf.compat.v1.train.MomentumOptimizer(0.5, 0.9)
    _compat.build_legacy_optimizer(momentum, variables)
    assert _compat.trained_positions_in_keras_2(momentum, variables[::-1]) == [1, 0]


@keras_2
def test_random_generator():
    layers = [keras.layers.Dropout(0.5)]
    _compat.move_seeds_to_variables(layers)
    assert len(_compat.seed_variables(layers)) == 1


@keras_3
def test_seed_generators():
    assert len(_compat.seed_variables([keras.layers.Dropout(0.5)])) == 1


@keras_3
def test_the_global_seed_generator():
    assert len(_compat.global_seed_variables(make=True)) == 1


def test_an_initializers_seed():
    assert _compat.initializer_seed(keras.initializers.RandomNormal(seed=3)) == 3


def test_flatten_layers(model):
    assert model.layers[-1] in list(getattr(model, _compat.FLATTEN_LAYERS)())


def test_batch_normalization():
    layer = keras.layers.BatchNormalization()
    layer.build((None, 2, 3))
    assert hasattr(layer, _compat.MOMENTS)
    assert _compat.moments_take_axes(type(layer)) == IS_KERAS_2
    assert IS_KERAS_2 or list(_compat.reduction_axes(layer)) == [0, 1]


def test_build_input_shape():
    layer = keras.layers.Normalization()
    layer(np.ones((1, 2), np.float32))
    assert tuple(_compat.built_input_shape(layer)) == (1, 2)


@on_tensorflow
def test_deferred_restores(tmp_path):
    tf = sys.modules["tensorflow"]
    path = tf.train.Checkpoint(count=tf.Variable(3)).write(str(tmp_path / "checkpoint"))
    (empty := tf.train.Checkpoint()).read(path).expect_partial()
    assert _compat.deferred_values(_compat.deferred_restores(empty)) == {"count": 3}


@on_tensorflow
def test_layers_in_a_module(model):
    module = sys.modules["tensorflow"].Module()
    module.model = model
    assert model in _compat.layers_in_module(module)


@on_tensorflow
def test_a_lookup_layers_table():
    layer = keras.layers.StringLookup(vocabulary=["a"])
    old = layer.lookup_table
    _compat.unfreeze_vocabulary(layer)
    layer.set_vocabulary(["b", "a"])
    _compat.take_place_of_table(old, layer.lookup_table)
    assert layer(["a"]).numpy().tolist() == [2]


@on_tensorflow
def test_the_functions_of_datasets():
    _dataset = sys.modules["tensorflow"].data.Dataset.range(1).map(lambda number: number)
    assert _compat.dataset_graphs_among(gc.get_objects())


@on_tensorflow
def test_captures():
    tf = sys.modules["tensorflow"]
    variable = tf.Variable(1.0)
    graph = tf.function(variable.read_value, autograph=False).get_concrete_function().graph
    assert list(map(id, _compat.captured_by(graph))) == [id(variable.handle)]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (keras.utils.FeatureSpace, _compat.IS_ADAPTED),
        (keras.callbacks.ModelCheckpoint, _compat.SAVE_MODEL),
        (keras.callbacks.ModelCheckpoint, _compat.GET_FILE_PATH),
        (keras.Model, _compat.LOAD_INITIAL_COUNTERS if IS_KERAS_2 else _compat.INITIAL_EPOCH),
        (keras.callbacks.TensorBoard, _compat.TENSORBOARD_STEP),
    ],
)
def test_a_class_uses_the_name(kind, name):
    assert f"self.{name}" in source_of(kind)


@only_if(keras.backend.backend() == "jax")
def test_jax_state_sync(model):
    assert callable(_compat.jax_state_sync_of(model))


def test_default_hooks():
    assert _compat.is_default_hook(keras.callbacks.Callback().on_train_batch_end)


@keras_2
def test_implements_batch_hooks():
    assert not _compat.has_train_batch_hooks(keras.callbacks.Callback())
    assert not _compat.has_test_batch_hooks(keras.callbacks.Callback())


@keras_2
@pytest.mark.parametrize("name", _compat.as_callback)
def test_what_keras_asks_a_callback(name):
    assert f".{name}()" in source_of(keras.callbacks.CallbackList)


def test_training_state(model):
    assert _compat.has_keras_2_training_state(model) == IS_KERAS_2


@keras_2
def test_the_v1_model():
    assert callable(_compat.v1_model_class(keras).fit)


@keras_2
def test_the_v1_session():
    with sys.modules["tensorflow"].Graph().as_default() as graph:
        assert _compat.v1_session(keras).graph is graph


def test_data_adapters(model):
    assert callable(getattr(*_compat.data_adapter_factory(model)))


@keras_2
def test_an_adapter_of_arrays_goes_on_after_some_epochs(model):
    x = np.arange(6)
    kind = _compat.after_epochs(getattr(*_compat.data_adapter_factory(model))(x, None), 1)
    adapter = kind(x, batch_size=2, epochs=1, steps=2)
    assert [int(batch[0]) for batch in adapter.get_dataset()] == [4, 0, 2, 4]
    assert not _compat.drops_first_iterator(adapter)


@keras_3
def test_the_epoch_that_seeds_a_shuffle():
    adapter = sys.modules[_compat.DATA_ADAPTERS].get_data_adapter(np.ones((2, 1)), shuffle=True)
    adapter.on_epoch_end()
    assert getattr(adapter, _compat.SHUFFLE_COUNT) == 1


@keras_3
def test_partial_batch_list():
    assert _compat.stacks_batches_on_jax()


@keras_3
@on_tensorflow
def test_a_variable_makes_its_value_in_initialize():
    given = []

    @_compat.as_keras_variable
    class Noting(keras.Variable):
        def _make_stored_value(self, value):
            given.append(value)
            super()._initialize(value)

    Noting([1.0])
    assert len(given) == 1


@on_tensorflow
def test_the_reduction_of_a_steps_results(monkeypatch):
    module = sys.modules[keras.Model.make_test_function.__module__]
    monkeypatch.setattr(module, "reduce_per_replica", module.reduce_per_replica)
    _compat.wrap_step_reduction(keras.Model, inspect.signature)
    assert list(module.reduce_per_replica.parameters) == ["values", "strategy", "reduction"]


@keras_3
@on_tensorflow
def test_the_sum_of_gradients(monkeypatch):
    kind, name, calls = keras.optimizers.Optimizer, "_all_reduce_sum_gradients", []
    monkeypatch.setattr(kind, name, getattr(kind, name))
    _compat.wrap_gradient_sum(kind, lambda _: lambda _, pairs: calls.append(pairs) or pairs)
    keras.optimizers.SGD().apply([keras.ops.ones([1])], [keras.Variable([1.0])])
    assert len(calls) == 1


@keras_3
@on_tensorflow
def test_the_symbolic_build_under_a_strategy():
    build = keras.Model._maybe_symbolic_build
    assert list(inspect.signature(build).parameters) == ["self", "iterator", "data_batch"]
    assert "self._distributed_dataset =" in source_of(sys.modules[build.__module__].TFEpochIterator)


@keras_3
def test_a_batchs_moments():
    assert "mean, variance = self._moments(inputs," in source_of(keras.layers.BatchNormalization)


@keras_2
def test_the_seed_of_a_layers_random_op():
    generator = keras.layers.Dropout(0.5, seed=7)._random_generator
    assert generator.make_legacy_seed() == 7


def test_the_variables_that_decay(model):
    optimizer = keras.optimizers.AdamW()
    assert all(_compat.decays(optimizer, weight) for weight in model.weights)
    optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
    assert not any(_compat.decays(optimizer, weight) for weight in model.weights)


def test_the_graph_of_a_model(model):
    inputs, outputs, (_, (layer, args, _, results)) = _compat.graph_of(model)
    assert layer is model.layers[0]
    assert args[0] is (inputs[0] if isinstance(inputs, list) else inputs)
    assert outputs is (results[0] if isinstance(results, list) else results)


def test_the_argument_for_autocast(model):
    [(name, value)] = _compat.autocast_argument(model.weights[0]).items()
    assert name in source_of(keras.layers.Layer)
    assert isinstance(value, bool)


def test_what_compile_leaves_on_a_model(model):
    model.compile("sgd", "mse")
    left = {name for name, value in vars(model).items() if _compat.is_for_training(name, value)}
    assert {
        "optimizer",
        "train_function",
        "compiled_loss" if IS_KERAS_2 else "_compile_loss",
    } <= left


@pytest.mark.parametrize("name", ["_eval_", "_is_compiled" if IS_KERAS_2 else "_loss_tracker"])
def test_what_else_training_leaves_on_a_model(name):
    assert f"self.{name}" in source_of(keras.Model)
    assert _compat.is_for_training(name, None)


@keras_2
def test_the_counts_of_references(model):
    counts = [name for name in vars(model.layers[0]) if "reference_counts" in name]
    assert counts
    assert all(map(_compat.is_bookkeeping, counts))


@on_tensorflow
def test_the_bookkeeping_of_checkpoints(model):
    lists = [name for name in vars(model.layers[0]) if "checkpoint_dependencies" in name]
    assert lists
    assert all(map(_compat.is_bookkeeping, lists))
