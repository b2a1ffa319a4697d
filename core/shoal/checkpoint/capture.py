"""Reads one worker's state out of its variables, and puts it back."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import global_seed_generator

from shoal.checkpoint.state import Arrays, WorkerState, under
from shoal.checkpoint.transfer import together
from shoal.errors import CheckpointError, ConfigError
from shoal.sync import snapshots
from shoal.sync import variables as tools
from shoal.sync.model import optimizers_of
from shoal.sync.state import Merge
from shoal.sync.targets import synchronizers_of
from shoal.sync.variables import Variable

_ALGORITHM = "algorithm/"
_GLOBAL_SEED = "global_seed"
_NAMES = "algorithm_names"
_POLICIES = "policies"


def capture(target: Any, variables: Iterable[Any] = ()) -> WorkerState:
    """The state of what `distribute` returned, and of further variables. It takes no collective."""
    algorithms = _algorithms(target)
    _build_optimizer(target)
    named = _named(target, variables)
    if generator := global_state.get_global_attribute("global_seed_generator"):
        named[_GLOBAL_SEED] = tools.raw(generator.state)
    arrays = {name: np.asarray(variable.numpy()) for name, variable in named.items()}
    arrays[_NAMES] = np.frombuffer(algorithms.encode(), np.uint8)
    if policies := synchronizers_of(target, "A checkpoint")[0].policies:
        arrays[_POLICIES] = np.frombuffer(json.dumps(policies.state()).encode(), np.uint8)
    merges: dict[str, Merge] = dict.fromkeys(arrays, "mean")
    declared = snapshots.merges(target)
    for name, array in snapshots.read(target, None, empty_windows=False).items():
        arrays[_ALGORITHM + name], merges[_ALGORITHM + name] = array, declared.get(name, "mean")
    return WorkerState(arrays, merges)


def restore(target: Any, variables: Sequence[Any], arrays: Arrays, source: str) -> None:
    """A collective: continue from a worker's state, which errors call `source`.

    The algorithm's per-worker state starts afresh where `arrays` has none, as for a new worker.
    """
    with together():
        _check(target, variables, arrays, source)
    named = _named(target, variables)
    if _GLOBAL_SEED in arrays:
        named[_GLOBAL_SEED] = tools.raw(global_seed_generator().state)
    tools.assign(list(named.values()), [arrays[name] for name in named])
    snapshots.restore(target, under(_ALGORITHM, arrays), None, partial=True)
    if _POLICIES in arrays:
        synchronizer = synchronizers_of(target, "A checkpoint")[0]
        synchronizer.awaiting_policies = json.loads(arrays[_POLICIES].tobytes())
        if synchronizer.policies:
            synchronizer.policies.restore(synchronizer.awaiting_policies)


def require_keras_3(target: Any, taker: str, remedy: str) -> None:
    if not isinstance(target, keras.Model | keras.Optimizer):
        raise ConfigError(
            f"{taker} takes a model or an optimizer of Keras 3, and not this "
            f"{type(target).__name__}. {remedy}."
        )


def _check(target: Any, variables: Sequence[Any], arrays: Arrays, source: str) -> None:
    if (saved := arrays[_NAMES].tobytes().decode()) != (ours := _algorithms(target)):
        raise CheckpointError(f"{source} is of the algorithm {saved}, and this is {ours}.")
    _build_optimizer(target)
    wanted = {
        name: f"{variable.dtype.name} {tuple(variable.shape)}"
        for name, variable in _named(target, variables).items()
    }
    found = {
        name: f"{array.dtype.name} {array.shape}"
        for name, array in arrays.items()
        if name.startswith(("model/", "optimizer/"))
    }
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise CheckpointError(
                f"{source} is of another model or optimizer: its {name} is "
                f"{found.get(name, 'absent')}, and here it is {wanted.get(name, 'absent')}. "
                "Restore into the same model and optimizer, both built."
            )


def _algorithms(target: Any) -> str:
    synchronizers = synchronizers_of(target, "A checkpoint")
    require_keras_3(target, "A checkpoint", "Save its state with shoal.algorithm_state")
    return ", ".join(type(synchronizer.algorithm).__name__ for synchronizer in synchronizers)


def _build_optimizer(target: Any) -> None:
    """As `fit` would. A model with several optimizers has to build them itself."""
    if isinstance(target, keras.Model) and target.built and len(optimizers_of(target)) == 1:
        (optimizer,) = optimizers_of(target)
        if not optimizer.built:
            optimizer.build(target.trainable_weights)


def _named(target: Any, variables: Iterable[Any]) -> dict[str, Variable]:
    """By position, because Keras numbers its names through the whole process."""
    is_model = isinstance(target, keras.Model)
    optimizers = optimizers_of(target) if is_model else [target]
    own = target.variables if is_model else target._trainable_variables
    parts = {
        "model": [*variables, *own],  # a model's include the seeds of dropout
        "optimizer": [variable for optimizer in optimizers for variable in optimizer.variables],
    }
    return {
        f"{part}/{place}": variable
        for part, members in parts.items()
        for place, variable in enumerate(tools.distinct(members))
    }
