"""All-reduce and training steps in TensorFlow, beside Horovod and MultiWorkerMirroredStrategy."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from statistics import geometric_mean, median

from benchmarks import peers, shapes
from benchmarks.crew import Contender, race
from benchmarks.report import SHOAL, Report, best_settings, duration, size
from benchmarks.timing import Samples, table

MODELS = ("slp", "cnn", "wide", "deep")
STRATEGY, HOROVOD = "MultiWorkerMirroredStrategy", "Horovod"
QUICK, GROUPED, LEGACY = f"{HOROVOD}/quick", f"{HOROVOD}/grouped", "Horovod with legacy.Adam"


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
            QUICK: (quick, {}),
            GROUPED: (usual, {"grouped": True}),
            SHOAL: (own, {}),
        }


def _only(samples: Samples, names: Collection[str]) -> Samples:
    return {name: samples[name] for name in names}


def interfaces(report: Report) -> None:
    """On a CPU the peers' collectives do not run under XLA, so there they use a plain function."""
    lists = {size(4 * n): [(n,)] for n in (1_000, 275_000, 4_250_000)} | shapes.LISTS
    rows = []
    with _contenders() as contenders:
        crew = contenders[SHOAL][0]
        others: dict[str, Contender] = {
            "XLA": (crew, {"interface": "XLA"}),
            "kungfu": (crew, {"kungfu": True}),
        }
        for label, listed in lists.items():
            if label != "BERT":  # on which the peers take seconds
                eager = race("tensors:all_reduce", contenders, shapes=listed, interface="eager")
                rows.append((f"{label}, eager", eager))
            traced = race("tensors:all_reduce", contenders | others, shapes=listed)
            for way, name in {"tf.function": SHOAL, "XLA": "XLA", "kungfu": "kungfu"}.items():
                rows.append((f"{label}, {way}", _only(traced, contenders) | {SHOAL: traced[name]}))
    report.compare("All-reduce of tensors", "Tensors and interface", rows)


def steps(report: Report) -> None:
    with _contenders() as contenders:
        legacy = {
            name.replace(HOROVOD, LEGACY): (crew, {**own, "optimizer": "legacy.Adam"})
            for name, (crew, own) in contenders.items()
            if name in (QUICK, GROUPED)
        }
        raced = [
            (model, race("training:step", contenders | legacy, model=model, optimizer="Adam"))
            for model in MODELS
        ]
        for title, names in (("", contenders), (", where Horovod's is fused", [*legacy, SHOAL])):
            rows = ((model, _only(samples, names)) for model, samples in raced)
            leads = report.compare(f"A step of Adam in a tf.function{title}", "Model", rows)
            print(f"\nThe geometric mean of the leads is {geometric_mean(leads):.2f}x.")

        adders = (f"{name} adds" for name in (STRATEGY, HOROVOD, SHOAL))
        header = ["Model", "Apart", *adders, "Share", "Share over no_sync"]
        added = [[model, *_added(contenders, model)] for model in MODELS]
        table("A step of plain SGD in a tf.function", header, added)

        del contenders[STRATEGY]  # under which Keras 3 cannot fit
        case = {"optimizer": "Adam", "interface": "fit"}
        fits = [(m, race("training:step", contenders, 1, model=m, **case)) for m in MODELS]
        report.compare("A step of Adam in fit", "Model", fits)


def _added(contenders: dict[str, Contender], model: str) -> list[str]:
    """What each library adds to the step of workers that train apart, on its own TensorFlow."""
    floors: dict[str, Contender] = {
        "new": (contenders[SHOAL][0], {"algorithm": None}),
        "old": (contenders[GROUPED][0], {"algorithm": None}),
        "no_sync": (contenders[SHOAL][0], {"algorithm": "no_sync"}),  # with Shoal's own update
    }
    samples = best_settings(race("training:step", contenders | floors, model=model))
    *theirs, ours, strict = (
        median(a - b for a, b in zip(samples[name], samples[floor], strict=True))
        for name, floor in ((STRATEGY, "new"), (HOROVOD, "old"), (SHOAL, "new"), (SHOAL, "no_sync"))
    )
    shares = (f"{added / min(theirs):.0%}" for added in (ours, strict))
    return [*map(duration, (median(samples["new"]), *theirs, ours)), *shares]
