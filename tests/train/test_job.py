"""The training job, from its command line to its run folder."""

import csv
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from omegaconf import OmegaConf

import shoal
from shoal import plugins
from shoal.train import sharding
from support.commands import ROOT, SHOAL, run, succeed, write

QUICK = ["model=slp", "wandb.mode=disabled"]
WANDB = Path(sys.executable).with_name("wandb")


def train(folder, *overrides, **environment):
    succeed(
        *SHOAL, "train", f"hydra.run.dir={folder}", *overrides, cwd=folder.parent, **environment
    )
    return json.loads((folder / "summary.json").read_text())


def mnist():
    path = os.environ.get("SHOAL_TEST_MNIST")
    if not path:
        pytest.skip("set SHOAL_TEST_MNIST to a folder with MNIST's IDX files")
    return Path(path).resolve()


def held_out():
    return shoal.create("dataset", "mnist_sample").examples("test", np.arange(1000))


def wandb_records(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    return file, succeed(WANDB, "leet", "inspect", "--json", file).stdout


@pytest.fixture(scope="module")
def headline(tmp_path_factory):
    """The README's first command."""
    cwd = tmp_path_factory.mktemp("headline")
    result = succeed(
        sys.executable, ROOT / "scripts/train.py", "optimizer=sma", "topology=ring", cwd=cwd
    )
    (folder,) = cwd.glob("outputs/*/*")
    return result, folder, json.loads((folder / "summary.json").read_text())


def test_the_headline_job_learns_and_says_so_quietly(headline):
    result, _, summary = headline
    assert summary["test_accuracy"] >= 0.93
    assert f"test accuracy  {summary['test_accuracy']:.2%} of 1,000 examples" in result.stdout
    assert result.stderr == ""


def test_the_saved_model_is_the_evaluated_one(headline):
    _, folder, summary = headline
    inputs, labels = held_out()
    model = keras.saving.load_model(folder / "model.keras")
    loss, accuracy = model.evaluate(inputs, labels, verbose=0)
    assert (loss, accuracy) == pytest.approx((summary["test_loss"], summary["test_accuracy"]), 1e-5)
    assert int(model.optimizer.iterations) == summary["steps"]


def test_the_run_folder_holds_the_config_the_metrics_and_the_counts(headline):
    _, folder, summary = headline
    assert json.loads((folder / "run.json").read_text())["format_version"] == 1
    config = OmegaConf.load(folder / "config.yaml")
    assert config.optimizer == {"name": "sma", "alpha": 0.1, "wire": None}
    assert config.train.batch_size == 32
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["epoch"] for row in rows if "test_accuracy" in row] == list(range(1, 11))
    assert (summary["steps"], summary["workers"], summary["samples"]) == (790, 2, 50_000)
    assert summary["bytes_sent"] == pytest.approx(790 * 2 * 4 * 347_146, 1e-3)
    assert summary["samples_per_second"] > 0 and len(summary["weights_sha256"]) == 64
    for row in [*rows, summary]:
        assert row["consensus_distance"] > 0 and "gradient_variance" not in row
        assert row["messages_sent"] > 0 and row["step_transfer_seconds"] > 0
        parts = [row[f"{part}_seconds"] for part in ("compute", "transfer", "waiting")]
        assert sum(parts) == pytest.approx(row["seconds"])


def test_rank_0_logs_one_offline_run(headline):
    _, folder, summary = headline
    file, _ = wandb_records(folder)
    logged = json.loads(succeed(WANDB, "leet", "summary", file).stdout)
    assert (logged["config"]["optimizer"], logged["config"]["optimizer.alpha"]) == ("sma", 0.1)
    assert logged["summary"]["test_accuracy"] == summary["test_accuracy"]
    assert logged["summary"]["consensus_distance"] == summary["consensus_distance"]


@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.wide), 3])
def test_three_workers_match_one_process_on_the_joined_batch(tmp_path, accumulate):
    # 5,000 examples leave a last batch of 2, so one rank has none and the last window is short.
    options = ["inner=sgd", "workers=3", "train.global_batch_size=294", "train.epochs=2", "seed=5"]
    options += [f"train.accumulate={accumulate}", "measure.timeline=true"]
    summary = train(tmp_path / "run", *QUICK, *options)
    dataset = shoal.create("dataset", "mnist_sample")
    keras.utils.set_random_seed(5)
    oracle = shoal.create("model", "slp").build((28, 28, 1), 10)
    oracle.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    for epoch in range(2):
        examples = dataset.examples("train", sharding.epoch_order(5000, 5, epoch))
        oracle.fit(*examples, batch_size=294 * accumulate, shuffle=False, verbose=0)
    trained = keras.saving.load_model(tmp_path / "run" / "model.keras")
    for ours, theirs in zip(trained.get_weights(), oracle.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert summary["steps"] == int(oracle.optimizer.iterations)
    assert summary["test_examples"] == 1000
    assert summary["test_loss"] == pytest.approx(oracle.evaluate(*held_out(), verbose=0), 1e-5)
    assert summary["bytes_sent"] == pytest.approx(summary["steps"] * 4 * 4 * 7850, 0.01)
    assert summary["gradient_noise_scale"] > 0 and summary["consensus_distance"] == 0
    events = json.loads((tmp_path / "run" / "timeline.json").read_text())
    assert sorted(e["pid"] for e in events if e["name"] == "step") == sorted([0, 1, 2] * 36)


@pytest.mark.wide
def test_a_sweep_gives_a_folder_for_each_job_and_a_seed_gives_its_weights(tmp_path):
    options = [
        "model=convnet",
        "workers=3",
        "train.global_batch_size=2",
        "train.steps=6",
        "wandb.mode=disabled",
    ]
    succeed(*SHOAL, "train", "-m", "seed=1,1,2", *options, "hydra.sweep.dir=sweep", cwd=tmp_path)
    summaries = [
        json.loads((tmp_path / f"sweep/{job}/summary.json").read_text()) for job in range(3)
    ]
    first, again, other = (summary["weights_sha256"] for summary in summaries)
    assert first == again != other
    assert all(np.isfinite(summary["test_loss"]) for summary in summaries)


@pytest.mark.wide
def test_the_accumulate_experiment_predicts_from_the_saved_model(tmp_path):
    summary = train(tmp_path / "run", "experiment=accumulate", "wandb.mode=disabled")
    assert summary["steps"] == 400 and summary["test_accuracy"] > 0.9
    with (tmp_path / "run/predictions.csv").open() as file:
        rows = np.array(list(csv.reader(file))[1:], float)
    inputs, labels = held_out()
    logits = keras.saving.load_model(tmp_path / "run/model.keras")(inputs[:100])
    np.testing.assert_allclose(rows[:, 3:], keras.ops.softmax(logits), atol=1e-5)
    assert (rows[:, 1] == labels[:100]).all() and (rows[:, 2] == np.argmax(logits, 1)).all()
    metrics = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert {100, 300} < {row["step"] for row in metrics if "test_accuracy" in row}


@pytest.mark.wide
def test_a_terminal_gets_a_progress_bar_under_xla(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "100", "rows", "30"], stdin=theirs, check=True)
    options = ["train.steps=7", "train.jit_compile=true", "optimizer=sma", "train.accumulate=2"]
    with subprocess.Popen([*SHOAL, "train", *QUICK, *options], cwd=tmp_path, stdout=theirs) as job:
        assert job.wait(120) == 0
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "0/7 [" in shown and "7 steps" in shown


@pytest.mark.wide
def test_a_crash_names_its_rank_and_fails_the_wandb_run(tmp_path):
    source = """
        import shoal
        from shoal_plugins.datasets.mnist_sample import MNISTSample
        class Flaky(MNISTSample):
            def examples(self, split, indices):
                if shoal.rank() == 1 and split == "test":
                    raise OSError("the disk is gone")
                return super().examples(split, indices)
    """
    write(tmp_path / "plugins/datasets/flaky.py", source)
    arguments = ["model=slp", "dataset=flaky", "hydra.run.dir=run"]
    result = run(*SHOAL, "train", *arguments, cwd=tmp_path, SHOAL_PLUGIN_PATH="plugins")
    assert result.returncode == 1
    assert result.stderr.count("Traceback") == 1 and "flaky.py" in result.stderr
    assert result.stderr.endswith("shoal: rank 1 raised OSError: the disk is gone\n")
    assert '"exit_code":1' in wandb_records(tmp_path / "run")[1].replace(" ", "")


def test_an_old_run_is_never_overwritten(headline):
    _, folder, _ = headline
    before = {file: file.read_bytes() for file in folder.glob("*.*")}
    result = run(*SHOAL, "train", f"hydra.run.dir={folder}")
    assert result.returncode == 1 and "already holds a run" in result.stderr
    assert before == {file: file.read_bytes() for file in folder.glob("*.*")}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=smaa", "There is no optimizer named 'smaa'. Did you mean sma?"),
        ("optimizer=mine", "set SHOAL_PLUGIN_PATH to the folder above optimizers/."),
        ("inner=adma", "Did you mean adam"),
        ("optimiser=sma", "Did you mean optimizer"),
        ("train.epoch=3", "Did you mean train.epochs"),
        ("+train.epoch=3", "Did you mean train.epochs"),
        ("epochs=3", "Did you mean train.epochs?"),
        (
            "optimizer=sma optimizer.alhpa=1",
            "optimizer sma has no option 'alhpa'. Did you mean alpha?",
        ),
        ("optimizer=sma +optimizer.beta=1", "optimizer sma has no option 'beta'"),
        ("optimizer=sma optimizer.alpha=7", "alpha must be between 0 and 1"),
        ("optimizer=adaptive_sgd", "is required: add optimizer.change_step=VALUE"),
        ("optimizer=sma,diloco", "optimizer=sma,diloco is several jobs: add -m."),
        (
            "optimizer.alpha=0.2",
            "of optimizer=adaptive_sgd and optimizer=crossbow and optimizer=sma",
        ),
        pytest.param(
            "optimizer=crossbow optimizer.alpha=1.0 workers=2",
            "alpha=1.0 is unstable",
            marks=pytest.mark.wide,
        ),
        ("measure.gradients_every=0", "measure.gradients_every=0 is not valid"),
        ("lr=0.1", "Did you mean inner.learning_rate?"),
        ("--workers 4", "write workers=VALUE"),
        ("-n 4", "write workers=VALUE"),
        ("hydra.run.dir=cut/train-images-idx3-ubyte/run", "Not a directory"),
        ("dataset=mnist dataset.path=~/no-such-data", f"not {Path.home()}/no-such-data"),
        ("workers=two", "workers=two is not valid"),
        ("workers=0", "greater than 0"),
        ("workers=5000", "1 to 1024 workers"),
        ("train.batch_size=8 train.global_batch_size=8", "not both"),
        ("inner.learning_rate=fast", "inner.learning_rate=fast is not valid"),
        ("wandb.mode=on", "'online'"),
        ("seed", "Write KEY=VALUE"),
        ("seed=${nothing}", "nothing"),
        ("dataset=mnist dataset.path=nowhere", "must be the folder"),
        ("dataset=mnist dataset.path=cut", "cut/train-images-idx3-ubyte is truncated"),
        pytest.param("+inner.beta=1", "inner optimizer Adam", marks=pytest.mark.wide),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(tmp_path, overrides, message):
    for name in ("images-idx3", "labels-idx1"):
        for split in ("train", "t10k"):
            write(tmp_path / f"cut/{split}-{name}-ubyte", "\0\0")
    result = run(*SHOAL, "train", *overrides.split(), cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert result.stderr.startswith("shoal: ") and result.stderr.count("\n") == 1
    assert not list(tmp_path.glob("outputs/*/*"))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sync_sgd", "sma"])
def test_full_mnist_reaches_98_percent_within_five_epochs(tmp_path, optimizer):
    options = ["dataset=mnist", f"dataset.path={mnist()}", "train.epochs=5"]
    summary = train(tmp_path / "run", *options, f"optimizer={optimizer}", "wandb.mode=disabled")
    assert summary["test_accuracy"] >= 0.98 and summary["test_examples"] == 10_000


@pytest.mark.slow
@pytest.mark.timeout(7300)
def test_every_algorithm_reaches_97_percent_on_four_workers(tmp_path):
    script = ROOT / "scripts/compare_algorithms.py"
    succeed(sys.executable, script, tmp_path, f"dataset.path={mnist()}", timeout=7200)
    rows = list(csv.DictReader((tmp_path / "groups.csv").read_text("utf-8-sig").splitlines()))
    assert {row["optimizer"] for row in rows} == set(plugins.names("optimizer"))
    control, *others = rows
    assert (control["group"], control["bytes_sent"]) == ("no_sync", "0")
    assert [row["group"] for row in others if float(row["test_accuracy"]) < 0.97] == []
