"""Passes the workers' state to another number of workers, as a checkpoint would, but in memory."""

import numpy as np

from shoal.checkpoint import transfer
from shoal.checkpoint.archive import Stored, bytes_of
from shoal.checkpoint.state import Arrays, WorkerState, for_joiner, merged
from shoal.comm.collectives import all_gather
from shoal.comm.group import world
from shoal.comm.objects import gather_objects
from shoal.data.dataset import Array
from shoal.sync.state import Merge

_GATHERED_BYTES = 16 << 20  # from all ranks together, at one time


def hand_over(state: WorkerState, before: int, size: int) -> Arrays:
    """A collective of the earlier and the later workers. A joiner's `state` is empty.

    Returns this rank's arrays, without those that it is to start afresh. What is equal on all
    workers travels once, and only to join.
    """
    own = {name: Stored.of(array).model_dump() for name, array in state.arrays.items()}
    everyone = gather_objects([own, state.merges if world().rank == 0 else None])
    workers, merges = [described for described, _ in everyone[:before]], everyone[0][1]
    arrays, common = dict(state.arrays), []
    for name, first in workers[0].items():
        merge, copies = merges[name], [worker.get(name) for worker in workers]
        if merge == "mean" and copies.count(first) == before:
            common.append(name)
        elif all(copies) and (merge == "mean" or (merge == "sum" and size < before)):
            array = arrays[name] if name in arrays else np.zeros(first["shape"], first["dtype"])
            arrays[name] = _merge(array, merge, before, size)
    if size > before:
        offered = {name: arrays[name] for name in common} if world().rank == 0 else {}
        arrays |= transfer.hand_over(offered, to=None)
    return arrays


def _merge(array: Array, merge: Merge, before: int, size: int) -> Array:
    rank, flat = world().rank, array.reshape(-1).copy()
    length = max(1, _GATHERED_BYTES // (world().size * array.itemsize))
    for start in range(0, len(flat), length):
        part = flat[start : start + length]
        read = all_gather(bytes_of(part)).view(array.dtype).__getitem__
        if rank >= before:
            part[:] = for_joiner(read, merge, before)
        elif rank < size:
            part[:] = merged(read, merge, before, rank, size)
    return flat.reshape(array.shape)
