"""Runs Roundel and its peers in turn, several times. Prints Markdown tables, and draws plots."""

import argparse
import json
import statistics
import sys
from pathlib import Path

from tqdm import tqdm

import plots
from launching import launch, sweep
from reporting import Results, Target, no_results, print_table, print_times, report, with_spread

WORKLOADS = ["tiny", "1MiB", "64MiB", "resnet50", "1000x1KiB"]
LARGE = ["64MiB", "resnet50"]
STEP = "training step"
SHARDED_STEP = "training step, FSDP2"
ADAMW_STEP = "training step, AdamW"
SHARDING = ["roundel-sharded", "gloo-sharded"]
CROWDED = "tiny, 8 ranks"
CONTENDERS = ["roundel", "arena", "distributed", "horovod", "mpi", "gloo", "none", "lockstep"]
TABLE_CONTENDERS = ["roundel", "roundel-bf16", "horovod", "torchrec", "torchrec-bags"]
TABLE_SIZES = {
    "as above": ["200000", "4096"],
    "ten times the rows": ["2000000", "4096"],
    "ten times the batch": ["200000", "40960"],
}
# A stock optimizer's state and temporaries would not fit beside a larger one.
TABLE_GIBIBYTES = {"stateless": "8", "stateful": "2", "fused": "8", "dynamic": "8"}
TENSORFLOW_JOBS = ["none", "roundel", "horovod", "multiworker", "mirrored"]
JAX_PEERS = ["mpi4jax", "psum"]
JAX_CONTENDERS = ["roundel", *JAX_PEERS, "none"]
ONE_HOST = "2 ranks on one host"
SWEPT = ["roundel", "arena", "mpi"]

TARGETS: list[Target] = [
    ("tiny", "roundel", "horovod", 100),
    ("tiny", "roundel", "mpi", 0.5),
    ("1MiB", "roundel", "horovod", 4),
    ("1000x1KiB", "roundel", "horovod", 8),
    ("resnet50", "roundel", "horovod", 3),
    ("resnet50", "roundel", "mpi", 1.1),
    ("64MiB", "roundel", "mpi", 2),
    ("64MiB", "roundel", "mpi", 3),
    ("64MiB", "arena", "mpi", 6),
    ("64MiB", "arena", "mpi", 10),
    ("64MiB", "distributed", "gloo", 2),
    (STEP, "roundel", "none", 0.93),
    (ADAMW_STEP, "roundel", "none", 0.93),
    (ADAMW_STEP, "roundel-sharded", "none", 1),
    (ADAMW_STEP, "roundel-sharded", "gloo-sharded", 1),
    (STEP, "roundel", "gloo", 1.1),
    ("1000x1KiB", "distributed", "horovod", 1),
    (STEP, "distributed", "gloo", 1.25),
    (SHARDED_STEP, "distributed", "gloo", 1.25),
    (CROWDED, "roundel", "horovod", 10),
    ("step", "roundel", "horovod", 5),
    ("step", "roundel", "torchrec", 1.5),
    ("step", "roundel", "torchrec-bags", 3.5),
    ("step", "roundel-bf16", "roundel", 1),
    *((way, "roundel", peer, 1.5) for way in ("jit", "jit, donated") for peer in JAX_PEERS),
]


def run_round(peers: Path, suites: list[str], results: Results) -> None:
    if "collectives" in suites:
        for library in ["horovod", "roundel", "mpi", "arena", "gloo", "distributed"]:
            for workload, time in launch(peers, 2, "collectives.py", library, *WORKLOADS).items():
                results[workload][library].append(time)
        for workload, time in launch(peers, 2, "collectives.py", "none", *LARGE).items():
            results[workload]["none"].append(time)
    if "training" in suites:
        # Horovod's busy thread would slow any contender that shared its process.
        for group in [["none", "roundel", "lockstep", "gloo", "distributed"], ["horovod"]]:
            for contender, time in launch(peers, 2, "training.py", *group).items():
                results[STEP][contender].append(time)
        for name, time in launch(peers, 2, "training.py", "gloo-fsdp", "distributed-fsdp").items():
            results[SHARDED_STEP][name.removesuffix("-fsdp")].append(time)
        times = launch(peers, 2, "training.py", "adamw", "none", "roundel", "lockstep", *SHARDING)
        for contender, time in times.items():
            results[ADAMW_STEP][contender].append(time)
    for library in ["horovod", "roundel"]:
        if "crowded" in suites:
            time = launch(peers, 8, "collectives.py", library, "tiny")["tiny"]
            results[CROWDED][library].append(time)
        if "idle" in suites:
            for state, share in launch(peers, 2, "idle.py", library).items():
                results[f"{state}, % of a core"][library].append(share)


def run_size_round(results: Results) -> None:
    for row in sweep(2, "-f 4"):
        for name in SWEPT:
            results[str(row["bytes"])][name].append(row[name]["microseconds"])


def run_tensorflow_round(peers: Path, python: Path, results: Results) -> None:
    for library in TENSORFLOW_JOBS:
        ranks = 1 if library == "mirrored" else 2
        for key, time in launch(peers, ranks, "tensorflow_step.py", library, python=python).items():
            contender, width = key.split()
            results[f"width {width}"][contender].append(time)


def run_jax_round(peers: Path, python: Path, results: Results) -> None:
    for library in JAX_CONTENDERS:
        for way, time in launch(peers, 2, "jax_allreduce.py", library, python=python).items():
            results[way][library].append(time)


def run_table_round(peers: Path, torchrec_python: Path, results: Results) -> None:
    for library in TABLE_CONTENDERS:
        python = torchrec_python if library.startswith("torchrec") else sys.executable
        times = launch(peers, 2, "embeddings.py", library, python=python)
        for phase in times if library == "roundel" else ["step"]:
            results[phase][library].append(times[phase])


def run_table_size_round(peers: Path, results: Results) -> None:
    for label, sizes in TABLE_SIZES.items():
        time = launch(peers, 2, "embeddings.py", "roundel", *sizes)["step"]
        results[f"step, {label}"]["roundel"].append(time)


def report_table_memory(peers: Path, tensorflow_python: Path) -> None:
    rows = []
    for framework, python in [("torch", sys.executable), ("tensorflow", tensorflow_python)]:
        for kind, gibibytes in TABLE_GIBIBYTES.items():
            peaks = launch(peers, 2, "table_memory.py", framework, kind, gibibytes, python=python)
            rows.append([framework, kind, gibibytes, *(f"{peak:.3f}" for peak in peaks.values())])
    print("A rank's peak memory for a table and its state, over its even share.\n")
    print_table(["Framework", "Table", "GiB", *peaks], rows)
    ratios = launch(peers, 2, "table_serving_memory.py")
    print_table(list(ratios), [[f"{ratio:.3f}" for ratio in ratios.values()]])


def added_share(times: dict[str, float]) -> float:
    """The time that Roundel adds, as a share of what the better peer adds."""
    alone = times["none"]
    return (times["roundel"] - alone) / (min(times["horovod"], times["multiworker"]) - alone)


def report_tensorflow(results: Results) -> None:
    least = {"optimizer": 0.95, "mirrored": 1, "multiworker": 1}
    targets = [(each, "strategy", peer, least[peer]) for each in results for peer in least]
    targets += [(each, "strategy-dataset", "optimizer", 0.95) for each in results]
    report(results, [*TENSORFLOW_JOBS, "optimizer", "strategy", "strategy-dataset"], targets)
    rows = []
    for workload, by in results.items():
        share = added_share({library: statistics.median(times) for library, times in by.items()})
        each = [added_share(dict(zip(by, times))) for times in zip(*by.values())]
        rows.append([workload, with_spread(share, each), "met" if share <= 1 / 3 else "missed"])
    print_table(["Workload", "Added by Roundel, over the better peer's", "At most a third"], rows)


def main() -> None:
    suites = [
        "collectives",
        "training",
        "crowded",
        "idle",
        "sizes",
        "tensorflow",
        "jax",
        "tables",
        "table-sizes",
        "table-memory",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--horovod-environment", type=Path, required=True)
    parser.add_argument("--tensorflow-python", type=Path, required=True)
    parser.add_argument("--keras3-python", type=Path, required=True)
    parser.add_argument("--torchrec-python", type=Path, required=True)
    parser.add_argument("--jax-python", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=suites, default=suites)
    parser.add_argument("--json", type=Path, help="also save each round here, as it ends")
    parser.add_argument("--plots", type=Path, default=plots.DOCS, help="their folder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    results, sizes, steps, sums, tables = (no_results() for _ in range(5))
    for _ in tqdm(range(options.rounds), unit="round"):
        run_round(options.horovod_environment, options.only, results)
        if "sizes" in options.only:
            run_size_round(sizes)
        if "tensorflow" in options.only:
            run_tensorflow_round(options.horovod_environment, options.tensorflow_python, steps)
        if "jax" in options.only:
            run_jax_round(options.horovod_environment, options.jax_python, sums)
        if "tables" in options.only:
            run_table_round(options.horovod_environment, options.torchrec_python, tables)
        if "table-sizes" in options.only:
            run_table_size_round(options.horovod_environment, tables)
        if options.json:
            options.json.write_text(json.dumps(results | sizes | steps | sums | tables, indent=1))
    if results:
        report(results, CONTENDERS + SHARDING, TARGETS)
    if {"collectives", "training"} <= set(options.only):
        compared = {workload: results[workload] for workload in [*WORKLOADS, STEP]}
        plots.peers(compared, ONE_HOST, options.plots / "peers.png")
    if sizes:
        print_times(sizes, SWEPT)
        plots.sweep({"": sizes}, ONE_HOST, options.plots / "sweep.png")
    if steps:
        report_tensorflow(steps)
    if sums:
        report(sums, JAX_CONTENDERS, TARGETS)
    if tables:
        report(tables, TABLE_CONTENDERS, TARGETS)
    if "table-memory" in options.only:
        report_table_memory(options.horovod_environment, options.keras3_python)


if __name__ == "__main__":
    main()
