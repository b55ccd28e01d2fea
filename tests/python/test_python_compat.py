"""One test for each private API of Python that Roundel uses, to say which one a release broke."""

import subprocess
import sys
import textwrap

import pytest


def words_from(tmp_path, code):
    """Runs the code as a script, and returns what it has printed."""
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(code))
    return subprocess.check_output([sys.executable, "-u", script], text=True, timeout=60).split()


def test_threading_register_atexit(tmp_path):
    code = """
        import threading
        from roundel.common import _compat

        called = threading.Event()
        threading.Thread(target=lambda: print(called.wait(30))).start()
        _compat.before_threads_are_joined(called.set)
    """
    assert words_from(tmp_path, code) == ["True"]


@pytest.mark.parametrize(
    ("send", "order"),
    [
        pytest.param("send_to_workers", ["imported", "unpickled"], id="_config"),
        pytest.param("send_to_workers_first", ["unpickled", "imported"], id="get_preparation_data"),
    ],
)
def test_what_a_spawned_worker_is_sent(tmp_path, send, order):
    code = f"""
        import multiprocessing

        class Value:
            def __reduce__(self):
                return print, ("unpickled",)

        if __name__ == "__main__":
            from roundel.common import _compat

            _compat.{send}(Value())
            multiprocessing.get_context("spawn").Process().start()
        else:
            print("imported")
    """
    assert words_from(tmp_path, code) == order


def test_connect_to_new_process(tmp_path):
    code = """
        import contextlib, multiprocessing

        if __name__ == "__main__":
            from roundel.common import _compat

            _compat.around_fork_server_start(lambda: contextlib.nullcontext(print("entered")))
            multiprocessing.get_context("forkserver").Process().start()
    """
    assert words_from(tmp_path, code) == ["entered"]
