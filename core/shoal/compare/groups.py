"""Groups runs by the settings that differ, and names each group by them."""

import dataclasses
import functools
import importlib.resources
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import yaml

from shoal import plugins
from shoal.compare.runs import Run
from shoal.errors import ShoalError
from shoal.train.config import flatten

# Keys, and sections, that do not make a run another experiment.
_INCIDENTAL = {
    "checkpoint",
    "measure.timeline",
    "resume",
    "seed",
    "tensorboard",
    "timeout",
    "train.log_every",
    "train.predict",
    "wandb",
}


@dataclasses.dataclass
class Group:
    label: str
    settings: dict[str, Any]  # those that tell it from the others
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.finished]

    @property
    def emulated(self) -> str | None:
        return "; ".join(dict.fromkeys(run.emulated for run in self.runs if run.emulated)) or None


def group(runs: Sequence[Run]) -> list[Group]:
    """In the order of their first runs. Runs whose settings could not be read are in none."""
    members: dict[frozenset[tuple[str, str]], list[Run]] = defaultdict(list)
    settings = {}
    ignored = _INCIDENTAL | _tied_to_the_seed(runs)
    for run in filter(lambda run: run.settings, runs):
        own = {
            key: value
            for key, value in _completed(run.settings).items()
            if value is not None and not {key, key.partition(".")[0]} & ignored
        }
        identity = frozenset((key, spell(value)) for key, value in own.items())
        members[identity].append(run)
        settings[identity] = own
    # An option is compared only among the groups that chose its plugin.
    values: dict[tuple[str, Any], set[str]] = defaultdict(set)
    keys = sorted(dict.fromkeys(key for own in settings.values() for key in own), key=_precedence)
    for own in settings.values():
        for key in keys:
            values[key, _owner(key, own)].add(spell(own.get(key)))
    groups = []
    for identity, own in settings.items():
        telling = {
            key.removesuffix(".name"): own[key]
            for key in keys
            if key in own and (key == "optimizer.name" or len(values[key, _owner(key, own)]) > 1)
        }
        groups.append(Group(_label(telling), telling, members[identity]))
    return groups


def spell(value: Any) -> str:
    """As the command line takes it. 1.0 is 1."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )


def _tied_to_the_seed(runs: Sequence[Run]) -> set[str]:
    """Keys that were given as optimizer.seed=${seed} is."""
    pairs = {
        (key, value in (run.settings.get("seed"), "${seed}"))
        for run in runs
        for key, value in run.settings.items()
        if key.endswith(".seed")
    }
    return {key for key, _ in pairs if (key, False) not in pairs}


def _completed(stored: dict[str, Any]) -> dict[str, Any]:
    """A run from before a setting existed ran as that setting's default does."""
    settings = dict(stored)
    sections = {key.partition(".")[0] for key in stored}
    keys, choices = _defaults()
    for section in choices.keys() - sections:
        settings |= choices[section]
    for kind in plugins.KINDS:
        keys = keys | _plugin_defaults(kind, str(settings.get(f"{kind}.name")))
    return keys | settings


@functools.cache
def _defaults() -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The keys of config.yaml; and for each config group, those of its default choice."""
    conf = importlib.resources.files("shoal.conf")
    main = yaml.safe_load((conf / "config.yaml").read_text())
    del main["hydra"]
    choices = {}
    for entry in main.pop("defaults"):
        for section, name in entry.items() if isinstance(entry, dict) else ():
            if (file := conf / section / f"{name}.yaml").is_file():
                choices[section] = flatten({section: yaml.safe_load(file.read_text()) or {}})
            elif section in plugins.KINDS:
                choices[section] = {f"{section}.name": name}
    return flatten(main), choices


@functools.cache
def _plugin_defaults(kind: str, name: str) -> dict[str, Any]:
    try:
        return flatten({kind: plugins.describe(plugins.find(kind, name)).options})
    except ShoalError:  # the run's plugin need not be installed here
        return {}


def _owner(key: str, settings: dict[str, Any]) -> Any:
    name = f"{key.partition('.')[0]}.name"
    return None if key == name else spell(settings.get(name))


def _precedence(key: str) -> tuple[bool, str, bool]:
    section = key.partition(".")[0]
    return section != "optimizer", section, key != f"{section}.name"


def _label(settings: dict[str, Any]) -> str:
    return " ".join(
        spell(value) if key == "optimizer" else f"{key.removeprefix('optimizer.')}={spell(value)}"
        for key, value in settings.items()
    )
