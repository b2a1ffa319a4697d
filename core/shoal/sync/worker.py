"""What an algorithm works with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import world
from shoal.comm.store import Store
from shoal.errors import PluginError
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.algorithm import Algorithm
from shoal.sync.cells import Cell, create_cells
from shoal.sync.effects import Action, Effects, Values, in_session
from shoal.sync.gradients import Gradients
from shoal.sync.variables import Variable


class Worker:
    """This process's replica of the trainable variables, and its links to the other workers.

    Every list holds one tensor for each variable, and goes to native code as one operation.
    """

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
        self._group = world()
        self._store: Store | None = None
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
    def weights(self) -> list[Tensor]:
        return self._effects.run(lambda: list(map(tools.read, self._variables)))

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

    def mean(self, tensors: Sequence[Tensor], weight: Any = None) -> list[Tensor]:
        """The mean over workers, in which this one counts `weight` times.

        By default workers count equally, except in the list that `step` was given: that counts by
        its number of examples, `gradients.weight`.
        """
        if weight is None and isinstance(tensors, Gradients):
            return self._effects.run(lambda: tensors.mean(self._group))
        weight = 1.0 if weight is None else weight
        return self._collective("all_reduce", tensors, op="mean", weight=weight)

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Every worker's tensors, stacked along a new first axis."""
        return self._collective("all_gather", tensors)

    def barrier(self) -> None:
        self._collective("barrier", [])

    def blend(self, x: Sequence[Tensor], y: Sequence[Tensor], a: Any, b: Any) -> list[Tensor]:
        """`a * x + b * y` in one pass, written over a list that nothing else needs."""
        return self._effects.run(lambda: ops.blend(x, y, a, b))

    def publish(self) -> None:
        """Offer the current weights to `fetch`, without waiting. Call it in `start` first."""
        weights = self.weights
        self._effects.run(lambda: ops.publish(self._shared_store(), weights))

    def fetch(self, peer: Any, share: Any = 1.0) -> list[Tensor]:
        """The whole version that `peer` published last, without waiting for it.

        A `share` below 1 blends it into this worker's weights, in the same pass.
        """
        weights = self.weights
        store = self._shared_store()
        return self._effects.run(lambda: ops.fetch(store, weights, peer, 1 - share, share))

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
        self.when(tf.equal((self.updates + 1) % period, 0), action)

    def _collective(self, kind: str, tensors: Sequence[Tensor], **options: Any) -> list[Tensor]:
        return self._effects.run(lambda: ops.collective(self._group, kind, tensors, **options))[0]

    def _shared_store(self) -> Store:
        if self._store is None:
            lengths = [v.shape.num_elements() * v.dtype.size for v in self._variables]
            self._store = Store(self._group, lengths)
        return self._store

    def _check_length(self, values: Sequence[Tensor], what: str) -> None:
        if len(values) != len(self._variables):
            raise PluginError(f"got {len(values)} {what} for {len(self._variables)} variables")


class CountingWorker(Worker):
    """The part of a worker that only Shoal drives."""

    cells: Sequence[Cell] = ()
    restored_updates: int | None = None  # for `reset`, since not every optimizer counts its own

    def adopt(self, algorithm: Algorithm) -> None:
        """Create the state of the algorithm that this worker has been attached to."""
        self._algorithm = algorithm
        self.cells = create_cells(algorithm, self._effects)
        self.concludes = type(algorithm).trained is not Algorithm.trained
        for variable in self._variables:
            variable._shoal_worker = self if self.cells or self.concludes else None

    @staticmethod
    def training(variables: Iterable[Variable]) -> list["CountingWorker"]:
        """The workers that last took on these variables, if they keep more than the weights."""
        found = (getattr(variable, "_shoal_worker", None) for variable in variables)
        return list(dict.fromkeys(worker for worker in found if worker is not None))

    @property
    def variables(self) -> Sequence[Variable]:
        return self._variables

    @property
    def slots(self) -> Sequence[Variable]:
        return self._slots

    def state(self) -> dict[str, Variable]:
        named = {name: variable for cell in self.cells for name, variable in cell.named().items()}
        return {"updates": self._updates, **named}

    def reset(self, updates: Any) -> None:
        updates = updates if self.restored_updates is None else self.restored_updates
        values = [self._group.rank, self._group.size, tf.cast(updates, tf.int64)]
        self._effects.run(lambda: tools.assign([self._rank, self._size, self._updates], values))
        for cell in self.cells:
            cell.clear()

    def restart(self) -> None:
        """A collective: start the algorithm afresh from weights that someone else has assigned."""
        if self.cells and self.has_started():
            self.reset(self.updates)
            self._algorithm.start()

    def conclude(self, variables: Iterable[Variable]) -> Any:
        """Put this worker's view of the trained model into these of its variables.

        In a session, return the op that does.
        """
        wanted = set(map(id, variables))
        places = [i for i, variable in enumerate(self._variables) if id(variable) in wanted]

        def assign() -> None:
            trained = self._algorithm.trained()
            self._check_length(trained, "trained weights")
            targets = [self._variables[i] for i in places]
            self._effects.run(lambda: tools.assign(targets, [trained[i] for i in places]))

        self._effects.begin([])
        self.when(self.has_started(), assign)
        return self._effects.end()

    def has_started(self) -> Tensor:
        return self.is_reset() if in_session() else self._size > 0

    def is_reset(self) -> Tensor:
        """Whether this session has run `reset`."""
        return self._updates.is_initialized()

    def update(self, step: Callable[[Gradients], None], gradients: Gradients) -> None:
        """Run an algorithm's step, and count it."""
        step(gradients)
        self._effects.run(lambda: self._updates.assign_add(1, read_value=False))
