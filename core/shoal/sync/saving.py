"""Saving starts no collective, so several ranks may save to one path without knowing it."""

import inspect
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras.src.utils import io_utils


def save_atomically(call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
    given = call.arguments["filepath"]
    local = isinstance(given, str | os.PathLike) and "://" not in str(given)
    if not local or not str(given).endswith((".keras", ".h5")) or Path(given).is_dir():
        return stock(*call.args, **call.kwargs)
    name, path = Path(given).name, Path(given).resolve()
    keep = path.exists() and not call.arguments.get("overwrite", True)
    if keep and not io_utils.ask_to_proceed_with_overwrite(str(path)):
        return None
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        call.arguments["filepath"] = str(Path(folder, name))
        result = stock(*call.args, **call.kwargs)
        for written in Path(folder).iterdir():  # sharded weights are several files
            written.replace(path if written.name == name else path.with_name(written.name))
    return result
