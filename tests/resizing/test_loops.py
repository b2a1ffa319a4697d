"""Resizing in users' own loops, on one host and over MPI."""

import time

import numpy as np
import pytest

import shoal
from support.mpi import on_hosts
from support.pool import Pool
from support.resizing import run_elastic

# The workers in each step.
SIZES = [2, 2, 4, 4, 1, 1, 3, 3]
ROWS = 12


def steps(sizes, **options):
    for step in shoal.elastic(range(len(sizes)), workers=sizes[0], **options):
        yield step
        shoal.resize(sizes[min(step + 1, len(sizes) - 1)])


@pytest.fixture(scope="module")
def over_mpi():
    pool = Pool(4, launcher=on_hosts("aabb"))
    yield pool
    pool.close()


def count():
    seen, state = [], {"read": 0}
    for step in steps(SIZES, state=state):
        if not shoal.is_spare():
            ranks = shoal.all_gather(np.array(shoal.rank())).tolist()
            seen.append((step, shoal.size(), shoal.local_size(), ranks, state["read"]))
        state["read"] += shoal.size()
        if step == 1:
            shoal.set_topology("ring")
    return seen, type(shoal.world().topology).__name__


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_joiners_learn_the_position_the_state_and_the_topology(workers, over_mpi, hosts):
    results = run_elastic((workers(4) if hosts == "aaaa" else over_mpi), count)
    assert results[3] is None
    for rank, (seen, topology) in enumerate(results[:3]):
        assert topology == "Ring"
        assert seen == [
            (step, n, hosts[:n].count(hosts[rank]), list(range(n)), sum(SIZES[:step]))
            for step, n in enumerate(SIZES)
            if rank < n
        ]


def follow_a_schedule():
    policies, sizes = shoal.adapt(None, "size_schedule", schedule="1:2,3:2,2:2"), []
    for step in shoal.elastic(range(6), workers=1):
        sizes.append(shoal.all_reduce(1))
        policies.look(step + 1)
    return sizes, list(map(str, policies.actions))


def test_a_policy_resizes_a_loop_and_joiners_get_its_state(workers):
    first, second, third = run_elastic(workers(3), follow_a_schedule)
    assert first[0] == [1, 1, 3, 3, 2, 2] and second[1] == first[1] and third is None


def look_often_in_a_step():
    policies, sizes = shoal.adapt(None, "size_schedule", schedule="2:1,3:1,2:1"), []
    for epoch in shoal.elastic(range(2), workers=2):
        sizes.append(shoal.size())
        for update in range(3):  # as fit does
            policies.look(3 * epoch + update)
    return sizes, [action.text for action in policies.actions]


def test_a_policy_can_take_back_a_resize_that_has_not_been_made(workers):
    outcome = [2, 2], ["workers 2 -> 3", "workers 3 -> 2"]
    assert run_elastic(workers(3), look_often_in_a_step) == [outcome, outcome, None]


def broadcast_from_rank_1():
    import tensorflow as tf

    traced = tf.function(lambda x: shoal.broadcast(x, root=1))
    traced.get_concrete_function(tf.constant(0))
    seen = []
    for step in steps([1, 2]):
        shoal.set_topology("ring")  # for which no size has been planned
        if step:
            seen.append(int(traced(tf.constant(shoal.rank()))))
    return seen


def test_a_traced_broadcast_outlasts_the_absence_of_its_root(workers):
    assert run_elastic(workers(3), broadcast_from_rank_1) == [[1], [1], None]


def choose_a_topology_alone():
    pair = shoal.world().subgroup([1, 0])
    for step in steps([1, 1, 2]):
        if step == 1:
            shoal.set_topology("mine")
    return [
        (type(g.topology).__name__, shoal.all_reduce(1, group=g)) for g in (shoal.world(), pair)
    ]


def test_a_joiner_gets_a_topology_from_a_folder_that_it_has_not_read(own_workers, tmp_path):
    (tmp_path / "topologies").mkdir()
    (tmp_path / "topologies/mine.py").write_text(
        "from shoal_plugins.topologies.ring import Ring\nclass Mine(Ring): ...\n"
    )
    pool = own_workers(2, SHOAL_PLUGIN_PATH=str(tmp_path))
    assert run_elastic(pool, choose_a_topology_alone) == [[("Mine", 2)] * 2] * 2


def sleep_through(seconds):
    start = None
    for step in steps([1, 4]):
        if step == 0:
            start = time.process_time()
            time.sleep(0 if shoal.is_spare() else seconds)
    return time.process_time() - start


@pytest.mark.wide
def test_spares_use_no_core_and_have_no_timeout(own_workers):
    used = run_elastic(own_workers(4, SHOAL_TIMEOUT="1.5"), sleep_through, 2.5)
    assert max(used) < 0.25


def be_refused():
    def refusal(size):
        with pytest.raises(shoal.ConfigError) as caught:
            shoal.resize(size)
        return str(caught.value)

    messages = [refusal(2)]
    for step in shoal.elastic(range(2)):
        if step == 0:
            messages += map(refusal, (0, 2.5, 4))
            shoal.set_tree([0, 0, 1])
            messages.append(refusal(2))
    return messages, shoal.all_reduce(1)


def test_what_cannot_work_is_refused_and_changes_nothing(workers):
    for messages, total in run_elastic(workers(3), be_refused):
        remedies = ["shoal.elastic", "from 1", "from 1", "--max-workers 4", "such as auto"]
        assert [remedy in text for remedy, text in zip(remedies, messages, strict=True)] == [1] * 5
        assert total == 3


def disagree():
    for _ in shoal.elastic(range(2)):
        shoal.resize(1 + shoal.rank() % 2)


def test_workers_that_ask_for_different_sizes_hear_so(workers):
    def attempt():
        with pytest.raises(shoal.ConfigError, match=r"sizes \[1, 2, 1\]"):
            disagree()
        return shoal.size()

    assert run_elastic(workers(3), attempt) == [3, 3, 3]


def train(sizes, algorithm, mode, options):
    import keras

    from support import training

    model, optimizer = training.network(shoal.rank()), keras.optimizers.Adam(0.05)
    if sizes:
        shoal.distribute(optimizer, algorithm, **options)
    step_once = training.stepper(model, optimizer, mode)
    if not sizes:
        for step in range(len(SIZES)):
            step_once(*training.batch(step, 0, ROWS))
        return training.values(model.weights, optimizer.variables)
    meter = shoal.measure(optimizer, None)
    for step in steps(sizes, variables=model.variables):
        x, y = training.batch(step, 0, ROWS)
        step_once(x[shoal.rank() :: shoal.size()], y[shoal.rank() :: shoal.size()])
    row = meter.read()
    shoal.average(model)
    return training.values(model.weights, optimizer.variables), row


@pytest.mark.parametrize("where", ["host", pytest.param("mpi", marks=pytest.mark.slow)])
def test_2_4_1_3_workers_match_one_process(workers, over_mpi, where):
    from support import training

    pool = workers(4) if where == "host" else over_mpi
    results = run_elastic(pool, train, SIZES, "sync_sgd", "graph", {})
    training.assert_match([values for values, _ in results[:3]], train(None, None, "eager", {}))


@pytest.mark.wide
def test_a_compiled_gather_follows_the_size(workers):
    from support import training

    results = run_elastic(workers(4), train, [2, 3] * 4, "top_k", "xla", {"density": 1})
    training.assert_match([values for values, _ in results[:3]], train(None, None, "eager", {}))


def carry(algorithm, options):
    """The sums over the workers of the weights and of the algorithm's state, around each resize."""
    import keras
    import tensorflow as tf

    weights = keras.Variable(np.arange(48, dtype="f").reshape(6, 8) / 48)
    optimizer = shoal.distribute(keras.optimizers.SGD(0.1, 0.5), algorithm, **options)
    pull = tf.function(lambda target: optimizer.apply([weights - target], [weights]))

    def look():
        state = shoal.algorithm_state(optimizer) | {"weights": weights.numpy()}
        return {name: shoal.all_gather(np.asarray(array)) for name, array in state.items()}

    looks = []
    for step in steps([2, 4, 1, 3, 2]):
        looks += [look()] if step else []
        pull(
            tf.constant(np.random.default_rng([step, shoal.rank()]).normal(size=(6, 8)), "float32")
        )
        looks.append(look())
    return looks, pull.experimental_get_tracing_count()


OPTIONS = {
    "adaptive_sgd": {"change_step": 2, "after": "pair_averaging"},
    "diloco": {"period": 3},
    "easgd": {"period": 2},
    "local_sgd": {"period": 3},
    "powersgd": {"rank": 1},
    "top_k": {"density": 0.1},
}
QUICK = ("pair_averaging", "push_sum", "top_k")
SUMMED = ("per_worker/error", "per_worker/examples")


def check_carried(pool, algorithm):
    results = run_elastic(pool, carry, algorithm, OPTIONS.get(algorithm, {}))
    looks, traces = results[0]
    assert traces == results[1][1] <= 2  # TensorFlow traces twice where variables are created
    assert [len(look["weights"]) for look in looks] == [2, 4, 4, 1, 1, 3, 3, 2, 2]
    for before, after in zip(looks[::2], looks[1::2], strict=False):
        assert before.keys() == after.keys()
        for name in before:
            kept = np.sum if name.startswith(SUMMED) else np.mean
            np.testing.assert_allclose(kept(after[name], 0), kept(before[name], 0), atol=1e-6)
            if name.startswith("replicated/"):
                assert (after[name] == before[name][0]).all()
    assert not np.allclose(looks[-1]["weights"], looks[-2]["weights"])


@pytest.mark.parametrize(
    "algorithm",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in shoal.plugins.names("optimizer")
    ],
)
def test_state_merges_by_its_mark_with_no_new_trace(workers, algorithm):
    check_carried(workers(4), algorithm)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["pair_averaging", "gossip"])
def test_the_store_and_gossip_follow_across_hosts(over_mpi, algorithm):
    check_carried(over_mpi, algorithm)


def fit(sizes):
    import keras

    from support import training

    model = training.network(shoal.rank() if sizes else 0)
    model.compile(keras.optimizers.SGD(0.1, 0.5), "mse", jit_compile=False)
    if sizes:
        shoal.distribute(model)
    for epoch in steps(sizes) if sizes else range(3):
        x, y = (part[shoal.rank() :: shoal.size()] for part in training.batch(epoch, 0, ROWS))
        model.fit(x, y, batch_size=ROWS, initial_epoch=epoch, epochs=epoch + 1, verbose=0)
    return training.values(model.weights)


@pytest.mark.wide
def test_fit_resizes_between_epochs(workers):
    from support import training

    training.assert_match(run_elastic(workers(3), fit, [2, 1, 3]), fit(None))
