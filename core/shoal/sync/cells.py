"""The variables behind an algorithm's declared state."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.errors import PluginError
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.algorithm import Algorithm
from shoal.sync.effects import Effects
from shoal.sync.state import State, declared
from shoal.sync.variables import Variable


class Cell:
    """One declaration's values in one algorithm."""

    def __init__(self, state: State, algorithm: Algorithm, path: str, effects: Effects) -> None:
        self.state = state
        self._algorithm, self._path, self._effects = algorithm, path, effects
        self._scalar = not (state.initial is None or callable(state.initial))
        self._variables = [tools.create(v.shape, v.dtype, "state") for v in self._initial()]

    def named(self) -> dict[str, Variable]:
        name = f"{self.state.mark}/{self._path}"
        if self._scalar:
            return {name: self._variables[0]}
        return {f"{name}/{i}": variable for i, variable in enumerate(self._variables)}

    def read(self) -> Any:
        values = _Contents(self._effects.run(lambda: list(map(tools.read, self._variables))))
        values.cell = self
        return values[0] if self._scalar else values

    def write(self, value: Any) -> None:
        self._assign([ops.number(value)] if self._scalar else list(value))

    def write_part(self, place: int | slice, value: Any) -> None:
        variables, values = tf.nest.flatten(self._variables[place]), tf.nest.flatten(value)
        self._effects.run(lambda: tools.assign(variables, values))

    def clear(self) -> None:
        self._assign(self._initial())

    def _initial(self) -> list[Tensor]:
        initial = self.state.initial
        if initial is None:
            return self._algorithm.worker.zeros()
        if callable(initial):
            return list(map(tf.convert_to_tensor, initial(self._algorithm)))
        return [ops.number(initial)]

    def _assign(self, values: list[Tensor]) -> None:
        if len(values) != len(self._variables):
            raise PluginError(
                f"{self._path} holds {len(self._variables)} tensors, and was given {len(values)}"
            )
        self._effects.run(lambda: tools.assign(self._variables, values))


class _Contents(tools.Held):
    """Assigning an item changes the state, as it would change a plain attribute's list."""

    cell: Cell  # not set by the constructor, which tf.nest calls with the items alone

    def __setitem__(self, place: Any, value: Any) -> None:
        super().__setitem__(place, value)
        self.cell.write_part(place, self[place])


def create_cells(root: Algorithm, effects: Effects) -> list[Cell]:
    """Give an algorithm, and those that it is made of, their state."""
    cells = []
    for prefix, algorithm in _parts(root, "", set()):
        for state in declared(type(algorithm)):
            cell = vars(algorithm)[state.name] = Cell(
                state, algorithm, prefix + state.name, effects
            )
            cells.append(cell)
    return cells


def _parts(value: object, prefix: str, seen: set[int]) -> Iterator[tuple[str, Algorithm]]:
    """The attached algorithms in `value`, each with the path of attributes that leads to it."""
    if id(value) in seen:
        return
    children: Any = ()
    if isinstance(value, Algorithm) and hasattr(value, "worker"):
        yield prefix, value
        children = list(vars(value).items())
    elif isinstance(value, dict):
        children = value.items()
    elif isinstance(value, list | tuple):
        children = enumerate(value)
    seen.add(id(value))
    for name, child in children:
        yield from _parts(child, f"{prefix}{name}.", seen)
