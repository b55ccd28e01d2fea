"""Which keys a dynamic table keeps, against a plain model of its rules."""

import collections
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from roundel.torch import sparse
from tables import optimizer_for, placements


def dynamic(**options):
    table = sparse.ShardedEmbedding(None, 2, optimizer=sparse.SGD(0.0), initializer=1, **options)
    return table, optimizer_for(table)


def step(table, optimizer, ids):
    """The ranks share the ids. Gives those that had a row."""
    own = torch.tensor(ids, dtype=torch.int64)[hvd.rank() :: hvd.size()]
    rows = table(own)
    rows.sum().backward()
    optimizer.step()
    return set(hvd.allgather(own[rows[:, 0] == 1]).tolist())


def keys_of(table):
    return table.gather()[0].tolist()


def test_any_key_will_do():
    keys = [-(2**63), -1, 0, 2**32, 2**63 - 1]
    table, optimizer = dynamic()
    assert step(table, optimizer, keys) == set(keys)
    assert keys_of(table) == keys


def test_evaluation_inserts_and_counts_nothing():
    table, optimizer = dynamic(admit_after=2)
    step(table, optimizer, [1, 1, 2])
    assert step(table.eval(), optimizer, [1, 2, 2, 3, 3, 3]) == {1}
    assert step(table.train(), optimizer, [3]) == set()
    assert keys_of(table) == [1]


def test_recomputed_and_frozen_lookups_count_nothing():
    table, _ = dynamic(admit_after=hvd.size() + 1)
    ids = torch.tensor([1])
    checkpoint(lambda: table(ids).sin(), use_reentrant=False).sum().backward()
    table.requires_grad_(False)(ids)
    assert keys_of(table) == []


@pytest.mark.parametrize("seed", range(4))
def test_admission_and_expiry(seed):
    chance, lifetime = random.Random(seed), [1, 3, 9, 17][seed]
    table, optimizer = dynamic(admit_after=3, expire_after=lifetime, placement=placements()[seed])
    sightings, last_seen = collections.Counter(), {}
    for now in range(30):
        ids = [chance.randrange(8 * lifetime) for _ in range(8)]
        sightings.update(ids)
        last_seen.update(dict.fromkeys(ids, now))
        assert step(table, optimizer, ids) == {key for key in ids if sightings[key] >= 3}
        for key in [key for key, then in last_seen.items() if now - then >= lifetime]:
            del sightings[key], last_seen[key]
        if now % 10 == 9:
            assert keys_of(table) == sorted(key for key in sightings if sightings[key] >= 3)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_capacity_evicts_the_same_keys_under_any_placement(eviction):
    chance = random.Random(0)
    tables = [dynamic(capacity=32, eviction=eviction, placement=p) for p in placements()]
    sightings, last_seen = collections.Counter(), {}

    def standing(key):
        return (last_seen[key], sightings[key])[:: 1 if eviction == "lru" else -1]

    for now in range(12):
        ids = [int(chance.paretovariate(0.3)) % 200 for _ in range(20)]
        sightings.update(ids)
        last_seen.update(dict.fromkeys(ids, now))
        for table, optimizer in tables:
            step(table, optimizer, ids)
        kept, *others = [keys_of(table) for table, _ in tables]
        assert others == [kept] * 3
        assert len(kept) == (30 if len(sightings) > 32 else len(sightings))
        for key in sightings.keys() - kept:
            assert standing(key) <= min(map(standing, kept))
            del sightings[key]
    assert len(last_seen) > 40
