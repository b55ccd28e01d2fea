"""Every private API that the shared layer uses. It imports no framework.

test_python_compat.py has a test for each of Python's, and ranks/test_compat.py for PyTorch's.
"""

import abc
import contextlib
import multiprocessing.forkserver
import multiprocessing.spawn
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Overrides(dict[str, str]):
    """Maps a framework's private methods to the names under which Roundel's classes define them.

    As a class decorator, it gives those methods their private names too, which costs no call. A
    subclass that overrides one of them again needs the decorator again.
    """

    def __call__(self, kind: type[T]) -> type[T]:
        for private, own in self.items():
            if own in vars(kind):
                setattr(kind, private, vars(kind)[own])
        return abc.update_abstractmethods(kind)


def before_threads_are_joined(call: Callable[[], None]) -> None:
    """Runs `call` at exit, before Python waits for the program's threads and children.

    Those may never end, and atexit's handlers run only after them. concurrent.futures uses the same
    hook. Nothing is registered if Python is exiting already.
    """
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(call)  # type: ignore[attr-defined]


def send_to_workers(value: object) -> None:
    """A spawned worker unpickles the value after it has imported the script again."""
    vars(multiprocessing.current_process())["_config"]["roundel"] = value


def send_to_workers_first(value: object) -> None:
    """A spawned worker unpickles the value before it imports the script, or has its `sys.path`."""
    get_data = multiprocessing.spawn.get_preparation_data
    vars(multiprocessing.spawn)["get_preparation_data"] = lambda name: (
        get_data(name) | {"roundel": value}
    )


def around_fork_server_start(
    context: Callable[[], contextlib.AbstractContextManager[None]],
) -> None:
    """Enters `context` around each request for a worker, which may start the fork server."""
    connect = multiprocessing.forkserver.connect_to_new_process

    def connect_within(descriptors: list[int]) -> tuple[int, int]:
        with context():
            return connect(descriptors)

    vars(multiprocessing.forkserver)["connect_to_new_process"] = connect_within


def after_data_loaders_signal_handlers(call: Callable[[], None]) -> None:
    """Runs `call` after a PyTorch DataLoader worker has set its own signal handlers.

    Programs of other frameworks use that DataLoader too.
    """
    handling = sys.modules.get("torch.utils.data._utils.signal_handling")
    name = "_set_worker_signal_handlers"
    if set_handlers := getattr(handling, name, None):

        def set_and_call() -> None:
            set_handlers()
            call()

        setattr(handling, name, set_and_call)
