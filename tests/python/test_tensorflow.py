"""Runs the suites in ranks_tensorflow/ and ranks_keras/ as jobs, and the examples."""

import os
import re
import sys

import pytest

import jobs
from jobs import WITH_TENSORFLOW
from roundel.common._build import cuda_built

TENSORFLOW, KERAS = (jobs.ROOT / f"tests/python/ranks_{name}" for name in ("tensorflow", "keras"))
STRATEGY = jobs.ROOT / "tests/python/ranks_strategy"
RECIPES = TENSORFLOW / "test_from_mirrored_strategy.py"
TABLES = TENSORFLOW / "test_sharded_tables.py"
RECIPES_WITH_FIT = [
    f"{KERAS}/test_fit.py::test_{name}"
    for name in ("optimizer_options", "backward_passes_per_step", "logs_are_combined_exactly")
]
ON_TENSORFLOW = {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}
ON_TORCH = {**ON_TENSORFLOW, "KERAS_BACKEND": "torch"}


@pytest.mark.parametrize(
    ("ranks", "chosen"),
    [
        (2, [TENSORFLOW]),
        (2, [KERAS]),
        (2, [STRATEGY]),
        jobs.in_matrix(1, [STRATEGY]),
        jobs.in_matrix(3, [STRATEGY]),
        jobs.in_matrix(1, [RECIPES, "-m", "not slow"]),
        jobs.in_matrix(3, [RECIPES, "-m", "not slow"]),
        jobs.in_matrix(1, [RECIPES, TABLES, *RECIPES_WITH_FIT]),
        jobs.in_matrix(3, [TENSORFLOW, *RECIPES_WITH_FIT]),
        jobs.in_matrix(4, [f"{TABLES}::test_any_tables_train_as_in_one_process"]),
    ],
)
def test_with_keras_3(ranks, chosen):
    launcher = [jobs.ROUNDELRUN, "-np", ranks] if ranks > 1 else []
    jobs.run_suite(ranks, [*launcher, WITH_TENSORFLOW], chosen, **ON_TENSORFLOW)


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_hosts_table_suites_with_the_code_for_a_gpu(ranks):
    in_keras = [KERAS / f"test_{name}.py" for name in ("sharded_embedding", "tables_to_serving")]
    suite = [TABLES, TENSORFLOW / "test_tables_in_stock_code.py", *in_keras]
    python = [jobs.ROUNDELRUN, "-np", ranks, WITH_TENSORFLOW]
    jobs.run_suite(ranks, python, suite, TEST_GPU_TABLES="1", **ON_TENSORFLOW)


@pytest.fixture
def on_fake_gpus():
    if not cuda_built():
        pytest.skip("the CUDA Toolkit or NCCL is missing")
    built = jobs.ROOT / "build/release/tests/cpp"
    return ON_TENSORFLOW | {
        "ROUNDEL_CUDA_PLUGIN": str(built / "libstand_in.so"),
        "ROUNDEL_NCCL_LIBRARY": str(built / "libstand_in.so"),
        "ROUNDEL_DEVICE_BUFFER": "2M",
        "LD_LIBRARY_PATH": f"{built / 'fake_cuda'}:{os.environ.get('LD_LIBRARY_PATH', '')}",
    }


def test_on_fake_gpus(on_fake_gpus):
    suite = [jobs.ROOT / "tests/python/ranks_tensorflow_cuda"]
    jobs.run_suite(2, [jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW], suite, **on_fake_gpus)


SEES_ALL_GPUS = """
import sys, tensorflow as tf, roundel.tensorflow as hvd
hvd.init()
with tf.device(f"/GPU:{sys.argv[1 + hvd.rank()]}"):
    total = hvd.allreduce(tf.constant([1.0 + hvd.rank()]), op=hvd.Sum)
print(total.numpy(), "on", total.backing_device[-5:])
"""


@pytest.mark.matrix
def test_ranks_that_see_all_gpus_use_nccl_or_learn_the_remedy(on_fake_gpus):
    job = [jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW, "-c", SEES_ALL_GPUS]
    output = jobs.succeed(*job, 0, 1, **on_fake_gpus)
    assert all(f"[{rank}]<stdout>:[3.] on GPU:{rank}" in output for rank in (0, 1)), output
    status, output = jobs.run(*job, 0, 0, **on_fake_gpus)
    assert status != 0
    assert "use the same GPU" in output
    assert "tf.config.set_visible_devices" in output


@pytest.mark.matrix
@pytest.mark.parametrize("suite", [[TENSORFLOW, KERAS], [STRATEGY]])
def test_with_tf_keras(suite):
    python = [jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW]
    jobs.run_suite(2, python, suite, TF_USE_LEGACY_KERAS="1")


@pytest.mark.matrix
def test_keras_on_pytorch():
    jobs.run_suite(2, [jobs.ROUNDELRUN, "-np", 2, sys.executable], [KERAS], **ON_TORCH)


@pytest.mark.parametrize(
    ("example", "python", "settings"),
    [
        jobs.in_matrix("digits_tensorflow.py", WITH_TENSORFLOW, ON_TENSORFLOW),
        jobs.in_matrix("digits_keras.py", sys.executable, ON_TORCH),
    ],
)
def test_examples(example, python, settings):
    script = jobs.ROOT / "examples" / example
    output = jobs.succeed(jobs.ROUNDELRUN, "-np", 2, python, script, **settings)
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", output)[-1]) >= 96


def test_one_script_learns_alike_under_both_strategies():
    script = [WITH_TENSORFLOW, jobs.ROOT / "examples/digits_strategy.py"]
    ours = jobs.succeed(jobs.ROUNDELRUN, "-np", 2, *script, **ON_TENSORFLOW)
    theirs = jobs.succeed(*script, "--tensorflow", **ON_TENSORFLOW)
    losses = [float(re.search(r"epoch 3: loss ([\d.]+)", each)[1]) for each in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], abs=0.002)
    assert float(re.search(r"held-out accuracy ([\d.]+)%", ours)[1]) >= 96


@pytest.mark.parametrize(
    ("example", "python", "rank_counts"),
    [
        ("movielens.py", sys.executable, [2]),
        jobs.in_matrix("movielens.py", sys.executable, [1, 2, 3]),
        jobs.in_matrix("movielens_keras.py", WITH_TENSORFLOW, [1, 2, 3]),
    ],
)
def test_recommenders_learn_alike_on_any_ranks(example, python, rank_counts):
    script = jobs.ROOT / "examples" / example
    outputs = [
        jobs.succeed(jobs.ROUNDELRUN, "-np", n, python, script, **ON_TENSORFLOW)
        for n in rank_counts
    ]
    errors = [float(re.findall(r"held-out ratings: ([\d.]+)", output)[-1]) for output in outputs]
    assert max(errors) <= min(0.90, min(errors) + 0.002)


@pytest.mark.matrix
def test_tensorflows_tables_load_in_pytorch(tmp_path):
    saving = """
import sys, roundel.tensorflow.sparse as sok
sok.init()
sok.dump(sys.argv[1], [sok.Variable([[1.0], [2.0]], name="items")])
"""
    loading = """
import sys, roundel.torch as hvd
from roundel.torch import sparse
hvd.init()
table = sparse.ShardedEmbedding(2, 1, name="items")
sparse.load(sys.argv[1], table)
assert table.gather()[1].tolist() == [[1], [2]]
"""
    jobs.succeed(WITH_TENSORFLOW, "-c", saving, tmp_path)
    jobs.succeed(sys.executable, "-c", loading, tmp_path)


def test_horovods_imports():
    code = """
import horovod.keras, horovod.tensorflow as hvd, horovod.tensorflow.keras.callbacks
import roundel.keras, roundel.tensorflow.keras
assert hvd.init is roundel.tensorflow.init and horovod.keras.init is roundel.keras.init
assert hvd.keras.DistributedOptimizer is roundel.tensorflow.keras.DistributedOptimizer
assert hvd.keras.callbacks.__name__ == "roundel.tensorflow.keras.callbacks"
hvd.init()
assert hvd.allreduce(1, op=hvd.Sum) == 2
"""
    launcher = [jobs.ROUNDELRUN, "-np", 2, "--as-horovod"]
    jobs.succeed(*launcher, WITH_TENSORFLOW, "-c", code, **ON_TENSORFLOW)


def test_a_lost_peer_is_an_exception_under_jit_compile():
    code = """
import sys, tensorflow as tf, roundel.tensorflow as hvd
hvd.init()
if hvd.rank() == 1:
    sys.exit()
try:
    tf.function(lambda x: hvd.allreduce(x, name="loss"), jit_compile=True)(tf.ones(1))
except tf.errors.UnknownError as error:
    print("caught", error)
"""
    output = jobs.run(jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW, "-c", code)[1]
    assert re.search(r"caught .*roundel: .*(rank 1.*'loss'|'loss'.*rank 1)", output), output


@pytest.mark.matrix
def test_ranks_that_use_different_unnamed_results_are_refused():
    code = """
import tensorflow as tf, roundel.tensorflow as hvd
def f(a, b):
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        totals = hvd.allreduce(a), hvd.allreduce(b)
        loss = 2 * totals[0] if hvd.rank() == 0 else 10 * totals[1]
    return tape.gradient(loss, [a, b], unconnected_gradients="zero")
for way in (f, tf.function(f), tf.function(f, jit_compile=True)):
    hvd.init()
    try:
        print("gradients are", way(tf.ones([]), tf.ones([])))
    except Exception as error:
        print("refused:", *str(error).split())
    hvd.shutdown()
"""
    launcher = [jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW]
    output = jobs.succeed(*launcher, "-c", code, ROUNDEL_DEADLOCK_TIMEOUT_SECONDS="1")
    assert "gradients are" not in output
    assert len(re.findall("refused: .*unnamed call", output)) == 2 * 3, output


AT_EXIT = """
import sys, tensorflow as tf, roundel.tensorflow as hvd
def main(folder):
    hvd.init()
    weights = [tf.Variable([1.0, 2.0], name=f"w{i}") for i in range(5)]
    optimizer = tf.keras.optimizers.SGD(0.1)
    saved = tf.train.Checkpoint(w=weights[0]).write(f"{folder}/{hvd.rank()}")
    @tf.function
    def step(own):
        with tf.GradientTape() as tape:
            loss = tf.add_n(weights)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, weights)
        optimizer.apply_gradients(zip([*gradients[:4], gradients[4] + own], weights))
    for own in (0.0, 0.0, hvd.rank() * float(sys.argv[2])):
        step(tf.constant(own))
    if hvd.rank() == 0:
        tf.train.Checkpoint(w=weights[0]).read(saved)
        weights[1].assign([0, 0])
        tf.function(lambda v: v.assign_add([1, 1]))(weights[2])
        weights[3][0].assign(7)
main(sys.argv[1])
"""


@pytest.mark.parametrize("drift", [jobs.in_matrix(0), 1])
def test_the_exit_compares_what_nothing_has_written_since_the_last_step(tmp_path, drift):
    launcher = [jobs.ROUNDELRUN, "-np", 2, WITH_TENSORFLOW]
    status, output = jobs.run(*launcher, "-c", AT_EXIT, tmp_path, drift, **ON_TENSORFLOW)
    assert (status != 0, set(re.findall(r"w\d:0", output))) == (drift, {"w4:0"} if drift else set())
