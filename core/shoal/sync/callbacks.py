"""The callbacks that go first and last in a distributed fit, and the user's ones between them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import keras

from shoal import environment
from shoal.comm.objects import gather_objects
from shoal.sync import metrics

if TYPE_CHECKING:
    from shoal.sync.model import DistributedModel

Logs = dict[str, Any]

# The callbacks that write files, and the attribute that says where.
_WRITERS = {
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.TensorBoard: "log_dir",
    keras.callbacks.BackupAndRestore: "backup_dir",
}


def listed(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, keras.callbacks.CallbackList):
        return list(callbacks.callbacks)
    return list(keras.tree.flatten(callbacks)) if callbacks else []


def write_once(callbacks: list[Any]) -> list[Any]:
    """A collective: drop each callback that would write where a lower rank's callback writes."""

    def place(callback: Any) -> str | None:
        for writer, attribute in _WRITERS.items():
            if isinstance(callback, writer):
                return f"{writer.__name__} {os.path.normpath(getattr(callback, attribute))}"
        return None

    places = list(map(place, callbacks))
    taken = {p for theirs in gather_objects(places)[: environment.rank()] for p in theirs if p}
    if environment.is_spare():  # which warms up alone
        taken = set(filter(None, places))
    return [callback for callback, p in zip(callbacks, places, strict=True) if p not in taken]


class Opening(keras.callbacks.Callback):  # type: ignore[misc]
    """Ends an epoch's steps on all workers, and gives later callbacks the job's logs and model."""

    def __init__(self, distributed: DistributedModel) -> None:
        super().__init__()
        self._distributed = distributed
        self.on_epoch_begin(0)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._training: metrics.Results | None = None
        self._validated = False

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._end_steps()
        self._validated = True

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        validation = {key[4:]: logs[key] for key in logs if key.startswith("val_")}
        logs.update(self._end_steps().merge({k: logs[k] for k in logs if not k.startswith("val_")}))
        if any(gather_objects(self._validated)):
            if not self._validated:
                self.model.reset_metrics()
            merged = metrics.Results(self.model).merge(validation)
            logs.update({f"val_{key}": value for key, value in merged.items()})

    def _end_steps(self) -> metrics.Results:
        if self._training is None:
            self._distributed.pacer.end_epoch()
            self._distributed.flush()
            self._distributed.settle()
            self._training = metrics.Results(self.model)
        return self._training


class Closing(keras.callbacks.Callback):  # type: ignore[misc]
    """Spreads to all ranks what the user's callbacks did on only some."""

    def __init__(self, distributed: DistributedModel) -> None:
        super().__init__()
        self._distributed = distributed

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.model._initial_epoch = gather_objects(self.model._initial_epoch)[0]  # BackupAndRestore

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._distributed.pacer.agree_to_stop()

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._distributed.settle()


class MergeTestLogs(keras.callbacks.Callback):  # type: ignore[misc]
    """Goes first in a distributed evaluate."""

    def on_test_end(self, logs: Logs) -> None:
        logs.update(metrics.Results(self.model).merge(logs))
        self.logs = logs
