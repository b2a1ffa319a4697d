"""Finds run folders and reads them."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from shoal.data.dataset import Array
from shoal.errors import ConfigError
from shoal.train.config import flatten
from shoal.train.folder import FORMAT_VERSION, RunFolder
from shoal.train.status import read_status

# What a metric is drawn against: the keys of metrics.jsonl, and their names in columns and files.
COST_NAMES = {"step": "steps", "seconds": "seconds", "bytes_sent": "bytes"}
COSTS = tuple(COST_NAMES)


@dataclasses.dataclass
class Run:
    path: Path
    state: str = "unreadable"  # or a state of shoal.train.status
    reason: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # under dotted keys
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    emulated: str | None = None
    # For each row that has the metric: the COSTS so far, and then the metric.
    curve: Array = dataclasses.field(default_factory=lambda: np.empty((0, len(COSTS) + 1)))

    @property
    def finished(self) -> bool:
        return self.state == "finished"


def find(folders: Sequence[Path]) -> list[Path]:
    """The run folders in or under these, each once."""
    seen: set[Path] = set()
    found = []
    for top in folders:
        if not top.is_dir():
            raise ConfigError(f"{top} is not a folder. Give run folders, or folders of them.")
        covered = False
        for parent, children, _ in os.walk(top, followlinks=True):
            path = Path(parent)
            if (real := path.resolve()) in seen:
                covered, children[:] = True, []
            elif RunFolder(path).manifest.is_file():
                found.append(path)
                covered, children[:] = True, []
            seen.add(real)
            children.sort(key=_in_natural_order)
        if not covered:
            raise ConfigError(f"{top} holds no run: no folder in it has a run.json.")
    return found


def read(path: Path) -> Run:
    """All but the curve. A folder that cannot be read gives a run that says why."""
    run, folder = Run(path), RunFolder(path)
    with _reading(run, folder.manifest):
        version = json.loads(folder.manifest.read_bytes())["format_version"]
        if version > FORMAT_VERSION:
            run.reason = f"its format is {version}, which needs a newer Shoal"
            return run
        with _reading(run, folder.config):
            run.settings = flatten(yaml.load(folder.config.read_bytes(), yaml.CSafeLoader))
            with _reading(run, folder.status):
                run.state, run.reason = read_status(folder)
    if run.finished:
        with _reading(run, folder.summary):
            run.summary = {**json.loads(folder.summary.read_bytes())}
            run.emulated = run.summary.get("emulated")
    return run


def read_curve(run: Run, metric: str) -> None:
    file = RunFolder(run.path).metrics
    if run.state == "unreadable" or not (run.finished or file.exists()):
        return
    key, points = json.dumps(metric).encode(), []
    with _reading(run, file), file.open("rb") as lines:
        for line in lines:
            # Most rows have no evaluation, and a run that has not finished may end in half a row.
            if key in line and (run.finished or line.endswith(b"\n")):
                row = json.loads(line)
                points.append([number(row[name]) for name in (*COSTS, metric)])
                run.emulated = row.get("emulated", run.emulated)
        run.curve = np.array(points).reshape(-1, len(COSTS) + 1)


def number(value: Any) -> float:
    """A run folder has null for a number that is not finite."""
    return math.nan if value is None else float(value)


@contextmanager
def _reading(run: Run, file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        run.state, run.reason = "unreadable", f"{file.name}: {error.strerror}"
    except (ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        run.state, run.reason = "unreadable", f"{file.name} is damaged"


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
