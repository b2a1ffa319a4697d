"""The launcher's line to one supervisor: a socket on this host, and ssh to another."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shoal import environment
from shoal.errors import ConfigError
from shoal.launch.crew import inherited_manager
from shoal.launch.hosts import Host
from shoal.launch.job import MARK, Failure, Job, Orders
from shoal.launch.silence import Silence

# -P: a user's folder named like a module must not shadow it.
_SUPERVISOR = [sys.executable, "-P", "-m", "shoal.launch.supervisor"]
# These describe a host or a login, so each host keeps its own.
_NOT_FORWARDED = re.compile(
    r"(SSH|XDG|DBUS|SLURM|PMI|OMPI_COMM_WORLD|WANDB)_.*"
    r"|DISPLAY|HOME|HOSTNAME|LOGNAME|USER|TMPDIR|KRB5CCNAME"
)


class Link:
    def __init__(self, job: Job, index: int, remote: bool) -> None:
        self.index, self.remote = index, remote
        self.host = job.hosts[index] if job.hosts else Host("localhost", job.workers)
        self.silence = Silence()
        self.ordered = self.heard = self.done = False
        self._unsent = self._unread = b""
        self._complaints = tempfile.TemporaryFile() if remote else None  # noqa: SIM115
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        with theirs:
            self.process = self._ssh(job, theirs) if remote else self._fork(theirs)

    def _fork(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        kept = [fd for fd in (channel.fileno(), inherited_manager()) if fd is not None]
        command = [*_SUPERVISOR, str(channel.fileno())]
        return subprocess.Popen(command, pass_fds=kept, start_new_session=True)

    def _ssh(self, job: Job, channel: socket.socket) -> subprocess.Popen[bytes]:
        # Python needs these to start. The others may be secret, and travel with the orders.
        paths = [
            f"{k}={v}" for k, v in os.environ.items() if k in ("PYTHONPATH", "LD_LIBRARY_PATH")
        ]
        seconds = max(1, int(min(job.host_timeout, 3600)))
        options = ["BatchMode=yes", f"ConnectTimeout={seconds}", f"ServerAliveInterval={seconds}"]
        command = [
            *shlex.split(os.environ.get(environment.SSH) or "ssh"),
            *(word for option in options for word in ("-o", option)),
            "-T",
            self.host.login,
            shlex.join(["exec", "env", *paths, *_SUPERVISOR]),
        ]
        try:
            return subprocess.Popen(
                command,
                stdin=channel.fileno(),
                stdout=channel.fileno(),
                stderr=self._complaints,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot run {command[0]} to reach host {self.host.name}: {error.strerror}."
            ) from None

    def order(self, orders: Orders) -> None:
        if self.remote:
            variables = {k: v for k, v in os.environ.items() if not _NOT_FORWARDED.fullmatch(k)}
            orders = dataclasses.replace(orders, folder=str(Path.cwd()), variables=variables)
        self.ordered = True
        self.silence.reset()
        self.send(dataclasses.replace(orders, index=self.index).encode())

    def send(self, data: bytes = b"") -> None:
        """It never waits: what does not fit goes with a later call."""
        self._unsent += data if self.ordered else b""
        with contextlib.suppress(OSError):
            if self._unsent:
                self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> list[Any] | None:
        """The messages that have arrived, or None once the other end has closed."""
        try:
            data = self.socket.recv(1 << 18)
        except ConnectionError:
            data = b""
        if not data:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.silence.reset()
        self.heard |= any(MARK in line for line in lines)
        return [json.loads(line.partition(MARK)[2]) for line in lines if MARK in line]

    def describe_break(self) -> Failure:
        """Why the other end closed before the supervisor was done."""
        status = self.process.wait()
        if self._complaints is None:
            return Failure(f"The job's supervisor ended with status {status}.", 1, "died")
        self._complaints.seek(0)
        said = self._complaints.read()[-1000:].decode(errors="replace").strip()
        said = said or f"ssh ended with status {status}"
        if self.heard:
            return Failure(f"host {self.host.name} was lost: {said}", 1, "lost")
        advice = "" if status == 255 else f"\nEvery host needs Shoal in {sys.executable}."
        return Failure(f"Cannot start on host {self.host.name}: {said}{advice}", 1, "lost")

    def close(self) -> None:
        """A supervisor that is still running takes this for the end of the job."""
        self.socket.close()
        if self.remote or not self.ordered:
            self.process.terminate()
        self.process.wait()
        if self._complaints:
            self._complaints.close()
