"""The training loop, which every worker runs in step."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import shoal
from shoal.data.dataset import Dataset
from shoal.train import sharding
from shoal.train.config import Config
from shoal.train.folder import RunFolder
from shoal.train.learner import Learner
from shoal.train.predicting import predict
from shoal.train.reporting import Reporter, reporting


def run(config: Config, folder: RunFolder, algorithm: shoal.Algorithm, dataset: Dataset) -> None:
    learner = Learner(config, algorithm, dataset)
    loop = _Loop(config, learner)
    with reporting(config, folder, loop.last_step) as reporter:
        with (
            shoal.timeline(folder.timeline) if config.measure.timeline else contextlib.nullcontext()
        ):
            summary = loop.train(reporter)
        shoal.average(learner.model)
        if shoal.rank() == 0:
            learner.model.save(folder.model)
            predict(folder, dataset, min(config.train.predict, dataset.length("test")))
        summary["threads_per_worker"] = int(os.environ["TF_NUM_INTRAOP_THREADS"])
        if dataset.class_names:
            summary["class_names"] = list(dataset.class_names)
        reporter.finish(summary | {"weights_sha256": learner.weights_sha256()})


class _Loop:
    def __init__(self, config: Config, learner: Learner) -> None:
        self.config, self.learner = config, learner
        self.length = learner.dataset.length("train")
        self.update_size = config.global_batch_size * config.train.accumulate
        self.steps_per_epoch = math.ceil(self.length / self.update_size)
        by_epochs = config.train.epochs and config.train.epochs * self.steps_per_epoch
        self.last_step = min(limit for limit in (by_epochs, config.train.steps) if limit)

    def train(self, reporter: Reporter) -> dict[str, Any]:
        settings, meter = self.config.train, self.learner.meter
        shoal.barrier()
        meter.reset()
        meter.read()  # so that the first row has a split of its steps too
        samples = 0
        for step, examples in zip(range(1, self.last_step + 1), self._updates(), strict=False):
            samples += examples
            reporter.advance()
            evaluate = step == self.last_step or any(
                period and step % period == 0
                for period in (self.steps_per_epoch, settings.evaluate_every)
            )
            if not evaluate and step % settings.log_every:
                continue
            with meter.paused(), shoal.span("evaluate" if evaluate else "log"):
                row = {
                    "step": step,
                    "epoch": samples / self.length,
                    "samples": samples,
                    **meter.read(),
                    **self.learner.training_metrics(),
                    **(self.learner.evaluate() if evaluate else {}),
                }
                reporter.log(row)
                shoal.barrier()  # or the others' next step would count rank 0's logging as waiting
        steps, epochs = row.pop("step"), row.pop("epoch")
        speed = {"samples_per_second": samples / row["seconds"]}
        return {"steps": steps, "epochs": epochs, "workers": shoal.size(), **speed, **row}

    def _updates(self) -> Iterator[int]:
        """Make one update at a time, and yield its number of examples on all workers."""
        config, learner = self.config, self.learner
        update = 0
        for epoch in range(self.last_step):
            order = sharding.epoch_order(self.length, config.seed, epoch)
            shards = sharding.shard(order, config.global_batch_size, shoal.rank(), shoal.size())
            batches = sharding.read(learner.dataset, "train", shards)
            for start in range(0, self.length, self.update_size):
                examples = min(self.update_size, self.length - start)
                count = math.ceil(examples / config.global_batch_size)
                learner.begin_update(update, epoch + start / self.length, self.update_size)
                for _ in range(count):
                    batch = next(batches)
                    with shoal.span("step"):
                        learner.train(*batch)
                learner.end_update(count)
                update += 1
                yield examples
