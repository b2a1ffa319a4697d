"""The checks of an algorithm."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

import shoal
from shoal.check import attributes, problem
from shoal.check.coverage import Coverage, Progress
from shoal.check.rehearsal import Disagreement, Rehearsal
from shoal.check.suite import Failed, NotApplicable, Suite, once, require
from shoal.check.trial import Checkpoint, Mode, Record, Trial
from shoal.comm.objects import gather_objects
from shoal.errors import suggest

TOLERANCE = 1e-5
LONGEST_WAIT = 5000  # updates for a warm-up to end, or a period to come round
LEAST_PATIENCE = 1500  # updates for a loss or a distance to shrink
_LEAST_UPDATES = 12
_DECLARE = "Declare it with shoal.PerWorker or shoal.Replicated."


class _Eager(NamedTuple):
    trial: Trial
    checkpoint: Checkpoint
    attributes: dict[str, list[bytes]]  # at the checkpoint
    changing: list[str]  # the attributes that its steps changed


class AlgorithmSuite(Suite):
    properties = (
        "runs",
        "collectives",
        "modes",
        "exercised",
        "seeds",
        "restore",
        "replicated",
        "converges",
        "consensus",
    )

    def check(self, name: str) -> str:
        if name in self.exempt():
            raise NotApplicable(f"declared exempt: {self.exempt()[name]}")
        return super().check(name)

    @once
    def algorithm(self) -> shoal.Algorithm:
        rehearsal = Rehearsal(self.subject, self.subject.companion("topology", "auto"))
        algorithm: shoal.Algorithm = rehearsal.run(self.subject.create)
        return algorithm

    @once
    def exempt(self) -> Mapping[str, str]:
        """Only an asynchronous algorithm can be."""
        exempt = self.algorithm().exempt if self.algorithm().asynchronous else {}
        allowed = self.properties[2:]
        for name in exempt:
            require(name in allowed, f"it cannot be exempt from '{name}'. {suggest(name, allowed)}")
        return exempt

    def runs(self) -> str:
        try:
            return f"{self.eager().trial.updates} eager updates"
        except Disagreement:
            return "no exception, up to the disagreement below"

    def collectives(self) -> str:
        asynchronous = self.algorithm().asynchronous
        try:
            updates = self.eager().trial.updates
            if isinstance(failure := self._tracing_failure(), Disagreement):
                raise failure
        except Disagreement as error:
            if asynchronous:
                error.args = (f"{error} An asynchronous algorithm's step must call none.",)
            raise
        if asynchronous:
            return f"none in {updates} updates, which each worker made while the others stood still"
        return f"all ranks called the same ones in {updates} updates"

    @once
    def exercised(self) -> str:
        changing = self.eager().changing
        _, coverage, (calls, unused, settled, period) = self.traced()
        advice = "Check it with options that bring that sooner."
        require(
            calls,
            f"the traced step never communicates.{self._blame(changing)}",
        )
        if settled > LONGEST_WAIT:
            place = coverage.changes.get(settled, self.subject.plugin.path)
            raise Failed(f"{place}: the step first changes course at update {settled:,}. {advice}")
        if unused:
            raise Failed(f"{unused[0]}: this call never ran in {LONGEST_WAIT:,} updates. {advice}")
        every = f", with a period of {period}" if period > 1 else ""
        return f"every phase and communication has run by update {settled}{every}"

    def modes(self) -> str:
        eager = self.eager()
        try:
            traced = self.traced()[0]
        except Disagreement:
            raise
        except Failed as error:
            error.args = (f"{error}{self._blame(eager.changing)}",)
            raise
        worst, fault = self._compare_modes(eager.trial, traced, self._repeat("XLA"))
        note = self._in_turns()
        if fault and worst < 0.1:
            # Choosing or rounding entries magnifies the last bit, on which the modes may differ.
            with contextlib.suppress(Failed):
                modes: tuple[Mode, ...] = ("eager", "traced", "XLA")
                wide, again = self._compare_modes(*(self._repeat(m, "float64") for m in modes))
                if not again:
                    note += f", in float64; it magnifies float32's rounding to {worst:.0e}"
                    worst, fault = wide, None
        if fault:
            advice = self._blame(eager.changing) or (
                " A trace runs Python only once, and random numbers agree only if they are "
                'stateless, with alg="philox".'
            )
            raise Failed(f"{self.subject.plugin.path}: {fault}.{advice}")
        updates = eager.trial.updates
        return f"eager, traced and XLA differ by at most {worst:.1g} in {updates} updates{note}"

    def seeds(self) -> str:
        if self.algorithm().asynchronous:
            raise NotApplicable("asynchronous, so a run depends on timing")
        first = self.eager().trial
        if fault := _difference(first.record, self._repeat("eager").record, 0)[1]:
            raise Failed(
                f"{self.subject.plugin.path}: two runs from one seed differ {fault}. Seed its "
                "random numbers, and keep nothing in a class or a module between runs."
            )
        return "two runs from one seed give the same bits"

    def restore(self) -> str:
        original, checkpoint, saved, _ = self.eager()
        resumed = Trial(self.subject, "eager")
        lost: list[str] = []

        def resume() -> None:
            lost.extend(attributes.differing(saved, attributes.snapshot(resumed.algorithm)))
            resumed.follow(original.updates)

        try:
            resumed.begin(resume, checkpoint)
        except Failed as error:
            raise Failed(f"After a restore: {error}{self._blame(lost)}") from None
        if fault := _difference(original.record, resumed.record, 0)[1]:
            advice = self._blame(lost) or f" Something that changes is not saved. {_DECLARE}"
            raise Failed(
                f"{self.subject.plugin.path}: a run restored at update {checkpoint.updates} leaves "
                f"the original {fault}.{advice}"
            )
        return (
            f"a run restored at update {checkpoint.updates} goes on with the same bits"
            f"{self._in_turns()}"
        )

    def replicated(self) -> str:
        history = self.eager().trial.record.replicated
        everyone = gather_objects(list(history.values()))
        for update, (first, *others) in zip(history, zip(*everyone, strict=True), strict=True):
            for rank, digests in enumerate(others, 1):
                for key in (key for key in first if first[key] != digests.get(key)):
                    name = attributes.where(f"self.{key.split('/')[1]}", self.subject.plugin.path)
                    raise Failed(
                        f"{name} differs between ranks 0 and {rank} after update {update}. Compute "
                        "it from what all ranks share, or declare it with shoal.PerWorker."
                    )
        if names := sorted({key.split("/")[1] for key in history[0]}):
            return f"all ranks hold the same bits of {' and '.join(names)} after every update"
        raise NotApplicable("it declares no replicated state")

    def converges(self) -> str:
        trial = self._settled()
        solution = problem.draw(1001)  # a new one, so that what a warm-up has learnt is of no use

        def measure() -> float:
            return problem.loss(trial.trained(), solution)

        ratio, updates = trial.run(lambda: self._shrink(measure, lambda: trial.update(solution)))
        outcome = f"to {ratio:.1%} in {updates:,} updates"
        require(
            ratio <= 0.01,
            f"{self.subject.plugin.path}: the loss of a linear regression goes {outcome}, and "
            "should fall to 1%. Each worker sees only some of the inputs.",
        )
        return f"the loss of a linear regression falls {outcome}"

    def consensus(self) -> str:
        trial = self._settled()

        def scatter_and_rest() -> tuple[float, int] | None:
            far = problem.draw(1002, scale=100)
            for update in range(8):  # the last update of a period may leave them equal
                trial.update(far)
                if update >= 4 and trial.spread() != 0:
                    return self._shrink(trial.spread, lambda: trial.update(None))
            return None

        if (result := trial.run(scatter_and_rest)) is None:
            return "the replicas never differ"
        outcome = f"to {result[0]:.1%} in {result[1]:,} updates"
        require(
            result[0] <= 0.01,
            f"{self.subject.plugin.path}: under zero gradients the replicas' spread "
            f"goes {outcome}, and should fall to 1%. Something must pull them together.",
        )
        return f"under zero gradients the replicas' spread falls {outcome}"

    @once
    def traced(self) -> tuple[Trial, Coverage, Progress]:
        """A run that goes on until it has been through every warm-up, and every period twice."""
        trial, coverage = Trial(self.subject, "traced"), Coverage(self.subject)

        def explore() -> Progress:
            with coverage.tracing():
                trial.prepare()
            goal = _LEAST_UPDATES
            while True:
                while trial.updates < goal:
                    trial.follow(trial.updates + 1)
                    coverage.note_update()
                progress = coverage.progress()
                if progress.settled > LONGEST_WAIT:
                    return progress
                if progress.unused and goal < LONGEST_WAIT:
                    goal = min(2 * goal, LONGEST_WAIT)
                elif goal < (enough := 2 * progress.settled + 8):
                    goal = enough
                else:
                    return progress

        return trial, coverage, trial.begin(explore)

    @once
    def eager(self) -> _Eager:
        """A run through the warm-ups and two periods, with a checkpoint inside the second."""
        pause, end = 7, _LEAST_UPDATES
        if not self._tracing_failure():
            _, _, settled, period = self.traced()[2]
            if 0 < settled <= LONGEST_WAIT:
                pause = settled + 2
                end = min(max(end, pause + period + 3), len(self.traced()[0].record.weights))
        trial = Trial(self.subject, "eager")

        def follow() -> _Eager:
            before = attributes.snapshot(trial.algorithm)
            trial.follow(pause)
            checkpoint, saved = trial.save(), attributes.snapshot(trial.algorithm)
            trial.follow(end)
            return _Eager(trial, checkpoint, saved, attributes.differing(before, saved))

        return trial.begin(follow)

    def _tracing_failure(self) -> Failed | None:
        try:
            self.traced()
        except Failed as error:
            return error
        return None

    def _settled(self) -> Trial:
        """The traced run, past its warm-ups."""
        self.eager()
        trial = self.traced()[0]
        if "exercised" not in self.exempt():
            self.exercised()
        return trial

    def _repeat(self, mode: Mode, dtype: str = "float32") -> Trial:
        trial, end = Trial(self.subject, mode, dtype), self.eager().trial.updates

        def follow() -> None:
            trial.prepare()
            trial.follow(end)

        trial.begin(follow)
        return trial

    def _compare_modes(self, eager: Trial, *others: Trial) -> tuple[float, str | None]:
        found = {trial.mode: _difference(eager.record, trial.record, TOLERANCE) for trial in others}
        faults = (f"eager and {mode} differ {at}" for mode, (_, at) in found.items() if at)
        return max(worst for worst, _ in found.values()), next(faults, None)

    def _shrink(
        self, measure: Callable[[], float], update: Callable[[], None]
    ) -> tuple[float, int]:
        """Update until a measure is a hundredth of what it was. Returns its ratio and the count."""
        start, stride = measure(), 10
        for updates in range(
            stride, max(LEAST_PATIENCE, 100 * self.traced()[2].period) + 1, stride
        ):
            for _ in range(stride):
                update()
            ratio = measure() / start
            if not 0.01 < ratio < 1e6:
                return ratio, updates
        return ratio, updates

    def _blame(self, own: list[str]) -> str:
        """A collective: a sentence on the attributes that hold state on any rank, if there are."""
        names = sorted({name for theirs in gather_objects(own) for name in theirs})
        places = " and ".join(attributes.where(name, self.subject.plugin.path) for name in names)
        return f" There is state in {places}, which Shoal knows nothing of. {_DECLARE}" * bool(
            names
        )

    def _in_turns(self) -> str:
        return ", when workers take turns" if self.algorithm().asynchronous else ""


def _difference(one: Record, other: Record, tolerance: float) -> tuple[float, str | None]:
    """A collective: the largest difference of the weights, and where it first is too large."""
    worst = 0.0
    first: list[tuple[int, int, float]] = []
    for update in sorted(one.weights.keys() & other.weights.keys()):
        ours, theirs = one.weights[update], other.weights[update]
        if not np.array_equal(ours, theirs, equal_nan=True):
            gap = float(np.nan_to_num(np.abs(ours - theirs).max(), nan=math.inf))
            worst = max(worst, gap)
            if gap > tolerance and not first:
                first = [(update, shoal.rank(), gap)]
    everyone = gather_objects([worst, first])
    faults = sorted(fault for _, theirs in everyone for fault in theirs)
    where = (f"by {gap:.1e} in update {update}, on rank {rank}" for update, rank, gap in faults)
    return max(worst for worst, _ in everyone), next(where, None)


SUITE = AlgorithmSuite
