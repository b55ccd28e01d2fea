"""Runs Roundel and its peers across two network namespaces, and prints Markdown tables."""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

import plots
from launching import json_from
from reporting import Results, Target, no_results, print_table, print_times, report, with_spread

HERE = Path(__file__).resolve().parent
PEERS = ["roundel", "horovod", "mpi", "gloo"]
LAYOUTS = {"2 hosts of 1": 1, "2 hosts of 2": 2}
ONE_MACHINE = "Network namespaces on one machine"
SIZE = 2**24
LINK_BYTES_PER_MICROSECOND = 125


def run_round(peers: Path, suite: str, results: dict[str, Results]) -> None:
    rate = ["--rate", "1gbit"] if suite == "limited" else []
    for layout, slots in LAYOUTS.items():
        inside = [sys.executable, str(HERE / "hosts_round.py"), suite, str(slots), str(peers)]
        tables = json_from([str(HERE.parent / "ci/with-hosts"), *rate, "2", *inside])
        for table, rows in tables.items():
            for workload, by in rows.items():
                for contender, value in by.items():
                    results.setdefault(table, no_results())[f"{workload}, {layout}"][
                        contender
                    ].append(value)


def report_link(link: Results) -> None:
    def cell(values: list[float], holds: Callable[[float], bool], target: str) -> str:
        middle = statistics.median(values)
        return f"{with_spread(middle, values)}; {target}, {'met' if holds(middle) else 'missed'}"

    rows = []
    for workload, by in link.items():
        # With two hosts, each must send the tensor's size.
        use = [SIZE / time / LINK_BYTES_PER_MICROSECOND for time in by["none"]]
        gain = [plain / short for plain, short in zip(by["none"], by["bf16"], strict=True)]
        excess = [sent / SIZE for sent in by["sent"]]
        rows.append(
            [
                workload,
                cell(use, lambda share: share >= 0.9, "0.9"),
                cell(excess, lambda share: share <= 1.05, "1.05"),
                cell(gain, lambda times: times >= 1.8, "1.8"),
            ]
        )
    print_table(["Workload", "Share of the link", "Bytes over the least", "Gain of bf16"], rows)


def report_times(results: dict[str, Results]) -> None:
    if "limited" in results:
        print("On links of 1 Gbit/s.\n")
        report_link(results["link"])
        print_times(results["limited"], PEERS)
    if "unlimited" in results:
        print("On unlimited links.\n")
        targets: list[Target] = [
            (f"{workload}, {layout}", "roundel", "horovod", times)
            for workload, times in [("tiny", 10), ("1000x1KiB", 3)]
            for layout in LAYOUTS
        ]
        report(results["unlimited"], PEERS, targets)
        large = [key for key in results["sweep"] if int(key.split(",")[0]) >= 2**20]
        sweep = {key: results["sweep"][key] for key in large}
        report(sweep, ["roundel", "mpi"], [(key, "roundel", "mpi", 1) for key in large])


def simulate() -> list[dict[str, float]]:
    program = HERE.parent / "build/release/benchmarks/simulate_protocol"
    done = subprocess.run([program], capture_output=True, check=True)
    rows: list[dict[str, float]] = json.loads(done.stdout)["results"]
    keys = ["ranks", "ranks_per_host", "depth", "messages", "bytes", "cpu_microseconds"]
    print("A simulation: the busiest rank's control work in a step.\n")
    print_table(keys, [[f"{row[key]:,.0f}" for key in keys] for row in rows])
    return rows


def main() -> None:
    suites = ["limited", "unlimited", "simulation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod-environment", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    parser.add_argument("--plots", type=Path, default=plots.DOCS, help="their folder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    results: dict[str, Results] = {}
    for _ in tqdm(range(options.rounds), unit="round"):
        for suite in sorted({"limited", "unlimited"} & set(options.only)):
            run_round(options.horovod_environment, suite, results)
    report_times(results)
    if "limited" in results and "unlimited" in results:
        limited = {f"{key}, 1 Gbit/s": by for key, by in results["limited"].items()}
        plots.peers(limited | results["unlimited"], ONE_MACHINE, options.plots / "hosts-peers.png")
    if "unlimited" in results:
        panels: dict[str, Results] = {layout: {} for layout in LAYOUTS}
        for key, by in results["sweep"].items():
            size, layout = key.split(", ")
            panels[layout][size] = by
        plots.sweep(panels, f"{ONE_MACHINE}, unlimited links", options.plots / "hosts-sweep.png")
    if "simulation" in options.only:
        plots.simulation(simulate(), options.plots / "simulation.png")


if __name__ == "__main__":
    main()
