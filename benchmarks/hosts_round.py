"""One round on one layout. Prints values by table, workload and contender, as JSON.

usage, under ci/with-hosts 2: hosts_round.py limited|unlimited RANKS_PER_HOST HOROVOD_ENVIRONMENT
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from launching import launch, sweep

Table = dict[str, dict[str, float]]
MANY_TENSORS = ("1000x1KiB", "resnet50")


def bytes_sent() -> int:
    """By both hosts, with headers and acknowledgements."""
    rows = [line.split() for line in Path("/proc/net/dev").read_text().splitlines()]
    return sum(int(row[1]) for row in rows if row[0].startswith("net0host"))


class Layout:
    def __init__(self, slots: int, peers: Path) -> None:
        self.ranks, self.hosts, self.peers = 2 * slots, f"host1:{slots},host2:{slots}", peers

    def sweep(self, options: str) -> Any:
        return sweep(self.ranks, options, self.hosts)

    def compare(self, *workloads: str) -> Table:
        table: Table = {workload: {} for workload in workloads}
        for library in ["roundel", "horovod", "mpi", "gloo"]:
            # Where ranks outnumber cores, each of MPI's calls spins out a time slice.
            spins = library == "mpi" and self.ranks > len(os.sched_getaffinity(0))
            chosen = [name for name in workloads if not (spins and name in MANY_TENSORS)]
            times = launch(
                self.peers, self.ranks, "collectives.py", library, *chosen, hosts=self.hosts
            )
            for workload, time in times.items():
                table[workload][library] = time
        return table

    def on_limited_links(self) -> dict[str, Table]:
        options = "-b 16M -e 16M -n 8 -w 1 --only roundel"
        before = bytes_sent()
        plain = self.sweep(options)[0]["roundel"]
        sent = (bytes_sent() - before) / 2 / plain["calls"]
        short = self.sweep(f"{options} --compression bf16")[0]["roundel"]
        link = {"none": plain["microseconds"], "bf16": short["microseconds"], "sent": sent}
        return {"link": {"16MiB": link}, "limited": self.compare("16MiB")}

    def on_unlimited_links(self) -> dict[str, Table]:
        sizes = {
            row["bytes"]: {name: row[name]["microseconds"] for name in ("roundel", "mpi")}
            for row in self.sweep("-b 1K -e 64M -f 2 -t 1 --only roundel,mpi")
        }
        return {"sweep": sizes, "unlimited": self.compare("tiny", "1000x1KiB", "1MiB", "resnet50")}


if __name__ == "__main__":
    suite, slots, peers = sys.argv[1:]
    layout = Layout(int(slots), Path(peers))
    print(
        json.dumps(layout.on_limited_links() if suite == "limited" else layout.on_unlimited_links())
    )
