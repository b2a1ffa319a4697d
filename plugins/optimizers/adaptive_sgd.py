from typing import Any

import shoal


class AdaptiveSGD(shoal.Switch):
    """Switches from one algorithm to another at an update: by default from SMA to synchronous SGD.

    `alpha` is a short way to set that option of `before`. Unlike KungFu's optimizer, it counts its
    own updates, and makes the replicas and their optimizer state agree at the switch.
    """

    def __init__(
        self,
        change_step: int,
        before: str = "sma",
        after: str = "sync_sgd",
        alpha: float | None = None,
        before_options: dict[str, Any] | None = None,
        after_options: dict[str, Any] | None = None,
    ) -> None:
        before_options = (before_options or {}) | ({} if alpha is None else {"alpha": alpha})
        super().__init__(
            shoal.create("optimizer", before, **before_options),
            shoal.create("optimizer", after, **(after_options or {})),
            at=change_step,
        )
