"""Declared state: reading and restoring it, and the trained model."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.training import assert_agree, batch, in_mode, network, values


class Anchored(shoal.Algorithm):
    """Has every kind of state, weights that differ, and a start that disturbs them."""

    centre = shoal.Replicated()
    trail = shoal.PerWorker("sum")
    count = shoal.PerWorker("mean", initial=1.0)

    def start(self):
        self.centre = self.worker.weights
        self.worker.weights = [w + 1 for w in self.worker.weights]

    def step(self, gradients):
        worker = self.worker
        self.trail = worker.blend(self.trail, gradients, 0.5, 1 / self.count)
        self.count += tf.cast(worker.rank + 1, tf.float64)
        worker.descend(self.trail)
        worker.every(2, self.follow)

    def follow(self):
        self.centre = self.worker.blend(
            self.centre, self.worker.mean(self.worker.weights), 0.5, 0.5
        )

    def trained(self):
        return self.centre


def through_a_file(state):
    file = io.BytesIO()
    np.savez(file, **state)
    file.seek(0)
    return np.load(file, allow_pickle=False)


@pytest.mark.parametrize(("mode", "stop"), [("eager", 3), ("graph", 7), ("xla", 4)])
def test_a_fresh_optimizer_continues_bit_for_bit(workers, mode, stop):
    def begin():
        x, optimizer = keras.Variable([1.0, 2.0]), keras.optimizers.Adam(0.1)
        optimizer.build([x])
        shoal.distribute(optimizer, shoal.Switch(Anchored(), Anchored(), at=2), accumulate=2)
        step = in_mode(mode, lambda: optimizer.apply([x * (1 + shoal.rank()) - 1], [x]))
        return [x, *optimizer.variables], optimizer, lambda n: [step() for _ in range(n)]

    def work():
        variables, optimizer, steps = begin()
        assert shoal.algorithm_state(optimizer) == {}
        steps(stop)
        saved, state = values(variables), through_a_file(shoal.algorithm_state(optimizer))
        steps(5)
        expected = values(variables, shoal.algorithm_state(optimizer).values())
        variables, optimizer, steps = begin()
        for variable, value in zip(variables, saved, strict=True):
            variable.assign(value)
        shoal.restore_algorithm_state(optimizer, state)
        steps(5)
        assert_agree([expected, values(variables, shoal.algorithm_state(optimizer).values())])
        return expected[0].tobytes(), dict(state)

    weights, states = zip(*workers(3).run(work), strict=True)
    assert len(set(weights)) == 3 and states[0]["updates"] == stop // 2
    names = {"replicated/before.centre/0", "per_worker/after.trail/0", "per_worker/after.count"}
    assert names < states[0].keys()


def test_a_session_continues_bit_for_bit_and_averages_to_the_trained_model(workers):
    def train(steps, restored=None):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.Variable([1.0, 2.0] if restored is None else restored[0])
            optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.1)
            shoal.distribute(optimizer, shoal.Switch(Anchored(), Anchored(), at=2))
            step = optimizer.minimize(tf.reduce_sum(x * x) * (1 + shoal.rank()))
            session.run(tf.compat.v1.global_variables_initializer())
            if restored:
                shoal.restore_algorithm_state(optimizer, restored[1], session)
            for _ in range(steps):
                session.run(step)
            own, state = session.run(x), shoal.algorithm_state(optimizer)
            session.run(shoal.average([x]))
            return own, state, session.run(x)

    for whole, resumed in workers(2).run(lambda: (train(6), train(3, train(3)))):
        assert_agree([[own, *state.values()] for own, state, _ in (whole, resumed)])
        assert_agree([[whole[1]["replicated/after.centre/0"]], [whole[2]], [resumed[2]]])


def test_an_optimizer_that_does_not_know_its_variables_takes_the_state_at_its_first_update(workers):
    def train(steps, start, state=None):
        x = tf.Variable(start)
        optimizer = shoal.distribute(tf.compat.v1.train.GradientDescentOptimizer(0.1), Anchored())
        shoal.restore_algorithm_state(optimizer, state or {})
        for _ in range(steps):
            optimizer.apply_gradients([(x * (1 + shoal.rank()), x)])
        return x.numpy(), shoal.algorithm_state(optimizer)

    results = workers(2).run(lambda: (train(6, [1.0])[0], train(3, *train(3, [1.0]))[0]))
    assert all(whole == resumed for whole, resumed in results)


def test_a_model_holds_the_trained_weights_and_continues_from_its_own(workers):
    def compiled():
        model = network(shoal.rank())
        model.compile(keras.optimizers.SGD(0.01, 0.5), "mse")
        model.optimizer.build(model.trainable_weights)
        return shoal.distribute(model, Anchored())

    def fit(model):
        model.fit(*batch(0, shoal.rank(), 12), batch_size=4, shuffle=False, verbose=0)
        return shoal.algorithm_state(model)

    def centre(state):
        return [state[f"replicated/centre/{i}"] for i in range(4)]

    def work():
        model, fresh = compiled(), compiled()
        state = fit(model)
        assert_agree([model.get_weights(), centre(state)])
        fresh.set_weights(model.get_weights())
        fresh.optimizer.set_weights(values(model.optimizer.variables))
        shoal.restore_algorithm_state(fresh, state)
        assert_agree([fit(model).values(), fit(fresh).values()])

        if shoal.rank() == 1:  # weights that the user assigns outlive the old centre
            model.set_weights([np.full_like(w, 7) for w in model.get_weights()])
        model.train_on_batch(*batch(0, 0))
        assert all((w == 7).all() for w in centre(shoal.algorithm_state(model)))

        fresh.layers[0].trainable = False  # and so do those that a later optimizer leaves frozen
        fresh.compile("sgd", "mse")
        shoal.distribute(fresh)
        fresh.set_weights([np.full_like(w, 0.5) for w in fresh.get_weights()])
        fit(fresh)
        assert (fresh.get_weights()[0] == 0.5).all()
        return state["own_weights/0"].tobytes()

    assert len(set(workers(2).run(work))) == 2


def test_averaged_lends_the_trained_model_and_a_switch_hands_it_on(workers):
    def work():
        x = keras.Variable([0.0])
        algorithm = shoal.Switch(Anchored(), shoal.create("optimizer", "sync_sgd"), at=2)
        optimizer = shoal.distribute(keras.optimizers.SGD(0.0), algorithm)
        seen = []
        for _ in range(3):
            optimizer.apply([tf.ones(1)], [x])
            with shoal.averaged([x]):
                trained = x.numpy().item()
            seen.append((trained, x.numpy().item()))
        return seen

    assert workers(2).run(work) == [[(0, 1), (0.5, 1), (0.5, 0.5)]] * 2


def test_the_wrong_state_is_refused():
    x, optimizer = keras.Variable([0.0]), shoal.distribute(keras.optimizers.SGD(), Anchored())
    optimizer.apply([tf.ones(1)], [x])
    state = shoal.algorithm_state(optimizer)
    assert len(optimizer.variables) == 2
    for wrong, message in [
        ({"updates": 1}, "lacks per_worker/count"),
        (state | {"replicated/z": 0}, "has replicated/z"),
        (state | {"replicated/centre/0": np.zeros(3)}, r"centre/0 has the shape \(3,\)"),
    ]:
        with pytest.raises(shoal.ConfigError, match=message):
            shoal.restore_algorithm_state(optimizer, wrong)
    with pytest.raises(shoal.PluginError, match="exists from start"):
        Anchored().count = 0
    with pytest.raises(shoal.PluginError, match="sum, mean, drop"):
        shoal.PerWorker("max")


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_assigning_one_item_of_state_changes_it(mode):
    class Tally(shoal.Algorithm):
        totals = shoal.PerWorker("sum")

        def step(self, gradients):
            self.totals[1] += gradients[1]

    variables = [keras.Variable([0.0]), keras.Variable([0.0])]
    optimizer = shoal.distribute(keras.optimizers.SGD(), Tally())
    step = in_mode(mode, lambda: optimizer.apply([tf.ones(1)] * 2, variables))
    step(), step()
    state = shoal.algorithm_state(optimizer)
    assert [state[f"per_worker/totals/{i}"].item() for i in (0, 1)] == [0, 2]


def test_gossip_every_few_updates_still_uses_every_graph(workers):
    class Sometimes(shoal.Algorithm):
        def step(self, gradients):
            self.worker.every(2, self.worker.mix_weights)

    def work():
        x, optimizer = keras.Variable([0.0]), shoal.distribute(keras.optimizers.SGD(), Sometimes())
        optimizer.apply([tf.ones(1)], [x])
        x.assign([4.0 * shoal.rank()])
        for _ in range(3):
            optimizer.apply([tf.ones(1)], [x])
        return x.numpy().item()

    hops = [(np.eye(3) + np.roll(np.eye(3), hop, 0)) / 2 for hop in (1, 2)]
    assert workers(3).run(work) == list(hops[1] @ hops[0] @ [0, 4, 8])


def test_weights_that_are_set_between_steps_are_evaluated_and_measurements_go_on(workers):
    def work():
        model = network()
        model.compile(keras.optimizers.SGD(0.1), "mse")
        meter = shoal.measure(shoal.distribute(model, "easgd"), extra_mean=True)
        model.train_on_batch(*batch(0, shoal.rank()))
        if shoal.rank() == 1:
            model.set_weights([np.full_like(w, 7) for w in model.get_weights()])
        model.test_on_batch(*batch(1, 0))
        assert all((w == 7).all() for w in model.get_weights())
        assert meter.read()["gradient_variance"] > 0
        with pytest.raises(shoal.ConfigError, match="already measures"):
            shoal.measure(model)

    workers(2).run(work)


def test_swapping_in_the_moving_average_leaves_training_as_it_was(workers):
    def work():
        losses = []
        for callbacks in ([], [keras.callbacks.SwapEMAWeights()]):
            keras.utils.set_random_seed(0)
            model = network()
            model.compile(keras.optimizers.SGD(0.02, use_ema=True, ema_momentum=0.9), "mse")
            shoal.distribute(model, "diloco", period=2)
            data = batch(0, shoal.rank())
            options = {"epochs": 4, "shuffle": False, "verbose": 0, "callbacks": callbacks}
            losses.append(model.fit(*data, validation_data=data, **options).history["loss"])
        return losses

    for plain, swapped in workers(2).run(work):
        assert swapped == plain
