"""Running policies in loops of bare collectives, in training loops and in fit."""

import json
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.checking import check
from support.commands import write
from support.training import assert_match, batch, dataset, join, network, stepper, values


def policy(look, every=2, start=lambda self: None):
    return type("Trial", (shoal.Policy,), {"every": every, "look": look, "start": start})()


def test_policies_look_in_order_when_due_and_cost_no_collective_otherwise(workers):
    def work():
        def grow(self):
            self.training.set_global_batch_size(self.training.global_batch_size + 1)

        def note(self):
            self.state.setdefault("seen", []).append(self.training.global_batch_size)

        second = policy(note, every=4)
        policies = shoal.adapt(None, policy(grow, every=3), second, batch_size=10)
        quiet = []
        for step in [0, 0, 1, 2, 3, 4, 5, 9]:
            before = shoal.world().messages_sent
            policies.look(step)
            quiet += [step] * (shoal.world().messages_sent == before)
        return quiet, second.state["seen"], str(policies.actions[-1])

    last = "step 9: trial: global batch size 32 -> 33"
    assert workers(3).run(work) == [([0, 1, 2, 5], [31, 32, 33], last)] * 3


@pytest.mark.parametrize(
    ("look", "message"),
    [
        (
            lambda self: self.training.set_global_batch_size(8 + shoal.rank() // 2),
            "disagree on the next global_batch_size: rank 0 has 8, and rank 2 has 9",
        ),
        (lambda self: self.state.update(rank=shoal.rank()), "disagree on the state of trial"),
        (lambda self: self.state.update(seen={1}), "must be JSON: {1} is not a number"),
        (lambda self: self.training.set_accumulate(1.5), "cannot set accumulate to 1.5"),
        (lambda self: self.training.set_topology("rng"), "Did you mean"),
    ],
)
def test_a_faulty_decision_is_an_error_on_every_rank(workers, look, message):
    def work():
        with pytest.raises(shoal.ShoalError) as error:
            shoal.adapt(None, policy(look), batch_size=4).look(0)
        return str(error.value)

    assert all(message in text for text in workers(3).run(work))


@pytest.mark.parametrize("mode", ["xla", "fit"])
def test_a_changing_accumulation_matches_one_process_on_the_joined_batches(workers, mode):
    windows = [range(1), range(1, 4), range(4, 6), range(6, 7)]

    def work():
        def look(self):
            self.training.set_accumulate(len(windows[self.training.step]))
            self.training.set_topology("ring" if self.training.step == 1 else None)

        model = network(shoal.rank())
        model.compile(keras.optimizers.SGD(0.1), "mse")
        trial = policy(look, 1, lambda self: self.training.allow_accumulation())
        policies = shoal.adapt(shoal.distribute(model), trial)
        if mode == "fit":
            model.fit(dataset(batch(i, shoal.rank()) for i in range(7)), verbose=0, shuffle=False)
            return values(model.weights)
        step, traces = stepper(model, model.optimizer, mode), set()
        for update, window in enumerate(windows):
            policies.look(update)
            for i in window:
                step(*batch(i, shoal.rank()))
                traces.add(step.experimental_get_tracing_count())
        assert len(traces) == 1
        return values(model.weights)

    oracle = network()
    step = stepper(oracle, keras.optimizers.SGD(0.1), "eager")
    for window in windows:
        step(*join(batch(i, rank) for i in window for rank in range(3)))
    assert_match(workers(3).run(work), values(oracle.weights))


@pytest.mark.parametrize(
    ("noise", "options", "expected"),
    [
        (1000, {"largest": 100}, [12, 24, 48, 96, 100, 100]),
        (1000, {"largest": 100, "by": "accumulation"}, [12, 24, 48, 96, 96, 96]),
        (100, {"ratio": 0.5}, [12, 24, 48, 48, 48, 48]),
        (1, {}, [12] * 6),
    ],
)
def test_the_batch_doubles_up_to_the_noise_scale_and_its_bound(noise, options, expected):
    grower = shoal.create("policy", "noise_scale_batch", **options)
    run = grower.training = mock.Mock(global_batch_size=12, accumulate=1)
    run.noise_scale.return_value = noise
    run.set_global_batch_size = lambda size: setattr(run, "global_batch_size", size)
    run.set_accumulate = lambda count: setattr(run, "accumulate", count)
    for size in expected:
        assert run.global_batch_size * run.accumulate == size
        grower.look()


def test_a_policy_sees_the_meters_noise_scale_and_a_checkpoint_keeps_it(workers, tmp_path):
    def work():
        def build():
            model = network()
            model.compile(keras.optimizers.SGD(0.01), "mse")
            trial = policy(
                lambda self: self.state.update(scale=self.training.noise_scale()),
                start=lambda self: self.training.measure_gradients(),
            )
            return model, trial, shoal.adapt(shoal.distribute(model), trial, batch_size=4)

        model, trial, policies = build()
        step = stepper(model, model.optimizer)
        for update in range(4):
            step(*map(tf.constant, batch(update, shoal.rank())))
        policies.look(4)
        shoal.save_checkpoint(tmp_path / "saved.zip", model)
        other, resumed, continued = build()
        shoal.restore_checkpoint(tmp_path / "saved.zip", other)
        assert json.dumps(continued.state()) == json.dumps(policies.state())
        measured = shoal.measure(model, None).read()["gradient_noise_scale"]
        return trial.state["scale"], resumed.training.noise_scale(), measured

    assert len(set(np.ravel(workers(2).run(work)))) == 1


@pytest.mark.parametrize("schedule", ["2:3,4:2,9:0,1:1", " 2 : 3, 4:2,1:1,", ["2:3", "4:2", "1:1"]])
def test_a_size_schedule_looks_only_where_its_stages_meet(schedule):
    sizes = shoal.create("policy", "size_schedule", schedule=schedule)
    sizes.training, step, seen = mock.Mock(), 0, {}
    while step is not None:
        sizes.training.step = step
        sizes.look()
        seen[step], step = sizes.training.resize.call_args.args[0], sizes.next_look(step)
    assert seen == {0: 2, 3: 4, 5: 1}


@pytest.mark.parametrize("schedule", ["", "2", "0:5", "2:-1", "2:5;3:5"])
def test_a_bad_size_schedule_is_refused(schedule):
    with pytest.raises(shoal.ConfigError, match="WORKERS:UPDATES"):
        shoal.create("policy", "size_schedule", schedule=schedule)


def test_the_check_finds_a_memory_outside_the_state(workers, tmp_path):
    source = """
        import shoal
        class Forgetful(shoal.Policy):
            every, looks = 10, 0
            def look(self):
                self.looks += 1
                self.training.set_global_batch_size(3 * self.looks)
    """
    write(tmp_path / "policies/forgetful.py", source)
    found = check(workers(3), "policy", "forgetful", folder=tmp_path)
    assert [verdict.status for verdict in found.values()] == ["ok", "ok", "FAILED"]
    assert "self.state" in found["resumes"].detail
