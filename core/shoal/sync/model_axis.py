"""Keeps the ranks that hold one split model on the same examples, in fit and evaluate."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shoal.autograph import unconverted
from shoal.comm.collectives import broadcast
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.sync.callbacks import listed
from shoal.sync.consensus import digests, places_that_differ
from shoal.sync.splits import split_of

_PROBES = 64  # the examples by which an array is recognised


def share_batches(model: Any) -> None:
    """Give each step the batch of the model axis's first rank: Keras shuffles each rank's own."""
    group = mesh().model

    def sharing(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @unconverted
        def run(data: Any) -> Any:
            parts = keras.tree.flatten(data)
            shared = broadcast([x if _is_numeric(x) else None for x in parts], group=group)
            parts = [own if x is None else x for own, x in zip(parts, shared, strict=True)]
            return step(keras.tree.pack_sequence_as(data, parts))

        return run

    if group.size > 1:  # not by setattr: Keras would track them
        vars(model).update(train_step=sharing(model.train_step), test_step=sharing(model.test_step))
        model.test_function = None


def check_fit(model: Any, arguments: Mapping[str, Any]) -> None:
    """A collective."""
    check_examples(arguments)
    for callback in listed(arguments.get("callbacks")):
        frequency = getattr(callback, "save_freq", None)
        if frequency not in (None, False, "epoch") and any(map(split_of, model.weights)):
            raise ConfigError(
                f"{type(callback).__name__} has save_freq={frequency}, but a split model is whole "
                "only between epochs. Use save_freq='epoch', with steps_per_epoch for short ones."
            )


def check_examples(arguments: Mapping[str, Any]) -> None:
    """A collective: refuse arrays that were shared out by rank, most of which would go unused."""
    if (group := mesh().model).size == 1:
        return
    given = keras.tree.flatten([arguments.get(name) for name in ("x", "y", "validation_data")])
    arrays = [x for x in given if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "biuf"]
    probes = [x[:: 1 + len(x) // _PROBES] for x in arrays]
    own = digests([digests(probes), np.array([len(x) for x in arrays])])
    if len(places_that_differ(own, group)):
        raise ConfigError(
            f"The workers {group.members} hold one model, but were given different examples. Share "
            "out the data by shoal.mesh().data.rank and .size, not by shoal.rank()."
        )


def _is_numeric(part: Any) -> bool:
    return isinstance(part, tf.Tensor) and (part.dtype.is_numeric or part.dtype.is_bool)
