"""The collectives on tensors: eager, in graphs, under XLA and in sessions."""

import json
import sys

import numpy as np
import pytest
import tensorflow as tf

import shoal
from shoal import ops
from shoal.comm.store import Store
from support.commands import SHOAL, run, succeed, write
from support.training import in_mode

MODES = ["eager", "graph", "xla"]
TYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int32", "int64", "uint8", "uint64"]


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("mode", MODES)
def test_each_collective_takes_a_list_of_mixed_tensors(workers, mode, size):
    def check():
        def values(rank):
            grids = [tf.cast(np.arange(6).reshape(2, 3) + 2 * rank, dtype) for dtype in TYPES]
            return [
                *grids,
                tf.constant(2.0 * rank),
                tf.zeros((0, 4)),
                tf.range(200_000.0) + 2 * rank,
            ]

        def body(x):
            shoal.barrier()
            reductions = [shoal.all_reduce(x, op) for op in ("sum", "mean", "min", "max")]
            return *reductions, shoal.broadcast(x, 1), shoal.all_gather(x)

        own = values(shoal.rank())
        results = in_mode(mode, body)(own)
        oracles = [np.sum, np.mean, np.min, np.max, lambda x, _: x[1], lambda x, _: x]
        for i, parts in enumerate(zip(*map(values, range(size)), strict=True)):
            stacked = np.stack([part.numpy().astype(float) for part in parts])
            for result, oracle in zip(results, oracles, strict=True):
                assert result[i].dtype == own[i].dtype
                np.testing.assert_array_equal(result[i].numpy().astype(float), oracle(stacked, 0))
            np.testing.assert_array_equal(own[i], parts[shoal.rank()])  # inputs are left alone

    workers(size).run(check)


def test_a_list_is_one_op_with_known_shapes():
    graph = (
        tf.function(lambda x: shoal.all_reduce(x)).get_concrete_function([tf.ones(3)] * 20).graph
    )
    assert [op.type for op in graph.get_operations()].count("ShoalCommunicate") == 1
    assert [output.shape for output in graph.outputs] == [(3,)] * 20


@pytest.mark.parametrize("mode", MODES)
def test_variables_weights_blends_and_unknown_shapes(workers, mode):
    def check():
        rank = shoal.rank()
        variable = tf.Variable([1.0, 2.0 * rank])

        def body(x, weight):
            mean = shoal.all_reduce(tf.transpose(x), "mean", weight=weight)
            return (
                mean,
                shoal.blend(variable, shoal.all_reduce(variable), 0.5, weight),
                shoal.all_reduce([x, x]),
            )

        signature = [tf.TensorSpec([None, 2]), tf.TensorSpec([])]
        function = in_mode(mode, body, input_signature=signature)
        for rows in (1, 3):
            x = tf.reshape(tf.range(2.0 * rows), (rows, 2))
            mean, blended, twice = function(x * rank, tf.constant(float(rank)))
            np.testing.assert_allclose(mean, x.numpy().T * 5 / 3, 1e-6)
            np.testing.assert_array_equal(blended, [0.5 + 3 * rank, rank + 6 * rank])
            np.testing.assert_array_equal(twice, [3 * x, 3 * x])
        assert variable.numpy().tolist() == [1, 2 * rank]

    workers(3).run(check)


def test_a_tensor_keeps_its_subnormals_and_can_meet_an_array(workers):
    def check():
        x = np.full(100, 1e-40, np.float32)
        reduce = lambda x: shoal.all_reduce(x, "mean")  # noqa: E731
        return (
            np.asarray(tf.function(reduce)(x) if shoal.rank() else reduce(x)).tobytes()
            == x.tobytes()
        )

    assert all(workers(2).run(check))


def test_a_trace_follows_a_later_change_of_topology(workers):
    def sent():
        shoal.all_reduce(tf.ones(1))  # a first trace that creates a variable is done twice
        function = tf.function(
            lambda: shoal.broadcast(shoal.all_reduce(tf.ones(3 * 4096)), 2), jit_compile=True
        )
        counts = []
        for topology in ("star", "ring", "auto"):
            shoal.set_topology(topology)
            before = shoal.world().bytes_sent
            assert set(function().numpy()) == {3}
            counts.append(shoal.world().bytes_sent - before)
        return counts, function.experimental_get_tracing_count()

    (star, ring, _), traces = workers(3).run(sent)[1]
    assert (star, traces) == (3 * 4096 * 4, 1)
    assert ring > star


def traced(mode, body):
    """`body` of one integer, which a trace must not bake in."""
    if mode != "session":
        function = in_mode(mode, body, input_signature=[tf.TensorSpec((), tf.int64)])
        return lambda n: tf.nest.map_structure(np.asarray, function(tf.constant(n, tf.int64)))
    with tf.Graph().as_default():
        number = tf.compat.v1.placeholder(tf.int64, ())
        fetches, session = body(number), tf.compat.v1.Session()
    return lambda n: session.run(fetches, {number: n})


@pytest.mark.parametrize("mode", [*MODES, "session"])
def test_steps_peers_and_graphs_are_looked_up_at_run_time(workers, mode):
    class Lopsided(shoal.GraphTopology):
        def graphs(self, cluster):
            yield [(0, 1), (1, 2), (2, 0), (0, 2)]

    def check():
        rank = shoal.rank()

        def body(step):
            x = tf.constant([6.0 * rank])
            kept = ops.mix(shoal.world(), [x], step, wire="bfloat16", overwrite=False)[0]
            swapped = shoal.exchange(x, (rank + step) % 3, (rank - step) % 3)
            return tf.concat([shoal.mix(x, step), kept, shoal.mix(x, step, True), swapped], 0)

        function = traced(mode, body)
        results = [function(0), function(1)]
        shoal.set_topology("star")
        results.append(function(2))
        shoal.set_topology(Lopsided())
        with pytest.raises((shoal.ConfigError, tf.errors.OpError), match="Lopsided cannot be"):
            function(0)
        shoal.set_topology("auto")
        return results

    assert np.transpose(workers(3).run(check), (1, 2, 0)).tolist() == [
        [[6, 3, 9]] * 3 + [[0, 6, 12]],
        [[3, 9, 6]] * 3 + [[12, 0, 6]],
        [[6, 4, 8], [6, 4, 8], [9, 3, 6], [6, 12, 0]],
    ]


@pytest.mark.parametrize("wire", [None, "float16"])
def test_a_mean_takes_a_share_of_the_result_in_place(workers, wire):
    class Relay(shoal.Topology):
        def rounds(self, cluster):  # rank 0 sends the result twice, and rank 1 gets it twice
            yield [shoal.Add(1, 0), shoal.Add(2, 0)]
            yield [shoal.Copy(0, 1)]
            yield [shoal.Copy(1, 2), shoal.Copy(0, 1)]

    def check():
        base = np.arange(400_000, dtype=np.float32) % 100

        def body(quarters):
            own = base + tf.cast(4 * shoal.rank() + 0 * quarters, tf.float32)
            parts = [own[:7], own[7:]]
            options = {"share": quarters / 4, "wire": wire}
            return ops.collective(shoal.world(), "all_reduce", parts, "mean", **options)[0]

        for function in traced("graph", body), traced("xla", body):
            for topology in (Relay(), "ring", "auto"):
                shoal.set_topology(topology)
                assert (np.concatenate(function(1)) == base + 3 * shoal.rank() + 1).all()

    workers(3).run(check)


@pytest.mark.parametrize("mode", ["arrays", *MODES, "session"])
def test_dot_products_and_casts(mode):
    xs = [np.random.default_rng(0).normal(size=(50, 7)).astype(dtype) for dtype in TYPES[:4]]
    xs += [np.zeros((0, 2), np.float32), np.float32(1e30)]

    def body(_):
        x = xs if mode == "arrays" else list(map(tf.constant, xs))
        products = shoal.dot([*x, None], [*(-value for value in xs), None])
        return products, shoal.squared_norm(x[2]), [shoal.cast(x[:5], dtype) for dtype in TYPES[:4]]

    products, norm, casts = body(0) if mode == "arrays" else traced(mode, body)(0)
    squares = np.array([np.sum(x.astype(float) ** 2) for x in xs])
    np.testing.assert_allclose(products, -squares, 1e-13, strict=True)
    np.testing.assert_allclose(norm, squares[2], 1e-13, strict=True)
    for dtype, results in zip(TYPES, casts, strict=False):
        for x, result in zip(xs, results, strict=False):
            np.testing.assert_array_equal(result, x.astype(dtype), strict=True)


@pytest.mark.parametrize("ones", [np.ones, tf.ones])
def test_kernels_refuse_what_they_cannot_take(ones):
    for message, call in {
        "cannot multiply": lambda: shoal.dot(ones(2), ones(3)),
        "different lengths": lambda: shoal.dot([ones(2)], []),
        "int32": lambda: shoal.squared_norm(ones(2, "int32")),
        "int8": lambda: shoal.cast(ones(2), "int8"),
    }.items():
        with pytest.raises((shoal.ShoalError, tf.errors.OpError), match=message):
            call()


@pytest.mark.parametrize("mode", [*MODES, "session"])
def test_a_fetch_tells_its_version_and_is_counted(workers, tmp_path, mode):
    def check():
        group = shoal.world()
        store, rank = Store(group, [40]), group.rank

        def body(version):
            own = [tf.fill([10], float(rank))]
            published = ops.publish(store, own, version + rank)
            with tf.control_dependencies([published]):
                met = ops.collective(group, "barrier", [])[1]
            with tf.control_dependencies([met]):
                return ops.fetch(store, own, 1 - rank, 0, 1)

        function, results = traced(mode, body), []
        with shoal.timeline(tmp_path / "timeline.json"):
            for version in (7, 2**40):
                shoal.barrier()
                before = group.bytes_sent, group.messages_sent
                [theirs], number = function(version)
                sent = group.bytes_sent - before[0], group.messages_sent - before[1]
                results.append((theirs[0], number - version, *sent))
        return results

    assert workers(2).run(check) == [[(1, 1, 40, 2)] * 2, [(0, 0, 40, 2)] * 2]
    events = json.loads((tmp_path / "timeline.json").read_text())
    assert [
        (event["name"], event["args"]["version"], event["args"]["bytes"])
        for event in events
        if event["pid"] == 0 and "version" in event["args"]
    ] == [("publish", 7, 40), ("fetch", 8, 40), ("publish", 2**40, 40), ("fetch", 2**40 + 1, 40)]


def delayed(value, work):
    """`value`, ready only after some work, so that a free scheduler would take others first."""
    busy = tf.random.stateless_uniform((work, work), (1, 2))
    return value + tf.floor(tf.minimum(tf.abs(tf.reduce_sum(busy @ busy)), 0.5))


@pytest.mark.wide
def test_independent_collectives_keep_program_order_on_many_threads(own_workers):
    def check():
        rank = shoal.rank()
        works = [1 + 300 * ((i + rank) % 2) for i in range(6)]
        flags = [tf.Variable(True) for _ in works]

        def straight():
            return [shoal.all_reduce(delayed(float(i), work)) for i, work in enumerate(works)]

        def branched():
            def branch(i):
                def reduce():
                    one = tf.cast(flags[i], tf.float32)  # each branch has a variable of its own
                    return shoal.all_reduce(delayed(float(i), works[i]) * one)

                return tf.cond(flags[i], reduce, lambda: 0.0)

            return [branch(i) for i in range(6)]

        expected = [0, 2, 4, 6, 8, 10]
        for mode in ("graph", "xla"):
            for body in (straight, branched):
                function = in_mode(mode, body)
                for _ in range(10):
                    assert [float(x) for x in function()] == expected
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            unfed = shoal.all_reduce(tf.compat.v1.placeholder(tf.float32))
            fetches = straight()
            for _ in range(10):
                assert session.run(fetches) == expected
            assert session.run(fetches[3]) == 6
            assert unfed.shape.rank is None

    own_workers(2, TF_NUM_INTEROP_THREADS="4", TF_NUM_INTRAOP_THREADS="4").run(check)


def test_sma_with_accumulation_compiles_when_shoal_is_imported_late(tmp_path):
    script = """
        import keras, numpy as np, tensorflow as tf
        assert tf.function(lambda x: x + 1, jit_compile=True)(tf.constant(1)) == 2
        assert tf.function(lambda x: x + 1)(tf.constant(1)) == 2
        import shoal

        x = keras.Variable([8.0])
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "sma", accumulate=2, alpha=0.5)
        step = tf.function(lambda g: optimizer.apply([g], [x]), jit_compile=True)
        for g in (1.0, 3.0, 1.0, 3.0):
            step(tf.constant([g * (1 + 2 * shoal.rank())]))
        # 6 and 2 after one update; then 5 and 3, less 2 and 6.
        assert x.numpy() == [3.0, -3.0][shoal.rank()], x

        try:
            tf.function(shoal.all_reduce, jit_compile=True)(tf.ones(1 + shoal.rank()))
        except tf.errors.OpError as error:
            print("mismatch" if "ranks disagree" in error.message else error)
    """
    result = succeed(*SHOAL, "run", sys.executable, write(tmp_path / "late.py", script))
    assert sorted(result.stdout.splitlines()) == ["[0] mismatch", "[1] mismatch"]
    assert "cuInit" not in result.stderr and "oneDNN" not in result.stderr


@pytest.mark.wide
def test_ops_on_a_second_device_keep_their_order_and_update_its_variables(own_workers):
    def work():
        import keras

        two = [tf.config.LogicalDeviceConfiguration()] * 2  # standing in for a CPU and a GPU
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)
        with tf.device("CPU:1"):
            x = keras.Variable([8.0])
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "sma", alpha=0.5)

        @tf.function
        def step(gradient):
            optimizer.apply([gradient], [x])
            with tf.device("CPU:1"):
                there = shoal.all_reduce(gradient)
            return there, shoal.all_reduce(tf.constant(1))

        for _ in range(2):
            there, here = step(tf.constant([2.0 + 4 * shoal.rank()]))
        return x.numpy().item(), there.numpy().item(), int(here)

    assert own_workers(2).run(work) == [(3, 8, 2), (-3, 8, 2)]


def test_the_ops_have_gpu_kernels():
    from tensorflow.python.framework.kernels import get_registered_kernels_for_op

    for op in ("Communicate", "Blend", "Dot", "Cast"):
        kernels = get_registered_kernels_for_op(f"Shoal{op}").kernel
        assert {"GPU", "XLA_GPU_JIT"} <= {kernel.device_type for kernel in kernels}


def test_another_tensorflow_is_a_clear_error(tmp_path):
    write(tmp_path / "tensorflow.py", "__version__ = '2.19.0'")
    result = run(sys.executable, "-c", "import shoal.ops", PYTHONPATH=tmp_path)
    assert result.returncode == 1
    assert f"built for TensorFlow {tf.__version__}, but 2.19.0 is installed" in result.stderr


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("xla", [False, True])
def test_variables_change_in_place_and_earlier_reads_keep_their_values(workers, size, xla):
    def run():
        import tensorflow as tf

        from shoal import ops

        own = [tf.Variable(np.full(n, shoal.rank(), np.float32)) for n in (3, 70_000)]

        @tf.function(jit_compile=xla)
        def average():
            before = own[0].read_value()
            assert ops.collective(shoal.world(), "all_reduce", ops.InPlace(own), "mean")[0] == []
            return before, own[0].read_value()

        held = own[1].read_value()
        return [set(tensor.numpy()) for tensor in (*average(), held, own[1])]

    mean = {(size - 1) / 2}
    assert workers(size).run(run) == [[{rank}, mean, {rank}, mean] for rank in range(size)]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_mean_measures_each_element_once_on_every_route(workers, size):
    def values(rank):
        random = np.random.default_rng(rank)
        return [random.standard_normal(n).astype(t) for n, t in [(5, "f8"), (300_001, "f4")]]

    def run():
        from shoal import ops

        norms = []
        for topology in ("ring", "star", "halving_doubling", "auto"):
            shoal.set_topology(topology)
            for count in (1, 2):  # auto has another route for the small list
                own = values(shoal.rank())[:count]
                norms.append(ops.measured_mean(shoal.world(), own, 1, True).norms.numpy())
        return norms

    everyone = [values(rank) for rank in range(size)]
    means = [np.mean(arrays, 0) for arrays in zip(*everyone, strict=True)]
    for own, norms in zip(everyone, workers(size).run(run), strict=True):
        squares = [[np.sum(x.astype(float) ** 2) for x in part] for part in (own, means)]
        np.testing.assert_allclose(norms, [*np.cumsum(squares, 1).T] * 4, rtol=1e-6)
