"""Puts the trained model in place of the workers' replicas, for evaluating and saving."""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from shoal.comm.collectives import all_gather, all_reduce
from shoal.comm.group import Group
from shoal.comm.mesh import mesh
from shoal.ops import Tensor
from shoal.sync import splits
from shoal.sync import variables as tools
from shoal.sync.driver import DrivenWorker
from shoal.sync.variables import Variable

_standing: "weakref.WeakKeyDictionary[Consensus, None]" = weakref.WeakKeyDictionary()


def set_aside(variables: Iterable[Variable]) -> dict[int, Tensor]:
    """This worker's own values, by id, of those variables that now hold the trained model's."""
    wanted = set(map(id, variables))
    newest_first = [c for c in reversed(list(_standing)) if c.covered & wanted]
    return {key: value for c in newest_first for key, value in c.own_values().items()}


def conclude(variables: Sequence[Variable]) -> list[Any]:
    """Assign this worker's view of the trained model. In a session, return the ops that do."""
    return [worker.conclude(variables) for worker in _concluding(variables)]


class Consensus:
    """Creating one is a collective that makes `variables` equal on all ranks.

    They become the mean of the workers' views of the trained model, which for most algorithms are
    their replicas. Only views that differ are averaged, so those that agree keep their exact bits.
    `watched` are further variables for `adopt_changes`. Split variables of either kind are joined,
    so that any rank can save them.
    """

    def __init__(self, variables: Iterable[Any], watched: Iterable[Any] = ()) -> None:
        variables = tools.distinct(variables)
        self._watched = tools.distinct([*variables, *watched])
        concluded = {id(v) for worker in _concluding(variables) for v in worker.variables}
        own = {i: tools.read(v) for i, v in enumerate(variables) if id(v) in concluded}
        conclude(variables)
        self._seen = _digests(self._watched)
        differing = _unequal_copies(variables, self._seen[: len(variables)])
        own = {int(i): tools.read(variables[i]) for i in differing} | own
        averaged = [variables[i] for i in differing]
        tools.unify(averaged)
        self._seen[differing] = _digests(averaged)
        self._replaced = [variables[i] for i in own]
        self._replica, self._agreed = list(own.values()), self._seen[list(own)]
        self.covered = set(map(id, variables))
        _standing[self] = None
        self._joined = splits.join(self._watched)

    def adopt_changes(self) -> None:
        """A collective: give all ranks whatever has since been assigned on only some of them."""
        own = _digests(self._watched)
        before, now = all_gather([self._seen, own], group=mesh().trainers)
        changed = before != now
        unequal = changed.any(axis=0) & (now != now[0]).any(axis=0)
        roots = changed.argmax(axis=0)  # the lowest rank that changed each variable
        for root in np.unique(roots[unequal]):
            chosen = np.flatnonzero(unequal & (roots == root))
            tools.broadcast_variables([self._watched[i] for i in chosen], int(root))
        own[unequal] = _digests([self._watched[i] for i in np.flatnonzero(unequal)])
        self._seen = own
        # State such as a central model would pull the new weights back to the old ones.
        assigned = [self._watched[i] for i in np.flatnonzero(changed.any(axis=0))]
        for worker in DrivenWorker.training(assigned):
            worker.restart()
        splits.join(assigned)

    def own_values(self) -> dict[int, Tensor]:
        """What `restore` would assign, by the variable's id."""
        untouched = _digests(self._replaced) == self._agreed
        triples = zip(self._replaced, self._replica, untouched, strict=True)
        return {id(variable): value for variable, value, keep in triples if keep}

    def restore(self) -> None:
        """Put this worker's replica back, except where the model has since been replaced."""
        own = self.own_values()
        for variable in self._replaced:
            if id(variable) in own:
                variable.assign(own[id(variable)])
        _standing.pop(self, None)
        splits.forget(self._joined)


def _concluding(variables: Sequence[Variable]) -> list[DrivenWorker]:
    """The workers whose trained model is not their weights, unless it is already in place."""
    fresh = (v for v in variables if not any(id(v) in c.covered for c in _standing))
    return [worker for worker in DrivenWorker.training(fresh) if worker.concludes]


def _unequal_copies(variables: Sequence[Variable], own: Any) -> Any:
    """A collective: the places of the variables whose copies differ anywhere in the mesh."""
    layout = mesh()
    places = places_that_differ(own, layout.data)
    if layout.model.size == 1:
        return places
    across = [i for i in places_that_differ(own, layout.model) if not splits.split_of(variables[i])]
    _warn_if_apart([variables[i] for i in across if variables[i].dtype.is_floating], layout.model)
    unequal = np.isin(np.arange(len(own)), [*places, *across]).astype(np.uint8)
    return np.flatnonzero(all_reduce(unequal, "max", group=layout.trainers))


def _warn_if_apart(variables: Sequence[Variable], model_axis: Group) -> None:
    """Kernels that are not deterministic leave copies a rounding error apart, and no more."""
    values = [np.asarray(variable.numpy(), np.float64) for variable in variables]
    means = all_reduce(values, "mean", group=model_axis)
    for variable, value, mean in zip(variables, values, means, strict=True):
        if np.linalg.norm(value - mean) > 0.01 * np.linalg.norm(mean):
            warnings.warn(
                f"{variable.name} differs between the workers {model_axis.members}, which hold one "
                "model and must train on the same batches. Share out the data by "
                "shoal.mesh().data.rank, and shuffle it with the same seed on all of them.",
                RuntimeWarning,
                stacklevel=2,
            )
            return


def places_that_differ(own: Any, group: Group) -> Any:
    """A collective: where the ranks' `digests` are not all the same."""
    everyone = all_gather(own, group=group)
    return np.flatnonzero((everyone != everyone[0]).any(axis=0))


def digests(arrays: Iterable[Any]) -> Any:
    flat = (np.ascontiguousarray(array).reshape(-1) for array in arrays)
    return np.array([xxhash.xxh3_64_intdigest(a.view(np.uint8).data) for a in flat], np.uint64)


def _digests(variables: Sequence[Variable]) -> Any:
    return digests(np.asarray(tools.read(variable)) for variable in variables)  # with no copy
