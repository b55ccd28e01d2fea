"""An operation of the engine's, as torch.distributed expects it."""

import itertools
import math
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native
from roundel.torch._completer import Completer

# PyTorch's C++ code does not keep the Python half of a work alive. This is ordered by age.
_unfinished: dict["Work", None] = {}
_MOST_KEPT = 256


class Work(dist.Work):
    def __init__(
        self, handle: int, outputs: list[Tensor], completer: Completer, may_idle: bool = False
    ) -> None:
        """With `may_idle`, a pending future does not make the rank count as blocked."""
        super().__init__()
        self._handle, self._outputs, self._completer = handle, outputs, completer
        self._may_idle = may_idle
        self._lock = threading.Lock()
        self._ended = False
        self._error: Exception | None = None
        self._future: Any = None
        if len(_unfinished) >= _MOST_KEPT:  # Some callers never wait.
            for oldest in list(itertools.islice(_unfinished, 2)):
                oldest.is_completed()
        _unfinished[self] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise TimeoutError(f"the operation did not end within {timeout}")
        self._end()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._lock.locked() and _native.poll(self._handle):
            self._end()
        return self._ended

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            ended: Any = torch.futures.Future()
            # Only a callback can fail a future so that PyTorch's C++ code sees it.
            self._future = ended.then(lambda _: self.result())
            self._completer.add(self._await, lambda: ended.set_result(None))
        return self._future

    def _await(self) -> None:
        if self._may_idle:
            self._ends_within(math.inf)
        self._end()

    def _ends_within(self, seconds: float) -> bool:
        start = time.monotonic()
        while not _native.poll(self._handle):
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(waited / 8, 0.01))
        return True

    def _end(self) -> None:
        with self._lock:
            if self._ended:
                return
            try:
                _native.synchronize(self._handle)
            except Exception as error:
                self._error = error
            self._ended = True
        _unfinished.pop(self, None)
