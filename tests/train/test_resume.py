"""Stopping the training job and continuing it. Most tests run its loop in the shared workers."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

import shoal
from shoal import plugins
from shoal.checkpoint.archive import Archive
from shoal.train import composing, resuming
from shoal.train.config import check
from shoal.train.folder import RunFolder
from shoal.train.reporting import reporting
from support.commands import SHOAL, succeed, wait_until, write

DATASET = """
    import numpy as np
    import shoal
    class Points(shoal.Dataset):
        classes = 3
        def __init__(self, path: str = "a"):
            self.x = np.random.default_rng(ord(path)).normal(size=(101, 6)).astype("f")
            self.x[:, 0] = np.arange(101) / 128
        def length(self, split):
            return 101
        def examples(self, split, indices):
            return self.x[indices], self.x[indices, 1:4].argmax(1)
"""
MODEL = """
    import shoal
    class Forgetful(shoal.Model):
        def build(self, input_shape, classes):
            from keras import Input, Sequential, layers
            middle = [layers.Dense(12), layers.BatchNormalization(), layers.Dropout(0.3)]
            return Sequential([Input(input_shape), *middle, layers.Dense(classes)])
"""
POLICY = """
    import shoal
    class Restless(shoal.Policy):
        every = 2
        def start(self):
            self.training.allow_accumulation()
        def look(self):
            looks = self.state["looks"] = self.state.get("looks", 0) + 1
            self.training.set_accumulate(1 + looks % 2)
            self.training.reroute("ring" if looks % 3 else None)
"""
GROWING = " ".join(f"policy.noise_scale_batch.{o}" for o in ("every=4", "ratio=99", "largest=24"))
SMALL = ["dataset=points", "model=forgetful", "train.batch_size=5", "train.log_every=4"]
SCHEDULE = ["schedule.scale=linear", "schedule.warmup=4", "schedule.decay=cosine"]


@pytest.fixture(autouse=True)
def own_plugins(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.getbasetemp() / "resume_plugins"
    if not root.exists():
        write(root / "datasets/points.py", DATASET)
        write(root / "models/forgetful.py", MODEL)
        write(root / "policies/restless.py", POLICY)
    monkeypatch.setenv("SHOAL_PLUGIN_PATH", str(root))


def prepare(*arguments):
    """What the launcher does before it starts the workers."""
    jobs = []

    def claim(settings, path):
        config, folder = check(settings), RunFolder(path)
        with resuming.claimed(folder, config):
            jobs.append((config, folder))

    composing.for_each_job(resuming.expand(list(map(str, arguments))), claim)
    return jobs[0]


def new(path, *overrides):
    return prepare(f"hydra.run.dir={path}", *SMALL, *overrides)


def work(config, folder, plugin_path, hook):
    """Returns how the worker ended, and the examples that it trained on."""
    from tensorflow.python.framework.config import disable_op_determinism

    from shoal.train import loop

    seen, stock, topology = [], loop.Learner.train, shoal.world().topology

    def record(learner, inputs, labels):
        seen.extend((inputs[:, 0] * 128).astype(int).tolist())
        stock(learner, inputs, labels)

    class Hook(shoal.Policy):
        every = 1

        def start(self):
            if config.train.accumulate > 1:
                self.training.allow_accumulation()

        def look(self):
            hook(self.training)

    def adapt(*arguments, stock=shoal.adapt, **options):
        return stock(*arguments, *([Hook()] if hook else []), **options)

    if shoal.rank() > 0:  # as on a host that does not have the folder
        folder = RunFolder(folder.manifest / "elsewhere")
    with (
        mock.patch.dict(os.environ, SHOAL_PLUGIN_PATH=plugin_path),
        mock.patch.object(loop.Learner, "train", record),
        mock.patch.object(shoal, "adapt", adapt),
    ):
        try:
            loop.run(config, folder, config.create("optimizer"), config.create("dataset"))
        except (SystemExit, shoal.ShoalError) as ending:
            return str(ending), seen
        finally:
            disable_op_determinism()
            shoal.set_topology(topology)  # a policy may have changed it
    return "finished", seen


@pytest.fixture
def train(workers):
    def train(job, hook=None):
        config, _ = job
        path = os.environ["SHOAL_PLUGIN_PATH"]
        endings, seen = zip(*workers(config.workers).run(work, *job, path, hook), strict=True)
        assert len(set(endings)) == 1
        return endings[0], seen

    return train


def copying(source, steps):
    """Keeps the folder as a kill after each of these steps would leave it."""

    def hook(training):
        if shoal.rank() == 0 and training.step in steps:
            copy = shutil.copytree(source, f"{source}{training.step}")
            with Path(copy, "metrics.jsonl").open("a") as file:
                file.write('{"step": 99, "epo')

    return hook


def untimed(row):
    return {key: value for key, value in row.items() if "second" not in key}


def outcome(path):
    rows = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    return untimed(json.loads((path / "summary.json").read_text())), list(map(untimed, rows))


def saved_step(path):
    if not (path / "checkpoint.zip").exists():
        return 0
    with Archive(path / "checkpoint.zip") as archive:
        return archive.manifest.notes["step"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("overrides", "kills"),
    [
        ("workers=3 optimizer=top_k sharding.alpha=0.5 train.accumulate=2", [5]),
        (f"policy=[restless,noise_scale_batch] {GROWING}", [3, 7]),
        slow("workers=3 train.precision=float16 train.accumulate=2", [1, 3, 5, 7]),
        slow("train.jit_compile=true optimizer=sma", [3, 13]),
        slow("optimizer=adaptive_sgd optimizer.change_step=6", [3, 6, 13]),
        *(
            slow(f"workers=3 optimizer={name}", [3, 13])
            for name in plugins.names("optimizer")
            if name not in ("adaptive_sgd", "pair_averaging")
        ),
    ],
)
def test_a_resumed_run_has_the_weights_and_the_rows_of_an_uninterrupted_one(
    train, tmp_path, overrides, kills
):
    job = new(
        tmp_path / "run", *overrides.split(), *SCHEDULE, "train.epochs=2", "checkpoint.every=3"
    )
    assert train(job, copying(tmp_path / "run", kills))[0] == "finished"
    for step in kills:
        copy = tmp_path / f"run{step}"
        assert saved_step(copy) == step - step % 3
        assert train(prepare(f"resume={copy}"), copying(copy, []))[0] == "finished"
        assert outcome(copy) == outcome(tmp_path / "run")
        rows = map(json.loads, (copy / "metrics.jsonl").read_text().splitlines())
        seconds = [row["seconds"] for row in rows]
        assert seconds == sorted(seconds)


@pytest.mark.wide
def test_a_signal_a_resize_and_new_batch_sizes_skip_and_repeat_nothing(train, tmp_path):
    def stop(training):
        if training.step == 2 and shoal.rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        training.set_global_batch_size(1)
        training.set_accumulate(1)

    def vary(training):
        training.set_global_batch_size(2 + 7 * (training.step % 4))
        training.set_accumulate(1 + training.step % 2)

    path = tmp_path / "run"
    options = ["optimizer=pair_averaging", "train.accumulate=2", "train.log_every=1000"]
    ending, before = train(new(path, *options, "sharding.size_ratio=2", "train.epochs=1"), stop)
    assert ending == "143" and 2 < saved_step(path) <= 17
    assert not (path / "summary.json").exists()
    ending, after = train(prepare(f"resume={path}", "workers=3", "train.epochs=2"), vary)
    assert ending == "finished"
    assert sorted(i for part in before + after for i in part) == sorted([*range(101)] * 2)
    summary, rows = outcome(path)
    assert [row["samples"] for row in rows] == [101, 202] and summary["workers"] == 3
    assert summary["shard_sizes"] == [67, 34]
    stored = RunFolder(path).read_settings()
    assert (stored["workers"], stored["sharding"]["shards"], stored["resume"]) == (3, 2, None)


@pytest.mark.slow
def test_a_finished_run_trains_on_and_is_unharmed_by_a_refusal(train, tmp_path):
    path, other = tmp_path / "run", tmp_path / "other"
    train(new(path, "optimizer=sma", "train.epochs=1"))
    first = outcome(path)
    assert train(prepare(f"resume={path}")) == ("finished", ([], []))
    assert "nothing to train" in train(prepare(f"resume={path}", "train.steps=5"))[0]
    assert "other training data" in train(prepare(f"resume={path}", "dataset.path=b"))[0]
    assert outcome(path) == first
    train(prepare(f"resume={path}", "train.epochs=2"))
    train(new(other, "optimizer=sma", "train.epochs=2"))
    assert outcome(path) == outcome(other)
    _, folder = new(tmp_path / "third", "optimizer=sma", "seed=1")
    shutil.copy(path / "checkpoint.zip", folder.path)
    assert "checkpoint.zip has seed=0, and seed=1" in train(prepare(f"resume={folder.path}"))[0]


@pytest.mark.slow
def test_the_clock_brings_checkpoints_unless_they_are_off(train, tmp_path):
    for name, enabled in (("on", True), ("off", False)):
        options = ["checkpoint.minutes=1e-9", f"checkpoint.enabled={enabled}", "train.epochs=1"]
        train(new(tmp_path / name, *options), copying(tmp_path / name, [8]))
    assert saved_step(tmp_path / "on8") == 8 and saved_step(tmp_path / "off") == 0
    with pytest.raises(shoal.CheckpointError, match="has no checkpoint"):
        prepare(f"resume={tmp_path / 'off8'}")


def test_a_resumed_run_has_its_own_settings_under_the_overrides(tmp_path):
    options = ["optimizer=sma", "optimizer.alpha=0.3", "inner=sgd", "topology=star"]
    first, folder = new(tmp_path / "run", *options, "+inner.clipvalue=1e-05", r"wandb.name='\${x}'")
    path = folder.path.rename(tmp_path / "it's a (run), moved=é")
    overrides = ["topology=ring", "inner=sgd", "train.steps=9", "train.global_batch_size=7"]
    config, folder = prepare("optimizer.alpha=0.3", f"resume={path}/", *overrides)
    expected = first.model_dump() | {"resume": str(path), "topology": {"name": "ring"}}
    expected["train"] |= {"epochs": None, "steps": 9, "batch_size": None, "global_batch_size": 7}
    assert (config.model_dump(), folder.path) == (expected, path)


@pytest.mark.parametrize(
    ("override", "file", "text", "message"),
    [
        ("seed=1", "", "", "has seed=0, and seed=1 would make it another run"),
        ("optimizer=sma", "", "", "has optimizer=sync_sgd, and optimizer=sma would"),
        ("+inner.clipvalue=1", "", "", "has inner.clipvalue=null, and inner.clipvalue=1 would"),
        ("experiment=accumulate", "", "", "leave out experiment"),
        ("resume=nowhere", "", "", "nowhere is not a run folder"),
        ("resume=", "", "", "needs a run folder"),
        ("seed=0", "checkpoint.zip", "PK", "checkpoint.zip is damaged"),
        ("seed=0", "summary.json", "{}", "it has no checkpoint"),
        ("seed=0", "run.json", '{"format_version": 2}', "has format version 2"),
        ("seed=0", "config.yaml", "train: [", "config.yaml is damaged"),
        ("seed=0", "config.yaml", "", "config.yaml is damaged: it lacks 'train'"),
        ("seed=0", "config.yaml", "{train: {}, checkpoint: {}, model: {}}", "lacks model.name"),
        ("seed=0", "config.yaml", "train: {}", "it is from before checkpoints"),
    ],
)
def test_a_resume_that_cannot_be_right_is_refused_by_name(tmp_path, override, file, text, message):
    new(tmp_path)
    if file:
        (tmp_path / file).write_text(text)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(shoal.ShoalError, match=message):
        prepare(f"resume={tmp_path}", override)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_run_that_ended_with_checkpoints_off_is_not_taken_back_to_an_older_one(tmp_path):
    _, folder = new(tmp_path, "checkpoint.enabled=false")
    folder.checkpoint.touch()
    folder.write_summary({})
    with pytest.raises(shoal.CheckpointError, match="no checkpoint of its end"):
        prepare(f"resume={tmp_path}")


def test_a_job_that_is_refused_at_its_first_batch_gives_back_the_whole_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    _, folder = new(tmp_path)
    write(folder.logs / "rank0.log", "")
    write(folder.tensorboard / "events", "")
    folder.timeline.touch()
    folder.release_if_unused()
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("start", [0, 80])
def test_only_a_resumed_run_says_where_it_begins(tmp_path, capsys, start):
    with reporting(*new(tmp_path), steps=90, start=start):
        assert capsys.readouterr().out.splitlines()[1:] == ["Resuming at step 80 of 90"][:start]


def test_rows_that_a_checkpoint_counts_on_are_never_lost_in_silence(tmp_path):
    folder = RunFolder(tmp_path)
    folder.metrics.write_bytes(b'{"step": 2}\r\n{"step": 4}\r\n{"step": 6}')
    with pytest.raises(shoal.CheckpointError, match="lacks rows up to step 6"):
        folder.cut_metrics(after=6)
    folder.cut_metrics(after=4)
    assert folder.metrics.read_bytes() == b'{"step": 2}\r\n{"step": 4}\r\n'


@contextlib.contextmanager
def running(*arguments):
    """A real job. When the block ends, so has every process of it."""
    command = [*SHOAL, "train", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            yield job
        finally:
            job.kill()
            job.stdout.read()


def ranks(job):
    everyone = psutil.Process(job.pid).children(recursive=True)
    return [process for process in everyone if "shoal.train.worker" in process.cmdline()]


ENDLESS = ["optimizer=diloco", "optimizer.period=7", "train.steps=1000000", "wandb.mode=disabled"]


@pytest.mark.wide
def test_a_job_that_is_killed_and_then_interrupted_ends_like_one_that_was_not(train, tmp_path):
    path = tmp_path / "run"
    with running(f"hydra.run.dir={path}", *SMALL, *ENDLESS, "checkpoint.every=1") as job:
        assert wait_until(lambda: saved_step(path) > 5, 120)
        with pytest.raises(shoal.ConfigError, match="Another process is running"):
            prepare(f"resume={path}")
    killed_at = (path / "metrics.jsonl").stat().st_size
    with running(f"resume={path}", "checkpoint.every=null") as job:
        assert wait_until(lambda: (path / "metrics.jsonl").stat().st_size > killed_at, 120)
        job.send_signal(signal.SIGINT)
        assert job.wait(120) == 130
        assert f"Saved step {saved_step(path)}. To continue" in job.stdout.read()
    steps = f"train.steps={saved_step(path) + 10}"
    train(prepare(f"resume={path}", steps))
    train(new(tmp_path / "whole", *ENDLESS, steps))
    assert outcome(path) == outcome(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("algorithm", ["sync_sgd", "crossbow", "powersgd"])
def test_a_job_survives_any_signal_to_any_process_at_any_moment(train, tmp_path, algorithm):
    path, dice = tmp_path / "run", random.Random(algorithm)
    options = [*ENDLESS[2:], f"optimizer={algorithm}", "workers=3", "checkpoint.every=2"]
    new(path, *options)
    for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        with running(f"resume={path}") as job:
            last = saved_step(path)
            assert wait_until(lambda last=last: saved_step(path) > last, 200)
            time.sleep(dice.random() / 2)
            dice.choice([job, *ranks(job)]).send_signal(number)
            assert job.wait(120) != 0
            assert ("Saved step" in job.stdout.read()) == (number != signal.SIGKILL)
    steps = f"train.steps={saved_step(path) + 10}"
    succeed(*SHOAL, "train", f"resume={path}", steps)
    train(new(tmp_path / "whole", *options, steps))
    assert outcome(path) == outcome(tmp_path / "whole")
