"""Checkpoints in users' own scripts."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError


def save_checkpoint(
    path: str | os.PathLike[str], target: Any, variables: Iterable[Any] = (), **notes: Any
) -> None:
    """A collective: write all workers' state to one file, on rank 0's host.

    `target` is the Keras model or optimizer that `distribute` returned, and `variables` are any
    others, such as an optimizer's `model.variables`. `notes`, such as `epoch=3`, are kept as JSON.
    """
    from shoal.checkpoint import capture, transfer

    try:
        json.dumps(notes)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"A checkpoint's notes are kept as JSON: {error}.") from None
    transfer.save(Path(path), capture.capture(target, variables), notes)


def restore_checkpoint(
    path: str | os.PathLike[str], target: Any, variables: Iterable[Any] = ()
) -> dict[str, Any] | None:
    """A collective: continue from `save_checkpoint`, on any number of workers.

    Returns its notes, or None if rank 0 has no such file.
    """
    from shoal.checkpoint import capture, transfer

    loaded = transfer.load(Path(path))
    if loaded is None:
        return None
    capture.restore(target, list(variables), loaded.arrays, f"The checkpoint {path}")
    return loaded.notes
