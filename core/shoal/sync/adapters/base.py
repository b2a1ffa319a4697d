"""What Shoal needs from an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import tensorflow as tf

from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.effects import Effects

# By the place of each variable that may have had no gradient: whether to update it.
Wanted = Mapping[int, Tensor]


class Adapter(ABC):
    entry: ClassVar[str] = "apply_gradients"  # the method that every update goes through
    window = 1  # the number of batches that the optimizer itself accumulates

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.stock = getattr(optimizer, self.entry)
        self.options: dict[str, Any] = {}  # of the call in progress

    @abstractmethod
    def parse(self, *args: Any, **kwargs: Any) -> tuple[list[Any], list[Any]]:
        """The gradients and variables in the arguments of `entry`. Keeps the rest in `options`."""

    @abstractmethod
    def build(self, variables: Sequence[Any]) -> Sequence[Any]:
        """Create the optimizer's state, and return all the variables that it trains with these."""

    @abstractmethod
    def slots(self, variables: Sequence[Any]) -> list[Any]:
        """The optimizer's state for these variables, with its counters and learning rate."""

    @abstractmethod
    def descend(
        self, gradients: list[Tensor], variables: Sequence[Any], wanted: Wanted, effects: Effects
    ) -> None: ...

    def call_stock(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        return self.stock(list(zip(gradients, variables, strict=True)), **self.options)

    def result(self, op: Any) -> Any:
        """What `entry` returns, given the op that runs the update in a session."""
        return op

    def updates(self) -> Tensor:
        return tf.convert_to_tensor(self.optimizer.iterations)

    def rates(self) -> list[Any]:
        """The learning rates that are variables, which callbacks may set."""
        return []

    @abstractmethod
    def learning_rate(self) -> Tensor:
        """The rate that the next update will use, as a float32."""

    def check_split(self, variables: Sequence[Any]) -> None:
        """Raise unless the optimizer can train these split variables."""
        raise ConfigError(f"{variables[0].name} is split, and needs an optimizer of Keras 3.")

    def unscale(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def takes_slices(self, variable: Any) -> bool:
        """Whether a sparse gradient for this variable stays sparse in the stock optimizer."""
        return True

    def takes_sums(self, variable: Any) -> bool:
        """Whether `descend` wants a gradient marked with Sums, where it cannot have the slices."""
        return False

    def limit(self, variable: Any) -> float | None:
        """To which it clips each value of a gradient, if it takes Sums."""
        return None

    # An optimizer whose window is above 1 defines these three.

    def ends_window(self) -> Tensor:
        raise NotImplementedError

    def hold(self, gradients: list[Tensor], variables: Sequence[Any]) -> None:
        """Add a batch that does not end the window."""
        raise NotImplementedError

    def take_window(self, gradients: list[Tensor]) -> list[Tensor]:
        """Empty the window, and return its mean with this last batch."""
        raise NotImplementedError


class SlotAdapter(Adapter):
    """For the optimizers that name their slots. Unwanted updates are made, and then undone."""

    def named_slots(self, variable: Any) -> list[Any]:
        optimizer = self.optimizer
        slots = [optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()]
        return [slot for slot in slots if slot is not None]

    def descend(
        self, gradients: list[Tensor], variables: Sequence[Any], wanted: Wanted, effects: Effects
    ) -> None:
        doubtful = [
            (variable, wanted[i])
            for i in wanted
            for variable in (variables[i], *self.named_slots(variables[i]))
        ]
        before = effects.run(lambda: [tools.read(variable) for variable, _ in doubtful])
        effects.run(lambda: self.call_stock(gradients, variables))
        effects.run(
            lambda: [
                variable.assign(tf.where(keep, tools.read(variable), old), read_value=False)
                for (variable, keep), old in zip(doubtful, before, strict=True)
            ]
        )


def unzip(grads_and_vars: Any) -> tuple[list[Any], list[Any]]:
    pairs = list(grads_and_vars)
    return [gradient for gradient, _ in pairs], [variable for _, variable in pairs]


@contextmanager
def only_wanted(
    methods: Sequence[tuple[Any, str]], variables: Sequence[Any], wanted: Wanted
) -> Iterator[None]:
    """Guard the methods, each an object and a name, that update one variable and its slots."""
    doubtful = {id(tools.raw(variables[i])): i for i in wanted}
    before = {i: tools.read(tools.raw(variables[i])) for i in wanted}

    def guard(update: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(gradient: Tensor, variable: Any, *args: Any) -> Any:
            place = doubtful.get(id(tools.raw(variable)))
            if place is None:
                return update(gradient, variable, *args)
            effects = Effects()
            return effects.when(
                wanted[place],
                lambda: update(gradient, variable, *args),
                lambda: variable.assign(before[place]),  # undoes the weight decay
            )

        return guarded

    with wrapping(methods if wanted else [], guard):
        yield


@contextmanager
def wrapping(
    methods: Sequence[tuple[Any, str]], wrap: Callable[[Any], Callable[..., Any]]
) -> Iterator[None]:
    previous = [vars(owner).get(name) for owner, name in methods]
    for owner, name in methods:
        vars(owner)[name] = wrap(getattr(owner, name))
    try:
        yield
    finally:
        for (owner, name), method in zip(methods, previous, strict=True):
            del vars(owner)[name]
            if method is not None:
                vars(owner)[name] = method
