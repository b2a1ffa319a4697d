"""`reshape_strategy`: a switch in each process, for bypassing stragglers.

It governs this package's all-reduces, and the optimizers of `SynchronousSGDOptimizer`.
"""

import functools
import warnings
import weakref
from typing import Any

import tensorflow as tf

import shoal
from shoal import ops
from shoal.autograph import unconverted
from shoal.comm.bypass import require_one_host
from shoal.native import native
from shoal.sync.optimizer import Synchronizer
from shoal.sync.targets import synchronizers_of


class _Followers:
    """Optimizers take the usual path until the program shows that it may turn the switch on."""

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[Synchronizer] = weakref.WeakSet()
        self._is_used = False

    def add(self, synchronizer: Synchronizer) -> None:
        self._waiting.add(synchronizer)
        if self._is_used:
            self.prepare()

    def prepare(self) -> None:
        if not self._is_used:
            require_one_host()
        self._is_used = True
        while self._waiting:
            synchronizer = self._waiting.pop()
            if synchronizer.bypass is not None:
                continue
            if synchronizer.is_traced:
                warnings.warn(
                    "An optimizer's step was traced before reshape_strategy was first called, so "
                    "it goes on waiting for stragglers. Create the optimizer with reshape=True.",
                    stacklevel=4,
                )
            else:
                synchronizer.bypass_stragglers(shoal.Bypass(catches_up=True, switched=True))


_followers = _Followers()


@unconverted
def reshape_strategy(reshape: Any = 1, debug: bool = False) -> Any:
    """From here on, leave out late workers, or with `reshape=0` wait for them again.

    Every worker calls it at the same point of its program, and it waits for none of them. The
    result is true. `debug` changes nothing: what is dropped is always logged.
    """
    known = tf.get_static_value(reshape)
    if known is None and tf.executing_eagerly():
        known = reshape.numpy()
    if known is None or known:
        _followers.prepare()
    if tf.executing_eagerly():
        native.Bypass.set_switch(bool(known))
        return tf.constant(True)
    switched = ops.switch_bypass(reshape)
    return tf.equal(switched, switched)


def follow_switch(optimizer: Any) -> None:
    for synchronizer in synchronizers_of(optimizer, "SynchronousSGDOptimizer"):
        _followers.add(synchronizer)


def all_reduces() -> shoal.Bypass:
    """The series of `all_reduce` and `group_all_reduce`, which counts what they have dropped."""
    return _series_of(shoal.world())


@functools.cache
def _series_of(_: shoal.Group) -> shoal.Bypass:
    return shoal.Bypass(switched=True)
