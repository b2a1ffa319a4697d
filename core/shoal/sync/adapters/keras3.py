"""Keras 3 optimizers."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import keras
import tensorflow as tf

from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync import variables as tools
from shoal.sync.adapters import fusing, row_sums
from shoal.sync.adapters.base import Adapter, Wanted, only_wanted
from shoal.sync.effects import Effects, in_session
from shoal.sync.splits import split_of


class Keras3Adapter(Adapter):
    entry = "apply"  # before clipping, decay and accumulation; apply_gradients only calls it

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self.window = optimizer.gradient_accumulation_steps or 1

    def parse(self, grads: Any, trainable_variables: Any = None) -> tuple[list[Any], list[Any]]:
        if trainable_variables is None:
            if not self.optimizer.built:
                raise ConfigError("Pass the variables to apply(), or build the optimizer first.")
            trainable_variables = self.optimizer._trainable_variables
        return list(grads), list(trainable_variables)

    def call_stock(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        return self.stock(list(gradients), list(variables))

    def build(self, variables: Sequence[Any]) -> Sequence[Any]:
        optimizer = self.optimizer
        if not optimizer.built:
            # Outside any trace: some optimizers would leave initialising their state to its graph,
            # which runs after the first broadcast.
            with tf.init_scope():
                ready = in_session() or all(tools.raw(v).is_initialized() for v in variables)
            with (
                tf.init_scope() if ready else nullcontext(),
                keras.name_scope(optimizer.name, caller=optimizer),
            ):
                optimizer.build(list(variables))
            optimizer.built = True
        optimizer._check_variables_are_known(variables)
        return list(optimizer._trainable_variables)

    def slots(self, variables: Sequence[Any]) -> list[Any]:
        return list(self.optimizer.variables)

    def rates(self) -> list[Any]:
        rates = [part._learning_rate for part in self._parts]
        return [rate for rate in rates if isinstance(rate, keras.Variable)]

    def learning_rate(self) -> Tensor:
        return tf.cast(tf.convert_to_tensor(self._parts[0].learning_rate), tf.float32)

    def check_split(self, variables: Sequence[Any]) -> None:
        if any(split.group is not mesh().model for split in filter(None, map(split_of, variables))):
            raise ConfigError(f"The model was split before {mesh()} was set: build it again.")

    def unscale(self, gradients: list[Tensor]) -> list[Tensor]:
        return _times(gradients, 1 / self._scale)

    def descend(
        self, gradients: list[Tensor], variables: Sequence[Any], wanted: Wanted, effects: Effects
    ) -> None:
        # The stock method divides by the loss scale, and by the window, which take_window emptied.
        gradients = _times(gradients, self._scale * self.window)
        summed = any(sparse.mark_of(gradient) is not None for gradient in gradients)
        with (
            fusing.fused(self._parts, [variables[i] for i in wanted]),
            only_wanted([(part, "update_step") for part in self._parts], variables, wanted),
            row_sums.understood_by(self._parts) if summed else nullcontext(),
        ):
            self.call_stock(gradients, variables)

    def takes_slices(self, variable: Any) -> bool:
        # Its own accumulation is dense, and it cannot divide slices by a static loss scale.
        return not any(
            o.gradient_accumulation_steps or o.loss_scale_factor is not None
            for o in (self.optimizer, self._part(variable))
        )

    def takes_sums(self, variable: Any) -> bool:
        return row_sums.are_needed(self._part(variable))

    def limit(self, variable: Any) -> float | None:
        return self._part(variable).clipvalue or None

    def ends_window(self) -> Tensor:
        return tf.equal((self.optimizer._iterations + 1) % self.window, 0)

    def hold(self, gradients: list[Tensor], variables: Sequence[Any]) -> None:
        self.call_stock(_times(gradients, self._scale), variables)

    def take_window(self, gradients: list[Tensor]) -> list[Tensor]:
        sums = list(map(tools.raw, self.optimizer._accumulated_gradients))
        means = [(g + total) / self.window for g, total in zip(gradients, sums, strict=True)]
        tools.assign(sums, [tf.zeros(total.shape, total.dtype) for total in sums])
        return means

    def _part(self, variable: Any) -> Any:
        places = getattr(self.optimizer, "_var_to_optimizer_idx", {})
        return self._parts[places.get(self.optimizer._var_key(variable), 0)]

    @property
    def _parts(self) -> list[Any]:
        """The optimizers of a MultiOptimizer, or else this one."""
        return list(getattr(self.optimizer, "_inner_optimizers", [self.optimizer]))

    @property
    def _scale(self) -> float:
        return float(self.optimizer.loss_scale_factor or 1)


def _times(tensors: list[Tensor], factor: float) -> list[Tensor]:
    return tensors if factor == 1 else [tensor * factor for tensor in tensors]
