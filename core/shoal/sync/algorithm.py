"""What an algorithm plugin derives from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from shoal.sync.state import Replicated

if TYPE_CHECKING:
    from shoal.sync.worker import Worker

# One tensor for each trainable variable.
Tensors: TypeAlias = list[Any]

# The 16-bit type that floats travel in, or None for their own.
Wire: TypeAlias = Literal["float16", "bfloat16"] | None


class Algorithm(ABC):
    """How workers turn their gradients into updates. `self.worker` has the means.

    The methods are usually traced once and run as a graph, so keep what changes in tensors:
    declare it in the class, as `shoal.Replicated()` or `shoal.PerWorker(merge)`.
    """

    worker: Worker

    # An asynchronous algorithm's step calls no collective. Shoal then adds none to an update.
    asynchronous: bool = False

    # Workers descend on their own gradients, and need not settle the learning rate or missing
    # gradients first. An update without a collective of the algorithm's own then waits for nobody.
    independent: bool = False

    # The properties of `shoal check` that do not apply to it, each with the reason.
    exempt: Mapping[str, str] = {}

    def attach(self, worker: Worker) -> None:
        """Take the worker. An algorithm made of others passes it on."""
        self.worker = worker

    def check_workers(self, workers: int) -> None:  # noqa: B027
        """Before a resize: raise ValueError if the options do not suit this many workers."""

    def start(self) -> None:  # noqa: B027
        """Runs on all workers together, when they have the same weights.

        That is before the first update. An algorithm with state starts again if a model's weights
        are replaced between epochs. When state is restored, it runs first and is then overwritten.
        """

    @abstractmethod
    def step(self, gradients: Tensors) -> None:
        """Make one update from this worker's gradients, which are dense, unscaled and averaged."""

    def trained(self) -> Tensors:
        """This worker's view of the trained model. The views' mean is evaluated and saved."""
        return self.worker.weights


class Averaging(Algorithm):
    """An algorithm that averages the weights, and can do so over a 16-bit `wire`.

    What is rounded is their difference from the last mean, so small updates are not lost.
    """

    wire: Wire = None
    last_mean = Replicated(lambda self: self.worker.zeros() if self.wire else [])

    def start(self) -> None:
        if self.wire:
            self.last_mean = self.worker.weights

    def average(self, share: Any = 1.0, weight: Any = None) -> None:
        """`worker.average`, over the wire."""
        worker = self.worker
        if not self.wire:
            return worker.average(share, weight)
        change = worker.mean(worker.blend(self.last_mean, worker.weights, -1, 1), weight, self.wire)
        self.last_mean = worker.blend(self.last_mean, change, 1, 1)
        worker.weights = worker.blend(worker.weights, self.last_mean, 1 - share, share)


class Switch(Algorithm):
    """Runs one algorithm up to an update, and another from there on.

    At the switch, all workers take the first one's trained model. Floating-point optimizer state is
    averaged, and integer state is taken from rank 0.
    """

    def __init__(self, before: Algorithm, after: Algorithm, at: int) -> None:
        if at < 0:
            raise ValueError(f"cannot switch at update {at}: updates count from 0")
        self.before, self.after, self.at = before, after, at
        self.asynchronous = before.asynchronous and after.asynchronous
        self.independent = all(part.independent or part.asynchronous for part in (before, after))
        self.exempt = {**before.exempt, **after.exempt}

    def attach(self, worker: Worker) -> None:
        super().attach(worker)
        self.before.attach(worker)
        self.after.attach(worker)

    def check_workers(self, workers: int) -> None:
        self.before.check_workers(workers)
        self.after.check_workers(workers)

    def start(self) -> None:
        # A resumed run can start past the switch.
        self.worker.when(self.worker.updates <= self.at, self.before.start, self.after.start)

    def step(self, gradients: Tensors) -> None:
        worker = self.worker

        def switch() -> None:
            worker.weights = self.before.trained()
            worker.unify()
            self.after.start()

        worker.at(self.at, switch)
        worker.when(
            worker.updates < self.at,
            lambda: self.before.step(gradients),
            lambda: self.after.step(gradients),
        )

    def trained(self) -> Tensors:
        worker = self.worker
        return worker.choose(worker.updates <= self.at, self.before.trained, self.after.trained)
