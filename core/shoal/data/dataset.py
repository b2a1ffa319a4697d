"""What a dataset plugin derives from."""

from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

Split: TypeAlias = Literal["train", "test"]
Array: TypeAlias = NDArray[Any]


class Dataset(ABC):
    """Labelled examples, found by index. Shoal shuffles, shards, batches and prefetches them.

    Rank 0 builds its dataset before the others do, so a constructor may download or cache files.
    """

    classes: int

    @abstractmethod
    def length(self, split: Split) -> int: ...

    @abstractmethod
    def examples(self, split: Split, indices: Array) -> tuple[Array, Array]:
        """The inputs as the model takes them, and the labels from 0, in the order of `indices`."""
