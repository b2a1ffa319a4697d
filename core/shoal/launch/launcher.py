"""Runs a job, and runs it again after a failure where that is allowed."""

import dataclasses
import re
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import get_args

from shoal.errors import ConfigError, WorkerError
from shoal.launch.attempt import Attempt
from shoal.launch.job import STOP_SIGNALS, Failure, Job, Kind


def launch(job: Job, before_restart: Callable[[Job], Job] | None = None) -> None:
    """Run a job until it ends and none of its processes is left.

    Raises WorkerError if a worker fails, and SystemExit if a signal stops the job.
    """
    if job.command[0].endswith(".py") and not shutil.which(job.command[0]):
        raise ConfigError(f"Start the command with Python: python {job.command[0]}")
    if job.log_folder:
        try:
            Path(job.log_folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot create {job.log_folder}: {error.strerror}.") from None
    previous = None
    with _catching_signals() as (signals, stops):
        for restart in range(job.restarts + 1):
            attempt = Attempt(job, restart)
            attempt.run(signals)
            if stops:
                print(f"shoal: stopped by {signal.Signals(stops[0]).name}", file=sys.stderr)
                raise SystemExit(128 + stops[0])
            if not attempt.failures:
                return
            failure = min(attempt.failures, key=lambda found: get_args(Kind).index(found.kind))
            hosts = [host for host in job.hosts if host not in attempt.lost]
            mistake = restart == 0 and not all(link.heard for link in attempt.links if link.remote)
            if not job.restarts or failure.kind in ("refused", "ended") or mistake:
                break
            if obstacle := _obstacle(job, restart, failure, previous, bool(hosts or not job.hosts)):
                failure = failure._replace(message=f"{failure.message.rstrip()}\n{obstacle}")
                break
            if attempt.lost:
                job = dataclasses.replace(job, hosts=hosts, workers=sum(h.slots for h in hosts))
            print(
                f"shoal: {failure.message.rstrip()}\n"
                f"shoal: restart {restart + 1} of {job.restarts}, with {job.workers} workers",
                file=sys.stderr,
            )
            job, previous = before_restart(job) if before_restart else job, failure
    raise WorkerError(failure.message, failure.exit_code, failure.kind == "refused")


def _obstacle(
    job: Job, restart: int, failure: Failure, previous: Failure | None, hosts_left: bool
) -> str | None:
    if previous and previous.kind == failure.kind == "raised" and _same(previous, failure):
        return "It failed in the same way before the last restart, so it is not restarted again."
    if not hosts_left:
        return "No host is left to restart the job on."
    return "The job has used all its restarts." if restart == job.restarts else None


def _same(first: Failure, second: Failure) -> bool:
    """Whichever rank met the fault first."""
    return len({re.sub(r"^rank \d+( on \S+)?", "", f.message) for f in (first, second)}) == 1


@contextmanager
def _catching_signals() -> Iterator[tuple[list[int], list[int]]]:
    """Yields the signals that wait to be passed on, and all the stop signals received."""
    waiting: list[int] = []
    stops: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        waiting.append(number)
        if number in STOP_SIGNALS:
            stops.append(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        for number in (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGCONT):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                previous[number] = signal.signal(number, note)
    try:
        yield waiting, stops
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
