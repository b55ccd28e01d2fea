"""The GPU back end without a GPU: on the stand-in, and the installed plugin's errors."""

import json
import struct
import sys
from pathlib import Path

import pytest

import jobs
import roundel
from roundel.common._build import cuda_built

# .ci/run does not build without it.
pytestmark = pytest.mark.skipif(not cuda_built(), reason="the CUDA Toolkit or NCCL is missing")

STAND_IN = str(jobs.ROOT / "build/release/tests/cpp/libstand_in.so")
SETTINGS = {
    "ROUNDEL_CUDA_PLUGIN": STAND_IN,
    "ROUNDEL_NCCL_LIBRARY": STAND_IN,
    "ROUNDEL_DEVICE_BUFFER": "2M",
}
BENCH = [jobs.ROUNDELRUN, "-np", 2, "--no-prefix", jobs.BIN / "roundel-bench", "--device", "cuda"]
LIBRARIES = Path(roundel.__file__).parent / "lib"


@pytest.mark.parametrize("ranks", [2, jobs.in_matrix(3)])
def test_pytorch(ranks):
    python = [jobs.ROUNDELRUN, "-np", ranks, sys.executable]
    suite = [jobs.ROOT / "tests/python/ranks_cuda"]
    jobs.run_suite(ranks, python, suite, STAND_IN_HOST_MEMORY="1", **SETTINGS)


@pytest.mark.parametrize("ranks", [2, jobs.in_matrix(3)])
@pytest.mark.matrix
def test_the_hosts_training_loops_in_flat_buckets(ranks):
    names = ["training", "training_relatives", "reduced_once", "guard"]
    suite = ["-k", "not arena", *(jobs.ROOT / f"tests/python/ranks/test_{n}.py" for n in names)]
    python = [jobs.ROUNDELRUN, "-np", ranks, sys.executable]
    jobs.run_suite(ranks, python, suite, TEST_FLAT_BUCKETS="1")


@pytest.mark.parametrize(("flags", "rows"), [("-c all", 5), ("--tensors 100", 1)])
def test_the_benchmark_checks_roundel_and_nccl(flags, rows):
    sizes = ["-b", "4000", "-e", "4000", "-n", 1, "--json"]
    report = json.loads(jobs.succeed(*BENCH, *flags.split(), *sizes, **SETTINGS))
    assert len(report["results"]) == rows
    assert all(row["roundel"]["wrong"] == row["nccl"]["wrong"] == 0 for row in report["results"])


# Relabels a host tensor as CUDA's.
A_DEVICE_TENSOR = """
import ctypes, numpy
init()
capsule = numpy.ones(1).__dlpack__()
find = ctypes.pythonapi.PyCapsule_GetPointer
find.restype, find.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
ctypes.c_int32.from_address(find(capsule, b"dltensor") + 8).value = 2
_native.allgather(capsule, None, "w", None, None, None)
"""


def test_the_installed_plugin_says_that_no_gpu_is_there():
    status, output = jobs.run(*jobs.bare(1, A_DEVICE_TENSOR), CUDA_VISIBLE_DEVICES="")
    assert status != 0
    assert "allgather 'w': CUDA failed in" in output
    assert "Install NVIDIA's driver" in output or "Check CUDA_VISIBLE_DEVICES" in output


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ROUNDEL_NCCL_LIBRARY", "", "NCCL 2.17 is too old"),
        ("ROUNDEL_NCCL_LIBRARY", "/no/file", "cannot load NCCL"),
        ("ROUNDEL_CUDA_PLUGIN", "libnccl.so.2", "does not serve version 2 of the interface"),
    ],
)
def test_the_nccl_that_is_loaded_is_used_and_versions_are_checked(
    tmp_path, variable, value, message
):
    source, old = tmp_path / "old.c", tmp_path / "old.so"
    source.write_text(
        "int ncclGetVersion(int* version) { *version = 21700; return 0; }\n"
        "void* roundel_backend_for(int version) { return 0; }\n"
    )
    linking = [f"-Wl,--no-as-needed,-soname,libnccl.so.2,-rpath,{Path(STAND_IN).parent}", STAND_IN]
    jobs.succeed(jobs.built_with("CMAKE_C_COMPILER"), "-shared", source, *linking, "-o", old)
    job = jobs.bare(1, f"import ctypes; ctypes.CDLL({str(old)!r})" + A_DEVICE_TENSOR)
    status, output = jobs.run(*job, **SETTINGS | {variable: value})
    assert status != 0
    assert message in output


def test_only_the_plugins_know_cuda_and_none_needs_its_libraries():
    libraries = {path.name: jobs.succeed("ldd", path) for path in LIBRARIES.glob("*.so*")}
    assert "libroundel_nccl.so" in libraries
    assert "[X] NCCL" in jobs.succeed(jobs.ROUNDELRUN, "--check-build")
    assert not [
        name for name, needs in libraries.items() if "libcud" in needs or "libnccl" in needs
    ]
    assert not list(LIBRARIES.parent.rglob("*stand_in*"))


def test_the_kernels_are_built_for_all_current_gpus_and_as_ptx():
    code = (jobs.ROOT / "build/release/plugins/nccl/kernels.o").read_bytes()
    start = code.index(bytes.fromhex("50ed55ba"))  # A fat binary's magic number.
    header, length = struct.unpack_from("<HQ", code, start + 6)
    at, forms = start + header, set()
    while at < start + header + length:
        kind, entry_header, size, architecture = struct.unpack_from("<H2xIQ12xI", code, at)
        forms.add(("ptx" if kind == 1 else "cubin", architecture))
        at += entry_header + size
    assert forms == {*(("cubin", gpu) for gpu in (75, 80, 90, 100, 120)), ("ptx", 120)}
