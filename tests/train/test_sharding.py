from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.train import sharding


@given(length=st.integers(1, 300), batch=st.integers(1, 40), size=st.integers(1, 8))
def test_shards_are_disjoint_cover_everything_and_have_equal_numbers_of_batches(
    length, batch, size
):
    order = sharding.epoch_order(length, seed=3, epoch=1)
    shards = [list(sharding.shard(order, batch, rank, size)) for rank in range(size)]
    assert sorted(np.concatenate([part for shard in shards for part in shard])) == list(
        range(length)
    )
    for number, parts in enumerate(zip(*shards, strict=True)):
        assert set(np.concatenate(parts)) == set(order[number * batch : (number + 1) * batch])
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    orders = [tuple(sharding.epoch_order(101, *key)) for key in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert orders[0] == orders[1] and len(set(orders)) == 3


def test_reading_ahead_gives_each_batch_its_own_examples():
    dataset = shoal.create("dataset", "mnist_sample")
    batches = [*sharding.shard(sharding.epoch_order(5000, 0, 0), 64, 0, 1), np.arange(0)]
    for indices, (x, y) in zip(batches, sharding.read(dataset, "train", batches), strict=True):
        expected = dataset.examples("train", indices)
        np.testing.assert_array_equal(x, expected[0])
        np.testing.assert_array_equal(y, expected[1])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 3], "label 3, but its classes are 0 to 2"),
        ([0.5, 1], "label 0.5"),
        ([[1, 0]] * 2, "shape"),
    ],
)
def test_labels_that_are_not_class_numbers_are_refused(labels, message):
    def giving(labels):
        return SimpleNamespace(
            classes=3, label_shape=(), examples=lambda *_: (np.ones((2, 4)), labels)
        )

    with pytest.raises(shoal.DataError, match=message):
        sharding.examples(giving(labels), "train", np.arange(2))
    assert sharding.examples(giving([[2], [0]]), "train", np.arange(2))[1].tolist() == [2, 0]
