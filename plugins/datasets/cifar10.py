import gzip
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

import shoal

from . import _stored

_FILES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
_NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
_RECORD = 1 + 3 * 32 * 32  # the label, then the red, green and blue planes, row by row
_LARGEST = 10_000 * _RECORD
_REMEDY = "Copy or download cifar-10-binary.tar.gz again."


class CIFAR10(_stored.Stored):
    """50,000 training and 10,000 test photos of 32 by 32 pixels, by Krizhevsky, Nair and Hinton.

    `path` is cifar-10-binary.tar.gz, or a folder with that or with its .bin files. Without it the
    archive is downloaded once.
    """

    url = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    sha256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            sources = [_stored.download(self.url, self.sha256, "cifar10")]
        else:
            sources = _find(Path(path).expanduser())
        self.use(shoal.cached("cifar10", sources, lambda out: _convert(out, sources)))


def _find(path: Path) -> list[Path]:
    for folder in (path, path / "cifar-10-batches-bin"):
        if (folder / _FILES[0]).is_file():
            return [folder / name for name in _FILES]
    for archive in (path, path / "cifar-10-binary.tar.gz"):
        if archive.is_file():
            return [archive]
    raise _lacks(path, _FILES[0])


def _convert(out: shoal.Conversion, sources: list[Path]) -> None:
    for name, file in _opened(sources):
        data = file.read(_LARGEST + 1)
        if not 0 < len(data) <= _LARGEST or len(data) % _RECORD:
            raise shoal.DataError(
                f"{name} does not hold 1 to 10,000 whole records of {_RECORD} bytes. {_REMEDY}"
            )
        records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD)
        if (label := records[:, 0].max()) > 9:
            raise shoal.DataError(f"{name} has the label {label}, but they are 0 to 9. {_REMEDY}")
        out.append("labels", records[:, 0])
        out.append("inputs", records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    _stored.split_at(out, len(out.read("labels")) - len(records))
    out.notes |= {"classes": 10, "class_names": _NAMES.split()}


def _opened(sources: list[Path]) -> Iterator[tuple[str, IO[bytes]]]:
    if len(sources) > 1:
        for path in sources:
            with path.open("rb") as file:
                yield str(path), file
        return
    try:
        with tarfile.open(sources[0]) as archive:
            members = {Path(member.name).name: member for member in archive if member.isfile()}
            while archive.fileobj.read(_stored.BLOCK_BYTES):  # to the checksum at gzip's end
                pass
            for name in _FILES:
                if name not in members or not (packed := archive.extractfile(members[name])):
                    raise _lacks(sources[0], name)
                yield f"{name} in {sources[0]}", packed
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error):
        raise shoal.DataError(f"{sources[0]} is not a whole tar archive. {_REMEDY}") from None


def _lacks(path: Path, name: str) -> shoal.DataError:
    return shoal.DataError(
        f"Found no {name} in {path}. Shoal reads CIFAR-10's binary version, and not the pickles of "
        "its Python version. Drop dataset.path to download it."
    )
