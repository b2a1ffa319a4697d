"""The plugin under check, and how to point at a place in it."""

import functools
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from shoal import plugins
from shoal.errors import ShoalError

_LIBRARIES = {"shoal", "tensorflow", "keras", "numpy", *sys.stdlib_module_names}

Frames = Iterable[tuple[FrameType, int]]  # innermost first, each with its line


@dataclass
class Subject:
    kind: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    # The name and options of other kinds of plugin that it is checked with.
    companions: dict[str, tuple[str, dict[str, Any]]] = field(default_factory=dict)
    cluster: str = "4x4"  # the hosts on which a topology's cost is counted

    @functools.cached_property
    def plugin(self) -> plugins.Plugin:
        return plugins.find(self.kind, self.name)

    def create(self) -> Any:
        return plugins.create(self.kind, self.name, **self.options)

    def companion(self, kind: str, default: str) -> Any:
        name, options = self.companions.get(kind, (default, {}))
        return plugins.create(kind, name, **options)

    def place(self, frames: Frames) -> str | None:
        """The innermost line in the plugin's file, or else in any code but the libraries'."""
        places = []
        for frame, line in frames:
            module = frame.f_globals.get("__name__", "")
            if module.partition(".")[0] not in _LIBRARIES:
                places.append((Path(frame.f_code.co_filename), line))
            elif module == "shoal.check.suite":  # beyond it is whoever started the check
                break
        places.sort(key=lambda place: place[0] != self.plugin.path)
        return next((f"{file}, line {line}" for file, line in places), None)

    def origin(self, error: BaseException) -> str | None:
        """Where an exception came from. A graph's error lists the lines that built its op."""
        lines = re.findall(rf'"{re.escape(str(self.plugin.path))}", line (\d+)', str(error))
        raised = self.place(reversed(list(traceback.walk_tb(error.__traceback__))))
        return raised or (f"{self.plugin.path}, line {lines[-1]}" if lines else None)

    def explain(self, error: BaseException) -> str:
        text = str(error).strip()
        if "Graph execution error" in text:  # the cause follows the last line of a long stack
            text = re.split(r'File ".*", line \d+, in .*\n', text)[-1].strip()
        text = " ".join(text.partition("\n\n")[0].split())
        if not isinstance(error, ShoalError):
            text = f"{type(error).__name__}: {text}"
        origin = self.origin(error)
        return f"{origin}: {text}" if origin and origin not in text else text
