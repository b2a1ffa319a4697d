"""One run of a job's workers, from the launcher's side."""

import dataclasses
import math
import selectors
import signal
import socket
import time
from contextlib import ExitStack
from typing import Any

from shoal.launch.hosts import Host, is_loopback, is_this_host
from shoal.launch.job import ANOTHER_HOST_FAILED, STILL_HERE, STOP_SIGNALS, Failure, Job, Orders
from shoal.launch.link import Link
from shoal.launch.output import MOST_BACKLOG, Relay, Terminal
from shoal.launch.rendezvous import silent
from shoal.launch.silence import Silence

_TICK = 0.05
_PATIENCE = 3.0  # seconds of silence that a host gets once the user has asked the job to stop


class Attempt:
    def __init__(self, job: Job, restart: int) -> None:
        self.job = job
        if job.own_host is None and job.hosts:
            self.remote = {k: not is_this_host(host.name) for k, host in enumerate(job.hosts)}
        else:
            self.remote = {job.own_host or 0: False}
        address = job.hosts[0].name if job.hosts else ""
        if is_loopback(address) and any(self.remote.values()):
            address = socket.gethostname()
        forward = list(self.remote.values()) != [False]
        self.orders = Orders(job, restart, meeting=(address, job.port), forward=forward)
        self.links: list[Link] = []
        self.failures: list[Failure] = []
        self.lost: list[Host] = []
        self.dismissed = False
        # MPI would wait for a worker that has finished without joining.
        self.joining = False
        self.absence: Failure | None = None
        self.selector = selectors.DefaultSelector()
        self.terminals = [Terminal(1), Terminal(2)]
        self.relays: dict[tuple[int, int], Relay] = {}

    def run(self, signals: list[int]) -> None:
        """Run until every host has ended or is lost. A signal handler appends to `signals`."""
        with self.selector, ExitStack() as links:
            for index, remote in self.remote.items():
                self.links.append(link := Link(self.job, index, remote))
                links.callback(link.close)
                self.selector.register(link.socket, selectors.EVENT_READ, link)
            self.links[0].order(self.orders)  # the others follow once it says where it listens
            own_silence = Silence()
            while self.running:
                while signals:
                    self._on_signal(signals.pop(0))
                if own_silence.pulse() and self.orders.forward:
                    self._send(STILL_HERE)
                self._read()
        for relay in self.relays.values():
            relay.flush(now=True)
        self.terminals[1].end_line()
        patience = math.inf
        while any(terminal.backlog for terminal in self.terminals) and time.monotonic() < patience:
            if self.dismissed or set(signals) & set(STOP_SIGNALS):
                patience = min(patience, time.monotonic() + 0.5)
            time.sleep(_TICK / 10)

    @property
    def running(self) -> list[Link]:
        return [link for link in self.links if not link.done]

    def _read(self) -> None:
        for link in self.running:
            link.send()
        for error in (terminal.error for terminal in self.terminals if terminal.error):
            self._fail(Failure(f"Cannot pass on the output: {error.strerror}."))
        if max(t.backlog for t in self.terminals) > MOST_BACKLOG and not self.dismissed:
            time.sleep(_TICK)  # the hosts wait for the reader, and are not to blame
            for link in self.links:
                link.silence.reset()
            return
        for key, _ in self.selector.select(_TICK):
            link = key.data
            if link.done:
                continue
            if (messages := link.receive()) is None:
                self._lose(link, link.describe_break())
            for event, *details in messages or []:
                self._on_message(link, event, details)
        for relay in self.relays.values():
            relay.flush()
        for link in self.running:
            limit = self.job.host_timeout if link.heard else self.job.start_timeout
            limit = min(limit, _PATIENCE) if self.dismissed else limit
            if link.remote and link.ordered and link.silence.exceeds(limit):
                self._lose(link, silent(link.host, limit))

    def _on_message(self, link: Link, event: str, details: list[Any]) -> None:
        if event == "output":
            rank, stream, muted, text = details
            if (rank, stream) not in self.relays:
                self.relays[rank, stream] = Relay.of(self.job, rank, self.terminals[stream])
            self.relays[rank, stream].muted = muted
            self.relays[rank, stream].feed(text.encode("latin-1"))
        elif event == "meeting":
            for other in self.running[1:]:
                other.order(dataclasses.replace(self.orders, meeting=tuple(details)))
        elif event == "failed":
            self._fail(Failure(*details[0]))
        elif event == "absent":
            self.absence = self.absence or Failure(*details[0])
        elif event == "alive":
            self.joining |= details[0]
        elif event == "done":
            self._finish(link)
        if self.joining and self.absence:
            self._fail(self.absence)

    def _on_signal(self, number: int) -> None:
        self._send(number)
        if number in STOP_SIGNALS:
            self.dismissed = True
            self._drop_unordered()
        elif number == signal.SIGTSTP:
            signal.raise_signal(signal.SIGSTOP)

    def _lose(self, link: Link, failure: Failure) -> None:
        self._finish(link)
        if failure.kind == "lost":
            self.lost.append(link.host)
        self._fail(failure)

    def _fail(self, failure: Failure) -> None:
        if not self.failures:
            self._send(ANOTHER_HOST_FAILED)
            self._drop_unordered()
        if failure not in self.failures:
            self.failures.append(failure)

    def _drop_unordered(self) -> None:
        for link in self.running:
            if not link.ordered:
                self._finish(link)

    def _finish(self, link: Link) -> None:
        link.done = True
        self.selector.unregister(link.socket)

    def _send(self, command: int) -> None:
        for link in self.running:
            link.send(bytes([command]))
