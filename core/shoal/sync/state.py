"""How an algorithm declares what it remembers between updates. It needs no TensorFlow."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, get_args

from shoal.errors import PluginError

Initial: TypeAlias = float | Callable[[Any], list[Any]] | None
Merge: TypeAlias = Literal["sum", "mean", "drop"]


class State:
    """A class attribute of an algorithm, which instances read and assign like `worker.weights`.

    It starts as a list of zeros, one for each weight. A number as `initial` makes it a float64
    scalar. A function, which is given the algorithm, makes it the list of tensors that it returns.
    Set whatever depends on the weights' values in `start`.
    """

    mark: str

    def __init__(self, initial: Initial = None) -> None:
        self.initial = initial

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, algorithm: object, owner: type | None = None) -> Any:
        return self if algorithm is None else self._cell(algorithm).read()

    def __set__(self, algorithm: object, value: Any) -> None:
        self._cell(algorithm).write(value)

    def _cell(self, algorithm: object) -> Any:
        if self.name not in vars(algorithm):
            raise PluginError(
                f"{type(algorithm).__name__}.{self.name} is declared state, which exists from "
                "start() on, in an algorithm that is distributed or is an attribute of one."
            )
        return vars(algorithm)[self.name]


class Replicated(State):
    """State that the algorithm keeps bit-identical on all workers."""

    mark = "replicated"


class PerWorker(State):
    """State that differs between workers.

    `merge` says what becomes of it when its worker leaves: it is added to a remaining worker's
    ("sum"), blended into theirs so that the mean over workers stays ("mean"), or forgotten
    ("drop"). A worker that joins gets the mean for "mean", and otherwise starts afresh.
    """

    mark = "per_worker"

    def __init__(self, merge: Merge, initial: Initial = None) -> None:
        if merge not in get_args(Merge):
            raise PluginError(f"merge is one of {', '.join(get_args(Merge))}, not {merge!r}.")
        super().__init__(initial)
        self.merge = merge


def declared(owner: type) -> Iterator[State]:
    """The state that a class and its bases declare, by name."""
    attributes = (getattr(owner, name, None) for name in dir(owner))
    return (attribute for attribute in attributes if isinstance(attribute, State))
