"""Puts an algorithm inside an optimizer."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from shoal.autograph import unconverted
from shoal.comm.bypass import Bypass
from shoal.errors import ConfigError
from shoal.sync import bypassing
from shoal.sync import variables as tools
from shoal.sync.adapters import adapt
from shoal.sync.algorithm import Algorithm
from shoal.sync.effects import in_session
from shoal.sync.noise import NoiseSettings
from shoal.sync.replica import Replica


class Synchronizer:
    """Replaces one method on the optimizer itself.

    Its class and variables stay the stock ones, so what it saves opens without Shoal.
    """

    def __init__(
        self, optimizer: Any, algorithm: Algorithm, accumulate: int, settings: object
    ) -> None:
        """`settings` are the arguments that distribute was given."""
        if hasattr(algorithm, "worker"):
            raise ConfigError(f"This {type(algorithm).__name__} is already in use: create another.")
        self.settings = settings
        self.adapter = adapt(optimizer)
        if accumulate > 1 and self.adapter.window > 1:
            raise ConfigError("Use accumulate= or Keras's gradient_accumulation_steps, not both.")
        self.algorithm, self.accumulate = algorithm, accumulate
        self.companions: Callable[[], Iterable[Any]] = list
        self.noise: NoiseSettings | None = None
        self.policies: Any = None  # what shoal.adapt returned
        self.awaiting_policies: Any = None  # their state, if it was restored before that
        self._window: Any = accumulate  # a variable, if it may change
        self.bypass: Bypass | None = None  # of the first replica
        self._spare = copy.deepcopy(algorithm)
        self.replicas: list[Replica] = []
        # What is to be done to a replica, by its number, as soon as it exists.
        self.awaiting: dict[int, Callable[[Replica], None]] = {}
        # Not by setattr: Keras would track it, and try to save what it refers to.
        vars(optimizer)[self.adapter.entry] = self.apply

    def __deepcopy__(self, memo: dict[int, Any]) -> "Synchronizer":
        """A copy of the optimizer is distributed in the same way, and starts afresh."""
        optimizer = copy.deepcopy(self.adapter.optimizer, memo)
        twin = Synchronizer(optimizer, copy.deepcopy(self._spare), self.accumulate, self.settings)
        twin.bypass = self.bypass and self.bypass.another()
        return twin

    @staticmethod
    def of(optimizer: Any) -> "Synchronizer | None":
        for entry in ("apply", "apply_gradients"):
            owner = getattr(getattr(optimizer, entry, None), "__self__", None)
            if isinstance(owner, Synchronizer):
                return owner
        return None

    @unconverted
    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if tf.distribute.has_strategy():
            raise ConfigError("Shoal cannot run inside a tf.distribute strategy: remove its scope.")
        gradients, variables = self.adapter.parse(*args, **kwargs)
        if all(gradient is None for gradient in gradients):
            return self.adapter.call_stock(gradients, variables)  # for its usual complaint
        return self.adapter.result(self.replica(variables).apply(gradients, variables))

    def measure_gradients(self, settings: NoiseSettings) -> None:
        if settings.extra_mean and self.algorithm.asynchronous:
            raise ConfigError("extra_mean would make an asynchronous algorithm wait: leave it out.")
        if self.bypass is not None:
            bypassing.check(self.algorithm, self.adapter, settings)
        if self.noise is not None and settings != self.noise:
            raise ConfigError(
                "This optimizer already measures its gradients, with other settings. Read them "
                "through shoal.measure(target, gradients_every=None)."
            )
        if self.replicas and self.noise is None:
            raise ConfigError(
                "Call shoal.measure before the first step and before restoring state, or with "
                "gradients_every=None: a step that is already traced cannot measure its gradients."
            )
        self.noise = settings

    def adopt_policies(self, policies: Any) -> None:
        if self.policies is not None:
            raise ConfigError("This optimizer already has policies: give shoal.adapt all at once.")
        self.policies = policies
        if self.awaiting_policies is not None:
            policies.restore(self.awaiting_policies)

    def allow_accumulation(self) -> None:
        """Let `set_accumulate` change the batches in an update, with no new trace."""
        if isinstance(self._window, tf.Variable):
            return
        if self.adapter.window > 1 or in_session():
            raise ConfigError(
                "A policy cannot change the accumulation in a session, nor beside Keras's "
                "gradient_accumulation_steps."
            )
        if self.replicas:
            raise ConfigError(
                "A policy changes the accumulation, so call shoal.adapt before the first step and "
                "before restoring a checkpoint."
            )
        self._window = tools.create((), tf.int64, "accumulate")
        self._window.assign(self.accumulate)

    def set_accumulate(self, batches: int) -> None:
        if not isinstance(self._window, tf.Variable):
            raise ConfigError(
                "A policy that changes the accumulation must call "
                "self.training.allow_accumulation() in its start()."
            )
        self._window.assign(batches)

    @property
    def is_traced(self) -> bool:
        return any(replica.is_traced for replica in self.replicas)

    def bypass_stragglers(self, bypass: Bypass) -> None:
        bypassing.check(self.algorithm, self.adapter, self.noise)
        if self.is_traced:
            raise ConfigError(
                "Ask for the bypass before the first step: one that is already traced waits for "
                "every worker."
            )
        self.bypass = bypass
        for number, replica in enumerate(self.replicas):
            replica.bypass = bypass.another() if number else bypass

    def flush(self) -> Any:
        return tf.group([op for replica in self.replicas if (op := replica.flush()) is not None])

    def replica(self, variables: list[Any]) -> Replica:
        """Older optimizers may train several sets of variables, each with its own algorithm."""
        for replica in self.replicas:
            if replica.covers(variables):
                return replica
        trained = self.adapter.build(variables)
        algorithm = copy.deepcopy(self._spare) if self.replicas else self.algorithm
        replica = Replica(self.adapter, trained, algorithm, self._window, self.companions)
        replica.worker.adopt(algorithm, self.adapter.learning_rate, self.noise)
        if self.bypass is not None:
            replica.bypass = self.bypass.another() if self.replicas else self.bypass
        if action := self.awaiting.pop(len(self.replicas), None):
            with tf.init_scope():
                action(replica)
        self.replicas.append(replica)
        return replica
