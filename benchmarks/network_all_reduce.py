"""One rank of an all-reduce on two hosts: python -m benchmarks.network_all_reduce TURNS BYTES...

MPI, Shoal and a plain TCP stream of the same bytes take turns in the same processes.
"""

import functools
import json
import socket
import sys
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import shoal
from benchmarks.timing import seconds_of, take_turns

SAMPLE_BYTES = 25_000_000
WORLD = MPI.COMM_WORLD


def connect() -> socket.socket | None:
    """A connection between the first ranks of the two hosts."""
    server = socket.create_server((socket.gethostname(), 0)) if WORLD.rank == 0 else None
    address = WORLD.bcast(server and server.getsockname())
    if server:
        with server:
            return server.accept()[0]
    return socket.create_connection(address) if WORLD.rank == WORLD.size // 2 else None


def measure(nbytes: int, turns: int, link: socket.socket | None) -> dict[str, list[float]]:
    x = np.full(nbytes // 4, WORLD.rank + 1, np.float32)
    out = np.empty_like(x)
    calls = max(1, SAMPLE_BYTES // nbytes)

    def stream() -> None:
        if link and WORLD.rank == 0:
            link.recv_into(out.data.cast("B"), nbytes, socket.MSG_WAITALL)
        elif link:
            link.sendall(x.data)

    contenders: dict[str, Callable[[], object]] = {
        "stream": stream,
        "mpi": lambda: WORLD.Allreduce(x, out),
        "auto": lambda: shoal.all_reduce(x, out=out),
        "native": lambda: shoal.all_reduce(x, out=out),
    }

    def sample(name: str) -> float:
        shoal.set_topology("native" if name == "native" else "auto")
        out[:] = 0
        contenders[name]()  # so that no contender is timed on the caches that another left
        if name != "stream" and (out != WORLD.size * (WORLD.size + 1) // 2).any():
            raise RuntimeError(f"{name} gave a wrong sum of {nbytes} bytes")
        shoal.barrier()
        seconds = seconds_of(lambda: [contenders[name]() for _ in range(calls)])
        return float(shoal.all_reduce(seconds, "max")) / calls

    return take_turns({name: functools.partial(sample, name) for name in contenders}, turns)


def main(turns: int, *sizes: int) -> None:
    link = connect()
    results = [measure(nbytes, turns, link) for nbytes in sizes]
    if WORLD.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
