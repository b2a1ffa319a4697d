"""What the datasets that live in the cache share: reading, numbering classes and holding out."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeAlias

import numpy as np
import pydantic
import xxhash

import shoal

Fraction: TypeAlias = Annotated[float, pydantic.Field(gt=0, lt=1)]
Seed: TypeAlias = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
MOST_CLASSES = 100_000
BLOCK_BYTES = 4 << 20


class Stored(shoal.Dataset):
    """The arrays `inputs` and `labels`, and for each split its places in them. Bytes are pixels."""

    def use(self, converted: shoal.Converted) -> None:
        self.arrays = converted.arrays
        self.classes = converted.notes["classes"]
        self.class_names = converted.notes.get("class_names", ())
        self.label_shape = self.arrays["labels"].shape[1:]

    def length(self, split: shoal.Split) -> int:
        return len(self.arrays[split])

    def examples(self, split: shoal.Split, indices: shoal.Array) -> tuple[shoal.Array, shoal.Array]:
        places = self.arrays[split][indices]
        inputs = self.arrays["inputs"][places]
        if inputs.dtype == np.uint8:
            inputs = inputs / np.float32(255)
        return inputs, self.arrays["labels"][places]

    def read_labels(self, split: shoal.Split) -> shoal.Array:
        labels: shoal.Array = self.arrays["labels"][self.arrays[split]]
        return labels.astype(np.int32)


def files(*paths: Path | None) -> list[Path]:
    """Those of `dataset.path` and `dataset.test_path` that are given."""
    found = [Path(path).expanduser() for path in paths if path is not None]
    for path, option in zip(found, ("path", "test_path"), strict=False):
        if not path.is_file():
            fault = "is not a file" if path.exists() else "does not exist"
            raise shoal.DataError(f"dataset.{option} must be a file, and {path} {fault}.")
    return distinct(found)


def distinct(paths: list[Path]) -> list[Path]:
    if len(paths) == 2 and paths[0].samefile(paths[1]):
        raise shoal.DataError(
            f"The training and the test data are both {paths[0]}. Drop dataset.test_path, and a "
            "part is held out."
        )
    return paths


def blocks(array: shoal.Array) -> Iterator[slice]:
    rows = max(1, BLOCK_BYTES // max(1, array[:1].nbytes))
    return (slice(start, start + rows) for start in range(0, len(array), rows))


def split_at(out: shoal.Conversion, training: int) -> None:
    """The first examples are for training, and the others for testing."""
    out.append("train", np.arange(training))
    out.append("test", np.arange(training, len(out.read("labels"))))


def hold_out(
    out: shoal.Conversion, inputs: Iterable[shoal.Array], fraction: float, seed: int, source: Path
) -> None:
    """Choose the test examples by content: copies of an input all fall on the same side."""
    keys = np.fromiter((xxhash.xxh3_64_intdigest(x.tobytes(), seed) for x in inputs), np.uint64)
    different = np.unique(keys)
    if len(different) < 2:
        raise shoal.DataError(
            f"{source} needs at least two different examples: one to train on, and one to test."
        )
    count = min(max(1, round(fraction * len(different))), len(different) - 1)
    held = keys < different[count]
    out.append("train", np.flatnonzero(~held))
    out.append("test", np.flatnonzero(held))


def number_classes(
    out: shoal.Conversion, names: Sequence[str], codes: shoal.Array, source: Path
) -> None:
    """Store labels from 0, given as places in `names`: in the order of numbers, or else of text."""
    if not 2 <= len(names) <= MOST_CLASSES:
        raise shoal.DataError(
            f"{source} has {len(names):,} different label{'s' * (len(names) != 1)}, and a "
            f"classifier needs 2 to {MOST_CLASSES:,}."
        )
    whole = all(name.removeprefix("-").isdecimal() for name in names)
    order = sorted(range(len(names)), key=lambda i: (int(names[i]) if whole else 0, names[i]))
    numbers = np.argsort(order).astype(np.int32)
    for block in blocks(codes):
        out.append("labels", numbers[codes[block]])
    out.notes |= {"classes": len(names), "class_names": [names[i] for i in order]}


def split_given(out: shoal.Conversion, training: int, test_source: Path) -> None:
    """Split where the user did. A class that only the test data has is most likely misspelt."""
    labels = out.read("labels")
    if labels.ndim == 1 and len(unseen := np.setdiff1d(labels[training:], labels[:training])):
        raise shoal.DataError(
            f"{test_source} has the test label '{out.notes['class_names'][unseen[0]]}', which no "
            "training example has. Correct it, or remove those examples."
        )
    split_at(out, training)


def download(url: str, sha256: str, folder: str) -> Path:
    try:
        return shoal.download(url, sha256, folder)
    except shoal.DataError as error:
        raise shoal.DataError(f"{error} If you have the files, set dataset.path.") from error
