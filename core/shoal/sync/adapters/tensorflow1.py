"""The optimizers of tf.compat.v1.train."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal.autograph import unconverted
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.adapters.base import SlotAdapter, unzip


class TensorFlow1Adapter(SlotAdapter):
    """They cannot take Keras 3 variables, so they get the tf.Variable inside each."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        stock = optimizer.compute_gradients

        @unconverted
        def compute_gradients(loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
            if var_list is not None:
                var_list = [tools.raw(variable) for variable in tf.nest.flatten(var_list)]
            return stock(loss, var_list, *args, **kwargs)

        vars(optimizer)["compute_gradients"] = compute_gradients

    def parse(
        self, grads_and_vars: Any, global_step: Any = None, name: Any = None, **options: Any
    ) -> tuple[list[Any], list[Any]]:
        step = None if global_step is None else tools.raw(global_step)
        self.options = {"global_step": step, "name": name, **options}
        gradients, variables = unzip(grads_and_vars)
        return gradients, list(map(tools.raw, variables))

    def build(self, variables: Sequence[Any]) -> Sequence[Any]:
        with tf.init_scope():
            self.optimizer._create_slots(list(variables))
        return variables

    def slots(self, variables: Sequence[Any]) -> list[Any]:
        with tf.init_scope():
            shared = sorted(self.optimizer._non_slot_variables(), key=lambda v: v.name)
        slots = [slot for variable in variables for slot in self.named_slots(variable)]
        step = self.options["global_step"]
        return [*shared, *slots, *([] if step is None else [step])]

    def learning_rate(self) -> Tensor:
        """The base class has no rate, so one of another name counts as constant."""
        rate = getattr(self.optimizer, "_lr", getattr(self.optimizer, "_learning_rate", 1.0))
        return tf.cast(tf.convert_to_tensor(rate() if callable(rate) else rate), tf.float32)

    def updates(self) -> Tensor:
        step = self.options["global_step"]
        return tf.constant(0) if step is None else tools.read(step)
