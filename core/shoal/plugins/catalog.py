"""Where plugins are: built in, under SHOAL_PLUGIN_PATH, or in a package's entry points."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shoal.errors import ConfigError, PluginError, suggest
from shoal.plugins.modules import locate

PLUGIN_PATH = "SHOAL_PLUGIN_PATH"
BUILT_IN = "shoal_plugins"


class Kind(NamedTuple):
    folder: str
    base: str  # the public class that its plugins derive from


# By config group.
KINDS = {
    "optimizer": Kind("optimizers", "Algorithm"),
    "topology": Kind("topologies", "Topology"),
    "dataset": Kind("datasets", "Dataset"),
    "model": Kind("models", "Model"),
    "policy": Kind("policies", "Policy"),
}


@dataclass(frozen=True)
class Plugin:
    kind: str
    name: str
    module: str | None = None
    file: Path | None = None  # in place of a module, under SHOAL_PLUGIN_PATH
    class_name: str | None = None  # by default, the file's last public class

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @functools.cached_property
    def path(self) -> Path:
        if path := self.file or (self.module and locate(self.module)):
            return path
        raise PluginError(f"{self}: cannot find the source of its module, '{self.module}'.")


def names(kind: str) -> list[str]:
    return sorted({plugin.name for plugin in _all(kind)})


def find(kind: str, name: str) -> Plugin:
    found = {plugin.path.resolve(): plugin for plugin in _all(kind) if plugin.name == name}
    if not found:
        raise unknown(kind, name, names(kind))
    if len(found) > 1:
        raise PluginError(
            f"{kind} {name} is defined more than once, in {' and '.join(map(str, found))}. "
            "Rename one of them."
        )
    return next(iter(found.values()))


def unknown(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    return ConfigError(f"There is no {kind} named '{name}'. {_hint(kind, name, known)}")


def pin_plugin_path() -> None:
    """Make SHOAL_PLUGIN_PATH absolute, for the workers and jobs that change their folder."""
    if PLUGIN_PATH in os.environ:
        os.environ[PLUGIN_PATH] = os.pathsep.join(map(str, _roots()))


def _all(kind: str) -> Iterator[Plugin]:
    if kind not in KINDS:
        raise ConfigError(f"There is no kind of plugin called '{kind}'. {suggest(kind, KINDS)}")
    folder = KINDS[kind].folder
    for file in _files(Plugin(kind, BUILT_IN, f"{BUILT_IN}.{folder}").path.parent):
        yield Plugin(kind, file.stem, f"{BUILT_IN}.{folder}.{file.stem}")
    for root in _roots():
        if not root.is_dir():
            raise ConfigError(f"{PLUGIN_PATH} names {root}, which is not a folder")
        if root.name in [kind.folder for kind in KINDS.values()] and _files(root):
            raise ConfigError(f"{PLUGIN_PATH} must name {root.parent}, the folder above {root}")
        for file in _files(root / folder):
            yield Plugin(kind, file.stem, file=file)
    installed = tuple((entry, _modified(entry)) for entry in sys.path)
    for point in _entry_points(installed).select(group=f"shoal.{folder}"):
        module, _, name = map(str.strip, point.value.partition("[")[0].partition(":"))
        yield Plugin(kind, point.name, module, class_name=name or None)


def _hint(kind: str, name: str, known: Iterable[str]) -> str:
    folder = KINDS[kind].folder
    for root in _roots():
        for stray in (root / f"{name}.py", root / kind / f"{name}.py"):
            if stray.is_file():
                return f"Move {stray} into {root / folder}."
    hint = suggest(name, known)
    if hint.endswith("?") or _roots():
        return hint
    return f"{hint} For your own, set {PLUGIN_PATH} to the folder above {folder}/."


def _roots() -> list[Path]:
    roots = filter(None, os.environ.get(PLUGIN_PATH, "").split(os.pathsep))
    return [Path(root).expanduser().resolve() for root in roots]


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*.py") if not file.name.startswith(("_", "."))]


@functools.lru_cache(1)
def _entry_points(installed: object) -> Any:
    """This reads every package's metadata, so it is kept until `installed` changes."""
    return importlib.metadata.entry_points()


def _modified(folder: str) -> int | None:
    return Path(folder).stat().st_mtime_ns if Path(folder).is_dir() else None
