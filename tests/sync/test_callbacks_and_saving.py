"""Callbacks act alike on every rank, and files are the job's."""

import sys
import time
import warnings

import keras
import numpy as np
import pytest
from keras import callbacks, optimizers

import shoal
from support.commands import SHOAL, run, succeed, write
from support.training import (
    assert_agree,
    assert_close,
    assert_match,
    batch,
    dataset,
    joined,
    network,
    values,
)


def distributed(optimizer=None, algorithm="sync_sgd", **options):
    model = network(shoal.rank())
    model.compile(optimizer or optimizers.SGD(0.1), "mse", **options)
    return shoal.distribute(model, algorithm)


def own(steps):
    return dataset(batch(step, shoal.rank()) for step in steps)


def fit(model, data, **options):
    return model.fit(data, verbose=0, shuffle=False, **options).history


@pytest.mark.parametrize("place", ["first", "last", "rank 0 only"])
def test_reduce_lr_on_plateau_gives_one_history(workers, place):
    def run(model, data, validation, rank):
        rates = []
        record = callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: rates.append(float(model.optimizer.learning_rate))
        )
        reduce = callbacks.ReduceLROnPlateau(patience=0, factor=0.5, min_delta=0.08)
        chosen = {
            "first": [reduce, record],
            "last": [record, reduce],
            "rank 0 only": [record, reduce][: 2 - rank],
        }
        fit(model, data, epochs=6, validation_data=validation, callbacks=chosen[place])
        return values([rates], model.weights)

    def work():  # rank 0 validates on its training data, and improves; rank 1 does not
        return run(distributed(), own([0]), own([5 * shoal.rank()]), shoal.rank())

    oracle = network()
    oracle.compile(optimizers.SGD(0.1), "mse")
    expected = run(oracle, dataset([joined(0, 2)]), dataset([batch(0, 0), batch(5, 1)]), 0)
    assert 1 < len(set(expected[0])) < 6
    assert_match(workers(2).run(work), expected)


@pytest.mark.parametrize("algorithm", ["sync_sgd", "sma"])
@pytest.mark.parametrize("holder", [0, 2])
def test_early_stopping_on_one_rank_stops_and_restores_all(workers, holder, algorithm):
    def work():
        model, seen = distributed(algorithm=algorithm), []
        record = callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(values(model.weights))
        )
        stop = callbacks.EarlyStopping("loss", mode="max", patience=2, restore_best_weights=True)
        fit(
            model, own(range(3)), epochs=9, callbacks=[record, stop][: 1 + (shoal.rank() == holder)]
        )
        assert (len(seen), int(model.optimizer.iterations)) == (3, 9)
        assert_agree([values(model.weights), seen[0]])
        return values(model.weights)

    assert_agree(workers(3).run(work))


@pytest.mark.parametrize(("at_once", "updates"), [(1, 3), (2, 4)])
def test_terminate_on_nan_on_one_rank_stops_all_at_one_step(workers, at_once, updates):
    def work():
        batches = [batch(step, shoal.rank()) for step in range([9, 9, 1][shoal.rank()])]
        if shoal.rank() == 1:
            batches[2][1][0, 0] = np.nan
        model = distributed(steps_per_execution=at_once)
        fit(
            model,
            dataset(batches),
            epochs=2,
            callbacks=[callbacks.TerminateOnNaN()] * (shoal.rank() == 1),
        )
        return int(model.optimizer.iterations)

    assert workers(3).run(work) == [updates] * 3


def test_a_stop_on_one_rank_begins_no_further_step_on_the_others(workers):
    def work():
        model, events = distributed(), []

        def end(step, logs):
            events.append(("end", step))
            model.stop_training = shoal.rank() == 1 and step == 1

        def begin(step, logs):
            events.append(("begin", int(shoal.all_reduce(step, "max"))))

        hook = callbacks.LambdaCallback(on_train_batch_begin=begin, on_train_batch_end=end)
        with warnings.catch_warnings(action="error", category=UserWarning):
            history = fit(model, own(range(9)), epochs=2, steps_per_epoch=4, callbacks=[hook])
        return events, len(history["loss"]), model.stop_training

    events = [("begin", 0), ("end", 0), ("begin", 1), ("end", 1)]
    assert workers(3).run(work) == [(events, 1, True)] * 3


def test_rank_0_alone_may_validate_add_logs_and_be_slow(workers):
    def work():
        def dawdle(epoch, logs):
            logs["extra"] = 1.0
            time.sleep(0.3)

        model = distributed()
        extras = {
            "validation_data": own([7]),
            "callbacks": [callbacks.LambdaCallback(on_epoch_end=dawdle)],
        }
        history = fit(model, own(range(2)), epochs=2, **(extras if shoal.rank() == 0 else {}))
        if shoal.rank() == 0:
            with shoal.alone():
                assert model.evaluate(*batch(7, 0), verbose=0) == pytest.approx(
                    history["val_loss"][-1]
                )
        return values([history["loss"], history["val_loss"]])

    assert_agree(workers(3).run(work))


@pytest.mark.wide
def test_evaluating_on_rank_0_only_ends_the_job_with_the_remedy(tmp_path):
    script = """
        import keras, numpy as np, shoal
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        shoal.distribute(model).fit(np.ones(4), np.ones(4), verbose=0)
        if shoal.rank() == 0:
            model.evaluate(np.ones(4), np.ones(4))
    """
    result = run(*SHOAL, "run", sys.executable, write(tmp_path / "script.py", script))
    assert result.returncode == 1 and "shoal.alone()" in result.stderr


def test_files_are_written_once_and_hold_the_evaluated_model(workers, tmp_path):
    def work():
        model = distributed(algorithm="sma")
        writers = [
            callbacks.ModelCheckpoint(tmp_path / "epoch{epoch}.keras"),
            callbacks.CSVLogger(tmp_path / "shared.csv", append=True),
            callbacks.CSVLogger(tmp_path / f"rank{shoal.rank()}.csv"),
        ]
        history = fit(model, own(range(3)), epochs=2, validation_data=own([8]), callbacks=writers)
        model.save(tmp_path / "everyone.keras")
        if shoal.rank() == 0:
            model.save(tmp_path / "root.keras")
        return history["val_loss"], getattr(writers[0], "_model", None) is not None

    losses, wrote = zip(*workers(3).run(work), strict=True)
    assert wrote == (True, False, False)
    assert len((tmp_path / "shared.csv").read_text().splitlines()) == 3
    assert len(list(tmp_path.iterdir())) == 8
    for name, epoch in [("epoch1", 0), ("epoch2", 1), ("everyone", 1), ("root", 1)]:
        loss = keras.saving.load_model(tmp_path / f"{name}.keras").evaluate(
            *joined(8, 3), verbose=0
        )
        assert loss == pytest.approx(losses[0][epoch], 1e-5)


@pytest.mark.wide
def test_a_saved_model_opens_without_shoal(workers, tmp_path):
    def work():
        model = network(
            0, keras.layers.BatchNormalization(synchronized=True), keras.layers.Dropout(0.1)
        )
        model.compile("adam", "mse")
        fit(shoal.distribute(model, "sma", accumulate=2), own(range(6)))
        model.save(tmp_path / "model.keras")

    workers(2).run(work)
    script = f"""
        import sys, warnings
        sys.modules["shoal"] = None
        import keras, numpy as np
        warnings.simplefilter("error", UserWarning)
        model = keras.saving.load_model({str(tmp_path / "model.keras")!r})
        model.train_on_batch(np.ones((2, 4)), np.ones((2, 2)))
        print(int(model.optimizer.iterations))
    """
    assert succeed(sys.executable, write(tmp_path / "script.py", script)).stdout == "4\n"


@pytest.mark.parametrize("variant", ["plain", "mixed precision", "plugin"])
@pytest.mark.parametrize(
    "pause", [pytest.param(1, marks=pytest.mark.wide), 4]
)  # in the warm-up, and in the decay
def test_saving_and_loading_continues_exactly(workers, tmp_path, variant, pause):
    class Late(shoal.Algorithm):
        """Depends on the number of updates."""

        def step(self, gradients):
            scale = keras.ops.cast(self.worker.updates + 1, "float32")
            self.worker.descend([g * scale for g in self.worker.mean(gradients)])

    def work():
        def wrap(model):
            return shoal.distribute(model, Late() if variant == "plugin" else "sync_sgd")

        def start():
            model = network(shoal.rank())
            schedule = optimizers.schedules.CosineDecay(
                0.001, 4, warmup_target=0.05, warmup_steps=2
            )
            model.compile(optimizers.Adam(schedule), "mse")
            return wrap(model)

        keras.config.set_dtype_policy(
            "mixed_float16" if variant == "mixed precision" else "float32"
        )
        whole, first = start(), start()
        fit(whole, own(range(6)))
        fit(first, own(range(pause)))
        if shoal.rank() == 0:
            first.save(tmp_path / "paused.keras")
        shoal.barrier()
        second = wrap(keras.saving.load_model(tmp_path / "paused.keras"))
        keras.config.set_dtype_policy("float32")
        fit(second, own(range(pause, 6)))
        assert int(second.optimizer.iterations) > 0
        assert_agree([values(m.weights, m.optimizer.variables) for m in (whole, second)])

    workers(2).run(work)


def test_weights_that_one_rank_loads_between_fits_reach_all(workers):
    def work():
        model = distributed()
        fit(model, own([0]))
        if shoal.rank() == 0:
            model.set_weights(network(42).get_weights())
        fit(model, own([1]))
        return values(model.weights)

    oracle = network(42)
    oracle.compile(optimizers.SGD(0.1), "mse")
    oracle.train_on_batch(*joined(1, 3))
    assert_match(workers(3).run(work), values(oracle.weights))


def test_backup_and_restore_resumes_every_rank(workers, tmp_path):
    def work():
        def attempt(crash_at):
            def crash(epoch, logs):
                if epoch == crash_at:
                    raise KeyboardInterrupt

            model = distributed(optimizers.Adam(0.05))
            hooks = [
                callbacks.BackupAndRestore(tmp_path / "backup"),
                callbacks.LambdaCallback(on_epoch_begin=crash),
            ]
            return len(fit(model, own(range(2)), epochs=4, callbacks=hooks)["loss"]), values(
                model.weights
            )

        _, uninterrupted = attempt(None)
        with pytest.raises(KeyboardInterrupt):
            attempt(3)
        epochs, resumed = attempt(None)
        assert epochs == 1
        assert_close(resumed, uninterrupted)

    workers(2).run(work)
