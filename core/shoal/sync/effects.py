"""Keeps an update's side effects in program order, which a session does not do by itself."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from shoal import ops
from shoal.ops import Tensor

T = TypeVar("T")
Action = Callable[[], object]
Values = Callable[[], Sequence[Tensor]]


def in_session() -> bool:
    return not tf.compat.v1.executing_eagerly_outside_functions()


class Effects:
    def __init__(self) -> None:
        self._last: list[Any] = []

    def begin(self, inputs: list[Tensor]) -> None:
        """Start a chain that follows `inputs`."""
        self._last = inputs if in_session() else []
        self._mark()

    def end(self) -> Any:
        """In a session, the op that runs the chain."""
        self._mark()
        last, self._last = self._last, []
        return last[0] if last else None

    def run(self, effect: Callable[[], T]) -> T:
        """`effect` returns the tensors and ops that later effects must follow."""
        if not in_session():
            return effect()
        with tf.control_dependencies(self._last):
            result = effect()
            self._last = [tf.group([part for part in tf.nest.flatten(result) if part is not None])]
        return result

    def when(self, condition: Tensor, then: Action, otherwise: Action | None = None) -> None:
        def branch(action: Action | None) -> Values:
            def run() -> list[Tensor]:
                if action is not None:
                    action()
                return []

            return run

        self.choose(condition, branch(then), branch(otherwise))

    def choose(self, condition: Tensor, then: Values, otherwise: Values) -> list[Tensor]:
        def branch(action: Values) -> Values:
            def run() -> list[Tensor]:
                self._last = []
                return [*action(), self.run(lambda: tf.constant(True))]

            return run

        # The copy of the condition is what makes the branches wait for the earlier effects.
        condition = self.run(lambda: tf.identity(condition))
        *values, done = tf.cond(condition, branch(then), branch(otherwise))
        self._last = [done] if in_session() else []
        return list(values)

    def loop(
        self, condition: Callable[..., Tensor], body: Callable[..., list[Tensor]], first: list[Any]
    ) -> list[Tensor]:
        """`tf.while_loop`. The first value is a counter, on which every round depends."""

        def run(counter: Tensor, *values: Tensor) -> list[Tensor]:
            self._last = [counter] if in_session() else []
            counter, *results = body(counter, *values)
            return [self.run(lambda: tf.identity(counter)), *results]

        counter = self.run(lambda: tf.identity(first[0]))
        results = tf.while_loop(condition, run, [counter, *first[1:]], parallel_iterations=1)
        self._last = [results[0]] if in_session() else []
        return list(results)

    def _mark(self) -> None:
        if in_session():
            self.run(ops.marker)
