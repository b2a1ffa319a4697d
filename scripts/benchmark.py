"""Times Shoal on two workers, beside MPI and beside training without synchronisation.

Prints the tables of docs/performance.md. It needs two idle cores, and installs MPICH and Open MPI
from the package index on its first run.
"""

import argparse
import json
import site
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import peers  # noqa: E402
from benchmarks.timing import paired_ratio, table  # noqa: E402

WORKERS = 2
MODELS = ("slp", "cnn", "wide", "deep")


def collect(command: Sequence[str]) -> Any:
    """Run a benchmark program, whose last line is JSON."""
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1].removeprefix("[0] "))


def all_reduce() -> None:
    program = ["-m", "benchmarks.all_reduce", *site.getsitepackages()]
    runs = [collect([*peers.mpi_python(name, WORKERS), *program]) for name in peers.MPIS]
    rows = []
    for cases in zip(*runs, strict=True):
        samples = [case["samples"] for case in cases]
        # The faster MPI is the one that Shoal leads by less, in the run that they shared.
        closest = min(samples, key=lambda s: paired_ratio(s["mpi"], s["auto"]))
        times = [*(s["mpi"] for s in samples), closest["auto"], closest["ring"]]
        leads = [min(paired_ratio(s["mpi"], s[t]) for s in samples) for t in ("auto", "ring")]
        rows.append(
            [
                f"{cases[0]['bytes'] / 1e3:,.0f} KB",
                "yes" if cases[0]["in_place"] else "no",
                *(f"{median(seconds) * 1e6:,.1f}" for seconds in times),
                *(f"{lead:.2f}x" for lead in leads),
            ]
        )
    header = ["Size", "In place", *peers.MPIS, "auto", "ring", "auto's lead", "ring's lead"]
    table("All-reduce of float32, in microseconds; lead over the faster MPI", header, rows)


def steps(interface: str, title: str) -> None:
    launcher = [sys.executable, "-m", "shoal", "run", "-n", str(WORKERS)]
    cases = collect([*launcher, sys.executable, "-m", "benchmarks.step", interface, *MODELS])
    baselines = {name: "none" for name in cases[0]["samples"] if name != "none"}
    baselines["measured"] = "sync_sgd"
    rows = [
        [
            case["model"],
            "yes" if case["xla"] else "no",
            f"{median(case['samples']['none']) * 1e3:.2f} ms",
            *(
                f"{paired_ratio(case['samples'][name], case['samples'][baseline]):.2f}x"
                for name, baseline in baselines.items()
            ),
        ]
        for case in cases
    ]
    table(f"{title}, relative to no synchronisation", ["Model", "XLA", "None", *baselines], rows)


def mesh() -> None:
    launcher = [sys.executable, "-m", "shoal", "run", "-n", str(WORKERS)]
    rows = [
        [
            str(case["batch"]),
            *(f"{median(case['samples'][axis]) * 1e3:.2f} ms" for axis in ("data", "model")),
            f"{paired_ratio(case['samples']['data'], case['samples']['model']):.2f}x",
        ]
        for case in collect([*launcher, sys.executable, "-m", "benchmarks.mesh"])
    ]
    header = ["Global batch", "Data axis", "Model axis", "The model axis's lead"]
    table("One step of Adam on parallel_mlp, with two pairs of 2,048 units", header, rows)


SECTIONS: dict[str, Callable[[], None]] = {
    "all_reduce": all_reduce,
    "step": lambda: steps("function", "One step of plain SGD in a tf.function"),
    "fit": lambda: steps("fit", "One step of plain SGD in fit"),
    "mesh": mesh,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(SECTIONS), default=list(SECTIONS))
    for section in parser.parse_args().only:
        SECTIONS[section]()
