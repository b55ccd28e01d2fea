"""Exports of what has changed in a table."""

import json
import shutil
import struct

import pytest
import torch

import roundel.torch as hvd
from roundel.sparse import apply_deltas, export
from roundel.torch import sparse
from tables import optimizer_for

BATCHES = [[0, 1, 2, 3], [2, 5], [], [0, 6]]


def history(folder, rows):
    """After each batch, rank 0 writes a full export, and a delta since the batch before."""
    options = {} if rows else {"optimizer": sparse.SGD(), "expire_after": 2}
    table = sparse.ShardedEmbedding(rows, 3, name="t", placement="rows", **options)
    optimizer, chain = optimizer_for(table), [folder / "full0"]
    for step, batch in enumerate(BATCHES):
        optimizer.zero_grad()
        table(torch.tensor(batch, dtype=torch.int64)).sum().backward()
        optimizer.step()
        sparse.save(folder / "checkpoint", table)
        if hvd.rank() == 0:
            export(folder / "checkpoint", "t", folder / f"full{step}")
            if step:
                export(folder / "checkpoint", "t", folder / f"delta{step}", since=chain)
                chain.append(folder / f"delta{step}")
    own = folder / f"rank{hvd.rank()}"
    hvd.barrier()
    return shutil.copy(folder / "full0", own), *(folder / f"delta{step}" for step in (1, 2, 3))


@pytest.fixture
def folder(tmp_path):
    yield hvd.broadcast_object(tmp_path)
    hvd.barrier()


def integers(file, name):
    data = file.read_bytes()
    [length] = struct.unpack_from("<Q", data)
    first, end = json.loads(data[8 : 8 + length])[name]["data_offsets"]
    return list(struct.unpack_from(f"<{(end - first) // 8}q", data, 8 + length + first))


@pytest.mark.parametrize("rows", [7, None])
def test_a_chain_of_deltas_equals_a_full_export(folder, rows):
    served, *deltas = history(folder, rows)
    assert [integers(delta, "keys") for delta in deltas] == BATCHES[1:]
    removed = [[], [], []] if rows else [[], [0, 1, 3], [2, 5]]
    assert [integers(delta, "removed") for delta in deltas] == removed
    apply_deltas(served, deltas[0])
    assert served.read_bytes() == (folder / "full1").read_bytes()
    served.chmod(0o600)
    (link := served.with_suffix(".link")).symlink_to(served)
    apply_deltas(link, deltas[1:])
    assert served.stat().st_mode & 0o777 == 0o600
    assert served.read_bytes() == (folder / "full3").read_bytes()


@pytest.mark.parametrize("rows", [7, None])
def test_a_delta_that_does_not_follow_is_refused(folder, rows):
    served, one, two, three = history(folder, rows)
    damaged = served.with_suffix(".damaged")
    damaged.write_bytes(one.read_bytes()[:-1] + b"x")
    for deltas in ([two], [one, three], [one, one], [one, two, two], [two, one]):
        with pytest.raises(ValueError, match="missing, repeated or out of order"):
            apply_deltas(served, deltas)
    for call, message in [
        (lambda: apply_deltas(served, damaged), "a delta is damaged"),
        (lambda: apply_deltas(served, folder / "full1"), "not a delta"),
        (lambda: apply_deltas(one, two), "give the full export first"),
        (lambda: export(folder / "checkpoint", "t", served, since=served), "would overwrite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert served.read_bytes() == (folder / "full0").read_bytes()
