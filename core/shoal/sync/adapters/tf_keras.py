"""The two generations of optimizers in the tf-keras package."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync.adapters.base import Adapter, SlotAdapter, Wanted, only_wanted, unzip
from shoal.sync.effects import Effects


class _Common(Adapter):
    def parse(self, grads_and_vars: Any, name: Any = None, **options: Any) -> Any:
        self.options = {"name": name, **options}
        return unzip(grads_and_vars)

    def result(self, op: Any) -> Any:
        return self.optimizer.iterations if op is None else op


class TfKerasAdapter(_Common):
    def build(self, variables: Sequence[Any]) -> Sequence[Any]:
        with tf.init_scope():
            self.optimizer.build(list(variables))
        # It keeps no list of its variables, so each call's new ones form a set of their own.
        unknown = [
            v for v in variables if self.optimizer._var_key(v) not in self.optimizer._index_dict
        ]
        if unknown:
            raise ConfigError(f"The optimizer was not built for the variable {unknown[0].name}.")
        return variables

    def slots(self, variables: Sequence[Any]) -> list[Any]:
        return [*self.optimizer.variables, *self.rates()]

    def rates(self) -> list[Any]:
        return [rate for rate in [self.optimizer._learning_rate] if isinstance(rate, tf.Variable)]

    def learning_rate(self) -> Tensor:
        rate = self.optimizer._learning_rate
        rate = rate(self.optimizer.iterations) if callable(rate) else rate
        return tf.cast(tf.convert_to_tensor(rate), tf.float32)

    def descend(
        self, gradients: list[Tensor], variables: Sequence[Any], wanted: Wanted, effects: Effects
    ) -> None:
        method = "_update_step_xla" if self.optimizer.jit_compile else "_update_step"
        with only_wanted([(self.optimizer, method)], variables, wanted):
            effects.run(lambda: self.call_stock(gradients, variables))


class LegacyTfKerasAdapter(_Common, SlotAdapter):
    def result(self, op: Any) -> Any:
        return super().result(op if tf.executing_eagerly() else op or tf.no_op())

    def build(self, variables: Sequence[Any]) -> Sequence[Any]:
        with tf.name_scope(self.optimizer._name), tf.init_scope():
            self.optimizer._create_all_weights(list(variables))
        return variables

    def slots(self, variables: Sequence[Any]) -> list[Any]:
        hyperparameters = [v for v in self.optimizer._hyper.values() if isinstance(v, tf.Variable)]
        slots = [slot for variable in variables for slot in self.named_slots(variable)]
        return [self.optimizer.iterations, *hyperparameters, *slots]

    def rates(self) -> list[Any]:
        rate = self.optimizer._hyper.get("learning_rate")
        return [rate] if isinstance(rate, tf.Variable) else []

    def learning_rate(self) -> Tensor:
        return tf.convert_to_tensor(self.optimizer._decayed_lr(tf.float32))
