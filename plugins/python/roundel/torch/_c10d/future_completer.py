"""Completes futures in a thread, since whoever holds one may never wait for its operation."""

import atexit
import concurrent.futures
import queue
import threading
from collections.abc import Callable

Step = Callable[[], None]

_CALLBACK_WAIT_SECONDS = 1
_callback_threads = concurrent.futures.ThreadPoolExecutor(64, "roundel-callbacks")
_this_thread = threading.local()
# A daemon thread that is inside PyTorch when the interpreter ends aborts the process.
_before_exit = threading.Lock()
atexit.register(_before_exit.acquire)


def _run_callbacks(complete: Step) -> None:
    _this_thread.runs_callbacks = True
    complete()


def _run_in_order(complete: Step) -> None:
    """Returns early if a callback takes long, since it may be waiting for a later future."""
    try:
        callbacks = _callback_threads.submit(_run_callbacks, complete)
    except RuntimeError:  # The pool closes with the main thread, and other threads may go on.
        with _before_exit:
            _run_callbacks(complete)
    else:
        concurrent.futures.wait([callbacks], _CALLBACK_WAIT_SECONDS)


def _serve(jobs: "queue.SimpleQueue[tuple[Step, Step] | None]") -> None:
    while job := jobs.get():
        job[0]()
        _run_in_order(job[1])
        del job


class FutureCompleter:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Step, Step] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, wait: Step, complete: Step) -> None:
        """Runs `wait` and then `complete`, which calls the future's callbacks."""
        if getattr(_this_thread, "runs_callbacks", False):
            # A callback, such as PowerSGD's, has started an operation and will wait for it.
            wait()
            return complete()
        if self._thread is None:
            self._thread = threading.Thread(
                target=_serve, args=[self._jobs], name="roundel-futures", daemon=True
            )
            self._thread.start()
        return self._jobs.put((wait, complete))

    def __del__(self) -> None:
        self._jobs.put(None)
