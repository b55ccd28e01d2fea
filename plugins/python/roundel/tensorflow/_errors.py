"""Converts the errors of the shared code to the types that TensorFlow's ops raise."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from roundel.common._mirroring.verification import DRIFTED
from roundel.common.exceptions import HorovodInternalError


class Disagreement(tf.errors.FailedPreconditionError, HorovodInternalError):
    pass


class LostPeer(tf.errors.UnknownError, HorovodInternalError):
    pass


@contextlib.contextmanager
def as_op_errors() -> Iterator[None]:
    try:
        yield
    except HorovodInternalError as error:
        if isinstance(error, tf.errors.OpError):
            raise
        kind = Disagreement if str(error).startswith(("Mismatched", DRIFTED)) else LostPeer
        raise kind(None, None, str(error)) from None
