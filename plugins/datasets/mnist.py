from collections.abc import Mapping
from pathlib import Path

import shoal

from . import _idx, _stored

_FILES = [f"{s}-{kind}-ubyte" for s in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]


class MNIST(_stored.Stored):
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
        files = [self._file(name) for name in _FILES]
        options = {"classes": self.classes}
        self.use(shoal.cached(self.cache, files, lambda out: self._convert(out, files), options))

    def _convert(self, out: shoal.Conversion, files: list[Path]) -> None:
        for image_file, label_file in (files[:2], files[2:]):
            images, labels = _idx.read(image_file, 3), _idx.read(label_file, 1)
            if len(images) != len(labels):
                raise shoal.DataError(
                    f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} "
                    "labels."
                )
            if labels.max(initial=0) >= self.classes:
                raise shoal.DataError(
                    f"{label_file} has the label {labels.max()}, but they are 0 to "
                    f"{self.classes - 1}."
                )
            out.append("inputs", images[..., None])
            out.append("labels", labels)
        _stored.split_at(out, len(out.read("labels")) - len(labels))
        out.notes["classes"] = self.classes

    def _file(self, name: str) -> Path:
        if self.folder is not None:
            return _idx.find(self.folder, name)
        return _stored.download(f"{self.url}{name}.gz", self.sha256[name], self.cache)
