"""scikit-build-core, with an editable install that puts only core/ on the import path.

It would also add the checkout and the folder above it, and so make `core`, `plugins`, `conf` and
every neighbouring folder importable. Its import hook finds the packages without them.
"""

import zipfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from wheel.wheelfile import WheelFile


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)


def build_editable(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    name: str = build.build_editable(wheel_directory, *args, **kwargs)
    with zipfile.ZipFile(Path(wheel_directory, name)) as built:
        files = [(entry, built.read(entry)) for entry in built.infolist()]
    with WheelFile(Path(wheel_directory, name), "w") as wheel:  # which writes a new RECORD
        for entry, data in files:
            if entry.filename.endswith(".pth"):
                hooks = [line for line in data.splitlines() if line.startswith(b"import ")]
                data = b"\n".join([*hooks, bytes(Path("core").resolve()), b""])
            if not entry.filename.endswith(".dist-info/RECORD"):
                wheel.writestr(entry, data)
    return name
