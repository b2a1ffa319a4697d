"""Writes a run's metrics as TensorBoard events."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class EventLog:
    """A row is one event, written by a thread. tf.summary would run an op for every number."""

    def __init__(self, directory: Path, first_step: int) -> None:
        self._writer = EventFileWriter(str(directory), max_queue_size=1000, flush_secs=5)
        self._emulated: str | None = None
        # TensorBoard then drops what an interrupted run logged after the step that this resumes.
        self._add(first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def log(self, row: Mapping[str, Any]) -> None:
        values = [
            Summary.Value(tag=key, simple_value=value)
            for key, value in row.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._add(row["step"], summary=Summary(value=values))
        if (emulated := row.get("emulated")) and emulated != self._emulated:
            self._add(row["step"], summary=text_pb("emulated", emulated))
            self._emulated = emulated

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **contents: Any) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, **contents))
