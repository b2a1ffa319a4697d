"""save_checkpoint and restore_checkpoint, in users' own loops."""

import keras
import numpy as np
import pytest

import shoal
from shoal import plugins
from support.training import assert_agree, assert_close, batch, network, stepper, values

OPTIONS = {
    "adaptive_sgd": {"change_step": 1},
    "diloco": {"period": 3},
    "easgd": {"period": 3},
    "local_sgd": {"period": 3, "wire": "bfloat16"},
    "powersgd": {"rank": 1},
    "top_k": {"density": 0.3},
}
DETERMINISTIC = sorted(set(plugins.names("optimizer")) - {"pair_averaging"})


def begin(algorithm, seed, optimizer=None, **options):
    model = network(seed, keras.layers.Dropout(0.5, seed=seed))
    optimizer = optimizer or keras.optimizers.SGD(0.1, momentum=0.9)
    shoal.distribute(optimizer, algorithm, **options)
    optimizer.build(model.trainable_weights)
    step = stepper(model, optimizer, "eager")

    def train(steps):
        for number in steps:
            step(*batch(number, shoal.rank()))
        return values(model.variables, optimizer.variables)

    return model, optimizer, train


def twice(path, algorithm, optimizer=lambda: None, stop=2, **options):
    """What a run ends with, and what a new model ends with that continues it from `stop`."""
    model, first, train = begin(algorithm, 1, optimizer(), **options)
    train(range(stop))
    shoal.save_checkpoint(path, first, model.variables, step=stop)
    expected = train(range(stop, stop + 2))
    model, second, train = begin(algorithm, 2, optimizer(), **options)
    start = shoal.restore_checkpoint(path, second, model.variables)["step"]
    return expected, train(range(start, start + 2))


@pytest.mark.parametrize("algorithm", DETERMINISTIC)
def test_every_algorithm_continues_bit_for_bit_with_dropout(workers, tmp_path, algorithm):
    options = OPTIONS.get(algorithm, {})
    for runs in workers(2).run(twice, tmp_path / "state", algorithm, **options):
        assert_agree(runs)


def test_a_schedule_a_loss_scale_and_half_a_window_continue_too(workers, tmp_path):
    def optimizer():
        rate = keras.optimizers.schedules.CosineDecay(0.01, 3, warmup_target=0.1, warmup_steps=1)
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(rate), 4.0, 2)

    for runs in workers(3).run(twice, tmp_path / "state", "sma", optimizer, 3, accumulate=2):
        assert_agree(runs)


def test_dropout_masks_still_differ_by_rank_for_a_worker_that_joins(workers, tmp_path):
    def work(save):
        model, optimizer, train = begin("sync_sgd", 1 if save else shoal.rank())
        if save:
            train([0])
            shoal.save_checkpoint(tmp_path / "state", optimizer, model.variables)
        else:
            shoal.restore_checkpoint(tmp_path / "state", optimizer, model.variables)
        mask = np.asarray(model.layers[1](np.ones((20, 5), "f"), training=True))
        return values(model.weights), mask.tobytes()

    before, after = workers(2).run(work, True), workers(3).run(work, False)
    assert_agree([weights for weights, _ in before + after])
    assert len({mask for _, mask in after}) == 3
    assert [mask for _, mask in after[:2]] == [mask for _, mask in before]


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_the_trained_model_outlives_a_change_of_workers(workers, tmp_path, before, after):
    def work(algorithm, save):
        model, optimizer, train = begin(algorithm, shoal.rank())
        if save:
            train([0])
            shoal.save_checkpoint(tmp_path / "state", optimizer, model.variables)
        else:
            shoal.restore_checkpoint(tmp_path / "state", optimizer, model.variables)
        with shoal.averaged(model):
            trained = values(model.weights)
        assert all(np.isfinite(value).all() for value in train([1]))
        return trained

    for algorithm in ("push_sum", "diloco", "pair_averaging"):
        expected = workers(before).run(work, algorithm, True)[0]
        assert_close(workers(after).run(work, algorithm, False)[0], expected)


def test_an_optimizer_alone_brings_the_weights_that_it_trains(workers, tmp_path):
    def work(path):
        model, optimizer, train = begin("sync_sgd", 0)
        train([0])
        shoal.save_checkpoint(path, optimizer)
        other, optimizer, _ = begin("sync_sgd", 1)
        assert shoal.restore_checkpoint(path, optimizer) == {}
        return values(model.weights), values(other.weights)

    assert_agree(workers(2).run(work, tmp_path / "state")[1])


def test_fit_continues_from_a_callbacks_checkpoint(workers, tmp_path):
    def fit(seed, path):
        model = network(seed, keras.layers.Dropout(0.5, seed=seed))
        model.compile("adam", "mse", run_eagerly=True)
        shoal.distribute(model, "sma")
        notes = shoal.restore_checkpoint(path, model) or {"epoch": 0}

        def save(epoch, logs):
            if epoch == 0:
                shoal.save_checkpoint(path, model, epoch=epoch + 1)

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=save)]
        options = {"initial_epoch": notes["epoch"], "epochs": 2, "shuffle": False, "verbose": 0}
        model.fit(*batch(0, shoal.rank()), callbacks=callbacks, **options)
        return values(model.weights)

    assert_agree([w for seed in (1, 2) for w in workers(2).run(fit, seed, tmp_path / "state")])


def test_another_model_or_algorithm_is_refused_before_anything_is_assigned(workers, tmp_path):
    def work(path):
        model, optimizer, train = begin("sync_sgd", 0)
        train([0])
        shoal.save_checkpoint(path, optimizer, model.variables)
        with pytest.raises(shoal.ConfigError, match="kept as JSON"):
            shoal.save_checkpoint(path, optimizer, when=object())
        other, optimizer, train = begin("top_k", 1)
        with pytest.raises(shoal.CheckpointError, match="algorithm SyncSGD, and this is TopK"):
            shoal.restore_checkpoint(path, optimizer, other.variables)
        other, optimizer, train = begin("sync_sgd", 1, keras.optimizers.Adam())
        untouched = train([])
        with pytest.raises(shoal.CheckpointError, match=r"optimizer/3 is float32 \(5,\), and here"):
            shoal.restore_checkpoint(path, optimizer, other.variables)
        assert_agree([untouched, train([])])

    workers(2).run(work, tmp_path / "state")
