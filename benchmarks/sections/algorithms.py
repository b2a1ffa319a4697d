"""What each algorithm costs in time and memory, beside workers that train apart without Shoal."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks import peers
from benchmarks.crew import Contender, Crew, race
from benchmarks.report import Report, duration
from benchmarks.sections.tensorflow import MODELS
from benchmarks.timing import paired_ratio, table
from shoal.plugins import catalog

APART = "apart"
PERIODS = {"local_sgd": 8, "easgd": 10, "diloco": 50}  # a sample has whole rounds


def _relative(crew: Crew, names: Sequence[str], **case: Any) -> list[str]:
    """The step apart, and then each algorithm's relative to it."""
    contenders = {name: (crew, {"algorithm": name}) for name in names}
    unit = max(PERIODS.get(name, 1) for name in names)
    samples = race("training:step", {APART: (crew, {"algorithm": None})} | contenders, unit, **case)
    ratios = (f"{paired_ratio(samples[name], samples[APART]):.2f}x" for name in names)
    return [duration(median(samples[APART])), *ratios]


def algorithms(_: Report) -> None:
    names = [*catalog.names("optimizer"), "measured", "kungfu"]
    batches = [[name for name in names if name not in PERIODS], *([name] for name in PERIODS)]
    with peers.shoal() as crew:
        cells: dict[str, list[str]] = {name: [] for name in (APART, *names)}
        for model in MODELS:
            found = [_relative(crew, batch, model=model) for batch in batches]
            cells[APART].append(found[0][0])
            for batch, ratios in zip(batches, found, strict=True):
                for name, ratio in zip(batch, ratios[1:], strict=True):
                    cells[name].append(ratio)
    rows = [[name, *row] for name, row in cells.items()]
    table("A step of plain SGD in a tf.function", ["Algorithm", *MODELS], rows)


def loops(_: Report) -> None:
    names = ("sync_sgd", "sma", "pair_averaging")
    with peers.shoal() as crew:
        rows = [
            [interface, model, *_relative(crew, names, model=model, interface=interface)]
            for interface in ("eager", "XLA", "fit", "fit with XLA")
            for model in ("slp", "wide", "deep")
        ]
    table(
        "A step of plain SGD through the other interfaces",
        ["Interface", "Model", APART, *names],
        rows,
    )


def updates(_: Report) -> None:
    others, rows = ("Keras", "XLA", "sharded"), []
    with peers.shoal() as crew:
        contenders: dict[str, Contender] = {
            name: (crew, {"update": name}) for name in (*others, "fused")
        }
        for model in MODELS:
            samples = race("updates:step", contenders, model=model)
            ratios = (f"{paired_ratio(samples[name], samples['fused']):.2f}x" for name in others)
            rows.append([model, duration(median(samples["fused"])), *ratios])
    table("A synchronous step of Adam, by its update", ["Model", "Shoal's", *others], rows)


def memory(_: Report) -> None:
    names, rows = ("sync_sgd", "sma"), []
    for interface, optimizer in (
        ("function", "SGD"),
        ("function", "Adam"),
        ("XLA", "Adam"),
        ("fit", "Adam"),
    ):
        peaks = {}
        for name in (None, *names):
            with peers.shoal() as crew:  # a fresh one, since the allocator keeps what was freed
                case = {"model": "large", "optimizer": optimizer, "interface": interface}
                peak, model = max(
                    crew.ask("run", "training:peak_memory", case | {"algorithm": name})
                )
                peaks[name] = peak / model
        added = (f"{peaks[name] - peaks[None]:+.2f}" for name in names)
        rows.append([interface, optimizer, f"{peaks[None]:.2f}", *added])
    title = f"A worker's peak memory, in models of {model / 1e6:.0f} MB"
    table(title, ["Interface", "Optimizer", APART, *names], rows)
