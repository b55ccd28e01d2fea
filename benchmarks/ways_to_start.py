"""Compares the speed from the wheel, and under torchrun, with a source build's under roundelrun.

usage: ways_to_start.py WHEEL_ENVIRONMENT [ROUNDS]

That is a virtual environment with the wheel of ci/wheel. The contenders take turns on 2 ranks.
"""

import collections
import statistics
import sys
from pathlib import Path

from launching import free_ports, json_from

OPTIONS = ["--only", "roundel", "-b", "4", "-e", "64M", "-f", "256", "-t", "0.3", "--json"]


def commands(wheel: Path) -> dict[str, list[str]]:
    source = Path(sys.executable).parent
    ranks = ["-np", "2", "--no-prefix"]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_ports(1)]
    torchrun = [f"{source}/torchrun", "--nproc-per-node", "2", *address, "--no-python"]
    return {
        "source": [f"{source}/roundelrun", *ranks, f"{source}/roundel-bench"],
        "wheel": [f"{wheel}/bin/roundelrun", *ranks, f"{wheel}/bin/roundel-bench"],
        "torchrun": [*torchrun, f"{source}/roundel-bench"],
    }


def main(wheel: Path, rounds: int) -> None:
    times: dict[int, dict[str, list[float]]] = collections.defaultdict(dict)
    for _ in range(rounds):
        for name, command in commands(wheel).items():
            for row in json_from([*command, *OPTIONS])["results"]:
                times[row["bytes"]].setdefault(name, []).append(row["roundel"]["microseconds"])
    for size, by_name in times.items():
        source = by_name.pop("source")
        print(f"allreduce of {size} bytes: {statistics.median(source):.1f} µs from source")
        for name, own in by_name.items():
            ratios = sorted(usual / time for usual, time in zip(source, own, strict=True))
            median = statistics.median(ratios)
            print(f"  {name}: {median:.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 7)
