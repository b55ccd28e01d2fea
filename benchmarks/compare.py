"""Runs Roundel and its peers in turn, several times, and prints Markdown tables."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

# One value a round, by workload and contender.
Results = dict[str, dict[str, list[float]]]

STEP = "training step"
CROWDED = "tiny, 8 ranks"
CONTENDERS = ["roundel", "arena", "distributed", "horovod", "mpi", "gloo", "none", "lockstep"]

# The workload, our contender, the peer, and how many times as fast ours is to be.
TARGETS = [
    ("tiny", "roundel", "horovod", 100),
    ("1MiB", "roundel", "horovod", 4),
    ("1000x1KiB", "roundel", "horovod", 4),
    ("resnet50", "roundel", "horovod", 3),
    ("resnet50", "roundel", "mpi", 1.1),
    ("64MiB", "roundel", "mpi", 2),
    ("64MiB", "arena", "mpi", 6),
    ("64MiB", "distributed", "gloo", 2),
    (STEP, "roundel", "none", 0.9),
    (STEP, "roundel", "gloo", 1.1),
    (CROWDED, "roundel", "horovod", 10),
]


def launch(peers: Path, ranks: int, script: str, *arguments: str) -> dict[str, float]:
    if arguments[0] in ("horovod", "mpi"):
        start = [str(peers / "bin/mpiexec"), "-n", str(ranks), str(peers / "bin/python")]
    else:
        start = ["roundelrun", "-np", str(ranks), sys.executable]
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "OMP_NUM_THREADS": "1",
            "GLOO_STORE": str(Path(scratch) / "store"),
            "HOROVOD_CACHE_CAPACITY": "4096",  # By default 1000 tensors would overflow its cache.
        }
        job = subprocess.run(
            [*start, str(Path(__file__).with_name(script)), *arguments],
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
    if job.returncode != 0:
        sys.exit(f"{script} {' '.join(arguments)} failed:\n{job.stdout}{job.stderr}")
    medians: dict[str, float] = json.loads(job.stdout.splitlines()[-1])
    return medians


def run_round(peers: Path, suites: list[str], results: Results) -> None:
    if "collectives" in suites:
        for library in ["horovod", "roundel", "mpi", "arena", "gloo", "distributed"]:
            for workload, time in launch(peers, 2, "collectives.py", library).items():
                results[workload][library].append(time)
    if "training" in suites:
        # Horovod's busy thread would slow any contender that shared its process.
        for group in [["none", "roundel", "lockstep", "gloo", "distributed"], ["horovod"]]:
            for contender, time in launch(peers, 2, "training.py", *group).items():
                results[STEP][contender].append(time)
    for library in ["horovod", "roundel"]:
        if "crowded" in suites:
            time = launch(peers, 8, "collectives.py", library, "tiny")["tiny"]
            results[CROWDED][library].append(time)
        if "idle" in suites:
            for state, share in launch(peers, 2, "idle.py", library).items():
                results[f"{state}, % of a core"][library].append(share)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def with_spread(middle: float, values: list[float]) -> str:
    return f"{number(middle)} ({number(min(values))} to {number(max(values))})"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def report(results: Results) -> None:
    print("Microseconds unless stated: the median of the rounds (lowest to highest).\n")
    rows = [
        [workload]
        + [with_spread(statistics.median(by[c]), by[c]) if c in by else "" for c in CONTENDERS]
        for workload, by in results.items()
    ]
    print_table(["Workload", *CONTENDERS], rows)

    print("How many times as fast: the ratio of the medians (lowest to highest in one round).\n")
    rows = []
    for workload, ours, peer, target in TARGETS:
        if by := results.get(workload):
            ratio = statistics.median(by[peer]) / statistics.median(by[ours])
            each = [theirs / mine for mine, theirs in zip(by[ours], by[peer], strict=True)]
            verdict = "met" if ratio >= target else "missed"
            rows.append([workload, ours, peer, with_spread(ratio, each), f"{target}, {verdict}"])
    print_table(["Workload", "Of", "Against", "Ratio", "Target"], rows)


def main() -> None:
    suites = ["collectives", "training", "crowded", "idle"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod-environment", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    parser.add_argument("--json", type=argparse.FileType("w"), help="also save each round here")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    results: Results = collections.defaultdict(lambda: collections.defaultdict(list))
    for _ in tqdm(range(options.rounds), unit="round"):
        run_round(options.horovod_environment, options.only, results)
    report(results)
    if options.json:
        json.dump(results, options.json, indent=1)


if __name__ == "__main__":
    main()
