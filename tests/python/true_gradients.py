"""The gradients through collectives, from finite differences on all ranks' inputs in NumPy."""

import numpy as np

REDUCTIONS = {"Sum": np.sum, "Average": np.mean, "Min": np.min, "Max": np.max, "Product": np.prod}
CASES = [
    ("allgather", None),
    ("broadcast", None),
    *((kind, op) for kind in ("allreduce", "reducescatter") for op in REDUCTIONS),
]
SCALES = {"prescale_factor": -2.0, "postscale_factor": 3.0}
ROWS = 6


def _results(kind, op, inputs):
    size = len(inputs)
    if kind == "allgather":
        return [np.concatenate(inputs)] * size
    if kind == "broadcast":
        return [inputs[-1]] * size
    total = 3.0 * REDUCTIONS[op](-2.0 * inputs, axis=0)
    return np.array_split(total, size) if kind == "reducescatter" else [total] * size


def case(hvd, kind, op):
    """Gives the call, this rank's input, its loss's weights on the result, and its gradient."""
    random, rank = np.random.default_rng(0), hvd.rank()
    inputs = random.normal(size=(hvd.size(), ROWS))
    # A zero on one rank, and a tie of zeros between two.
    inputs[0, 0] = inputs[:2, 1] = 0
    weights = [random.normal(size=result.shape) for result in _results(kind, op, inputs)]

    def loss(inputs):
        return sum(map(np.dot, weights, _results(kind, op, inputs)))

    steps = np.zeros((ROWS, *inputs.shape))
    steps[range(ROWS), rank, range(ROWS)] = 1e-6
    gradient = [(loss(inputs + step) - loss(inputs - step)) / 2e-6 for step in steps]
    options = {"op": getattr(hvd, op), **SCALES} if op else {}
    if kind == "broadcast":
        options["root_rank"] = hvd.size() - 1

    def call(x):
        return getattr(hvd, kind)(x, **options)

    return call, inputs[rank].astype("f"), weights[rank].astype("f"), np.array(gradient)
