"""The job's steps and learning rates, against NumPy and Keras's own schedules."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from omegaconf import OmegaConf

import shoal
from shoal.train.config import Config, check
from shoal.train.learner import Learner
from shoal.train.rate import learning_rate
from support.commands import ROOT

schedules = keras.optimizers.schedules


def configured(*overrides):
    settings = OmegaConf.load(ROOT / "conf/config.yaml")
    del settings.defaults, settings.hydra
    choices = {"optimizer": "sync_sgd", "topology": "auto", "dataset": "own", "model": "own"}
    names = [f"{kind}.name={name}" for kind, name in choices.items()]
    names += ["policy.name=none", "workers=2"]
    settings.merge_with_dotlist([*names, "inner.name=SGD", "inner.learning_rate=0.5", *overrides])
    return check(OmegaConf.to_container(settings))


@pytest.mark.parametrize(
    ("limit", "decay", "oracle"),
    [
        ("train.steps=50", "cosine", schedules.CosineDecay(0.5, 40, alpha=0.1)),
        ("train.epochs=5", "cosine", schedules.CosineDecay(0.5, 40, alpha=0.1)),
        ("schedule.steps=50", "linear", schedules.PolynomialDecay(0.5, 40, 0.05)),
        ("train.steps=50", "step", schedules.PiecewiseConstantDecay([9, 29], [0.5, 0.05, 0.005])),
    ],
)
def test_a_warm_up_and_a_decay_match_keras(limit, decay, oracle):
    shape = "schedule.milestones=[20,40]" if decay == "step" else "schedule.final=0.1"
    config = configured(limit, f"schedule.decay={decay}", "schedule.warmup=10", shape)
    rates = [learning_rate(config, update, update / 10, 64) for update in range(55)]
    expected = [*np.linspace(0.05, 0.5, 10), *map(oracle, range(45))]
    np.testing.assert_allclose(rates, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "update_size", "factor"),
    [
        ([], 128, 1),
        (["schedule.scale=linear", "workers=3"], 96, 3),
        (["schedule.scale=linear", "workers=3", "train.accumulate=2"], 192, 3),
        (["schedule.scale=linear", "workers=3"], 32, 1),  # two have left
        (["schedule.scale=sqrt", "schedule.base_batch_size=16", "train.accumulate=2"], 144, 3),
    ],
)
def test_scaling_follows_the_update_and_is_applied_once(overrides, update_size, factor):
    config = configured(*overrides)
    assert {learning_rate(config, update, 0, update_size) for update in (0, 9)} == {0.5 * factor}


def test_the_base_of_scaling_outlasts_another_batch_size():
    stored = configured("schedule.scale=linear").model_dump()
    stored["train"]["batch_size"] = 16
    assert learning_rate(check(stored | {"workers": 4}), 0, 0, 64) == 0.5 * 2


def test_a_decay_goes_on_smoothly_to_its_end_when_the_batch_grows():
    config = configured("train.epochs=1", "schedule.decay=linear", "schedule.warmup=20")
    epochs = np.cumsum([0, *[0.005] * 100, *[0.02] * 25])
    rates = [learning_rate(config, update, done, 64) for update, done in enumerate(epochs)]
    drops = -np.diff(rates[20:])
    assert 0 < drops.min() <= drops.max() < 0.015 and rates[-1] == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["schedule.scale=linear", "train.global_batch_size=8"], "Set schedule.base_batch_size"),
        (["schedule.decay=step"], "together"),
        (["schedule.milestones=[3]"], "together"),
        (["schedule.final=0.1"], "only with schedule.decay=cosine or linear"),
        (["schedule.base_batch_size=8"], "only with schedule.scale"),
        (["schedule.decay=linear", "schedule.steps=5", "schedule.warmup=5"], "includes"),
        (["train.precision=half"], "'float16' or 'bfloat16'"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(overrides, message):
    with pytest.raises(shoal.ConfigError, match=message):
        configured(*overrides)


TOKENS = np.random.default_rng(0).integers(4, size=(24, 5), dtype=np.int32)
# Padded to lengths from 0, so that the workers have different numbers of labels.
LABELS = np.where(np.arange(5) < np.arange(24)[:, None] % 6, (TOKENS + 1) % 4, -1)
# Of two batches each. Some leave a worker with no example, or with no label.
UPDATES = [[range(3), range(3, 5)], [range(5, 8), range(8, 11)], [range(11, 18), range(18, 24)]]
RATES = [0.5 * 5 / 4 / 2, 0.5 * 6 / 4, 0.5 * 13 / 4]


class Padded(shoal.Dataset):
    classes, label_shape = 4, (5,)

    def length(self, split):
        return len(TOKENS)

    def examples(self, split, indices):
        return TOKENS[indices], LABELS[indices]


class Bigrams(shoal.Model):
    language = True

    def build(self, input_shape, classes):
        tokens = keras.Input(input_shape, dtype="int32")
        table = keras.layers.Dense(classes, use_bias=False, kernel_initializer="zeros")
        return keras.Model(tokens, table(keras.ops.one_hot(tokens, classes)))


def learner_for(recipe, *overrides):
    with (
        mock.patch.object(Config, "create", return_value=recipe),
        mock.patch.object(keras.utils, "set_random_seed"),  # both would outlast the test
        mock.patch.object(tf.config.experimental, "enable_op_determinism"),
    ):
        return Learner(configured(*overrides), shoal.create("optimizer", "sync_sgd"), Padded())


def train(precision, overflow=False):
    schedule = ["schedule.scale=linear", "schedule.base_batch_size=4", "schedule.warmup=2"]
    learner = learner_for(
        Bigrams(), f"train.precision={precision}", "train.accumulate=2", *schedule
    )
    rows = []
    for update, batches in enumerate(UPDATES):
        learner.begin_update(update, 0, sum(map(len, batches)))
        for batch in batches:
            mine = list(batch)[shoal.rank() :: shoal.size()]
            if overflow:
                scale = 1e30 if batch == UPDATES[1][0] else 1024
                learner.model.optimizer.dynamic_scale.assign(scale)
            learner.train(TOKENS[mine], LABELS[mine].astype(np.int32))
        learner.end_update(len(batches))
        rows.append(learner.training_metrics())
    dtypes = learner.model.output.dtype, learner.model.weights[0].dtype
    return learner.model.weights[0].numpy(), rows, learner.evaluate(), dtypes


def oracle(updates):
    table = np.zeros((4, 4))

    def measure(indices):
        known = LABELS[indices] >= 0
        x, y = np.eye(4)[TOKENS[indices][known]], np.eye(4)[LABELS[indices][known]]
        p = np.exp(x @ table) / np.exp(x @ table).sum(1, keepdims=True)
        right = np.mean(p.argmax(1) == y.argmax(1))
        return -np.log((p * y).sum(1)).mean(), right, x.T @ (p - y) / len(x)

    losses = []
    for rate, batches in zip(RATES, updates, strict=True):
        loss, _, gradient = measure([i for batch in batches for i in batch])
        losses.append(loss)
        table -= rate * gradient
    return table, losses, measure(np.arange(24))[:2]


@pytest.mark.parametrize(
    ("size", "precision", "error"), [(3, "float32", 1e-5), (2, "bfloat16", 0.02)]
)
def test_padded_sequences_train_as_in_one_process(workers, size, precision, error):
    table, losses, (loss, accuracy) = oracle(UPDATES)
    for weights, rows, test, dtypes in workers(size).run(train, precision):
        assert dtypes == (precision, "float32")
        np.testing.assert_allclose(weights, table, rtol=error)
        np.testing.assert_allclose([row["train_loss"] for row in rows], losses, rtol=error)
        assert [row["learning_rate"] for row in rows] == RATES
        expected = {"loss": loss, "accuracy": accuracy, "perplexity": np.exp(loss), "examples": 24}
        assert test == pytest.approx({f"test_{k}": v for k, v in expected.items()}, rel=error)


def test_float16_skips_a_batch_that_overflows_and_keeps_the_windows(workers):
    table, _, _ = oracle([UPDATES[0], UPDATES[1][1:], UPDATES[2]])
    for weights, rows, _, dtypes in workers(3).run(train, "float16", overflow=True):
        assert dtypes == ("float16", "float32") and rows[-1]["loss_scale"] == 1024
        np.testing.assert_allclose(weights, table, rtol=3e-3)


def test_a_classifier_is_refused_for_sequences():
    with pytest.raises(shoal.ConfigError, match=r"each of 5 positions.*model=transformer"):
        learner_for(shoal.create("model", "slp"))


def test_the_step_is_traced_once():
    with mock.patch.object(
        Learner, "_train_step", autospec=True, side_effect=Learner._train_step
    ) as step:
        learner_for(Bigrams())
    assert step.call_count == 1
