"""The checkpoint file. docs/checkpoints.md describes its format."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import ml_dtypes  # noqa: F401  # it gives NumPy the name bfloat16
import numpy as np
import pydantic
import xxhash

from shoal.checkpoint.state import Arrays, for_joiner, merged
from shoal.data.dataset import Array
from shoal.errors import CheckpointError
from shoal.files import replacing
from shoal.sync.state import Merge

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class Stored(pydantic.BaseModel, frozen=True):
    """An array, known by its contents. The file holds each digest's bytes once."""

    digest: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> Self:
        digest = xxhash.xxh3_128_hexdigest(bytes_of(array).data)
        return cls(digest=digest, dtype=array.dtype.name, shape=array.shape)


class Manifest(pydantic.BaseModel, ser_json_inf_nan="constants"):
    format_version: int = FORMAT_VERSION
    workers: list[dict[str, Stored]] = pydantic.Field(min_length=1)
    merges: dict[str, Merge]
    columns: list[list[int]] = []  # the workers that hold each part of a model, if it has several
    notes: dict[str, Any]

    @pydantic.model_validator(mode="after")
    def _all_merge(self) -> Self:
        if any(worker.keys() - self.merges.keys() for worker in self.workers):
            raise ValueError("an array has no merge")
        return self


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write(path: Path, manifest: Manifest, contents: Iterable[tuple[str, Array]]) -> None:
    """`contents` gives the bytes of each digest."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_MANIFEST, manifest.model_dump_json(), zipfile.ZIP_DEFLATED)
            for digest, data in contents:
                archive.writestr(f"arrays/{digest}", data.data)
    except OSError as error:
        raise CheckpointError(
            f"Cannot write the checkpoint {path}: {error.strerror}. "
            "Any earlier one there is unharmed."
        ) from None


class Archive:
    """A checkpoint that is open for reading, as a context manager."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._zip = zipfile.ZipFile(path)
            fields = json.loads(self._zip.read(_MANIFEST))
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise CheckpointError(
                    f"The checkpoint {path} has format version {version}, and this Shoal reads up "
                    f"to {FORMAT_VERSION}. Upgrade Shoal."
                )
            self.manifest = Manifest.model_validate(fields)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def verify(self) -> None:
        for stored in {stored for worker in self.manifest.workers for stored in worker.values()}:
            self._read(stored)

    def common(self, size: int) -> Arrays:
        """The arrays that all of `size` workers get alike."""
        return {name: self._read(self.manifest.workers[0][name]) for name in self._common(size)}

    def own(self, rank: int, size: int, columns: Sequence[Sequence[int]] = ()) -> Arrays:
        """The other arrays of one of `size` workers. What it is to start afresh is left out.

        `columns` are the mesh's. State merges only between workers that hold the same part.
        """
        workers, common = self.manifest.workers, set(self._common(size))
        if (saved := len(self.manifest.columns) or 1) != (parts := len(columns) or 1):
            raise CheckpointError(
                f"The checkpoint {self.path} has {saved} workers for each copy of the model, and "
                f"this mesh has {parts}. Use the same axes: only the data axis can change."
            )
        for earlier, now in zip(self.manifest.columns, columns, strict=False):
            if rank in now:
                workers, rank, size = [workers[i] for i in earlier], now.index(rank), len(now)
                break
        arrays = {}
        for name, stored in workers[rank if rank < len(workers) else 0].items():
            if name in common:
                continue
            merge = self.manifest.merges[name]

            def read(earlier: int, name: str = name, own: Stored = stored) -> Array:
                if name in workers[earlier]:
                    return self._read(workers[earlier][name])
                # It has no say: asynchronous workers need not all hold accumulated batches.
                array = self._read(own)
                return np.zeros_like(array) if self.manifest.merges[name] == "sum" else array

            if rank < len(workers):
                arrays[name] = merged(read, merge, len(workers), rank, size)
            elif (array := for_joiner(read, merge, len(workers))) is not None:
                arrays[name] = array
        return arrays

    def _common(self, size: int) -> list[str]:
        workers, merges = self.manifest.workers, self.manifest.merges
        return [
            name
            for name, stored in workers[0].items()
            if (size == len(workers) or merges[name] == "mean")
            and all(worker.get(name) == stored for worker in workers)
        ]

    def _read(self, stored: Stored) -> Array:
        with self._reading():  # which checks the CRC
            data = self._zip.read(f"arrays/{stored.digest}")
            return np.frombuffer(data, stored.dtype).reshape(stored.shape)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise CheckpointError(
                f"Cannot read the checkpoint {self.path}: {error.strerror}."
            ) from None
        except _DAMAGE as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise CheckpointError(
                f"The checkpoint {self.path} is damaged ({cause}). Put back a copy of it, or "
                "delete it to train from the beginning."
            ) from None


# What zipfile, json, pydantic and NumPy raise, depending on which bytes are wrong.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)
