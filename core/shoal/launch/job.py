"""The launcher's side of a job."""

import dataclasses
import json
import math
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from shoal.errors import ConfigError, WorkerError
from shoal.native import native

DEFAULT_TIMEOUT = 1800.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclasses.dataclass(frozen=True)
class Job:
    command: Sequence[str]
    workers: int
    topology: str = "auto"
    timeout: float = DEFAULT_TIMEOUT  # seconds that a rank waits for another
    time_limit: float = math.inf  # seconds for the whole job
    show_output: bool = True
    label_output: bool = True  # start each line with its rank; otherwise stdout is left alone
    log_folder: str | None = None  # gets each rank's unfiltered output

    def __post_init__(self) -> None:
        if not 1 <= self.workers <= native.max_workers:
            raise ConfigError(f"A job has 1 to {native.max_workers} workers, not {self.workers}.")
        if not self.command:
            raise ConfigError("Give the command to run, such as: shoal run -n 2 python train.py")
        if self.command[0].endswith(".py") and not shutil.which(self.command[0]):
            raise ConfigError(f"Start the command with Python: python {self.command[0]}")
        if math.isnan(self.timeout) or self.timeout <= 0:
            raise ConfigError(f"The timeout is a positive number of seconds, not {self.timeout}.")


class Failure(NamedTuple):
    """The arguments of a WorkerError, as the supervisor sends them."""

    message: str
    exit_code: int
    refused: bool = False


def launch(job: Job) -> None:
    """Run a job until it ends and none of its processes is left.

    Raises WorkerError if a worker fails, and SystemExit if a signal stops the job.
    """
    if job.log_folder:
        try:
            Path(job.log_folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot create {job.log_folder}: {error.strerror}.") from None
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rw") as channel:
        with theirs:
            supervisor = subprocess.Popen(
                # -P: a user's folder named like a module must not shadow it.
                [sys.executable, "-P", "-m", "shoal.launch.supervisor", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        print(json.dumps(dataclasses.asdict(job)), file=channel, flush=True)
        with _forwarding_signals(ours) as received:
            answer = channel.readline()
            supervisor.wait()
    if received:
        print(f"shoal: stopped by {signal.Signals(received[0]).name}", file=sys.stderr)
        raise SystemExit(128 + received[0])
    if not answer:
        raise WorkerError(f"The job's supervisor ended with status {supervisor.returncode}.", 1)
    if failure := json.loads(answer):
        raise WorkerError(*failure)


@contextmanager
def _forwarding_signals(supervisor: socket.socket) -> Iterator[list[int]]:
    """Send the supervisor each signal's number. Yields the stop signals received."""
    received: list[int] = []

    def forward(number: int, frame: FrameType | None) -> None:
        if number in STOP_SIGNALS:
            received.append(number)
        try:
            supervisor.send(bytes([number]))
        except OSError:
            return  # the job has already ended
        if number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous[number] = signal.signal(number, forward)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
