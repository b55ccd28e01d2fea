"""Each adapter under the launchers that are not MPI's. ci/test-ray and ci/test-slurm add two."""

import sys

import pytest

import jobs
from jobs import WITH_TENSORFLOW

SCRIPT = jobs.ROOT / "tests/python/each_adapter.py"
PYTHONS = {
    "torch": sys.executable,
    "tensorflow": WITH_TENSORFLOW,
    "keras": WITH_TENSORFLOW,
    "jax": sys.executable,
}
pytestmark = [pytest.mark.matrix, pytest.mark.parametrize("adapter", PYTHONS)]


def require_training(adapter, *command, **environment):
    output = jobs.succeed(*command, KERAS_BACKEND="tensorflow", **environment)
    assert output.count(f"{adapter} has trained") == 2


def test_torchrun(adapter):
    require_training(adapter, *jobs.torchrun(2, "--no-python"), PYTHONS[adapter], SCRIPT, adapter)


def test_four_variables(adapter):
    both = ["sh", "-ec", 'RANK=1 "$@" & RANK=0 "$@"; wait $!', "sh"]
    variables = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(jobs.free_port()),
    }
    require_training(adapter, *both, PYTHONS[adapter], SCRIPT, adapter, **variables)


def test_spawn(adapter):
    """The processes find TensorFlow behind PyTorch on their path, as each has an environment."""
    [packages] = (WITH_TENSORFLOW.parents[1] / "lib").glob("python*/site-packages")
    code = f"""if True:
        import sys, torch.multiprocessing, each_adapter
        sys.path.append({str(packages)!r})
        torch.multiprocessing.spawn(each_adapter.train_spawned, sys.argv[1:], 2)
    """
    command = [sys.executable, "-c", code, adapter, jobs.free_port()]
    require_training(adapter, *command, PYTHONPATH=str(SCRIPT.parent))
