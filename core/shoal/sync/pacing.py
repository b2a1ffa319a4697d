"""Keeps the workers of a fit in step, with one meeting before each call of the train function."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from shoal.comm.collectives import all_reduce
from shoal.sync.optimizer import Synchronizer
from shoal.sync.steps import Steps

# What a worker says at a meeting. The greatest decides.
_DONE, _STEP, _STOP = (np.array(word, np.uint8) for word in range(3))

# What Keras's epoch iterator yields: the numbers of a call's first and last step, and the batches.
Calls = Iterator[tuple[int, int, Any]]


class Pacer:
    """The meeting settles both whether any worker has data and whether any has been told to stop.

    It is held inside Keras's epoch iterator. That is after one step's callbacks and before the
    next one's, so a worker that learns of a stop has begun nothing.
    """

    def __init__(self, model: Any, steps: Steps) -> None:
        self._model, self._steps = model, steps
        self._over = True  # no worker has a step left that needs company

    @contextmanager
    def pacing(self) -> Iterator[None]:
        """For the length of a fit, which shows its epoch iterator to only this one method."""
        model, paced, self._over = self._model, [], True

        def catch(iterator: Any) -> None:
            del vars(model)["_maybe_symbolic_build"]
            model._maybe_symbolic_build(iterator=iterator)
            stock = iterator._enumerate_iterator
            iterator._enumerate_iterator = functools.partial(self._paced, stock)
            paced.append(iterator)

        if not self._steps.asynchronous:
            vars(model)["_maybe_symbolic_build"] = catch
        try:
            yield
        finally:
            vars(model).pop("_maybe_symbolic_build", None)
            for iterator in paced:  # a cycle would keep the data pipeline's threads alive
                del iterator._enumerate_iterator

    def end_epoch(self) -> None:
        """Keep company until the last worker is out of data."""
        while not self._over and self._meet(_STOP if self._model.stop_training else _DONE):
            self._steps.keep_company()

    def agree_to_stop(self) -> None:
        self._meet(_STOP if self._model.stop_training else _DONE)

    def _paced(self, stock: Callable[[], Calls]) -> Calls:
        self._over = False
        for first, last, batches in stock():
            if not self._steps.calls_roll:
                try:
                    batches = iter([next(batches)])
                except StopIteration:
                    self._steps.require_a_batch()
                    yield first, last, None
                    return
            if not self._meet(_STEP):
                return
            yield first, last, batches

    def _meet(self, word: Any) -> bool:
        """Whether the workers make another call."""
        decision = int(all_reduce(word, "max"))
        if decision == int(_STOP):
            self._model.stop_training = True
        self._over = decision != int(_STEP)
        return not self._over


class BypassPacer(Pacer):
    """Workers that bypass stragglers meet only at the end of an epoch.

    One that has caught up skips a batch for each that the others have trained on meanwhile.
    """

    def __init__(self, model: Any, steps: Steps, synchronizer: Synchronizer) -> None:
        super().__init__(model, steps)
        assert synchronizer.bypass is not None
        self._synchronizer, self._series = synchronizer, synchronizer.bypass.handle

    def end_epoch(self) -> None:
        if self._model.stop_training:
            self._series.stop_epoch()
        while True:
            self._synchronizer.flush()
            self._series.skip()
            self._steps.prepare()  # a policy may be due to look, which needs every worker
            if not self._series.is_needed():
                break
            self._steps.keep_company()
        self.agree_to_stop()

    def _paced(self, stock: Callable[[], Calls]) -> Calls:
        missed, each = 0, self._model.steps_per_execution
        for first, last, batches in stock():
            if self._series.is_stopped:
                self._model.stop_training = True
                return
            missed += self._series.skip() * self._synchronizer.accumulate
            if missed >= each and len(list(itertools.islice(batches, each))) == each:
                missed -= each
            else:
                yield first, last, batches
