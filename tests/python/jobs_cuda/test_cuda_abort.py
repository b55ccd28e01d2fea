"""Jobs in which a rank is lost while another's GPU waits for it. They need a real GPU."""

import sys
import textwrap

import pytest

import jobs

# Rank 1 is lost after it has agreed to the allreduce, and before its GPU has run it.
LOSES_A_RANK = """
import signal, sys, torch
import roundel.torch as hvd
hvd.init()
if hvd.rank() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
weights, values = torch.full((4,), 7.0, device="cuda"), torch.ones(1 << 22, device="cuda")
hvd.allreduce_(values).sum().item()
weights.tolist()
if hvd.rank() == 1:
    torch.cuda._sleep(20_000_000_000)
handle = hvd.allreduce_async_(values, name="last", op=hvd.Sum)
while not hvd.poll(handle):
    pass
hvd.barrier()
if hvd.rank() == 1:
    signal.raise_signal(int(sys.argv[1]))
"""


def lose_a_rank(signal_number, code):
    launcher = [jobs.ROUNDELRUN, "-np", 2, "--grace-period", 10, jobs.ROOT / "ci/share-gpu"]
    program = LOSES_A_RANK + textwrap.dedent(code)
    status, output = jobs.run(
        *launcher, sys.executable, "-c", program, signal_number, ROUNDEL_PEER_TIMEOUT_SECONDS="2"
    )
    assert status != 0, output
    assert "rank 1" in output
    return output


@pytest.fixture(params=["SIGKILL", "SIGSTOP"])
def loss(request):
    return int(getattr(jobs.signal, request.param))


@pytest.mark.parametrize("hardware_queues", ["8", "1"])
def test_no_stream_goes_on_with_an_unfinished_sum(loss, hardware_queues, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", hardware_queues)
    code = """
        try:
            print("read", hvd.synchronize(handle)[0].item())
        except RuntimeError as error:
            print("raised", error)
        sys.exit(1)
    """
    output = lose_a_rank(loss, code)
    has_ended = hardware_queues == "1" and "the GPU cannot be stopped" in output
    assert "[0]<stdout>:raised" in output or has_ended, output


def test_the_gpu_stays_readable_if_no_stream_has_waited(loss):
    code = """
        for wait in (hvd.barrier, lambda: hvd.synchronize(handle)):
            try:
                wait()
            except hvd.HorovodInternalError:
                print("saved", weights.sum().item())
        sys.exit(1)
    """
    output = lose_a_rank(loss, code)
    assert output.count("[0]<stdout>:saved 28.0") == 2, output
