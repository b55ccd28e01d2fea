"""Draws the plots of docs/performance.md and docs/performance-hosts.md."""

import math
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from reporting import Results

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABELS = {"roundel": "Roundel", "arena": "Roundel, in the arena", "mpi": "MPI_Allreduce"}


def save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


def peers(rows: Results, title: str, path: Path) -> None:
    figure = Figure((9, 1.5 + 0.4 * len(rows)), layout="constrained")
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
    save(figure, title, path)


def sweep(panels: dict[str, Results], title: str, path: Path) -> None:
    """Each panel's results are by the size in bytes. A band spans the rounds."""
    figure = Figure((9, 3.5), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for (heading, results), axes in zip(panels.items(), row):
        sizes = [int(size) for size in results]
        for name in next(iter(results.values())):
            low, middle, high = (
                [size / pick(by[name]) / 1000 for size, by in zip(sizes, results.values())]
                for pick in (max, statistics.median, min)
            )
            axes.plot(sizes, middle, "o-", label=LABELS[name])
            axes.fill_between(sizes, low, high, alpha=0.2)
        axes.set_xscale("log", base=2)
        axes.set(title=heading, xlabel="Bytes", ylabel="GB/s")
        axes.legend()
    save(figure, title, path)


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
