import shoal


class BypassStragglers(shoal.Policy):
    """Leaves a late worker out of sync_sgd's update. It then makes the updates that it has missed.

    Once half of the workers are there, the rest have `patience` steps of the median worker to
    follow, and at least `min_wait` seconds. A worker may be `backlog` updates behind.
    """

    def __init__(self, patience: float = 0.5, min_wait: float = 0.02, backlog: int = 64) -> None:
        self.settings = patience, min_wait, backlog

    def start(self) -> None:
        shoal.bypass_stragglers(self.training.target, *self.settings)
