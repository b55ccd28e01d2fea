"""Creates tables, and finds them among variables."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np
import tensorflow as tf

from roundel import _native, sparse
from roundel.common._keras._compat import initializer_seed
from roundel.common._lifecycle import init as _init
from roundel.sparse._initializers import Initializer
from roundel.sparse._shard import plan_of
from roundel.tensorflow._dlpack import to_capsule
from roundel.tensorflow._ops.gpu import uses_gpu
from roundel.tensorflow._ops.table_ops import require_no_session
from roundel.tensorflow._tables.shard import TensorFlowShard, plain_of, shard_of
from roundel.tensorflow._types import Tensor
from roundel.tensorflow.sparse._keys import key_of
from roundel.tensorflow.sparse._variable import variable_for

if TYPE_CHECKING:
    import keras

TableInitializer: TypeAlias = Union[Initializer, "keras.Initializer", str, None]
"""One of Roundel's, a number, or one of Keras's as an object or by name."""


tf_version = [int(part) for part in re.findall(r"\d+", tf.__version__)[:3]]
"""TensorFlow's version, such as [2, 15, 0]."""

_EVICTIONS = {"kLru": "lru", "kEpochLru": "lru", "kLfu": "lfu", "kEpochLfu": "lfu"}
_GPU_STORE_OPTIONS = (
    "init_capacity", "max_hbm_for_vectors", "max_bucket_size", "max_load_factor", "block_size",
    "device_id", "io_by_cpu",
)  # fmt: skip


def init(*_: object, **__: object) -> None:
    """Starts the engine, unless it is running.

    Args:
        *_: Have no effect.
        **__: Have no effect. SOK has `comm_tool` and `use_legacy_optimizer`.
    """
    _init()


def table_of(variable: tf.Variable) -> TensorFlowShard:
    if (shard := shard_of(variable)) is None:
        raise TypeError(f"a sparse.Variable or DynamicVariable is needed, not {variable!r}")
    return shard


def _initializer(given: Any, rows: int | None, width: int) -> Any:
    """Replaces a Keras initializer, which draws a whole tensor, by Roundel's, which draws rows."""
    if given is None or (isinstance(given, str) and given == "random"):
        given = "uniform"
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            return float(given)
    if isinstance(given, str | dict | type):
        given = given() if isinstance(given, type) else tf.keras.initializers.get(given)
    if not hasattr(given, "get_config"):
        return given
    kind, settings = type(given).__name__, given.get_config()
    equivalents: dict[str, Callable[[], Initializer]] = {
        "RandomNormal": lambda: sparse.Normal(settings["mean"], settings["stddev"]),
        "TruncatedNormal": lambda: sparse.TruncatedNormal(settings["mean"], settings["stddev"]),
        "RandomUniform": lambda: sparse.Uniform(settings["minval"], settings["maxval"]),
        "Constant": lambda: settings["value"],
        "Zeros": lambda: 0.0,
        "Ones": lambda: 1.0,
    }
    if rows is not None and kind == "GlorotUniform":
        limit = math.sqrt(6 / (rows + width))
        return sparse.Uniform(-limit, limit)
    return equivalents.get(kind, lambda: given)()


def _placement(mode: str | None, placement: str | None) -> str:
    if placement is not None:
        if mode is not None:
            raise ValueError("give either mode or placement, not both")
        return placement
    if mode in (None, "distributed"):
        return "modulo"  # SOK's scripts read key k on rank k mod N.
    if not str(mode).startswith("localized:"):
        raise ValueError(f"mode must be 'distributed' or 'localized:R', not {mode!r}")
    return str(mode).replace("localized", "rank")


def _lies_on_gpu(variable: tf.Variable) -> bool:
    return bool(tf.DeviceSpec.from_string(plain_of(variable).device).device_type == "GPU")


def _create(
    rows: int | None,
    width: int,
    initializer: TableInitializer,
    mode: str | None,
    values: Any = None,
    *,
    dtype: tf.DType | str | None = None,
    trainable: bool = True,
    placement: str | None = None,
    padding_id: int | str | None = None,
    **options: Any,
) -> tf.Variable:
    require_no_session()
    options["dtype"] = "float32" if dtype is None else tf.as_dtype(dtype).name
    if options["dtype"] not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"tables hold float32, bfloat16 or float16, not {dtype!r}")
    if rows is None and isinstance(padding_id, str):
        padding_id = key_of(padding_id)
    if isinstance(seed := initializer_seed(initializer), int):
        options.setdefault("seed", seed)
    like: Initializer = _initializer(initializer, rows, width)
    with tf.init_scope(), tf.device("/device:CPU:0"):
        shard = TensorFlowShard(
            rows, width, like, placement=_placement(mode, placement), padding=padding_id, **options
        )
        own = None if values is None else tf.convert_to_tensor(values[shard.own_ids], tf.float32)
        if not shard.is_external:
            if own is not None:
                ids = tf.constant(list(range(len(values))[shard.own_ids]), tf.int64)
                shard.native.assign(_native.sparse.Rows(to_capsule(ids), to_capsule(own)))
            own = tf.zeros([1, width])
        elif own is None:
            own = tf.raw_ops.Empty(shape=[shard.native.local_size(), width], dtype=tf.float32)
            shard.native.initialize(tf.experimental.dlpack.to_dlpack(own))
    with tf.init_scope():
        # With NCCL the shard lies where any variable would, so a tf.device scope decides.
        may_use_gpu = shard.is_external and uses_gpu()
        with contextlib.nullcontext() if may_use_gpu else tf.device("/device:CPU:0"):
            variable = variable_for(shard, own, trainable)
    shard.is_on_gpu = shard.is_external and _lies_on_gpu(variable)
    return variable


def _retention(options: dict[str, Any], mode: str | None) -> dict[str, Any]:
    """Translates the options of SOK's hash store, whose capacity is that of one rank."""
    options = {key: value for key, value in options.items() if key not in _GPU_STORE_OPTIONS}
    for theirs, ours in ("max_capacity", "capacity"), ("evict_strategy", "eviction"):
        if theirs in options and ours in options:
            raise ValueError(f"give either {theirs} or {ours}, not both")
    if (most := options.pop("max_capacity", None)) is not None:
        is_spread = _placement(mode, options.get("placement")) in ("rows", "modulo", "auto")
        options["capacity"] = most * (_native.size() if is_spread else 1)
    if (strategy := options.pop("evict_strategy", None)) is not None:
        if strategy not in _EVICTIONS:
            raise ValueError(f"evict_strategy must be one of {list(_EVICTIONS)}, not {strategy!r}")
        options["eviction"] = _EVICTIONS[strategy]
    return options


def Variable(
    initial_value: Tensor | np.ndarray | None = None,
    *,
    shape: Sequence[int] | None = None,
    initializer: TableInitializer = None,
    mode: str | None = None,
    **options: Any,
) -> tf.Variable:
    """Creates a static table, which has a fixed number of rows. All ranks must call it.

    Args:
        initial_value: All rows of the table. Give either this, or `shape` and `initializer`.
        shape: The number of rows, and their width.
        initializer: A number, `Normal`, `TruncatedNormal`, `Uniform`, or Keras's equivalent.
        mode: "distributed" (the default), or "localized:R" to keep all rows on rank R.
        **options: `name`, `placement`, `seed`, `optimizer`, `padding_id`, `trainable` and `dtype`;
            see docs/embeddings.md.

    Returns:
        The table's variable. Without a fused `optimizer` it holds this rank's rows. Those lie on
        the GPU if this rank uses NCCL, unless the call is in a `tf.device("CPU")` scope.

    Raises:
        ValueError: An argument is invalid.
    """
    if initial_value is not None:
        if initializer is not None:
            raise ValueError("give either initial_value or initializer, not both")
        if not hasattr(initial_value, "shape"):
            initial_value = tf.constant(initial_value, tf.float32)
        shape, initializer = initial_value.shape, 0.0
    if shape is None or len(shape) != 2:
        raise ValueError(
            f"a table needs an initial_value or a shape of rows and columns, not {shape}"
        )
    return _create(shape[0], shape[1], initializer, mode, initial_value, **options)


def DynamicVariable(
    dimension: int,
    initializer: TableInitializer = None,
    var_type: object = None,
    name: str | None = None,
    constraint: None = None,
    trainable: bool = True,
    key_type: tf.DType | str | None = None,
    dtype: tf.DType | str | None = None,
    mode: str | None = None,
    **options: Any,
) -> tf.Variable:
    """Creates a dynamic table, which takes any key and grows. All ranks must call it.

    Args:
        dimension: The width of a row.
        initializer: A number, `Normal`, `TruncatedNormal`, `Uniform`, or Keras's equivalent.
        var_type: "hbm" or "hybrid". The rows are in host memory with either.
        name: Names the table in errors and checkpoints.
        constraint: Must be None.
        trainable: Whether optimizers update it.
        key_type: int32 or int64, in which `export` and `gather` give the keys, or string, for
            which they give int64 hashes. Lookups take any of the three.
        dtype: How rows are stored: float32, bfloat16 or float16. Lookups give float32.
        mode: "distributed" (the default), or "localized:R" to keep all rows on rank R.
        **options: Those of `Variable`, and `admit_after`, `capacity`, `eviction` and
            `expire_after`, or SOK's `max_capacity` and `evict_strategy`; see docs/embeddings.md.

    Returns:
        A variable that stands for the table.

    Raises:
        ValueError: An argument is invalid.
    """
    if constraint is not None:
        raise ValueError("a table cannot have a constraint")
    keys = tf.as_dtype(key_type or tf.int64)
    if keys not in (tf.int32, tf.int64, tf.string):
        raise ValueError(f"key_type must be int32, int64 or string, not {key_type!r}")
    if var_type not in (None, "hbm", "hybrid"):
        raise ValueError(f"var_type must be 'hbm' or 'hybrid', not {var_type!r}")
    if not _native.is_initialized():  # SOK needs no init() for these.
        _init()
    options = _retention(options, mode)
    variable = _create(
        None, dimension, initializer, mode, name=name, trainable=trainable, dtype=dtype, **options
    )
    table_of(variable).key_type = tf.int32 if keys == tf.int32 else tf.int64
    return variable


def filter_variables(
    variables: Iterable[tf.Variable],
) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """Separates tables from other variables.

    Args:
        variables: Any variables.

    Returns:
        The tables, and the others.
    """
    variables = list(variables)
    return (
        [variable for variable in variables if shard_of(variable) is not None],
        [variable for variable in variables if shard_of(variable) is None],
    )


def plan(variables: Iterable[tf.Variable]) -> str:
    """Describes where tables are placed, and estimates each rank's memory and traffic.

    Args:
        variables: The tables. Other variables are ignored.

    Returns:
        Lines of text.
    """
    return plan_of(list(map(table_of, filter_variables(variables)[0])))
