"""Measures the gradients' variance and noise scale, from the workers' disagreement."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import batch
from shoal.sync import variables as tools
from shoal.sync.effects import Effects
from shoal.sync.gradients import Gradients


@dataclass(frozen=True)
class NoiseSettings:
    """See `shoal.measure`."""

    every: int
    smoothing: float
    batch_size: float
    extra_mean: bool
    report: Callable[[dict[str, Tensor]], Any] | None

    def __post_init__(self) -> None:
        if not isinstance(self.every, numbers.Integral) or self.every < 1:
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

    def __init__(self, settings: NoiseSettings, group: Group, effects: Effects) -> None:
        self.settings, self._group, self._effects = settings, group, effects
        # The smoothed S and G, the sum of the variances, and the number of measurements.
        self.totals = tools.create([4], tf.float64, "noise")

    def reset(self) -> list[Any]:
        return tools.assign([self.totals], [tf.zeros(4, tf.float64)])

    def mean(self, gradients: Gradients, updates: Tensor) -> list[Tensor]:
        """The mean that the algorithm asked for, measured on the way."""
        (own,) = self._if_due(updates, lambda: [_squared_norm(gradients)])
        # The mean writes over the gradients, and would copy them if it could run first. XLA knows
        # no order but that of data, so its weight comes by way of the norm, which is not negative.
        ordered = Gradients(gradients, tf.where(own < 0, own, ops.number(gradients.weight)))
        means = self._effects.run(lambda: ordered.mean(self._group))
        self._if_due(updates, lambda: self._record(own, means, gradients.weight))
        return means

    def measure_apart(self, gradients: Gradients, updates: Tensor) -> None:
        def measure() -> list[Tensor]:
            means = self._effects.run(lambda: gradients.mean(self._group))
            return self._record(_squared_norm(gradients), means, gradients.weight)

        self._if_due(updates, measure)

    def _if_due(self, updates: Tensor, action: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self.settings.every == 1:
            return action()
        due = tf.equal(updates % self.settings.every, 0)
        return self._effects.choose(due, action, lambda: [ops.number(0)])

    def _record(self, own: Tensor, means: list[Tensor], weight: Any) -> list[Tensor]:
        unit = self.settings.batch_size if batch.current().examples is None else 1
        count = ops.number(weight) * unit
        sent = tf.stack([tf.math.multiply_no_nan(own, count), count, tf.sign(count)])
        (sums,), _ = self._effects.run(lambda: ops.collective(self._group, "all_reduce", [sent]))
        squares, examples, workers = tf.unstack(sums)
        mean_square = _squared_norm(means)
        noise = tf.maximum(squares - examples * mean_square, 0) / (workers - 1)
        signal, variance = mean_square - noise / examples, noise * workers / examples

        def update() -> list[Any]:
            old = self.totals.read_value()
            keep = self.settings.smoothing * tf.sign(old[3])
            one = ops.number(1)
            new = old * tf.stack([keep, keep, one, one]) + tf.stack(
                [(1 - keep) * noise, (1 - keep) * signal, variance, one]
            )
            # One worker alone, or one batch that overflows, must not spoil the averages for good.
            defined = (workers > 1) & tf.math.is_finite(squares + mean_square)
            new = tf.where(defined, new, old)
            done = tools.assign([self.totals], [new])
            if self.settings.report is not None:
                scale = tf.where(new[1] > 0, new[0] / new[1], ops.number(float("nan")))
                latest = {"gradient_noise_scale": scale, "gradient_variance": variance}
                done.append(self.settings.report(latest))
            return done

        self._effects.run(update)
        return [own]


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    return tf.reduce_sum(ops.dot(tensors, tensors))
