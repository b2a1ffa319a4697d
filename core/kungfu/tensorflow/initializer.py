"""KungFu's ways to give every worker rank 0's variables."""

from typing import Any

import tensorflow as tf

import shoal

broadcast_variables = shoal.broadcast_variables


def BroadcastGlobalVariablesOp() -> Any:
    return shoal.broadcast_variables(tf.compat.v1.global_variables())


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):  # type: ignore[misc]
    """For a MonitoredSession."""

    def begin(self) -> None:
        self._broadcast = BroadcastGlobalVariablesOp()

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self._broadcast)


class BroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Broadcasts after the first batch, when the model and its optimizer have their variables."""

    def __init__(self, with_keras: bool = False) -> None:
        super().__init__()
        self._done = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._done:
            self._done = True
            state = self.model.optimizer.variables  # a method in tf-keras's older optimizers
            shoal.broadcast_variables(
                [*self.model.weights, *(state() if callable(state) else state)]
            )
