"""The training loop, which every worker runs in step."""

import contextlib
import csv
import math
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shoal
from shoal.data.dataset import Dataset
from shoal.train import sharding
from shoal.train.config import Config
from shoal.train.folder import RunFolder
from shoal.train.learner import Learner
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
            _predict(folder, dataset, min(config.train.predict, dataset.length("test")))
        summary["threads_per_worker"] = int(os.environ["TF_NUM_INTRAOP_THREADS"])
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
        for epoch in range(self.last_step):
            order = sharding.epoch_order(self.length, config.seed, epoch)
            shards = sharding.shard(order, config.global_batch_size, shoal.rank(), shoal.size())
            batches = sharding.read(learner.dataset, "train", shards)
            for start in range(0, self.length, self.update_size):
                examples = min(self.update_size, self.length - start)
                count = math.ceil(examples / config.global_batch_size)
                for _ in range(count):
                    batch = next(batches)
                    with shoal.span("step"):
                        learner.train(*batch)
                if count < config.train.accumulate:
                    learner.flush()
                yield examples


def _predict(folder: RunFolder, dataset: Dataset, count: int) -> None:
    """Classify the first test examples with the model as it was saved."""
    if count == 0:
        return
    model = keras.saving.load_model(folder.model, compile=False)
    with folder.predictions.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["index", "label", "class", *(f"p{c}" for c in range(dataset.classes))])
        for indices in sharding.shard(np.arange(count), 1000, rank=0, size=1):
            inputs, labels = sharding.examples(dataset, "test", indices)
            probabilities = tf.nn.softmax(model(inputs)).numpy()
            for index, label, row in zip(indices, labels, probabilities, strict=True):
                writer.writerow([index, label, row.argmax(), *row])
