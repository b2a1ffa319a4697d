"""Where plugins are: built in, under SHOAL_PLUGIN_PATH, or in a package's entry points."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from shoal.errors import ConfigError, PluginError, suggest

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
}


@dataclass(frozen=True)
class Plugin:
    kind: str
    name: str
    module: str
    file: Path | None = None  # of a module that is not on the import path
    class_name: str | None = None  # by default, the file's last public class

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def path(self) -> Path:
        return self.file or locate(self.module)


def locate(module: str) -> Path:
    """A module's file, found without running it."""
    try:
        spec = importlib.util.find_spec(module)
    except ImportError as error:
        raise PluginError(f"cannot find the module {module}: {error}") from None
    if spec is None or spec.origin is None:
        raise PluginError(f"cannot find the module {module}")
    return Path(spec.origin)


def names(kind: str) -> list[str]:
    return sorted({plugin.name for plugin in _all(kind)})


def find(kind: str, name: str) -> Plugin:
    found = {plugin.path.resolve(): plugin for plugin in _all(kind) if plugin.name == name}
    if not found:
        raise ConfigError(f"There is no {kind} named '{name}'. {suggest(name, names(kind))}")
    if len(found) > 1:
        raise PluginError(
            f"{kind} {name} is defined more than once, in {' and '.join(map(str, found))}. "
            "Rename one of them."
        )
    return next(iter(found.values()))


def _all(kind: str) -> Iterator[Plugin]:
    folder = KINDS[kind].folder
    for file in _files(locate(f"{BUILT_IN}.{folder}").parent):
        yield Plugin(kind, file.stem, f"{BUILT_IN}.{folder}.{file.stem}")
    for root in filter(None, os.environ.get(PLUGIN_PATH, "").split(os.pathsep)):
        path = Path(root).expanduser().absolute()
        if not path.is_dir():
            raise ConfigError(f"{PLUGIN_PATH} names {root}, which is not a folder")
        if path.name in [kind.folder for kind in KINDS.values()] and _files(path):
            raise ConfigError(f"{PLUGIN_PATH} must name {path.parent}, the folder above {root}")
        for file in _files(path / folder):
            yield Plugin(kind, file.stem, f"_shoal_{folder}_{file.stem}", file)
    for point in importlib.metadata.entry_points(group=f"shoal.{folder}"):
        yield Plugin(kind, point.name, point.module, class_name=point.attr)


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*.py") if not file.name.startswith(("_", "."))]
