"""The launcher's side of `shoal check`."""

import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from shoal import plugins
from shoal.check.subject import Subject
from shoal.check.topology import nearest_size, parse_cluster
from shoal.errors import ConfigError, WorkerError
from shoal.launch.job import Job
from shoal.launch.launcher import launch

_USAGE = "Write KIND=NAME and KIND.OPTION=VALUE, such as: optimizer=sma optimizer.alpha=0.2"


def check(
    arguments: Sequence[str], workers: int, timeout: float, cluster: str | None = None
) -> None:
    """Check each plugin that the arguments name. Raises WorkerError if any fails."""
    if workers < 2:
        raise ConfigError(f"A check needs at least 2 workers, not {workers}.")
    if not 0 < timeout < math.inf:
        raise ConfigError(f"The timeout is a positive number of seconds, not {timeout}.")
    subjects = parse(arguments)
    if cluster is not None:
        parse_cluster(cluster)
        if all(subject.kind != "topology" for subject in subjects):
            raise ConfigError(f"--cluster {cluster} is for a topology: add topology=NAME.")
        subjects = [dataclasses.replace(subject, cluster=cluster) for subject in subjects]
    jobs = [(subject, _job(subject, workers, timeout)) for subject in subjects]
    failures = []
    for subject, job in jobs:
        on = f", on {job.workers} workers" if job.workers > 1 else ""
        print(f"{subject.plugin} ({subject.plugin.path}){on}", flush=True)
        try:
            launch(job)
        except WorkerError as error:
            failures.append(str(error) if error.refused else f"{subject.plugin} failed: {error}")
        else:
            print(f"{subject.plugin} passed.", flush=True)
    if failures:
        raise WorkerError(" ".join(failures), 1)


def parse(arguments: Sequence[str]) -> list[Subject]:
    names: dict[str, str] = {}
    options: dict[str, dict[str, Any]] = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        kind, _, option = key.partition(".")
        if not equals or kind not in plugins.KINDS:
            hint = f" Use --{key} {text}." if key in ("workers", "timeout", "cluster") else ""
            raise ConfigError(
                f"Cannot read {argument}.{hint} {_USAGE}. The kinds are {', '.join(plugins.KINDS)}."
            )
        if option:
            *sections, last = option.split(".")
            section = options.setdefault(kind, {})
            for name in sections:
                section = section.setdefault(name, {})
            section[last] = _value(key, text)
        elif names.setdefault(kind, text) != text:
            raise ConfigError(f"Check one {kind} at a time, not {names[kind]} and {text}.")
    if unnamed := options.keys() - names.keys():
        raise ConfigError(f"Say which {min(unnamed)} the options are for. {_USAGE}")
    chosen = {kind: (name, options.get(kind, {})) for kind, name in names.items()}
    return [Subject(kind, *choice, companions=chosen) for kind, choice in chosen.items()]


def _value(key: str, text: str) -> Any:
    """As `shoal train` reads it."""
    if text.startswith("~/"):
        return str(Path(text).expanduser())
    try:
        (override,) = OverridesParser.create().parse_overrides([f"value={text}"])
        if not override.is_sweep_override():
            return override.value()
    except HydraException:
        pass
    raise ConfigError(
        f"Cannot read {key}={text}. Give one value, with a list in brackets, and quote special "
        "characters: \"KEY='VALUE'\"."
    )


def _job(subject: Subject, workers: int, timeout: float) -> Job:
    for option, default in plugins.describe(subject.plugin).options.items():
        if default is plugins.REQUIRED and option not in subject.options:
            raise ConfigError(
                f"{subject.plugin} needs a value for its option '{option}': add "
                f"{subject.kind}.{option}=VALUE."
            )
    plugins.check_option_names(subject.plugin, subject.options)
    if subject.kind in ("dataset", "model"):
        workers = 1
    elif "topology" in subject.companions:
        workers = nearest_size(subject.companion("topology", "auto"), workers)
    command = [sys.executable, "-P", "-m", "shoal.check.worker", str(timeout)]
    return Job([*command, json.dumps(dataclasses.asdict(subject))], workers, label_output=False)
