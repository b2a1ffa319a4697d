"""Resizing in the training job, and under the launchers."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shoal
from shoal.checkpoint.archive import Archive
from shoal.train import composing, resuming
from shoal.train.config import check
from shoal.train.folder import RunFolder
from support.commands import ROOT, SHOAL, run, succeed, write
from support.mpi import on_hosts
from support.resizing import run_elastic
from support.runs import metrics

SCHEDULE = ["policy=size_schedule", 'policy.schedule="2:3,4:3,1:3,3:3"']
SIZES = [2] * 3 + [4] * 3 + [1] * 3 + [3] * 3
SMALL = ["model=slp", "inner=sgd", "inner.momentum=0.9", "train.log_every=1", "wandb.mode=disabled"]


def prepare(*arguments):
    jobs = []

    def claim(settings, path):
        jobs.append((check(settings), RunFolder(path)))
        with resuming.claimed(*reversed(jobs[0])):
            pass

    composing.for_each_job(resuming.expand(list(map(str, arguments))), claim)
    return jobs[0]


def work(config, folder):
    from tensorflow.python.framework.config import disable_op_determinism

    from shoal.train import loop

    try:
        with mock.patch.dict(os.environ, TF_NUM_INTRAOP_THREADS="1"):
            loop.run(config, folder, config.create("optimizer"), config.create("dataset"))
    finally:
        disable_op_determinism()


def weights(path):
    with Archive(RunFolder(path).checkpoint) as file:
        arrays = file.common(1) | file.own(0, 1)
    return [array for name, array in sorted(arrays.items()) if name.startswith("model/")]


@pytest.mark.wide
def test_2_4_1_3_workers_match_one_at_a_fixed_global_batch(workers, tmp_path):
    fixed = [*SMALL, "train.steps=12", "train.global_batch_size=25"]
    job = prepare(f"hydra.run.dir={tmp_path / 'elastic'}", *fixed, *SCHEDULE, "max_workers=4")
    run_elastic(workers(4), work, *job)
    workers(1).run(work, *prepare(f"hydra.run.dir={tmp_path / 'one'}", *fixed, "workers=1"))

    for ours, expected in zip(*(weights(tmp_path / n) for n in ("elastic", "one")), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)
    rows, oracle = metrics(tmp_path / "elastic"), metrics(tmp_path / "one")
    assert [row["workers"] for row in rows] == SIZES
    for key in ("samples", "train_loss"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in oracle], 1e-5)
    # An all-reduce sends the model 2 (n - 1) times. Votes and policies add a few bytes.
    sent = np.diff([0, *(row["bytes_sent"] for row in rows)]) / (4 * 7850)
    assert sent.tolist() == pytest.approx([2 * (n - 1) for n in SIZES], abs=0.05)


@pytest.mark.wide
def test_a_resumed_run_keeps_its_size_and_scales_its_rate(workers, tmp_path):
    given = [*SMALL, *SCHEDULE, "max_workers=4", "optimizer=sma", "schedule.scale=linear"]
    given += ["inner.learning_rate=0.01", "train.batch_size=5", "measure.timeline=true"]
    for job in (
        [f"hydra.run.dir={tmp_path / 'whole'}", *given, "train.steps=12"],
        [f"hydra.run.dir={tmp_path / 'parts'}", *given, "train.steps=5"],
        [f"resume={tmp_path / 'parts'}", "train.steps=12"],
    ):
        run_elastic(workers(4), work, *prepare(*job))
    whole, parts = (
        json.loads((tmp_path / name / "summary.json").read_text()) for name in ("whole", "parts")
    )
    for key in ("weights_sha256", "bytes_sent", "samples"):
        assert whole[key] == parts[key]
    assert whole["samples"] == 5 * sum(SIZES)
    rates = [row["learning_rate"] for row in metrics(tmp_path / "parts")]
    assert rates == pytest.approx([0.01 * n for n in SIZES])
    events = json.loads(RunFolder(tmp_path / "whole").timeline.read_text())
    assert {event["pid"] for event in events if event["name"] == "step"} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [("workers=3 max_workers=2", "is below workers=3"), ("max_workers=4 mesh.model=2", "resume")],
)
def test_settings_that_cannot_resize_are_refused(tmp_path, overrides, message):
    with pytest.raises(shoal.ConfigError, match=message):
        prepare(f"hydra.run.dir={tmp_path / 'run'}", *overrides.split())


PROGRAM = """
    import os, sys, time, shoal
    for step in shoal.elastic(range(4)):
        if shoal.is_spare():
            if sys.argv[1] == "kill":
                os.kill(os.getpid(), 9)
            continue
        if sys.argv[1] == "kill":
            time.sleep(100)
        total = shoal.all_reduce(1)
        if shoal.rank() == 0:
            os.write(1, b"total %d\\n" % total)
        if step == 2 and sys.argv[1] == "break":
            break
        shoal.resize([2, 1, 2, 2][step])
    os.write(1, b"end %d\\n" % shoal.rank())  # in one piece, which mpiexec keeps whole
"""
LAUNCHERS = {
    "shoal": [*SHOAL, "run", "-n", "1", "--max-workers", "3"],
    "mpiexec": ["env", "SHOAL_WORKERS=1", *on_hosts("abb")],
}


@pytest.mark.parametrize("launcher", ["shoal", pytest.param("mpiexec", marks=pytest.mark.wide)])
@pytest.mark.parametrize(
    ("ending", "lines"), [("finish", "1 2 1 2 end0 end1"), ("break", "1 2 1 end0")]
)
def test_spares_end_with_the_job(tmp_path, launcher, ending, lines):
    program = write(tmp_path / "program.py", PROGRAM)
    said = succeed(*LAUNCHERS[launcher], sys.executable, program, ending, timeout=60).stdout
    ends = [f"end{rank}" for rank in range(3) if f"end {rank}" in said]
    totals = [part.split()[0][0] for part in said.split("total")[1:]]
    assert " ".join(totals + ends) == lines


def test_a_spares_death_ends_the_job(tmp_path):
    program = write(tmp_path / "program.py", PROGRAM)
    result = run(*LAUNCHERS["shoal"], sys.executable, program, "kill", timeout=60)
    assert result.returncode != 0 and "was killed by signal 9" in result.stderr


@pytest.mark.wide
def test_the_job_resizes_with_a_bypass_and_accumulation(workers, tmp_path):
    policies = [
        "policy=size_schedule+bypass_stragglers",
        "policy.size_schedule.schedule='2:3,3:3,1:3'",
    ]
    given = [*SMALL, *policies, "max_workers=3", "train.steps=9", "train.accumulate=2"]
    run_elastic(workers(3), work, *prepare(f"hydra.run.dir={tmp_path / 'run'}", *given))
    rows = metrics(tmp_path / "run")
    assert [row["workers"] for row in rows] == [2] * 3 + [3] * 3 + [1] * 3
    assert rows[-1]["samples"] == 2 * 32 * 18


@pytest.mark.slow
def test_the_job_resizes_under_mpiexec(tmp_path):
    arguments = [*SMALL, *SCHEDULE, "workers=2", "max_workers=4", "train.steps=12"]
    place = f"hydra.run.dir={tmp_path / 'run'}"
    succeed(*on_hosts("aabb"), *SHOAL, "train", place, *arguments, "measure.timeline=true")
    assert [row["workers"] for row in metrics(tmp_path / "run")] == SIZES


@pytest.mark.slow
def test_the_example_learns(tmp_path):
    launcher = [*SHOAL, "run", "-n", "2", "--max-workers", "4"]
    result = succeed(*launcher, sys.executable, ROOT / "examples/elastic.py", cwd=tmp_path)
    assert float(result.stdout.partition("test accuracy: ")[2]) > 0.85


KUNGFU = """
    from kungfu.python import *
    from kungfu.python.elastic_state import ElasticContext, ElasticState
    state, sizes = ElasticState(5), [3, 1, 1, 2, 2]
    while not state.stopped():
        with ElasticContext(state) as new:
            size = all_reduce_int_max(current_rank()) + 1
            if current_rank() == 0:
                print(new, size, current_cluster_size())
                propose_new_size(sizes.pop(0))
    print("stop", state.stop_reason(), detached())
"""


def test_a_kungfu_program_resizes(tmp_path):
    flags = ["-np", "2", "-w", "-H", "127.0.0.1:3", "-config-server", "http://127.0.0.1:9/config"]
    launcher = Path(sys.executable).with_name("kungfu-run")
    said = succeed(launcher, *flags, sys.executable, write(tmp_path / "program.py", KUNGFU)).stdout
    steps = ["True 2 2", "True 3 3", "True 1 1", "False 1 1", "True 2 2", "stop finished False"]
    assert [line[4:] for line in said.splitlines() if line.startswith("[0]")] == steps
    assert "[1] stop finished False" in said and "[2] stop detached True" in said


SESSION = """
    import tensorflow as tf
    from kungfu.python import current_rank, detached
    from kungfu.tensorflow import ops
    from kungfu.tensorflow.initializer import BroadcastGlobalVariablesOp
    from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer
    v1 = tf.compat.v1
    v1.disable_eager_execution()
    x, given = v1.Variable(0.0), v1.placeholder(tf.int32, ())
    optimizer = SynchronousSGDOptimizer(v1.train.GradientDescentOptimizer(1))
    train = optimizer.minimize(-x * current_rank())
    resize, latest = ops.resize(given), ops.all_reduce(given, "max")
    broadcast = BroadcastGlobalVariablesOp()
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        step, changed = 0, True
        while step < 4 and not detached():
            if changed:
                step = session.run(latest, {given: step})
                session.run(broadcast)
            session.run(train)
            changed = session.run(resize, {given: [3, 1, 2, 2][step]})
            step += 1
        if not detached():
            print("x =", session.run(x))
"""


@pytest.mark.slow
def test_a_kungfu_session_resizes(tmp_path):
    launcher = [Path(sys.executable).with_name("kungfu-run"), "-np", "2", "-w", "-H", "127.0.0.1:3"]
    said = succeed(*launcher, sys.executable, write(tmp_path / "program.py", SESSION)).stdout
    assert sorted(said.splitlines()) == ["[0] x = 2.0", "[1] x = 2.0"]  # the ranks' means, added
