"""The checks of a policy, on a small run of every worker."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import shoal
from shoal.check.suite import NotApplicable, Suite, once, require
from shoal.comm.objects import gather_objects
from shoal.policy.policies import Policies

_STEPS, _BATCH, _FEATURES = 60, 6, 4
_SAVED = _STEPS // 2 + 1  # between two looks, for most periods


class _Rehearsed(Policies):
    """A check has no spare workers, so a resize is noted and not made."""

    @property
    def max_workers(self) -> int:
        return 1 << 20

    def present_workers(self) -> int:
        return self.plan.workers or super().present_workers()

    def resize(self) -> None:
        pass


class _Outcome(NamedTuple):
    actions: list[str]
    plans: dict[int, str]  # by step
    traces: int
    timed: bool


class PolicySuite(Suite):
    properties = ("agrees", "no_retrace", "resumes")

    def agrees(self) -> str:
        whole = self.runs()[0]
        actions = f"{len(whole.actions)} action{'s' * (len(whole.actions) != 1)}"
        return f"all ranks decide alike in {_STEPS} updates, with {actions}"

    def no_retrace(self) -> str:
        traces = max(gather_objects(self.runs()[0].traces))
        require(traces == 0, f"the step was traced {traces} more times after the first update.")
        return "the step is traced only before the first update"

    def resumes(self) -> str:
        whole, resumed = self.runs()
        if whole.timed:
            raise NotApplicable("it decides by timings, which no two runs share")
        for step, plan in resumed.plans.items():
            require(
                plan == whole.plans[step],
                f"a run resumed at step {_SAVED} has {plan} at step {step}, and not "
                f"{whole.plans[step]}. Keep all that the policy remembers in self.state.",
            )
        return f"a run resumed at step {_SAVED} decides as the uninterrupted one does"

    @once
    def runs(self) -> tuple[_Outcome, _Outcome]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint.zip")
            return self._run(path, 0), self._run(path, _SAVED)

    def _run(self, path: Path, start: int) -> _Outcome:
        model = keras.Sequential(
            [keras.Input([_FEATURES]), keras.layers.Dense(1, None, True, "ones")]
        )
        model.compile(keras.optimizers.SGD(0.1))
        shoal.distribute(model, self.subject.companion("optimizer", "sync_sgd"))
        policies = _Rehearsed(model, [self.subject.create()], global_batch_size=_BATCH)
        policies.say = lambda action: None
        model.optimizer.build(model.trainable_weights)

        def learn(batch: Any) -> None:
            with shoal.examples(tf.shape(batch)[0]):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(model(batch[:, 1:]) - batch[:, :1]))
                weights = model.trainable_weights
                model.optimizer.apply(tape.gradient(loss, weights), weights)

        traced = tf.function(learn, [tf.TensorSpec([None, 1 + _FEATURES])], autograph=False)
        if start:
            shoal.restore_checkpoint(path, model)
        plans, first_traces = {}, 0
        with _keeping_topology():
            for step in range(start, _STEPS):
                if step == _SAVED and not start:
                    shoal.save_checkpoint(path, model)
                policies.look(step)
                plans[step] = json.dumps(policies.state()["plan"])
                share = -(-policies.global_batch_size // shoal.size())
                random = np.random.default_rng([step, shoal.rank()])
                for _ in range(policies.accumulate):
                    traced(random.normal(size=(share, 1 + _FEATURES)).astype(np.float32))
                first_traces = first_traces or traced.experimental_get_tracing_count()
        traces = traced.experimental_get_tracing_count() - first_traces
        return _Outcome(list(map(str, policies.actions)), plans, traces, policies.clock.was_read)


@contextmanager
def _keeping_topology() -> Iterator[None]:
    first = shoal.world().topology
    try:
        yield
    finally:
        shoal.set_topology(first)


SUITE = PolicySuite
