"""Trains with every algorithm, and compares the runs in a Markdown table and in figures.

    python scripts/compare_algorithms.py FOLDER [OVERRIDES]

The runs go into FOLDER, and those that have finished there are not repeated. OVERRIDES are the
training job's, such as dataset.path=~/data/mnist.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from shoal.cli import main as shoal

JOB = ["dataset=mnist", "model=cnn", "workers=4", "train.epochs=5", "wandb.mode=disabled"]
SHOWN = ["messages_sent", "transfer_seconds", "waiting_seconds"]
CONTENDERS = [
    "no_sync",
    "sync_sgd",
    "sync_sgd wire=bfloat16",
    "sma",
    "crossbow",
    "easgd",
    "pair_averaging",
    "adaptive_sgd change_step=200",
    "gossip",
    "gossip order=step_first",
    "push_sum",
    "local_sgd",
    "local_sgd wire=bfloat16",
    "diloco",
    "powersgd",
    "top_k",
    "adasum",
]


def train(contender: str, folder: Path, overrides: Sequence[str]) -> Path:
    name, *options = contender.split()
    run = folder / contender.replace(" ", "-").replace("=", "-")
    if not (run / "summary.json").exists():
        chosen = [f"optimizer={name}", *(f"optimizer.{option}" for option in options)]
        command = ["-m", "shoal", "train", *JOB, *chosen, *overrides, f"hydra.run.dir='{run}'"]
        if status := subprocess.call([sys.executable, *command], stdout=sys.stderr):
            sys.exit(status)
    return run


def main(folder: str, *overrides: str) -> None:
    runs = [str(train(contender, Path(folder), overrides)) for contender in CONTENDERS]
    shoal(["compare", *runs, "--markdown", f"--out={folder}", *(f"--show={key}" for key in SHOWN)])


if __name__ == "__main__":
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
