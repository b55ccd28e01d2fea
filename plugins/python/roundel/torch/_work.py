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
from roundel.torch._cuda import side_stream, within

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
        self._card = next((output.device for output in outputs if output.is_cuda), None)
        self._done_on_card: Any = None
        if len(_unfinished) >= _MOST_KEPT:  # Some callers never wait.
            for oldest in list(itertools.islice(_unfinished, 2)):
                oldest.is_completed()
        _unfinished[self] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._ends_within(timeout.total_seconds()):
            raise TimeoutError(f"the operation did not end within {timeout}")
        self._end(torch.cuda.current_stream(self._card) if self._card else None)
        if self._error is not None:
            raise self._error
        if self._done_on_card is not None:
            torch.cuda.current_stream(self._card).wait_event(self._done_on_card)
        return True

    def is_completed(self) -> bool:
        if not self._lock.locked() and _native.poll(self._handle):
            self._end()
        return self._ended and (self._done_on_card is None or self._done_on_card.query())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        if self._future is None:
            ended: Any = torch.futures.Future(devices=None if self._card is None else [self._card])
            # Only a callback can fail a future so that PyTorch's C++ code sees it.
            self._future = ended.then(lambda _: self.result())
            self._completer.add(self._await, lambda: self._complete(ended))
        return self._future

    def _complete(self, future: Any) -> None:
        self._enter_card()
        future.set_result(None)

    def _enter_card(self) -> None:
        """A new thread is on card 0, where it would start a context in every rank."""
        if self._card is not None:
            torch.cuda.set_device(self._card)

    def _await(self) -> None:
        self._enter_card()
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

    def _end(self, stream: Any = None) -> None:
        with self._lock:
            if self._ended:
                return
            # Other than in wait(), the thread's stream may have nothing to do with this work.
            if stream is None and self._card is not None:
                stream = side_stream(self._card)
            try:
                with within(stream):
                    _native.synchronize(self._handle)
                self._done_on_card = stream and stream.record_event()
            except Exception as error:
                self._error = error
            self._ended = True
        _unfinished.pop(self, None)
