"""A worker's side of the one-sided store."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.comm.objects import gather_objects
from shoal.comm.store import Store
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.algorithm import Wire


class Versions:
    """Publishes and fetches weights, and adds up how stale they were. Methods return their ops."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._stores: dict[Wire, Store] = {}
        self.staleness = tools.create([2], tf.float64, "staleness")  # its sum, and the fetches

    def reset(self) -> list[Any]:
        return tools.assign([self.staleness], [tf.zeros(2, tf.float64)])

    def reopen(self) -> None:
        """A collective: give the group's present members rank 0's stores, with nothing in them."""
        own = [[wire, store.lengths] for wire, store in self._stores.items()]
        for wire, lengths in gather_objects(own, self._group)[0]:
            if wire in self._stores:
                self._stores[wire].open()
            else:
                self._stores[wire] = Store(self._group, lengths)

    def publish(self, weights: Sequence[Tensor], updates: Tensor, wire: Wire) -> Tensor:
        sent = _narrowed(weights, wire)
        return ops.publish(self._store(sent, wire), sent, updates)

    def fetch(
        self, weights: Sequence[Tensor], updates: Tensor, peer: Any, share: Any, wire: Wire
    ) -> tuple[list[Tensor], Any]:
        own = _narrowed(weights, wire)
        a, b = (0, 1) if wire else (1 - share, share)
        results, version = ops.fetch(self._store(own, wire), own, peer, a, b)
        if wire:  # both sides are rounded, so weights that agree keep their low bits
            theirs, ours = (_widened(values, weights) for values in (results, own))
            results = ops.blend(weights, ops.blend(ours, theirs, -1, 1), 1, share)
        behind = tf.cast(tf.maximum(updates - version, 0), tf.float64)
        return results, self.staleness.assign_add(tf.stack([behind, 1]), read_value=False)

    def _store(self, values: Sequence[Tensor], wire: Wire) -> Store:
        if wire not in self._stores:
            lengths = [value.shape.num_elements() * value.dtype.size for value in values]
            self._stores[wire] = Store(self._group, lengths)
        return self._stores[wire]


def _narrowed(weights: Sequence[Tensor], wire: Wire) -> Sequence[Tensor]:
    return ops.cast(weights, wire) if wire else weights


def _widened(values: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    return [tf.cast(value, weight.dtype) for value, weight in zip(values, weights, strict=True)]
