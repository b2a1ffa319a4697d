"""A run's folder. docs/training.md describes its files."""

import contextlib
import fcntl
import importlib.metadata
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shoal.errors import CheckpointError, ConfigError
from shoal.files import make_durable, replacing

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "run.json"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model.keras"
        self.checkpoint = path / "checkpoint.zip"
        self.summary = path / "summary.json"
        self.predictions = path / "predictions.csv"
        self.timeline = path / "timeline.json"
        self.status = path / "status.json"
        self.tensorboard = path / "tensorboard"
        self.logs = path / "logs"

    def create(self, settings: Mapping[str, Any]) -> None:
        """Claim the folder for a new run. No file that a run writes may be there."""
        taken = ConfigError(
            f"{self.path} already holds a run: choose another hydra.run.dir, or continue that run "
            "with resume= in its place."
        )
        if any(path.exists() for path in self._contents()):
            raise taken
        versions = {name: importlib.metadata.version(name) for name in ("shoal", "keras")}
        try:
            with self.manifest.open("x") as file:
                file.write(_json({"format_version": FORMAT_VERSION, **versions}, indent=2))
        except FileExistsError:
            raise taken from None
        make_durable(self.manifest)
        self.write_settings(settings)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the run's only process. The lock ends with the process, however that ends."""
        with self.manifest.open("r+") as file:  # NFS locks only what is open for writing
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(
                    f"Another process is running {self.path}. Stop it, or wait for it to end."
                ) from None
            except OSError as error:  # some cluster file systems are mounted without locks
                print(
                    f"shoal: Cannot lock {self.path} ({error.strerror}). Do not resume it while "
                    "it runs.",
                    file=sys.stderr,
                )
            yield

    def read_settings(self) -> dict[str, Any]:
        if not self.manifest.is_file():
            raise ConfigError(f"{self.path} is not a run folder: it has no {self.manifest.name}.")
        file = self.manifest
        try:
            if (version := json.loads(file.read_bytes())["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"The run in {self.path} has format version {version}, and this Shoal reads "
                    f"up to {FORMAT_VERSION}. Upgrade Shoal."
                )
            file = self.config
            settings: Any = OmegaConf.to_container(OmegaConf.load(file))
            return {**settings, "train": {**settings["train"]}}
        except OSError as error:
            raise ConfigError(f"Cannot read {file}: {error.strerror or error}.") from None
        except KeyError as key:
            raise ConfigError(f"{file} is damaged: it lacks {key}.") from None
        except (TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
            raise ConfigError(f"{file} is damaged: {' '.join(str(error).split())}") from None

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        with _writing(self.config), replacing(self.config) as file:
            file.write(OmegaConf.to_yaml(dict(settings)).encode())

    def release_if_unused(self) -> None:
        """Undo `create` for a job that was refused before it trained, so that it can be rerun."""
        if not self.metrics.exists() and not self.checkpoint.exists():
            for path in reversed(self._contents()):  # the manifest, which claims it, goes last
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        with _writing(self.metrics), self.metrics.open("a") as file:
            file.write(_json(row))

    def secure_metrics(self) -> None:
        """Put the rows on the disk, before a checkpoint that counts on them."""
        if self.metrics.exists():
            with _writing(self.metrics):
                make_durable(self.metrics)

    def cut_metrics(self, after: int) -> None:
        """Remove the rows after that of this step, or all for 0, with any that a kill has torn."""
        length, step = 0, 0
        unreadable = contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError)
        with unreadable, self.metrics.open("rb") as file:
            while step < after and (line := file.readline()).endswith(b"\n"):
                length, step = length + len(line), int(json.loads(line)["step"])
        if step != after:
            raise CheckpointError(
                f"{self.metrics} is damaged: it lacks rows up to step {after}, which the "
                "checkpoint has logged. Put back a copy of it."
            )
        if self.metrics.exists():
            os.truncate(self.metrics, length)

    def remove_results(self) -> None:
        """Remove what only a finished run has. Its model stays until there is a newer one."""
        for file in (self.summary, self.predictions):
            file.unlink(missing_ok=True)

    def metrics_version(self) -> int | None:
        """Changes when a job writes to the metrics."""
        return self.metrics.stat().st_mtime_ns if self.metrics.exists() else None

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with _writing(self.summary), replacing(self.summary) as file:
            file.write(_json(summary, indent=2).encode())

    def _contents(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]


def short_path(path: Path) -> str:
    return min(str(path), os.path.relpath(path), key=len)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _json(values: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
    return json.dumps(finite, indent=indent) + "\n"
