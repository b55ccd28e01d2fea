"""Makes mpi4py load the same MPI as Roundel, whichever of them starts it."""

import contextlib
import multiprocessing
import os
import sys

from roundel import _native
from roundel.common.exceptions import HorovodInternalError


class _BeforeImport:
    """An import hook that configures mpi4py just before `mpi4py.MPI` loads. It finds no module.

    This is not done earlier, since the launcher decides which MPI to use.
    """

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "mpi4py.MPI":
            with contextlib.suppress(HorovodInternalError):
                # If Roundel finds no MPI, mpi4py may still find one.
                os.environ.setdefault("MPI4PY_LIBMPI", str(_native.mpi_for_mpi4py()))
            if _native.parent_place():  # MPI_Init would kill a rank's child.
                vars(sys.modules["mpi4py"])["rc"].initialize = False
            elif multiprocessing.current_process().name == "MainProcess":
                _native.reconnect_for_mpi4py()


def install() -> None:
    sys.meta_path.insert(0, _BeforeImport())
