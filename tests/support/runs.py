"""Writes run folders without training, and reads W&B's offline runs back."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from omegaconf import OmegaConf

from support.commands import succeed

WANDB = Path(sys.executable).with_name("wandb")
FIRST_SETTINGS = {
    "optimizer": {"name": "sync_sgd"},
    "topology": {"name": "auto"},
    "dataset": {"name": "mnist_sample"},
    "model": {"name": "cnn"},
    "inner": {"name": "Adam", "learning_rate": 0.001},
    "workers": 2,
    "seed": 0,
    "train": {"epochs": 10, "steps": None, "batch_size": 32, "accumulate": 1},
    "wandb": {"mode": "auto", "name": None},
}


def write_run(path, accuracies, settings=(), *, finished=True, bytes_per_step=1e6, **fields):
    """A folder as the first release wrote it, evaluated every 100 steps of 10 ms."""
    config = OmegaConf.create(FIRST_SETTINGS)
    for key, value in dict(settings).items():
        OmegaConf.update(config, key, value, merge=False)
    rows = []
    for step in range(50, 100 * len(accuracies) + 1, 50):
        row = {"step": step, "seconds": step / 100, "bytes_sent": int(step * bytes_per_step)}
        if step % 100 == 0:
            row["test_accuracy"] = accuracies[step // 100 - 1]
            row |= {k: v[step // 100 - 1] if isinstance(v, list) else v for k, v in fields.items()}
        rows.append(row)
    path.mkdir(parents=True)
    (path / "run.json").write_text('{"format_version": 1, "shoal": "0.1.0", "keras": "3.16.0"}')
    OmegaConf.save(config, path / "config.yaml")
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if finished:
        (path / "summary.json").write_text(json.dumps({"steps": rows[-1].pop("step"), **rows[-1]}))
    return path


def offline_runs(folder):
    """Each offline run in a run folder, oldest first, as the real client reads it."""
    runs = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        lines = succeed(WANDB, "leet", "inspect", "--json", file).stdout.splitlines()
        records = defaultdict(list)
        for record in map(json.loads, lines):
            records[record["type"]].append(record[record["type"]])
        (run,), (end,) = records["run"], records["exit"]
        rows = [history["item"] for history in records["history"]]
        runs.append(run | end | {"config": run["config"]["update"], "rows": rows})
    return runs


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
