"""The path from one batch's gradients to an algorithm's step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.bypass import Bypass
from shoal.comm.collectives import broadcast
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import batch, buckets, bypassing, sparse, splits
from shoal.sync import variables as tools
from shoal.sync.accumulator import Accumulator
from shoal.sync.adapters.base import Adapter
from shoal.sync.algorithm import Algorithm
from shoal.sync.driver import DrivenWorker
from shoal.sync.effects import Effects, in_session
from shoal.sync.gradients import Gradients
from shoal.sync.tables import Tables
from shoal.sync.variables import Variable
from shoal.sync.vote import Vote


class Replica:
    """One algorithm at work on the variables that one optimizer trains."""

    def __init__(
        self,
        adapter: Adapter,
        variables: Sequence[Any],
        algorithm: Algorithm,
        accumulate: int | Variable,
        companions: Callable[[], Iterable[Any]],
    ) -> None:
        """`companions` gives further variables for the first broadcast."""
        self._adapter, self._algorithm, self._accumulate = adapter, algorithm, accumulate
        self._companions = companions
        self._given = variables  # as the optimizer knows them
        self._variables = list(map(tools.raw, variables))
        self._places = {id(variable): i for i, variable in enumerate(self._variables)}
        self._slots = tools.distinct(adapter.slots(variables))
        self._effects = Effects()
        self._replicated, split = splits.partition(self._variables)
        if split:
            adapter.check_split(split)
        self._model_axis = mesh().model
        self._buckets = buckets.plan(self._variables, mesh().data)
        self.worker = DrivenWorker(self._variables, self._slots, self._descend, self._effects)
        accumulates = isinstance(accumulate, tf.Variable) or accumulate > 1
        self._accumulator = Accumulator(self._variables) if accumulates else None
        self._vote = Vote(tools.distinct(adapter.rates()))
        self.bypass: Bypass | None = None
        self.is_traced = False  # some graph holds its update
        self._tables: Tables | None = None
        self._started = False
        self._ever_missing: set[int] = set()
        self._wanted: dict[int, Tensor] = {}  # for each doubtful variable, whether to update it
        algorithm.attach(self.worker)

    def covers(self, variables: Iterable[Any]) -> bool:
        return all(id(tools.raw(variable)) in self._places for variable in variables)

    def apply(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Take one batch's gradients. In a session, return the op that does."""
        current = batch.current()
        if current.set_eagerly and not tf.executing_eagerly():
            raise ConfigError(
                "The trace would keep this count for ever. Enter shoal.examples inside the "
                "tf.function, with a tensor such as tf.shape(x)[0]."
            )
        placed: list[Any] = [None] * len(self._variables)
        for gradient, variable in zip(gradients, map(tools.raw, variables), strict=True):
            if gradient is not None:
                place = self._places[id(variable)]
                placed[place] = gradient if placed[place] is None else _add(placed[place], gradient)
        missing = {i for i, gradient in enumerate(placed) if gradient is None}
        self._ever_missing |= missing
        present = tf.constant([int(i not in missing) for i in range(len(placed))], tf.int64)
        if tf.executing_eagerly() and not self._started and self._model_axis.size > 1:
            placed = self._agreed_along_model_axis(placed)
        if not in_session():
            self._start_eagerly()
        tables = self._tables or self._find_tables(placed)
        dense = tables.tensors([None] * len(placed) if current.idle else placed)
        own = Gradients(
            self._adapter.unscale(dense), 1.0 if current.examples is None else current.examples
        )

        self._effects.begin(own.sources())
        self._ensure_started()
        if self._accumulator is not None:
            self._add_to_window(self._accumulator, own, present, missing)
        elif self._adapter.window > 1:
            self._add_to_optimizers_window(own, present, missing)
        else:
            self._update(own, present, missing)
        return self._effects.end()

    def flush(self) -> Any:
        """Make an update from a window that is not yet full, if there is one."""
        self._effects.begin([])
        self._ensure_started()
        if (accumulator := self._accumulator) is not None:
            self._effects.when(
                self._effects.run(accumulator.batches) > 0,
                lambda: self._close_window(accumulator, self._ever_missing),
            )
        return self._effects.end()

    def resume(self) -> Any:
        """Start, or start again, from what this worker's variables hold: no first broadcast.

        In a session, return the op that does.
        """
        self._effects.begin([])
        if self.bypass is not None:
            self.bypass.handle.restart()
        self._start(broadcast=False)
        self._started = True
        return self._effects.end()

    @property
    def window(self) -> list[Variable]:
        """What is kept between the batches of one update."""
        return [] if self._accumulator is None else self._accumulator.state

    def _agreed_along_model_axis(self, gradients: list[Any]) -> list[Any]:
        """An eager first step ran before the first broadcast, on replicated weights that differ."""
        pairs = zip(gradients, self._variables, strict=True)
        own = [None if splits.split_of(v) else getattr(g, "values", g) for g, v in pairs]
        agreed = list(gradients)
        for i, values in enumerate(broadcast(own, group=self._model_axis)):
            if isinstance(g := gradients[i], tf.IndexedSlices) and values is not None:
                agreed[i] = tf.IndexedSlices(values, g.indices, g.dense_shape)
            elif values is not None:
                agreed[i] = values
        return agreed

    def _find_tables(self, gradients: Sequence[Any]) -> Tables:
        self._tables = Tables(self._adapter, self._given, gradients, self._algorithm.asynchronous)
        if self._accumulator is not None:
            self._accumulator.keep_sparse(self._tables.accumulable(), self._tables.summed)
        return self._tables

    def _ensure_started(self) -> None:
        if in_session():
            self._effects.when(tf.logical_not(self._effects.run(self.worker.is_reset)), self._start)
        else:
            self._start_eagerly()

    def _start_eagerly(self) -> None:
        if not self._started:
            # Even while tracing: the workers then agree before the graph's first forward
            # pass, and no step pays for a test. A tf.function that creates variables initialises
            # them after its first trace, and is traced again.
            with tf.init_scope():
                if all(variable.is_initialized() for variable in self._variables):
                    self._start()
                    self._started = True

    def _shared(self) -> list[Any]:
        shared = [*self._variables, *self._slots, *self._companions()]
        if in_session():
            shared += [
                v for v in tf.compat.v1.global_variables() if v.dtype.base_dtype != tf.string
            ]
        return shared

    def _start(self, broadcast: bool = True) -> None:
        if broadcast:
            self._effects.run(lambda: tools.broadcast_variables(self._shared()))
        self.worker.reset(self._effects.run(self._adapter.updates))
        self._effects.run(self._vote.reset)
        if self._accumulator is not None:
            self._effects.run(self._accumulator.reset)
        if in_session() and self._tables is not None and not self._algorithm.asynchronous:
            self._effects.run(self._tables.check)
        self._algorithm.start()

    def _add_to_window(
        self, accumulator: Accumulator, own: Gradients, present: Tensor, missing: set[int]
    ) -> None:
        self._effects.run(lambda: accumulator.add(own, present))
        self._effects.when(
            self._effects.run(accumulator.batches) >= self._accumulate,
            lambda: self._close_window(accumulator, missing),
        )

    def _close_window(self, accumulator: Accumulator, missing: set[int]) -> None:
        *means, present, weight = self._effects.run(accumulator.read)
        self._effects.run(accumulator.clear)
        self._update(Gradients(means, weight), present, missing)

    def _add_to_optimizers_window(self, own: Gradients, present: Tensor, missing: set[int]) -> None:
        """Keras's own accumulation, where each batch counts equally whatever its size."""
        if batch.current().examples is not None and not self._algorithm.asynchronous:
            weight = ops.number(own.weight)
            (typical,) = self.worker.mean([weight])
            share = tf.math.divide_no_nan(weight, typical)
            own = Gradients((gradient * tf.cast(share, gradient.dtype) for gradient in own), 1.0)

        def close() -> None:
            self._update(Gradients(self._adapter.take_window(own), 1.0), present, missing)

        self._effects.when(
            self._adapter.ends_window(), close, lambda: self._adapter.hold(own, self._given)
        )

    def _update(self, gradients: Gradients, present: Tensor, missing: set[int]) -> None:
        self.is_traced |= not tf.executing_eagerly()
        if self.bypass is not None:
            self._update_bypassing(self.bypass, gradients, present, missing)
            return
        gradients.buckets = self._buckets
        # A variable is left alone only if no worker has a gradient for it.
        if not (self._algorithm.asynchronous or self._algorithm.independent):
            present, _ = self._effects.run(
                lambda: self._vote.run(present, batch.current().idle, gradients.first_sources())
            )
        self._wanted = {i: present[i] > 0 for i in sorted(missing)}
        self.worker.update(self._algorithm.step, gradients)
        self._wanted = {}
        if self._algorithm.asynchronous and self._model_axis.size > 1:
            # Each of these ranks has met other versions of its peers.
            self._effects.run(lambda: tools.average(self._model_axis, self._replicated))

    def _update_bypassing(
        self, bypass: Bypass, gradients: Gradients, present: Tensor, missing: set[int]
    ) -> None:
        def make(means: Gradients, present: Tensor) -> None:
            self._wanted = {i: present[i] > 0 for i in sorted(missing)}
            self.worker.update(self._descend, means)
            self._wanted = {}

        rates, wire = tools.distinct(self._adapter.rates()), vars(self._algorithm)["wire"]
        bypassing.update(bypass, gradients, present, rates, wire, self._effects, make)

    def _descend(self, gradients: Sequence[Tensor]) -> None:
        gradients = [
            mark.indexed() if isinstance(mark, sparse.Slices) and not mark.summed else gradient
            for gradient, mark in zip(gradients, map(sparse.mark_of, gradients), strict=True)
        ]
        self._adapter.descend(gradients, self._given, self._wanted, self._effects)


def _add(a: Any, b: Any) -> Any:
    """Two gradients of one variable."""
    if isinstance(a, tf.IndexedSlices) and isinstance(b, tf.IndexedSlices):
        indices = [tf.cast(part.indices, tf.int64) for part in (a, b)]
        values = tf.concat([a.values, b.values], 0)
        return tf.IndexedSlices(values, tf.concat(indices, 0), a.dense_shape)
    return tf.convert_to_tensor(a) + tf.convert_to_tensor(b)
