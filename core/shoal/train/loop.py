"""The training loop, which every worker runs in step."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import shoal
from shoal.data.dataset import Array, Dataset
from shoal.errors import ConfigError
from shoal.train import sharding
from shoal.train.checkpoints import Checkpoints
from shoal.train.config import Config
from shoal.train.folder import RunFolder
from shoal.train.learner import Learner
from shoal.train.meetings import Meetings
from shoal.train.predicting import predict
from shoal.train.reporting import Reporter, reporting
from shoal.train.workforce import Workforce


def run(config: Config, folder: RunFolder, algorithm: shoal.Algorithm, dataset: Dataset) -> None:
    learner = Learner(config, algorithm, dataset)
    with contextlib.ExitStack() as stack:
        with (  # entered while the spares are still workers
            shoal.timeline(folder.timeline) if config.measure.timeline else contextlib.nullcontext()
        ):
            loop = Loop(config, learner, Checkpoints(config, folder, learner))
            steps = loop.last_step, loop.progress.step
            reporter = stack.enter_context(reporting(config, folder, *steps))
            signal = loop.train(reporter)
        if signal:
            raise SystemExit(128 + signal)
        shoal.average(learner.model)
        if shoal.rank() == 0:
            learner.model.save(folder.model)
            predict(folder, dataset, min(config.train.predict, dataset.length("test")))
        summary = loop.summary()
        summary["threads_per_worker"] = int(os.environ["TF_NUM_INTRAOP_THREADS"])
        if dataset.class_names:
            summary["class_names"] = list(dataset.class_names)
        reporter.finish(summary | {"weights_sha256": learner.weights_sha256()})


@dataclasses.dataclass(frozen=True)
class Batching:
    global_batch_size: int
    accumulate: int

    @property
    def update_size(self) -> int:
        return self.global_batch_size * self.accumulate


class Loop:
    """Creating one is a collective, which continues from the run's checkpoint if it has one."""

    def __init__(self, config: Config, learner: Learner, checkpoints: Checkpoints) -> None:
        self.config, self.learner, self.checkpoints = config, learner, checkpoints
        self.workforce = Workforce(config, learner, checkpoints)
        self.batching = Batching(learner.policies.global_batch_size, config.train.accumulate)
        self.progress = checkpoints.restore()
        self._reading: object = None
        self._batches: Iterator[tuple[Array, Array]] = iter(())
        step, row = self.progress.step, self.progress.row
        has_ended = step == self.last_step == row.get("step") and "test_loss" in row
        if step >= self.last_step and not has_ended:
            raise ConfigError(
                f"The checkpoint is at step {step}, and these settings leave nothing to train "
                "after it. Raise train.epochs or train.steps."
            )
        checkpoints.rewind_folder(self.progress, finished=has_ended)

    @property
    def last_step(self) -> int:
        """If the batches stay as they are."""
        settings, position = self.config.train, self.progress.position
        limits = [settings.steps] if settings.steps else []
        if settings.epochs:
            size = self.batching.update_size
            later = (settings.epochs - position.epoch - 1) * math.ceil(position.length / size)
            limits.append(self.progress.step + math.ceil(position.left / size) + later)
        return min(limits)

    def train(self, reporter: Reporter) -> int:
        """Train to the end and return 0, or save and return the signal that stops the job."""
        with self.workforce.roster.in_charge():
            signal = self._train(reporter)
        if not signal:
            self.workforce.roster.close()
        return signal

    def _train(self, reporter: Reporter) -> int:
        meter, enabled = self.learner.meter, self.config.checkpoint.enabled
        meetings, policies = Meetings(self.progress.step), self.learner.policies
        policies.say = reporter.say
        with meetings.deferring_signals() if enabled else contextlib.nullcontext():
            self._start_measuring()
            while self.progress.step < self.last_step:
                self._adapt(meetings, reporter)
                progress = self.progress
                self._update()
                reporter.advance()
                for _ in range(self.learner.updates_caught_up()):
                    self._update(is_made=True)
                    reporter.advance()
                evaluate, save = self._is_evaluated(), self._is_saved()
                log = evaluate or progress.step % self.config.train.log_every == 0
                if log or save or (enabled and progress.step >= meetings.next):
                    meetings.arrive(progress.step)
                    with meter.paused(), policies.clock.paused():
                        if log:
                            self._log(reporter, evaluate)
                        else:
                            meter.meet()
                        # Without it, the others' next step would count rank 0's logging as waiting.
                        agreed = meetings.agree(save or self.checkpoints.is_overdue())
                        stop = agreed.signal if progress.step < self.last_step else 0
                        if agreed.save or stop:
                            self.checkpoints.save(progress, stopping=bool(stop))
                    if stop:
                        return stop
                    meetings.leave()
        return 0

    def summary(self) -> dict[str, Any]:
        row = dict(self.progress.row)
        steps, epochs = row.pop("step"), row.pop("epoch")
        speed = {"samples_per_second": row["samples"] / row["seconds"]}
        summary = {"steps": steps, "epochs": epochs, "workers": shoal.size(), **speed, **row}
        if actions := self.learner.policies.actions:
            summary["actions"] = list(map(str, actions))
        sizes = self.progress.position.sizes.tolist()
        return summary | ({"shard_sizes": sizes} if len(sizes) > 1 else {})

    def _start_measuring(self) -> None:
        meter = self.learner.meter
        shoal.barrier()
        if self.progress.step == 0:
            meter.reset()
            meter.read()  # so that the first row has a split of its steps too
        else:
            meter.skip()

    def _adapt(self, meetings: Meetings, reporter: Reporter) -> None:
        """Let the policies look, and make the resize that they have asked for."""
        policies = self.learner.policies
        changed = policies.look(self.progress.step)
        if shoal.is_spare():
            self._warm_up()
        if self.workforce.roster.is_due:
            self.progress, changed = self.workforce.settle(self.progress), True
            policies.look(self.progress.step)  # at which a joiner's take up their state
            meetings.restart(self.progress.step)
            self._reading = None
        if changed:
            self.batching = Batching(policies.global_batch_size, policies.accumulate)
            reporter.expect(self.last_step)

    def _warm_up(self) -> None:
        """Run the step once, with this spare's part of a batch when all have joined."""
        size = shoal.max_workers()
        layout = self.learner.policies.batch_size_for(size), shoal.rank(), size
        indices = next(self.progress.position.batches(*layout))
        self.learner.train(*next(sharding.read(self.learner.dataset, "train", iter([indices]))))

    def _update(self, is_made: bool = False) -> None:
        """A straggler only moves on by an update that it has made from the others' gradients."""
        progress, learner, batching = self.progress, self.learner, self.batching
        if network := shoal.emulated_network():
            network.advance_to(progress.step)
        position = progress.position
        layout = batching.global_batch_size, shoal.mesh().data.rank, shoal.mesh().data.size
        if self._reading != (position.epoch, layout):  # what was read ahead is of no use
            self._reading = position.epoch, layout
            self._batches = sharding.read(learner.dataset, "train", position.batches(*layout))
        examples = min(batching.update_size, position.left)
        count = math.ceil(examples / batching.global_batch_size)
        learner.begin_update(progress.step, position.epochs, batching.update_size)
        trains = not (is_made or self._sits_out())
        for _ in range(count):
            batch = next(self._batches)
            if trains:
                with shoal.span("step"):
                    learner.train(*batch)
        if trains:
            learner.end_update(count)
        elif not is_made:
            learner.keep_company()
        position.advance(examples)
        progress.step += 1

    def _sits_out(self) -> bool:
        """A straggler begins no step that would make the others wait at their next log.

        It always tries the first after a log, or it could never show that it has recovered.
        """
        if (bypass := self.learner.bypass) is None:
            return False
        step, period = self.progress.step, self.config.train.log_every
        in_epoch = math.ceil(self.progress.position.left / self.batching.update_size)
        until_log = min(-step % period, self.last_step - step, in_epoch)
        return until_log > 0 and bypass.handle.sit_out(until_log)

    def _is_evaluated(self) -> bool:
        step, position = self.progress.step, self.progress.position
        ends = step == self.last_step or position.left == position.length
        return ends or _is_multiple(step, self.config.train.evaluate_every)

    def _is_saved(self) -> bool:
        step, settings = self.progress.step, self.config.checkpoint
        return settings.enabled and (step == self.last_step or _is_multiple(step, settings.every))

    def _log(self, reporter: Reporter, evaluate: bool) -> None:
        progress, learner = self.progress, self.learner
        # Times add up, so a run that is resumed without its network stays marked.
        emulated = shoal.emulated_network() or progress.row.get("emulated")
        with shoal.span("evaluate" if evaluate else "log"):
            progress.row = {
                "step": progress.step,
                "epoch": progress.position.epochs,
                "samples": progress.position.samples,
                "workers": shoal.size(),
                **learner.meter.read(),
                **learner.training_metrics(),
                **self._adaptation(),
                **(learner.evaluate() if evaluate else {}),
                **({"emulated": str(emulated)} if emulated else {}),
            }
            reporter.log(progress.row)

    def _adaptation(self) -> dict[str, Any]:
        """What policies may change, and what they have done since the last row."""
        if not self.config.policy.choices:
            return {}
        since = self.progress.row.get("step", 0)
        actions = "; ".join(str(a) for a in self.learner.policies.actions if a.step >= since)
        return dataclasses.asdict(self.batching) | ({"actions": actions} if actions else {})


def _is_multiple(step: int, period: int | None) -> bool:
    return period is not None and step % period == 0
