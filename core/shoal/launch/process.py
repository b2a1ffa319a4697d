"""One worker process, as its supervisor sees it."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from shoal import environment
from shoal.launch.cores import Share
from shoal.launch.job import Failure, Job
from shoal.launch.output import Relay, Terminal
from shoal.launch.reports import Report
from shoal.native import native

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Make every descendant stay this process's descendant, even one that starts a session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


class WorkerProcess:
    def __init__(
        self, job: Job, rank: int, share: Share, region: native.Region, terminals: list[Terminal]
    ) -> None:
        self.rank = rank
        self.region = region
        self.report: Report | None = None
        self._report_text = b""
        # The writing end stays open here, so that the worker can open it again by its path.
        reports, reports_end = os.pipe()
        variables = {
            "NCCL_SOCKET_IFNAME": "lo",  # a job has one host
            "PYTHONFAULTHANDLER": "1",
            "PYTHONUNBUFFERED": "1",
            "TF_CPP_MIN_LOG_LEVEL": "1",  # warnings and errors
            **share.environment(),
            **os.environ,
            environment.RANK: str(rank),
            environment.SIZE: str(job.workers),
            environment.LOCAL_RANK: str(rank),
            environment.LOCAL_SIZE: str(job.workers),
            environment.TIMEOUT: str(job.timeout),
            environment.REGION: region.path,
            environment.REPORTS: f"/proc/{os.getpid()}/fd/{reports_end}",
            environment.TOPOLOGY: job.topology,
        }

        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.sched_setaffinity(0, share.cpus)

        self.process = subprocess.Popen(
            job.command,
            env=variables,
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE if job.label_output else None,
            stderr=subprocess.PIPE,
            process_group=0,
            preexec_fn=prepare,
        )
        label = f"[{rank}] " if job.label_output and job.workers > 1 else ""
        log = Path(job.log_folder, f"rank{rank}.log") if job.log_folder else None
        self.stdout, self.stderr = (Relay(terminal, label, log) for terminal in terminals)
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

    def describe_end(self) -> Failure:
        code = self.process.returncode
        if self.report is not None and self.report.event == "refused":
            return Failure(self.report.text, 1, refused=True)
        if self.report is not None and self.report.event == "raised":
            return Failure(f"rank {self.rank} raised {self.report.text}", 1)
        if code < 0:
            reason = f"signal {-code} ({signal.strsignal(-code)})"
            return Failure(f"rank {self.rank} was killed by {reason}", 128 - code)
        where = f", at:\n{self.report.text.rstrip()}" if self.report else ""
        how = f"with code {code}" if code else "early, while others were waiting for it"
        return Failure(f"rank {self.rank} exited {how}{where}", code or 1)

    def _read_reports(self, data: bytes) -> None:
        *lines, self._report_text = (self._report_text + data).split(b"\n")
        for line in lines:
            report = Report(*json.loads(line))
            # The worker's children may fail without failing it.
            own = report.pid in (self.process.pid, self.region.pid(self.rank))
            if own and (self.report is None or self.report.event == "exiting"):
                self.report = report
