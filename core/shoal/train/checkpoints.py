"""The training job's checkpoints: each worker's state, and the progress that all of them share."""

import dataclasses
import shlex
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

import shoal
from shoal.checkpoint import capture, transfer
from shoal.checkpoint.archive import Archive, bytes_of
from shoal.checkpoint.state import Arrays, WorkerState, under
from shoal.errors import CheckpointError
from shoal.train import sharding, shards
from shoal.train.config import Config
from shoal.train.continuity import check_same_run
from shoal.train.folder import RunFolder, short_path
from shoal.train.learner import Learner

_METER, _TOTALS = "meter/", "totals"
_PROBES = 16  # the training examples by which a dataset is recognised


@dataclasses.dataclass
class Progress:
    """The same on all workers."""

    position: shards.Position
    step: int = 0
    row: dict[str, Any] = dataclasses.field(default_factory=dict)  # the last that was logged


def capture_worker(learner: Learner) -> WorkerState:
    state, measured = capture.capture(learner.model), learner.meter.state()
    arrays = {_METER + name: array for name, (array, _) in measured.items()}
    merges = {_METER + name: merge for name, (_, merge) in measured.items()}
    return WorkerState(
        {**state.arrays, **arrays, _TOTALS: learner.totals.numpy()},
        {**state.merges, **merges, _TOTALS: "sum"},
    )


def restore_worker(learner: Learner, arrays: Arrays, source: str) -> None:
    """A collective. A joiner's `arrays` lack what it starts afresh."""
    capture.restore(learner.model, (), arrays, source)
    learner.meter.restore(under(_METER, arrays))
    learner.totals.assign(arrays.get(_TOTALS, np.zeros(learner.totals.shape)))


class Checkpoints:
    """`save`, `restore` and `rewind_folder` are collectives. Only rank 0 touches the folder."""

    def __init__(self, config: Config, folder: RunFolder, learner: Learner) -> None:
        self.config, self.folder, self.learner = config, folder, learner
        self._owners = shards.divide(learner.dataset, config.sharding, config.seed)
        self._data = self._recognise_data()
        self._saved_at = time.monotonic()

    def is_overdue(self) -> bool:
        """By this worker's clock."""
        settings, waited = self.config.checkpoint, time.monotonic() - self._saved_at
        return settings.enabled and settings.minutes is not None and waited > 60 * settings.minutes

    def describe(self, progress: Progress) -> dict[str, Any]:
        return {
            "step": progress.step,
            "epoch": progress.position.epoch,
            "cursors": progress.position.cursors,
            "row": progress.row,
        }

    def progress_of(self, notes: Mapping[str, Any]) -> Progress:
        position = shards.Position(self._owners, self.config.seed, notes["epoch"], notes["cursors"])
        return Progress(position, notes["step"], notes["row"])

    def workers(self) -> int:
        """A collective: the size to start with, the checkpoint's unless `workers` is new."""
        size = self.config.workers
        with transfer.together():
            if shoal.rank() == 0 and self.folder.checkpoint.exists():
                with Archive(self.folder.checkpoint) as file:
                    if file.manifest.notes.get("settings", {}).get("workers") == size:
                        size = len(file.manifest.workers)
        return int(shoal.broadcast(np.array(size)))

    def save(self, progress: Progress, stopping: bool) -> None:
        settings = self.config.model_dump(mode="json")
        notes = self.describe(progress) | {"data": self._data, "settings": settings}
        with shoal.span("checkpoint"):
            if shoal.rank() == 0:
                self.folder.secure_metrics()
            transfer.save(self.folder.checkpoint, capture_worker(self.learner), notes)
        self._saved_at = time.monotonic()
        if stopping:
            place = shlex.quote(short_path(self.folder.path))
            say(f"Saved step {progress.step}. To continue: shoal train resume={place}")
            shoal.barrier()  # a launcher may end all workers as soon as one has exited

    def restore(self) -> Progress:
        loaded = None if shoal.is_spare() else transfer.load(self.folder.checkpoint)
        if loaded is None:
            if self.config.resume is not None:
                say("The run has no checkpoint yet, so it starts again from the beginning.")
            return Progress(shards.Position(self._owners, self.config.seed))
        notes, source = loaded.notes, f"The checkpoint {self.folder.checkpoint}"
        with transfer.together():
            if not {"step", "epoch", "cursors", "row", "data", "settings"} <= notes.keys():
                raise CheckpointError(f"{source} was not written by shoal train.")
            check_same_run(notes["settings"], self.config, source)
        progress = self.progress_of(notes)
        with transfer.together():  # each host has its own copy of the data
            if notes["data"] != self._data or progress.position.cursors != notes["cursors"]:
                raise CheckpointError(
                    f"{source} is of other training data: {notes['data']}, where rank "
                    f"{shoal.rank()} has {self._data}. Put the data back, or start a new run."
                )
        restore_worker(self.learner, loaded.arrays, source)
        if loaded.workers != shoal.size():
            say(f"The checkpoint's workers go from {loaded.workers} to {shoal.size()}.")
        return progress

    def rewind_folder(self, progress: Progress, finished: bool) -> None:
        """Make the folder say what it did at this step, with today's settings."""
        with transfer.together():
            if shoal.rank() == 0:
                self.folder.cut_metrics(after=progress.row.get("step", 0))
                self.folder.write_settings(self.config.model_dump() | {"resume": None})
                if not finished:
                    self.folder.remove_results()

    def _recognise_data(self) -> str:
        length = len(self._owners)
        probes = np.linspace(0, length - 1, _PROBES).astype(int)
        digest = xxhash.xxh3_64()
        for array in (*sharding.examples(self.learner.dataset, "train", probes), self._owners):
            digest.update(bytes_of(array).data)
        return f"{length:,} examples with the digest {digest.hexdigest()}"


def say(text: str) -> None:
    if shoal.rank() == 0:
        tqdm.write(text)
