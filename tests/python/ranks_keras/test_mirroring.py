"""What mirroring covers beside the weights. All ranks run it."""

import random
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nested_state
import roundel.keras as hvd
from roundel.keras._backends.active import keras
from test_fit import ON_TENSORFLOW, make_model

pytestmark = pytest.mark.usefixtures("engine")

WAYS = {
    "mirror": hvd.mirror,
    "variables": lambda model: hvd.broadcast_variables(model.weights, 0),
}


def assert_predicts_as_rank_0_did(model, x, way):
    # This also compiles the step, with what the layers hold now.
    expected = hvd.broadcast_object(model.predict_on_batch(x))
    WAYS[way](model)
    assert_allclose(model.predict_on_batch(x), expected, rtol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_cached_statistics(way):
    x = np.random.default_rng(hvd.rank()).normal(5, 3, (16, 2)).astype("f")
    adapted = keras.layers.Normalization()
    adapted.adapt(x)
    given = keras.layers.Normalization(mean=x.mean(0), variance=x.var(0))
    model = keras.Sequential([keras.Input([2]), adapted, given, keras.layers.Dense(1)])
    assert_predicts_as_rank_0_did(model, np.ones((1, 2), "f"), way)


@pytest.mark.parametrize("way", WAYS)
def test_bins(way):
    bins = keras.layers.Discretization(num_bins=4)
    # This is `adapt`, which itself imports TensorFlow.
    bins.build((None, 1))
    bins.update_state(np.arange(8.0 + hvd.rank())[:, None] + 4 * hvd.rank())
    bins.finalize_state()
    model = keras.Sequential([keras.Input([1]), bins, keras.layers.Embedding(4, 1)])
    assert_predicts_as_rank_0_did(model, np.arange(8, dtype="f")[:, None], way)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="lookups need TensorFlow")
@pytest.mark.parametrize(("way", "mode"), [("mirror", "tf_idf"), ("variables", "count")])
def test_vocabularies(way, mode):
    import tensorflow as tf

    words = keras.layers.TextVectorization(4, output_mode=mode, pad_to_max_tokens=True)
    words.adapt(["b b c", "c d"] if hvd.rank() else ["a a a b", "a b c"])
    model = keras.Sequential([keras.Input([1], dtype="string"), words, keras.layers.Dense(1)])
    assert_predicts_as_rank_0_did(model, tf.constant([["a b b"], ["c d"]]), way)
    assert words.get_vocabulary() == ["[UNK]", "a", "b", "c"]


@pytest.mark.skipif(not ON_TENSORFLOW, reason="lookups need TensorFlow")
def test_a_layer_that_only_the_root_has_adapted():
    ids, scaling = keras.layers.IntegerLookup(), keras.layers.Normalization()
    if hvd.rank() == 0:
        ids.adapt([7, 7, 5])
        scaling.adapt(np.array([[1.0], [5.0]]))
    hvd.mirror(ids, scaling=scaling)
    assert np.array(ids([5, 7, 6])).tolist() == [2, 1, 0]
    assert_allclose(scaling(np.array([[7.0]])), [[2]])


def mapped(layer, x):
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(x).map(layer)


@pytest.mark.skipif(not ON_TENSORFLOW, reason="lookups need TensorFlow")
def test_a_dataset_that_was_mapped_before_gets_the_vocabulary():
    words = keras.layers.TextVectorization()
    words.adapt(["c c b"] if hvd.rank() else ["a a a b b c"])
    dataset = mapped(words, ["a b c d"])
    hvd.mirror(words)
    assert np.array(next(iter(dataset))).tolist() == [[2, 3, 4, 1]]
    assert np.array(words(["c a"])).tolist() == [[4, 2]]


ADAPTED = {
    "statistics": (lambda: keras.layers.Normalization(), np.float32),
    "bins": (lambda: keras.layers.Discretization(num_bins=3), np.float32),
    "width": (lambda: keras.layers.IntegerLookup(output_mode="multi_hot"), np.int64),
    "weights": (
        lambda: keras.layers.IntegerLookup(20, output_mode="tf_idf", pad_to_max_tokens=True),
        np.int64,
    ),
}


@pytest.mark.skipif(not ON_TENSORFLOW, reason="datasets need TensorFlow")
@pytest.mark.parametrize("kind", ADAPTED)
def test_a_dataset_that_keeps_the_old_state_is_refused(several_ranks, kind):
    make, dtype = ADAPTED[kind]
    x = np.arange(4 + 3 * hvd.rank(), dtype=dtype)[:, None]
    early, late = make(), make()
    early.adapt(x), late.adapt(x + 20)
    datasets = [mapped(late, x)]
    hvd.mirror(early)
    datasets.append(mapped(early, x))
    hvd.mirror(early)
    with pytest.raises(ValueError, match=rf"{late.name}.*before Dataset.map"):
        hvd.mirror(late)


class Scheduler:
    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, saved):
        self.step = saved["step"]


def test_objects_by_keyword():
    rank = hvd.rank()
    teacher, scheduler, stopping = make_model(rank), Scheduler(), keras.callbacks.EarlyStopping()
    scheduler.step = stopping.wait = 3 + rank
    place, count = {"epoch": rank}, keras.metrics.Sum()
    count.update_state([rank + 2.0])
    generators = {"numpy": np.random.default_rng(rank), "python": random.Random(rank)}
    objects = {"teacher": teacher, "scheduler": scheduler, "stopping": stopping, "place": place}
    hvd.mirror(make_model(), **objects, **generators, count=count, scaler=None)
    assert (scheduler.step, stopping.wait, place, float(count.result())) == (3, 3, {"epoch": 0}, 2)
    assert_allclose(teacher.get_weights()[0], make_model().get_weights()[0])
    assert generators["numpy"].random() == np.random.default_rng(0).random()
    assert generators["python"].random() == random.Random(0).random()
    with pytest.raises(TypeError, match=r"epoch = broadcast_object\(epoch\)"):
        hvd.mirror(teacher, epoch=rank)


def test_variables_inside_dicts_and_plain_objects():
    rank = hvd.rank()
    target, critic = make_model(rank), make_model(rank)
    place, agent = {"epoch": rank, "target": target}, types.SimpleNamespace(critic=critic, age=rank)
    agent.optimizer_class = keras.optimizers.SGD
    hvd.mirror(make_model(), place=place, agent=agent)
    assert (place, agent.age) == ({"epoch": 0, "target": target}, 0)
    for model in (target, critic):
        assert_allclose(model.get_weights()[0], make_model().get_weights()[0])


def test_state_at_any_depth():
    model, other = make_model(hvd.rank()), make_model()
    nested_state.assert_mirrors(lambda each: hvd.mirror(other, trainer=each), hvd.rank(), model)
    assert_allclose(model.get_weights()[0], other.get_weights()[0])


def test_a_rank_keeps_its_settings_and_its_data():
    model, other = make_model(), make_model()
    nested_state.assert_keeps_what_is_the_ranks_own(
        lambda trainer: hvd.mirror(other, trainer=trainer), hvd.rank(), model
    )
