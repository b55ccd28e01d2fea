"""TensorFlow's own calls on sharded tables are right, or say what to use instead."""

import copy
import datetime
import importlib
import weakref

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
import roundel.tensorflow.sparse as sok
from roundel import _native
from roundel.sparse import apply_deltas, export
from roundel.tensorflow._ops import table_ops

keras = tf.keras
ROWS = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32)


def table_of(kind, **options):
    if kind != "dynamic":
        return sok.Variable(ROWS, optimizer=sok.SGD() if kind == "fused" else None, **options)
    table = sok.DynamicVariable(2, **options)
    sok.assign(table, np.arange(8), ROWS)
    return table


def gradient_of(table, wrap=lambda tape: tape, penalty=lambda: 0.0):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(sok.all2all_dense_embedding(table, [0, 3])) + penalty()
    return wrap(tape).gradient(loss, table)


def rows_of(table):
    return sok.gather(table)[1].numpy()


@pytest.fixture
def folder(tmp_path):
    return hvd.broadcast_object(tmp_path)


@pytest.mark.parametrize("kind", ["unfused", "dynamic"])
def test_tensorflows_own_files_are_refused(kind, tmp_path, several_ranks):
    holder, path = tf.Module(), f"{tmp_path}/checkpoint"
    holder.table = tf.Variable(ROWS)
    tf.train.Checkpoint(model=holder).write(path)
    holder.table = table_of(kind)
    checkpoint = tf.train.Checkpoint(model=holder)
    for call in (
        checkpoint.read,
        checkpoint.write,
        lambda path: tf.compat.v1.train.Saver({"table": holder.table}).save(None, path),
    ):
        with pytest.raises(ValueError, match=r"does not hold all rows.*use dump and load"):
            call(path)
    with pytest.raises(ValueError, match="to_local"):
        tf.saved_model.save(holder, f"{tmp_path}/served")
    with pytest.raises((ValueError, TypeError), match="sharded"):
        copy.deepcopy(holder.table)


def test_the_variable_of_a_table_in_the_engine_does_not_pass_for_its_rows():
    table = table_of("fused")
    gradient = gradient_of(table)
    for message, call in [
        ("gather or export", table.numpy),
        ("gather or export", lambda: tf.square(table)),
        ("gather or export", lambda: tf.concat([table, table], 0)),
        ("gather or export", lambda: table * 2),
        ("gather or export", lambda: tf.convert_to_tensor(table)),
        ("gather or export", lambda: tf.matmul(tf.ones([1, 1]), table)),
        ("set them with assign", lambda: table.assign(tf.ones(table.shape))),
        ("moving average", lambda: tf.train.ExponentialMovingAverage(0.9).apply([table])),
        ("penalty", lambda: gradient_of(table, penalty=lambda: tf.nn.l2_loss(table))),
        ("OptimizerWrapper", lambda: keras.optimizers.SGD().apply_gradients([(gradient, table)])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_rate_changed_between_calls_applies():
    fused, plain = sok.SGD(1.0), sok.SGD(2.0)
    tables = [table_of("dynamic", optimizer=fused), table_of("unfused")]

    @tf.function(autograph=False)
    def step():
        plain.apply_gradients([(gradient_of(table), table) for table in tables])

    step()
    fused.lr, plain.learning_rate = 0.25, 0.5
    step()
    for table, total in zip(tables, (1.25, 2.5), strict=True):
        assert_allclose(rows_of(table)[0], ROWS[0] - total * hvd.size(), atol=1e-5)
    fused.lr = lambda _steps: 1.0
    with pytest.raises(ValueError, match="only to a number"):
        step()


@pytest.mark.parametrize("kind", ["unfused", "dynamic"])
def test_tensorflows_lookups_read_and_train_this_ranks_keys(kind, compiled):
    table = table_of(kind)
    own = sok.export(table)[0].numpy()
    bag = tf.RaggedTensor.from_row_lengths(own, [len(own)]).to_sparse()

    def step():
        with tf.GradientTape() as tape:
            rows = tf.nn.embedding_lookup(table, own)
            total = tf.nn.embedding_lookup_sparse(table, bag, None, combiner="sum")
            loss = tf.reduce_sum(rows) + tf.reduce_sum(total)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        return rows, total

    optimizer = sok.SGD(0.5)
    rows, total = compiled(step)()
    assert_array_equal(rows, ROWS[own])
    assert_allclose(tf.reduce_sum(total, 0), ROWS[own].sum(0), atol=1e-6)
    assert_allclose(rows_of(table), ROWS - 1, atol=1e-6)
    if len(own) < 8:
        with pytest.raises(tf.errors.InvalidArgumentError, match="such as lookup_sparse"):
            tf.nn.embedding_lookup(table, np.arange(8))


def test_norms_of_a_part_of_a_gradient_are_refused(several_ranks):
    table = table_of("unfused")
    gradient = gradient_of(table, hvd.DistributedGradientTape)
    traced = tf.function(lambda: gradient_of(table), autograph=False)()
    for call in [
        lambda: tf.clip_by_global_norm([gradient, None, tf.ones(2)], 1.0),
        lambda: tf.clip_by_norm(gradient, 1.0),
        lambda: tf.linalg.global_norm([tf.convert_to_tensor(gradient)]),
        lambda: tf.linalg.global_norm([traced]),
        lambda: tf.clip_by_norm(gradient.values, 1.0),
        lambda: tf.norm(gradient),
        lambda: tf.clip_by_norm(tf.where(tf.math.is_finite(gradient), gradient, 0.0), 1.0),
        lambda: tf.function(lambda g: tf.linalg.global_norm([g]), autograph=False)(gradient),
    ]:
        with pytest.raises(ValueError, match=r"use clip_by_global_norm\(gradients, variables"):
            call()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="not yet their mean"):
        optimizer.apply_gradients([(tf.clip_by_value(gradient_of(table), -1.0, 1.0), table)])


def test_a_norm_made_by_hand_must_be_that_of_all_ranks(compiled, several_ranks):
    table, optimizer = table_of("dynamic"), sok.SGD(1.0)

    def step(measure):
        rows = gradient_of(table, hvd.DistributedGradientTape)
        clipped = rows.values * tf.minimum(1.0, 1 / tf.sqrt(measure(rows.values**2)))
        optimizer.apply_gradients([(tf.IndexedSlices(clipped, rows.indices), table)])

    for measure in (tf.reduce_sum, tf.nn.l2_loss, lambda squares: tf.reduce_max(squares, 0)):
        with pytest.raises(ValueError, match="use clip_by_global_norm"):
            compiled(step)(measure)
    compiled(step)(lambda squares: hvd.allreduce(tf.reduce_sum(squares), op=hvd.Sum))
    compiled(step)(lambda squares: 2 * tf.reduce_sum(squares, 1, keepdims=True))
    assert_allclose(rows_of(table)[[0, 3]], ROWS[[0, 3]] - 1, atol=1e-6)


def test_the_norm_counts_an_id_of_two_lookups_once():
    table = table_of("unfused")
    gradient = gradient_of(
        table,
        hvd.DistributedGradientTape,
        lambda: tf.reduce_sum(sok.all2all_dense_embedding(table, [3])),
    )
    _, norm = sok.clip_by_global_norm([gradient], [table], 1.0)
    assert_allclose(norm, np.linalg.norm([1, 1, 2, 2]), rtol=1e-6)


def test_a_tables_gradient_is_not_allreduced(compiled, several_ranks):
    gradient = gradient_of(table_of("unfused"))
    for form in (gradient, tf.convert_to_tensor(gradient)):
        with pytest.raises(ValueError, match="filter_variables"):
            compiled(lambda given: hvd.allreduce(given))(form)


def test_a_sum_does_not_pass_for_a_mean(several_ranks):
    table, optimizer = table_of("unfused"), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))

    def step(values, indices):
        optimizer.apply_gradients([(tf.IndexedSlices(values, indices, [4, 2]), table)])

    mean = gradient_of(table, hvd.DistributedGradientTape)
    step(tf.constant(mean.values.numpy()), mean.indices)
    total = gradient_of(table)
    for rows in (mean, total):
        step(rows.values * 1, rows.indices)
    for values in (tf.constant(total.values.numpy()), total.values + mean.values):
        with pytest.raises(ValueError, match="one kind of tape"):
            step(values, total.indices)
    assert_allclose(rows_of(table)[[0, 3]], ROWS[[0, 3]] - 3, atol=1e-6)


def test_a_shard_does_not_pass_for_the_whole_table(compiled, several_ranks):
    table, query = table_of("unfused"), tf.ones([1, 2])
    for call in [
        lambda: tf.matmul(query, table, transpose_b=True),
        lambda: query @ tf.transpose(table),
        lambda: tf.einsum("qd,vd->qv", query, tf.math.l2_normalize(table, 1)),
        lambda: tf.tensordot(query, table, [[1], [1]]),
        lambda: tf.matmul(query, tf.tanh(2 * table), transpose_b=True),
        lambda: tf.norm(table),
        lambda: tf.gather(table, [1]),
        lambda: table[1],
        lambda: (2 * table)[1],
        lambda: tf.gather_nd(table, [[1]]),
        lambda: tf.nn.embedding_lookup(tf.math.l2_normalize(table, 1), [1]),
        lambda: tf.math.top_k(tf.reduce_sum(table * query, 1)),
    ]:
        with pytest.raises(ValueError, match="only this rank's"):
            compiled(call)()
    own = ROWS[hvd.rank() :: hvd.size()]
    assert_allclose(tf.norm(table, axis=1), np.linalg.norm(own, axis=1), rtol=1e-6)
    assert_array_equal(compiled(lambda: (2 * table)[:, 1][None])(), [2 * own[:, 1]])
    with pytest.raises(ValueError, match="ids for positions"):
        getattr(table, "_value", table).scatter_nd_update([[1]], query)


def test_a_row_of_a_whole_table_can_be_assigned_by_index():
    table = table_of("unfused", placement="replicated")
    table[1].assign(tf.zeros(2))
    assert_array_equal(table[:2], [ROWS[0], [0, 0]])


def test_slots_and_averages_of_a_shard_are_not_saved_in_part(tmp_path, several_ranks):
    table, optimizer = table_of("unfused"), sok.OptimizerWrapper(keras.optimizers.Adam())
    optimizer.apply_gradients([(gradient_of(table), table)])
    slots = [v for v in optimizer.variables if len(v.shape) == 2]
    with pytest.raises(ValueError, match="use dump and load"):
        tf.train.Checkpoint(slots=slots).write(f"{tmp_path}/slots")
    with pytest.raises(ValueError, match="use_ema"):
        tf.train.ExponentialMovingAverage(0.9).apply([table])


def test_a_dynamic_table_does_not_give_a_new_optimizer_the_old_ones_state(folder):
    def step(table, optimizer):
        sok.OptimizerWrapper(optimizer).apply_gradients([(gradient_of(table), table)])

    plain, table = table_of("dynamic"), table_of("dynamic")
    first, second = (sok.OptimizerWrapper(keras.optimizers.Adam(0.1)) for _ in range(2))
    step(plain, keras.optimizers.SGD(1.0))
    step(plain, keras.optimizers.SGD(2.0))
    assert_allclose(rows_of(plain)[0], ROWS[0] - 3 * hvd.size(), atol=1e-5)
    step(table, first)
    for each in (plain, table):
        with pytest.raises(ValueError, match="an optimizer= of its own"):
            step(each, keras.optimizers.Adam())
    sok.dump(folder, [table], first)
    sok.load(folder, [table], second)
    step(table, second)
    assert_allclose(rows_of(table)[0], ROWS[0] - 0.2, atol=1e-5)


def test_shards_filled_from_one_seed_are_refused(compiled, several_ranks):
    table = sok.Variable(shape=(4 * hvd.size(), 2))
    table.assign(tf.ones(table.shape))
    assert_array_equal(sok.all2all_dense_embedding(table, [1]), [[1, 1]])
    compiled(lambda: table.assign(ROWS[:4]))()
    with pytest.raises(tf.errors.InvalidArgumentError, match="as from one seed"):
        sok.all2all_dense_embedding(table, [1])


def test_a_summing_optimizer_refuses_a_penalty_too():
    table, optimizer = table_of("unfused"), keras.optimizers.SGD()
    gradient = gradient_of(table, penalty=lambda: tf.nn.l2_loss(table))
    with pytest.raises(tf.errors.InvalidArgumentError, match="weight_decay"):
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum).apply_gradients([(gradient, table)])


def test_a_lookup_inside_tf_data_is_refused():
    table, ids = table_of("unfused"), tf.data.Dataset.range(2)

    def look_up(key):
        return sok.all2all_dense_embedding(table, key)

    traced = tf.function(look_up, autograph=False).get_concrete_function(ids.element_spec)
    for function in (look_up, lambda key: traced(key)):
        with pytest.raises(RuntimeError, match=r"inside tf\.data"):
            ids.map(tf.autograph.experimental.do_not_convert(function))


def test_a_table_that_has_ended_is_refused(monkeypatch):
    table = table_of("fused")
    traced = tf.function(lambda: gradient_of(table), autograph=False)
    traced()
    monkeypatch.setattr(table_ops, "_ended", weakref.WeakSet())
    table_ops._end_tables()  # A real shutdown() would end the job that the other tests share.
    for call in (traced, lambda: gradient_of(table)):
        with pytest.raises(RuntimeError, match="make it anew after init"):
            call()


def test_strings_have_the_engines_keys():
    words, table = ["", "a", "naïve", "x" * 40], sok.DynamicVariable(2)
    sok.assign(table, words, ROWS[:4])
    keys = tf.experimental.dlpack.from_dlpack(_native.sparse.keys_of(words))
    assert_array_equal(sok.all2all_dense_embedding(table, keys), ROWS[:4])
    pooled = sok.lookup_sparse(table, tf.ragged.constant([words[1:], []]), combiners="sum")
    assert_allclose(pooled, [ROWS[1:4].sum(0), [0, 0]], atol=1e-6)
    with pytest.raises(TypeError, match="strings need a dynamic table"):
        sok.all2all_dense_embedding(table_of("unfused"), words)


def test_dtype_and_key_type_are_heeded():
    table = table_of("dynamic", dtype=tf.bfloat16, key_type=tf.int32)
    keys, rows = sok.gather(table)
    assert keys.dtype == tf.int32
    assert_array_equal(rows, tf.cast(tf.cast(ROWS, tf.bfloat16), tf.float32))
    for dtype, message in [(tf.float16, "optimizer"), (tf.float64, "tables hold")]:
        with pytest.raises(ValueError, match=message):
            table_of("unfused", dtype=dtype)


def legacy():
    keras_2 = importlib.import_module("tf_keras") if hasattr(keras, "ops") else keras
    return keras_2.optimizers.legacy


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.AdamW(0.1, weight_decay=0.3),
        lambda: keras.optimizers.Ftrl(0.1, l1_regularization_strength=0.1, beta=0.2),
        lambda: keras.optimizers.SGD(0.1, momentum=0.9),
        lambda: keras.optimizers.SGD(0.1, momentum=0.5, nesterov=True),
        lambda: keras.optimizers.Adamax(0.1, beta_2=0.5),
        lambda: keras.optimizers.Adadelta(2.0, rho=0.8, epsilon=0.01),
        lambda: legacy().Adagrad(0.1, epsilon=0.01),
    ],
)
def test_a_dynamic_table_follows_more_optimizers(make):
    table, plain = table_of("dynamic"), tf.Variable(ROWS)
    optimizer, reference = sok.OptimizerWrapper(make()), make()
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(sok.all2all_dense_embedding(table, np.arange(8)) ** 2)
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        reference.apply_gradients([(2 * hvd.size() * plain, plain)])
    assert_allclose(rows_of(table), plain, atol=1e-5)


@pytest.mark.parametrize("kind", ["unfused", "dynamic"])
def test_a_delta_brings_an_export_up_to_date(kind, folder):
    table = table_of(kind, name="t")
    sok.dump(folder / "before", [table])
    sok.assign(table, np.array([2, 5]), ROWS[:2])
    sok.dump(folder / "after", [table])
    served, full, delta = (folder / f"{name}{hvd.rank()}" for name in ("served", "full", "delta"))
    export(folder / "before", "t", served)
    export(folder / "after", "t", full)
    export(folder / "after", "t", delta, since=served)
    assert served.read_bytes() != full.read_bytes()
    apply_deltas(served, delta)
    assert served.read_bytes() == full.read_bytes()
    with pytest.raises(ValueError, match="delta"):
        apply_deltas(served, delta)


def test_a_url_is_refused_and_the_home_folder_is_expanded(folder, monkeypatch):
    table = table_of("unfused")
    monkeypatch.setenv("HOME", str(folder))
    with pytest.raises(ValueError, match="URL"):
        sok.dump("gs://bucket/tables", [table])
    sok.dump("~/tables", [table])
    assert (folder / "tables").is_dir()


def test_updates_below_the_precision_of_bfloat16_add_up():
    table = sok.Variable(np.ones((1, 4096), np.float32), optimizer=sok.SGD(), dtype=tf.bfloat16)
    with tf.GradientTape() as tape:
        rows = sok.all2all_dense_embedding(table, tf.constant([0]))
    sok.SGD(2**-11 / hvd.size()).apply_gradients([(tape.gradient(rows, table), table)])
    assert_allclose(1 - np.mean(sok.gather(table)[1], dtype=np.float64), 2**-11, rtol=0.25)


def test_a_checkpoint_loads_into_tables_that_have_gained_one(folder):
    old, optimizer = table_of("unfused"), sok.OptimizerWrapper(keras.optimizers.Adagrad(0.0))
    optimizer.apply_gradients([(gradient_of(old), old)])
    sok.dump(folder, [old], optimizer)
    tables = [sok.Variable(shape=(8, 2), initializer=1.0, name=name) for name in ("new", None)]
    optimizer = sok.OptimizerWrapper(keras.optimizers.Adagrad())
    sok.load(folder, tables, optimizer)
    optimizer.apply_gradients([(gradient_of(table), table) for table in tables])
    assert_array_equal(list(map(rows_of, tables)), [np.ones((8, 2)), ROWS])
    with pytest.raises(ValueError, match="give the new table a name"):
        sok.load(folder, [table_of("unfused"), table_of("unfused")])


def test_some_of_the_unnamed_tables_do_not_get_the_others_rows(folder):
    sok.dump(folder, [sok.Variable(ROWS), second := sok.Variable(-ROWS)])
    with pytest.raises(ValueError, match="give each its saved name"):
        sok.load(folder, [second])
    sok.load(folder, [named := sok.Variable(ROWS, name="table1")])
    assert_array_equal(rows_of(named), -ROWS)


@pytest.mark.parametrize("kind", ["unfused", "dynamic"])
def test_a_legacy_optimizers_slots_hold_the_tables_state(kind):
    optimizer = legacy().Adamax(0.0, beta_1=0.5)
    table = table_of(kind)
    with tf.GradientTape() as tape:
        loss = 4 * tf.reduce_sum(sok.all2all_dense_embedding(table, np.arange(8))) / hvd.size()
    wrapper = sok.OptimizerWrapper(optimizer) if kind == "dynamic" else optimizer
    wrapper.apply_gradients([(tape.gradient(loss, table), table)])
    keys, rows = sok.export(table)
    for name, expected in ("m", 2), ("v", 4):
        slot = optimizer.get_slot(table, name)
        assert_allclose(sok.export(slot)[1] if kind == "dynamic" else slot, 0 * rows + expected)
    if kind == "dynamic":
        sok.assign(slot, [*keys.numpy(), 100 + hvd.rank()], tf.ones([len(keys) + 1, 2]))
        assert_array_equal(sok.export(slot)[1], np.ones_like(rows))
        assert_array_equal(sok.export(table)[1], rows)


def test_a_dynamic_variable_has_key_k_on_rank_k_mod_n():
    table, keys = sok.DynamicVariable(2, "1"), np.arange(-7, 8)
    sok.all2all_dense_embedding(table, keys)
    own = keys[keys % hvd.size() == hvd.rank()]
    assert_array_equal(sok.export(table)[0], own)
    assert_array_equal(tf.nn.embedding_lookup(table, own), np.ones((len(own), 2)))


def test_the_spellings_of_soks_scripts():
    sok.init(comm_tool="horovod", use_legacy_optimizer=True)
    assert ".".join(map(str, sok.tf_version)) in tf.__version__
    table = sok.DynamicVariable(
        dimension=1, initializer="13", var_type="hybrid", init_capacity=8, max_capacity=8,
        max_hbm_for_vectors=1, evict_strategy="kLfu",
    )  # fmt: skip
    optimizer = sok.SGD(lr=1 / hvd.size())
    for ids in ([[1, 2]], [[2, 5]]):
        before = datetime.datetime.now(datetime.timezone.utc)
        with tf.GradientTape() as tape:
            rows = sok.lookup_sparse(table, ids, combiners="sum", use_low_frequency_filter=True)
        optimizer.apply_gradients([(tape.gradient(rows, table), table)])
    [keys], [rows] = sok.incremental_model_dump([table], before)
    assert keys.tolist() == [2, 5]
    assert_allclose(rows, [[11], [12]])
    assert hvd.allreduce(tf.constant(table.size), op=hvd.Sum).numpy()[0] == 3


@pytest.mark.parametrize("saved_from", ["optimizer", "wrapper", "no wrapper"])
@pytest.mark.parametrize(("kind", "is_legacy"), [("unfused", True), ("dynamic", False)])
def test_a_wrapper_and_its_optimizer_count_their_own_steps(kind, is_legacy, saved_from, folder):
    def adam():
        return (legacy() if is_legacy else keras.optimizers).Adam(0.1, epsilon=0.1)

    def make(is_wrapped=True):
        optimizer = adam() if is_wrapped else hvd.DistributedOptimizer(adam(), op=hvd.Sum)
        wrapper = sok.OptimizerWrapper(optimizer) if is_wrapped else None
        return table_of(kind), tf.Variable(ROWS), optimizer, wrapper

    table, dense, optimizer, wrapper = make(saved_from != "no wrapper")
    expected, reference = tf.Variable(ROWS), adam()
    for step in range(3):
        if step == 1:
            optimizer.learning_rate = reference.learning_rate = 0.5
        if step == 2:
            sok.dump(folder, [table, dense], wrapper if saved_from == "wrapper" else optimizer)
            table, dense, optimizer, wrapper = make()
            sok.load(folder, [table, dense], wrapper if saved_from == "wrapper" else optimizer)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(sok.all2all_dense_embedding(table, np.arange(8)) ** 2) / hvd.size()
        pair = tape.gradient(loss, table), table
        if wrapper is None:
            optimizer.apply_gradients([pair, (2 * dense / hvd.size(), dense)])
        else:
            wrapper.apply_gradients([pair])
            optimizer.apply_gradients([(2 * dense, dense)])
        reference.apply_gradients([(2 * expected, expected)])
    assert_allclose([rows_of(table), dense], [expected, expected], atol=1e-5)


def test_a_wrapper_follows_later_settings():
    table, optimizer = table_of("dynamic"), keras.optimizers.SGD(1.0)
    wrapper = sok.OptimizerWrapper(optimizer)
    optimizer.momentum = 0.5
    for _ in range(2):
        wrapper.apply_gradients([(gradient_of(table), table)])
    assert_allclose(rows_of(table)[0], ROWS[0] - 2.5 * hvd.size(), atol=1e-5)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_wrapper_has_the_settings_that_a_config_lacks(is_legacy):
    package = legacy() if is_legacy else keras.optimizers
    schedules = importlib.import_module(package.SGD.__module__.split(".")[0]).optimizers.schedules

    class Constant(schedules.LearningRateSchedule):
        def __call__(self, step):
            return tf.constant(0.5)

    class Scaled(package.SGD):
        def __init__(self, factors=(1.0, 1.0), **options):
            super().__init__(**options)
            self._factors = factors

    table = table_of("unfused")
    wrapper = sok.OptimizerWrapper(Scaled((2.0, 3.0), learning_rate=Constant()))
    assert tuple(wrapper._factors) == (2.0, 3.0)
    wrapper.apply_gradients([(gradient_of(table), table)])
    assert_allclose(rows_of(table)[0], ROWS[0] - 0.5 * hvd.size(), atol=1e-5)


def test_a_wrapper_does_not_drop_state():
    table, optimizer = table_of("unfused"), keras.optimizers.Adam()
    sok.OptimizerWrapper(optimizer).apply_gradients([(gradient_of(table), table)])
    with pytest.raises(ValueError, match="call OptimizerWrapper once"):
        sok.OptimizerWrapper(optimizer).apply_gradients([(gradient_of(table), table)])
    optimizer.iterations.assign(1)
    with pytest.raises(ValueError, match="before the optimizer's first step or load"):
        sok.OptimizerWrapper(optimizer)


def test_soks_sgd_steps_any_variables(monkeypatch):
    if not hasattr(keras, "ops"):  # As SOK's init() does.
        monkeypatch.setattr(tf.keras, "optimizers", legacy())
    tables, optimizer = [table_of("unfused"), table_of("dynamic")], sok.SGD(1 / hvd.size())
    for chosen in (tables[:1], tables[1:], tables):
        optimizer.apply_gradients((gradient_of(table), table) for table in chosen)
    assert_allclose([rows_of(table)[0] for table in tables], [ROWS[0] - 2] * 2, atol=1e-6)


def test_sparse_read_and_evict_loses_no_row():
    table = table_of("dynamic", mode=f"localized:{hvd.size() - 1}")
    assert (table.target_gpu, table_of("unfused").target_gpu) == (hvd.size() - 1, -1)
    own = np.arange(8 if hvd.rank() == table.target_gpu else 0)
    rows, keys, evicted = sok.sparse_read_and_evict(table, own)
    assert_array_equal(rows, ROWS[own])
    assert (keys.shape, evicted.shape) == ([0], [0, 2])
    with pytest.raises(NotImplementedError, match="leave out max_capacity"):
        sok.sparse_read_and_evict(sok.DynamicVariable(2, max_capacity=8), own)


def test_a_session_is_refused_when_the_table_is_made():
    with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="not a Session"):
        sok.Variable(tf.ones([4, 2]))
