"""Trains with every algorithm, and prints a Markdown table of accuracy, bytes and time.

    python scripts/compare_algorithms.py FOLDER [OVERRIDES]

The runs go into FOLDER, and those that have finished there are not repeated. OVERRIDES are the
training job's, such as dataset.path=~/data/mnist.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

JOB = ["dataset=mnist", "model=cnn", "workers=4", "train.epochs=5", "wandb.mode=disabled"]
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


def summary_of(contender: str, folder: Path, overrides: list[str]) -> Any:
    name, *options = contender.split()
    run = folder / contender.replace(" ", "-").replace("=", "-")
    if not (run / "summary.json").exists():
        chosen = [f"optimizer={name}", *(f"optimizer.{option}" for option in options)]
        command = ["-m", "shoal", "train", *JOB, *chosen, *overrides, f"hydra.run.dir='{run}'"]
        if status := subprocess.call([sys.executable, *command], stdout=sys.stderr):
            sys.exit(status)
    return json.loads((run / "summary.json").read_text())


def main(folder: str, *overrides: str) -> None:
    summaries = {c: summary_of(c, Path(folder), list(overrides)) for c in CONTENDERS}
    print("| Algorithm | Test accuracy | MB sent | Messages | Seconds | Transfer | Waiting |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for contender, s in summaries.items():
        print(
            f"| `{contender}` | {s['test_accuracy']:.2%} | {s['bytes_sent'] / 1e6:,.0f} "
            f"| {s['messages_sent']:,} | {s['seconds']:.0f} | {s['transfer_seconds']:.1f} "
            f"| {s['waiting_seconds']:.1f} |"
        )


if __name__ == "__main__":
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
