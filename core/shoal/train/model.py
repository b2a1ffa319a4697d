"""What a model plugin derives from."""

from abc import ABC, abstractmethod
from typing import Any


class Model(ABC):
    """A recipe for a Keras classifier."""

    # A language model takes sequences of class numbers, and gives logits at each position.
    language = False

    @abstractmethod
    def build(self, input_shape: tuple[int, ...], classes: int) -> Any:
        """A Keras model from a batch of examples of this shape to one logit for each class."""
