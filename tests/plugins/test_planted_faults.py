"""Each property fails for a plugin that breaks it, with a message that says where.

The line of a source that ends in `# here` is the one that the message must name.
"""

import re
import textwrap

import pytest

from support.checking import assert_passes, check
from support.commands import write

PREAMBLE = "import keras, numpy as np, shoal, tensorflow as tf\n"


def plant(tmp_path, folder, base, body, preamble=PREAMBLE):
    source = f"{preamble}class Planted({base}):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
    return write(tmp_path / folder / "planted.py", source)


def assert_located(verdict, file, message):
    assert verdict.status == "FAILED", verdict
    assert re.search(message, verdict.detail), verdict
    lines = file.read_text().splitlines()
    marked = [f", line {n}" for n, line in enumerate(lines, 1) if line.endswith("# here")]
    for line in marked or [""]:
        assert re.search(rf"{re.escape(str(file))}{line}\b", verdict.detail), verdict


ALGORITHMS = {
    "an exception on one rank": (
        "runs",
        r"update 0, .*ZeroDivisionError.*\(on rank 1\)",
        """
        def step(self, gradients):
            1 / (shoal.rank() - 1)  # here
            self.worker.descend(self.worker.mean(gradients))
        """,
    ),
    "a collective on one rank": (
        "collectives",
        r"update 3, rank 0 at .*; rank 1 not in the plugin: .* called nothing more",
        """
        def step(self, gradients):
            self.worker.descend(gradients)
            self.worker.every(self.worker.rank + 4, self.average)
        def average(self):
            self.worker.weights = self.worker.mean(self.worker.weights)  # here
        """,
    ),
    "different collectives": (
        "collectives",
        "rank 0 at .*; rank 1 at .*all_gather",
        """
        def step(self, gradients):
            if self.worker.rank == 0:
                self.worker.gather(gradients)  # here
            self.worker.descend(self.worker.mean(gradients))  # here
        """,
    ),
    "a disagreement only in the trace": (
        "collectives",
        "In traced update 0, rank 0 not in the plugin; rank 1 at .*barrier",
        """
        def step(self, gradients):
            self.worker.descend(gradients)
            if shoal.rank() and not tf.executing_eagerly():
                self.worker.barrier()  # here
        """,
    ),
    "a collective in an asynchronous step": (
        "collectives",
        "An asynchronous algorithm's step must call none",
        """
        asynchronous = True
        def step(self, gradients):
            self.worker.descend(self.worker.mean(gradients))  # here
        """,
    ),
    "a Python branch on a tensor": (
        "modes",
        "In traced update 0, .*symbolic",
        """
        def step(self, gradients):
            if self.worker.updates >= 0:  # here
                self.worker.descend(self.worker.mean(gradients))
        """,
    ),
    "a Python counter": (
        "modes",
        r"eager and traced differ by .* in update 1, on rank 0\. There is state in self\.count",
        """
        count = 0  # here
        def step(self, gradients):
            self.count += 1
            self.worker.descend([g / self.count for g in self.worker.mean(gradients)])
        """,
    ),
    "noise that XLA draws differently": (
        "modes",
        "eager and XLA differ .*stateless",
        """
        def step(self, gradients):
            noise = tf.random.stateless_uniform((), [1, 2], dtype=gradients[0].dtype)
            self.worker.descend([g * noise for g in self.worker.mean(gradients)])
        """,
    ),
    "an op that XLA lacks": (
        "modes",
        "In XLA update 0, .*PyFunc",
        """
        def step(self, gradients):
            tf.numpy_function(lambda: np.float32(0), [], tf.float32)  # here
            self.worker.descend(self.worker.mean(gradients))
        """,
    ),
    "a warm-up that never ends": (
        "exercised",
        "changes course at update 100,000",
        """
        def step(self, gradients):
            late = self.worker.updates >= 100_000  # here
            self.worker.descend([tf.where(late, 0 * g, g) for g in self.worker.mean(gradients)])
        """,
    ),
    "a period that never comes round": (
        "exercised",
        "changes course at update 99,999",
        """
        def step(self, gradients):
            self.worker.descend(gradients)
            self.worker.every(100_000, self.worker.unify)  # here
        """,
    ),
    "a condition that never holds": (
        "exercised",
        "this call never ran",
        """
        def step(self, gradients):
            self.worker.descend(self.worker.mean(gradients))
            self.worker.when(tf.norm(self.worker.weights[0]) > 1e9, self.average)
        def average(self):
            self.worker.weights = self.worker.mean(self.worker.weights)  # here
        """,
    ),
    "no communication": (
        "exercised",
        "never communicates",
        """
        def step(self, gradients):
            self.worker.descend(gradients)
        """,
    ),
    "a generator without a seed": (
        "seeds",
        "two runs from one seed differ by .* in update 0",
        """
        def step(self, gradients):
            scale = np.random.default_rng().uniform(0.5, 1)
            self.worker.descend([g * scale for g in self.worker.mean(gradients)])
        """,
    ),
    "state in a bare variable, used only after a warm-up": (
        "restore",
        r"restored at update 22 leaves the original .* There is state in self\.seen",
        """
        def start(self):
            self.seen = tf.Variable(1.0)  # here
        def step(self, gradients):
            self.worker.when(self.worker.updates >= 20, lambda: self.seen.assign_add(1.0))
            self.worker.descend([g / self.seen for g in self.worker.mean(gradients)])
        """,
    ),
    "state that is not replicated": (
        "replicated",
        r"self\.last .* differs between ranks 0 and 1 after update 0",
        """
        last = shoal.Replicated()  # here
        def step(self, gradients):
            self.last = gradients
            self.worker.descend(self.worker.mean(gradients))
        """,
    ),
    "a wrong sign after a warm-up": (
        "converges",
        "should fall to 1%",
        """
        def step(self, gradients):
            sign = tf.where(self.worker.updates < 20, 1.0, -5.0)
            self.worker.descend([sign * g for g in self.worker.mean(gradients)])
        """,
    ),
    "replicas that stay apart": (
        "consensus",
        "Something must pull them together",
        """
        exempt = {"consensus": "which counts only for an asynchronous algorithm"}
        def step(self, gradients):
            self.worker.descend(self.worker.blend(gradients, self.worker.mean(gradients), .5, .5))
        """,
    ),
}


def be_patient_for(updates):
    from shoal.check import optimizer

    optimizer.LONGEST_WAIT, optimizer.LEAST_PATIENCE, *previous = (
        *updates,
        optimizer.LONGEST_WAIT,
        optimizer.LEAST_PATIENCE,
    )
    return previous


@pytest.mark.parametrize("fault", ALGORITHMS)
def test_a_faulty_algorithm(workers, tmp_path, fault):
    name, message, body = ALGORITHMS[fault]
    file = plant(tmp_path, "optimizers", "shoal.Algorithm", body)
    pool = workers(2)
    previous = pool.run(be_patient_for, (50, 100))[0]
    found = check(pool, "optimizer", "planted", only=[name], folder=tmp_path)
    pool.run(be_patient_for, previous)
    assert_located(found[name], file, message)


def test_what_an_asynchronous_algorithm_cannot_show_is_marked(workers, tmp_path):
    body = """
        asynchronous = True
        exempt = {"consensus": "it never looks at another worker"}
        def step(self, gradients):
            self.worker.descend(gradients)
    """
    plant(tmp_path, "optimizers", "shoal.Algorithm", body)
    found = check(None, "optimizer", "planted", only=["seeds", "consensus"], folder=tmp_path)
    assert [str(verdict) for verdict in found.values()] == [
        "n/a      seeds        asynchronous, so a run depends on timing",
        "n/a      consensus    declared exempt: it never looks at another worker",
    ]


def test_magnified_rounding_is_no_fault(workers, tmp_path):
    body = """
        def step(self, gradients):
            # Stands for the last bit, in which a fused kernel may differ.
            last_bit = np.finfo(gradients[0].dtype.as_numpy_dtype).eps * tf.executing_eagerly()
            self.worker.descend([g * (1 + 1e4 * last_bit) for g in self.worker.mean(gradients)])
    """
    plant(tmp_path, "optimizers", "shoal.Algorithm", body)
    found = assert_passes(workers(2), "optimizer", "planted", only=["modes"], folder=tmp_path)
    assert "in float64; it magnifies" in found["modes"].detail


STAR = """
        def rounds(self, cluster):
            others = range(1, cluster.size)
            yield [shoal.Add(rank, 0) for rank in others]
            yield [shoal.Copy(0, rank) for rank in others]
"""

TOPOLOGIES = {
    "wrong only for many ranks": (
        "proof",
        "for 34 workers: rank 33 ends without the data of ranks 0, 1",
        STAR.replace("Copy(0, rank) for rank in others", "Copy(0, rank) for rank in others[:32]"),
    ),
    "wrong only on several hosts": (
        "proof",
        r"rank 0 ends without the data of rank 1 .*\(size 2, on 3 hosts",
        STAR.replace(
            "Add(rank, 0) for rank in others", "Add(r, 0) for r in others if not cluster.hosts[r]"
        ),
    ),
    "an exception": (
        "proof",
        r"ValueError: max.*\(size 1, on one host",
        f"{STAR}            max(others)  # here\n",
    ),
    "a gossip graph in two parts": (
        "proof",
        "for 3 workers: no gossip edges lead from rank 0 to rank 2",
        f"""{STAR}
        def graphs(self, cluster):
            yield [(rank, rank ^ 1) for rank in range(cluster.size // 2 * 2)]
        """,
    ),
    "another route on each rank": (
        "native",
        "ranks disagree .* on another topology",
        """
        def rounds(self, cluster):
            return shoal.tree_rounds([shoal.rank() % cluster.size] * cluster.size)
        """,
    ),
}


@pytest.mark.parametrize("fault", TOPOLOGIES)
def test_a_faulty_topology(workers, tmp_path, fault):
    name, message, body = TOPOLOGIES[fault]
    file = plant(tmp_path, "topologies", "shoal.Topology", body)
    found = check(workers(3), "topology", "planted", folder=tmp_path)
    assert_located(found[name], file, message)
    assert (found["gossip"].status == "not run") == (name == "proof")


def test_a_topology_may_suit_one_size(workers):
    found = assert_passes(workers(3), "topology", "tree", {"parents": [1, 2, 2]})
    assert re.search("for 3 ranks, .* refuses other sizes", found["proof"].detail)
    assert "4 rounds and up to 2x the data" in found["cost"].detail
    # A path of three has Metropolis weights of a third, and the eigenvalues 1, 2/3 and 0.
    assert "spectral gap 0.333 at 3 ranks" in found["gossip"].detail


DATASET = """
        classes = {classes}
        def __init__(self):
            self.x = np.random.default_rng({seed}).random((20, 3))
            self.buffer = np.zeros((20, 3))
            self.database = __import__("sqlite3").connect(":memory:")
        def length(self, split):
            return 20
        def examples(self, split, i):
            return {examples}
"""


@pytest.mark.parametrize(
    ("name", "message", "changes"),
    [
        ("sizes", r"Planted.classes is 2.0", {"classes": 2.0}),
        ("examples", "has the train label 2", {"examples": "self.x[i], i % 3"}),
        ("examples", "example 19 holds NaN", {"examples": "np.log(18.5 - i)[:, None], i % 2"}),
        ("examples", "IndexError", {"examples": "self.x[i + 1], i % 2  # here"}),
        ("order", "order of the indices", {"examples": "self.x[np.sort(i)], i % 2"}),
        ("order", "overwrote", {"examples": "self.x.take(i, 0, self.buffer[: len(i)]), i % 2"}),
        ("threads", "thread", {"examples": "self.database.cursor() and self.x[i], i % 2  # here"}),
        ("repeatable", "workers would disagree", {"seed": None}),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_faulty_dataset(tmp_path, name, message, changes):
    parts = {"classes": 2, "seed": 0, "examples": "self.x[i], i % 2"} | changes
    file = plant(tmp_path, "datasets", "shoal.Dataset", DATASET.format(**parts))
    assert_located(check(None, "dataset", "planted", folder=tmp_path)[name], file, message)


@pytest.mark.parametrize(
    ("name", "message", "head"),
    [
        ("builds", r"gives \(1, 7\) for 1 examples and 10 classes", "Dense(7)"),
        ("builds", "ValueError", "Conv2D(classes, 3)"),
        ("logits", "Drop the last softmax", "Dense(classes, 'softmax')"),
        ("logits", r"gives \(1, 10\) for 1 examples and 11 classes", "Dense(10)"),
        (
            "gradients",
            "no gradient reaches",
            "Dense(2), Lambda(tf.stop_gradient, (2,)), Dense(classes)",
        ),
        (
            "seeds",
            "bias differs",
            "Dense(classes, bias_initializer=Constant(np.random.default_rng().random()))",
        ),
        ("saves", "cannot be saved and opened", "Dense(classes), Lambda(lambda x: x)"),
    ],
)
def test_a_faulty_model(tmp_path, name, message, head):
    body = f"""
        def build(self, input_shape, classes):
            return keras.Sequential([keras.Input(input_shape), Flatten(), {head}])
    """
    imports = f"{PREAMBLE}from keras.layers import *\nfrom keras.initializers import Constant\n"
    file = plant(tmp_path, "models", "shoal.Model", body, imports)
    found = check(None, "model", "planted", only=[name], folder=tmp_path)
    assert_located(found[name], file, message)
