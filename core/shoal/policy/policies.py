"""Runs policies between updates, and makes the changes that they agree on."""

import collections
import dataclasses
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

import shoal
from shoal import plugins
from shoal.comm.collectives import all_reduce
from shoal.comm.group import world
from shoal.comm.mesh import mesh
from shoal.comm.objects import gather_objects
from shoal.comm.timeline import span
from shoal.errors import ConfigError, PluginError
from shoal.policy.clock import Clock
from shoal.policy.plan import Plan
from shoal.policy.policy import Policy
from shoal.policy.training import Training, as_json
from shoal.sync import living

_KEPT_ACTIONS = 1000


class Action(NamedTuple):
    step: int
    policy: str
    text: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.policy}: {self.text}"


def adapt(
    target: Any,
    *policies: str | Policy,
    batch_size: int | None = None,
    global_batch_size: int | None = None,
    **options: Any,
) -> "Policies":
    """Let policies adapt the training of what `distribute` returned, or with None any loop.

    Each is an instance or a plugin's name, and `options` are for a single name. Call this before
    the first step. `fit` then runs them by itself, and your own loop calls the result's `look`.
    Give the loop's `batch_size` (of one worker) or `global_batch_size` if policies may change it.
    """
    if options and len(policies) != 1:
        raise ConfigError(
            f"Say which policy {', '.join(options)} is for: shoal.create('policy', NAME, ...)."
        )
    built = [plugins.resolve("policy", policy, options) for policy in policies]
    running = Policies(target, built, batch_size, global_batch_size)
    return living.note(running) if target is None else running  # a target carries its own


class Policies:
    """The policies of one run, which look in the order in which they were given."""

    def __init__(
        self,
        target: Any,
        policies: Sequence[Policy],
        batch_size: int | None = None,
        global_batch_size: int | None = None,
    ) -> None:
        if batch_size and global_batch_size:
            raise ConfigError("Give batch_size or global_batch_size, not both.")
        self.target, self.step = target, 0
        self.workers = world().size  # with what this look has asked for
        self.actions: collections.deque[Action] = collections.deque(maxlen=_KEPT_ACTIONS)
        self.say: Callable[[Action], None] = lambda a: print(f"shoal: {a}", file=sys.stderr)
        self._policies, self._names = list(policies), list(map(_name_of, policies))
        self.synchronizers = [] if target is None else _synchronizers_of(target)
        accumulate = self.synchronizers[0].accumulate if self.synchronizers else 1
        self.plan = Plan(accumulate, batch_size, global_batch_size)
        self._first_plan = dataclasses.replace(self.plan)
        self._accumulate = accumulate  # that is in force
        self._has_begun = False
        self.clock = Clock()
        self._due: list[int | None] = [0] * len(policies)
        self._next: float = 0 if policies else math.inf
        for policy, name in zip(policies, self._names, strict=True):
            if hasattr(policy, "training"):
                raise ConfigError(
                    f"This {type(policy).__name__} is already in use: create another."
                )
            policy.training = Training(self, name)
            policy.start()
        if self.synchronizers and policies:
            self.synchronizers[0].adopt_policies(self)

    @property
    def accumulate(self) -> int:
        return self.plan.accumulate

    @property
    def global_batch_size(self) -> int:
        """The examples in the next batch, on all workers together."""
        return self.batch_size_for(world().size)

    def batch_size_for(self, workers: int) -> int:
        if self.plan.global_batch_size:
            return self.plan.global_batch_size
        if self.plan.batch_size:
            return self.plan.batch_size * (workers // mesh().model.size)
        raise ConfigError(
            "A policy needs the batch size: give shoal.adapt batch_size= or global_batch_size=."
        )

    def look(self, step: int) -> bool:
        """Call it on every rank before each update, with the number of updates made so far.

        Returns whether anything may have changed. A second call for one step does nothing more.
        """
        if step < self._next:
            return False
        resumed, self._has_begun = not self._has_begun, True
        if shoal.is_spare():
            return False
        self.step, self.workers = step, self.present_workers()
        if resumed and self.plan.workers:
            self.workers = min(self.plan.workers, self.max_workers)
        with span("policies"), self.clock.paused():
            self._enact()  # what was restored
            looking = [i for i, due in enumerate(self._due) if due is not None and due <= step]
            for i in looking:
                policy = self._policies[i]
                policy.look()
                self._due[i] = as_json(policy.next_look(step), self._names[i])
                policy.state = as_json(policy.state, self._names[i])
            self._next = min((due for due in self._due if due is not None), default=math.inf)
            if looking:
                self._require_agreement()
                self._enact()
            self.resize()
        return True

    @property
    def max_workers(self) -> int:
        return shoal.max_workers()

    def present_workers(self) -> int:
        """With any resize that still waits for the end of a step, or of a whole `fit`."""
        from shoal.resizing.api import next_size  # which builds on this module

        return next_size()

    def resize(self) -> None:
        if self.workers != self.present_workers():
            shoal.resize(self.workers)

    def noise_totals(self) -> Any:
        """The variable with the smoothed parts of the noise scale, if there is one."""
        replicas = self.synchronizers[0].replicas if self.synchronizers else []
        return replicas[0].worker.noise.totals if replicas and replicas[0].worker.noise else None

    def state(self) -> dict[str, Any]:
        """JSON values that are the same on all ranks. Checkpoints of the target include them."""
        noise = self.noise_totals()
        return {
            "noise": None if noise is None else noise.numpy().tolist(),
            "names": self._names,
            "states": [policy.state for policy in self._policies],
            "due": list(self._due),
            "plan": dataclasses.asdict(self.plan),
            "first_plan": dataclasses.asdict(self._first_plan),
            "actions": list(self.actions),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from `state` at the next `look`. Other policies than its own start afresh."""
        state = as_json(state, "+".join(self._names))
        self.clock.forget()
        if state["noise"] and (noise := self.noise_totals()) is not None:
            noise.assign(state["noise"])
        self.actions.clear()
        self.actions.extend(Action(*action) for action in state["actions"])
        if state["names"] != self._names:
            return
        for policy, kept in zip(self._policies, state["states"], strict=True):
            policy.state = kept
        self._due, self._next = state["due"], 0
        plan, then, now = Plan(**state["plan"]), Plan(**state["first_plan"]), self._first_plan
        # A setting that the user has changed since then overrides the policies'.
        if (then.batch_size, then.global_batch_size) != (now.batch_size, now.global_batch_size):
            plan.batch_size, plan.global_batch_size = now.batch_size, now.global_batch_size
        if then.accumulate != now.accumulate:
            plan.accumulate = now.accumulate
        self.plan = plan

    def record(self, policy: str, text: str) -> None:
        self.actions.append(Action(self.step, policy, text))
        if world().rank == 0:
            self.say(self.actions[-1])

    def _require_agreement(self) -> None:
        """Ranks that differ in the batch size would otherwise train on, and be wrong."""
        decided = {f"the next {key}": value for key, value in vars(self.plan).items()}
        for place, name in enumerate(self._names):
            decided[f"the state of {name} (policy {place + 1})"] = self._policies[place].state
            decided[f"the next look of {name} (policy {place + 1})"] = self._due[place]
        digest = xxhash.xxh3_64_intdigest(json.dumps(decided, sort_keys=True).encode()) >> 1
        highest, lowest = all_reduce(np.array([digest, -digest]), "max")
        if highest == -lowest:
            return
        first, *others = gather_objects({key: json.dumps(value) for key, value in decided.items()})
        rank, key = next(
            (r, key)
            for r, other in enumerate(others, 1)
            for key in first
            if other[key] != first[key]
        )
        raise PluginError(
            f"At step {self.step}, policy {'+'.join(self._names)} has ranks disagree on {key}: "
            f"rank 0 has {first[key][:200]}, and rank {rank} has {others[rank - 1][key][:200]}. "
            "Decide only by self.training and by the results of collectives."
        )

    def _enact(self) -> None:
        self.plan.use_topology()
        if self.plan.accumulate != self._accumulate:
            for synchronizer in self.synchronizers:
                synchronizer.set_accumulate(self.plan.accumulate)
            self._accumulate = self.plan.accumulate


def _name_of(policy: Policy) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(policy).__name__).lower()


def _synchronizers_of(target: Any) -> list[Any]:
    from shoal.sync.targets import synchronizers_of

    return synchronizers_of(target, "adapt")
