"""Prints results as Markdown tables."""

import collections
import statistics
from collections.abc import Sequence

# One value a round, by workload and contender.
Results = dict[str, dict[str, list[float]]]
# The workload, our contender, the peer, and how many times as fast ours is to be.
Target = tuple[str, str, str, float]


def no_results() -> Results:
    return collections.defaultdict(lambda: collections.defaultdict(list))


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def with_spread(middle: float, values: list[float]) -> str:
    return f"{number(middle)} ({number(min(values))} to {number(max(values))})"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print()


def print_times(results: Results, contenders: list[str]) -> None:
    print("Microseconds unless stated: the median of the rounds (lowest to highest).\n")
    rows = [
        [workload]
        + [with_spread(statistics.median(by[c]), by[c]) if c in by else "" for c in contenders]
        for workload, by in results.items()
    ]
    print_table(["Workload", *contenders], rows)


def report(results: Results, contenders: list[str], targets: Sequence[Target]) -> None:
    print_times(results, contenders)

    print("How many times as fast: the ratio of the medians (lowest to highest in one round).\n")
    rows = []
    for workload, ours, peer, target in targets:
        if by := results.get(workload):
            ratio = statistics.median(by[peer]) / statistics.median(by[ours])
            each = [theirs / mine for mine, theirs in zip(by[ours], by[peer], strict=True)]
            outcome = "met" if ratio >= target else "missed"
            rows.append([workload, ours, peer, with_spread(ratio, each), f"{target}, {outcome}"])
    print_table(["Workload", "Of", "Against", "Ratio", "Target"], rows)
