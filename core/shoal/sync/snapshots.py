"""Reads and restores what a distributed optimizer remembers outside its own variables."""

import functools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shoal.errors import ConfigError
from shoal.sync import variables as tools
from shoal.sync.consensus import set_aside
from shoal.sync.effects import in_session
from shoal.sync.model import DistributedModel
from shoal.sync.replica import Replica
from shoal.sync.state import Merge, PerWorker
from shoal.sync.targets import synchronizers_of
from shoal.sync.variables import Variable

Arrays = dict[str, Any]

# Each set of variables but the first optimizer's first has its two numbers before its names.
_PREFIX = re.compile(r"(?:optimizer(\d+)\.(\d+)/)?(.*)")
_OWN = "own_weights/"
_OPTIONAL = ("window/", f"{PerWorker.mark}/")


def read(target: Any, session: Any, empty_windows: bool = True) -> Arrays:
    arrays: Arrays = {}
    for first, synchronizer in enumerate(synchronizers_of(target, "algorithm_state")):
        for second, replica in enumerate(synchronizer.replicas):
            if values_of([replica.worker.has_started()], session)[0]:
                prefix, named = _prefix(first, second), _named(replica)
                if not (empty_windows or any(values_of(replica.window[-1:], session))):
                    named = replica.worker.state()  # the last variable counts the batches
                values = values_of(list(named.values()), session)
                arrays |= {prefix + name: value for name, value in zip(named, values, strict=True)}
    # Between epochs a model holds the trained weights, so its own are not among those saved.
    variables = _replicated_between_epochs(target)
    aside = set_aside(variables)
    for place, variable in enumerate(variables):
        if id(variable) in aside:
            arrays[f"{_OWN}{place}"] = np.asarray(aside[id(variable)].numpy())
    return arrays


def merges(target: Any) -> dict[str, Merge]:
    """How each array of per-worker state merges, by its name in what `read` gives."""
    return {
        _prefix(first, second) + name: cell.state.merge
        for first, synchronizer in enumerate(synchronizers_of(target, "algorithm_state"))
        for second, replica in enumerate(synchronizer.replicas)
        for cell in replica.worker.cells
        if isinstance(cell.state, PerWorker)
        for name in cell.named()
    }


def restore(target: Any, state: Mapping[str, Any], session: Any, partial: bool = False) -> None:
    """If `partial`, the window and per-worker state start afresh where `state` lacks them."""
    synchronizers = synchronizers_of(target, "restore_algorithm_state")
    model = DistributedModel.of(target)
    if model is not None and len(synchronizers) == 1 and not target.optimizer.built:
        target.optimizer.build(target.trainable_weights)
    parts: defaultdict[tuple[int, int], Arrays] = defaultdict(dict)
    own = {}
    for name in state:
        if name.startswith(_OWN):
            own[name] = np.asarray(state[name])
        else:
            first, second, rest = _PREFIX.findall(name)[0]
            parts[int(first or 0), int(second or 0)][rest] = np.asarray(state[name])
    if any(first >= len(synchronizers) for first, _ in parts):
        raise ConfigError(f"This state is of more than {len(synchronizers)} optimizers.")
    places = {f"{_OWN}{i}": v for i, v in enumerate(_replicated_between_epochs(target))}
    replaced = {name: places[name] for name in own if name in places}
    _check(replaced, own)
    _assign(list(replaced.values()), [own[name] for name in replaced], session)
    for (first, second), arrays in sorted(parts.items()):
        synchronizer = synchronizers[first]
        optimizer = synchronizer.adapter.optimizer
        if isinstance(optimizer, keras.Optimizer) and optimizer.built:
            synchronizer.replica(optimizer._trainable_variables)
        if second < len(synchronizer.replicas):
            _resume(synchronizer.replicas[second], arrays, session, partial)
        elif in_session():
            raise ConfigError("Build the graph's training op before restore_algorithm_state.")
        else:  # its variables are not known until its first update
            synchronizer.awaiting[second] = functools.partial(
                _resume, arrays=arrays, session=None, partial=partial
            )
    if model is not None and parts:
        model.resume_own()


def _resume(replica: Replica, arrays: Arrays, session: Any, partial: bool) -> None:
    worker, named = replica.worker, _named(replica)
    if partial:
        named = {n: v for n, v in named.items() if n in arrays or not n.startswith(_OPTIONAL)}
    _check(named, arrays)
    kept = [*worker.variables, *worker.slots]  # from whatever `start` does to them
    values = values_of(kept, session)
    worker.restored_updates = int(arrays["updates"])
    try:
        op = replica.resume()
    finally:
        worker.restored_updates = None
    if in_session():
        _session(session).run(op)
    _assign([*kept, *named.values()], [*values, *(arrays[name] for name in named)], session)


def _prefix(first: int, second: int) -> str:
    return f"optimizer{first}.{second}/" if first or second else ""


def _named(replica: Replica) -> dict[str, Variable]:
    return replica.worker.state() | {f"window/{i}": v for i, v in enumerate(replica.window)}


def _replicated_between_epochs(target: Any) -> list[Variable]:
    if not isinstance(target, keras.Model):
        return []
    optimizers = (s.adapter.optimizer for s in synchronizers_of(target, "algorithm_state"))
    return tools.distinct([*target.weights, *(v for o in optimizers for v in o.variables)])


def _check(named: Mapping[str, Variable], arrays: Arrays) -> None:
    remedy = "Restore into the same kind of target, with the same model, algorithm and options."
    if missing := sorted(named.keys() - arrays.keys()):
        raise ConfigError(f"The state lacks {missing[0]}. {remedy}")
    if unknown := sorted(arrays.keys() - named.keys()):
        raise ConfigError(f"The state has {unknown[0]}, which has no place here. {remedy}")
    for name, variable in named.items():
        if (shape := arrays[name].shape) != tuple(variable.shape):
            raise ConfigError(f"{name} has the shape {shape}, not {variable.shape}. {remedy}")


def values_of(tensors: Sequence[Any], session: Any) -> list[Any]:
    if in_session():
        return list(map(np.asarray, _session(session).run(list(tensors))))
    # A variable's own numpy() runs a second op.
    return [np.asarray((t.value() if isinstance(t, tf.Variable) else t).numpy()) for t in tensors]


def _assign(variables: Sequence[Variable], values: Sequence[Any], session: Any) -> None:
    if not in_session():
        tools.assign(variables, values)
    elif variables:  # by feeding the initialisers, which adds no constants to the graph
        feed = {v.initializer.inputs[1]: value for v, value in zip(variables, values, strict=True)}
        _session(session).run([variable.initializer for variable in variables], feed)


def _session(given: Any) -> Any:
    if (session := given or tf.compat.v1.get_default_session()) is None:
        raise ConfigError("The state of a graph's optimizer is in a session: pass session=.")
    return session
