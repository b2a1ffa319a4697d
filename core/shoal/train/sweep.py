"""What the jobs of one command line have in common: a W&B group, and a count of failures."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import pydantic
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from shoal.errors import ConfigError, ShoalError
from shoal.train.config import check
from shoal.train.folder import RunFolder, short_path
from shoal.train.status import Status, write_status
from shoal.train.tracking import tracked

_ONE_RUN = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")


class Sweep:
    """A command without -m is a sweep of one job, with no folder of its own."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._keys: set[str] = set()
        self._jobs = 0
        self._failures: dict[int, ShoalError] = {}

    def start_job(self, composed: DictConfig) -> None:
        self._jobs += 1
        hydra = HydraConfig.get()
        if hydra.mode != RunMode.MULTIRUN:
            return
        if self._folder is None:
            self._folder = Path(hydra.runtime.cwd, hydra.sweep.dir)
            self._keys = _swept_keys(self._folder)
        for name in _ONE_RUN:  # or every job would log to the same run
            os.environ.pop(name, None)
        if composed.wandb.group is None and "WANDB_RUN_GROUP" not in os.environ:
            composed.wandb.group = f"{self._folder.parent.name}-{self._folder.name}"
        if composed.wandb.name is None and "WANDB_NAME" not in os.environ:
            swept = [text for text in hydra.overrides.task if text.partition("=")[0] in self._keys]
            composed.wandb.name = " ".join(swept) or None

    def fail_job(self, settings: dict[str, Any], path: Path, failure: ShoalError) -> None:
        self._failures[self._jobs - 1] = failure
        if self._folder:
            print(f"shoal: job {self._jobs - 1}: {failure}", file=sys.stderr, flush=True)
        if (self._folder or "WANDB_SWEEP_ID" in os.environ) and not any(path.glob("*")):
            _record_refusal(settings, RunFolder(path), failure)

    def finish(self) -> None:
        if self._folder is None:
            for failure in self._failures.values():
                raise failure
            return
        if len(self._failures) < self._jobs:
            print(f"\nCompare the runs with: shoal compare {shlex.quote(short_path(self._folder))}")
        if self._failures:
            numbers = ", ".join(map(str, self._failures))
            raise ShoalError(f"{len(self._failures)} of {self._jobs} jobs failed: {numbers}.")


def _swept_keys(folder: Path) -> set[str]:
    """The keys that have several values, from Hydra's record of the whole sweep."""
    record: Any = OmegaConf.to_container(OmegaConf.load(folder / "multirun.yaml"))
    in_config = record["hydra"]["sweeper"].get("params") or {}
    given = [f"{key}={values}" for key, values in in_config.items()]
    parsed = OverridesParser.create().parse_overrides(given + record["hydra"]["overrides"]["task"])
    return {override.get_key_element() for override in parsed if override.is_sweep_override()}


def _record_refusal(settings: dict[str, Any], folder: RunFolder, failure: ShoalError) -> None:
    """A lone job that is refused leaves nothing. In a sweep, it would be a gap with no reason."""
    with contextlib.suppress(ConfigError):
        settings = check(settings).model_dump()
    folder.create(settings)
    write_status(folder, Status("failed", str(failure)))
    # The settings of W&B itself may be what was refused.
    with contextlib.suppress(ConfigError, pydantic.ValidationError), tracked(settings, folder):
        pass
