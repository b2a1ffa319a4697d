"""A timeline of all ranks, in the JSON array form of the Trace Event Format.

Every rank of the first host appends each event to the one file as the event ends. Viewers accept
the array without its closing bracket, so the file of a job that fails still opens. Other hosts may
not share the file or the clock, so their ranks hand in their events at the end.
"""

import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from shoal import environment
from shoal.comm import mpi
from shoal.comm.collectives import barrier, broadcast, receive, send
from shoal.comm.emulation import emulated_network
from shoal.comm.group import Group, world
from shoal.comm.objects import gather_objects
from shoal.errors import ConfigError, DataError

_TRACKS = {1: "collectives", 2: "store"}  # numbered in csrc/collectives/meter.h
_CLOCK_READINGS = 16


class _Writer:
    def __init__(self, file: int, rank: int) -> None:
        self.file, self.rank = file, rank
        self.error = 0
        self._tracks: dict[int, int] = {}  # by thread
        self._lock = threading.Lock()

    def write(self, event: dict[str, Any], end: str = ",\n") -> None:
        self.append((json.dumps({"pid": self.rank, **event}, default=str) + end).encode())

    def append(self, text: bytes) -> None:
        try:
            while text:
                text = text[os.write(self.file, text) :]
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
    if environment.is_spare():  # it must not write over the workers' file
        yield
        return
    path, hosts = _begin(Path(path).absolute(), group), mpi.hosts_of(group.members)
    apart = hosts[group.rank] != hosts[0]
    with tempfile.TemporaryFile() if apart else path.open("ab", buffering=0) as file:
        first = _compare_clocks(group, hosts)
        writer = _Writer(file.fileno(), group.rank)
        writer.name("process", _title(group.rank))
        for track, name in _TRACKS.items():
            writer.name("thread", name, track)
        group.handle.set_timeline(writer.file)
        _writer = writer
        try:
            yield
        finally:
            _writer = None
            error = group.handle.set_timeline(-1) or writer.error
        readings = first, _compare_clocks(group, mpi.hosts_of(group.members))  # after any resize
        events = _on_the_first_clock(file, readings) if apart else b""
        errors, lengths = map(list, zip(*gather_objects([error, len(events)], group), strict=True))
        if events:
            send(np.frombuffer(events, np.uint8), 0, group)
        if group.rank == 0:
            for rank, length in enumerate(lengths):
                if length:
                    theirs = receive(np.empty(length, np.uint8), rank, group=group)
                    writer.append(theirs.tobytes())
            writer.name("process", _title(0), end="\n]\n")
        errors += gather_objects(writer.error, group)  # and now the file is whole
    if any(errors):
        raise DataError(f"the timeline {path} is incomplete: {os.strerror(max(errors))}")


@contextmanager
def unrecorded() -> Iterator[None]:
    """Keep a block's communication off this rank's timeline."""
    if writer := _writer:
        writer.error = world().handle.set_timeline(-1) or writer.error
    try:
        yield
    finally:
        if writer:
            world().handle.set_timeline(writer.file)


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


def _compare_clocks(group: Group, hosts: list[int]) -> tuple[float, float]:
    """A time on this host's clock and how far rank 0's is ahead then, in microseconds."""
    if len(set(hosts)) == 1:
        return 0, 0
    least, most = -np.inf, np.inf
    for _ in range(_CLOCK_READINGS):  # rank 0 reads its clock between this rank's two readings
        before = time.monotonic_ns()
        barrier(group)
        theirs = int(broadcast(np.array(time.monotonic_ns()), group=group))
        least, most = max(least, theirs - time.monotonic_ns()), min(most, theirs - before)
    # The ranks of a host share a clock, so they share their bounds.
    bounds = gather_objects([least, most], group)
    own = [pair for pair, host in zip(bounds, hosts, strict=True) if host == hosts[group.rank]]
    return before / 1e3, (max(low for low, _ in own) + min(high for _, high in own)) / 2e3


def _on_the_first_clock(file: IO[bytes], readings: tuple[tuple[float, float], ...]) -> bytes:
    """The events in a file. The clocks drift apart evenly between the readings."""
    times, leads = zip(*readings, strict=True)
    file.seek(0)
    events = [json.loads(line[:-2]) for line in file if line.endswith(b",\n")]
    timed = [event for event in events if "ts" in event]
    starts = np.array([event["ts"] for event in timed], float)
    for event, start in zip(timed, starts + np.interp(starts, times, leads), strict=True):
        event["ts"] = round(float(start), 3)
    return "".join(f"{json.dumps(event)},\n" for event in events).encode()


def _title(rank: int) -> str:
    network = emulated_network()
    return f"rank {rank} (emulated: {network})" if network else f"rank {rank}"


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
