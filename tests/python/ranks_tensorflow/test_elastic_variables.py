"""TensorFlow's states inside one process."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import roundel.tensorflow as hvd
from models import Model, batch
from roundel.common._mirroring import per_rank


def test_sync_broadcasts_and_restore_rolls_back_when_eager():
    model, count = Model(hvd.rank()), tf.Variable(hvd.rank(), dtype=tf.bfloat16)
    state = hvd.elastic.TensorFlowState(model.all, count=count, losses=[hvd.rank()])
    state.sync()
    for _ in range(2):
        for ours, theirs in zip(model.all, Model(0).all, strict=True):
            assert_array_equal(ours.numpy(), theirs.numpy())
        assert (state.losses, float(count)) == ([0], 0)
        model.bias.assign_add([1, 1])
        count.assign_add(1)
        state.losses.append(1)
        state.restore()


def test_in_a_session():
    with tf.Graph().as_default() as graph:
        variable = tf.compat.v1.get_variable("v", initializer=float(hvd.rank()))
        step = variable.assign_add(1)
        with pytest.raises(ValueError, match="needs a session"):
            hvd.elastic.TensorFlowState()
        with tf.compat.v1.Session() as session:
            session.run(variable.initializer)
            state = hvd.elastic.TensorFlowState(batch=0)
            graph.finalize()
            state.sync()
            session.run(step)
            state.commit()
            session.run(step)
            state.restore()
            assert session.run(variable) == 1


def test_a_keras_state_brings_the_models_optimizer():
    model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(1.0 + hvd.rank()), "mse")
    state = hvd.elastic.TensorFlowKerasState(model)
    state.sync()
    hvd.verify_mirrored(model)
    assert float(state.optimizer.learning_rate.numpy()) == 1


def test_what_would_not_be_saved_is_named():
    with pytest.raises(ValueError, match="'optimizers' would be replaced by a copy"):
        hvd.elastic.TensorFlowState(Model().all, optimizers=[tf.keras.optimizers.SGD()])


def test_a_state_that_would_lose_the_training_is_refused(several_ranks):
    state = hvd.elastic.TensorFlowState(epoch=0)
    state.commit()
    model = Model()
    model.gradients(batch(0, True), hvd.DistributedGradientTape)
    with pytest.raises(ValueError, match="holds no variables"):
        state.commit()
    hvd.elastic.TensorFlowState([], epoch=0).commit()


def test_each_rank_goes_back_to_its_own_random_numbers():
    model, given = Model(), tf.random.Generator.from_seed(hvd.rank())
    model.noise = tf.random.Generator.from_seed(10 + hvd.rank())
    tf.random.get_global_generator().reset_from_seed(20 + hvd.rank())
    tf.random.set_seed(30 + hvd.rank())
    generators = [given, model.noise, tf.random.get_global_generator()]
    traced = tf.function(lambda: [generator.normal([]) for generator in generators])

    def draw():
        return [float(number) for number in [*traced(), tf.random.normal([])]]

    state = hvd.elastic.TensorFlowState(model=model, given=given)
    state.sync()
    draw()
    state.commit()
    expected = draw()
    state.restore()
    assert draw() == expected
    assert len({n for theirs in hvd.allgather_object(expected) for n in theirs}) == 4 * hvd.size()
    tf.random.set_seed(None)


@pytest.fixture
def commit(monkeypatch):
    """Has TensorFlow draw as in an elastic job. A commit gives the function that goes back to it.

    test_elastic_resets.py has the kills.
    """

    def commit():
        for prepare in per_rank.before_commit:
            prepare()
        saved = per_rank.capture(per_rank.global_generators())
        return lambda: per_rank.apply(per_rank.global_generators(), saved)

    monkeypatch.setenv("ROUNDEL_INTERNAL_ELASTIC", "0\n0\n\n\n")
    tf.random.set_seed(hvd.rank())
    yield commit
    tf.random.set_seed(None)


DRAWS = [
    lambda: tf.random.normal([9]),
    lambda: tf.random.truncated_normal([9], seed=1, dtype=tf.float64),
    lambda: tf.nn.dropout(tf.ones(64), 0.5, seed=1),
    lambda: tf.random.uniform([9], 5, 1000, tf.int64, seed=1),
    lambda: tf.random.shuffle(tf.range(64), seed=1),
    lambda: tf.random.categorical(tf.zeros([2, 99]), 9, tf.int32, seed=1),
    lambda: tf.random.gamma([3], [1.0, 2.0], seed=1),
    lambda: tf.random.poisson([9], [100.0, 200.0], seed=1),
]


def test_seeded_ops_draw_the_same_after_a_reset_and_never_repeat(commit, compiled):
    def start():
        draw = compiled(lambda: [each() for each in DRAWS])
        return lambda: [[part.numpy().tobytes() for part in draw()] for _ in range(2)]

    steps = start()
    first, go_back, second = steps(), commit(), steps()
    for again in (steps, start()):
        go_back()
        assert again() == second
    assert [len(set(draws)) for draws in zip(*first, *second, strict=True)] == [4] * len(DRAWS)
    tf.random.set_seed(hvd.rank())
    assert steps() == first


def test_traced_ops_keep_their_shapes_their_pairs_and_their_batches(commit):
    def describe():
        return [(each().dtype, each().shape) for each in DRAWS]

    @tf.function(autograph=False)
    def draw():
        assert describe() == expected
        batch = tf.vectorized_map(lambda x: x + tf.random.normal([]), tf.zeros(3))
        return tf.random.normal([], seed=1), tf.random.normal([], seed=1), batch

    expected = describe()
    one, its_pair, batch = draw()
    assert one == its_pair
    assert len(set(batch.numpy())) == 3


def test_a_seeded_shuffle_compiles(commit):
    order = tf.function(lambda: tf.random.shuffle(tf.range(64)), autograph=False, jit_compile=True)
    assert list(order().numpy()) != sorted(order().numpy()) == list(range(64))


def test_a_function_with_a_seeded_op_may_make_variables_and_be_saved(commit, tmp_path):
    module = tf.Module()

    @tf.function(autograph=False)
    def noisy():
        if not hasattr(module, "mean"):
            module.mean = tf.Variable(tf.random.normal([]))
        return {"y": module.mean + tf.random.normal([])}

    noisy()
    tf.saved_model.save(module, str(tmp_path), noisy.get_concrete_function())
    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.signatures["serving_default"]()["y"] == noisy()["y"]


def test_seeded_ops_in_a_step_do_not_trip_the_guard(commit):
    model = Model()

    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = model.loss(ids, targets) * tf.random.uniform([])
        return hvd.DistributedGradientTape(tape).gradient(loss, model.bias)

    jits = [False] if tf.__version__.startswith("2.15") else [False, True]  # Its XLA has no FFI.
    for traced in (tf.function(step, autograph=False, jit_compile=jit) for jit in jits):
        go_back = commit()
        expected = [traced(*batch(0, True)) for _ in range(3)]
        go_back()
        assert_array_equal([traced(*batch(0, True)) for _ in range(3)], expected)


@pytest.mark.parametrize("is_elastic", [False, True])
def test_an_op_may_get_its_seeds_by_position(request, is_elastic):
    if is_elastic:
        request.getfixturevalue("commit")
    pooled = tf.compat.v1.nn.fractional_max_pool(
        tf.ones([1, 6, 6, 1]), [1, 1.5, 1.5, 1], deterministic=True, seed=1
    )
    assert pooled.output.shape == [1, 4, 4, 1]


def test_ops_that_cannot_go_on_repeat_nothing(commit, monkeypatch):
    def in_new_session(resets):
        monkeypatch.setenv("ROUNDEL_INTERNAL_ELASTIC", f"{resets}\n0\n\n\n")
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(tf.random.normal([], seed=1))

    assert len(set(map(in_new_session, [0, 1, 1, 2]))) == 3


@pytest.mark.parametrize("done", [0, 3])
def test_shuffles_go_on_after_a_reset(commit, done):
    def start():
        fixed = tf.data.Dataset.range(99).shuffle(99, seed=1).take(8).cache()
        return fixed.shuffle(8, seed=2).batch(1).shuffle(2, seed=2)

    def read(batches):
        return np.concatenate(list(batches)).tolist()

    data = start()
    read(data)
    go_back, batches = commit(), iter(data)
    if [next(batches) for _ in range(done)]:
        go_back = commit()
    expected = read(batches), read(data)
    del data, batches
    data = start()
    go_back()
    assert (read(data.skip(done)), read(data)) == expected
