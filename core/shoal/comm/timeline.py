"""A timeline of all ranks, in the JSON array form of the Trace Event Format.

Every rank appends each event to the one file as the event ends. Viewers accept the array without
its closing bracket, so the file of a job that fails still opens.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from shoal.comm.group import Group, world
from shoal.comm.objects import gather_objects
from shoal.errors import ConfigError, DataError

_TRACKS = {1: "collectives", 2: "store"}  # numbered in csrc/collectives/meter.h


class _Writer:
    def __init__(self, file: int, rank: int) -> None:
        self.file, self.rank = file, rank
        self.error = 0
        self._tracks: dict[int, int] = {}  # by thread
        self._lock = threading.Lock()

    def write(self, event: dict[str, Any], end: str = ",\n") -> None:
        line = json.dumps({"pid": self.rank, **event}, default=str) + end
        try:
            os.write(self.file, line.encode())
        except OSError as error:  # reported at the end, so that it does not stop the work
            self.error = self.error or error.errno or 0

    def name(self, what: str, name: str, track: int = 0, end: str = ",\n") -> None:
        self.write({"ph": "M", "name": f"{what}_name", "tid": track, "args": {"name": name}}, end)

    def track(self) -> int:
        """The calling thread's row, because the spans of one row must nest."""
        thread = threading.get_ident()
        with self._lock:
            if thread not in self._tracks:
                self._tracks[thread] = len(_TRACKS) + len(self._tracks) + 1
                self.name("thread", threading.current_thread().name, self._tracks[thread])
            return self._tracks[thread]


_writer: _Writer | None = None


@contextmanager
def timeline(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record every rank's communication and spans in one file, for https://ui.perfetto.dev.

    Every rank enters and leaves the block at the same point. Rank 0's `path` counts.
    """
    global _writer
    if _writer is not None:
        raise ConfigError("a timeline is already being recorded")
    group = world()
    with ExitStack() as stack:
        file = stack.enter_context(_begin(Path(path).absolute(), group).open("ab", buffering=0))
        writer = _Writer(file.fileno(), group.rank)
        writer.name("process", f"rank {group.rank}")
        for track, name in _TRACKS.items():
            writer.name("thread", name, track)
        group.handle.set_timeline(writer.file)
        _writer = writer
        try:
            yield
        finally:
            _writer = None
            error = group.handle.set_timeline(-1) or writer.error
        errors = gather_objects(error, group)  # after which no rank writes
        if group.rank == 0:
            writer.name("process", "rank 0", end="\n]\n")
        errors += gather_objects(writer.error, group)  # and now the file is whole
    if any(errors):
        raise DataError(f"the timeline {file.name} is incomplete: {os.strerror(max(errors))}")


@contextmanager
def span(name: str, /, **details: Any) -> Iterator[None]:
    """Show a block of Python on this rank's timeline, if one is being recorded."""
    writer, start = _writer, time.monotonic_ns()  # the clock that native code reads
    try:
        yield
    finally:
        if writer is not None and writer is _writer:
            times = {"ts": start / 1e3, "dur": (time.monotonic_ns() - start) / 1e3}
            shown = {key: _shown(value) for key, value in details.items()}
            writer.write({"ph": "X", "name": name, "tid": writer.track(), **times, "args": shown})


def _shown(value: Any) -> Any:
    """JSON has no NaN, and no arrays."""
    finite = isinstance(value, int | float) and value - value == 0
    return value if finite else str(value)


def _begin(path: Path, group: Group) -> Path:
    problem = None
    if group.rank == 0:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("[\n")
        except OSError as error:
            problem = f"cannot write the timeline {path}: {error.strerror}"
    agreed, problem = gather_objects([str(path), problem], group)[0]
    if problem:
        raise ConfigError(problem)
    return Path(agreed)
