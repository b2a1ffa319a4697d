"""What a policy plugin is written with."""

import functools
from abc import ABC
from typing import TYPE_CHECKING, Any

from shoal.errors import ConfigError

if TYPE_CHECKING:
    from shoal.policy.training import Training


class Policy(ABC):
    """Looks at a run between updates, and may change it through `self.training`.

    Every rank runs it at the same step, so it may call collectives. All must decide alike.
    """

    training: "Training"
    every: int | None = None  # the updates between looks; None for only one, before the first

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """All that it remembers, as JSON values. Checkpoints keep it, and joiners receive it."""
        return {}

    def start(self) -> None:  # noqa: B027
        """Prepare, before the step is traced and before `state` is restored. No collectives."""

    def look(self) -> None:  # noqa: B027
        """Measure and decide. What it changes holds from the next update."""

    def next_look(self, step: int) -> int | None:
        """After a look at `step`, the step of the next, or None if there is no other."""
        if self.every is not None and self.every < 1:
            raise ConfigError(f"A policy looks every 1 or more updates, not every {self.every}.")
        return None if self.every is None else (step // self.every + 1) * self.every
