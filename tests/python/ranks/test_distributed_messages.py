"""send and recv of the torch.distributed back end."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from test_distributed import _default_group, of_rank, own  # noqa: F401

pytestmark = pytest.mark.usefixtures("several_ranks")


def round_a_ring(sent, buffer, any_source=False):
    size, rank = hvd.size(), hvd.rank()
    work = dist.isend(sent, (rank + 1) % size)
    try:
        assert dist.recv(buffer, None if any_source else (rank - 1) % size) == (rank - 1) % size
    finally:
        work.wait()
    return buffer


@pytest.fixture(params=[False, True], ids=["from one", "from any"])
def any_source(request):
    return request.param


def test_messages_round_a_ring():
    size, rank = hvd.size(), hvd.rank()
    works = [dist.isend(own(2) + count, (rank + 1) % size) for count in range(2)]
    for count in range(2):
        tensor = torch.zeros(2)
        dist.recv(tensor, (rank - 1) % size)
        assert torch.equal(tensor, of_rank((rank - 1) % size, 2) + count)
    assert all(work.wait() for work in works)


def test_batched_messages_of_other_shapes():
    size, rank, tensor = hvd.size(), hvd.rank(), torch.zeros(6)
    batch = [
        dist.P2POp(dist.isend, own(2, 3), (rank + 1) % size),
        dist.P2POp(dist.irecv, tensor, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(tensor, of_rank((rank - 1) % size, 6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("step", [1, 2])
def test_a_larger_buffer_keeps_its_rest(any_source, dtype, step):
    buffer = torch.zeros(5 * step, dtype=dtype)[::step]
    round_a_ring(own(3, step).to(dtype)[:, 0], buffer, any_source)
    expected = of_rank((hvd.rank() - 1) % hvd.size(), 3, step)[:, 0]
    assert torch.equal(buffer, torch.cat([expected, torch.zeros(2)]).to(dtype))


def test_scalars_empty_tensors_and_bytes(any_source):
    assert round_a_ring(torch.tensor(3), torch.tensor(0), any_source) == 3
    assert round_a_ring(torch.ones(0), torch.zeros(1), any_source) == 0
    data = round_a_ring(torch.tensor([1.5]), torch.zeros(4, dtype=torch.uint8), any_source)
    assert data.view(torch.float32) == 1.5


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [(torch.zeros(2), r"12 bytes|\[12\]"), (torch.zeros(3).int(), "holds torch.float32")],
)
def test_a_buffer_that_does_not_fit_fails_only_its_receive(any_source, buffer, cause):
    with pytest.raises(ValueError, match=cause):
        round_a_ring(own(3), buffer, any_source)
    assert round_a_ring(torch.ones(1), torch.zeros(1), any_source) == 1


def test_receives_from_any_source_take_each_ranks_messages_in_order():
    others, count = range(1, hvd.size()), 3
    if hvd.rank() == 0:
        buffers = torch.zeros(count * len(others), 2)
        works = [dist.irecv(buffer, tag=5) for buffer in buffers]
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match="Timed out"):
            works[0].wait(timedelta(milliseconds=10))
    dist.barrier()
    for number in range(count if hvd.rank() else 0):
        dist.send(torch.tensor([float(hvd.rank()), number]), 0, tag=5)
    dist.barrier()  # The sends end although nothing has waited for the receives.
    if hvd.rank() == 0:
        assert all(work.wait() for work in reversed(works))
        assert [work._source_rank() for work in works] == buffers[:, 0].tolist()
        for rank in others:
            assert buffers[buffers[:, 0] == rank, 1].tolist() == list(range(count))


def test_a_named_source_after_any_source_with_another_dtype():
    last = hvd.size() - 1
    if hvd.rank() == last:
        dist.send(torch.ones(1), 0, tag=6)
    elif hvd.rank() == 0:
        assert dist.recv(torch.zeros(1), tag=6) == last
    dist.barrier()
    if hvd.rank():
        dist.send(torch.tensor([hvd.rank()]), 0, tag=6)
    for rank in range(0 if hvd.rank() else last, 0, -1):
        work = dist.irecv(value := torch.tensor([0]), rank, tag=6)
        assert work.wait()
        assert work.source_rank() == value == rank


def test_a_receive_outlasts_a_join():
    work = dist.irecv(value := torch.zeros(1), tag=7) if hvd.rank() == 0 else None
    hvd.join()
    if hvd.rank() == 1:
        dist.send(torch.ones(1), 0, tag=7)
    assert hvd.rank() or (work.wait() and value == 1)
    dist.barrier()


def test_a_receive_from_any_source_that_timed_out_takes_no_message():
    group = dist.new_group(timeout=timedelta(milliseconds=10))
    if hvd.rank() == 0:
        failed = dist.irecv(torch.zeros(1), group=group)
        with pytest.raises(RuntimeError, match="Timed out"):
            failed.wait()
        assert failed.is_completed()
        assert not failed.is_success()
    group.set_timeout(timedelta(seconds=20))
    dist.barrier()
    if hvd.rank() == 1:
        dist.send(torch.ones(1), 0, group)
    elif hvd.rank() == 0:
        work = dist.irecv(torch.zeros(1), group=group)
        assert work.result()[0] == work.source_rank() == 1
        assert work.is_success()
