"""Measures the share of a core that a rank uses while it has nothing to do. Rank 0 prints JSON.

usage, under a launcher: idle.py roundel|horovod
"""

import json
import sys
import time

import torch

import libraries

SECONDS = 4


def main(library: str) -> None:
    hvd = libraries.start_horovod_api(library)
    shares = {}
    # First all ranks sleep; then the others wait in a collective while the last one sleeps.
    for state, sleeps in [("idle", True), ("waiting", libraries.RANK == libraries.SIZE - 1)]:
        hvd.allreduce(torch.zeros(1))
        start = time.process_time()
        if sleeps:
            time.sleep(SECONDS)
        hvd.allreduce(torch.zeros(1))
        share = torch.tensor([(time.process_time() - start) / SECONDS])
        shares[state] = hvd.allgather(share).max().item() * 100
    if libraries.RANK == 0:
        print(json.dumps(shares))


if __name__ == "__main__":
    main(*sys.argv[1:])
