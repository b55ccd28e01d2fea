"""The guard against drift fails wrong programs, mends rounding, and leaves right programs alone."""

import contextlib
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from jobs import in_matrix
from models import Model, apply, assert_like_one_process, batch, wrapped
from roundel.common._lifecycle import settings
from roundel.tensorflow._drift import hyperparameters
from roundel.tensorflow._optim import guard_hooks

keras, v1 = tf.keras, tf.compat.v1
Refused = tf.errors.FailedPreconditionError

MODES = {
    "eager": lambda f: f,
    "function": lambda f: tf.function(f, autograph=False),
    "jit": lambda f: tf.function(f, autograph=False, jit_compile=True),
    "cond": lambda f: tf.function(
        lambda data: tf.cond(data[0][0] >= 0, lambda: f(data), lambda: 0), autograph=False
    ),
}


class Loop:
    def __init__(self, mode, reducer, optimizer=None, seed=0):
        """Without a reducer it is one process on the whole batch."""
        if mode == "jit" and tf.__version__.startswith("2.15"):
            pytest.skip("its XLA has no FFI")
        self.model = model = Model(seed)
        self.optimizer = optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.9)
        self.steps, self.reducer = 0, reducer
        wrapped(optimizer, reducer in ("optimizer", "both"))
        wrap = hvd.DistributedGradientTape if reducer in ("tape", "both") else lambda tape: tape
        self.step = MODES[mode](
            lambda data: (apply(optimizer, model.gradients(data, wrap), model.all), 0)[1]
        )

    def train(self, steps):
        for _ in range(steps):
            self.step(batch(self.steps, bool(self.reducer)))
            self.steps += 1
        return self.model.all


@pytest.fixture(params=[in_matrix(name) if name == "cond" else name for name in MODES])
def mode(request, several_ranks):
    return request.param


@pytest.fixture(params=["tape", "optimizer", in_matrix("both")])
def reducer(request):
    return request.param


def assert_same_everywhere(variables):
    for theirs in hvd.allgather_object([np.array(variable.numpy()) for variable in variables]):
        for variable, value in zip(variables, theirs, strict=True):
            assert_array_equal(variable.numpy(), value)


def test_ranks_that_start_apart_are_refused(mode, reducer):
    loop = Loop(mode, reducer, seed=int(hvd.rank() == 1))
    with pytest.raises(Refused, match=r"(?s)drifted.*kernel.*ranks \[\d.*call mirror"):
        loop.train(2)


def test_a_later_change_on_one_rank_is_found(mode, reducer):
    loop = Loop(mode, reducer)
    loop.train(4)
    loop.model.bias.assign_add([hvd.rank() == 1, 0.0])
    with pytest.raises(Refused, match=r"(?s)by step 8.*bias.*agreed at step 4"):
        loop.train(4)


def test_a_broadcast_after_the_first_step_is_in_time(mode, reducer):
    root = hvd.size() - 1
    loop = Loop(mode, reducer, keras.optimizers.SGD(0.1 + hvd.rank()), seed=hvd.rank())
    loop.train(1)
    reference = Loop("eager", None, keras.optimizers.SGD(0.1 + root))
    values = hvd.broadcast_object([variable.numpy() for variable in loop.model.all], root)
    for variable, value in zip(reference.model.all, values, strict=True):
        variable.assign(value)
    hvd.broadcast_variables([*loop.model.all, loop.optimizer.learning_rate], root)
    reference.steps = 1
    assert_like_one_process(lambda distributed: (loop if distributed else reference).train(2))


def test_horovods_own_sample(several_ranks):
    """The model is built in the first trace, which also broadcasts."""
    model = keras.Sequential([keras.layers.Dense(2), keras.layers.BatchNormalization()])
    optimizer = keras.optimizers.Adam(0.1)

    @tf.function
    def step(x, first_batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True)))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        apply(optimizer, gradients, model.trainable_variables)
        if first_batch:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)

    for index in range(5 + hvd.rank()):
        step(batch(index, True)[1], index == 0)
    hvd.join()
    assert_same_everywhere([*model.weights, *optimizer.variables])


def test_rounding_is_mended(mode, reducer):
    loop = Loop(mode, reducer)
    loop.train(3)
    if hvd.rank() == 1:
        loop.model.kernel.assign(loop.model.kernel * (1 + 2**-22))
        loop.optimizer.learning_rate.assign(np.nextafter(np.float32(0.1), np.float32(1)))
    loop.train(1)
    assert_same_everywhere([*loop.model.all, loop.optimizer.learning_rate])
    assert_like_one_process(lambda real: loop.model.all if real else Loop("eager", None).train(4))


def test_a_learning_rate_of_one_ranks_own_is_refused_before_it_is_used(mode, reducer):
    loop = Loop(mode, reducer)
    loop.train(5)
    loop.optimizer.learning_rate.assign(0.05 if hvd.rank() == 1 else 0.1)
    with pytest.raises(Refused, match=r"learning_rate is 0.1 on ranks \[0.*0.05 on ranks \[1\]"):
        loop.train(3 if mode == "jit" else 1)
    if mode != "jit":
        assert_same_everywhere(loop.model.all)


@pytest.mark.parametrize("what", ["loss scale", "schedule's decay_steps", "momentum"])
def test_other_hyperparameters(compiled, several_ranks, what):
    own = 1 + hvd.rank()
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10 * (own if "schedule" in what else 1))
    optimizer = keras.mixed_precision.LossScaleOptimizer(
        hvd.DistributedOptimizer(
            keras.optimizers.SGD(schedule, 0.5 / (own if "mom" in what else 1))
        ),
        initial_scale=4.0 * (own if what == "loss scale" else 1),
    )
    weight = tf.Variable(0.0)
    step = compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]) is None)
    with pytest.raises(Refused, match=f"hyperparameters in step 2:\n.*{what} is"):
        step(), step()


@pytest.mark.parametrize("reducer", ["tape", "optimizer", "both"])
def test_a_step_costs_no_message_between_the_checks(mode, reducer):
    def operations(steps):
        before = hvd.stats()["operations"]
        loop.train(steps)
        return hvd.stats()["operations"] - before

    loop = Loop(mode, reducer)
    loop.train(4)
    usual = operations(1)
    assert (operations(2), operations(1)) == (2 * usual, usual + 3)


def test_verify_every(compiled, several_ranks, monkeypatch):
    monkeypatch.setattr(settings, "verify_every", 3)
    weight = tf.Variable(0.0, name="drifter")
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    step = compiled(lambda: optimizer.apply_gradients([(tf.constant(1.0), weight)]) is None)
    step(), step()
    weight.assign(hvd.rank())
    with pytest.raises(Refused, match=r"(?s)by step 3.*drifter"):
        step()


def test_a_loop_in_a_function_counts_its_steps(several_ranks):
    weight = tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build([weight])

    @tf.function
    def train(steps):
        for _ in tf.range(steps):
            optimizer.apply_gradients([(tf.constant(1.0), weight)])

    train(tf.constant(10))
    if hvd.rank() == 0:
        for _ in range(20):
            train(tf.constant(0))
    train(tf.constant(10))
    assert weight == -20
    weight.assign(hvd.rank())
    with pytest.raises(Refused, match="by step 40"):
        train(tf.constant(20))


@pytest.mark.parametrize("repeat", [tf.range, range])
@pytest.mark.parametrize("is_apart", [False, True])
def test_a_first_call_of_many_steps_is_checked(several_ranks, reducer, repeat, is_apart):
    loop, data = Loop("eager", reducer, seed=hvd.rank() * is_apart), batch(0, True)
    loop.optimizer.build(loop.model.all[:3])
    count = tf.Variable(float(hvd.rank()))

    @tf.function
    def train():
        for _ in repeat(10):
            count.assign_add(1)
            loop.step((data[0], data[1] + 0 * count))

    with pytest.raises(Refused, match="drifted") if is_apart else contextlib.nullcontext():
        train()


def test_a_rate_that_a_broadcast_has_left_out_is_named(mode, reducer):
    loop = Loop(mode, reducer, keras.optimizers.SGD(0.1 + hvd.rank()))
    loop.train(1)
    hvd.broadcast_variables(loop.model.all, 0)
    with pytest.raises(Refused, match=r"learning_rate is 0.1 on ranks \[0"):
        loop.train(3)


def test_right_programs_pass(mode, reducer):
    """One rank retraces, and takes a model that it has loaded; another evaluates other weights."""
    loop = Loop(mode, reducer)
    loop.train(3)
    if hvd.rank() == 0:
        other = Loop(mode, reducer, loop.optimizer.from_config(loop.optimizer.get_config()))
        other.optimizer.build(other.model.all[:3])
        sources = [*loop.model.all, *loop.optimizer.variables]
        for new, old in zip([*other.model.all, *other.optimizer.variables], sources, strict=True):
            new.assign(old)
        other.steps, loop = loop.steps, other
    hvd.mirror(loop.model, loop.optimizer)
    for _ in range(3):
        if hvd.rank() == 1:
            kept = loop.model.bias.numpy()
            loop.model.bias.assign([0, 0])
            loop.model.bias.assign(kept)
        loop.train(1)
    assert_like_one_process(lambda real: loop.model.all if real else Loop("eager", None).train(6))


def test_a_tape_may_run_at_weights_that_are_restored_before_the_update(compiled, several_ranks):
    weight, optimizer = tf.Variable([8.0]), keras.optimizers.SGD(0.5)
    shift = hvd.rank() - (hvd.size() - 1) / 2

    @compiled
    def gradient():
        with tf.GradientTape() as tape:
            loss = weight**2 / 2
        return hvd.DistributedGradientTape(tape).gradient(loss, weight)

    for _ in range(4):
        weight.assign_add([shift])
        total = gradient()
        weight.assign_sub([shift])
        apply(optimizer, [total], [weight])
    assert_allclose(weight, 0.5)


def test_two_tapes_before_the_first_update(several_ranks):
    model = Model(hvd.rank())
    for index in range(3):
        gradients = model.gradients(batch(index, True), hvd.DistributedGradientTape)
    apply(keras.optimizers.SGD(0.1), gradients, model.all)
    hvd.mirror(model)
    model.gradients(batch(0, True), hvd.DistributedGradientTape)
    assert_same_everywhere(model.all)


def test_updates_by_hand_are_guarded_too(compiled, several_ranks):
    model = Model(hvd.rank())

    @compiled
    def step(data):
        model.bias.assign_sub(model.gradients(data, hvd.DistributedGradientTape)[2])

    with pytest.raises(Refused, match="drifted"):
        step(batch(0, True)), step(batch(1, True))


@pytest.mark.parametrize("mirrors", [False, True])
def test_in_a_session(several_ranks, mirrors):
    with tf.Graph().as_default() as graph, v1.Session() as session:
        model = Model(hvd.rank())
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(0.1, 0.9))
        loss = model.loss(*batch(0, True))
        step, join = optimizer.minimize(loss), hvd.join()
        nudge = model.bias.assign(model.bias * (1 + hvd.rank() * 2**-22))
        start = [v1.global_variables_initializer(), hvd.broadcast_global_variables(0)]
        graph.finalize()
        for op in start[: 1 + mirrors]:
            session.run(op)
        with contextlib.nullcontext() if mirrors else pytest.raises(Refused, match="drifted"):
            for op in [step, *[loss] * hvd.rank(), nudge, step, *[step] * hvd.rank(), join]:
                session.run(op)
            values = hvd.allgather_object(session.run([*model.all, *optimizer.variables()]))
            for ours, theirs in zip(values[0], values[-1], strict=True):
                assert_array_equal(ours, theirs)


@pytest.mark.parametrize("fewest", [0, 2])
def test_join_ends_with_the_trained_model_everywhere(compiled, reducer, fewest):
    """A rank that has joined adds zeros to the average."""

    def run(distributed):
        model = keras.Sequential(
            [keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")]
        )
        model.statistic = model.add_weight(shape=(), initializer="zeros", trainable=False)
        optimizer = wrapped(keras.optimizers.Adam(0.1), distributed and reducer != "tape")
        is_taped = distributed and reducer != "optimizer"

        @compiled
        def step(share):
            with tf.GradientTape() as tape:
                loss = share * tf.square(model(tf.ones([1, 1])) - 3)
            tape = hvd.DistributedGradientTape(tape) if is_taped else tape
            apply(optimizer, tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            model.statistic.assign_add(1)

        if distributed:
            hvd.mirror(model, optimizer)
        for epoch in range(3):
            place = (hvd.rank() + epoch) % hvd.size() if distributed else hvd.size() - 1
            for index in range(fewest + 3 * place):
                active = sum(index < fewest + 3 * rank for rank in range(hvd.size()))
                step(tf.constant(1.0 if distributed else active / hvd.size()))
            if distributed:
                hvd.join()
        return [variable.numpy() for variable in [*model.weights, *optimizer.variables]]

    assert_like_one_process(run)


@pytest.mark.parametrize("has_weights", [False, True])
def test_join_copies_statistics_that_were_never_mirrored(compiled, has_weights):
    norm = keras.layers.BatchNormalization(momentum=0.5, center=has_weights, scale=has_weights)
    model = keras.Sequential([keras.Input([1]), norm, keras.layers.Dense(1, None, False, "ones")])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))

    @compiled
    def step():
        with tf.GradientTape() as tape:
            loss = model(tf.fill([2, 1], 1.0 + hvd.rank()), training=True)
        apply(optimizer, tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for _ in range(1 + hvd.rank()):
        step()
    hvd.join()
    assert_allclose(norm.moving_mean.numpy(), hvd.size() * (1 - 0.5 ** hvd.size()))
    assert_same_everywhere(model.weights)


def test_local_state_trips_nothing_and_outlives_a_join(compiled, several_ranks):
    shared, own = tf.Variable(0.0), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(
        keras.optimizers.SGD(1.0, 0.5), scale_local_gradients=False
    )
    optimizer.register_local_var(own)
    hvd.mirror([shared, own], optimizer)
    pairs = [(tf.constant(1.0 + hvd.rank()), variable) for variable in (shared, own)]
    step = compiled(lambda: optimizer.apply_gradients(pairs) is None)
    for _ in range(4 + hvd.rank()):
        step()
    hvd.join()
    step()
    assert_same_everywhere([shared])
    assert_allclose(own, -(1 + hvd.rank()) * sum(2 - 0.5**n for n in range(5 + hvd.rank())))


def test_so_does_a_layer_with_an_optimizer_of_its_own(several_ranks):
    shared, own = keras.layers.Dense(1), keras.layers.BatchNormalization(momentum=0.5)
    model = keras.Sequential([keras.Input([1]), shared, own])
    optimizers = [hvd.DistributedOptimizer(keras.optimizers.SGD()), keras.optimizers.Adam()]
    hvd.mirror(model, optimizers)
    optimizers[1].learning_rate.assign(1 + hvd.rank())
    for _ in range(3 + hvd.rank()):
        with tf.GradientTape() as tape:
            loss = model(tf.constant([[1.0], [2.0 + hvd.rank()]]), training=True)[0]
        groups = [shared.trainable_weights, own.trainable_weights]
        for each in zip(optimizers, tape.gradient(loss, groups), groups, strict=True):
            apply(*each)
    state = [*own.weights, *optimizers[1].variables]
    before = [variable.numpy() for variable in state]
    hvd.join()
    assert_same_everywhere(shared.weights)
    for variable, value in zip(state, before, strict=True):
        assert_array_equal(variable.numpy(), value)


class FineTuningLoop:
    """A head that all ranks start alike, on a backbone that is frozen."""

    def __init__(self, kind, seed, reducer="tape", around=lambda f: f):
        kernel = np.random.default_rng(seed).normal(size=(2, 2)).astype(np.float32)
        if kind == "variable":
            self.frozen = frozen = tf.Variable(kernel, trainable=False, name="kernel")
            self.backbone = lambda x: tf.matmul(x, frozen)
        else:
            self.backbone = keras.Sequential([keras.Input([2]), keras.layers.Dense(2)])
            self.backbone.trainable, self.frozen = kind == "left out", self.backbone.weights[0]
            self.frozen.assign(kernel)
        self.head, self.reducer = tf.Variable([1.0, 2.0]), reducer
        self.optimizer = wrapped(keras.optimizers.SGD(0.1), reducer in ("optimizer", "both"))
        self.step = around(lambda data: self.update(self.backbone(data[1])))

    def update(self, features):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(features * self.head))
        tape = hvd.DistributedGradientTape(tape) if self.reducer in ("tape", "both") else tape
        apply(self.optimizer, [tape.gradient(loss, self.head)], [self.head])
        return 0

    def train(self):
        for index in range(4):
            self.step(batch(index, bool(self.reducer)))
        return [self.head]


FROZEN = r"(?s)kernel:0': ranks \[1.*frozen layer: call mirror"


@pytest.mark.parametrize("kind", ["variable", "layer", "left out"])
def test_a_frozen_layer_that_differs_is_refused(mode, reducer, kind):
    if mode == "jit" and tf.__version__.startswith("2.15"):
        pytest.skip("its XLA has no FFI")
    with pytest.raises(Refused, match=FROZEN):
        FineTuningLoop(kind, hvd.rank(), reducer, MODES[mode]).train()


@pytest.mark.parametrize("functions", ["backbone", "head", "backbone, head", "head, step"])
def test_so_is_one_in_another_function(several_ranks, functions):
    loop = FineTuningLoop("variable", hvd.rank())
    for name, method in {"backbone": "backbone", "head": "update", "step": "step"}.items():
        if name in functions:
            setattr(loop, method, MODES["function"](getattr(loop, method)))
    with pytest.raises(Refused, match=FROZEN):
        loop.train()


def test_so_is_one_that_a_rank_changes_later(compiled, several_ranks):
    loop = FineTuningLoop("variable", 0, around=compiled)
    for factor in (2.0, 1.0):
        loop.train()
        loop.frozen.assign(loop.frozen * factor)
    if hvd.rank() == 1:
        loop.frozen.assign(loop.frozen * 2)
    loop.train()
    with pytest.raises(Refused, match=FROZEN):
        loop.train()


def test_a_join_copies_a_target_that_the_longest_rank_has_updated(several_ranks):
    loop = FineTuningLoop("left out", 0)
    hvd.mirror([loop.head], target=loop.backbone)
    for _ in range(1 + hvd.rank()):
        loop.train()
        loop.frozen.assign(loop.frozen / 2)
    hvd.join()
    assert_same_everywhere([*loop.train(), loop.frozen])


@pytest.mark.parametrize("way", ["seeded", "mirrored"])
def test_a_frozen_layer_that_is_the_same_passes(compiled, way):
    loop = FineTuningLoop("layer", hvd.rank() * (way == "mirrored"), around=compiled)
    if way == "mirrored":
        hvd.mirror(loop.backbone)
    assert_like_one_process(
        lambda real: (loop if real else FineTuningLoop("layer", 0, None)).train()
    )


def test_state_of_each_ranks_own_is_no_frozen_layer(compiled, several_ranks):
    own = float(hvd.rank())
    carried, registered, unused, trained = (tf.Variable([own + n / 8, 1]) for n in range(4))
    experts = [tf.Variable([10.0 + n, 1], trainable=False) for n in range(hvd.size())]
    norm, metric = keras.layers.BatchNormalization(), keras.metrics.Mean()
    norm(tf.fill([2, 2], own), training=True)
    metric.update_state(own)
    generator, plain = tf.random.Generator.from_seed(hvd.rank()), v1.train.AdamOptimizer()

    def backbone(x):
        carried.assign(carried / 2)
        plain.apply_gradients([(tf.ones(2), trained)])
        tf.identity(unused * metric.result())
        shift = carried + registered + trained + experts[hvd.rank()] + generator.normal([2])
        return (norm(x, training=False) + shift) / 20

    loop = FineTuningLoop("variable", 0, "both", compiled)
    loop.backbone = backbone
    loop.optimizer.register_local_var(registered)
    assert_same_everywhere(loop.train())


def test_nor_is_a_fixed_weight_of_a_local_layer(compiled, several_ranks):
    class Projection(keras.layers.Layer):
        def build(self, _):
            own = keras.initializers.Constant(1 + hvd.rank())
            self.fixed = self.add_weight(shape=[2], initializer=own, trainable=False, name="fixed")
            self.bias = self.add_weight(shape=[2], initializer=own, name="bias")

        def call(self, x):
            return (x * self.fixed + self.bias) / 10

    loop = FineTuningLoop("variable", 0, "optimizer", compiled)
    loop.backbone = Projection()
    loop.backbone(tf.ones([1, 2]))
    loop.optimizer.register_local_var(loop.backbone.bias)
    assert_same_everywhere(loop.train())


@pytest.mark.parametrize("is_nested", [False, True])
def test_variables_that_are_arguments_are_guarded(several_ranks, is_nested):
    @tf.function(autograph=False)
    def inner(weight):
        with tf.GradientTape() as tape:
            loss = weight * (1.0 + hvd.rank())
        weight.assign_sub(hvd.DistributedGradientTape(tape).gradient(loss, weight))

    step = tf.function(lambda weight: inner(weight), autograph=False) if is_nested else inner
    same, apart = tf.Variable(0.0), tf.Variable(float(hvd.rank()), name="apart")
    for _ in range(4):
        step(same)
    assert_allclose(same, -2 * (hvd.size() + 1))
    with pytest.raises(Refused, match=r"(?s)by step 2.*apart:0"):
        step(apart), step(same), step(apart)


def test_a_call_does_not_search_for_the_variables_that_it_has_captured(several_ranks, monkeypatch):
    loop, searched = Loop("function", "tape"), []
    loop.train(2)
    monkeypatch.setattr(guard_hooks, "handles_behind", lambda given: searched.extend(given) or [])
    loop.train(1)
    assert not searched


def test_a_step_does_not_search_for_hyperparameters_that_are_unchanged(several_ranks, monkeypatch):
    loop, searched = Loop("function", "tape"), []
    loop.train(4)
    monkeypatch.setattr(hyperparameters, "hyperparameters_of", lambda o: searched.append(o) or {})
    loop.train(1)
    assert not searched


@pytest.mark.parametrize("name", ["momentum", "decay_steps"])
def test_an_attribute_that_one_rank_sets_later_is_refused(several_ranks, name):
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    loop = Loop("eager", "optimizer", keras.optimizers.SGD(schedule, 0.5))
    loop.train(5)
    if hvd.rank() == 1:
        setattr(loop.optimizer if name == "momentum" else schedule, name, 0.75)
    with pytest.raises(Refused, match=f"{name} is"):
        loop.train(1)


def test_a_commit_checks(several_ranks):
    loop = Loop("function", "tape")
    state = hvd.elastic.TensorFlowState(loop.model.all)
    loop.train(2)
    loop.model.bias.assign_add([hvd.rank(), 0.0])
    with pytest.raises(hvd.HorovodInternalError, match="drifted"):
        state.commit()


def test_a_function_that_was_traced_before_the_wrapping_is_refused():
    loop = Loop("function", None)
    loop.train(1)
    hvd.DistributedOptimizer(loop.optimizer)
    with pytest.raises(RuntimeError, match="wrap the optimizer first"):
        loop.train(1)


def test_a_guarded_model_is_freed(reducer):
    loop = Loop("function", reducer)
    loop.train(2)
    kernel = weakref.ref(loop.model.kernel)
    del loop
    gc.collect(), gc.collect()
    assert kernel() is None


def test_a_guarded_step_can_be_saved(tmp_path):
    module = Model()

    @tf.function(autograph=False)
    def train(ids, targets):
        module.bias.assign_sub(module.gradients((ids, targets), hvd.DistributedGradientTape)[2])

    module.train = train
    train(*batch(0, True))
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    loaded.train(*batch(1, True))
    train(*batch(1, True))
    assert_array_equal(loaded.bias, module.bias)
