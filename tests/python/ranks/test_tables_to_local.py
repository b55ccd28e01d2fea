"""Models whose tables have been made whole."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch import sparse
from tables import KINDS, Model, placements, table_of, weights_for

ROWS = weights_for(9, 3)
IDS, OFFSETS = torch.tensor([4, 0, 2, 2, 8, 7]), torch.tensor([0, 2, 2, 4])
WEIGHTS = torch.linspace(0.5, 2, 6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", [None, "sum", "mean", "sqrtn"])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 2}, {"compression": hvd.Compression.bf16}], ids=list
)
def test_it_predicts_the_same(kind, mode, options):
    bag = {"module": sparse.ShardedEmbeddingBag, "mode": mode} if mode else {}
    table = table_of(ROWS, kind, placement="rows", **options, **bag).eval()
    local = sparse.to_local(table)
    ids = torch.where(IDS == 7, -(2**62), IDS) if kind == "dynamic" else IDS
    inputs = [(ids.view(2, 3),), (ids.view(2, 3).int().abs(),)]
    if mode:
        inputs += [
            (ids, OFFSETS),
            (ids, OFFSETS, WEIGHTS),
            (ids.view(3, 2), None, WEIGHTS.view(3, 2)),
        ]
    for given in inputs:
        assert_close(local(*given), table(*given))
    if kind != "dynamic" and mode in (None, "sum") and "compression" not in options:
        assert type(local) is (nn.EmbeddingBag if mode else nn.Embedding)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("placement", range(3))
def test_a_table_of_several_pieces_on_one_rank(kind, placement):
    rows, root = weights_for(1100, 512), hvd.size() - 1
    local = sparse.to_local(table_of(rows, kind, placement=placements()[placement]), root_rank=root)
    if hvd.rank() == root:
        assert torch.equal(local(torch.arange(1100)), rows)
    else:
        assert local is None


@pytest.mark.parametrize("kind", KINDS)
def test_rows_of_16_and_of_8_bits(kind):
    rows = ROWS * torch.arange(9.0)[:, None] ** 3
    table, ids = table_of(rows, kind, placement="rows"), torch.arange(9)
    half, int8 = (sparse.to_local(table, dtype=dtype) for dtype in (torch.float16, "int8"))
    assert (half.weight.dtype, int8.weight.dtype) == (torch.float16, torch.int8)
    assert torch.equal(half(ids), rows.half().float())
    steps = rows.abs().amax(1, keepdim=True) / 127
    assert ((int8(ids) - rows).abs() <= steps * 0.5001).all()
    with pytest.raises(ValueError, match="float16 cannot hold"):
        sparse.to_local(table_of(ROWS * 1e6, kind), dtype=torch.float16)
    with pytest.raises(ValueError, match="dtype must be one of"):
        sparse.to_local(table, dtype=torch.float64)


def test_an_empty_dynamic_table_gives_zeros():
    table = sparse.ShardedEmbedding(None, 2, optimizer=sparse.SGD())
    assert not sparse.to_local(table, dtype=torch.int8)(torch.tensor([0, 5])).any()


def test_the_model_stays_as_it_is_and_shared_tables_stay_shared():
    model = Model(table_of(ROWS, "fused"))
    model.again = model.table
    local = sparse.to_local(model)
    assert local.again is local.table
    assert isinstance(model.table, sparse.Table)
    assert local.head.weight is not model.head.weight
    assert_close(local(IDS), model(IDS))


def test_the_copy_is_ready_to_predict():
    local = sparse.to_local(nn.Sequential(table_of(ROWS, "dynamic"), nn.Dropout()))
    assert torch.equal(local(IDS), ROWS[IDS])
    assert local[0].embedding_dim == 3
    with pytest.raises(TypeError, match="keys_of"):
        local(["a"])


def test_code_that_the_copy_would_lose_is_refused():
    class Doubled(sparse.ShardedEmbedding):
        def forward(self, input):
            return 2 * super().forward(input)

    hooked = table_of(ROWS, "unfused")
    hooked.register_forward_hook(lambda _module, _input, rows: 2 * rows)
    for table in (Doubled(9, 3), hooked):
        with pytest.raises(ValueError, match="move that code to a module that holds"):
            sparse.to_local(table)


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = sparse.ShardedEmbeddingCollection(
            {
                "static": table_of(ROWS, "unfused"),
                "dynamic": table_of(ROWS[:5], "dynamic"),
                "bag": table_of(ROWS, "dynamic", module=sparse.ShardedEmbeddingBag),
            }
        )

    def forward(self, ids, offsets):
        rows = self.tables({"static": ids, "dynamic": ids, "bag": (ids, offsets)})
        return (rows["static"] + rows["dynamic"]) @ rows["bag"].T


SERVE = """
import sys, torch
ids, offsets, expected = torch.load(sys.argv[2])
torch.testing.assert_close(torch.export.load(sys.argv[1]).module()(ids, offsets), expected)
assert "roundel" not in sys.modules
"""


@pytest.mark.slow
def test_an_export_is_served_without_roundel(tmp_path):
    model = Ranker().eval()
    expected, local = model(IDS[1:], OFFSETS[:3]).detach(), sparse.to_local(model, root_rank=0)
    if torch.__version__ < "2.4":  # Its export has no dynamic shapes.
        assert local is None or torch.allclose(local(IDS[1:], OFFSETS[:3]), expected)
    elif local is not None:
        shapes = [{0: torch.export.Dim(name)} for name in ("ids", "bags")]
        program = torch.export.export(local, (IDS, OFFSETS), dynamic_shapes=shapes)
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save((IDS[1:], OFFSETS[:3], expected), tmp_path / "sample")
        command = [sys.executable, "-c", SERVE, tmp_path / "model.pt2", tmp_path / "sample"]
        subprocess.run(command, check=True, timeout=120)
    hvd.barrier()
