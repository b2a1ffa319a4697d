"""Measures how long something has not been heard from."""

import time

PULSE = 0.25  # seconds between signs of life


class Silence:
    """Only time in which the listener kept looking counts, so a suspended job accuses nobody."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._looked = 0.0, time.monotonic()

    def exceeds(self, limit: float) -> bool:
        now = time.monotonic()
        self._seconds += min(now - self._looked, 1)
        self._looked = now
        return self._seconds > limit

    def pulse(self) -> bool:
        """For the one who is silent: whether it is time to give a sign of life."""
        if due := self.exceeds(PULSE):
            self.reset()
        return due
