"""What the job shows and records. Only rank 0 does."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from tqdm import tqdm

import shoal
from shoal.train.config import Config
from shoal.train.folder import RunFolder, short_path

Row = Mapping[str, Any]


class Reporter:
    """The reporter of the other ranks, which says nothing."""

    def advance(self) -> None:
        """One update has been made."""

    def log(self, row: Row) -> None:
        """Metrics have been measured."""

    def expect(self, steps: int) -> None:
        """With its present batches, the run will have this many updates."""

    def say(self, action: object) -> None:
        """A policy has acted."""

    def finish(self, summary: Row) -> None:
        """The model has been saved."""


class _RootReporter(Reporter):
    def __init__(self, folder: RunFolder, events: Any, bar: Any) -> None:
        self.folder, self.events, self.bar = folder, events, bar

    def advance(self) -> None:
        self.bar.update()

    def expect(self, steps: int) -> None:
        self.bar.total = steps

    def say(self, action: object) -> None:
        self.bar.write(str(action))

    def log(self, row: Row) -> None:
        self.folder.append_metrics(row)
        if self.events is not None:
            self.events.log(row)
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
        perplexity = summary.get("test_perplexity")
        dropped = summary.get("dropped_contributions")
        lines = {
            "test accuracy": f"{accuracy:.2%} of {examples:,} examples",
            **({"perplexity": f"{perplexity:.3f}"} if perplexity else {}),
            "trained": f"{summary['steps']:,} steps in {summary['seconds']:.1f} s, "
            f"{summary['samples_per_second']:,.0f} samples/s",
            "sent": tqdm.format_sizeof(summary["bytes_sent"], "B"),
            **({"dropped": f"{dropped:,} late contributions"} if dropped is not None else {}),
            **({"emulated": summary["emulated"]} if "emulated" in summary else {}),
            "run folder": short_path(self.folder.path),
        }
        print("", *(f"{name:<15}{text}" for name, text in lines.items()), sep="\n")


@contextmanager
def reporting(config: Config, folder: RunFolder, steps: int, start: int = 0) -> Iterator[Reporter]:
    """For a run of `steps` updates, of which `start` were made before it was resumed."""
    if shoal.rank() > 0:
        yield Reporter()
        return
    with ExitStack() as stack:
        events = None
        if config.tensorboard:
            from shoal.train.events import EventLog

            events = stack.enter_context(closing(EventLog(folder.tensorboard, start)))
        print(
            f"Training {config.model.name} on {config.dataset.name} with {config.optimizer.name}: "
            f"{shoal.size()} worker{'s' * (shoal.size() > 1)}, topology {config.topology.name}"
        )
        if start:
            print(f"Resuming at step {start:,} of {steps:,}")
        # disable=None shows the bar only on a terminal.
        bar = tqdm(
            total=steps, initial=start, unit="step", file=sys.stdout, leave=False, disable=None
        )
        yield _RootReporter(folder, events, stack.enter_context(bar))
