"""One rank of the all-reduce benchmark: python all_reduce.py shoal|mpi

Rank 0 prints JSON: seconds per call, by mode and bytes.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SIZES = (4_000, 60_000, 250_000, 1_100_000, 4_000_000, 17_000_000, 102_000_000)
SAMPLES = 9
SAMPLE_BYTES = 20_000_000


def main(library: str) -> None:
    all_reduce: Callable[[Any, Any], Any]
    if library == "mpi":
        from mpi4py import MPI

        world = MPI.COMM_WORLD
        rank, size, barrier = world.rank, world.size, world.Barrier

        def all_reduce(x: Any, out: Any) -> None:
            world.Allreduce(MPI.IN_PLACE if x is out else x, out)
    else:
        import shoal

        rank, size, barrier = shoal.rank(), shoal.size(), shoal.barrier

        def all_reduce(x: Any, out: Any) -> None:
            shoal.all_reduce(x, out=out)

    results: dict[str, dict[int, float]] = {"in place": {}, "out of place": {}}
    for nbytes in SIZES:
        x = np.empty(nbytes // 4, np.float32)
        for mode, out in (("in place", x), ("out of place", np.zeros_like(x))):
            x[:] = rank + 1
            all_reduce(x, out)
            if not (out == size * (size + 1) // 2).all():
                raise RuntimeError(f"{library} gave a wrong sum of {nbytes} bytes")
            x[:] = 0  # so that repeated sums in place stay finite
            calls = min(2000, max(1, SAMPLE_BYTES // nbytes))
            samples = []
            for _ in range(1 + SAMPLES):
                barrier()
                start = time.perf_counter()
                for _ in range(calls):
                    all_reduce(x, out)
                barrier()
                samples.append((time.perf_counter() - start) / calls)
            results[mode][nbytes] = statistics.median(samples[1:])
    if rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
