"""Loads the native library, and says what to do if the system cannot."""

import importlib
import re
import signal
import threading

_ABOUT_MPI = re.compile(r"libmpi|undefined symbol: (?:P?MPI[RX]?|ompi)_")


def load_native() -> None:
    try:
        importlib.import_module("roundel._native")
    except ImportError as error:
        if not _ABOUT_MPI.search(str(error)):
            raise
        raise ImportError(
            f"Roundel cannot load the MPI that it was built with ({error}). Install that one, or "
            "add its folder to LD_LIBRARY_PATH. libmpi.so.40 is Open MPI's; for MPICH, use "
            "`apt install mpich` or `conda install -c conda-forge mpich`. "
            "For another MPI, build Roundel again: "
            "pip install --force-reinstall --no-cache-dir SOURCE"
        ) from None
    # Loading UCX installs a handler for SIGHUP. Child processes would then stop ignoring that
    # signal, even under nohup. So restore the setting that Python saw at start-up.
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
