"""Converts data once into arrays on disk, which all workers map and so share."""

import contextlib
import fcntl
import hashlib
import json
import operator
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import xxhash

from shoal.data.dataset import Array
from shoal.errors import DataError
from shoal.files import make_durable

CACHE = "SHOAL_CACHE"
FORMAT_VERSION = 1
_TICK_NS = 2 * 10**9  # of the coarsest file systems' clocks


def cache_folder() -> Path:
    return Path(os.environ.get(CACHE) or platformdirs.user_cache_dir("shoal")).expanduser()


@dataclass(frozen=True)
class Converted:
    arrays: dict[str, Array]  # read-only memory maps
    notes: dict[str, Any]


class Conversion:
    """The arrays of a conversion in progress. `notes` takes whatever else JSON can hold."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.scratch = folder, folder / "scratch"  # for files that are not kept
        self.scratch.mkdir(parents=True)
        self.notes: dict[str, Any] = {}
        self.forms: dict[str, tuple[str, list[int]]] = {}

    def append(self, name: str, rows: Array) -> None:
        dtype, shape = self.forms.setdefault(name, (rows.dtype.str, [0, *rows.shape[1:]]))
        if (rows.dtype.str, list(rows.shape[1:])) != (dtype, shape[1:]):
            raise DataError(
                f"The {name} are {np.dtype(dtype)} of shape {tuple(shape[1:])} at first, and then "
                f"{rows.dtype} of shape {rows.shape[1:]}. Give all examples one type and shape."
            )
        with (self.folder / f"{name}.bin").open("ab") as file:
            file.write(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
        shape[0] += len(rows)

    def read(self, name: str) -> Array:
        return _map(self.folder, name, *self.forms[name])

    def take(self, name: str) -> Array:
        """Read an array that is not to be kept."""
        array = self.read(name)
        del self.forms[name]
        (self.folder / f"{name}.bin").unlink()
        return array


def cached(
    name: str,
    sources: Sequence[Path],
    convert: Callable[[Conversion], None],
    options: Mapping[str, Any] | None = None,
) -> Converted:
    """What `convert` makes of the files `sources`. It runs again if any of them has changed.

    `options` is all else that the result depends on. Other processes wait for the conversion.
    """
    root = cache_folder() / "converted"
    try:
        stamp = _stamp(sources)
        paths = [str(source.absolute()) for source in sources]
        # Files that come and go in one folder replace its entry, and do not add more.
        place = os.path.commonpath(paths) if len(paths) > 4 else paths
        folder = root / f"{name}-{_digest([FORMAT_VERSION, place, options])[:16]}"
        root.mkdir(0o700, parents=True, exist_ok=True)
        with folder.with_name(f"{folder.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with contextlib.suppress(OSError, ValueError, KeyError):  # absent or damaged
                return _open(folder, stamp, _still_current(folder))
            _convert(folder, sources, stamp, convert)
            return _open(folder, stamp, True)
    except OSError as error:
        if error.filename in map(str, sources):
            raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
        raise DataError(
            f"Cannot convert the data into {root} ({error}): set {CACHE} to another folder."
        ) from None


def _convert(
    folder: Path, sources: Sequence[Path], stamp: str, convert: Callable[[Conversion], None]
) -> None:
    partial = folder.with_name(f"{folder.name}.partial")
    for old in (folder, partial):  # a job that has mapped the old files keeps them
        shutil.rmtree(old, ignore_errors=True)
    try:
        recent = {str(path.absolute()): _contents(path) for path in sources if _is_recent(path)}
        conversion = Conversion(partial)
        convert(conversion)
        shutil.rmtree(conversion.scratch)
        (partial / "recent.json").write_text(json.dumps(recent))
        if _stamp(sources) != stamp or not _still_current(partial):
            raise DataError(
                f"{os.path.commonpath([s.absolute() for s in sources])} changed while it was "
                "being read. Start again once it is complete."
            )
        index = {"stamp": stamp, "arrays": conversion.forms, "notes": conversion.notes}
        (partial / "index.json").write_text(json.dumps({"format_version": FORMAT_VERSION} | index))
        for path in partial.iterdir():
            make_durable(path)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open(folder: Path, stamp: str, current: bool) -> Converted:
    index = json.loads((folder / "index.json").read_text())
    if not current or index["stamp"] != stamp:
        raise ValueError("stale")
    arrays = {name: _map(folder, name, *form) for name, form in index["arrays"].items()}
    return Converted(arrays, index["notes"])


def _map(folder: Path, name: str, dtype: str, shape: list[int]) -> Array:
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(folder / f"{name}.bin", dtype, "r", shape=tuple(shape)))


def _stamp(sources: Sequence[Path]) -> str:
    """Any write moves the change time, which a program cannot set back."""
    facts = operator.attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
    return _digest([(str(path.absolute()), facts(path.stat())) for path in sources])


def _is_recent(path: Path) -> bool:
    return abs(time.time_ns() - path.stat().st_ctime_ns) < _TICK_NS


def _still_current(folder: Path) -> bool:
    """A file's times miss a second write in one tick, so young files are compared by content."""
    record = folder / "recent.json"
    recent = {Path(path): digest for path, digest in json.loads(record.read_text()).items()}
    settled = not any(map(_is_recent, recent))
    if any(_contents(path) != digest for path, digest in recent.items()):
        return False
    if recent and settled:
        record.write_text("{}")
    return True


def _contents(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
