"""Times Shoal between two hosts made of network namespaces: python -m benchmarks.network

It needs the right to make namespaces, and prints the tables of docs/mpi.md.
"""

import argparse
import importlib
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.crew import ROOT
from benchmarks.report import size
from benchmarks.timing import Samples, paired_ratio, table

GIGABIT = 1e9
NO_ONEDNN = "TF_ENABLE_ONEDNN_OPTS=0"  # or only Shoal's workers might have it
MPICH = [str(Path(sys.executable).with_name("mpiexec"))]
# Horovod is built against the system's Open MPI.
OPEN_MPI = [
    *("mpiexec.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "btl", "self,vader,tcp", "--mca", "btl_tcp_if_include", "eth0"),
    *("--mca", "mpi_yield_when_idle", "1"),
]


def collect(hosts: Any, mpiexec: list[str], per_host: int, *command: object) -> Any:
    """Run a benchmark program on every host. Its last line is JSON."""
    places = ",".join(f"{name}:{per_host}" for name in hosts.names)
    result = hosts.run(0, *mpiexec, "-host", places, "-n", 2 * per_host, *command, cwd=ROOT)
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def _race(
    hosts: Any, per_host: int, turns: int, sizes: list[int], quick: bool
) -> dict[int, Samples]:
    turns, sizes = (1, [10**6]) if quick else (turns, sizes)
    program = [sys.executable, "-m", "benchmarks.network_all_reduce", turns, *sizes]
    return dict(zip(sizes, collect(hosts, MPICH, per_host, *program), strict=True))


def all_reduce(hosts: Any, options: argparse.Namespace) -> None:
    raced = _race(hosts, 1, 11, [10**6, 4 * 10**6, 16 * 10**6, 10**8], options.quick)
    rows = [
        [
            size(nbytes),
            *(f"{median(samples[name]) * 1e3:.2f}" for name in ("mpi", "auto", "native")),
            f"{paired_ratio(samples['mpi'], samples['auto']):.2f}x",
        ]
        for nbytes, samples in raced.items()
    ]
    header = ["Size", "MPICH", "auto", "native", "auto's lead"]
    table("All-reduce over TCP with 2 x 1 workers, in milliseconds", header, rows)


def gigabit(hosts: Any, options: argparse.Namespace) -> None:
    hosts.limit(GIGABIT)
    rows = [
        [
            size(nbytes),
            *(f"{8e-6 * nbytes / median(samples[name]):.0f}" for name in ("stream", "mpi", "auto")),
            f"{paired_ratio(samples['stream'], samples['auto']):.0%}",
        ]
        for nbytes, samples in _race(hosts, 2, 5, [4 * 10**6, 25 * 10**6], options.quick).items()
    ]
    header = ["Size", "TCP stream", "MPICH", "auto", "auto's share of the stream"]
    table("Payload on a 1 Gbit/s link with 2 x 2 workers, in Mbit/s", header, rows)


def step(hosts: Any, options: argparse.Namespace) -> None:
    hosts.limit(GIGABIT)
    width, steps, batches = (800, 1, [8]) if options.quick else (1024, 7, [32, 256])

    def run(name: str, mpiexec: list[str], python: str, *settings: str) -> list[float]:
        program = [python, "-m", "benchmarks.network_step", name, width, steps, *batches]
        return list(
            collect(hosts, mpiexec, options.per_host, "env", NO_ONEDNN, *settings, *program)
        )

    times = {
        "Shoal": run("shoal", MPICH, sys.executable, "SHOAL_OVERLAP=1"),
        "Shoal, no overlap": run("shoal", MPICH, sys.executable, "SHOAL_OVERLAP=0"),
        "MultiWorkerMirroredStrategy": run("strategy", MPICH, sys.executable),
    }
    if python := options.horovod:
        settings = ["HOROVOD_GROUPS=0"], ["HOROVOD_GROUPS=1", "HOROVOD_CYCLE_TIME=0.1"]
        runs = [run("horovod", OPEN_MPI, python, *setting) for setting in settings]
        times["Horovod"] = list(map(min, *runs))
    rows = [
        [str(batch), *(f"{seconds[i] * 1e3:.0f}" for seconds in times.values())]
        for i, batch in enumerate(batches)
    ]
    title = f"A step on a 1 Gbit/s link with 2 x {options.per_host} workers, in milliseconds"
    table(title, ["Batch", *times], rows)


SECTIONS = {"all_reduce": all_reduce, "gigabit": gigabit, "step": step}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    parser.add_argument("--horovod", metavar="PYTHON", help="of an environment that has Horovod")
    parser.add_argument("--per-host", type=int, default=2, help="workers, for the step")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    sys.path.append(str(ROOT / "tests"))
    for section in arguments.only:
        with importlib.import_module("support.namespaces").Hosts(2) as made:
            SECTIONS[section](made, arguments)
