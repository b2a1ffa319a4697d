"""What checkpoints cost on the cnn: shoal run -n 2 python -m benchmarks.checkpoint [TURNS]"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import keras
import numpy as np

import shoal
from benchmarks.timing import paired_ratio, seconds_of, take_turns
from shoal.files import replacing
from shoal.train.meetings import Meetings


def compare(algorithm: str, folder: Path, turns: int) -> str:
    model = shoal.create("model", "cnn").build((28, 28, 1), 10)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    shoal.distribute(model, algorithm)
    meter, meetings = shoal.measure(model, None), Meetings(0)
    batch = shoal.create("dataset", "mnist_sample").examples("train", np.arange(32) + shoal.rank())
    path = folder / f"{algorithm}.zip"
    model.train_on_batch(*batch)
    shoal.save_checkpoint(path, model)
    data = path.read_bytes() if shoal.rank() == 0 else b""

    def meet() -> None:
        with meter.paused():
            meter.meet()
            meetings.agree(save=False)

    def write() -> None:
        if shoal.rank() == 0:
            with replacing(folder / "plain") as file:
                file.write(data)

    def sample(action: Callable[[], object]) -> float:
        shoal.barrier()
        return seconds_of(action)

    actions: dict[str, Callable[[], object]] = {
        "step": lambda: model.train_on_batch(*batch),
        "meeting": meet,
        "save": lambda: shoal.save_checkpoint(path, model),
        "write": write,
    }
    times = take_turns({name: partial(sample, action) for name, action in actions.items()}, turns)
    cells = [
        algorithm,
        f"{len(data) / 1e6:.1f}",
        *(f"{median(seconds) * 1e3:.2f}" for seconds in times.values()),
        f"{paired_ratio(times['meeting'], times['step']):.1%}",
        f"{paired_ratio(times['save'], times['write']):.1f}x",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    turns = int(sys.argv[1]) if sys.argv[1:] else 30
    with tempfile.TemporaryDirectory(dir=".") as folder:  # /tmp may be in memory
        rows = [compare(algorithm, Path(folder), turns) for algorithm in ("sync_sgd", "sma")]
    if shoal.rank() == 0:
        times = "Step, ms | Meeting, ms | Save, ms | Plain write, ms"
        print(f"| Algorithm | MB | {times} | Meeting / step | Save / write |")
        print("| --- " * 8 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
