"""A distributed model's training steps, including those of a worker that has run out of data."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shoal import ops
from shoal.autograph import unconverted
from shoal.comm.collectives import all_reduce
from shoal.comm.group import world
from shoal.errors import ConfigError
from shoal.sync import batch, metrics
from shoal.sync import variables as tools


class Steps:
    """Weights each step by its examples, and starts it with a roll call.

    A worker without data answers the roll call with 0. If another answers with 1, it repeats an old
    batch at weight 0, so that it joins every collective of the step.
    """

    def __init__(self, model: Any, prepare: Callable[[], None]) -> None:
        """`prepare` runs before each call of the model's train function."""
        self._model, self._prepare = model, prepare
        self.asynchronous = False
        self._stock_step = model.train_step
        self._stock_make = model.make_train_function
        self._count = tools.create((), tf.int64, "steps")
        self._counted = 0
        self._spare_batch: Any = None
        self._idle_function: Callable[[Any], Any] | None = None
        self.started = False
        # Not by setattr: Keras would track them.
        vars(model).update(train_step=self._step, make_train_function=self._make_train_function)

    def taken_since_last_asked(self) -> int:
        """Keras may run several steps in one call, and does not say how many."""
        if self._model.steps_per_execution == 1:
            return 1
        before, self._counted = self._counted, int(self._count)
        return self._counted - before

    def keep_company(self) -> bool:
        """Join one step of the workers that still have data. False if there are none."""
        if not all_reduce(np.zeros((), np.int32), "max"):
            return False
        if self._idle_function is None:
            self._idle_function = self._model._make_function(
                functools.partial(self._run, examples=0, idle=True)
            )
        with metrics.preserved(self._model):
            self._idle_function(iter([self._spare_batch]))
        return True

    def _make_train_function(self, force: bool = False) -> None:
        model = self._model
        if model.train_function is not None and not force:
            return
        self._stock_make(force=True)
        stock = model.train_function
        self._idle_function = self._spare_batch = None

        def train_function(iterator: Iterator[Any]) -> Any:
            self._prepare()
            if self._spare_batch is None:
                batches = list(itertools.islice(iterator, model.steps_per_execution))
                if not batches:
                    raise ConfigError(f"Rank {world().rank} has no training data: give it a batch.")
                self._spare_batch, iterator = batches[0], iter(batches)
                self._agree_before_eager_step()
            return stock(iterator)

        vars(model)["train_function"] = train_function

    def _agree_before_eager_step(self) -> None:
        """A traced step has made its first broadcast before it runs. An eager one has not."""
        model = self._model
        if model.run_eagerly and not self.started:
            if not model.built and type(model).train_step is keras.Model.train_step:
                model._symbolic_build(data_batch=self._spare_batch)
            tools.broadcast_variables(model.weights)
        self.started = True

    @unconverted
    def _step(self, data: Any) -> Any:
        if self._model.steps_per_execution > 1:
            self._count.assign_add(1)
        if not self.asynchronous:
            roll_call, _ = ops.collective(world(), "all_reduce", [tf.ones((), tf.int32)], "max")
            with tf.control_dependencies(roll_call):  # so that all workers wait at the same point
                data = keras.tree.map_structure(
                    lambda part: tf.identity(part) if isinstance(part, tf.Tensor) else part, data
                )
        return self._run(data, _count_examples(data), idle=False)

    def _run(self, data: Any, examples: Any, idle: bool) -> Any:
        graph = tf.compat.v1.get_default_graph()
        with batch.working_on(
            batch.Batch(examples, idle, graph=graph, asynchronous=self.asynchronous)
        ):
            return self._stock_step(data)


def _count_examples(data: Any) -> Any:
    """By the targets if there are any: an input may be something that the whole batch shares."""
    targets = data[1] if isinstance(data, tuple | list) and len(data) > 1 else None
    parts = (part for part in keras.tree.flatten([targets, data]) if part is not None)
    return keras.ops.shape(next(part for part in parts if keras.ops.ndim(part) > 0))[0]
