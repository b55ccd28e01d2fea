"""Has one rank write a file that the script saves on all ranks.

Rank 0 writes, and then announces its path. Each other rank waits for that, so it can load the file
next, and writes only if its own path is another. Rank 0 does not wait, so it may also save alone.
"""

import collections
import contextlib
import functools
import inspect
import operator
import os
import pickle
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from roundel import _native
from roundel.common._lifecycle import before_shutdown
from roundel.common._ops import Request, submit
from roundel.common._types import Function
from roundel.common.exceptions import HorovodInternalError
from roundel.tensorflow._compat import Trackable, eager_mode, without_checkpoint_files
from roundel.tensorflow._dlpack import from_capsule, to_capsule
from roundel.tensorflow._errors import as_op_errors
from roundel.tensorflow._strategy.context import alone, is_alone, runs
from roundel.tensorflow._strategy.variables import read_totals
from roundel.tensorflow._types import Variable

_saves: collections.Counter[int] = collections.Counter()
"""The saves since the last run. They pair by this count, as rank 0 may have saved more often."""
_unanswered: list[int] = []


def variables_in(root: object) -> list[Variable]:
    """Returns the variables that saving it reads."""
    held = [root, getattr(root, "optimizer", None), *getattr(root, "metrics", ())]
    found = [v for each in held if hasattr(each, "get_config") for v in _listed(each)]
    if isinstance(root, Trackable):
        found += tf.train.TrackableView(root).descendants()
    return [each for each in found if hasattr(each, "assign")]


def _listed(holder: object) -> list[Variable]:
    if not getattr(holder, "built", True):
        return []
    variables = getattr(holder, "variables", ())
    return list(variables() if callable(variables) else variables)


def _announce(message: bytes) -> int:
    if runs.count not in _saves:
        _saves.clear()
    _saves[runs.count] += 1
    name = f"{_native.MESSAGE_PREFIX}of save {_saves[runs.count]} after run {runs.count}"
    with eager_mode():
        data = to_capsule(np.frombuffer(message, np.uint8))
    return submit(Request("allgather", name, ()), data, None, None, None)


@before_shutdown
def _await_others() -> None:
    """Waits until the other ranks have heard of each save, which would fail after a shutdown."""
    while _unanswered:
        with contextlib.suppress(HorovodInternalError):
            _native.synchronize(_unanswered.pop())


def _save_once(save: Callable[[], object], path: str, keeps_state: bool) -> object:
    if _native.rank() == 0:
        result = save()
        message = pickle.dumps((path, result if type(result) is str else None))
        with contextlib.suppress(HorovodInternalError):  # The other ranks may have exited.
            for handle in list(filter(_native.poll, _unanswered)):
                _unanswered.remove(handle)
                _native.synchronize(handle)
            _unanswered.append(_announce(message))
        return result
    with as_op_errors(), eager_mode():
        [message] = _native.synchronize(_announce(b""))
        written, result = pickle.loads(from_capsule(message).numpy().tobytes())
    if written != path:
        return save()
    if not keeps_state:
        return result
    with without_checkpoint_files():
        return save()


def saved_once(
    save: Function,
    path_of: Callable[[dict[str, object]], object],
    root_of: Callable[[object], object] = lambda first: first,
    keeps_state: bool = False,
) -> Function:
    """Wraps a function that saves its first argument.

    One that `keeps_state`, such as a count of its saves, runs on all ranks, without its files.
    """
    signature = inspect.signature(save)

    @functools.wraps(save)
    def saving(*args: object, **kwargs: object) -> object:
        if is_alone() or not _native.is_initialized() or _native.size() == 1:
            return save(*args, **kwargs)
        given = signature.bind(*args, **kwargs).arguments
        if hasattr(path := path_of(given), "write"):  # An open file is this rank's own.
            return save(*args, **kwargs)
        is_async = getattr(given.get("options"), "experimental_enable_async_checkpoint", False)
        if tf.inside_function() or is_async:
            raise NotImplementedError(
                "Roundel's MirroredStrategy cannot save inside a tf.function, or with "
                "experimental_enable_async_checkpoint: save between the steps"
            )
        try:
            read_totals(variables_in(root_of(next(iter(given.values())))))
        except tf.errors.OpError as error:
            raise HorovodInternalError(
                "saving needs the metrics or batch statistics of all ranks: save on all ranks, and "
                f"rank 0 alone writes the file. It failed: {error.message}"
            ) from None
        place = str(path) if "://" in str(path) else os.path.realpath(str(path))
        with alone():
            return _save_once(functools.partial(save, *args, **kwargs), place, keeps_state)

    return saving


def argument(name: str) -> Callable[[dict[str, object]], object]:
    return lambda given: given[name]


def _directory_of_manager(given: dict[str, tf.train.CheckpointManager]) -> object:
    return given["self"].directory


def hook_saving() -> None:
    checkpoint, manager, saver = (
        tf.train.Checkpoint,
        tf.train.CheckpointManager,
        tf.compat.v1.train.Saver,
    )
    checkpoint.save = saved_once(checkpoint.save, argument("file_prefix"), keeps_state=True)
    checkpoint.write = saved_once(checkpoint.write, argument("file_prefix"))
    manager.save = saved_once(
        manager.save, _directory_of_manager, operator.attrgetter("checkpoint"), keeps_state=True
    )
    saver.save = saved_once(saver.save, argument("save_path"))
    tf.saved_model.save = saved_once(tf.saved_model.save, argument("export_dir"))
