"""One worker of a crew: python -m benchmarks.worker LIBRARY ADDRESS

It may run in a peer's environment, which has no Shoal.
"""

import functools
import gc
import os
import pkgutil
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any


class Orders:
    def __init__(self, library: str) -> None:
        self._library = library
        self._prepared: dict[str, Callable[[], object]] = {}

    def run(self, workload: str, case: dict[str, Any]) -> Any:
        return pkgutil.resolve_name(f"benchmarks.workloads.{workload}")(self._library, **case)

    def prepare(self, name: str, workload: str, case: dict[str, Any]) -> None:
        self._prepared[name] = self.run(workload, case)

    def time(self, name: str, calls: int) -> float:
        """A call that has a `repeat` method repeats and times itself."""
        call = self._prepared[name]
        return float(getattr(call, "repeat", functools.partial(_repeat, call))(calls))

    def forget(self) -> None:
        self._prepared.clear()
        gc.collect()
        gc.freeze()  # or each collection would search all of TensorFlow again


def _repeat(call: Callable[[], object], calls: int) -> float:
    call()  # which lines the workers up, and replaces the caches that another contender left
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return time.perf_counter() - start


if __name__ == "__main__":
    orders = Orders(sys.argv[1])
    with Client(sys.argv[2]) as connection:
        connection.send(os.getpid())
        while True:
            order, arguments = connection.recv()
            try:
                connection.send(getattr(orders, order)(*arguments))
            except Exception:
                connection.send(RuntimeError(f"{sys.argv[1]} failed:\n{traceback.format_exc()}"))
