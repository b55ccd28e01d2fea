"""Runs a function on the ranks of a new job, through roundelrun."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from roundel._commands import native_program
from roundel.common._types import StrPath

T = TypeVar("T")


def run(
    func: Callable[..., T],
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: tuple[float, float] | None = None,
    hosts: str | None = None,
    hostfile: StrPath | None = None,
    host_discovery_script: StrPath | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: StrPath | None = None,
    disable_cache: bool | None = None,
    output_filename: StrPath | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: str | Iterable[str] | None = None,
    executable: StrPath | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """Calls `func(*args, **kwargs)` on every rank of a new job, through roundelrun.

    Args:
        func: The function. It is sent with cloudpickle, as are its arguments and results.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        num_proc: The number of ranks.
        min_num_proc: The fewest ranks with which an elastic job runs.
        max_num_proc: The most ranks that an elastic job uses.
        slots: The ranks on each host that the discovery script lists without a number.
        reset_limit: How often an elastic job may restart.
        cooldown_range: The shortest and longest time, in seconds, to leave out a failed host.
        hosts: Hosts and their slots, such as "a:4,b:4".
        hostfile: A file that lists the hosts.
        host_discovery_script: A program that prints the hosts that are available now.
        start_timeout: How many seconds the ranks may take to start.
        ssh_port: The port of ssh on the hosts.
        ssh_identity_file: The private key for ssh.
        disable_cache: Has no effect.
        output_filename: A folder for the output of each rank.
        verbose: Whether the launcher says what it does.
        use_gloo: Has no effect.
        use_mpi: Has no effect.
        mpi_args: Further arguments for mpiexec.
        network_interface: The network that the ranks use.
        network_interfaces: The same, as one or several names.
        executable: The Python that the ranks run. By default it is this one.
        np: The older name of `num_proc`.
        min_np: The older name of `min_num_proc`.
        max_np: The older name of `max_num_proc`.

    Returns:
        The results of the calls, in rank order.

    Raises:
        TypeError: `func` is not callable.
        ValueError: An argument is invalid.
        RuntimeError: The job failed. The message names the rank and the cause.
    """
    if not callable(func):
        raise TypeError(f"func must be callable, not {func!r}")
    if np is not None and num_proc not in (1, np):
        raise ValueError(f"np={np} and num_proc={num_proc} are two names for one argument")
    ranks = num_proc if np is None else np
    if network_interfaces is not None and not isinstance(network_interfaces, str):
        network_interfaces = ",".join(network_interfaces)
    flags = {
        "num-proc": ranks,
        "min-np": min_num_proc or min_np,
        "max-np": max_num_proc or max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts,
        "hostfile": hostfile,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interface": network_interface,
        "network-interfaces": network_interfaces,
    }
    options = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    options += ["--verbose"] if verbose else []
    if cooldown_range is not None:
        shortest, longest = cooldown_range
        options += ["--blacklist-cooldown-range", str(shortest), str(longest)]
    call = cloudpickle.dumps((func, tuple(args), dict(kwargs or {})))
    python = os.fspath(executable or sys.executable)
    # A different interpreter must use its own packages, so it gets only the script's folder.
    path = sys.path if python == sys.executable else sys.path[:1]

    with tempfile.TemporaryDirectory(prefix="roundel-") as name:
        exchange = Path(name)
        (exchange / "payload").write_bytes(pickle.dumps((path, call)))
        command = [python, "-c", "from roundel._run import serve; serve()"]
        _launch([*options, "--", *command], exchange)
        # An elastic job may end with another size.
        return [_result_of(rank, exchange) for rank in range(len(list(exchange.glob("result.*"))))]


def _launch(arguments: list[str], exchange: Path) -> None:
    command = [str(native_program("roundelrun")), *arguments]
    environment = os.environ | {"ROUNDEL_INTERNAL_EXCHANGE": str(exchange)}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment) as job:
        try:
            status = job.wait()
        except BaseException:
            job.terminate()
            job.wait()
            raise
    if status == 0:
        return
    for name, kind in [("usage_error", ValueError), ("root_cause", RuntimeError)]:
        if (exchange / name).exists():
            raise kind((exchange / name).read_text(errors="replace").strip())
    raise RuntimeError(f"roundelrun ended with status {status}")


def _result_of(rank: int, exchange: Path) -> Any:
    result = (exchange / f"result.{rank}").read_bytes()
    if not result:
        raise RuntimeError(f"rank {rank} exited before the function had returned")
    return pickle.loads(result)


def serve() -> None:
    """Runs on each rank: reads the call from the file in argv, and writes the result back."""
    exchange = Path(sys.argv.pop())
    sys.path[:0], call = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(b"")
    func, args, kwargs = pickle.loads(call)
    exchange.write_bytes(cloudpickle.dumps(func(*args, **kwargs)))
