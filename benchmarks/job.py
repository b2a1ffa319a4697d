"""What the training job spends beside its steps, and its memory: python -m benchmarks.job

Every run is a real `shoal train` of the cnn on two workers, with W&B offline and made-up pictures.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import table

STEPS, EXAMPLES = 400, 30_000


def pictures(folder: Path, count: int) -> Path:
    x = np.random.default_rng(0).integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
    np.savez(path := folder / f"{count}.npz", x=x, y=np.arange(count) % 10)
    return path


def train(run: Path, data: Path, steps: int) -> tuple[int, int]:
    """The most private memory of any worker, and of the job's other processes together."""
    settings = [f"hydra.run.dir={run}", "dataset=npz", f"dataset.path={data}"]
    settings += [f"train.steps={steps}", "measure.timeline=true", "wandb.mode=offline"]
    job = psutil.Popen(
        [sys.executable, "-m", "shoal", "train", *settings], stdout=subprocess.DEVNULL
    )
    worker = others = 0
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):
            held: dict[bool, list[int]] = {False: [], True: [0]}
            for process in (job, *job.children(recursive=True)):
                memory = process.memory_info()
                held["SHOAL_RANK" in process.environ()].append(memory.rss - memory.shared)
            worker, others = max(worker, *held[True]), max(others, sum(held[False]))
        time.sleep(0.25)
    if job.returncode:
        sys.exit("The job failed.")
    return worker, others


def beside_steps(run: Path) -> float:
    """Rank 0's time between steps over its time in them, apart from evaluating."""
    events = [e for e in json.loads((run / "timeline.json").read_text()) if e["pid"] == 0]
    spans = sorted((e for e in events if e["name"] in ("step", "evaluate")), key=lambda e: e["ts"])
    pairs = [(a, b) for a, b in pairwise(spans) if a["name"] == b["name"] == "step"][1:]
    between = sum(b["ts"] - a["ts"] - a["dur"] for a, b in pairs)
    return float(between / sum(a["dur"] for a, _ in pairs))


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHOAL_CACHE"] = str(Path(scratch, "cache"))
        for count, steps in (EXAMPLES, STEPS), (EXAMPLES, 10 * STEPS), (10 * EXAMPLES, STEPS):
            folder = Path(scratch, f"run-{count}-{steps}")
            memory = train(folder, pictures(Path(scratch), count), steps)
            megabytes = (f"{held / 1e6:.0f}" for held in memory)
            rows.append([f"{count:,}", f"{steps:,}", f"{beside_steps(folder):.1%}", *megabytes])
    header = [
        "Examples",
        "Steps",
        "Input and logging over the step",
        "A worker, MB",
        "The rest, MB",
    ]
    table("The training job", header, rows)
