"""Wraps an operation of the engine as a torch.distributed `Work`."""

import math
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from roundel import _native
from roundel.torch._c10d.future_completer import FutureCompleter
from roundel.torch._compat import HANGS_ON_FREED_WORK, as_work
from roundel.torch._ops.cuda import side_stream, within

_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)

_MOST_UNWAITED = 256 if HANGS_ON_FREED_WORK else 0
_unwaited: dict[int, "Work"] = {}
"""Works that others have ended. Old PyTorch's C++ code hangs in the wait for one that is freed."""


class GroupTimeout(RuntimeError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"Timed out waiting {seconds:g} s for the other ranks of the group: see what they are "
            "doing, or give a longer timeout to init_process_group or new_group"
        )


class Queue(_native.WorkQueue):
    """Works that have not ended, oldest first. Each ends only after those before it."""

    def __init__(self, timeout: float | None, may_idle: bool = False) -> None:
        """A wait that takes more than `timeout` seconds fails its work.

        With `may_idle`, a pending future does not count as a blocked rank.
        """
        super().__init__()
        self.timeout, self.may_idle = timeout, may_idle
        self.completer, self.lock = FutureCompleter(), threading.Lock()
        self.last_gpu: torch.device | None = None


@as_work
class Work(dist.Work):
    # Most works set only these attributes. Slots save them the time to allocate a dictionary.
    __slots__ = ("__dict__", "_ended", "_handle", "_outputs", "_queue")

    _error: Exception | None = None
    _earlier_error: Exception | None = None
    _future: "torch.futures.Future[list[Tensor]] | None" = None
    _gpu: torch.device | None = None
    _done_on_gpu: torch.cuda.Event | None = None
    source: int | None = None
    """For a receive, the sender's rank in the group."""

    def __init__(self, handle: int, outputs: list[Tensor], queue: Queue) -> None:
        dist.Work.__init__(self)
        self._handle, self._outputs, self._queue = handle, outputs, queue
        self._ended = False
        if outputs and outputs[0].is_cuda:
            self._gpu = queue.last_gpu = outputs[0].device
        queue.add(handle, self)

    def giving(self, outputs: list[Tensor]) -> "Work":
        """Sets what `result()` returns."""
        self._outputs = outputs
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended and self._queue.try_end(self._handle):
            self._ended = True
            return True
        if timeout and not self.ends_within(timeout.total_seconds()):
            raise RuntimeError(f"Timed out waiting {timeout.total_seconds():g} s for the operation")
        while earlier := self._queue.oldest_before(self._handle):
            earlier._end_for_caller()
            self._earlier_error = self._earlier_error or earlier._error
        self._end_for_caller()
        _unwaited.pop(self._handle, None)
        # A barrier raises the errors of earlier works, since it says that those have succeeded.
        if error := self._error or (None if self._outputs else self._earlier_error):
            raise error
        return True

    def is_completed(self) -> bool:
        while not self._ended:
            work = self._queue.oldest_before(self._handle) or self
            if self._queue.lock.locked() or not _native.poll(work._handle):
                return False
            work._end()
        return self._done_on_gpu is None or bool(self._done_on_gpu.query())

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def source_rank(self) -> int:
        if self.source is None:
            raise RuntimeError("only a receive has a source")
        return self.source

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        if self._future is None:
            ended: torch.futures.Future[None] = torch.futures.Future(
                devices=None if self._gpu is None else [self._gpu]
            )
            # Only a callback can fail a future so that PyTorch's C++ code sees it.
            self._future = ended.then(lambda _: self.result())
            self._queue.completer.add(self._await, lambda: self._complete(ended))
        return self._future

    def get_future_result(self) -> "torch.futures.Future[int]":
        """The future's value is that of a `WorkResult`."""

        def outcome(_: object) -> int:
            if self._error is None:
                return _SUCCESS
            return _TIMEOUT if isinstance(self._error, GroupTimeout) else _COMM_ERROR

        return self.get_future().then(outcome)

    def _end_for_caller(self) -> None:
        if self._gpu is None:
            return self._end()
        self._end(torch.cuda.current_stream(self._gpu))
        if self._done_on_gpu is not None:
            torch.cuda.current_stream(self._gpu).wait_event(self._done_on_gpu)
        return None

    def _complete(self, future: "torch.futures.Future[None]") -> None:
        self._select_gpu()
        future.set_result(None)

    def _select_gpu(self) -> None:
        """Makes this work's GPU current. A new thread would otherwise create a context on GPU 0."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def _await(self) -> None:
        self._select_gpu()
        if self._queue.may_idle:
            self.ends_within(self._queue.timeout or math.inf)
        while earlier := self._queue.oldest_before(self._handle):
            earlier._select_gpu()
            earlier._end()
        self._end()

    def ends_within(self, seconds: float) -> bool:
        start = time.monotonic()
        handles = self._queue.handles_up_to(self._handle)
        while not all(map(_native.poll, handles)):
            waited = time.monotonic() - start
            if waited > seconds:
                return False
            time.sleep(min(waited / 8, 0.01))
        return True

    def _end(self, stream: torch.cuda.Stream | None = None) -> None:
        if self._ended:  # Another thread may hold the lock for long, for a later work.
            return
        with self._queue.lock:
            if self._ended:
                return
            try:
                timeout = self._queue.timeout
                if timeout is not None and not _native.wait_for(self._handle, timeout):
                    raise GroupTimeout(timeout)
                if self._gpu is None:
                    _native.synchronize(self._handle)
                else:
                    # Outside wait(), the thread's current stream may be unrelated, so use another.
                    self._end_in(stream or side_stream(self._gpu))
            except Exception as error:
                self._error = error
            self._ended = True
            self._queue.remove(self._handle)
        if _MOST_UNWAITED:
            _unwaited[self._handle] = self
            for handle in list(_unwaited)[:-_MOST_UNWAITED]:
                _unwaited.pop(handle, None)

    def _end_in(self, stream: torch.cuda.Stream) -> None:
        with within(stream):
            _native.synchronize(self._handle)
        self._done_on_gpu = stream.record_event()
