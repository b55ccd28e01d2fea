"""What this build can do, in Horovod's terms."""

from roundel import _native


def mpi_built() -> bool:
    return True


def mpi_enabled() -> bool:
    return True


def mpi_threads_supported() -> bool:
    """Whether the program may call MPI itself, beside the engine's threads."""
    return _native.mpi_threads_supported()


def gloo_built() -> bool:
    return False


def gloo_enabled() -> bool:
    return False


def nccl_built() -> int:
    """The version of NCCL that the GPU plugin was built with, or 0 without the plugin."""
    return _native.nccl_version()


def cuda_built() -> bool:
    return nccl_built() > 0


def rocm_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def ddl_built() -> bool:
    return False
