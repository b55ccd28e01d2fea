"""What fails under TensorFlow's MirroredStrategy, against one process on the whole batch."""

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from oracles import BATCH, X, Y, assert_like_one_process, batches, keras, replica_id

v1 = tf.compat.v1


def loss_of(outputs, y):
    return tf.nn.compute_average_loss((outputs - y) ** 2, global_batch_size=BATCH)


def gradient_of(weight, x, y):
    with tf.GradientTape() as tape:
        loss = loss_of(x @ weight, y)
    return tape.gradient(loss, weight)


@pytest.mark.parametrize("applied", ["in a replica", "across the replicas"])
def test_an_optimizer_with_accumulators_of_its_own(applied):
    def program(strategy):
        with strategy.scope():
            weight, optimizer = tf.Variable(tf.ones([3, 1])), keras.optimizers.Adam(0.1, epsilon=1)
            optimizer.build([weight])
            total = tf.Variable(
                tf.zeros([3, 1]),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )

        def apply():
            optimizer.apply_gradients([(total, weight)])
            total.assign(tf.zeros_like(total))

        @tf.function
        def train(iterator):
            for _ in tf.range(3):
                strategy.run(
                    lambda x, y: total.assign_add(gradient_of(weight, x, y)), next(iterator)
                )
            if applied == "in a replica":
                strategy.run(apply)
            else:
                strategy.extended.update(weight, lambda own, step: own.assign_sub(step), [total])
                total.assign(tf.zeros_like(total))

        for _ in range(2):
            train(iter(strategy.experimental_distribute_dataset(batches())))
        return weight

    assert_like_one_process(program)


def test_evaluation_between_training_steps_in_one_function():
    def program(strategy):
        with strategy.scope():
            weight, optimizer = tf.Variable(tf.ones([3, 1])), keras.optimizers.SGD(0.1)
            optimizer.build([weight])
            error, mean_error = keras.metrics.MeanAbsoluteError(), keras.metrics.Mean()
        data = strategy.experimental_distribute_dataset(batches().take(2))

        def train(x, y):
            optimizer.apply_gradients([(gradient_of(weight, x, y), weight)])

        @tf.function
        def epoch():
            for batch in data:
                strategy.run(train, batch)
                error.reset_state()
                for other in data:
                    strategy.run(lambda x, y: error.update_state(y, x @ weight), other)
                mean_error.update_state(error.result())
            return mean_error.result()

        return epoch(), error.result(), weight

    assert_like_one_process(program)


@pytest.mark.parametrize("inside", ["function", "cond"])
def test_an_optimizer_and_a_moving_average_inside_control_flow(inside):
    def program(strategy):
        with strategy.scope():
            weight, optimizer = tf.Variable(tf.ones([3, 1])), keras.optimizers.SGD(0.1)
            optimizer.build([weight])
            average = tf.train.ExponentialMovingAverage(0.5)
            average.apply([weight])

        def update(gradient):
            optimizer.apply_gradients([(gradient, weight)])
            average.apply([weight])

        nested = tf.function(update)

        def step(index, x, y):
            gradient = gradient_of(weight, x, y)
            if inside == "function":
                nested(gradient)
            else:
                tf.cond(index != 1, lambda: update(gradient), lambda: None)

        run = tf.function(lambda index, batch: strategy.run(step, (index, *batch)))
        for index, batch in enumerate(strategy.experimental_distribute_dataset(batches())):
            run(tf.constant(index), batch)
        return weight, average.average(weight)

    assert_like_one_process(program)


def test_a_sharded_table_beside_a_dense_layer(compiled):
    rows, ids = np.arange(21, dtype="f").reshape(7, 3) / 21, np.arange(len(X)) % 7

    def program(strategy):
        is_sharded = isinstance(strategy, hvd.MirroredStrategy)
        with strategy.scope():
            table = (sok.Variable if is_sharded else tf.Variable)(rows)
            weight, optimizer = tf.Variable(tf.ones([3, 1])), keras.optimizers.SGD(0.1)
        lookup = sok.all2all_dense_embedding if is_sharded else tf.gather

        def step(ids, y):
            with tf.GradientTape() as tape:
                loss = loss_of(lookup(table, ids) @ weight, y)
            variables = [table, weight]
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        run = compiled(lambda batch: strategy.run(step, batch))
        data = tf.data.Dataset.from_tensor_slices((ids, Y)).batch(BATCH)
        for batch in strategy.experimental_distribute_dataset(data):
            run(batch)
        return lookup(table, tf.range(7, dtype=tf.int64)), weight

    assert_like_one_process(program)


def test_variables_are_fetched_in_a_session():
    with tf.Graph().as_default(), v1.Session() as session:
        strategy = hvd.MirroredStrategy()
        with strategy.scope():
            weight = v1.get_variable("weight", initializer=1.0 + hvd.rank())
            steps = tf.Variable(
                0.0,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.SUM,
            )
            optimizer = v1.train.GradientDescentOptimizer(1)

        def step():
            loss = weight * tf.cast(replica_id() + 1, tf.float32)
            return tf.group(optimizer.minimize(loss, var_list=[weight]), steps.assign_add(1))

        train = strategy.run(step)
        session.run(v1.global_variables_initializer())
        assert session.run(weight) == 1
        session.run(train)
        assert session.run([weight, steps]) == [1 - sum(range(hvd.size() + 1)), hvd.size()]
