"""Reads the IDX files that MNIST and its relatives come in."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

import shoal

LARGEST = 2**31  # bytes of data in one file
_REMEDY = "Copy or download it again."


def find(folder: Path, name: str) -> Path:
    """The file `name`, gzipped or not. Some archivers write its last hyphen but one as a dot."""
    if not folder.is_dir():
        raise shoal.DataError(f"dataset.path must be the folder that holds {name}, not {folder}.")
    for spelling in (name, name.replace("-idx", ".idx")):
        for path in (folder / spelling, folder / f"{spelling}.gz"):
            if path.is_file():
                return path
    raise shoal.DataError(
        f"{folder} has neither {name} nor {name}.gz. Add it, or drop dataset.path to download it."
    )


def read(path: Path, dimensions: int) -> shoal.Array:
    """An array of bytes with this many dimensions."""
    try:
        with path.open("rb") as raw:
            # By content: browsers unpack these files and leave ".gz" in the name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise shoal.DataError(
                    f"{path} is not a {dimensions}-dimensional IDX file of bytes."
                )
            size = math.prod(shape)
            if size > LARGEST:
                raise shoal.DataError(f"{path} declares {size} bytes, and the limit is {LARGEST}.")
            data = file.read(size + 1)
    except (EOFError, struct.error):
        raise shoal.DataError(f"{path} is truncated. {_REMEDY}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise shoal.DataError(f"{path} is damaged ({error}). {_REMEDY}") from None
    except OSError as error:
        raise shoal.DataError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) != size:
        fault = f"truncated, at {len(data)} of" if len(data) < size else "longer than"
        raise shoal.DataError(f"{path} is {fault} the {size} bytes that it declares. {_REMEDY}")
    return np.frombuffer(data, np.uint8).reshape(shape)
