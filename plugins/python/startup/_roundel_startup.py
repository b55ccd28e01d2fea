"""Imports Roundel before mpi4py. roundel.pth loads this module, and only under roundelrun.

mpi4py starts MPI when it is imported. If a wrapper has started the script through `subprocess`,
the connection to mpiexec is closed by then, and Roundel must first make another.
"""

import importlib
import sys


class _BeforeMpi4py:
    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "mpi4py":
            importlib.import_module("roundel")


sys.meta_path.insert(0, _BeforeMpi4py())
