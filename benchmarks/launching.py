"""Starts one contender's job."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any


def free_ports(count: int) -> str:
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("localhost", 0))) for _ in range(count)
        ]
        return " ".join(str(server.getsockname()[1]) for server in servers)


def roundelrun(ranks: int, hosts: str) -> list[str]:
    # Choosing the network also tells gloo which interface to use.
    where = ["-H", hosts, "--network-interface", "10.77.0.0/24"] if hosts else []
    return ["roundelrun", "-np", str(ranks), "--no-prefix", *where]


def json_from(command: list[str]) -> Any:
    """Gives the last line of the command's output."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "GLOO_STORE": str(Path(scratch) / "store"),
            "WORKER_PORTS": free_ports(2),
            "HOROVOD_CACHE_CAPACITY": "4096",  # By default 1000 tensors would overflow its cache.
        }
        job = subprocess.run(
            command,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
    if job.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{job.stdout}{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def sweep(ranks: int, options: str, hosts: str = "") -> Any:
    """The rows of roundel-bench."""
    command = [*roundelrun(ranks, hosts), "roundel-bench", "--json", *options.split()]
    return json_from(command)["results"]


def launch(
    peers: Path,
    ranks: int,
    script: str,
    *arguments: str,
    python: object = sys.executable,
    hosts: str = "",
) -> dict[str, float]:
    """`peers` is Horovod's environment, and `hosts` are those of ci/with-hosts."""
    if arguments[0] in ("horovod", "mpi"):
        where = ["-hosts", hosts] if hosts else []
        start = [str(peers / "bin/mpiexec"), *where, "-n", str(ranks), str(peers / "bin/python")]
    else:
        start = [*roundelrun(ranks, hosts), str(python)]
    medians: dict[str, float] = json_from(
        [*start, str(Path(__file__).with_name(script)), *arguments]
    )
    return medians
