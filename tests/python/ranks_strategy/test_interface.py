"""The public surface of a strategy, against TensorFlow's MirroredStrategy."""

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
from oracles import BATCH, assert_like_tensorflows, batches, keras, replica_id

Aggregation, ON_READ = tf.VariableAggregation, tf.VariableSynchronization.ON_READ


def own_rows():
    return tf.cast(tf.reshape(tf.range(2 * replica_id() + 2), [-1, 2]), tf.float32)


def test_reducing_and_gathering(compiled):
    def program(strategy):
        @compiled
        def run():
            rows, ids = strategy.run(lambda: (own_rows(), replica_id()))
            columns = strategy.run(tf.transpose, [rows])
            words = strategy.run(tf.as_string, [rows])
            return [
                strategy.num_replicas_in_sync,
                [strategy.reduce(op, rows, axis=0) for op in ("SUM", "mean")],
                strategy.reduce(tf.distribute.ReduceOp.SUM, {"ids": ids}, axis=None),
                strategy.gather(rows, 0),
                strategy.gather(columns, 1),
                strategy.gather(words, 0),
            ]

        return run()

    assert_like_tensorflows(program)


def test_the_replica_context():
    def program(strategy):
        def replica():
            context, own = tf.distribute.get_replica_context(), own_rows()
            with tf.GradientTape() as tape:
                tape.watch(own)
                total = context.all_reduce("SUM", tf.reduce_sum(own * own, 0))
                loss = total * tf.cast(replica_id() + 1, tf.float32)
            merged = context.merge_call(lambda s, x: s.reduce("MEAN", x, None), [loss])
            results = (
                total[None],
                merged[None],
                context.all_gather(own, 0),
                tape.gradient(loss, own),
            )
            return tf.concat(results, 0)

        return tf.function(lambda: strategy.gather(strategy.run(replica), 0))()

    assert_like_tensorflows(program)


def test_local_results_and_values_from_a_function(strategy):
    values = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(
            [context.replica_id_in_sync_group, context.num_replicas_in_sync]
        )
    )
    [own] = strategy.experimental_local_results(strategy.run(tf.identity, [values]))
    assert own.numpy().tolist() == [hvd.rank(), hvd.size()]


@pytest.mark.parametrize("aggregation", ["SUM", "MEAN", "ONLY_FIRST_REPLICA"])
@pytest.mark.parametrize("synchronization", ["ON_READ", "ON_WRITE"])
def test_variables(compiled, aggregation, synchronization):
    def program(strategy):
        with strategy.scope():
            variable = tf.Variable(
                [1.0, 2.0],
                trainable=False,
                aggregation=Aggregation[aggregation],
                synchronization=tf.VariableSynchronization[synchronization],
            )

        def write():
            variable.assign_add(tf.reduce_sum(own_rows(), 0))
            return variable[None]

        seen = [variable.numpy()]
        step = compiled(lambda: (strategy.gather(strategy.run(write), 0), variable + 0))
        seen += [step(), step(), variable.read_value()]
        variable.assign(tf.constant([6.0, 12.0]))
        return [*seen, tf.identity(variable), step()]

    assert_like_tensorflows(program)


def test_variables_start_with_rank_0s_values(strategy):
    with strategy.scope():
        variables = [tf.Variable(hvd.rank() + 1), tf.Variable(lambda: f"rank {hvd.rank()}")]
        layer = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(hvd.rank()))
    strategy.run(layer, [tf.ones([1, 1])])
    assert [each.numpy() for each in variables] == [1, b"rank 0"]
    assert not layer.kernel.numpy().any()


def test_a_generator_gives_each_replica_its_own_numbers():
    def program(strategy):
        with strategy.scope():
            generator = tf.random.Generator.from_seed(1)
        return strategy.gather(strategy.run(lambda: generator.normal([2])), 0)

    assert_like_tensorflows(program)


def test_a_global_seed_gives_each_replica_its_own_numbers(strategy, compiled):
    def draw():
        tf.random.set_seed(1)
        own = compiled(lambda: strategy.run(lambda: tf.random.uniform([1], 0, 2**30, tf.int32)))()
        return strategy.gather(own, 0).numpy().tolist()

    numbers = draw()
    assert len(set(numbers)) == hvd.size()
    assert draw() == numbers


def test_a_metric_from_outside_the_scope_is_an_error(strategy):
    metric = keras.metrics.Mean()
    with pytest.raises(ValueError, match="inside the scope"):
        strategy.run(metric.update_state, [1.0])


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.1),
    "clipping": lambda: keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.1),
    "v1": lambda: tf.compat.v1.train.AdagradOptimizer(0.1),
}


@pytest.mark.parametrize("optimizer_name", OPTIMIZERS)
def test_a_custom_loop(compiled, optimizer_name):
    def program(strategy):
        with strategy.scope():
            weights = [tf.Variable(tf.ones([3, 1])), tf.Variable(tf.zeros([2, 1]))]
            optimizer, error = OPTIMIZERS[optimizer_name](), keras.metrics.MeanAbsoluteError()

        def step(x, y):
            with tf.GradientTape() as tape:
                outputs = x @ weights[0] + tf.gather(weights[1], tf.cast(x[:, 0] > 0, tf.int32))
                loss = tf.nn.compute_average_loss((outputs - y) ** 2, global_batch_size=BATCH)
                loss += tf.nn.scale_regularization_loss(tf.nn.l2_loss(weights[0]))
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            error.update_state(y, outputs)
            return loss

        run = compiled(lambda batch: strategy.reduce("SUM", strategy.run(step, batch), None))
        losses = list(map(run, strategy.experimental_distribute_dataset(batches())))
        return losses, error.result(), list(map(tf.identity, weights))

    assert_like_tensorflows(program)


def test_a_checkpoint_is_written_once_and_loads_anywhere(strategy, folder):
    def make():
        total = tf.Variable(0.0, synchronization=ON_READ, aggregation=Aggregation.SUM)
        return tf.train.Checkpoint(weight=tf.Variable(1.0), total=total)

    with strategy.scope():
        saved, loaded, later = make(), make(), tf.train.Checkpoint()
    manager = tf.train.CheckpointManager(saved, folder, max_to_keep=2)
    for _ in range(3):
        strategy.run(lambda: saved.total.assign_add(1.0))
        saved.weight.assign_add(1.0)
        path = manager.save()
    assert path == manager.latest_checkpoint == tf.train.latest_checkpoint(folder)
    assert sorted(file.name for file in folder.glob("*.index")) == ["ckpt-2.index", "ckpt-3.index"]
    plain = make()
    for checkpoint in (loaded, plain, later):
        checkpoint.restore(path).expect_partial()
    with strategy.scope():
        later.weight = tf.Variable(0.0)
        later.total = tf.Variable(0.0, synchronization=ON_READ, aggregation=Aggregation.SUM)
    for checkpoint in (loaded, plain, later):
        assert (checkpoint.weight.numpy(), checkpoint.total.numpy()) == (4, 3 * hvd.size())


def test_summaries_are_written_once(strategy, folder):
    writer = tf.summary.create_file_writer(str(folder), filename_suffix=f".{hvd.rank()}")
    with writer.as_default():
        assert bool(tf.summary.write("loss", np.float32(1), step=0)) == (hvd.rank() == 0)


def test_what_is_not_supported_raises_by_name(strategy, several_ranks):
    with pytest.raises(ValueError, match=f"roundelrun -np {hvd.size() + 1}"):
        hvd.MirroredStrategy(["CPU:0"] * (hvd.size() + 1))
    with pytest.raises(NotImplementedError, match="make_dataset_iterator"):
        strategy.make_dataset_iterator(batches())
    with strategy.scope():
        weight, optimizer = tf.Variable(1.0), hvd.DistributedOptimizer(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="sums the gradients itself"):
        strategy.run(lambda: optimizer.apply_gradients([(tf.ones([]), weight)]))
    with pytest.raises(NotImplementedError, match=r"save inside a tf\.function"):
        tf.function(lambda: tf.train.Checkpoint(weight=weight).write("unused"), autograph=False)()
