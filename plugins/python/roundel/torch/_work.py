"""An operation of the engine's, as torch.distributed expects it."""

import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native

# PyTorch's C++ code does not keep the Python half of a work alive.
_unfinished: set["Work"] = set()


class Completer:
    """Waits for works whose futures were asked for, since nobody else may."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, job: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._serve, args=[self._jobs], name="roundel-futures", daemon=True
            )
            self._thread.start()
        self._jobs.put(job)

    def __del__(self) -> None:
        self._jobs.put(None)

    @staticmethod
    def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        while job := jobs.get():
            job()
            del job


class Work(dist.Work):
    def __init__(self, handle: int, outputs: list[Tensor], completer: Completer) -> None:
        super().__init__()
        self._handle, self._outputs, self._completer = handle, outputs, completer
        self._lock = threading.Lock()
        self._ended = False
        self._error: Exception | None = None
        self._future: Any = None
        _unfinished.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise TimeoutError(f"the operation did not end within {timeout}")
        self._end()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if _native.poll(self._handle):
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
            self._completer.add(lambda: ended.set_result(None))
        return self._future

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
        _unfinished.discard(self)
