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
    """Weights each step by its examples, and runs the steps of a worker without data.

    Such a worker repeats an old batch at weight 0, so that it joins every collective of the step.
    Where one call of the train function makes several steps, each starts with a roll call, which a
    worker with data answers with 1.
    """

    def __init__(self, model: Any, prepare: Callable[[], None]) -> None:
        """`prepare` runs before each call of the model's train function."""
        self._model, self.prepare = model, prepare
        self.asynchronous = self.bypasses = False
        self.started = False
        self._stock_step = model.train_step
        self._stock_make = model.make_train_function
        self._count = tools.create((), tf.int64, "steps")
        self._spare_batch: Any = None
        self._idle_function: Callable[[Any], Any] | None = None
        # Not by setattr: Keras would track them.
        vars(model).update(train_step=self._step, make_train_function=self._make_train_function)

    @property
    def calls_roll(self) -> bool:
        return not (self.asynchronous or self.bypasses) and self._model.steps_per_execution > 1

    def require_a_batch(self) -> None:
        """For a worker that has none left."""
        if self._spare_batch is None:
            raise ConfigError(f"Rank {world().rank} has no training data: give it a batch.")

    def keep_company(self) -> None:
        """Join one call of the train function that other workers make."""
        self.prepare()
        if self.calls_roll:
            self._fill(self._model.steps_per_execution)
        else:
            self._idle_step()

    def _fill(self, steps: int) -> None:
        for _ in range(steps):
            if not all_reduce(np.zeros((), np.int32), "max"):
                return
            self._idle_step()

    def _idle_step(self) -> None:
        if self._idle_function is None:
            self._idle_function = self._model._make_function(
                functools.partial(self._run, examples=0, idle=True)
            )
        with metrics.preserved(self._model):
            self._idle_function(iter([self._spare_batch]))

    def _make_train_function(self, force: bool = False) -> None:
        model = self._model
        if model.train_function is not None and not force:
            return
        self._stock_make(force=True)
        stock = model.train_function
        self._idle_function = self._spare_batch = None

        def train_function(iterator: Iterator[Any] | None) -> Any:
            """In a fit, None stands for the end of this worker's data."""
            if iterator is None:
                raise StopIteration
            self.prepare()
            in_fit = isinstance(iterator, tf.data.Iterator)
            if self._spare_batch is None:
                batches = list(itertools.islice(iterator, model.steps_per_execution))
                self._spare_batch, iterator = next(iter(batches), None), iter(batches)
                self.require_a_batch()
                self._agree_before_eager_step()
            if in_fit and self.calls_roll:
                return self._filled(lambda: stock(iterator))
            return stock(iterator)

        vars(model)["train_function"] = train_function

    def _filled(self, execute: Callable[[], Any]) -> Any:
        """Keep company for the rest of a call in which the data ends, which Keras does not tell."""
        self._count.assign(0, read_value=False)
        try:
            logs = execute()
        except StopIteration:
            self._fill(self._model.steps_per_execution)
            raise
        self._fill(self._model.steps_per_execution - int(self._count))
        return logs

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
        if self.calls_roll:
            self._count.assign_add(1)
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
