"""What the job shows and records. Only rank 0 does."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

import shoal
from shoal.train.config import Config
from shoal.train.folder import RunFolder
from shoal.train.tracking import wandb_run

Row = Mapping[str, Any]


class Reporter:
    """The reporter of the other ranks, which says nothing."""

    def advance(self) -> None:
        """One update has been made."""

    def log(self, row: Row) -> None:
        """Metrics have been measured."""

    def finish(self, summary: Row) -> None:
        """The model has been saved."""


class _RootReporter(Reporter):
    def __init__(self, folder: RunFolder, run: Any, bar: Any) -> None:
        self.folder, self.run, self.bar = folder, run, bar

    def advance(self) -> None:
        self.bar.update()

    def log(self, row: Row) -> None:
        self.folder.append_metrics(row)
        if self.run is not None:
            self.run.log(dict(row), step=row["step"])
        self.bar.set_postfix_str(f"loss {row['train_loss']:.3f}", refresh=False)
        if "test_accuracy" in row:
            self.bar.write(
                f"epoch {row['epoch']:5.2f}  step {row['step']:>5}  "
                f"train loss {row['train_loss']:.4f}  test accuracy {row['test_accuracy']:.2%}"
            )

    def finish(self, summary: Row) -> None:
        self.bar.close()
        self.folder.write_summary(summary)
        accuracy, examples = summary["test_accuracy"], summary["test_examples"]
        lines = {
            "test accuracy": f"{accuracy:.2%} of {examples:,} examples",
            "trained": f"{summary['steps']:,} steps in {summary['seconds']:.1f} s, "
            f"{summary['samples_per_second']:,.0f} samples/s",
            "sent": tqdm.format_sizeof(summary["bytes_sent"], "B"),
            "run folder": min(str(self.folder.path), os.path.relpath(self.folder.path), key=len),
        }
        if self.run is not None:
            self.run.summary.update(dict(summary))
            lines["W&B"] = "offline, in the run folder" if self.run.offline else self.run.url
        print("", *(f"{name:<15}{text}" for name, text in lines.items()), sep="\n")


@contextmanager
def reporting(config: Config, folder: RunFolder, steps: int) -> Iterator[Reporter]:
    if shoal.rank() > 0:
        yield Reporter()
        return
    with wandb_run(config, folder.path) as run:
        print(
            f"Training {config.model.name} on {config.dataset.name} with {config.optimizer.name}: "
            f"{config.workers} worker{'s' * (config.workers > 1)}, topology {config.topology.name}"
        )
        # disable=None shows the bar only on a terminal.
        with tqdm(total=steps, unit="step", file=sys.stdout, leave=False, disable=None) as bar:
            yield _RootReporter(folder, run, bar)
