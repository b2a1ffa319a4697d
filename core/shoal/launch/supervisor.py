"""The process between the launcher and the workers. When it ends, so has everything below it."""

import contextlib
import json
import math
import os
import resource
import selectors
import signal
import socket
import sys
import time

import psutil

from shoal.launch import cores
from shoal.launch.job import STOP_SIGNALS, Failure, Job
from shoal.launch.output import Terminal
from shoal.launch.process import WorkerProcess, adopt_orphans
from shoal.native import native

GRACE = 3.0  # seconds between asking the workers to stop and killing them
_TICK = 0.02
_LAST_WORDS = 0.5  # seconds for the remaining output of a job that was told to stop


class Supervisor:
    def __init__(self, job: Job, launcher: socket.socket) -> None:
        self.job = job
        self.launcher = launcher
        self.cpus = cores.usable_cpus()
        self.region = native.Region(job.workers, len(self.cpus), job.timeout)
        self.terminals = [Terminal(1), Terminal(2)]
        self.workers: list[WorkerProcess] = []
        self.selector = selectors.DefaultSelector()
        self.most_backlog: float = 1 << 20
        self.deadline = math.inf
        self.dismissed = False  # the launcher got a stop signal, or is gone
        self.culprit: WorkerProcess | None = None
        self.interruption: Failure | None = None  # a reason to stop that no worker caused

    def run(self) -> Failure | None:
        self.selector.register(self.launcher, selectors.EVENT_READ, (self._on_signals, None))
        end = time.monotonic() + self.job.time_limit
        try:
            self._start_workers()
            while self._reap() and time.monotonic() < self.deadline:
                self._read(_TICK)
                self._look_for_failure()
                self._look_for_interruption(end)
        except OSError as error:
            return Failure(f"Cannot run {self.job.command[0]}: {error.strerror}.", 1)
        finally:
            _kill_descendants()
        self._finish_output()
        return self.culprit.describe_end() if self.culprit else self.interruption

    def _start_workers(self) -> None:
        for rank, share in enumerate(cores.divide(self.job.workers, self.cpus, cores.cpu_quota())):
            worker = WorkerProcess(self.job, rank, share, self.region, self.terminals)
            self.workers.append(worker)
            for descriptor, reader in worker.readers.items():
                self.selector.register(descriptor, selectors.EVENT_READ, reader)

    def _finish_output(self) -> None:
        """Wait for whoever reads the output, unless the launcher has been told to stop."""
        self.most_backlog = math.inf
        while self._read(0):
            pass
        self._look_for_failure()
        for worker in self.workers:
            worker.stdout.flush(now=True)
            worker.stderr.flush(now=True)
        self.terminals[1].end_line()
        patience = time.monotonic() + _LAST_WORDS
        while any(terminal.backlog for terminal in self.terminals):
            if self.dismissed and time.monotonic() > patience:
                return
            self._read(_TICK / 10)

    def _look_for_interruption(self, end: float) -> None:
        if time.monotonic() > end:
            self.interruption = Failure(f"The job ran past its {self.job.time_limit:g} s.", 124)
        for error in (terminal.error for terminal in self.terminals if terminal.error):
            self.interruption = Failure(f"Cannot pass on the output: {error.strerror}.", 1)
        if self.interruption and self.deadline == math.inf:
            self._stop()

    def _reap(self) -> bool:
        """Collect the processes that have ended, adopted ones too. True while a worker runs."""
        by_pid = {w.process.pid: w for w in self.workers if w.process.returncode is None}
        while by_pid and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if worker := by_pid.pop(ended[0], None):
                worker.process.returncode = os.waitstatus_to_exitcode(ended[1])
                if worker.process.returncode == 0:
                    self.region.mark_exited(worker.rank)
                self._read(0)
                self._look_for_failure()
        return bool(by_pid)

    def _read(self, timeout: float) -> bool:
        ready = [key for key, _ in self.selector.select(timeout)]
        # A worker whose output is not being read fills its pipe, and waits.
        wanted = [k for k in ready if k.data[1] is None or k.data[1].backlog < self.most_backlog]
        if ready and not wanted:
            time.sleep(timeout)
        for key in wanted:
            if data := os.read(key.fd, 1 << 16):
                key.data[0](data)
            else:
                self.selector.unregister(key.fd)
                if key.fileobj is self.launcher:  # it was killed
                    self.deadline, self.dismissed = 0, True
        for worker in self.workers:
            worker.stdout.flush()
            worker.stderr.flush()
        return bool(wanted)

    def stop_on(self, number: int) -> None:
        """Handle a signal that was sent to this process itself."""
        self.interruption = Failure(f"stopped by signal {number}", 128 + number)
        self.dismissed = True

    def _on_signals(self, numbers: bytes) -> None:
        for number in numbers:
            self.dismissed |= number in STOP_SIGNALS
            if number not in STOP_SIGNALS:
                self._signal_workers(signal.SIGSTOP if number == signal.SIGTSTP else number)
            elif self.deadline == math.inf:
                self._stop()
            else:  # a second Ctrl-C
                self.deadline = 0

    def _look_for_failure(self) -> None:
        failed = [worker for worker in self.workers if worker.failed]
        if not failed or self.deadline != math.inf:
            return
        self._read(0)  # what it wrote before failing
        failure = self.region.failure()
        exited_early = failure is not None and failure[1] >= 0
        self.culprit = self.workers[failure[1]] if failure and exited_early else failed[0]
        self._stop(spare=failed[0])
        self.region.fail(f"the job is stopping because rank {self.culprit.rank} failed")

    def _stop(self, spare: WorkerProcess | None = None) -> None:
        self.deadline = time.monotonic() + GRACE
        for worker in self.workers:
            if worker is not spare:
                # What the others say from here on is a consequence, and would bury the cause.
                worker.stderr.muted |= spare is not None
                worker.send_signal(signal.SIGTERM)
                worker.send_signal(signal.SIGCONT)

    def _signal_workers(self, number: int) -> None:
        for worker in self.workers:
            worker.send_signal(number)


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)


def main() -> None:
    adopt_orphans()
    # Each worker takes a few descriptors here.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    launcher = socket.socket(fileno=int(sys.argv[1]))
    launcher.set_inheritable(False)
    # Unbuffered, so that a signal's byte after the job's line stays in the socket.
    with launcher.makefile("rb", buffering=0) as channel:
        line = channel.readline()
    if not line:
        return
    supervisor = Supervisor(Job(**json.loads(line)), launcher)
    for number in STOP_SIGNALS:  # sent to every process of the job, as batch systems do
        signal.signal(number, lambda number, _: supervisor.stop_on(number))
    failure = supervisor.run()
    with contextlib.suppress(OSError):
        launcher.sendall(json.dumps(failure).encode() + b"\n")


if __name__ == "__main__":
    main()
