"""What a dataset plugin derives from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Split: TypeAlias = Literal["train", "test"]
Array: TypeAlias = NDArray[Any]

SPLITS: tuple[Split, ...] = ("train", "test")
NO_LABEL = -1  # at a position of a sequence that counts for nothing, such as padding
_LABELS_AT_ONCE = 256


class Dataset(ABC):
    """Labelled examples, found by index. Shoal shuffles, shards, batches and prefetches them.

    Rank 0 builds its dataset before the others do, so a constructor may download or cache files.
    """

    classes: int
    class_names: Sequence[str] = ()  # by label, for the run's summary
    label_shape: tuple[int, ...] = ()  # (positions,) for a label at each position of a sequence

    @abstractmethod
    def length(self, split: Split) -> int: ...

    @abstractmethod
    def examples(self, split: Split, indices: Array) -> tuple[Array, Array]:
        """The inputs as the model takes them, and the labels from 0, in the order of `indices`."""

    def read_labels(self, split: Split) -> Array:
        """The labels of a whole split. Override it where they can be had without the inputs."""
        indices = np.arange(self.length(split))
        blocks = np.split(indices, range(_LABELS_AT_ONCE, len(indices), _LABELS_AT_ONCE))
        labels = np.concatenate([np.array(self.examples(split, block)[1]) for block in blocks])
        return labels.reshape(len(indices), *self.label_shape).astype(np.int32)
