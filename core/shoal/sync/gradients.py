"""The gradients that an algorithm's step is given."""

from collections.abc import Iterable
from typing import Any

from shoal import ops
from shoal.comm.group import Group
from shoal.ops import Tensor


class Gradients(list[Tensor]):
    """A worker's own gradients, which know how much they count in a mean."""

    def __init__(self, tensors: Iterable[Tensor], weight: Any) -> None:
        super().__init__(tensors)
        self.weight = weight

    def mean(self, group: Group) -> list[Tensor]:
        return ops.collective(group, "all_reduce", self, "mean", weight=self.weight)[0]
