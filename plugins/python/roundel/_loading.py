"""Loads the native library, and says what to do if the system cannot."""

import importlib
import re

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
