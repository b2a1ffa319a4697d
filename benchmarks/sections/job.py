"""The commands: how soon they answer, and what the training job spends beside its steps."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

from benchmarks.crew import ROOT
from benchmarks.report import Report, duration
from benchmarks.timing import paired_ratio, seconds_of, table, take_turns

STEPS, EXAMPLES = 400, 30_000
IMPORT = "import tensorflow"


def _train(run: Path, *settings: str) -> list[str]:
    fixed = f"hydra.run.dir={run}", "measure.timeline=true", "wandb.mode=offline"
    return [sys.executable, str(ROOT / "scripts/train.py"), *fixed, *settings]


def _seconds(command: list[str]) -> float:
    return seconds_of(lambda: subprocess.run(command, capture_output=True, check=True))


def _spans(run: Path) -> list[dict[str, Any]]:
    """Rank 0's steps and evaluations, in microseconds of the monotonic clock."""
    events = [e for e in json.loads((run / "timeline.json").read_text()) if e["pid"] == 0]
    return sorted((e for e in events if e["name"] in ("step", "evaluate")), key=lambda e: e["ts"])


def _until_first_step() -> float:
    with tempfile.TemporaryDirectory() as run:
        start = time.monotonic()
        _seconds(_train(Path(run), "train.steps=2"))
        first = _spans(Path(run))[0]
        return float(first["ts"] + first["dur"]) / 1e6 - start


def start(_: Report) -> None:
    command = str(Path(sys.executable).with_name("shoal"))
    contenders = {
        IMPORT: lambda: _seconds([sys.executable, "-c", IMPORT]),
        "shoal --help": lambda: _seconds([command, "--help"]),
        "shoal list": lambda: _seconds([command, "list"]),
        "train.py, to the end of its first step": _until_first_step,
    }
    samples = take_turns(contenders, 3)
    rows = [
        [name, f"{median(seconds):.2f} s", f"{paired_ratio(seconds, samples[IMPORT]):.2f}x"]
        for name, seconds in samples.items()
    ]
    table("Starting", ["Command", "Time", "Relative to the import"], rows)


def _pictures(folder: Path, count: int) -> Path:
    x = np.random.default_rng(0).integers(256, size=(count, 28, 28, 1), dtype=np.uint8)
    np.savez(path := folder / f"{count}.npz", x=x, y=np.arange(count) % 10)
    return path


def _memory(command: list[str], cache: Path) -> tuple[int, int]:
    """The most private memory of any worker, and of the job's other processes together."""
    settings = {**os.environ, "SHOAL_CACHE": str(cache)}
    job = psutil.Popen(command, stdout=subprocess.DEVNULL, env=settings)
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


def _pace(run: Path) -> list[str]:
    """The time of a step, and that between steps relative to it, apart from evaluating."""
    pairs = [(a, b) for a, b in pairwise(_spans(run)) if a["name"] == b["name"] == "step"][1:]
    within = sum(a["dur"] for a, _ in pairs)
    between = sum(b["ts"] - a["ts"] for a, b in pairs) - within
    return [duration(within / len(pairs) / 1e6), f"{between / within:.1%}"]


def job(_: Report) -> None:
    """The cnn on two workers, with made-up pictures."""
    cases = [(name, EXAMPLES, STEPS) for name in ("no_sync", "sma", "sync_sgd")]
    cases += [("sync_sgd", EXAMPLES, 10 * STEPS), ("sync_sgd", 10 * EXAMPLES, STEPS)]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, count, steps) in enumerate(cases):
            run, data = Path(scratch, str(number)), _pictures(Path(scratch), count)
            settings = f"optimizer={name}", "dataset=npz", f"dataset.path={data}"
            memory = _memory(_train(run, *settings, f"train.steps={steps}"), Path(scratch, "cache"))
            megabytes = (f"{held / 1e6:.0f} MB" for held in memory)
            rows.append([name, f"{count:,}", f"{steps:,}", *_pace(run), *megabytes])
    header = [
        "Algorithm",
        "Examples",
        "Steps",
        "A step",
        "Input and logging",
        "A worker",
        "The rest",
    ]
    table("The training job", header, rows)
