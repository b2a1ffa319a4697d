"""Lets all workers act on a signal or on the clock after the same update."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import numpy as np

import shoal

_PERIOD = 3.0  # the seconds of training that may pass without a meeting


class Agreement(NamedTuple):
    signal: int  # that any worker has received, or 0
    save: bool  # any worker finds a checkpoint due


class Meetings:
    """Workers meet whenever they log. If that is seldom, each meeting settles the next one's step.

    So a step between meetings costs one comparison, and waits for nobody.
    """

    def __init__(self, step: int) -> None:
        self._pace = 0.0  # seconds for each update since the last meeting
        self._signal = 0
        self.restart(step)

    def restart(self, step: int) -> None:
        """Meet after the next update, as workers must that have not met before."""
        self.next = step + 1
        self._step, self._time = step, time.monotonic()
        self._stride = 1

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C wait for the next meeting. A second Ctrl-C does not."""

        def note(number: int, frame: FrameType | None) -> None:
            if number == self._signal == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        previous = {n: signal.signal(n, note) for n in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def arrive(self, step: int) -> None:
        """Training pauses after this update."""
        self._pace = (time.monotonic() - self._time) / (step - self._step)
        self._step = step

    def agree(self, save: bool) -> Agreement:
        """A collective."""
        number, due, pace = shoal.all_reduce(np.array([self._signal, save, self._pace]), "max")
        # The stride grows by steps, in case the last few updates were unusually fast.
        self._stride = int(np.clip(_PERIOD / max(pace, 1e-9), 1, 16 * self._stride))
        self.next = self._step + self._stride
        return Agreement(int(number), bool(due))

    def leave(self) -> None:
        """Training goes on."""
        self._time = time.monotonic()
