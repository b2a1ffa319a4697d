"""Makes an MPI job of processes that mpiexec did not start.

The first host runs MPICH's mpiexec with its manual launcher, and every host runs the proxy that
connects to it. A proxy starts slot.py for each of its ranks, whose variables and connection then go
to the real worker. No secret passes through mpiexec, whose port asks for no password.
"""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.errors import ConfigError, InstallationError
from shoal.launch.hosts import Host, is_loopback, ranks
from shoal.launch.job import MARK, Failure, frame
from shoal.launch.process import die_with_parent
from shoal.launch.silence import Silence

_SLOT = 'exec "$SLOT_PYTHON" -IS "$SLOT_FILE" "$SLOT_OWNER"'  # each host fills in its own paths
_LONGEST_MESSAGE = 1 << 16


class Slot(NamedTuple):
    variables: dict[str, str]
    manager: int  # the connection to the proxy, which MPI finds by PMI_FD
    line: socket.socket  # slot.py lives while this is open, and prints what it is sent


def find_program(name: str) -> str:
    """The mpich wheel's, or else a site's own."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    raise InstallationError(
        f"To join hosts Shoal needs MPICH's {name}, which {socket.gethostname()} lacks: "
        "pip install 'shoal[mpi]'. With another MPI, start the job with its mpiexec."
    )


def network_variables(hosts: Sequence[Host], interface: str | None) -> dict[str, str]:
    """Keeps libfabric, UCX and NCCL on one interface, if it is known which the job needs."""
    if interface is None and all(is_loopback(host.name) for host in hosts):
        interface = "lo"
    names = ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "UCX_NET_DEVICES", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, interface) if interface else {}


class Rendezvous:
    """One host's side. Call `poll` often, from start to end."""

    def __init__(
        self,
        hosts: Sequence[Host],
        index: int,
        meeting: tuple[str, int],
        start_timeout: float,
        host_timeout: float,
        in_any_order: bool = True,
    ) -> None:
        """Unless hosts start `in_any_order`, the first is listening already."""
        self.hosts, self.index = hosts, index
        self.address, self.port = meeting
        self.start_timeout, self.host_timeout = start_timeout, host_timeout
        self.ranks = ranks(hosts, index)
        self.slots: dict[int, Slot] = {}
        self._in_any_order = in_any_order
        self._complaint = "no answer"
        self._released = False
        self._waited, self._own_silence = Silence(), Silence()
        # The first host keeps track of the others.
        self._absent = set(range(1, len(hosts))) if index == 0 else set()
        self._running: dict[int, Silence] = {}
        self._heard = b""
        self._inbox, self._outbox = socket.socketpair(type=socket.SOCK_SEQPACKET)
        kept = {
            name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ
        }
        self._variables = kept | {
            "SLOT_PYTHON": sys.executable,
            "SLOT_FILE": str(Path(__file__).with_name("slot.py")),
            "SLOT_OWNER": str(self._outbox.fileno()),
        }
        self._mpiexec = self._start_mpiexec(kept) if index == 0 else None
        self._proxy = self._start_proxy()

    @property
    def ready(self) -> bool:
        return len(self.slots) == len(self.ranks) and not self._absent

    def poll(self) -> Failure | None:
        while len(self.slots) < len(self.ranks) and _readable(self._inbox.fileno()):
            if failure := self._take_slot():
                return failure
        if self._own_silence.pulse():
            self._say("alive")
            if not self.slots and self._proxy.poll() is not None:
                self._complaint = self._proxy.communicate()[1].decode().partition("\n")[0]
                self._complaint = self._complaint.partition("): ")[2] or "no answer"
                if not self._in_any_order:
                    return self._unreachable("")
                self._proxy = self._start_proxy()
        ended = self._has_ended()  # before listening, so that no last words are missed
        return self._listen() or self._look_for_absence(ended)

    def announce(self, failure: Failure) -> None:
        """Tell the first host why this one is about to leave."""
        self._say("failed", failure._replace(message=failure.message[:2000]))

    def release(self) -> None:
        """This host's workers have finished. Go on polling until `over`."""
        self._say("finished")
        self._released = True
        self._waited.reset()
        for slot in self.slots.values():
            slot.line.close()

    @property
    def over(self) -> bool:
        """mpiexec must outlive every host's workers, and a proxy must pass on its last words."""
        if self._running or not self._released:
            self._waited.reset()
            return False
        return (self._mpiexec or self._proxy).poll() is not None or self._waited.exceeds(3)

    def _start_mpiexec(self, variables: dict[str, str]) -> subprocess.Popen[bytes]:
        if ports := f"{self.port}:{self.port}" if self.port else os.getenv("MPIEXEC_PORT_RANGE"):
            variables = variables | {"MPIEXEC_PORT_RANGE": ports}
        # Invented names, because mpiexec would give hosts of one name a single proxy.
        places = ",".join(f"shoal-{k}.invalid:{host.slots}" for k, host in enumerate(self.hosts))
        process = subprocess.Popen(
            [
                find_program("mpiexec.hydra"),
                *("-launcher", "manual", "-rmk", "user", "-localhost", "127.0.0.1"),
                *("-disable-hostname-propagation", "-genvnone", "-wdir", "/", "-hosts", places),
                *("-n", str(sum(host.slots for host in self.hosts)), "/bin/sh", "-c", _SLOT),
            ],
            env=variables,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        )
        assert process.stdout is not None
        self._news = process.stdout.fileno()
        first = process.stdout.readline().decode(errors="replace")
        if not (listening := re.search(r"--control-port \S+:(\d+)", first)):
            process.kill()
            raise ConfigError(
                f"mpiexec cannot listen on port {ports or 0} of {self.hosts[0].name}. If another "
                f"program has it, choose another port. It said: {first.strip()}"
            )
        self.port = int(listening[1])
        return process

    def _start_proxy(self) -> subprocess.Popen[bytes]:
        address = "127.0.0.1" if self.index == 0 else self.address
        return subprocess.Popen(
            [
                find_program("hydra_pmi_proxy"),
                *("--control-port", f"{address}:{self.port}", "--proxy-id", str(self.index)),
                *("--rmk", "user", "--launcher", "manual", "--demux", "poll", "--pgid", "0"),
                *("--retries", "0", "--usize", "-1", "--pmi-port", "0"),
                *("--gpus-per-proc", "-2", "--gpu-subdevs-per-proc", "-2"),
            ],
            env=self._variables,
            pass_fds=[self._outbox.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=die_with_parent,
        )

    def _take_slot(self) -> Failure | None:
        text, (manager, line), *_ = socket.recv_fds(self._inbox, _LONGEST_MESSAGE, 2)
        given = json.loads(text)
        rank, size = int(given["PMI_RANK"]), int(given["PMI_SIZE"])
        variables = {k: v for k, v in given.items() if k.startswith(("PMI_", "MPI_LOCAL"))}
        self.slots[rank] = Slot(variables, manager, socket.socket(fileno=line))
        if rank not in self.ranks or size != sum(host.slots for host in self.hosts):
            return Failure(
                f"The job at {self.address}:{self.port} has other hosts or another number of "
                "workers than this command. Start the same command on every host."
            )
        return None

    def _say(self, *message: object) -> None:
        if self.index > 0 and self.slots and not self._released:
            with contextlib.suppress(OSError):
                line = next(iter(self.slots.values())).line
                line.send(frame(self.index, *message), socket.MSG_DONTWAIT)

    def _listen(self) -> Failure | None:
        while self._mpiexec and _readable(self._news) and (data := os.read(self._news, 1 << 16)):
            *lines, self._heard = (self._heard + data).split(b"\n")
            for text in (line.partition(MARK)[2] for line in lines if MARK in line):
                index, event, *rest = json.loads(text)
                self._absent.discard(index)
                self._running[index] = Silence()
                if event == "finished":
                    del self._running[index]
                elif event == "failed":
                    message, code, kind = rest[0]
                    return Failure(f"{message} (see the output on {self._name(index)})", code, kind)
        return None

    def _has_ended(self) -> bool:
        if self._mpiexec and self._mpiexec.poll() is not None:
            return True
        return not self._released and any(_readable(s.line.fileno()) for s in self.slots.values())

    def _look_for_absence(self, ended: bool) -> Failure | None:
        if not self.ready and self._waited.exceeds(self.start_timeout):
            within = f"within {self.start_timeout:g} s (SHOAL_START_TIMEOUT)"
            if self.index > 0:
                return self._unreachable(f" {within}")
            missing = " and ".join(map(self._name, sorted(self._absent) or [0]))
            return Failure(f"{missing} did not join the job at port {self.port} {within}.")
        for index, silence in self._running.items():
            if silence.exceeds(self.host_timeout):
                return silent(self.hosts[index], self.host_timeout)._replace(kind="followed")
        if not ended or (self._released and not self._running):
            return None
        if self.index > 0:
            return Failure(f"The job has ended: see the output on {self._name(0)}.", 1, "followed")
        others = " or ".join(map(self._name, self._running)) or "another host"
        return Failure(f"{others} left the job without a word.", 1, "followed")

    def _unreachable(self, within: str) -> Failure:
        return Failure(
            f"{self._name(self.index)} found no job on {self._name(0)} at "
            f"{self.address}:{self.port}{within}: {self._complaint}. Every host must reach the "
            "first at that address, through any firewall."
        )

    def _name(self, index: int) -> str:
        return f"host {self.hosts[index].name}"


def silent(host: Host, seconds: float) -> Failure:
    return Failure(
        f"host {host.name} has been silent for {seconds:g} s (SHOAL_HOST_TIMEOUT).", 1, "lost"
    )


def _readable(descriptor: int) -> bool:
    watcher = select.poll()
    watcher.register(descriptor, select.POLLIN)
    return bool(watcher.poll(0))
