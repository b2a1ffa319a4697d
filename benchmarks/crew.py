"""Lets libraries that cannot share a process take turns, each on workers that wait for orders.

A virtual machine's cores move closer together and further apart from second to second, so only
neighbouring samples compare.
"""

import functools
import math
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from benchmarks.timing import Samples, take_turns

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_SECONDS = 0.02
CONTENDER_SECONDS = 1.5  # beyond which a slow case has fewer turns
LEAST_TURNS, MOST_TURNS = 3, 15


class Crew:
    """One library's workers. `benchmarks/worker.py` is the other end."""

    def __init__(self, connections: Sequence[Connection], polls: bool) -> None:
        """Workers that poll while they are idle are suspended between their turns."""
        self._connections = connections
        self._suspended = [connection.recv() for connection in connections] * polls
        self.signal(signal.SIGSTOP)

    def ask(self, order: str, *arguments: Any) -> list[Any]:
        self.signal(signal.SIGCONT)
        for connection in self._connections:
            connection.send((order, arguments))
        answers: list[Any] = []
        pending = list(self._connections)
        while pending:  # in any order: a worker that has failed leaves the others waiting
            connection = cast(Connection, wait(pending)[0])
            pending.remove(connection)
            answers.append(connection.recv())
            if isinstance(answers[-1], Exception):
                raise answers[-1]
        self.signal(signal.SIGSTOP)
        return answers

    def signal(self, number: int) -> None:
        for pid in self._suspended:
            with suppress(ProcessLookupError):  # its end shows at the next answer
                os.kill(pid, number)


@contextmanager
def start(
    library: str, python: Sequence[str], size: int, settings: Mapping[str, str]
) -> Iterator[Crew]:
    """`python` is a command that starts `size` interpreters. `settings` go in its environment."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX) as server,
        Path(folder, "log").open("w+") as log,
    ):
        server.bind(address := f"{folder}/orders")
        server.listen()
        command = [*python, "-m", "benchmarks.worker", library, address]
        job = subprocess.Popen(
            command, cwd=ROOT, env={**os.environ, **settings}, stdout=log, stderr=log
        )
        ended, connections, crew = os.pidfd_open(job.pid), [], None
        try:
            for _ in range(size):
                if ended in wait([server, ended]):
                    raise EOFError
                connections.append(Connection(server.accept()[0].detach()))
            yield (crew := Crew(connections, polls=library == "horovod"))
        except (EOFError, ConnectionError) as error:
            log.seek(0)
            error.add_note(f"The output of the {library} workers:\n{log.read()[-3000:]}")
            raise
        finally:
            if crew:
                crew.signal(signal.SIGCONT)
            job.terminate()
            job.wait()
            os.close(ended)


Contender = tuple[Crew, Mapping[str, Any]]  # and the workload's arguments for it alone


def race(workload: str, contenders: Mapping[str, Contender], unit: int = 1, **case: Any) -> Samples:
    """Each contender's seconds for one call in each turn. A sample has whole `unit`s of calls."""

    def sample(name: str, calls: int) -> float:
        # A job takes as long as its slowest worker.
        return float(max(contenders[name][0].ask("time", name, calls))) / calls

    samplers, longest = {}, 0.0
    for name, (crew, own) in contenders.items():
        crew.ask("prepare", name, workload, {**case, **own})
        calls = unit
        while (seconds := calls * sample(name, calls)) < SAMPLE_SECONDS / 2:
            calls = unit * math.ceil(calls / unit * min(10, SAMPLE_SECONDS / seconds))
        samplers[name], longest = functools.partial(sample, name, calls), max(longest, seconds)
    turns = min(max(round(CONTENDER_SECONDS / longest), LEAST_TURNS), MOST_TURNS)
    samples = take_turns(samplers, turns)
    for crew in {crew for crew, _ in contenders.values()}:
        crew.ask("forget")
    return samples
