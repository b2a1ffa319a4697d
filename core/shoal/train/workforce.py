"""Resizes the training job between its updates."""

import time

import shoal
from shoal.resizing.parts import Measured, Trained, Variables
from shoal.resizing.roster import Roster
from shoal.train.checkpoints import Checkpoints, Progress, say
from shoal.train.config import Config
from shoal.train.learner import Learner


class Workforce:
    """Creating one is a collective of all processes, after which some may be spares."""

    def __init__(self, config: Config, learner: Learner, checkpoints: Checkpoints) -> None:
        self._learner, self._checkpoints = learner, checkpoints
        totals = Variables([learner.totals], summed=True)
        self.roster = Roster([Trained(learner.model), Measured(learner.meter), totals])
        if config.max_workers or config.policy.choices:
            self.roster.prepare()
            self.roster.open(min(checkpoints.workers(), self.roster.limit))

    def settle(self, progress: Progress) -> Progress:
        """Make the resize that is due. A joiner gets rank 0's progress in place of its own."""
        before, start = shoal.size(), time.perf_counter()
        notes = self._checkpoints.describe(progress) if shoal.rank() == 0 else None
        with self._learner.meter.paused():
            if summons := self.roster.settle(notes):
                progress = self._checkpoints.progress_of(summons.notes)
            self._learner.forget_rate()
            shoal.barrier()
        pause = 1000 * (time.perf_counter() - start)
        say(f"step {progress.step}: went from {before} to {shoal.size()} workers in {pause:.0f} ms")
        return progress
