"""Parameters are compared once more when the job ends."""

import re

import pytest

import jobs

PROGRAM = """
import gc, sys, torch, roundel.torch as hvd
hvd.init()

def train(name, during=lambda weight: None, after=lambda model: None):
    model = torch.nn.Embedding(1000, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(name))
    hvd.mirror(model, optimizer)
    for step in range(7):
        if step == 5 and hvd.rank() == 1:
            during(model.weight.data)
        optimizer.step()
    if hvd.rank() == 0:
        after(model)
    return optimizer

kept = [
    train("rounded", during=lambda weight: weight.view(torch.int32).add_(1)),
    train("loaded", after=lambda m: m.load_state_dict({"weight": torch.ones(1000, 16)})),
    train("swapped", after=lambda m: m.weight.data.mul_(2)),
    train("padded", after=lambda m: m.weight.data[0].zero_()),
    train("cast", after=lambda m: m.half()),
]
if sys.argv[1] == "drift":
    kept.append(train("kept", during=lambda weight: weight[137, 3].add_(0.1)))
    train("dropped", during=lambda weight: weight[137, 3].add_(0.1))
    gc.collect()
    hvd.shutdown()
"""


@pytest.mark.parametrize("way", ["drift", "none"])
def test_drift_after_the_last_check_fails_the_job_and_nothing_else_does(way):
    status, output = jobs.run(*jobs.python(2, PROGRAM), way)
    assert status == (way == "drift"), output
    if way == "drift":
        last = output.splitlines()[-1]
        assert "HorovodInternalError: Mirrored variables have drifted apart by the end" in last
        assert last.count("ranks [1] differ from ranks [0]") == 2
        assert "'kept.weight'" in last
        assert "'dropped.weight'" in last


def test_the_check_follows_parameters_that_change_after_the_last_interval():
    code = """
        import torch, roundel.torch as hvd
        hvd.init()
        own = hvd.rank()

        def train(name, during=lambda model, optimizer: None):
            model = torch.nn.Linear(4, 4)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(name))
            hvd.mirror(model, optimizer)
            for step in range(7):
                if step == 5:
                    during(model, optimizer)
                optimizer.step()
            return optimizer

        def rebind(model, _):
            model.bias.data = model.bias.data + own

        def add(_, optimizer):
            optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(3) * own)]})

        kept = [
            train("filtered"),
            train("diverged", lambda model, _: model.bias.data.fill_(torch.nan)),
            train("rebound", rebind),
            train("added", add),
            train("nan", lambda model, _: own and model.bias.data.fill_(torch.nan)),
        ]
        if own == 0:
            del kept[0].param_groups[0]["params"][0]
    """
    status, output = jobs.run(*jobs.python(2, code))
    assert status == 1, output
    last = output.splitlines()[-1]
    assert re.findall(r"'([#\w.]+)': ranks", last) == ["rebound.bias", "#2", "nan.bias"]
    assert "more" not in last


def test_parameters_pair_rightly_if_one_rank_has_collected_a_replicated_table():
    code = """
        import gc, torch, roundel.torch as hvd
        from roundel.torch import sparse
        hvd.init()

        def train(name, drift):
            table = sparse.ShardedEmbedding(1000, 16, placement="replicated")
            model = torch.nn.Sequential(table, torch.nn.Linear(16, 3))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(name))
            hvd.mirror(model, optimizer)
            for step in range(7):
                if step == 5 and hvd.rank() == 1:
                    table.weight.data[137, 3] += drift
                optimizer.step()
            cycle = [model, optimizer]
            cycle.append(cycle)
            return cycle

        kept = [train("same", 0), train("drifted", 0.1)]
        if hvd.rank() == 1:
            del kept
            gc.collect()
    """
    status, output = jobs.run(*jobs.python(2, code))
    assert status == 1, output
    last = output.splitlines()[-1]
    assert re.findall(r"'([\w.]+)': ranks", last) == ["drifted.0.weight"]


@pytest.mark.parametrize(("drift", "end"), [(0, ""), (1, ""), (1, "MPI.Finalize()")])
def test_the_check_runs_if_mpi4py_has_started_mpi(drift, end):
    code = f"""
        from mpi4py import MPI
        import numpy as np
        from roundel import _native
        from roundel.common._lifecycle import before_shutdown
        init()
        own = rank()
        values = lambda: [("key", "weight", np.full(3, 1.0 + {drift} * own).__dlpack__())]
        before_shutdown(lambda: _native.keep_for_exit("model", own, values()))
        barrier()
        {end}
    """
    status, output = jobs.run(*jobs.bare(2, code))
    assert status == drift, output
    assert ("'weight': ranks [1] differ" in ["", *output.splitlines()][-1]) == drift


def test_jax_parameters_that_a_join_has_left_behind_fail_the_job():
    code = """
        import optax, roundel.jax as hvd
        hvd.init()
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.1))
        for _ in range(hvd.rank()):
            optimizer.update(1.0, optimizer.init(1.0), 1.0)
        hvd.join()
    """
    status, output = jobs.run(*jobs.python(2, code))
    assert status == 1
    assert "write params = hvd.join(params)" in output.splitlines()[-1]


OPTAX = """
import sys, jax, jax.numpy as jnp, optax, roundel.jax as hvd
from roundel.jax._primitives import counter
hvd.init()

def train(name, change=lambda weight: weight, steps=7, earlier=0, dtype=jnp.float32):
    optimizer = hvd.DistributedOptimizer(optax.adam(0.1))
    counter(optimizer.update._guard.number).value = earlier

    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(jnp.ones_like, params), state, params)
        return optax.apply_updates(params, updates), state

    params, step = {name: jnp.ones((100, 16), dtype)}, jax.jit(step, donate_argnums=(0, 1))
    state = optimizer.init(params)
    for index in range(steps):
        if index == 6 and hvd.rank() == 1:
            params[name] = change(params[name])
        params, state = step(params, state)
    return params

train("rounded", lambda weight: jnp.nextafter(weight, 9))
train("long", lambda weight: weight.at[:9].add(3e-5), earlier=10**7)
hvd.join(train("uneven", steps=2 * hvd.rank(), dtype=jnp.bfloat16))
if sys.argv[1] == "drift":
    hvd.join(train("joined", lambda weight: weight.at[37, 3].add(0.1)))
    train("last", lambda weight: weight.at[37, 3].add(0.1), earlier=10**7)
"""


@pytest.mark.matrix
@pytest.mark.parametrize("way", ["drift", "none"])
def test_drift_after_optaxs_last_check_fails_the_job_and_nothing_else_does(way):
    status, output = jobs.run(*jobs.python(2, OPTAX), way)
    assert status == (way == "drift"), output
    last = ["", *output.splitlines()][-1]
    assert last.count("ranks [1] differ from ranks [0]") == 2 * status, output
    assert ("joined" in last, "last" in last) == (bool(status), bool(status))
