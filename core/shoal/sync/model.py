"""Makes a compiled Keras model train, evaluate and save as one model on many workers."""

import functools
import inspect
from collections.abc import Callable, Iterator, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from shoal import environment
from shoal.comm.collectives import all_gather, broadcast
from shoal.comm.mesh import mesh
from shoal.errors import CollectiveError, ConfigError
from shoal.sync import callbacks, loss_scaling, metrics, model_axis, splits
from shoal.sync import variables as tools
from shoal.sync.consensus import Consensus
from shoal.sync.driver import DrivenWorker
from shoal.sync.optimizer import Synchronizer
from shoal.sync.pacing import BypassPacer, Pacer
from shoal.sync.saving import save_atomically
from shoal.sync.steps import Steps

_alone = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def optimizers_of(model: Any) -> list[Any]:
    """The compiled optimizer, and any other that the model holds for a custom train_step."""
    found = {}
    for name, value in vars(model).items():
        if not name.startswith("_self_"):  # TensorFlow's tracking, which remembers replaced ones
            value = value.values() if isinstance(value, dict) else value
            for part in value if isinstance(value, list | tuple | ValuesView) else [value]:
                if isinstance(part, keras.Optimizer):
                    found[id(loss_scaling.innermost(part))] = part
    return list(found.values())


class DistributedModel:
    """The model keeps its class and its variables, so what it saves opens without Shoal.

    Whenever it is not in the middle of training, the model is settled: it holds the workers'
    average, while each worker's own replica waits for the next step.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        model_axis.share_batches(model)
        self.steps = Steps(model, self._resume)
        self.pacer = Pacer(model, self.steps)
        self._consensus: Consensus | None = None
        self.policies: Any = None  # what shoal.adapt returned
        self._trained = False
        self._assigned = False  # the user has set this rank's weights since its last step
        vars(model)["_shoal"] = self
        _install()

    @staticmethod
    def of(model: Any) -> "DistributedModel | None":
        return getattr(model, "_shoal", None)

    def synchronizers(self) -> list[Synchronizer]:
        found = [Synchronizer.of(loss_scaling.innermost(o)) for o in optimizers_of(self.model)]
        if None in found:
            raise ConfigError(
                "The model has an optimizer that is not distributed, as happens when it is "
                "compiled again. Call shoal.distribute(model) after compile."
            )
        return [synchronizer for synchronizer in found if synchronizer]

    def reset(self) -> None:
        """Follow a change of optimizers."""
        self.steps.asynchronous = all(s.algorithm.asynchronous for s in self.synchronizers())
        if self.steps.asynchronous and self._has_synchronized_layers():
            raise ConfigError(
                "A synchronised batch norm makes every step wait, which an asynchronous algorithm "
                "does not. Drop synchronized=True, or choose another algorithm."
            )
        self.model.train_function = None
        if self._trained and self._consensus is None:  # a new optimizer starts from the average
            self._adopt_assignment()
            Consensus(self.model.weights)
        self._consensus, self._trained = None, False

    def check_bypass(self) -> None:
        if len(self.synchronizers()) > 1:
            raise ConfigError(
                "A model with several optimizers cannot bypass stragglers. Train it in a loop of "
                "your own, and give each optimizer to shoal.bypass_stragglers."
            )
        if self._has_synchronized_layers():
            raise ConfigError(
                "A synchronised batch norm makes every step wait for stragglers. Drop "
                "synchronized=True, or leave the bypass out."
            )

    def resume_own(self) -> None:
        """Take the weights as this worker's own replica, which has just been restored."""
        self._consensus, self._trained, self._assigned = None, True, False
        self.steps.started = True

    def flush(self) -> None:
        for synchronizer in self.synchronizers():
            synchronizer.flush()

    def settle(self) -> None:
        """A collective: make the model the same on all ranks."""
        if self._consensus is not None:
            self._consensus.adopt_changes()
        elif self._trained:
            self._adopt_assignment()
            optimizers = optimizers_of(self.model)
            inner = map(loss_scaling.innermost, optimizers)
            emas = [
                v
                for o in inner
                for v in getattr(o, "_model_variables_moving_average", [])
                if v is not None
            ]
            state = [variable for optimizer in optimizers for variable in optimizer.variables]
            self._consensus = Consensus([*self.model.weights, *emas], watched=state)
        else:  # as its first step would
            tools.broadcast_variables(self.model.weights)
            splits.join(self.model.variables + self.model.optimizer.variables)

    def fit(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_training()
        model_axis.check_fit(self.model, call.arguments)
        if self.steps.bypasses:
            self.pacer = BypassPacer(self.model, self.steps, self.synchronizers()[0])
        elif isinstance(self.pacer, BypassPacer):
            self.pacer = Pacer(self.model, self.steps)
        _arrange(call, callbacks.Opening(self), callbacks.Closing(self))
        with self.pacer.pacing():
            return stock(*call.args, **call.kwargs)

    def evaluate(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_alone()
        # fit's own validation is merged at the end of the epoch, where ranks without any join in.
        if _alone.get() or call.kwargs.get("_use_cached_eval_dataset"):
            return stock(*call.args, **call.kwargs)
        model_axis.check_examples(call.arguments)
        self._settle_to_evaluate()
        merger = callbacks.MergeTestLogs()
        _arrange(call, merger)
        result = stock(*call.args, **call.kwargs)
        return self._in_form(merger.logs, isinstance(result, dict))

    def train_on_batch(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_training()
        if self.steps.asynchronous or self.steps.bypasses:
            return stock(*call.args, **call.kwargs)
        return self._with_merged_logs(call, stock)

    def test_on_batch(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_alone()
        if _alone.get():
            return stock(*call.args, **call.kwargs)
        self._settle_to_evaluate()
        return self._with_merged_logs(call, stock)

    def assign(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        result = stock(*call.args, **call.kwargs)
        self._assigned = True
        return result

    def _adopt_assignment(self) -> None:
        """A collective: keep state such as a central model from replacing weights just assigned."""
        workers = DrivenWorker.training(tools.distinct(self.model.weights))
        if workers and (assigned := all_gather(self._assigned, group=mesh().trainers)).any():
            tools.broadcast_variables(self.model.weights, int(assigned.argmax()))
            for worker in workers:
                worker.restart()
        self._assigned = False

    def _settle_to_evaluate(self) -> None:
        try:
            self.settle()
        except (CollectiveError, tf.errors.OpError) as error:
            error.add_note("Evaluate on all ranks, or on one rank inside `with shoal.alone():`.")
            raise

    def _check_alone(self) -> None:
        if _alone.get() and mesh().model.size > 1:
            raise ConfigError("A split model cannot evaluate alone: evaluate it on all ranks.")

    def _check_training(self) -> None:
        if _alone.get():
            raise ConfigError("A distributed model cannot train inside shoal.alone().")
        self.policies = self.synchronizers()[0].policies
        self.steps.bypasses = any(s.bypass is not None for s in self.synchronizers())
        if self.steps.bypasses:
            self.check_bypass()

    def _has_synchronized_layers(self) -> bool:
        return any(getattr(layer, "synchronized", False) for layer in self.model._flatten_layers())

    def _resume(self) -> None:
        self._trained, self._assigned = True, False
        if self._consensus is not None:
            self._consensus.adopt_changes()
            self._consensus.restore()
            self._consensus = None
        if self.policies is not None:
            updates = int(self.policies.synchronizers[0].adapter.updates())
            # Before the first step, ranks may have loaded different counts.
            self.policies.look(updates if self.steps.started else int(broadcast(updates)))

    def _with_merged_logs(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        as_dict, call.arguments["return_dict"] = call.arguments.get("return_dict", False), True
        logs = stock(*call.args, **call.kwargs)
        return self._in_form(logs | metrics.Results(self.model).merge(logs), as_dict)

    def _in_form(self, logs: dict[str, Any], as_dict: bool) -> Any:
        return logs if as_dict else self.model._flatten_metrics_in_order(logs)


def _inherited(name: str) -> Callable[..., Any]:
    """Looked up in each call, because the split layers may patch a base class later."""

    @functools.wraps(getattr(keras.Model, name))
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(keras.Model, model), name)(*args, **kwargs)

    return method


@functools.cache
def _install() -> None:
    """Hook the base class, so that a subclass's own `fit` reaches Shoal through `super()`."""

    def hook(name: str, replacement: Callable[..., Any]) -> None:
        stock = vars(keras.Model).get(name) or _inherited(name)
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            distributed = DistributedModel.of(model)
            if distributed is None:
                return stock(model, *args, **kwargs)
            return replacement(distributed, signature.bind(model, *args, **kwargs), stock)

        setattr(keras.Model, name, method)

    for name in ("fit", "evaluate", "train_on_batch", "test_on_batch"):
        hook(name, getattr(DistributedModel, name))
    for name in ("set_weights", "load_weights"):
        hook(name, DistributedModel.assign)
    for name in ("save", "save_weights"):
        hook(name, lambda _, call, stock: save_atomically(call, stock))


def _arrange(call: inspect.BoundArguments, first: Any, *last: Any) -> None:
    """Put Shoal's callbacks around the user's, and leave the progress bar to rank 0."""
    given = callbacks.write_once(callbacks.listed(call.arguments.get("callbacks")))
    for callback in given:
        if isinstance(callback, keras.callbacks.SwapEMAWeights):
            # Its usual swap adds and subtracts, and the rounding would pass for an assignment.
            callback._tf_swap_variables = callback._backend_swap_variables
    call.arguments["callbacks"] = [first, *given, *last]
    if environment.rank() > 0:
        call.arguments["verbose"] = 0
