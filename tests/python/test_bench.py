import json
import re
import socket

import pytest

import jobs

BENCH = jobs.BIN / "roundel-bench"
ON_ONE_HOST = [jobs.ROUNDELRUN, "-np", 3]
CONTENDERS = ["roundel", "arena", "mpi"]
# For three ranks.
BUS_FACTORS = {
    "allreduce": 4 / 3,
    "broadcast": 1,
    "allgather": 2 / 3,
    "alltoall": 2 / 3,
    "reducescatter": 2 / 3,
    "barrier": 0,
}


@pytest.fixture
def bench(tmp_path):
    def report_of(launcher, options, status=0):
        path = tmp_path / "a report.json"
        got_status, output = jobs.run(*launcher, BENCH, *options.split(), "--json", "-o", path)
        assert got_status == status, output
        assert '"results"' not in output
        return json.loads(path.read_text())

    return report_of


def timings(row):
    return {name: row[name] for name in CONTENDERS if name in row}


@pytest.mark.parametrize(("dtype", "seats"), [("int64", [[0, 1, 2]]), ("float64", [[0, 1], [2]])])
def test_every_collective(bench, dtype, seats):
    launcher = ON_ONE_HOST if len(seats) == 1 else jobs.on_two_hosts()
    report = bench(launcher, f"-c all -b 8 -e 1M -f 256 -n 2 -w 0 -d {dtype}")
    assert (report["ranks"], report["hosts"], report["dtype"]) == (3, len(seats), dtype)
    assert report["placement"] == [{"name": socket.gethostname(), "ranks": on} for on in seats]

    whole, shared = [8, 2048, 524288], [24, 2040, 524280]
    sizes = {"allreduce": whole, "broadcast": whole, "barrier": [0]}
    assert [(row["collective"], row["bytes"]) for row in report["results"]] == [
        (name, size) for name in BUS_FACTORS for size in sizes.get(name, shared)
    ]
    for row in report["results"]:
        has_arena = row["collective"] in ("allreduce", "alltoall", "reducescatter")
        assert list(timings(row)) == (CONTENDERS if has_arena else ["roundel", "mpi"])
        for timing in timings(row).values():
            assert timing["wrong"] == 0
            speed = row["bytes"] / timing["microseconds"] / 1e3
            assert timing["algbw_gbps"] == pytest.approx(speed)
            assert timing["busbw_gbps"] == pytest.approx(speed * BUS_FACTORS[row["collective"]])


def test_each_check_finds_a_fault(bench, tmp_path):
    compiler, headers = jobs.built_with("CMAKE_C_COMPILER"), jobs.built_with("MPI_C_HEADER_DIR")
    source, library = jobs.ROOT / "tests/python/faulty_mpi.c", tmp_path / "faulty_mpi.so"
    jobs.succeed(compiler, "-shared", "-fPIC", "-I", headers, source, jobs.libmpi(), "-o", library)

    launcher = [*ON_ONE_HOST, "env", f"LD_PRELOAD={library}"]
    report = bench(launcher, "-c all -b 1K -e 1K -n 1 -w 0 --only roundel,mpi", status=1)
    *moved, barrier = report["results"]
    assert [(row["roundel"]["wrong"], row["mpi"]["wrong"]) for row in moved] == [(0, 3)] * 5
    assert barrier["roundel"]["wrong"] == 0 < barrier["mpi"]["wrong"]


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
def test_compression_applies_to_reductions(bench, compression):
    options = f"-c reducescatter,alltoall,allreduce -b 64K -e 64K -n 1 --compression {compression}"
    rows = bench(jobs.on_two_hosts(), f"{options} --only roundel,arena")["results"]
    assert [(row["collective"], row["compression"], list(timings(row))) for row in rows] == [
        ("reducescatter", compression, ["roundel"]),
        ("alltoall", "none", ["roundel", "arena"]),
        ("allreduce", compression, ["roundel"]),
    ]


def test_given_iterations_fix_the_number_of_calls(bench):
    [row] = bench([], "-e 4 -n 6 -w 2 --only mpi")["results"]
    assert list(timings(row)) == ["mpi"]
    assert (row["iterations"], row["mpi"]["calls"]) == (6, 6 + 4 * 2 + 1)


def test_the_time_budget_sets_the_iterations(bench):
    [hurried] = bench(ON_ONE_HOST, "-e 4 --seconds 1e-9")["results"]
    [leisurely] = bench([], "-e 4 --seconds 1e9")["results"]
    assert (hurried["iterations"], hurried["roundel"]["calls"]) == (4, 6)
    assert leisurely["iterations"] == 400


def test_tables_state_the_hosts_and_the_conventions():
    options = ["-c", "broadcast,allgather", "-b", "3K", "-e", "12K", "-n", 1, "--only", "roundel"]
    header, *tables = jobs.succeed(*jobs.on_two_hosts(), BENCH, *options).split("\n\n")
    name = socket.gethostname()
    assert f"#   {name}: ranks 0, 1\n#   {name}: rank 2\n" in header
    for table, formula in zip(tables, ["busbw = algbw", "busbw = algbw * (n-1)/n"], strict=True):
        title, _, _, *rows = table.splitlines()
        assert title.endswith(formula)
        assert [row.split()[:2] for row in rows] == [["3", "KiB"], ["12", "KiB"]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-e lots", "--max-bytes 'lots' is not a size"),
        ("-d int7", "--dtype 'int7' is not valid"),
        ("--speed 3", "'--speed' is not an option"),
        ("-n", "'-n' needs a value"),
        ("-n 1.5", "--iterations '1.5' is not a whole number"),
        ("-f 1", "--factor 1"),
        ("stray", "'stray' is not an option"),
        ("-c allreduce,gather", "--collective 'gather' is not valid"),
        ("-c barrier,", "--collective '' is not valid"),
        ("--only mpi,mpi", "--only names 'mpi' twice"),
        ("-c all --only arena", "broadcast has no path for the arena"),
        ("--compression fp16 -d int32", "needs float32 or float64"),
        ("--compression fp16 -c broadcast", "needs allreduce or reducescatter"),
        ("--compression fp16 --only mpi", "does not apply to --only mpi"),
        ("--seconds nan", "--seconds nan is not a positive number"),
        ("-t 1 -n 1", "exclude each other"),
    ],
)
def test_bad_options_are_refused(options, cause):
    status, output = jobs.run(BENCH, *options.split())
    assert status == 2
    assert output.startswith("roundel-bench: ")
    assert cause in output


def test_an_output_that_cannot_be_opened_ends_all_ranks(tmp_path):
    status, output = jobs.run(*ON_ONE_HOST, BENCH, "--output", tmp_path / "missing/report")
    assert status == 2
    # The launcher repeats the line if rank 0 happens to exit first.
    said = re.findall(r"^\[(\d)\]<stderr>:.* cannot be written: No such file", output, re.MULTILINE)
    assert said == ["0"], output


def test_a_full_disk_is_an_error():
    status, output = jobs.run(BENCH, "-e", 4, "-n", 1, "--output", "/dev/full")
    assert status == 1
    assert "could not be written in full" in output
