"""Compares the speed from the wheel, and under torchrun, with a source build's under roundelrun.

usage: [ci/with-hosts 2] python ways_to_start.py WHEEL_ENVIRONMENT [ROUNDS]

That is a virtual environment with PyTorch and the wheel of ci/wheel. The contenders take turns on 2
ranks. Under ci/with-hosts, each rank has a host to itself.
"""

import os
import shlex
import statistics
import sys
from pathlib import Path

from launching import free_ports, json_from, roundelrun
from reporting import no_results, print_table, with_spread

HERE = Path(__file__).resolve().parent
SOURCE = Path(sys.executable).parent
HOSTS = "host1,host2" if "HOSTS_KEY" in os.environ else ""
PROGRAMS = [
    [str(HERE / "collectives.py"), "roundel", "tiny", "1MiB", "64MiB", "resnet50", "1000x1KiB"],
    [str(HERE / "training.py"), "roundel"],
]


def under_roundelrun(folder: Path, program: list[str]) -> list[str]:
    name, *flags = roundelrun(2, HOSTS)
    return [str(folder / name), *flags, str(folder / "python"), *program]


def under_torchrun(program: list[str]) -> list[str]:
    torchrun = [f"{SOURCE}/torchrun", "--master-port", free_ports(1)]
    if not HOSTS:
        return [*torchrun, "--master-addr", "127.0.0.1", "--nproc-per-node", "2", *program]
    torchrun = ["OMP_NUM_THREADS=1", *torchrun, "--master-addr", "host1", "--nnodes", "2"]
    ssh = ["ssh", "-o", "StrictHostKeyChecking=accept-new"]
    first, second = (
        shlex.join([*ssh, host, shlex.join([*torchrun, "--node-rank", str(node), *program])])
        for node, host in enumerate(HOSTS.split(","))
    )
    return ["sh", "-ec", f"{second} & {first}; wait $!"]


def main(wheel: Path, rounds: int) -> None:
    results = no_results()
    for turn in range(rounds):
        for program in PROGRAMS:
            commands = [
                ("source", under_roundelrun(SOURCE, program)),
                ("wheel", under_roundelrun(wheel / "bin", program)),
                ("torchrun", under_torchrun(program)),
            ]
            for name, command in commands[turn % 3 :] + commands[: turn % 3]:
                for workload, time in json_from(command).items():
                    results["training step" if workload == "roundel" else workload][name] += [time]
    rows = []
    for workload, by in results.items():
        row = [workload, f"{statistics.median(by['source']):,.1f}"]
        for name in ("wheel", "torchrun"):
            ratios = [usual / time for usual, time in zip(by["source"], by[name], strict=True)]
            row.append(with_spread(statistics.median(ratios), ratios))
        rows.append(row)
    print_table(["Workload", "From source, µs", "The wheel's speed", "Under torchrun"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 9)
