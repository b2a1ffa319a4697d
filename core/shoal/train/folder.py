"""A run's folder. docs/training.md describes its files."""

import contextlib
import importlib.metadata
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from shoal.errors import ConfigError

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model.keras"
        self.summary = path / "summary.json"
        self.predictions = path / "predictions.csv"
        self.timeline = path / "timeline.json"
        self.status = path / "status.json"
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    def create(self, settings: Mapping[str, Any]) -> None:
        """Claim the folder for a new run. No file that a run writes may be there."""
        taken = ConfigError(f"{self.path} already holds a run: choose another hydra.run.dir.")
        if any(path.exists() for path in self._contents()):
            raise taken
        versions = {name: importlib.metadata.version(name) for name in ("shoal", "keras")}
        try:
            with self.manifest.open("x") as file:
                file.write(_json({"format_version": FORMAT_VERSION, **versions}, indent=2))
        except FileExistsError:
            raise taken from None
        OmegaConf.save(dict(settings), self.config)

    def release_if_unused(self) -> None:
        """Undo `create` for a job that was refused before it trained, so that it can be rerun."""
        if not self.metrics.exists():
            for file in (*self.logs.iterdir(), self.status, self.config, self.manifest):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self.logs.rmdir()

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(_json(row))

    def metrics_version(self) -> int | None:
        """Changes when a job writes to the metrics."""
        return self.metrics.stat().st_mtime_ns if self.metrics.exists() else None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        draft = self.summary.with_suffix(".partial")
        draft.write_text(_json(summary, indent=2))
        draft.replace(self.summary)

    def _contents(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]


def short_path(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


def _json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"
