"""One run of an algorithm on the small problem, through the calls that a user makes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

import shoal
from shoal.check import problem
from shoal.check.rehearsal import Disagreement, Rehearsal, meet
from shoal.check.seeding import seeded
from shoal.check.subject import Subject
from shoal.check.suite import Failed
from shoal.data.dataset import Array
from shoal.sync.optimizer import Synchronizer

T = TypeVar("T")
Mode = Literal["eager", "traced", "XLA"]

_FIRST_SOLUTION = problem.draw(1000)


class Checkpoint(NamedTuple):
    updates: int
    variables: list[Array]  # the weights, then the optimizer's
    state: dict[str, Array]


@dataclass
class Record:
    """What one rank held after each update."""

    weights: dict[int, Array] = field(default_factory=dict)
    replicated: dict[int, dict[str, str]] = field(default_factory=dict)  # digests, by name


class Trial:
    """Creating one, and each of its methods but `weights` and `save`, is a collective."""

    def __init__(self, subject: Subject, mode: Mode, dtype: str = "float32") -> None:
        self.subject, self.mode, self.dtype = subject, mode, dtype
        self.updates = 0
        self.record = Record()
        self._step: Callable[..., None] = self._apply
        self._rehearsal = Rehearsal(subject, subject.companion("topology", "auto"))

    def begin(self, action: Callable[[], T], checkpoint: Checkpoint | None = None) -> T:
        """Seed the generators, start the algorithm, and run `action`."""

        def begin() -> T:
            self._build(checkpoint)
            return action()

        with seeded(0):
            return self.run(begin)

    def run(self, action: Callable[[], T]) -> T:
        """The methods below are for use in an `action`."""
        try:
            return self._rehearsal.run(action)
        except Disagreement as error:
            raise Disagreement(f"In {self.mode} update {self._furthest_back()}, {error}") from None
        except Failed as error:
            raise Failed(f"In {self.mode} update {self._furthest_back()}, {error}") from None

    def prepare(self) -> None:
        """Trace the step, unless it is eager."""
        if self.mode != "eager":
            function = tf.function(self._apply, jit_compile=self.mode == "XLA", autograph=False)
            specs = [tf.TensorSpec(shape, self.dtype) for shape in problem.SHAPES.values()]
            self._step = function.get_concrete_function(*specs)

    def follow(self, until: int) -> None:
        """Train, and record each update. Asynchronous workers take turns, so the run repeats."""
        while self.updates < until:
            for turn in range(shoal.size()) if self.algorithm.asynchronous else [shoal.rank()]:
                if turn == shoal.rank():
                    self.update(_FIRST_SOLUTION)
                meet()
            self.record.weights[self.updates - 1] = np.concatenate(self.weights(), axis=None)
            self.record.replicated[self.updates - 1] = {
                name: hashlib.sha256(value.tobytes()).hexdigest()
                for name, value in shoal.algorithm_state(self.optimizer).items()
                if name.startswith("replicated/")
            }

    def update(self, solution: list[Array] | None) -> None:
        """Make one update towards a solution, or else from zero gradients."""
        if solution is None:
            gradients = [np.zeros(shape) for shape in problem.SHAPES.values()]
        else:
            gradients = problem.gradients(
                self.weights(), solution, self.updates, shoal.rank(), shoal.size()
            )
        self._step(*(tf.constant(gradient.astype(self.dtype)) for gradient in gradients))
        self.updates += 1

    def weights(self) -> list[Array]:
        return [variable.numpy() for variable in self.variables]

    def trained(self) -> list[Array]:
        """The model that Shoal would evaluate and save."""
        own = [np.asarray(tensor, np.float64) for tensor in self.algorithm.trained()]
        mean: list[Array] = shoal.all_reduce(own, "mean")
        return mean

    def spread(self) -> float:
        """The root-mean-square distance of the replicas from their mean."""
        replicas = shoal.all_gather(np.concatenate(self.weights(), axis=None, dtype=np.float64))
        return float(np.sqrt(np.mean(np.square(replicas - replicas.mean(axis=0)))))

    def save(self) -> Checkpoint:
        variables = [variable.numpy() for variable in (*self.variables, *self.optimizer.variables)]
        return Checkpoint(self.updates, variables, shoal.algorithm_state(self.optimizer))

    def _build(self, checkpoint: Checkpoint | None) -> None:
        # Different on each rank, as they are before the first broadcast.
        initial = zip(problem.SHAPES, problem.draw(shoal.rank()), strict=True)
        self.variables = [keras.Variable(x, dtype=self.dtype, name=name) for name, x in initial]
        self.algorithm: shoal.Algorithm = self.subject.create()
        self.optimizer = shoal.distribute(keras.optimizers.SGD(0.02, momentum=0.5), self.algorithm)
        self.optimizer.build(self.variables)
        if checkpoint is None:
            # Started now, because asynchronous workers do not make their first update together.
            synchronizer = Synchronizer.of(self.optimizer)
            assert synchronizer is not None
            synchronizer.replica(self.variables).flush()
            return
        variables = (*self.variables, *self.optimizer.variables)
        for variable, value in zip(variables, checkpoint.variables, strict=True):
            variable.assign(value)
        shoal.restore_algorithm_state(self.optimizer, checkpoint.state)
        self.updates = checkpoint.updates

    def _apply(self, *gradients: Any) -> None:
        self.optimizer.apply(gradients, self.variables)

    def _furthest_back(self) -> int:
        return int(shoal.all_reduce(self.updates, "min"))
