"""A policy's view of the run."""

import json
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.comm.collectives import all_reduce
from shoal.comm.group import world
from shoal.comm.mesh import mesh
from shoal.comm.topology import Topology
from shoal.errors import ConfigError, is_count
from shoal.policy.clock import Timings
from shoal.sync.api import measure

if TYPE_CHECKING:
    from shoal.policy.policies import Policies

_TRIALS = 3  # of which the fastest counts


class Training:
    """All that it gives is the same on all ranks. Changes are made once every policy has looked."""

    def __init__(self, policies: "Policies", name: str) -> None:
        self._policies, self._name = policies, name

    @property
    def target(self) -> Any:
        """The distributed model or optimizer, or None in a loop of bare collectives."""
        return self._policies.target

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._policies.step

    @property
    def workers(self) -> int:
        return self._policies.workers

    @property
    def max_workers(self) -> int:
        return self._policies.max_workers

    @property
    def accumulate(self) -> int:
        """The batches in an update."""
        return self._policies.accumulate

    @property
    def global_batch_size(self) -> int:
        """The examples in a batch, on all workers together."""
        return self._policies.batch_size_for(self.workers)

    @property
    def topology(self) -> Topology:
        """The topology in use, apart from any `reroute`."""
        return self._policies.plan.unrouted_topology()

    def timings(self) -> Timings | None:
        """A collective: each rank's mean update since this policy last asked, if it has.

        It is None after a resume or a resize too. The policies' own time is left out.
        """
        return self._policies.clock.lap(self, self.step)

    def measure_gradients(self) -> None:
        """In `start`: have the step measure the noise scale, unless it already does."""
        if not self._policies.synchronizers:
            raise ConfigError(f"policy {self._name} needs gradients: give shoal.adapt a target.")
        if self._policies.synchronizers[0].noise is None:
            policies, plan = self._policies, self._policies.plan
            each = plan.batch_size or policies.global_batch_size / mesh().data.size
            measure(self.target, batch_size=each)

    def noise_scale(self) -> float | None:
        """The smoothed gradient noise scale, in examples, or None while it is undefined."""
        totals = self._policies.noise_totals()
        noise, signal = (0, 0) if totals is None else totals.numpy()[:2].tolist()
        return noise / signal if signal > 0 else None

    def time_route(self, nbytes: int, name: str | None = None, /, **options: Any) -> float:
        """A collective: the seconds of an all-reduce by a named topology, or the present one."""
        usual, data = world().topology, np.zeros(-(-nbytes // 4), np.float32)
        if name is not None:
            world().set_topology(name, **options)
        try:
            seconds = []
            for _ in range(_TRIALS):
                all_reduce(data[:1])
                start = time.perf_counter()
                all_reduce(data, out=data)
                seconds.append(time.perf_counter() - start)
        finally:
            if name is not None:
                world().set_topology(usual)
        return float(all_reduce(np.array(seconds), "mean").min())

    def log(self, text: str) -> None:
        """Print this on rank 0, and keep it with the run's actions."""
        self._policies.record(self._name, text)

    def set_global_batch_size(self, examples: int) -> None:
        if (examples := self._count("the global batch size", examples)) != self.global_batch_size:
            self.log(f"global batch size {self.global_batch_size} -> {examples}")
            self._policies.plan.global_batch_size = examples

    def allow_accumulation(self) -> None:
        """In `start`: trace the step so that `set_accumulate` can work."""
        for synchronizer in self._policies.synchronizers:
            synchronizer.allow_accumulation()

    def set_accumulate(self, batches: int) -> None:
        if (batches := self._count("accumulate", batches)) != self.accumulate:
            self.log(f"accumulate {self.accumulate} -> {batches}")
            self._policies.plan.accumulate = batches

    def resize(self, workers: int) -> None:
        if (workers := self._count("the number of workers", workers)) != self.workers:
            self.log(f"workers {self.workers} -> {workers}")
            self._policies.workers = self._policies.plan.workers = workers

    def set_topology(self, name: str | None, /, **options: Any) -> None:
        """Change to a topology plugin, or with None to the topology that the run began with."""
        self._choose("topology", name, options)

    def reroute(self, name: str | None, /, **options: Any) -> None:
        """Take a topology plugin's routes, but keep the gossip graph. None ends that."""
        self._choose("route", name, options)

    def _choose(self, what: str, name: str | None, options: dict[str, Any]) -> None:
        if not isinstance(name, str | None):
            raise ConfigError(
                f"policy {self._name} must give its {what} by a plugin's name and options, which "
                f"a checkpoint can keep, and not as {name!r}."
            )
        choice = None if name is None else as_json({"name": name, **options}, self._name)
        if choice != getattr(self._policies.plan, what):
            spelled = (f"{key}={json.dumps(choice[key])}" for key in options if choice)
            self.log(" ".join([what, name or "as at the start", *spelled]))
            setattr(self._policies.plan, what, choice)

    def _count(self, what: str, value: Any) -> int:
        if not is_count(value):
            raise ConfigError(
                f"policy {self._name} cannot set {what} to {value!r}: give a whole number from 1."
            )
        return int(value)


def as_json(value: Any, policy: str) -> Any:
    """`value` as a checkpoint gives it back."""

    def plain(other: Any) -> Any:
        if hasattr(other, "tolist"):
            return other.tolist()
        raise TypeError(f"{other!r} is not a number, a string, a list or a dict")

    try:
        return json.loads(json.dumps(value, default=plain))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"What policy {policy} keeps must be JSON: {error}.") from None
