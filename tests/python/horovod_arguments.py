"""Compares a signature with Horovod's."""

import inspect

# Each is the same wherever the argument has a default.
DEFAULTS = {
    **dict.fromkeys(["prescale_factor", "postscale_factor", "gradient_predivide_factor"], 1),
    **dict.fromkeys(["root_rank", "num_groups", "process_set_id", "start_epoch", "verbose"], 0),
    **dict.fromkeys(
        ["sparse_as_dense", "average_aggregated_gradients", "ignore_name_scope"], False
    ),
    **dict.fromkeys(["inplace", "mark_cycles", "save_weights_only", "legacy_opts"], False),
    **dict.fromkeys(["scale_local_gradients", "momentum_correction", "staircase"], True),
    **dict.fromkeys(["affine", "track_running_stats"], True),
    **dict.fromkeys(["name", "splits", "groups", "end_epoch", "steps_per_epoch"], None),
    "backward_passes_per_step": 1,
    "warmup_epochs": 5,
    "monitor": "val_loss",
    "mode": "auto",
    "save_freq": "epoch",
    "eps": 1e-5,
    "momentum": 0.1,
}


def assert_starts_with(function, arguments):
    parameters = list(inspect.signature(function).parameters.values())[: len(arguments.split())]
    assert [parameter.name for parameter in parameters] == arguments.split(), function
    for parameter in parameters:
        if parameter.name in DEFAULTS and parameter.default is not parameter.empty:
            assert parameter.default == DEFAULTS[parameter.name], (function, parameter)
