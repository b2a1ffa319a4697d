from typing import Annotated

import keras
from pydantic import Field, PositiveInt

import shoal
from shoal.parallel import ColumnParallelDense, RowParallelDense


class ParallelMLP(shoal.Model):
    """A perceptron whose hidden layers are split between the `mesh.model` workers of one replica.

    Layers come in pairs, as in Megatron-LM (Shoeybi et al., 2019): the first of a pair gives each
    worker a block of its `units`, and the second adds up what the blocks contribute.
    """

    def __init__(
        self,
        units: PositiveInt = 512,
        pairs: PositiveInt = 1,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0,
    ) -> None:
        self.units, self.pairs, self.dropout = units, pairs, dropout

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        model = keras.Sequential([keras.Input(input_shape), keras.layers.Flatten()])
        for units, activation in [(self.units, "relu")] * (self.pairs - 1) + [(classes, None)]:
            model.add(ColumnParallelDense(self.units, "relu", split_output=True))
            model.add(keras.layers.Dropout(self.dropout))
            model.add(RowParallelDense(units, activation, split_input=True))
        return model
