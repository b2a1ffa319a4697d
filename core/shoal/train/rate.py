"""The learning rate of each update. It keeps no state, so a resumed run needs none."""

import math

from shoal.train.config import Config, Schedule


def learning_rate(config: Config, update: int, epochs: float, update_size: int) -> float:
    """The rate once `update` updates and `epochs` passes over the data have been made.

    `update_size` is the number of examples that a full update now has, on all workers together.
    """
    schedule, train = config.schedule, config.train
    rate = config.inner.learning_rate
    if schedule.base_batch_size:
        growth = update_size / schedule.base_batch_size
        rate *= growth if schedule.scale == "linear" else math.sqrt(growth)
    if update < schedule.warmup:
        return rate * (update + 1) / schedule.warmup
    if schedule.decay == "step":
        passed = sum(update >= milestone for milestone in schedule.milestones)
        return rate * schedule.factor**passed
    if schedule.decay == "none":
        return rate
    if schedule.steps:
        done = update / schedule.steps
    else:
        done = max(update / (train.steps or math.inf), epochs / (train.epochs or math.inf))
    return rate * (schedule.final + (1 - schedule.final) * _left(schedule, update, done))


def _left(schedule: Schedule, update: int, done: float) -> float:
    """From 1 at the end of the warm-up to 0 when the share that is `done` reaches 1."""
    if done == 0 or done >= 1:
        return float(done == 0)
    # At the mean pace so far, which does not jump when the batch size changes.
    length = update / done
    share = (update - schedule.warmup) / (length - schedule.warmup)
    return 1 - share if schedule.decay == "linear" else (1 + math.cos(math.pi * share)) / 2
