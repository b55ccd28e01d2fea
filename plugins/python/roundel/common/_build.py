"""What this build can do, in Horovod's terms."""

from roundel import _native


def mpi_built() -> bool:
    """Returns True: Roundel always uses MPI."""
    return True


def mpi_enabled() -> bool:
    """Returns True: Roundel always uses MPI."""
    return True


def mpi_threads_supported() -> bool:
    """Returns whether the program may call MPI itself while the engine's threads do."""
    return _native.mpi_threads_supported()


def gloo_built() -> bool:
    """Returns False: Roundel does not use Gloo."""
    return False


def gloo_enabled() -> bool:
    """Returns False: Roundel does not use Gloo."""
    return False


def nccl_built() -> int:
    """Returns the version of NCCL that the GPU plugin was built with, or 0 without the plugin."""
    return _native.nccl_version()


def cuda_built() -> bool:
    """Returns whether the GPU plugin was built."""
    return nccl_built() > 0


def rocm_built() -> bool:
    """Returns False: Roundel does not support ROCm."""
    return False


def ccl_built() -> bool:
    """Returns False: Roundel does not use oneCCL."""
    return False


def ddl_built() -> bool:
    """Returns False: Roundel does not use IBM's DDL."""
    return False
