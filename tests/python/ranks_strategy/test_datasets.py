"""Each example is seen once, by the replica that TensorFlow's own strategy would give it to."""

import numpy as np
import pytest
import tensorflow as tf

import roundel.tensorflow as hvd
from oracles import assert_like_tensorflows, replica_id

Dataset = tf.data.Dataset


def with_owners(strategy, batch):
    return strategy.gather(
        strategy.run(lambda x: x * 10 + tf.cast(replica_id(), x.dtype), [batch]), 0
    )


@pytest.mark.parametrize(
    ("count", "size", "drops"),
    [(13, 6, False), (16, 6, False), (17, 7, False), (5, 1, False), (13, 6, True)],
)
def test_shares(count, size, drops):
    def program(strategy):
        dataset = Dataset.range(count).batch(size, drop_remainder=drops)
        split = strategy.experimental_distribute_dataset(dataset)
        return [with_owners(strategy, batch) for batch in split]

    assert_like_tensorflows(program)


def test_a_shuffle_without_a_seed_shows_each_example_once_in_each_epoch():
    tf.random.set_seed(hvd.rank())
    split = hvd.split_dataset(Dataset.range(101).shuffle(101).batch(10))
    epochs = [np.concatenate([hvd.allgather(batch) for batch in split]).tolist() for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(101))
    assert epochs[0] != epochs[1]


def test_any_structure_of_tensors(strategy):
    ragged = tf.ragged.constant([[1], [], [2, 3], [4], [5, 6, 7]])
    columns = {
        "words": tf.constant(["", "a", "ü", "\0", "long text"]),
        "pair": (tf.range(5) % 2 == 0, tf.ones([5, 2], tf.bfloat16)),
        "ragged": ragged,
        "sparse": ragged.to_sparse(),
    }
    [share] = strategy.experimental_distribute_dataset(Dataset.from_tensors(columns))
    whole = strategy.gather(share, 0)
    flat = [tf.nest.flatten(each, expand_composites=True) for each in (whole, columns)]
    assert [each.numpy().tolist() for each in flat[0]] == [t.numpy().tolist() for t in flat[1]]


def test_loops_inside_a_function():
    def program(strategy):
        split = strategy.experimental_distribute_dataset(Dataset.range(13).batch(6))

        def total_of(batch):
            return tf.reduce_sum(with_owners(strategy, batch))

        @tf.function
        def over_dataset(dataset):
            total = tf.zeros([], tf.int64)
            for batch in dataset:
                total += total_of(batch)
            return total

        @tf.function
        def until_the_end(iterator):
            total = tf.zeros([], tf.int64)
            for _ in tf.range(9):
                element = iterator.get_next_as_optional()
                if not element.has_value():
                    break
                total += total_of(element.get_value())
            return total

        iterator, step = iter(split), tf.function(lambda each: total_of(next(each)))
        totals = [step(iterator) for _ in range(3)]
        with pytest.raises(tf.errors.OutOfRangeError):
            step(iterator)
        typed = tf.function(total_of, input_signature=[split.element_spec])
        return over_dataset(split), until_the_end(iter(split)), totals, list(map(typed, split))

    assert_like_tensorflows(program)


@pytest.mark.parametrize("drops", [False, True])
def test_datasets_from_a_function(drops):
    def make(context):
        share = Dataset.range(14).shard(context.num_input_pipelines, context.input_pipeline_id)
        return share.batch(context.get_per_replica_batch_size(2 * hvd.size()), drops)

    def program(strategy):
        return [with_owners(strategy, x) for x in strategy.distribute_datasets_from_function(make)]

    assert_like_tensorflows(program)


def test_a_pipeline_for_each_rank(strategy):
    def make(context):
        return (
            Dataset.range(13).shard(context.num_input_pipelines, context.input_pipeline_id).batch(2)
        )

    options = tf.distribute.InputOptions(
        experimental_replication_mode=tf.distribute.InputReplicationMode.PER_REPLICA
    )
    split = strategy.distribute_datasets_from_function(make, options)
    seen = np.concatenate([strategy.gather(batch, 0) for batch in split])
    assert sorted(seen) == list(range(13))


def test_bad_datasets():
    with pytest.raises(TypeError, match=r"tf\.data\.Dataset"):
        hvd.split_dataset([1, 2])
    with pytest.raises(ValueError, match=r"batch\(\) first"):
        hvd.split_dataset(Dataset.range(3))
