from collections.abc import Mapping
from pathlib import Path

import numpy as np

import shoal

from . import _idx


class MNIST(shoal.Dataset):
    """60,000 training and 10,000 test digits, by LeCun, Cortes and Burges (CC BY-SA 3.0).

    `path` is a folder with the four IDX files, gzipped or not. Without it they are downloaded once.
    """

    classes = 10
    cache = "mnist"
    url = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    sha256: Mapping[str, str] = {
        "train-images-idx3-ubyte":
            "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte":
            "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte":
            "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte":
            "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    }  # fmt: skip

    def __init__(self, path: Path | None = None) -> None:
        self.folder = None if path is None else Path(path).expanduser()
        self.splits = {"train": self._load("train"), "test": self._load("t10k")}

    def length(self, split: shoal.Split) -> int:
        return len(self.splits[split][1])

    def examples(self, split: shoal.Split, indices: shoal.Array) -> tuple[shoal.Array, shoal.Array]:
        images, labels = self.splits[split]
        return images[indices, ..., None] / np.float32(255), labels[indices]

    def _load(self, prefix: str) -> tuple[shoal.Array, shoal.Array]:
        image_file = self._file(f"{prefix}-images-idx3-ubyte")
        label_file = self._file(f"{prefix}-labels-idx1-ubyte")
        images, labels = _idx.read(image_file, 3), _idx.read(label_file, 1)
        if len(images) != len(labels):
            raise shoal.DataError(
                f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels."
            )
        if labels.max(initial=0) >= self.classes:
            raise shoal.DataError(
                f"{label_file} has the label {labels.max()}, but they are 0 to {self.classes - 1}."
            )
        return images, labels

    def _file(self, name: str) -> Path:
        if self.folder is not None:
            return _idx.find(self.folder, name)
        try:
            return shoal.download(f"{self.url}{name}.gz", self.sha256[name], self.cache)
        except shoal.DataError as error:
            raise shoal.DataError(f"{error} If you have the files, set dataset.path.") from error
