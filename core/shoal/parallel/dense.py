"""Dense layers that keep one block of their kernel on each rank of the model axis."""

from typing import Any

import keras

from shoal.comm.group import Group
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.parallel import crossings, patches, wiring
from shoal.sync import splits

_SUMS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


class _ParallelDense(keras.layers.Dense):  # type: ignore[misc]
    """To Keras's saving and cloning it is a Dense layer, so what is saved opens without Shoal."""

    def __init__(self, units: int, activation: Any = None, **options: Any) -> None:
        super().__init__(units, activation, **options)
        self._group = mesh().model
        if self._group.size > 1:
            for option in (
                "kernel_constraint",
                "bias_constraint",
                "lora_rank",
                "quantization_mode",
            ):
                if getattr(self, option):
                    raise ConfigError(f"{self.name} is split, and cannot have a {option}.")
            patches.install()

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return keras.layers.Dense if type(self).__module__ == __name__ else type(self)

    def save_own_variables(self, store: Any) -> None:
        if self._group.size == 1:
            return super().save_own_variables(store)  # type: ignore[no-any-return]
        for place, variable in enumerate(self.weights):
            store[str(place)] = splits.to_save(variable)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(patches.blocks_of(store, self.weights))

    def _create(self, shape: tuple[int, int], kernel_axis: int, bias_axis: int | None) -> None:
        """`shape` is the whole kernel's."""
        self._kernel = self._add("kernel", shape, kernel_axis)
        self.bias = self._add("bias", shape[1:], bias_axis) if self.use_bias else None

    def _add(self, name: str, shape: tuple[int, ...], axis: int | None) -> Any:
        initializer = getattr(self, f"{name}_initializer")
        regularizer, size = getattr(self, f"{name}_regularizer"), self._group.size
        if axis is None:
            return self.add_weight(shape, initializer, name=name, regularizer=regularizer)
        if shape[axis] % size:
            what = "inputs" if (name, axis) == ("kernel", 0) else "units"
            raise ConfigError(
                f"{self.name} cannot share {shape[axis]} {what} equally "
                f"between the {size} workers of the model axis. Make them a multiple of {size}."
            )
        if regularizer is not None and type(regularizer) not in _SUMS:
            raise ConfigError(
                f"The {name} of {self.name} is split: regularize it by L1, L2 or L1L2."
            )

        def block(_: Any, dtype: Any) -> Tensor:  # of the whole, so that its fans are the layer's
            return keras.ops.split(initializer(shape, dtype=dtype), size, axis)[self._group.rank]

        variable = self.add_weight(
            tuple(length // size if i == axis else length for i, length in enumerate(shape)),
            block,
            name=name,
            regularizer=regularizer and _WholePenalty(regularizer, self._group),
        )
        splits.mark(variable, splits.Split(axis, self._group))
        return variable

    def _finish(self, x: Tensor) -> Tensor:
        return x if self.bias is None else keras.ops.add(x, self.bias)


class ColumnParallelDense(_ParallelDense):
    """`Dense`, with each rank of the model axis computing one block of the units.

    With `split_output` a rank returns only its block, which must reach a `RowParallelDense` with
    `split_input`. The pair then communicates once in each direction.
    """

    def __init__(
        self, units: int, activation: Any = None, *, split_output: bool = False, **options: Any
    ) -> None:
        super().__init__(units, activation, **options)
        self.split_output = split_output
        if split_output and self._group.size > 1:
            wiring.check_blockwise(self)

    def build(self, input_shape: Any) -> None:
        if self._group.size == 1:
            return super().build(input_shape)  # type: ignore[no-any-return]
        self._create((input_shape[-1], self.units), 1, 0)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1], self.units // (self._group.size if self.split_output else 1))

    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        if self._group.size == 1:
            return super().call(inputs)
        if self.split_output:
            wiring.follow_output(self)
        x = self._finish(keras.ops.matmul(crossings.fan_out(inputs, self._group), self.kernel))
        return self.activation(x if self.split_output else crossings.join(x, self._group))


class RowParallelDense(_ParallelDense):
    """`Dense`, with each rank of the model axis multiplying one block of the inputs.

    With `split_input` a rank is given only that block, by a `ColumnParallelDense`.
    """

    def __init__(
        self, units: int, activation: Any = None, *, split_input: bool = False, **options: Any
    ) -> None:
        super().__init__(units, activation, **options)
        self.split_input = split_input

    def build(self, input_shape: Any) -> None:
        if self._group.size == 1:
            return super().build(input_shape)  # type: ignore[no-any-return]
        self._create((self._whole(input_shape)[-1], self.units), 0, None)
        self.input_spec = keras.InputSpec(min_ndim=2, axes={-1: input_shape[-1]})

    def get_build_config(self) -> Any:
        config = super().get_build_config()
        return config and {"input_shape": self._whole(config["input_shape"])}

    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        if self._group.size == 1:
            return super().call(inputs)
        if self.split_input:
            wiring.follow_input(self)
        block = inputs if self.split_input else crossings.cut(inputs, self._group)
        total = crossings.add_up(keras.ops.matmul(block, self.kernel), self._group)
        return self.activation(self._finish(total))

    def _whole(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[:-1], input_shape[-1] * (self._group.size if self.split_input else 1))


class _WholePenalty(keras.regularizers.Regularizer):  # type: ignore[misc]
    """A penalty that is a sum over elements, added up over all the blocks."""

    def __init__(self, penalty: Any, group: Group) -> None:
        self._penalty, self._group = penalty, group

    def __call__(self, block: Any) -> Tensor:
        return crossings.add_up(self._penalty(block), self._group)
