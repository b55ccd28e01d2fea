"""Keeps collectives in the order of the program.

XLA may run independent calls in any order, and in a different one on each rank. But JAX chains the
calls that have an ordered effect with a token, through control flow and from one computation to the
next. `_compat` declares that effect.
"""

import contextlib
import logging
from collections.abc import Iterator

import jax

from roundel.common._lifecycle import before_shutdown
from roundel.common._plugins.xla_handlers import MARK
from roundel.common.exceptions import HorovodInternalError
from roundel.jax._compat import await_token


def is_staging() -> bool:
    """Whether calls are being traced for later, as under jit, and not run now."""
    return isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


@before_shutdown
def settle() -> None:
    """Waits for this thread's collectives. Logs a failure, which the program may never see."""
    try:
        await_token()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        logging.getLogger("roundel").error("roundel: a computation has failed: %s", error)


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Waits for the collectives inside, and raises their errors as the other adapters do."""
    try:
        yield
        await_token()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
            await_token()
        code, is_ours, message = str(error).partition(MARK)
        if not is_ours:
            raise
        if "INVALID_ARGUMENT" in code:
            raise ValueError(message) from None
        kind = MemoryError if "RESOURCE_EXHAUSTED" in code else HorovodInternalError
        raise kind(message) from None
