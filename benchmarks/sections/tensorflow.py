"""All-reduce and training steps in TensorFlow, beside Horovod and MultiWorkerMirroredStrategy."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import geometric_mean, median
from typing import Any

from benchmarks import peers, shapes
from benchmarks.crew import Contender, race
from benchmarks.report import SHOAL, Report, best_settings, duration, size
from benchmarks.timing import Samples, table

MODELS = ("slp", "cnn", "wide", "deep")
STRATEGY, HOROVOD = "MultiWorkerMirroredStrategy", "Horovod"


@contextmanager
def _contenders() -> Iterator[dict[str, Contender]]:
    with (
        peers.shoal() as own,
        peers.strategy() as strategy,
        peers.horovod(cycle="0.1") as quick,
        peers.horovod(cycle="1") as usual,
    ):
        yield {
            STRATEGY: (strategy, {}),
            f"{HOROVOD}/quick": (quick, {}),
            f"{HOROVOD}/grouped": (usual, {"grouped": True}),
            SHOAL: (own, {}),
        }


def _with(contenders: dict[str, Contender], library: str, **own: Any) -> dict[str, Contender]:
    return {
        name: (crew, {**case, **own} if name.startswith(library) else case)
        for name, (crew, case) in contenders.items()
    }


def interfaces(report: Report) -> None:
    """On a CPU the peers' collectives do not run under XLA, so there they use a plain function."""
    lists = {size(4 * n): [(n,)] for n in (1_000, 275_000, 4_250_000)} | shapes.LISTS
    ways: dict[str, dict[str, Any]] = {
        "eager": {"interface": "eager"},
        "tf.function": {},
        "XLA": {"interface": "XLA"},
        "kungfu, in a tf.function": {"kungfu": True},
    }
    with _contenders() as contenders:
        rows = []
        for way, own in ways.items():
            interface = "eager" if way == "eager" else "function"
            for label, listed in lists.items():
                if label != "BERT" or way == "tf.function":
                    chosen = _with(contenders, SHOAL, **own)
                    samples = race("tensors:all_reduce", chosen, shapes=listed, interface=interface)
                    rows.append((f"{way}, {label}", samples))
        report.compare("All-reduce of tensors", "Interface", rows)


def steps(report: Report) -> None:
    with _contenders() as contenders:
        leads = report.compare("A step of Adam in a tf.function", "Model", _adam(contenders))
        print(f"\nThe geometric mean of the leads is {geometric_mean(leads):.2f}x.")
        header = [
            "Model",
            "Apart",
            *(f"{name} adds" for name in (STRATEGY, HOROVOD, SHOAL)),
            "Share",
        ]
        rows = [[model, *_added(contenders, model)] for model in MODELS]
        table("A step of plain SGD in a tf.function", header, rows)
        del contenders[STRATEGY]  # under which Keras 3 cannot fit
        rows_in_fit = _adam(contenders, interface="fit")
        report.compare("A step of Adam in fit", "Model", rows_in_fit)


def _adam(contenders: dict[str, Contender], **case: Any) -> Iterator[tuple[str, Samples]]:
    for model in MODELS:
        yield model, race("training:step", contenders, model=model, optimizer="Adam", **case)


def _added(contenders: dict[str, Contender], model: str) -> list[str]:
    """What each library adds to the step of workers that train apart, on its own TensorFlow."""
    horovod = next(crew for name, (crew, _) in contenders.items() if name.startswith(HOROVOD))
    apart = {
        "new": (contenders[SHOAL][0], {"algorithm": None}),
        "old": (horovod, {"algorithm": None}),
    }
    samples = best_settings(race("training:step", apart | contenders, model=model))
    added = [
        median(a - b for a, b in zip(samples[name], samples[floor], strict=True))
        for name, floor in ((STRATEGY, "new"), (HOROVOD, "old"), (SHOAL, "new"))
    ]
    share = f"{added[2] / min(added[:2]):.0%}"
    return [duration(median(samples["new"])), *map(duration, added), share]
