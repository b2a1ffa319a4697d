"""The numbers of a comparison: means over seeds, and the cost of reaching a target."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mpmath  # and not SciPy, which Keras would import into every worker
import numpy as np

from shoal.compare.groups import Group, spell
from shoal.compare.runs import COSTS, Run, number
from shoal.data.dataset import Array
from shoal.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Metric:
    key: str

    @property
    def is_accuracy(self) -> bool:
        """An accuracy is a fraction, and should rise. Any other metric should fall."""
        return self.key.endswith("accuracy")

    @property
    def title(self) -> str:
        return self.key.replace("_", " ").capitalize()

    @property
    def sign(self) -> int:
        return 1 if self.is_accuracy else -1

    def spell(self, value: float) -> str:
        return f"{100 * value:g}%" if self.is_accuracy else f"{value:g}"

    def parse(self, text: str) -> float:
        percent = self.is_accuracy and text.endswith("%")
        try:
            value = float(text[:-1] + "e-2" if percent else text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or (self.is_accuracy and not 0 <= value <= 1):
            form = "such as 0.95 or 95%" if self.is_accuracy else "as a number, such as 2.5"
            raise ConfigError(f"--target {text} is not valid. Give the {self.key}, {form}.")
        return value

    def usual_target(self, runs: Sequence[Run]) -> float | None:
        """A round value that at least three quarters of the finished runs reach."""
        scores = (self.sign * run.curve[:, -1] for run in runs if run.finished)
        best = sorted(np.nanmax(score) for score in scores if np.isfinite(score).any())
        if not best:
            return None
        level = float(best[len(best) // 4])
        digits = 2 if self.is_accuracy or not level else 1 - math.floor(math.log10(abs(level)))
        nearest = round(level, digits)
        return self.sign * (nearest if nearest <= level else round(nearest - 10.0**-digits, digits))


class Estimate(NamedTuple):
    mean: float
    margin: float | None  # half the width of Student's 95% interval, which needs two seeds
    at_least: bool = False  # the true mean is greater


@functools.cache
def _student(freedom: int) -> float:
    """The t that leaves 5% in the two tails."""

    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)
        return float(tails) - 0.05

    return float(mpmath.findroot(excess, (1.9, 13), solver="bisect"))


def estimate(runs: Sequence[Run], value: Callable[[Run], float]) -> Estimate | None:
    """The mean over seeds. Repeats of a seed are no new evidence, so they count as one."""
    by_seed = defaultdict(list)
    for run in runs:
        by_seed[spell(run.settings.get("seed"))].append(value(run))
    means = np.array([np.mean(values) for values in by_seed.values()])
    if (count := len(means)) < 2:
        return Estimate(float(means[0]), None) if count else None
    margin = _student(count - 1) * means.std(ddof=1) / math.sqrt(count)
    return Estimate(float(means.mean()), float(margin))


@dataclasses.dataclass(frozen=True)
class Comparison:
    runs: list[Run]
    groups: list[Group]
    metric: Metric
    target: float | None
    extra: Sequence[str]  # more keys of the summaries

    def final(self, group: Group, key: str) -> Estimate | None:
        if any(key not in run.summary for run in group.finished):
            return None
        return estimate(group.finished, lambda run: number(run.summary[key]))

    def arrival(self, run: Run) -> Array | None:
        """The costs at the run's first row that meets the target."""
        if self.target is None:
            return None
        met = run.curve[self.metric.sign * run.curve[:, -1] >= self.metric.sign * self.target]
        return met[0, :-1] if len(met) else None

    def reached(self, group: Group) -> int:
        return sum(self.arrival(run) is not None for run in group.finished)

    def to_target(self, group: Group, cost: str) -> Estimate | None:
        """A run that never arrives counts with all that it spent, which makes a lower bound.

        A mean over only the others would flatter the algorithms that fail most often.
        """
        if self.target is None or not all(len(run.curve) for run in group.finished):
            return None

        def spent(run: Run) -> float:
            arrival = self.arrival(run)
            return float((run.curve[-1] if arrival is None else arrival)[COSTS.index(cost)])

        result = estimate(group.finished, spent)
        if result and self.reached(group) < len(group.finished):
            return Estimate(result.mean, None, at_least=True)
        return result
