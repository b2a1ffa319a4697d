"""Real workers, started by the real launcher, that run the functions that tests send them."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from socket import AF_UNIX, socket

import cloudpickle

from support.mpi import on_hosts

DEADLINE = 120


class RemoteError(AssertionError):
    pass


class Pool:
    def __init__(self, size, environment=None, launcher=None):
        """`launcher` is the start of a command line that runs the rest on `size` workers."""
        self.size = size
        self.folder = tempfile.TemporaryDirectory()
        address = str(Path(self.folder.name, "socket"))
        self.log = Path(self.folder.name, "log")
        tests = os.pathsep.join(
            [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
        )
        if launcher is None and os.getenv("TEST_OVER_MPI"):
            launcher = on_hosts(("abbcccdddd" * size)[:size])
        launcher = launcher or [sys.executable, "-m", "shoal", "run", "-n", str(size)]
        with socket(AF_UNIX) as server, self.log.open("wb") as log:
            server.bind(address)
            server.listen(size)
            server.settimeout(DEADLINE)
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-m", "support.pool", address],
                env={**os.environ, "PYTHONPATH": tests, **(environment or {})},
                cwd=self.folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            connections = [Connection(server.accept()[0].detach()) for _ in range(size)]
        self.connections = sorted(connections, key=Connection.recv)
        self.open = True

    def run(self, function, *args, **kwargs):
        """Call the function on every rank, and return the results in rank order."""
        module = sys.modules[function.__module__]
        if not module.__name__.startswith(("support", "shoal")):
            cloudpickle.register_pickle_by_value(module)
        for connection in self.connections:
            connection.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        results = {}
        deadline = time.monotonic() + DEADLINE
        try:
            while waiting := [c for c in self.connections if c not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                if not ready:
                    raise RemoteError("the workers missed the deadline")
                for connection in ready:
                    succeeded, results[connection] = cloudpickle.loads(connection.recv_bytes())
                    if not succeeded:
                        rank = self.connections.index(connection)
                        raise RemoteError(f"rank {rank} raised:\n{results[connection]}")
        except BaseException:
            print(self.log.read_text()[-4000:])
            self.close()  # the ranks are out of step now
            raise
        return [results[connection] for connection in self.connections]

    def close(self):
        if self.open:
            self.open = False
            self.process.terminate()
            self.process.wait(10)
            for connection in self.connections:
                connection.close()
            self.folder.cleanup()


def serve(address):
    import shoal
    from shoal.startup import collect_rarely

    collect_rarely()
    sys.modules["matplotlib"] = None  # or else Keras takes the time to import it
    with Client(address) as connection, contextlib.suppress(EOFError):
        connection.send(shoal.rank())
        while True:
            message = connection.recv_bytes()
            try:
                function, args, kwargs = cloudpickle.loads(message)
                answer = cloudpickle.dumps((True, function(*args, **kwargs)))
            except BaseException:
                answer = cloudpickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(answer)


if __name__ == "__main__":
    serve(sys.argv[1])
