import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.train.config import Sharding
from shoal.train.shards import Position, divide


def labelled(length, classes=10, label_shape=()):
    """It has no `examples`: shards are made without reading any input."""
    labels = np.arange(length) % classes
    return SimpleNamespace(
        length=lambda _: length, read_labels=lambda _: labels, label_shape=label_shape
    )


@given(
    length=st.integers(8, 120),
    shards=st.integers(1, 8),
    alpha=st.sampled_from([None, 1e-6, 0.5]),
    changes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 30)), min_size=1, max_size=5),
)
def test_no_change_of_workers_or_batch_size_skips_or_repeats_an_example(
    length, shards, alpha, changes
):
    owners = divide(labelled(length), Sharding(shards=shards, alpha=alpha, size_ratio=3), seed=1)
    assert set(owners) == set(range(shards))
    position, seen = Position(owners, seed=1), [[], []]
    for size, batch in itertools.cycle(changes):
        position = Position(owners, 1, position.epoch, position.cursors)  # as a resume does
        if position.epoch == 2:
            break
        assert position.cursors == [sum(owners[seen[position.epoch]] == s) for s in range(shards)]
        parts = [next(position.batches(batch, rank, size)) for rank in range(size)]
        for rank, part in enumerate(parts):
            assert all(s % size == rank or rank % shards == s for s in owners[part])
        assert sum(map(len, parts)) == min(batch, position.left)
        seen[position.epoch] += np.concatenate(parts).tolist()
        position.advance(sum(map(len, parts)))
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(length))


def test_sizes_follow_the_ratio_and_every_batch_follows_the_sizes():
    owners = divide(labelled(7000), Sharding(shards=3, size_ratio=4), seed=0)
    assert np.bincount(owners).tolist() == [4000, 2000, 1000]
    position = Position(owners, seed=0)
    for rank, share in enumerate([40, 20, 10]):
        assert set(map(len, position.batches(70, rank, 3))) == {share}


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_each_class_is_divided_by_a_dirichlet_draw(alpha):
    dataset = labelled(400_000, classes=400)
    owners = divide(dataset, Sharding(shards=4, alpha=alpha), seed=0)
    shares = np.bincount(dataset.read_labels("train") * 4 + owners, minlength=1600) / 1000
    assert shares.var() == pytest.approx(1 / 4 * 3 / 4 / (4 * alpha + 1), rel=0.15)


def test_the_shards_depend_on_the_seed_alone():
    settings = Sharding(shards=3, alpha=0.5)
    first, again, other = (tuple(divide(labelled(101), settings, seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_memory_is_a_few_indices_for_each_example():
    dataset = labelled(200_000)
    tracemalloc.start()
    Position(divide(dataset, Sharding(shards=1000, alpha=0.1), seed=0), seed=0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200_000 * 8 * 8


def test_shards_that_cannot_be_made_are_refused():
    with pytest.raises(shoal.ConfigError, match="shards=6 is more than the 5 training examples"):
        divide(labelled(5), Sharding(shards=6), seed=0)
    with pytest.raises(shoal.ConfigError, match="one label for each example"):
        divide(labelled(5, label_shape=(3,)), Sharding(shards=2, alpha=1), seed=0)
