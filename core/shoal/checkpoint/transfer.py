"""Carries the workers' state to and from rank 0, the only one that needs to see the file.

Every function is a collective, and an error of one rank is raised on all. Rank 0 holds one other
worker's state at a time.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.checkpoint import archive
from shoal.checkpoint.archive import Archive, Manifest, Stored, bytes_of
from shoal.checkpoint.state import Arrays, WorkerState
from shoal.comm.collectives import broadcast, exchange
from shoal.comm.group import world
from shoal.comm.mesh import mesh
from shoal.comm.objects import gather_objects
from shoal.data.dataset import Array
from shoal.environment import is_spare
from shoal.errors import CheckpointError, ConfigError


class Loaded(NamedTuple):
    arrays: Arrays  # this rank's
    notes: dict[str, Any]
    workers: int  # that wrote it


def save(path: Path, state: WorkerState, notes: Mapping[str, Any]) -> None:
    """Write all workers' state, with rank 0's `notes`."""
    own = {name: Stored.of(array) for name, array in state.arrays.items()}
    everyone = gather_objects([{name: s.model_dump() for name, s in own.items()}, state.merges])
    manifest = Manifest(
        workers=[described for described, _ in everyone],
        merges={name: merge for _, merges in everyone for name, merge in merges.items()},
        columns=columns if len(columns := mesh().columns) > 1 else [],
        notes=dict(notes),
    )
    held = {own[name].digest: bytes_of(array) for name, array in state.arrays.items()}
    contents = _collect(manifest.workers, held)
    with together():
        try:
            if world().rank == 0 and not is_spare():
                archive.write(path, manifest, contents)
        except CheckpointError:
            _drain(contents)  # the others are still sending
            raise
        _drain(contents)


def load(path: Path) -> Loaded | None:
    """This rank's state, merged if the number of workers has changed. None if there is no file."""
    rank, size = world().rank, world().size
    with ExitStack() as stack:
        header, arrays = None, {}
        with together():
            if rank == 0 and os.path.lexists(path):
                file = stack.enter_context(Archive(path))
                header = file.manifest.notes, len(file.manifest.workers)
                arrays = file.common(size)
        if (agreed := gather_objects(header)[0]) is None:
            return None
        arrays = hand_over(arrays, to=None)
        for receiver in range(size):
            with together():
                theirs = file.own(receiver, size, mesh().columns) if rank == 0 else {}
            arrays |= hand_over(theirs, to=receiver)
    return Loaded(arrays, *agreed)


def hand_over(arrays: Arrays, to: int | None) -> Arrays:
    """Rank 0's arrays on the rank `to`, or on all if that is None. Other ranks get none."""
    layout = gather_objects({name: (a.dtype.name, a.shape) for name, a in arrays.items()})[0]
    if world().rank > 0:
        arrays = {name: np.empty(shape, dtype) for name, (dtype, shape) in layout.items()}
    data = list(map(bytes_of, arrays.values()))
    data = broadcast(data) if to is None else _send(data, 0, to)
    if to not in (None, world().rank):
        return {}
    pairs = zip(arrays.items(), data, strict=True)
    return {name: got.view(like.dtype).reshape(like.shape) for (name, like), got in pairs}


@contextmanager
def together() -> Iterator[None]:
    """Raise on all ranks, as a CheckpointError, what this block refuses on any."""
    message = None
    try:
        yield
    except (CheckpointError, ConfigError) as error:
        message = str(error)
    if messages := list(filter(None, gather_objects(message))):
        raise CheckpointError(messages[0])


def _collect(workers: Sequence[Mapping[str, Stored]], held: Arrays) -> Iterator[tuple[str, Array]]:
    """Each digest, with its bytes on rank 0. They come from the lowest rank that has them."""
    seen: set[str] = set()
    for sender, described in enumerate(workers):
        new = {stored.digest: stored for stored in described.values() if stored.digest not in seen}
        seen |= new.keys()
        data = [
            held[digest] if sender == world().rank else bytes_of(np.empty(s.shape, s.dtype))
            for digest, s in new.items()
        ]
        yield from zip(new, _send(data, sender, 0), strict=True)


def _send(data: list[Array], sender: int, receiver: int) -> list[Array]:
    if sender == receiver or not data:
        return data
    rank = world().rank
    to, source = receiver if rank == sender else -1, sender if rank == receiver else -1
    return list(exchange(data, to, source))


def _drain(contents: Iterator[object]) -> None:
    for _ in contents:
        pass
