"""Makes a compiled Keras model train, evaluate and save as one model on many workers."""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, ValuesView
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.utils import io_utils

from shoal import environment
from shoal.errors import CollectiveError, ConfigError
from shoal.sync import callbacks, loss_scaling, metrics
from shoal.sync import variables as tools
from shoal.sync.consensus import Consensus
from shoal.sync.optimizer import Synchronizer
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
    """Replaces methods on the model itself, so its class, and what it saves, stay the stock ones.

    Whenever it is not in the middle of training, the model is settled: it holds the workers'
    average, while each worker's own replica waits for the next step.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.steps = Steps(model, self._resume)
        self._consensus: Consensus | None = None
        self._trained = False
        hooks = self.steps.hooks()
        for hook in (self.fit, self.evaluate, self.train_on_batch, self.test_on_batch):
            hooks[hook.__name__] = self._bind(hook, getattr(model, hook.__name__))
        for name in ("save", "save_weights"):
            hooks[name] = self._bind(_save_atomically, getattr(model, name))
        vars(model).update(hooks)  # not by setattr: Keras would track them

    @staticmethod
    def of(model: Any) -> "DistributedModel | None":
        return getattr(getattr(model, "fit", None), "shoal_owner", None)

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
        self.model.train_function = None

    def flush(self) -> None:
        for synchronizer in self.synchronizers():
            synchronizer.flush()

    def settle(self) -> None:
        """A collective: make the model the same on all ranks."""
        if self._consensus is not None:
            self._consensus.adopt_changes()
        elif self._trained:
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

    def fit(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_training()
        opening = callbacks.Opening(self)
        _arrange(call, opening, callbacks.Closing(self, opening))
        return stock(*call.args, **call.kwargs)

    def evaluate(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        # fit's own validation is merged at the end of the epoch, where ranks without any join in.
        if _alone.get() or call.kwargs.get("_use_cached_eval_dataset"):
            return stock(*call.args, **call.kwargs)
        self._settle_to_evaluate()
        merger = callbacks.MergeTestLogs()
        _arrange(call, merger)
        result = stock(*call.args, **call.kwargs)
        return self._in_form(merger.logs, isinstance(result, dict))

    def train_on_batch(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        self._check_training()
        if self.steps.asynchronous:
            return stock(*call.args, **call.kwargs)
        return self._with_merged_logs(call, stock)

    def test_on_batch(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        if _alone.get():
            return stock(*call.args, **call.kwargs)
        self._settle_to_evaluate()
        return self._with_merged_logs(call, stock)

    def _settle_to_evaluate(self) -> None:
        try:
            self.settle()
        except (CollectiveError, tf.errors.OpError) as error:
            error.add_note("Evaluate on all ranks, or on one rank inside `with shoal.alone():`.")
            raise

    def _check_training(self) -> None:
        if _alone.get():
            raise ConfigError("A distributed model cannot train inside shoal.alone().")
        self.synchronizers()

    def _resume(self) -> None:
        self._trained = True
        if self._consensus is not None:
            self._consensus.adopt_changes()
            self._consensus.restore()
            self._consensus = None

    def _with_merged_logs(self, call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
        arguments = _keywords(call, "return_dict")
        as_dict, arguments["return_dict"] = arguments.get("return_dict", False), True
        logs = stock(*call.args, **call.kwargs)
        return self._in_form(logs | metrics.Results(self.model).merge(logs), as_dict)

    def _in_form(self, logs: dict[str, Any], as_dict: bool) -> Any:
        return logs if as_dict else self.model._flatten_metrics_in_order(logs)

    def _bind(self, hook: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(stock)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return hook(signature.bind(*args, **kwargs), stock)

        method.shoal_owner = self  # type: ignore[attr-defined]
        return method


def _keywords(call: inspect.BoundArguments, name: str) -> Any:
    """Where the argument `name` goes: a subclass's method may take it through **kwargs."""
    if name not in call.signature.parameters:
        for parameter in call.signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                return call.arguments.setdefault(parameter.name, {})
    return call.arguments


def _arrange(call: inspect.BoundArguments, first: Any, *last: Any) -> None:
    """Put Shoal's callbacks around the user's, and leave the progress bar to rank 0."""
    arguments = _keywords(call, "callbacks")
    given = callbacks.write_once(callbacks.listed(arguments.get("callbacks")))
    arguments["callbacks"] = [first, *given, *last]
    if environment.rank() > 0:
        _keywords(call, "verbose")["verbose"] = 0


def _save_atomically(call: inspect.BoundArguments, stock: Callable[..., Any]) -> Any:
    """Saving starts no collective, so several ranks may save to one path without knowing it."""
    given = call.arguments.get("filepath")
    local = isinstance(given, str | os.PathLike) and "://" not in str(given)
    if not local or not str(given).endswith((".keras", ".h5")) or Path(str(given)).is_dir():
        return stock(*call.args, **call.kwargs)
    path = Path(str(given)).resolve()
    keep = path.exists() and not call.arguments.get("overwrite", True)
    if keep and not io_utils.ask_to_proceed_with_overwrite(str(path)):
        return None
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        call.arguments["filepath"] = str(Path(folder, Path(str(given)).name))
        result = stock(*call.args, **call.kwargs)
        for written in Path(folder).iterdir():  # sharded weights are several files
            written.replace(
                path if written.name == Path(str(given)).name else path.with_name(written.name)
            )
    return result
