"""Rows of 16 bits, more fused optimizers, and strings as keys."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import roundel.torch as hvd
from roundel.torch import sparse
from tables import assert_holds, optimizer_for, placements, table_of, weights_for

NARROW = [torch.bfloat16, torch.float16]
ROWS = weights_for(9, 19)


def train(table, gradients):
    """Each step gives all rows one of these gradients."""
    optimizer = optimizer_for(table)
    for gradient in gradients:
        table(torch.arange(len(gradient))).backward(gradient)
        optimizer.step()
    return table.gather()[1]


def fused(rows, optimizer, **options):
    return sparse.ShardedEmbedding.from_pretrained(rows, optimizer=optimizer, **options)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kind", ["fused", "dynamic"])
def test_rows_of_16_bits_are_stored_exactly_and_saved_whole(kind, dtype, tmp_path):
    rows = ROWS * 10.0 ** torch.arange(-7, 2)[:, None]  # Some are subnormal in float16.
    rows[0, :2] = torch.tensor([torch.inf, -0.0])
    table = table_of(rows, kind, dtype=dtype, placement="rows")
    assert torch.equal(table(torch.arange(9)), rows.to(dtype).float())
    assert torch.equal(train(table, [torch.zeros_like(rows)]), rows.to(dtype).float())
    sparse.save(folder := hvd.broadcast_object(tmp_path), table)
    sparse.load(folder, wide := table_of(ROWS, kind))
    assert_holds(wide, rows.to(dtype).float(), rtol=0, atol=0)
    hvd.barrier()


@pytest.mark.parametrize("compression", [hvd.Compression.none, hvd.Compression.fp16])
@pytest.mark.parametrize("width", [19, 64])
def test_rows_of_16_bits_share_a_lookup_with_others(compression, width):
    rows = weights_for(9, width).bfloat16().float().clamp(min=2**-4)  # All dtypes hold these.
    bag = {"module": sparse.ShardedEmbeddingBag, "mode": "sum"}
    tables = {
        "plain": table_of(rows, "fused", dtype=torch.bfloat16, placement="rows"),
        "wide": table_of(rows, "fused", placement="rows"),
        "bag": table_of(rows, "dynamic", dtype=torch.float16, **bag),
    }
    collection = sparse.ShardedEmbeddingCollection(tables, compression=compression)
    ids, weights = torch.arange(9).repeat(1000), torch.full((1, 3), 0.5, requires_grad=True)
    outputs = collection({"plain": ids, "wide": ids, "bag": (ids[None, :3], None, weights)})
    expected = {"plain": rows[ids], "wide": rows[ids], "bag": rows[:3].sum(0, keepdim=True) / 2}
    assert_close(outputs, expected)
    outputs["bag"].sum().backward()
    assert_close(weights.grad[0], rows[:3].sum(1))


@pytest.mark.parametrize(
    ("dtype", "start", "unit"),
    [(torch.bfloat16, -1.5, 2**-7), (torch.float16, 1.5, 2**-10), (torch.float16, 2**-20, 2**-24)],
)
def test_steps_far_below_the_last_place_add_up(dtype, start, unit):
    rows = torch.full((200, 40), start)
    gradients = [torch.full_like(rows, unit / 16)] * 8
    results = [
        train(fused(rows, sparse.SGD(1), dtype=dtype, name="t", placement=placement), gradients)
        for placement in placements()[:3]
    ]
    moves = (start - results[0].double()) / unit
    # Each value moves as the sum of 8 draws that are 1 with odds of 1 in 16.
    assert moves.mean().item() == pytest.approx(0.5, abs=0.03)
    assert moves.var().item() == pytest.approx(8 * 15 / 256, abs=0.05)
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("dtype", NARROW)
def test_adam_on_rows_of_16_bits_stays_near_float32(dtype):
    gradients = [weights_for(9, 19, seed) for seed in (1, 2, 3)]
    results = [
        train(fused(ROWS, sparse.Adam(0.1), dtype=d), gradients) for d in (dtype, ROWS.dtype)
    ]
    assert_close(*results, rtol=0, atol=16 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8])
def test_a_dtype_that_an_unfused_table_cannot_have_is_refused(dtype):
    with pytest.raises(ValueError, match=r"need a fused optimizer|float32"):
        sparse.ShardedEmbedding(4, 2, dtype=dtype)


def test_adamw():
    gradients = [weights_for(9, 19, seed) for seed in (1, 2, 3)]
    expected = ROWS.clone()
    optimizer = torch.optim.AdamW([expected], 0.1, eps=1e-12, weight_decay=0.3)
    for expected.grad in gradients:
        optimizer.step()
    table = fused(torch.cat([ROWS, ROWS]), sparse.AdamW(0.1, eps=1e-12, weight_decay=0.3))
    assert_close(train(table, gradients), torch.cat([expected, ROWS]))


def test_ftrl():
    """Algorithm 1 of McMahan and others (2013), with Keras's factor of 2 on l2, and shrinkage."""
    rate, l1, l2, shrinkage, beta = 0.5, 0.8, 0.1, 0.05, 0.3
    gradients = [weights_for(9, 19, seed) for seed in (1, 2, 3)]
    w, z, n = ROWS.double(), 0, torch.tensor(0.1)
    for g in gradients:
        z = z + g + 2 * shrinkage * w - ((n + g**2).sqrt() - n.sqrt()) / rate * w
        n = n + g**2
        w = torch.where(
            z.abs() <= l1, 0, -(z - z.sign() * l1) / ((beta + n.sqrt()) / rate + 2 * l2)
        )
    optimizer = sparse.Ftrl(rate, l1=l1, l2=l2, l2_shrinkage=shrinkage, beta=beta)
    rows = train(fused(ROWS, optimizer), gradients)
    assert_close(rows, w.float())
    assert 0 < (rows == 0).sum() < rows.numel()
    assert torch.equal(train(fused(ROWS, sparse.Ftrl(0)), gradients), ROWS)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.5, "nesterov": True}),
        ("Adamax", {"betas": (0.8, 0.5), "eps": 1e-9}),
        ("Adadelta", {"rho": 0.8, "eps": 0.01}),
    ],
)
def test_optimizers_that_pytorch_has_too_and_their_checkpoints(name, settings, tmp_path):
    gradients = [weights_for(9, 19, seed) for seed in (1, 2, 3)]
    expected = ROWS.clone()
    reference = getattr(torch.optim, name)([expected], 0.3, **settings)
    for expected.grad in gradients:
        reference.step()
    first, second = (fused(ROWS, getattr(sparse, name)(0.3, **settings)) for _ in range(2))
    train(first, gradients[:2])
    sparse.save(folder := hvd.broadcast_object(tmp_path), first)
    sparse.load(folder, second)
    assert_close(train(second, gradients[2:]), expected)
    hvd.barrier()


def test_strings_as_keys():
    words = ["", "é", "more than eight bytes"]
    table = fused(ROWS[:3], sparse.SGD(), keys=words).eval()
    assert torch.equal(table([words, words[::-1]]), torch.stack([ROWS[:3], ROWS[:3].flip(0)]))
    assert torch.equal(table(np.array(["é", "unknown"])), torch.stack([ROWS[1], ROWS[1] * 0]))
    assert table([]).shape == (0, 19)
    bag = sparse.ShardedEmbeddingBag.from_pretrained(ROWS[:3], keys=words, optimizer=sparse.SGD())
    tables = sparse.ShardedEmbeddingCollection({"one": table, "bag": bag})
    rows = tables({"one": words, "bag": (words, torch.tensor([0]))})
    assert_close(rows, {"one": ROWS[:3], "bag": ROWS[:3].mean(0, keepdim=True)})
    assert torch.equal(sparse.to_local(table)(sparse.keys_of(words)), ROWS[:3])
    with pytest.raises(TypeError, match="strings need num_embeddings=None"):
        sparse.ShardedEmbedding(4, 2)(words)
    with pytest.raises(TypeError, match="must have one length"):
        table([words, words[1:]])
