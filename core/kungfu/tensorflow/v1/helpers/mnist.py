"""KungFu's reader of MNIST."""

from os import PathLike
from typing import NamedTuple

import numpy as np

import shoal


class DataSet(NamedTuple):
    images: shoal.Array
    labels: shoal.Array


class MnistDataSets(NamedTuple):
    train: DataSet
    test: DataSet


def load_datasets(
    data_dir: str | PathLike[str],
    normalize: bool = False,
    one_hot: bool = False,
    padded: bool = False,
) -> MnistDataSets:
    """Images are 28 x 28, or 32 x 32 x 1 if padded. The files may be gzipped."""
    splits = shoal.create("dataset", "mnist", path=data_dir).splits

    def prepare(images: shoal.Array, labels: shoal.Array) -> DataSet:
        if padded:
            images = np.pad(images[..., None], [(0, 0), (2, 2), (2, 2), (0, 0)])
        return DataSet(
            images / np.float32(255) if normalize else images.copy(),
            np.eye(10, dtype=np.float32)[labels] if one_hot else labels.copy(),
        )

    return MnistDataSets(prepare(*splits["train"]), prepare(*splits["test"]))
