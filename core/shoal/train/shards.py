"""Divides the training set into logical shards, and keeps the position in them."""

from collections.abc import Iterator, Sequence

import numpy as np

from shoal.data.dataset import Array, Dataset
from shoal.errors import ConfigError
from shoal.train.config import Sharding
from shoal.train.sharding import epoch_order


def divide(dataset: Dataset, settings: Sharding, seed: int) -> Array:
    """The shard of each training example. No shard is empty."""
    length, count = dataset.length("train"), settings.shards or 1
    if count > length:
        raise ConfigError(f"sharding.shards={count} is more than the {length} training examples.")
    owners = np.zeros(length, np.min_scalar_type(count))
    if count == 1:
        return owners
    random = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
    sizes = settings.size_ratio ** -np.linspace(0, 1, count)
    sizes /= sizes.sum()
    for members in _classes(dataset, random.permutation(length), settings.alpha is not None):
        shares = sizes
        if settings.alpha is not None:
            shares = random.dirichlet(settings.alpha * count * sizes)
        ends = np.rint(np.cumsum(shares[:-1]) * len(members)).astype(int)
        owners[members] = np.repeat(np.arange(count), np.diff([0, *ends, len(members)]))
    return _with_none_empty(owners, count)


def _classes(dataset: Dataset, order: Array, by_label: bool) -> list[Array]:
    if not by_label:
        return [order]
    if dataset.label_shape:
        raise ConfigError(
            f"sharding.alpha needs one label for each example, and {type(dataset).__name__} has "
            "a sequence of them. Use sharding.size_ratio alone."
        )
    labels = np.asarray(dataset.read_labels("train")).reshape(-1)[order]
    _, counts = np.unique(labels, return_counts=True)
    return np.split(order[np.argsort(labels, kind="stable")], np.cumsum(counts[:-1]))


def _with_none_empty(owners: Array, count: int) -> Array:
    """An empty shard takes one example, from the largest shards that can spare one."""
    sizes = np.bincount(owners, minlength=count)
    if len(empty := np.flatnonzero(sizes == 0)):
        owners[np.argsort(-_places(owners, sizes), kind="stable")[: len(empty)]] = empty
    return owners


def _places(owners: Array, sizes: Array) -> Array:
    """For each entry, the number of earlier ones in the same shard."""
    places = np.empty(len(owners), np.int64)
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    places[np.argsort(owners, kind="stable")] = np.arange(len(owners)) - starts
    return places


class Position:
    """How far training has read: the epoch, and a cursor in each shard's order for that epoch.

    The shards are interleaved in proportion to their sizes, so they end an epoch together. The
    order depends on neither the workers nor the batch size, which may change at any point.
    """

    def __init__(
        self, owners: Array, seed: int, epoch: int = 0, cursors: Sequence[int] = ()
    ) -> None:
        self._owners, self._seed = owners, seed
        self.sizes = np.bincount(owners)
        self.length = len(owners)
        self._begin(epoch)
        self._offset = sum(cursors)

    @property
    def cursors(self) -> list[int]:
        read = self._owners[self._order[: self._offset]]
        return list(map(int, np.bincount(read, minlength=len(self.sizes))))

    @property
    def left(self) -> int:
        """The examples that this epoch still has."""
        return self.length - self._offset

    @property
    def samples(self) -> int:
        return self.epoch * self.length + self._offset

    @property
    def epochs(self) -> float:
        return self.samples / self.length

    def advance(self, examples: int) -> None:
        self._offset += examples
        if self.left == 0:
            self._begin(self.epoch + 1)

    def batches(self, global_batch_size: int, rank: int, size: int) -> Iterator[Array]:
        """A rank's part of each global batch that is left in this epoch. Parts may be empty.

        With more shards than workers, each worker has several. With fewer, workers share one.
        """
        order, groups = self._order[self._offset :], min(len(self.sizes), size)
        turn, group = divmod(rank, groups)
        sharers = len(range(group, size, groups))

        def part(start: int) -> Array:
            batch = order[start : start + global_batch_size]
            ours = batch if groups == 1 else batch[self._owners[batch] % groups == group]
            return ours[turn::sharers]

        return map(part, range(0, len(order), global_batch_size))

    def _begin(self, epoch: int) -> None:
        order = epoch_order(self.length, self._seed, epoch)
        if len(self.sizes) > 1:
            owners = self._owners[order]
            due = (_places(owners, self.sizes) + 0.5) / self.sizes[owners]
            order = order[np.lexsort((owners, due))]
        self.epoch, self._order, self._offset = epoch, order, 0
