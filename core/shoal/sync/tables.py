"""Which variables keep their gradients sparse."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from shoal import ops
from shoal.comm.collectives import all_reduce
from shoal.comm.mesh import mesh
from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync import variables as tools
from shoal.sync.adapters.base import Adapter
from shoal.sync.effects import in_session


class Tables:
    """A table is a variable whose first gradient is sparse on any worker.

    Workers trace their steps separately, and each must send a variable in the same form whatever
    its own gradient is. So creating this is a collective, unless the worker decides `alone`.
    """

    def __init__(
        self, adapter: Adapter, variables: Sequence[Any], gradients: Sequence[Any], alone: bool
    ) -> None:
        self._adapter, self._variables = adapter, variables
        found = np.array(
            [
                [isinstance(g, tf.IndexedSlices) for g in gradients],
                [g is not None for g in gradients],
                [sparse.under_xla()] * len(gradients),
            ],
            np.uint8,
        )
        # A session's graph may be built on one rank only, so it checks when it runs.
        sliced, present, compiled = (
            found if alone or in_session() else all_reduce(found, "max", group=mesh().data)
        )
        self.summed = bool(compiled.any())
        self._places = [
            i
            for i, variable in enumerate(variables)
            if (sliced[i] or (not present[i] and _is_embedding(variable)))
            and adapter.takes_slices(variable)
        ]

    def places(self) -> list[int]:
        """Of those that stay sparse in the step that is being traced or run."""
        return [
            i
            for i in self._places
            if not self._summing() or self._adapter.takes_sums(self._variables[i])
        ]

    def accumulable(self) -> list[int]:
        """Not Sums of clipped slices, which depend on the weight of the whole window."""
        return [
            i
            for i in self.places()
            if not (self.summed and self._adapter.limit(self._variables[i]))
        ]

    def tensors(self, gradients: Sequence[Any]) -> list[Tensor]:
        """Dense tensors for gradients that are dense, sparse or None. A table's is marked."""
        places, tensors = set(self.places()), []
        for i, (gradient, given) in enumerate(zip(gradients, self._variables, strict=True)):
            variable = tools.raw(given)
            dtype = variable.dtype.base_dtype
            if i in places:
                slices, limit = sparse.Slices.of(gradient, variable), self._adapter.limit(given)
                tensors.append(replace(slices, summed=self._summing(), limit=limit).dense())
            elif gradient is None:
                tensors.append(tf.zeros(variable.shape, dtype))
            else:
                tensors.append(tf.cast(tf.convert_to_tensor(gradient), dtype))
        return tensors

    def check(self) -> Any:
        """A collective for sessions: the op that fails unless all ranks have the same tables."""
        own = tf.constant([int(i in self._places) for i in range(len(self._variables))])
        (most, least), _ = ops.collective(mesh().data, "all_reduce", [own, -own], "max")
        message = (
            "A gradient is sparse in one rank's graph, but dense or missing in another's. Give "
            "every rank tf.IndexedSlices for it, which may be empty, or apply tf.convert_to_tensor."
        )
        return tf.debugging.assert_equal(most, -least, message)

    def _summing(self) -> bool:
        return self.summed or sparse.under_xla()


def _is_embedding(variable: Any) -> bool:
    """By the name that Keras's layer gives its weight."""
    return bool(variable.name.split(":")[0].split("/")[-1] == "embeddings" and variable.shape)
