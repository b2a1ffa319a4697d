"""The side of a worker that Shoal drives: its state, its count of updates and its measurements."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.algorithm import Algorithm
from shoal.sync.cells import Cell, create_cells
from shoal.sync.effects import in_session
from shoal.sync.gradients import Gradients
from shoal.sync.noise import Noise, NoiseSettings
from shoal.sync.variables import Variable
from shoal.sync.versions import Versions
from shoal.sync.worker import Worker


class DrivenWorker(Worker):
    cells: Sequence[Cell] = ()
    noise: Noise | None = None
    restored_updates: int | None = None  # for `reset`, since not every optimizer counts its own

    def adopt(
        self, algorithm: Algorithm, learning_rate: Callable[[], Tensor], noise: NoiseSettings | None
    ) -> None:
        """Create the state of the algorithm that this worker has been attached to."""
        self._algorithm, self._learning_rate = algorithm, learning_rate
        self.noise = (
            None if noise is None else Noise(noise, self._group, self._variables, self._effects)
        )
        self.cells = create_cells(algorithm, self._effects)
        self.concludes = type(algorithm).trained is not Algorithm.trained
        for variable in self._variables:
            variable._shoal_worker = self if self.cells or self.concludes else None

    @staticmethod
    def training(variables: Iterable[Variable]) -> list["DrivenWorker"]:
        """The workers that last took on these variables, if they keep more than the weights."""
        found = (getattr(variable, "_shoal_worker", None) for variable in variables)
        return list(dict.fromkeys(worker for worker in found if worker is not None))

    def owns(self, variable: Variable) -> bool:
        return getattr(variable, "_shoal_worker", None) is self

    def retire(self) -> None:
        """Have no more say in what the trained model is."""
        for variable in filter(self.owns, self._variables):
            variable._shoal_worker = None

    @property
    def variables(self) -> Sequence[Variable]:
        return self._variables

    @property
    def slots(self) -> Sequence[Variable]:
        return self._slots

    @property
    def versions(self) -> Versions:
        return self._versions

    def state(self) -> dict[str, Variable]:
        named = {name: variable for cell in self.cells for name, variable in cell.named().items()}
        return {"updates": self._updates, **named}

    def reset(self, updates: Any) -> None:
        updates = updates if self.restored_updates is None else self.restored_updates
        values = [self._group.rank, self._group.size, tf.cast(updates, tf.int64)]
        self._effects.run(lambda: tools.assign([self._rank, self._size, self._updates], values))
        for cell in self.cells:
            cell.clear()
        self._effects.run(self._versions.reset)
        if self.noise is not None:
            self._effects.run(self.noise.reset)

    def restart(self) -> None:
        """A collective: start the algorithm afresh from weights that someone else has assigned."""
        if self.cells and self.has_started():
            for cell in self.cells:
                cell.clear()
            self._algorithm.start()

    def conclude(self, variables: Iterable[Variable]) -> Any:
        """Put this worker's view of the trained model into these of its variables.

        In a session, return the op that does.
        """
        wanted = set(map(id, filter(self.owns, variables)))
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
        if self.noise is not None and self.noise.settings.extra_mean:
            self.noise.measure_apart(gradients, self.updates)
        self._gradients = gradients
        try:
            step(gradients)
        finally:
            self._gradients = None
        self._effects.run(lambda: self._updates.assign_add(1, read_value=False))

    def _mean_gradients(self, gradients: Gradients) -> list[Tensor]:
        if self.noise is None or self.noise.settings.extra_mean:
            return super()._mean_gradients(gradients)
        return self.noise.mean(gradients, self.updates)
