"""How a run ended, as its launcher records it in the run folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple

from shoal.files import replacing
from shoal.train.folder import RunFolder

# unfinished: it is still running, or its launcher was killed. stopped: by a signal, such as Ctrl-C.
State = Literal["finished", "unfinished", "failed", "stopped"]


class Status(NamedTuple):
    state: State
    error: str | None = None


def read_status(folder: RunFolder) -> Status:
    if folder.status.exists():
        recorded = json.loads(folder.status.read_bytes())
        if recorded["state"] != "unfinished":
            return Status(recorded["state"], recorded["error"])
    return Status("finished" if folder.summary.exists() else "unfinished")


def write_status(folder: RunFolder, status: Status) -> None:
    with replacing(folder.status) as file:
        file.write(json.dumps(status._asdict(), indent=2).encode() + b"\n")


@contextmanager
def recording_status(folder: RunFolder) -> Iterator[None]:
    """Record how the job in this block ends, unless it gives the folder back."""
    before, version = read_status(folder), folder.metrics_version()
    write_status(folder, Status("unfinished"))
    try:
        yield
    except BaseException as error:
        status = Status("failed", str(error)) if isinstance(error, Exception) else Status("stopped")
        if before.state == "finished" and folder.metrics_version() == version:
            status = before  # a resume that never began takes nothing from the run
        if folder.manifest.exists():
            with suppress(OSError):  # a full disk must not hide the job's own error
                write_status(folder, status)
        raise
    write_status(folder, Status("finished"))
