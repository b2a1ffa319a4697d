"""Measures the gradients' variance and noise scale, from the workers' disagreement."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError, is_count
from shoal.ops import Tensor
from shoal.sync import batch
from shoal.sync import variables as tools
from shoal.sync.effects import Action, Effects
from shoal.sync.gradients import Gradients
from shoal.sync.splits import split_of


@dataclass(frozen=True)
class NoiseSettings:
    """See `shoal.measure`."""

    every: int
    smoothing: float
    batch_size: float
    extra_mean: bool
    report: Callable[[dict[str, Tensor]], Any] | None

    def __post_init__(self) -> None:
        if not is_count(self.every):
            raise ConfigError(f"Measure gradients every 1 or more updates, not {self.every!r}.")
        if not 0 <= self.smoothing < 1:
            raise ConfigError(f"smoothing is at least 0 and below 1, not {self.smoothing!r}.")
        if not self.batch_size > 0:
            raise ConfigError(f"batch_size is a number of examples, not {self.batch_size!r}.")


class Noise:
    """With m workers that have b_i examples each and B together (McCandlish et al., 2018):

    S = (sum(b_i |g_i|^2) - B |mean(g)|^2) / (m - 1) is the variance of one example's gradient, and
    G = |mean(g)|^2 - S / B is the true gradient's squared norm. Each is smoothed before S / G.
    """

    def __init__(
        self, settings: NoiseSettings, group: Group, variables: Sequence[Any], effects: Effects
    ) -> None:
        self.settings, self._group, self._effects = settings, group, effects
        self._model_axis = mesh().model
        self._replicated = [i for i, variable in enumerate(variables) if not split_of(variable)]
        # The smoothed S and G, the sum of the variances, and the number of measurements.
        self.totals = tools.create([4], tf.float64, "noise")

    def reset(self) -> list[Any]:
        return tools.assign([self.totals], [tf.zeros(4, tf.float64)])

    def mean(self, gradients: Gradients, updates: Tensor) -> list[Tensor]:
        """The mean that the algorithm asked for, measured on the way."""
        every = self.settings.every
        due = every == 1 or tf.equal(updates % every, 0)
        means, norms = self._effects.run(lambda: gradients.measured_mean(self._group, due))
        self._if_due(
            updates, lambda: self._record(self._whole(norms, gradients, means), gradients.weight)
        )
        return means

    def measure_apart(self, gradients: Gradients, updates: Tensor) -> None:
        def measure() -> None:
            means, norms = self._effects.run(lambda: gradients.measured_mean(self._group, True))
            self._record(self._whole(norms, gradients, means), gradients.weight)

        self._if_due(updates, measure)

    def _if_due(self, updates: Tensor, action: Action) -> None:
        if self.settings.every == 1:
            action()
        else:
            self._effects.when(tf.equal(updates % self.settings.every, 0), action)

    def _whole(self, norms: Tensor, *lists: Sequence[Tensor]) -> Tensor:
        """The lists' squared norms over the model axis, with each replicated tensor once."""
        if (size := self._model_axis.size) == 1:
            return norms
        parts = ([tensors[i] for i in self._replicated] for tensors in lists)
        repeated = tf.stack([tf.reduce_sum(ops.dot(part, part)) for part in parts])
        own = norms - repeated * (1 - 1 / size)
        return ops.collective(self._model_axis, "all_reduce", [own])[0][0]

    def _record(self, norms: Tensor, weight: Any) -> None:
        unit = self.settings.batch_size if batch.current().examples is None else 1
        count = tf.reshape(ops.number(weight) * unit, [1])
        # The mean's norm is averaged too, because its last bits vary with the rank.
        sent = tf.concat([tf.math.multiply_no_nan(norms, count), count, tf.sign(count)], 0)
        (sums,), _ = self._effects.run(lambda: ops.collective(self._group, "all_reduce", [sent]))
        squares, mean_squares, examples, workers = tf.unstack(sums)
        noise = tf.maximum(squares - mean_squares, 0) / (workers - 1)
        signal, variance = (mean_squares - noise) / examples, noise * workers / examples

        def update() -> list[Any]:
            old, past = self.totals.read_value(), float(self.settings.smoothing)
            gain = 1 - ops.number([past, past, 0, 0]) * tf.sign(old[3])  # 1 for the first value
            new = old * [past, past, 1, 1] + gain * tf.stack([noise, signal, variance, 1])
            # One worker alone, or one batch that overflows, must not spoil the averages for good.
            new = tf.where(tf.math.is_finite(signal), new, old)
            done = tools.assign([self.totals], [new])
            if self.settings.report is not None:
                scale = tf.where(new[1] > 0, new[0] / new[1], ops.number(float("nan")))
                latest = {"gradient_noise_scale": scale, "gradient_variance": variance}
                done.append(self.settings.report(latest))
            return done

        self._effects.run(update)
