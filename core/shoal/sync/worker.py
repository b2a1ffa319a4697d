"""What an algorithm works with."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.mesh import mesh
from shoal.errors import PluginError
from shoal.ops import Tensor
from shoal.sync import splits
from shoal.sync import variables as tools
from shoal.sync.algorithm import Wire
from shoal.sync.effects import Action, Effects, Values
from shoal.sync.gradients import Gradients
from shoal.sync.sparse import under_xla
from shoal.sync.variables import Held, Variable
from shoal.sync.versions import Versions

Combine = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]

_NEGLIGIBLE = 2.0**-20  # beside one example


class Worker:
    """This process's replica of the trainable variables, and its links to the other workers.

    Every list holds one tensor for each variable, and goes to native code as one operation. The
    workers are those along the mesh's data axis.
    """

    _learning_rate: Callable[[], Tensor]

    def __init__(
        self,
        variables: Sequence[Variable],
        slots: Sequence[Variable],
        descend: Callable[[Sequence[Tensor]], None],
        effects: Effects,
    ) -> None:
        self._variables, self._slots = variables, slots
        self._descend = descend
        self._effects = effects
        self._group = mesh().data
        self._versions = Versions(self._group)
        self._gradients: Gradients | None = None  # of the step in progress
        self._period: Any = None  # of the `every` in progress
        self._rank, self._size, self._updates = (
            tools.create((), tf.int64, name) for name in ("rank", "size", "updates")
        )

    @property
    def rank(self) -> Tensor:
        return self._effects.run(self._rank.read_value)

    @property
    def size(self) -> Tensor:
        return self._effects.run(self._size.read_value)

    @property
    def updates(self) -> Tensor:
        """The number of updates before this one, counting those of a restored optimizer."""
        return self._effects.run(self._updates.read_value)

    @property
    def examples(self) -> Tensor:
        """How much this worker's gradients count in this update, as a float64. 0 if it is idle."""
        if self._gradients is None:
            raise PluginError("worker.examples belongs to an update: read it in step")
        return ops.number(self._gradients.weight)

    @property
    def learning_rate(self) -> Tensor:
        """The rate that the next `descend` will use, as a float64."""
        return self._effects.run(lambda: ops.number(self._learning_rate()))

    @property
    def weights(self) -> list[Tensor]:
        return Held(self._effects.run(lambda: list(map(tools.read, self._variables))))

    @weights.setter
    def weights(self, values: Sequence[Tensor]) -> None:
        self._check_length(values, "weights")
        self._effects.run(lambda: tools.assign(self._variables, values))

    def zeros(self) -> list[Tensor]:
        return [tf.zeros(v.shape, v.dtype.base_dtype) for v in self._variables]

    def descend(self, gradients: Sequence[Tensor]) -> None:
        """Take one step of the wrapped optimizer, with its clipping, decay and schedule."""
        self._check_length(gradients, "gradients")
        self._descend(gradients)

    def portion(self) -> Tensor:
        """A collective: the factor that makes this worker's gradients count by its examples.

        It is for those that are compressed before an unweighted mean, and is 1 for equal batches.
        """
        examples = self.examples
        return tf.math.divide_no_nan(examples, self.mean([examples])[0])

    def mean(
        self, tensors: Sequence[Tensor], weight: Any = None, wire: Wire = None
    ) -> list[Tensor]:
        """The mean over workers, in which this one counts `weight` times.

        By default workers count equally, except in the list that `step` was given: that counts by
        its number of examples.
        """
        if weight is None and isinstance(tensors, Gradients):
            if wire is None:
                return self._mean_gradients(tensors)
            weight = tensors.weight
        weight = 1.0 if weight is None else weight
        return self._collective("all_reduce", tensors, op="mean", weight=weight, wire=wire)

    def average(self, share: Any = 1.0, weight: Any = None) -> None:
        """Move the weights a `share` of the way to their mean, in one pass.

        This worker counts `weight` times. If all give 0, they count equally.
        """
        weight = 1.0 if weight is None else tf.maximum(ops.number(weight), _NEGLIGIBLE)
        options = {"op": "mean", "weight": weight, "share": share}
        self._replace(self._collective("all_reduce", self._operands(), **options))

    def mix(
        self, tensors: Sequence[Tensor], push: bool = False, wire: Wire = None, step: Any = None
    ) -> list[Tensor]:
        """One round of `shoal.mix`, on the topology's graph for `step`.

        By default that is `updates`, or inside `every` the number of periods, so that no graph of a
        cycle is skipped.
        """
        if step is None:
            step = self.updates if self._period is None else self.updates // self._period
        return self._effects.run(lambda: ops.mix(self._group, tensors, step, push, wire=wire))

    def mix_weights(self, push: bool = False, wire: Wire = None, step: Any = None) -> None:
        """`mix` the weights, in place."""
        self._replace(self.mix(self._operands(), push, wire, step))

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Every worker's tensors, stacked along a new first axis."""
        return self._collective("all_gather", tensors)

    def exchange(self, tensors: Sequence[Tensor], to: Any, source: Any) -> list[Tensor]:
        """Send to one rank and receive from another, on all workers together. -1 is nobody."""
        overwrite = _disposable(tensors)
        return self._effects.run(
            lambda: ops.exchange(self._group, tensors, to, source, overwrite=overwrite)
        )

    def fold(self, tensors: Sequence[Tensor], combine: Combine) -> list[Tensor]:
        """Combine the workers' lists in pairs up a binary tree, and give all of them the result.

        Ranks 0 and 1 pair up, and 2 and 3, and then those two pairs. One without a partner waits
        for a later level.
        """
        rank, size = self.rank, self.size

        def level(distance: Tensor, *own: Tensor) -> list[Tensor]:
            place, nobody = rank % (2 * distance), tf.constant(-1, tf.int64)
            receives = tf.equal(place, 0) & (rank + distance < size)
            to = tf.where(tf.equal(place, distance), rank - distance, nobody)
            theirs = self.exchange(own, to, tf.where(receives, rank + distance, nobody))
            combined = self.choose(receives, lambda: combine(list(own), theirs), lambda: own)
            return [2 * distance, *combined]

        first = [tf.constant(1, tf.int64), *tensors]
        _, *result = self._effects.loop(lambda distance, *_: distance < size, level, first)
        return self._collective("broadcast", result)

    def barrier(self) -> None:
        self._collective("barrier", [])

    def publish(self, wire: Wire = None) -> None:
        """Offer the current weights to `fetch`, without waiting. Call it in `start` first."""
        weights, updates = self._operands(), self.updates + int(self._gradients is not None)
        self._effects.run(lambda: self._versions.publish(weights, updates, wire))

    def fetch(self, peer: Any, share: Any = 1.0, wire: Wire = None) -> list[Tensor]:
        """The whole version that `peer` published last on this `wire`, without waiting for it.

        A `share` below 1 blends it into this worker's weights, in the same pass.
        """
        return self._fetch(self.weights, peer, share, wire)

    def pull(self, peer: Any, share: Any = 1.0, wire: Wire = None) -> None:
        """Move the weights a `share` of the way to what `fetch` would give, in place."""
        self._replace(self._fetch(self.weights if wire else self._operands(), peer, share, wire))

    def blend(self, x: Sequence[Tensor], y: Sequence[Tensor], a: Any, b: Any) -> list[Tensor]:
        """`a * x + b * y` in one pass, written over a list that nothing else needs."""
        if not _disposable(y):  # XLA writes over the second
            x, y, a, b = y, x, b, a
        return self._effects.run(lambda: ops.blend(x, y, a, b))

    def scale(self, x: Sequence[Tensor], a: Any) -> list[Tensor]:
        return [tensor * tf.cast(ops.number(a), tensor.dtype) for tensor in x]

    def dot(self, x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
        """A float64 vector, with the dot product of each pair of tensors.

        For lists that are shaped like the weights, it covers the whole of each split variable.
        """
        shapes = [tensor.shape for tensor in x]
        if not splits.partition(self._variables)[1] or shapes != [v.shape for v in self._variables]:
            return ops.dot(x, y)
        return splits.whole_sums(ops.dot(x, y), self._variables)

    def cast(self, x: Sequence[Tensor], dtype: Any) -> list[Tensor]:
        return ops.cast(x, dtype)

    def unify(self) -> None:
        """Make all workers agree: on the mean weights and slots, and on rank 0's counters."""
        self._effects.run(lambda: tools.unify([*self._variables, *self._slots]))

    def when(self, condition: Tensor, then: Action, otherwise: Action | None = None) -> None:
        """Branch on a tensor. If a branch has a collective, all workers must take the same one."""
        self._effects.when(condition, then, otherwise)

    def choose(self, condition: Tensor, then: Values, otherwise: Values) -> list[Tensor]:
        """`when` for two functions that return lists of tensors."""
        return self._effects.choose(condition, then, otherwise)

    def at(self, update: Any, action: Action) -> None:
        self.when(tf.equal(self.updates, update), action)

    def every(self, period: Any, action: Action) -> None:
        """Run `action` in the last update of each `period`."""
        outer, self._period = self._period, period
        try:
            self.when(tf.equal((self.updates + 1) % period, 0), action)
        finally:
            self._period = outer

    def _operands(self) -> list[Any]:
        """The weights for an op that may overwrite them. Pass its results to `_replace`."""
        in_place = tools.suit_one_op(self._variables)
        return ops.InPlace(self._variables) if in_place else list(self.weights)

    def _replace(self, results: list[Tensor]) -> None:
        if results:
            self.weights = results

    def _fetch(self, weights: list[Any], peer: Any, share: Any, wire: Wire) -> list[Tensor]:
        updates = self.updates
        if self._gradients:
            peer = _after(self._gradients.sources(), peer)
        results, _ = self._effects.run(
            lambda: self._versions.fetch(weights, updates, peer, share, wire)
        )
        return results

    def _mean_gradients(self, gradients: Gradients) -> list[Tensor]:
        return self._effects.run(lambda: gradients.mean(self._group))

    def _collective(self, kind: str, tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
        options["overwrite"] = _disposable(tensors)
        return self._effects.run(lambda: ops.collective(self._group, kind, tensors, **options))[0]

    def _check_length(self, values: Sequence[Tensor], what: str) -> None:
        if len(values) != len(self._variables):
            raise PluginError(f"got {len(values)} {what} for {len(self._variables)} variables")


def _after(gradients: Sequence[Tensor], number: Any) -> Tensor:
    """`number`, once the backward pass has done with the weights, so that none need be copied."""
    if not under_xla():
        with tf.control_dependencies(gradients):
            return tf.identity(number)
    # XLA knows no order but that of data. The first layer's gradient is the last to be ready.
    first = tf.reduce_sum(tf.reshape(gradients[0], [-1])[:1])
    never = (first > 1) & (first < 0)  # in a form that XLA does not simplify
    return ops.number(number) + tf.cast(never, tf.float64)


def _disposable(tensors: Sequence[Tensor]) -> bool:
    """Whether XLA may write a result over them, without having to copy them first."""
    return not isinstance(tensors, Held)
