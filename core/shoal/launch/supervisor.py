"""The process between the launcher and a host's workers. When it ends, so has all below it."""

import math
import os
import resource
import selectors
import signal
import sys
import time

from shoal.errors import ConfigError, ShoalError
from shoal.launch.crew import start_workers
from shoal.launch.hosts import address_on
from shoal.launch.job import ANOTHER_HOST_FAILED, GRACE, STOP_SIGNALS, Failure, Orders, frame
from shoal.launch.output import MOST_BACKLOG, Forwarder, Relay, Terminal
from shoal.launch.process import WorkerProcess, adopt_orphans, kill_descendants
from shoal.launch.rendezvous import Rendezvous
from shoal.launch.silence import PULSE, Silence

_TICK = 0.02
_LAST_WORDS = 0.5  # seconds for the remaining output of a job that was told to stop


class Supervisor:
    def __init__(self, orders: Orders, commands: int, answers: int) -> None:
        self.orders, self.job = orders, orders.job
        self.commands = commands
        self.answers = Terminal(answers)
        self.terminals = [Terminal(1), Terminal(2)]
        self.rendezvous: Rendezvous | None = None
        self.workers: list[WorkerProcess] = []
        self.selector = selectors.DefaultSelector()
        self.most_backlog: float = MOST_BACKLOG
        self.end = time.monotonic() + self.job.time_limit
        self.deadline = math.inf
        self.dismissed = False  # the launcher got a stop signal, or is gone
        self.signals = 0  # stop signals that the launcher has passed on
        self.suspended = self.another_failed = False
        self.own_signal = 0
        self.launcher_silence, self.own_silence = Silence(), Silence()
        self.failure: Failure | None = None  # the first

    def run(self) -> None:
        self.selector.register(self.commands, selectors.EVENT_READ, (self._on_commands, None))
        try:
            self._meet()
            if not self.stopping:
                self._start_workers()
            while self._reap() and time.monotonic() < self.deadline:
                self._tick()
            self._leave()
        except OSError as error:
            where = f" on host {self.job.hosts[self.orders.index].name}" if self.job.hosts else ""
            self._fail(Failure(f"Cannot run {self.job.command[0]}{where}: {error.strerror}."))
        except ShoalError as error:
            self._fail(Failure(str(error)))
        finally:
            kill_descendants()
        self._finish_output()

    @property
    def stopping(self) -> bool:
        return self.deadline != math.inf

    def _meet(self) -> None:
        job, index = self.job, self.orders.index
        if self.orders.folder is not None:
            try:
                os.chdir(self.orders.folder)
            except OSError as error:
                raise ConfigError(
                    f"Cannot enter {self.orders.folder} on host {job.hosts[index].name}: "
                    f"{error.strerror}. Every host needs the working folder at the same path."
                ) from None
        if len(job.hosts) < 2:
            return
        address, port = self.orders.meeting
        own = address_on(job.interface) if job.interface else None
        self.rendezvous = Rendezvous(
            job.hosts,
            index,
            (address, port),
            job.start_timeout,
            job.host_timeout,
            job.own_host is not None,
        )
        if index == 0:
            self._answer("meeting", own or address, self.rendezvous.port)
        while not self.rendezvous.ready and not self.stopping:
            self._tick()

    def _start_workers(self) -> None:
        for worker in start_workers(self.orders, self.rendezvous, self._relays):
            self.workers.append(worker)
            for descriptor, reader in worker.readers.items():
                self.selector.register(descriptor, selectors.EVENT_READ, reader)

    def _relays(self, rank: int) -> list[Relay | Forwarder]:
        if self.orders.forward:
            return [Forwarder(self.answers, rank, stream) for stream in range(2)]
        return [Relay.of(self.job, rank, terminal) for terminal in self.terminals]

    def _tick(self) -> None:
        self._read(_TICK)
        if self.own_signal:
            self._interrupt(_stopped_by(self.own_signal), self.job.stop_grace)
        self._look_for_failure()
        failure = self.rendezvous.poll() if self.rendezvous else None
        if failure or self.another_failed:
            self._reap()  # a failure on this host is the better explanation
        if self.another_failed:
            self._stop(GRACE, mute=True)
        if failure:
            self._interrupt(failure)
        if time.monotonic() > self.end:
            self._interrupt(Failure(f"The job ran past its {self.job.time_limit:g} s.", 124))
        for error in (terminal.error for terminal in self.terminals if terminal.error):
            self._interrupt(Failure(f"Cannot pass on the output: {error.strerror}."))

    def _leave(self) -> None:
        if self.rendezvous and not self.stopping:
            self.rendezvous.release()
            while not self.rendezvous.over and not self.stopping:
                self._tick()
        if self.rendezvous and self.failure and self.job.own_host:
            time.sleep(PULSE)  # for its announcement to get out

    def _finish_output(self) -> None:
        """Wait for whoever reads the output, unless the launcher has been told to stop."""
        self.most_backlog = math.inf
        while self._read(0):
            pass
        self._look_for_failure()
        if self.own_signal:
            self._fail(_stopped_by(self.own_signal))
        for worker in self.workers:
            worker.stdout.flush(now=True)
            worker.stderr.flush(now=True)
        self.terminals[1].end_line()
        patience = time.monotonic() + _LAST_WORDS
        self._drain(self.terminals, patience)
        self._answer("done")
        self._drain([self.answers], patience + _LAST_WORDS)

    def _drain(self, terminals: list[Terminal], patience: float) -> None:
        while any(terminal.backlog for terminal in terminals):
            if self.dismissed and time.monotonic() > patience:
                return
            self._read(_TICK / 10)

    def _reap(self) -> bool:
        """Collect the processes that have ended, adopted ones too. True while a worker runs."""
        by_pid = {w.process.pid: w for w in self.workers if w.process.returncode is None}
        while by_pid and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if worker := by_pid.pop(ended[0], None):
                worker.process.returncode = os.waitstatus_to_exitcode(ended[1])
                if worker.process.returncode == 0 and worker.region:
                    worker.region.mark_exited(worker.rank)
                self._read(0)
                self._look_for_failure()
                if self.rendezvous and not worker.joined and not worker.failed:
                    self._answer("absent", worker.describe_end())
        return bool(by_pid)

    def _read(self, timeout: float) -> bool:
        ready = [key for key, _ in self.selector.select(timeout)]
        # A worker whose output is not being read fills its pipe, and waits.
        wanted = [k for k in ready if k.data[1] is None or k.data[1].backlog < self.most_backlog]
        if ready and not wanted:
            time.sleep(timeout)
        for key in wanted:
            if not _take(key):
                self.selector.unregister(key.fd)
                if key.fd == self.commands:  # the launcher was killed
                    self.deadline, self.dismissed = 0, True
        for worker in self.workers:
            worker.stdout.flush()
            worker.stderr.flush()
        if self.own_silence.pulse():
            self._on_pulse()
        return bool(wanted)

    def _on_pulse(self) -> None:
        limit = self.job.host_timeout
        if self.rendezvous or self.orders.forward:
            self._answer("alive", any(worker.joined for worker in self.workers))
        if self.suspended:
            return
        if self.orders.folder is not None and self.launcher_silence.exceeds(limit):
            self.deadline, self.dismissed = 0, True
        for worker in self.workers if self.job.restarts else []:
            if not self.stopping and worker.is_frozen_for(limit):
                self._interrupt(
                    Failure(f"{worker.name} has been frozen for {limit:g} s", 1, "died")
                )

    def stop_on(self, number: int) -> None:
        """Handle a signal that was sent to this process itself."""
        self.own_signal, self.dismissed = number, True

    def _on_commands(self, numbers: bytes) -> None:
        self.launcher_silence.reset()
        for number in numbers:
            if number == ANOTHER_HOST_FAILED:
                self.another_failed = True
            elif number in STOP_SIGNALS:
                self.dismissed = True
                self.signals += 1
                self._stop(self.job.stop_grace)
                if self.signals > 1:  # a second Ctrl-C
                    self.deadline = 0
            elif number in (signal.SIGTSTP, signal.SIGCONT):
                self.suspended = number == signal.SIGTSTP
                for worker in self.workers:
                    worker.send_signal(signal.SIGSTOP if self.suspended else number)

    def _look_for_failure(self) -> None:
        failed = [worker for worker in self.workers if worker.failed]
        if not failed or self.stopping or self.own_signal:
            return
        self._read(0)  # what it wrote before failing
        culprit, region = failed[0], failed[0].region
        if region and (failure := region.failure()) and failure[1] >= 0:
            culprit = self.workers[failure[1]]  # it exited early
        self._stop(GRACE, mute=True, spare=failed[0])
        self._fail(culprit.describe_end())
        if region:
            region.fail(f"the job is stopping because rank {culprit.rank} failed")

    def _interrupt(self, failure: Failure, grace: float = GRACE) -> None:
        """Stop for a reason other than the end of a worker."""
        if not self.stopping:
            self._stop(grace, mute=failure.kind != "ended")
            self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        if self.failure is None:
            self.failure = failure
            self._answer("failed", failure)
            if self.rendezvous and self.job.own_host:
                self.rendezvous.announce(failure)

    def _stop(self, grace: float, mute: bool = False, spare: WorkerProcess | None = None) -> None:
        if self.stopping:
            return
        self.deadline = time.monotonic() + grace
        for worker in self.workers:
            if worker is not spare:
                # What the others say from here on is a consequence, and would bury the cause.
                worker.stderr.muted |= mute
                worker.send_signal(signal.SIGTERM)
                worker.send_signal(signal.SIGCONT)

    def _answer(self, *message: object) -> None:
        self.answers.write(None, b"", frame(*message))


def _stopped_by(number: int) -> Failure:
    return Failure(f"stopped by signal {number}", 128 + number)


def _take(key: selectors.SelectorKey) -> bool:
    """Pass what has arrived to its reader. False at the end of the stream."""
    try:
        data = os.read(key.fd, 1 << 16)
    except ConnectionError:
        return False
    if data:
        key.data[0](data)
    return bool(data)


def main() -> None:
    adopt_orphans()
    # Each worker takes a few descriptors here.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if sys.argv[1:]:
        commands = answers = int(sys.argv[1])
    else:  # ssh's streams, which the workers must not get
        commands, answers = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
    # Unbuffered, so that the bytes after the orders stay unread.
    with os.fdopen(commands, "rb", buffering=0, closefd=False) as channel:
        line = channel.readline()
    if not line:
        return
    try:
        orders = Orders.decode(line)
    except ShoalError as error:
        sys.exit(str(error))
    os.environ.update(orders.variables)
    supervisor = Supervisor(orders, commands, answers)
    for number in STOP_SIGNALS:  # sent to every process of the job, as batch systems do
        signal.signal(number, lambda number, _: supervisor.stop_on(number))
    supervisor.run()


if __name__ == "__main__":
    main()
