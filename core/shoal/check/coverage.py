"""Finds out how long an algorithm must run before all of its step has been exercised."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from shoal import ops
from shoal.check.subject import Subject
from shoal.comm.objects import gather_objects
from shoal.ops import Tensor
from shoal.sync.driver import DrivenWorker
from shoal.sync.worker import Worker

_MOST_CALLS = 1024
_ARITHMETIC = ("Identity", "Cast", "AddV2", "Sub")
_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")


class Progress(NamedTuple):
    """Over all ranks."""

    calls: int  # the places in the step that communicate
    unused: list[str]  # those that have not yet run
    settled: int  # the update by which each has run, and the warm-ups have ended
    period: int  # the most updates between two runs of one


class Coverage:
    """A trace holds every branch of a step, so it shows what a run has yet to reach."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._calls: dict[str, tuple[int, str]] = {}  # by stack: a number, and the plugin's line
        self._counts = tf.Variable(tf.zeros(_MOST_CALLS, tf.int64), trainable=False)
        self._history: list[Any] = []
        self._reads: list[tuple[Tensor, str]] = []
        self._period = 1
        # The updates at which a test of `worker.updates` first changes its answer, and its line.
        self.changes: dict[int, str] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Count the runs of each call that communicates, in the step that is traced here."""
        communicate, read_updates = ops.communicate, vars(Worker)["updates"].fget

        def counted(*args: Any, **kwargs: Any) -> Any:
            if found := self._caller():
                stack, place = found
                number, _ = self._calls.setdefault(stack, (len(self._calls), place))
                self._counts.scatter_add(tf.IndexedSlices(tf.ones(1, tf.int64), [number]))
            return communicate(*args, **kwargs)

        def noted(worker: Worker) -> Tensor:
            updates = read_updates(worker)
            if found := self._caller():
                self._reads.append((updates, found[1]))
            return updates

        with (
            mock.patch.object(ops, "communicate", counted),
            mock.patch.object(Worker, "updates", property(noted)),
        ):
            yield
        for updates, place in self._reads:
            periods = list(_constants(updates, ["FloorMod"]))
            self._period = max([self._period, *periods])
            changes = [*_constants(updates, _COMPARISONS), *(period - 1 for period in periods)]
            self.changes |= dict.fromkeys(changes, place)

    def note_update(self) -> None:
        self._history.append(self._counts.numpy()[: len(self._calls)])

    def progress(self) -> Progress:
        """A collective."""
        ran = np.diff(self._history, axis=0, prepend=0) > 0
        own = [
            (stack, place, np.flatnonzero(ran[:, number]))
            for stack, (number, place) in self._calls.items()
        ]
        period = max([self._period, *(int(np.diff(runs).max(initial=1)) for *_, runs in own)])
        firsts = [(stack, place, runs[:1].tolist()) for stack, place, runs in own]
        everyone = gather_objects([firsts, period, max(self.changes, default=0)])
        calls: dict[tuple[str, str], list[int]] = {}
        for stack, place, first in (call for theirs, *_ in everyone for call in theirs):
            calls.setdefault((stack, place), []).extend(first)
        ends = [min(runs, default=0) for runs in calls.values()] + [end for *_, end in everyone]
        unused = [place for (_, place), runs in calls.items() if not runs]
        return Progress(len(calls), unused, max(ends), max(rank[1] for rank in everyone))

    def _caller(self) -> tuple[str, str] | None:
        """While the algorithm's step is being traced: the stack from there, and its own line."""
        frames = list(traceback.walk_stack(inspect.currentframe()))
        for depth, (frame, _) in enumerate(frames):
            if frame.f_code is DrivenWorker.update.__code__ and not tf.executing_eagerly():
                stack = repr([(inner.f_code.co_filename, line) for inner, line in frames])
                place = self._subject.place(frames[: depth + 1])
                return stack, place or str(self._subject.plugin.path)
        return None


def _constants(tensor: Tensor, types: Sequence[str]) -> Iterator[int]:
    """The constants that ops of these types apply to a tensor, give or take some arithmetic."""
    for op in tensor.consumers():
        if op.type in _ARITHMETIC:
            yield from _constants(op.outputs[0], types)
        elif op.type in types and (op.type in _COMPARISONS or _is_compared(op.outputs[0])):
            for other in map(tf.get_static_value, op.inputs):
                if other is not None and np.isfinite(other).all():
                    yield int(np.max(other))


def _is_compared(tensor: Tensor) -> bool:
    return any(op.type in _COMPARISONS for op in tensor.consumers())
