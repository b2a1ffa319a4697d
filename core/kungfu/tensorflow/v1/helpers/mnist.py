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
    dataset = shoal.create("dataset", "mnist", path=data_dir)

    def prepare(split: shoal.Split) -> DataSet:
        images, labels = dataset.examples(split, np.arange(dataset.length(split)))
        images = np.pad(images, [(0, 0), (2, 2), (2, 2), (0, 0)]) if padded else images[..., 0]
        return DataSet(
            images if normalize else np.rint(images * 255).astype(np.uint8),
            np.eye(10, dtype=np.float32)[labels] if one_hot else labels,
        )

    return MnistDataSets(prepare("train"), prepare("test"))
