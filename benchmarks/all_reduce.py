"""One rank of the all-reduce benchmark, started by an MPI's mpiexec.

MPI and Shoal take turns in the same processes, on the same arrays. A virtual machine's cores move
closer together and further apart from second to second, so only neighbouring samples compare.
"""

import functools
import json
import os
import site
import sys
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

for folder in sys.argv[1:]:  # this environment holds only MPI; Shoal and NumPy are in these
    site.addsitedir(folder)

import numpy as np  # noqa: E402

import shoal  # noqa: E402
from benchmarks.timing import seconds_of, take_turns  # noqa: E402
from shoal import environment  # noqa: E402
from shoal.launch.job import DEFAULT_TIMEOUT  # noqa: E402
from shoal.native import native  # noqa: E402

SIZES = (4_000, 60_000, 250_000, 1_100_000, 4_000_000, 17_000_000, 102_000_000)
SAMPLE_BYTES = 100_000_000
WORLD = MPI.COMM_WORLD


def contenders(x: Any, out: Any, calls: int) -> dict[str, Callable[[], None]]:
    source = MPI.IN_PLACE if x is out else x

    def with_mpi() -> None:
        for _ in range(calls):
            WORLD.Allreduce(source, out)

    def with_shoal() -> None:
        for _ in range(calls):
            shoal.all_reduce(x, out=out)

    return {"mpi": with_mpi, "auto": with_shoal, "ring": with_shoal}


def choose(contender: str) -> None:
    if contender != "mpi":
        shoal.set_topology(contender)
    WORLD.Barrier()


def measure(nbytes: int, in_place: bool) -> dict[str, list[float]]:
    x = np.empty(nbytes // 4, np.float32)
    out = x if in_place else np.empty_like(x)
    for name, once in contenders(x, out, 1).items():
        out[:] = 0
        x[:] = np.arange(x.size) % 1000 + WORLD.rank
        choose(name)
        once()
        if (out != np.arange(x.size) % 1000 * WORLD.size + sum(range(WORLD.size))).any():
            raise RuntimeError(f"{name} gave a wrong sum of {nbytes} bytes")

    calls = min(2000, max(1, SAMPLE_BYTES // nbytes))
    timed = contenders(x, out, calls)

    def sample(name: str) -> float:
        choose(name)
        timed[name]()  # so that no contender is timed on the caches that another left
        return seconds_of(timed[name]) / calls

    return take_turns({name: functools.partial(sample, name) for name in timed}, turns=21)


def main() -> None:
    region = native.Region(WORLD.size, os.cpu_count() or 1, DEFAULT_TIMEOUT)
    os.environ[environment.REGION] = WORLD.bcast(region.path)
    os.environ[environment.RANK] = os.environ[environment.LOCAL_RANK] = str(WORLD.rank)
    os.environ[environment.SIZE] = os.environ[environment.LOCAL_SIZE] = str(WORLD.size)
    results = [
        {"bytes": nbytes, "in_place": in_place, "samples": measure(nbytes, in_place)}
        for in_place in (True, False)
        for nbytes in SIZES
    ]
    if WORLD.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
