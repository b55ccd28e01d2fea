"""Draws the plots of docs/performance-hosts.md."""

import math
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from reporting import Results

ONE_MACHINE = "Network namespaces on one machine"


def save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(title)
    figure.savefig(path, dpi=80)


def peers(limited: Results, unlimited: Results, path: Path) -> None:
    rows = {f"{key}, 1 Gbit/s": by for key, by in limited.items()} | unlimited
    figure = Figure((9, 5.5), layout="constrained")
    axes = figure.subplots()
    for index, peer in enumerate(["horovod", "mpi", "gloo"]):
        ratios = [
            statistics.median(by.get(peer, [math.nan])) / statistics.median(by["roundel"])
            for by in rows.values()
        ]
        places = [row + (index - 1) / 4 for row in range(len(rows))]
        axes.barh(places, [ratio - 1 for ratio in ratios], 0.25, left=1, label=peer)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xscale="log", xlabel="The peer's time over Roundel's; right of 1, Roundel is faster")
    axes.invert_yaxis()
    axes.axvline(1, color="black")
    axes.legend()
    save(figure, ONE_MACHINE, path)


def sweep(results: Results, path: Path) -> None:
    layouts = sorted({key.split(", ")[1] for key in results})
    figure = Figure((9, 3.5), layout="constrained")
    for layout, axes in zip(layouts, figure.subplots(1, len(layouts), sharey=True)):
        rows = {int(key.split(",")[0]): by for key, by in results.items() if key.endswith(layout)}
        for name, label in [("roundel", "Roundel"), ("mpi", "MPI_Allreduce")]:
            rates = [size / statistics.median(by[name]) / 1000 for size, by in rows.items()]
            axes.plot(list(rows), rates, "o-", label=label)
        axes.set_xscale("log", base=2)
        axes.set(title=layout, xlabel="Bytes", ylabel="GB/s")
        axes.legend()
    save(figure, f"{ONE_MACHINE}, unlimited links", path)


def simulation(rows: list[dict[str, float]], path: Path) -> None:
    figure = Figure((9, 3.5), layout="constrained")
    for key, axes in zip(["messages", "bytes"], figure.subplots(1, 2)):
        for slots in sorted({row["ranks_per_host"] for row in rows}):
            series = [row for row in rows if row["ranks_per_host"] == slots]
            ranks = [row["ranks"] for row in series]
            axes.plot(ranks, [row[key] for row in series], "o-", label=f"{slots} a host")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="Ranks; log N is a straight line", ylabel=key.capitalize(), ylim=(0, None))
        axes.legend()
    save(figure, "A simulation: the busiest rank's control work in a step", path)
