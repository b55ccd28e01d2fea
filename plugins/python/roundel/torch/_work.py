"""An operation of the engine's, as torch.distributed expects it."""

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

_FEWEST_SWEPT = 256


class _Unfinished(set["Work"]):
    """PyTorch's C++ code does not keep the Python half of a work alive."""

    limit = _FEWEST_SWEPT

    def sweep(self) -> None:
        """Some callers never wait. A poll for each new work would keep a burst from fusing."""
        for work in list(self):
            work.is_completed()
        self.limit = max(2 * len(self), _FEWEST_SWEPT)


_unfinished = _Unfinished()


class Work(dist.Work):
    _ended = False
    _error: Exception | None = None
    _future: Any = None
    _card: torch.device | None = None
    _done_on_card: Any = None

    def __init__(
        self, handle: int, outputs: list[Tensor], completer: Completer, may_idle: bool = False
    ) -> None:
        """With `may_idle`, a pending future does not make the rank count as blocked."""
        super().__init__()
        self._handle, self._outputs, self._completer = handle, outputs, completer
        self._may_idle = may_idle
        self._lock = threading.Lock()
        for output in outputs:
            if output.is_cuda:
                self._card = output.device
                break
        if len(_unfinished) >= _unfinished.limit:
            _unfinished.sweep()
        _unfinished.add(self)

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
            try:
                if self._card is None:
                    _native.synchronize(self._handle)
                else:
                    # Other than in wait(), the thread's stream may have nothing to do with this.
                    self._end_in(stream or side_stream(self._card))
            except Exception as error:
                self._error = error
            self._ended = True
        _unfinished.discard(self)

    def _end_in(self, stream: Any) -> None:
        with within(stream):
            _native.synchronize(self._handle)
        self._done_on_card = stream.record_event()
