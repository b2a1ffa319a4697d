"""One worker process, as its supervisor sees it."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

import psutil

from shoal import environment
from shoal.launch.job import Failure, Job, Kind
from shoal.launch.output import Forwarder, Relay, Terminal
from shoal.launch.reports import Report
from shoal.launch.silence import Silence
from shoal.native import native

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Make every descendant stay this process's descendant, even one that starts a session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)


class WorkerProcess:
    def __init__(
        self,
        job: Job,
        rank: int,
        cpus: Sequence[int],
        variables: Mapping[str, str],
        relays: Sequence[Relay | Forwarder],
        region: native.Region | None,
        manager: int | None,
        own_stdout: bool,
    ) -> None:
        """`manager` is the connection to MPI's process manager, if there is one."""
        self.rank = rank
        self.name = f"rank {rank}" + (f" on {variables[environment.HOST]}" if job.hosts[1:] else "")
        self.region = region
        self.report: Report | None = None
        self.joined = False  # through MPI
        self.stillness = Silence()
        self._report_text = b""
        # The writing end stays open here, so that the worker can open it again by its path.
        reports, reports_end = os.pipe()

        def prepare() -> None:
            die_with_parent()
            os.sched_setaffinity(0, cpus)

        self.process = subprocess.Popen(
            job.command,
            env={**variables, environment.REPORTS: f"/proc/{os.getpid()}/fd/{reports_end}"},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=None if own_stdout else subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[] if manager is None else [manager],
            process_group=0,
            preexec_fn=prepare,
        )
        self.stdout, self.stderr = relays
        self.stdout.muted = self.stderr.muted = not job.show_output
        # By descriptor: what to do with its data, and the terminal that this fills.
        self.readers: dict[int, tuple[Callable[[bytes], None], Terminal | None]] = {
            reports: (self._read_reports, None)
        }
        for pipe, relay in ((self.process.stdout, self.stdout), (self.process.stderr, self.stderr)):
            if pipe is not None:
                self.readers[pipe.fileno()] = relay.feed, relay.terminal

    @property
    def failed(self) -> bool:
        announced = self.report is not None and self.report.event != "exiting"
        return announced or bool(self.process.returncode)

    def send_signal(self, number: int) -> None:
        if self.process.returncode is None:  # until it is reaped, its id cannot be reused
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def is_frozen_for(self, seconds: float) -> bool:
        running = self.process.returncode is None
        if not running or psutil.Process(self.process.pid).status() != psutil.STATUS_STOPPED:
            self.stillness.reset()
        return self.stillness.exceeds(seconds)

    def describe_end(self) -> Failure:
        code = self.process.returncode
        if self.report is not None and self.report.event == "refused":
            return Failure(self.report.text, 1, "refused")
        if self.report is not None and self.report.event == "raised":
            kind: Kind = "followed" if "CollectiveError" in self.report.text else "raised"
            return Failure(f"{self.name} raised {self.report.text}", 1, kind)
        if code < 0:
            reason = f"signal {-code} ({signal.strsignal(-code)})"
            return Failure(f"{self.name} was killed by {reason}", 128 - code, "died")
        where = f", at:\n{self.report.text.rstrip()}" if self.report else ""
        how = f"with code {code}" if code else "early, while others were waiting for it"
        return Failure(f"{self.name} exited {how}{where}", code or 1, "raised")

    def _read_reports(self, data: bytes) -> None:
        *lines, self._report_text = (self._report_text + data).split(b"\n")
        for line in lines:
            report = Report(*json.loads(line))
            if report.event == "joining":
                self.joined = True
                continue
            # The worker's children may fail without failing it.
            own = report.pid in (self.process.pid, self.region and self.region.pid(self.rank))
            if own and (self.report is None or self.report.event == "exiting"):
                self.report = report
