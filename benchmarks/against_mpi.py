"""Runs each collective on Roundel, Open MPI and Intel MPI in turn, and prints Markdown tables."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from launching import json_from, roundelrun
from reporting import Results, no_results, print_table, with_spread

COLLECTIVES = ["allreduce", "broadcast", "allgather", "alltoall"]
SCRIPT = str(Path(__file__).with_name("each_collective.py"))
Times = dict[str, float]


class Mpi(NamedTuple):
    name: str
    prefix: Path
    settings: Sequence[str]

    def from_python(self) -> Times:
        start = [str(self.prefix / "bin/mpiexec"), "-n", "2", str(self.prefix / "bin/python")]
        times: Times = json_from(["env", *self.settings, *start, SCRIPT, "mpi"])
        return times

    def from_cpp(self, ranks: int, sizes: Sequence[int], results: Results) -> None:
        """Roundel and this MPI take turns in one job."""
        job = ["env", f"ROUNDEL_MPI={self.prefix}", *self.settings, *roundelrun(ranks, "")]
        for size in sizes:
            options = f"--json --only roundel,mpi -t 0.2 -b {size} -e {size} -c"
            rows = json_from([*job, "roundel-bench", *options.split(), ",".join(COLLECTIVES)])
            for row in rows["results"]:
                by = results[f"{row['collective']} {size}"]
                by[self.name].append(row["mpi"]["microseconds"])
                by[f"beside {self.name}"].append(row["roundel"]["microseconds"])


def open_mpi(prefix: Path, yields: bool = False) -> Mpi:
    settings = [
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "PRTE_MCA_hwloc_default_binding_policy=none",
        "OMPI_MCA_btl=self,sm",
        f"OMPI_MCA_mpi_yield_when_idle={int(yields)}",
    ]
    return Mpi("Open MPI", prefix, settings)


def print_grid(title: str, results: Results, ratio: Callable[[Times], float]) -> None:
    """Each cell is the ratio of the medians (lowest to highest in one round)."""

    def cell(by: dict[str, list[float]]) -> str:
        each = [ratio(dict(zip(by, times))) for times in zip(*by.values())]
        return with_spread(ratio({k: statistics.median(v) for k, v in by.items()}), each)

    names, sizes = (list(dict.fromkeys(key.split()[at] for key in results)) for at in (0, 1))
    print(f"{title}\n")
    print_table(["", *sizes], [[n, *(cell(results[f"{n} {s}"]) for s in sizes)] for n in names])


def speed_from_cpp(times: Times) -> float:
    return min(times[key] / times[f"beside {key}"] for key in times if "beside" not in key)


def speed_from_python(times: Times) -> float:
    return min(times["Open MPI"], times["Intel MPI"]) / min(times["hvd"], times["dist"])


def main() -> None:
    suites = ["cpp", "python", "many", "crowded"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--open-mpi", type=Path, required=True)
    parser.add_argument("--intel-mpi", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    options = parser.parse_args()
    peers = [open_mpi(options.open_mpi), Mpi("Intel MPI", options.intel_mpi, ["I_MPI_FABRICS=shm"])]
    cpp, python, many = no_results(), no_results(), no_results()
    crowded = {4: no_results(), 8: no_results()}

    def add(results: Results, contender: str, times: Times) -> None:
        for workload, time in times.items():
            results[workload][contender].append(time)

    def on_roundel(way: str) -> Times:
        times: Times = json_from([*roundelrun(2, ""), sys.executable, SCRIPT, way])
        return times

    for _ in tqdm(range(options.rounds), unit="round"):
        for peer, way in zip(peers, ["dist", "hvd"]):
            if "cpp" in options.only:
                peer.from_cpp(2, [8, 2**10, 2**14], cpp)
            if "python" in options.only:
                add(python, peer.name, peer.from_python())
                add(python, way, on_roundel(way))
        if "many" in options.only:
            add(many, "hvd", on_roundel("many"))
        for ranks, results in crowded.items() if "crowded" in options.only else ():
            open_mpi(options.open_mpi, yields=True).from_cpp(ranks, [64, 2**22], results)

    if cpp:
        print_grid("From C++, times as fast as the better MPI, by bytes:", cpp, speed_from_cpp)
    if python:
        print_grid("The same from Python:", python, speed_from_python)
        print_grid("hvd's microseconds:", python, lambda times: times["hvd"])
        print_grid("hvd's time over dist's:", python, lambda times: times["hvd"] / times["dist"])
    if many:
        print_grid("Milliseconds, by tensors of 1 KiB:", many, lambda times: times["hvd"] / 1000)
    for ranks, results in crowded.items():
        if results:
            print_grid(f"On {ranks} ranks, times as fast as Open MPI:", results, speed_from_cpp)
            print_grid("Roundel's microseconds:", results, lambda times: times["beside Open MPI"])


if __name__ == "__main__":
    main()
