"""Updates of sync_sgd that leave out late workers, who then make those that they have missed."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from shoal import ops, plugins
from shoal.comm.bypass import Bypass
from shoal.comm.group import world
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.adapters.base import Adapter
from shoal.sync.algorithm import Algorithm
from shoal.sync.effects import Effects
from shoal.sync.gradients import Gradients
from shoal.sync.noise import NoiseSettings

# Given the mean gradients, and for each variable whether any contributor had one.
Update = Callable[[Gradients, Tensor], None]


def check(algorithm: Algorithm, adapter: Adapter, noise: NoiseSettings | None) -> None:
    """Refuse what needs every worker in every step."""
    if type(algorithm) is not type(plugins.create("optimizer", "sync_sgd")):
        raise ConfigError(
            f"Stragglers can be bypassed only under sync_sgd, and not {type(algorithm).__name__}, "
            "whose updates a late worker could not repeat. Choose sync_sgd, or no bypass."
        )
    if mesh().data.size != world().size:
        raise ConfigError(
            f"Stragglers cannot be bypassed on {mesh()}, whose workers need each other within a "
            "step. Put all workers on the data axis, or leave the bypass out."
        )
    if adapter.window > 1:
        raise ConfigError(
            "Stragglers cannot be bypassed with Keras's gradient_accumulation_steps. Use "
            "shoal.distribute(..., accumulate=) instead."
        )
    if noise is not None and noise.extra_mean:
        raise ConfigError("extra_mean would make every step wait for stragglers: leave it out.")


def update(
    bypass: Bypass,
    gradients: Gradients,
    present: Tensor,
    rates: Sequence[Any],
    wire: str | None,
    effects: Effects,
    make: Update,
) -> None:
    """Offer the gradients, and `make` each update that this worker does not have yet.

    The ballot does the work of sync/vote.py, among the contributors and with no collective.
    """
    votes = present.shape[0]

    def offer() -> ops.Outcome:
        own = [tf.reshape(ops.number(tools.read(rate)), [1]) for rate in rates]
        ballot = tf.concat([ops.number([votes]), ops.number(present), *own], 0)
        return ops.offer(bypass, [*gradients, ballot], "mean", gradients.weight, wire)

    def replay(_: Tensor, *values: Tensor) -> list[Tensor]:
        *means, ballot = effects.run(lambda: ops.take(bypass, values, wire))
        agreed = [tf.cast(ballot[1 + votes + i], r.dtype.base_dtype) for i, r in enumerate(rates)]
        effects.run(lambda: tools.assign(rates, agreed))
        make(Gradients(means, 1.0), ballot[1 : 1 + votes])
        return [effects.run(lambda: ops.has_more(bypass)), *means, ballot]

    results, weight, _ = effects.run(offer)
    effects.loop(lambda weight, *_: weight >= 0, replay, [weight, *results])
