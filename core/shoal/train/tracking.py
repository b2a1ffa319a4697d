"""The launcher's side of Weights & Biases: one tracker process for each job.

The tracker follows the run folder, and no worker talks to it. So nothing that W&B does can hold up
training, and the run is closed however the workers end.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import pydantic

from shoal import plugins
from shoal.errors import ConfigError
from shoal.files import replacing
from shoal.train.config import Wandb, flatten
from shoal.train.folder import RunFolder

_MODES = ("online", "offline", "disabled")
_trackers: list[subprocess.Popen[bytes]] = []


class Identity(pydantic.BaseModel):
    """Which W&B run a folder belongs to."""

    format_version: Literal[1] = 1
    id: str
    project: str | None
    entity: str | None
    mode: str
    step: int = 0  # the last one that W&B's files in the folder hold

    @staticmethod
    def path(folder: RunFolder) -> Path:
        return folder.path / "wandb" / "shoal.json"

    @classmethod
    def load(cls, folder: RunFolder) -> "Identity | None":
        try:
            return cls.model_validate_json(cls.path(folder).read_bytes())
        except FileNotFoundError:
            return None
        except pydantic.ValidationError:
            raise ConfigError(
                f"{cls.path(folder)} is damaged, or from a newer Shoal. Remove it to log to a new "
                "W&B run."
            ) from None

    def save(self, folder: RunFolder) -> None:
        self.path(folder).parent.mkdir(exist_ok=True)
        with replacing(self.path(folder)) as file:
            file.write(self.model_dump_json(indent=2).encode())


class Assignment(pydantic.BaseModel):
    """What the launcher tells a tracker."""

    folder: Path
    options: Wandb
    mode: str
    logged: dict[str, Any]
    earlier: Identity | None  # of the run that this job resumes
    metrics_version: int | None  # before the job started
    command: list[str]
    launcher: int


def choose_mode(configured: str, earlier: Identity | None = None) -> str:
    if configured != "auto":
        return configured
    mode = os.environ.get("WANDB_MODE", "")
    mode = {"dryrun": "offline", "run": "online"}.get(mode, mode)  # W&B's older names
    if mode and mode not in _MODES:
        raise ConfigError(f"WANDB_MODE={mode} is not valid. Choose from: {', '.join(_MODES)}.")
    if not mode and "WANDB_SWEEP_ID" in os.environ:
        return "online"
    return mode or (earlier.mode if earlier else "offline")


@contextmanager
def tracked(settings: Mapping[str, Any], folder: RunFolder) -> Iterator[None]:
    """Log the job that runs in this block. The run ends with the folder's status."""
    options = Wandb.model_validate(settings["wandb"])
    earlier = None if options.mode == "disabled" else Identity.load(folder)
    mode = choose_mode(options.mode, earlier)
    if mode == "disabled":
        yield
        return
    assignment = Assignment(
        folder=folder.path,
        options=options,
        mode=mode,
        logged=_as_swept(settings),
        earlier=earlier,
        metrics_version=folder.metrics_version(),
        command=sys.argv,
        launcher=os.getpid(),
    )
    # Its input closes when the job ends, even if this process is killed.
    tracker = subprocess.Popen(
        tracker_command(assignment), stdin=subprocess.PIPE, start_new_session=True
    )
    _trackers[:] = [*(other for other in _trackers if other.poll() is None), tracker]
    with tracker.stdin:  # type: ignore[union-attr]
        try:
            yield
        finally:
            if not folder.manifest.exists():  # the job was refused, and there is no run
                tracker.kill()
    if mode == "offline" and folder.summary.exists():
        print(f"{'W&B':<15}offline, in the run folder")


@contextmanager
def awaiting_trackers() -> Iterator[None]:
    """Wait for the trackers only at the end, so that an upload never delays a sweep's next job."""
    try:
        yield
    finally:
        while _trackers:
            _trackers.pop().wait()


def tracker_command(assignment: Assignment) -> list[str]:
    text = json.dumps(assignment.model_dump(), default=str)
    return [sys.executable, "-P", "-m", "shoal.train.tracker", text]


def _as_swept(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Flat, with `optimizer` for the plugin's name: these are the keys that a sweep sets."""
    names = {f"{kind}.name": kind for kind in plugins.KINDS}
    flat = flatten({key: value for key, value in settings.items() if key != "wandb"})
    return {names.get(key, key): value for key, value in flat.items()}
