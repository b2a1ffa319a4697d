"""Collectives on arrays, beside MPI. Each table varies one factor of a float32 sum on 2 workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks import peers, shapes
from benchmarks.crew import Contender, race
from benchmarks.report import SHOAL, Report, size
from benchmarks.timing import Samples
from shoal.plugins import catalog

SMALL, MIDDLE, LARGE = 4_000, 1_100_000, 17_000_000
SIZES = (4, SMALL, 60_000, 250_000, MIDDLE, 4_000_000, LARGE, 102_000_000, 10**9)
KINDS = ("broadcast", "all_gather", "reduce_scatter", "all_to_all", "send", "exchange", "mix")
TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@contextmanager
def _contenders(workers: int) -> Iterator[dict[str, Contender]]:
    with peers.shoal(workers) as own, peers.mpis(workers) as mpis:
        yield {name: (crew, {}) for name, crew in {**mpis, SHOAL: own}.items()}


def _racing(contenders: dict[str, Contender]) -> Callable[..., Samples]:
    def run(nbytes: int, **case: Any) -> Samples:
        return race("arrays:collective", contenders, nbytes=nbytes, **case)

    return run


def sizes(report: Report) -> None:
    with _contenders(2) as contenders:
        run = _racing(contenders)
        for title, in_place in (
            ("All-reduce in place", True),
            ("All-reduce into another array", False),
        ):
            report.compare(title, "Size", ((size(n), run(n, in_place=in_place)) for n in SIZES))
        fused = {f"{name}/fused": (crew, {"fused": True}) for name, (crew, _) in contenders.items()}
        del fused[f"{SHOAL}/fused"]
        rows = (
            (name, race("arrays:gradients", contenders | fused, shapes=listed))
            for name, listed in shapes.LISTS.items()
        )
        report.compare("All-reduce of a model's gradients", "Model", rows)


def kinds(report: Report) -> None:
    with _contenders(2) as contenders:
        run = _racing(contenders)
        cases = [(kind, n) for kind in KINDS for n in (SMALL, MIDDLE, LARGE)]
        rows = [(f"{kind}, {size(n)}", run(n, kind=kind)) for kind, n in cases]
        report.compare(
            "The other collectives", "Collective", [*rows, ("barrier", run(0, kind="barrier"))]
        )


def types(report: Report) -> None:
    """MPI has no 16-bit floats, so it adds int16 in their place."""
    with _contenders(2) as contenders:
        run = _racing(contenders)
        rows = [(op, run(MIDDLE, op=op)) for op in ("mean", "min", "max", "prod")]
        for dtype in ("float16", "bfloat16"):
            own = {SHOAL: (contenders[SHOAL][0], {"dtype": dtype})}
            rows.append((dtype, _racing(contenders | own)(MIDDLE, dtype="int16")))
        rows += [(dtype, run(MIDDLE, dtype=dtype)) for dtype in ("float64", *TYPES)]
        report.compare(f"All-reduce of {size(MIDDLE)}", "Operation or type", rows)


def workers(report: Report) -> None:
    rows = []
    for count in (3, 4, 8):
        with _contenders(count) as contenders:
            run = _racing(contenders)
            rows += [(f"{count}, {size(n)}", run(n)) for n in (4, SMALL, 60_000, MIDDLE, LARGE)]
    report.compare(f"All-reduce with more workers than the {peers.CORES} cores", "Workers", rows)


def topologies(report: Report) -> None:
    """On two workers most routes are the same. `native` and `nccl` need MPI and GPUs."""
    names = sorted(set(catalog.names("topology")) - {"native", "nccl"})
    with _contenders(4) as contenders:
        rows = ((name, _racing(contenders)(MIDDLE, topology=name)) for name in names)
        report.compare(f"All-reduce of {size(MIDDLE)} on 4 workers", "Topology", rows)
