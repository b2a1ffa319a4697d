"""KungFu's resizing, which acts at once and leaves the program to agree on its position."""

import functools
import gc
import os
from typing import TYPE_CHECKING, Any

import shoal
from shoal.comm.objects import gather_objects
from shoal.resizing.api import living_parts
from shoal.sync import living

if TYPE_CHECKING:
    from shoal.resizing.roster import Roster

INITIAL = "SHOAL_KUNGFU_WORKERS"  # set by kungfu-run -w

_proposal: int | None = None
_detached = False


def set_spares_aside() -> None:
    """Each runs the program alone up to its first `resize`, as a warm-up."""
    if workers := os.environ.pop(INITIAL, None):
        _roster().prepare()
        _roster().open(min(int(workers), _roster().limit))


def resize(n: int | None = None) -> tuple[bool, bool]:
    """Take the size `n`, or else a proposed one. Returns whether it changed, and `detached()`.

    The lowest rank that gives one decides. A leaver sleeps here until it joins again, or is
    detached because the job has ended.
    """
    from shoal.resizing.roster import Dismissed

    global _proposal, _detached
    if _detached:
        return False, True
    own, _proposal = _proposal if n is None else int(n), None
    size = next((size for size in gather_objects(own) if size is not None), shoal.size())
    if size == shoal.size() and not shoal.is_spare():
        return False, False
    gc.collect()  # so that all ranks forget the same models
    _roster().parts = living_parts(list(filter(_needs_carrying, living.things())))
    _roster().request(size)
    try:
        _roster().settle()
    except Dismissed:
        _detached = True
    return True, _detached


def propose_new_size(new_size: int) -> None:
    """For the next `resize()`. One worker's proposal is enough."""
    global _proposal
    _proposal = int(new_size)


def detached() -> bool:
    """Whether this worker has left the job for good, and should end."""
    return _detached


@functools.cache
def _roster() -> "Roster":
    from shoal.resizing.roster import Roster

    return Roster()


def _needs_carrying(thing: Any) -> bool:
    """An older optimizer's variables are left to the program, if they are all of its state."""
    import keras

    from shoal.sync.optimizer import Synchronizer

    synchronizer = Synchronizer.of(thing)
    if synchronizer is None or isinstance(thing, keras.Optimizer):
        return True
    return synchronizer.accumulate > 1 or not _is_stateless(synchronizer.algorithm)


def _is_stateless(algorithm: Any) -> bool:
    name = type(algorithm).__name__
    return name == "SyncSGD" or (name == "SMA" and algorithm.wire is None)
