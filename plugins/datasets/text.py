from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic

import shoal

from . import _stored


class Text(shoal.Dataset):
    """Your own text file, as bytes: the label at each position is the next byte.

    The file is cut into pieces of `context` + 1 bytes that do not overlap. One unbroken run of
    them, at a place chosen by `split_seed`, is held out for testing, unless `test_path` is given.
    """

    classes = 256

    def __init__(
        self,
        path: Path,
        test_path: Path | None = None,
        context: Annotated[int, pydantic.Field(ge=1, le=65_536)] = 64,
        test_fraction: _stored.Fraction = 0.1,
        split_seed: _stored.Seed = 0,
    ) -> None:
        self.label_shape = (context,)
        sources = _stored.files(path, test_path)
        pieces = [_pieces(source, context, least=3 - len(sources)) for source in sources]
        self.pieces = {"train": pieces[0], "test": pieces[-1]}
        self.gap = range(0)  # the held-out pieces, which training steps over
        if test_path is None:
            total = len(pieces[0])
            count = min(max(1, round(test_fraction * total)), total - 1)
            start = int(np.random.default_rng(split_seed).integers(total - count + 1))
            self.gap = range(start, start + count)
            self.pieces["test"] = pieces[0][start : start + count]

    def length(self, split: shoal.Split) -> int:
        return len(self.pieces[split]) - (len(self.gap) if split == "train" else 0)

    def examples(self, split: shoal.Split, indices: shoal.Array) -> tuple[shoal.Array, shoal.Array]:
        if split == "train":
            indices = indices + (indices >= self.gap.start) * len(self.gap)
        pieces = self.pieces[split][indices]
        return pieces[:, :-1].astype(np.int32), pieces[:, 1:].astype(np.int32)


def _pieces(path: Path, context: int, least: int) -> shoal.Array:
    if (size := path.stat().st_size) < least * (context + 1):
        raise shoal.DataError(
            f"{path} has {size} bytes, and dataset.context={context} needs at least "
            f"{least * (context + 1)}. Give more text, or a smaller context."
        )

    # A copy, so that editing the file cannot change or crash a run.
    def copy(out: shoal.Conversion) -> None:
        with path.open("rb") as file:
            while block := file.read(_stored.BLOCK_BYTES):
                out.append("bytes", np.frombuffer(block, np.uint8))

    text = shoal.cached("text", [path], copy).arrays["bytes"]
    return text[: len(text) - len(text) % (context + 1)].reshape(-1, context + 1)
