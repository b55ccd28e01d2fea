"""Runs on 2 ranks where only the wheel and mpi4py are installed. See ci/test-fresh-debian."""

import sys

from mpi4py import MPI

from roundel.common._basics import HorovodInternalError, init, rank, shutdown
from roundel.common._objects import allgather_object

init()
assert allgather_object(rank()) == MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank) == [0, 1]
with open("/proc/self/maps") as maps:
    libraries = {line.split()[-1] for line in maps if "libmpi" in line}
assert libraries == {f"{sys.prefix}/lib/libmpi.so.12"}

# Each library has a C++ runtime of its own, and the engine's exceptions must cross between them.
if rank() == 0:
    try:
        allgather_object(0)
    except HorovodInternalError as error:
        print("caught:", error)
    else:
        sys.exit("a collective has succeeded without rank 1")
shutdown()
