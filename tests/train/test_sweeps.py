"""Sweeps, by Hydra's -m and by W&B's agent, on real workers with the real W&B client."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal.cli import main
from shoal.errors import ConfigError
from shoal.train import composing
from shoal.train.config import check, flatten
from shoal.train.events import EventLog
from shoal.train.folder import RunFolder
from shoal.train.status import read_status
from support.commands import ROOT, SHOAL, run, succeed, wait_until, write
from support.runs import WANDB, metrics, offline_runs
from support.wandb_server import KEY, Server

pytestmark = pytest.mark.wide

SPY = """
    import json, os, pathlib, sys
    import shoal

    class Spy(shoal.Algorithm):
        '''Records what each worker was given, and the learning rate of its updates.'''

        def __init__(self, fate="live", shape=None, stamp="", file=""):
            self.out = pathlib.Path("seen", f"{fate}-{shoal.rank()}-{os.getpid()}").resolve()
            self.out.parent.mkdir(exist_ok=True)
            given = [shape, stamp, file and pathlib.Path(file).read_text(), sys.argv[1:]]
            self.out.with_suffix(".json").write_text(json.dumps(given))
            if fate == "die":
                shoal.barrier()
                if shoal.rank() == 0:
                    os.kill(os.getpid(), 9)

        def step(self, gradients):
            import tensorflow as tf

            rate = tf.strings.as_string(self.worker.learning_rate, precision=15)
            tf.io.write_file(f"{self.out}.rate", rate)
            self.worker.descend(self.worker.mean(gradients))
"""
SMALL = ["model=slp", "train.steps=4", "train.log_every=2"]


def plant_spy(cwd):
    write(cwd / "plugins/optimizers/spy.py", SPY)
    return {"SHOAL_PLUGIN_PATH": "plugins"}


def seen(cwd, fate):
    return [json.loads(file.read_text()) for file in cwd.glob(f"seen/{fate}-*.json")]


def rates_used(cwd):
    return [float(file.read_text()) for file in cwd.glob("seen/*.rate")]


@pytest.fixture(scope="module")
def multirun(tmp_path_factory):
    """Three jobs of two workers. In the second, rank 0 is killed."""
    cwd = tmp_path_factory.mktemp("multirun")
    write(cwd / "data/a.txt", "found")
    arguments = [
        *("optimizer=spy", "optimizer.fate=first,die,last", "optimizer.file=data/a.txt"),
        *("optimizer.stamp=${now:%M%S%f}", "optimizer.shape=[3, 4]", "inner.learning_rate=1e-05"),
        *("tensorboard=true", "hydra.sweep.dir=runs", *SMALL),
    ]
    # With an id in the environment, which one run at most could have.
    result = run(*SHOAL, "train", "-m", *arguments, WANDB_RUN_ID="taken", cwd=cwd, **plant_spy(cwd))
    return cwd, result, [offline_runs(cwd / f"runs/{job}") for job in range(3)]


def test_a_killed_job_is_marked_failed_and_the_rest_go_on(multirun):
    cwd, result, _ = multirun
    statuses = [read_status(RunFolder(cwd / f"runs/{job}")) for job in range(3)]
    killed = "rank 0 was killed by signal 9 (Killed)"
    assert statuses == [("finished", None), ("failed", killed), ("finished", None)]
    assert result.returncode == 1
    assert result.stderr == f"shoal: job 1: {killed}\nshoal: 1 of 3 jobs failed: 1.\n"


def test_each_job_is_one_closed_wandb_run_of_one_group_with_global_metrics(multirun):
    cwd, _, ((first,), (killed,), (last,)) = multirun
    runs = [first, killed, last]
    assert [logged["exit_code"] for logged in runs] == [0, 1, 0]
    assert {logged["run_group"] for logged in runs} == {f"{cwd.name}-runs"}
    assert len({logged["run_id"] for logged in runs}) == 3
    assert killed["display_name"] == "optimizer.fate=die"
    for ours, theirs in zip(metrics(cwd / "runs/2"), last["rows"], strict=True):
        assert ours.items() <= theirs.items()
    assert (last["rows"][-1]["samples"], last["rows"][-1]["test_examples"]) == (4 * 2 * 32, 1000)


def test_workers_do_not_run_hydra_again(multirun):
    cwd, _, _ = multirun
    assert sorted(path.parent.name for path in cwd.rglob("run.json")) == ["0", "1", "2"]
    for fate in ("first", "die", "last"):
        rank, other = seen(cwd, fate)
        assert rank == other and rank[2] == "found"


def test_the_values_logged_are_those_that_each_rank_used(multirun):
    cwd, _, ((first,), *_) = multirun
    shape, stamp, *_ = seen(cwd, "first")[0]
    used = {"optimizer": "spy", "optimizer.shape": shape, "optimizer.stamp": stamp}
    assert shape == [3, 4] and used.items() <= first["config"].items()
    assert first["config"]["inner.learning_rate"] == 1e-5
    assert rates_used(cwd) == pytest.approx([1e-5] * 4)


def test_tensorboard_reads_the_metrics(multirun):
    folder = multirun[0] / "runs/0"
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train_loss")
    expected = [(row["step"], pytest.approx(row["train_loss"])) for row in metrics(folder)]
    assert [(event.step, event.value) for event in events] == expected


def test_compare_reads_the_sweep(multirun, capsys, tmp_path):
    main(["compare", str(multirun[0] / "runs"), "--no-figures", f"--out={tmp_path}"])
    assert "runs/1, failed: rank 0 was killed" in capsys.readouterr().out


def test_tensorboard_forgets_the_steps_that_a_resume_repeats(tmp_path):
    for start, steps in (0, [10, 20, 30]), (10, [20]):
        log = EventLog(tmp_path, start)
        for step in steps:
            log.log({"step": step, "start": start, "emulated": "wan"})
        log.close()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("start")
    assert [(event.step, event.value) for event in events] == [(10, 0), (20, 10)]


def test_tensorboard_says_once_that_the_network_is_emulated(tmp_path):
    log = EventLog(tmp_path, 0)
    for step in (10, 20):
        log.log({"step": step, "emulated": "2 hosts, latency 5ms"})
    log.close()
    texts = EventAccumulator(str(tmp_path)).Reload()
    assert texts.SummaryMetadata("emulated").plugin_data.plugin_name == "text"
    (event,) = texts.Tensors("emulated")
    assert event.tensor_proto.string_val == [b"2 hosts, latency 5ms"]


def compose(*arguments):
    jobs = []
    composing.for_each_job(arguments, lambda settings, _: jobs.append(check(settings)))
    return jobs


def test_paths_from_the_home_folder_can_be_swept(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/o'neil")
    paths = "dataset.path=~/a,b.csv,~/c.csv"
    jobs = compose("-m", "dataset=csv", paths, f"hydra.sweep.dir={tmp_path}")
    assert [job.dataset.path for job in jobs] == ["/home/o'neil/a,b.csv", "/home/o'neil/c.csv"]


def test_a_missing_tensorboard_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ConfigError, match=r"pip install 'shoal\[tensorboard\]'"):
        compose("tensorboard=true", f"hydra.run.dir={tmp_path}/run")


def suggestion(sweep):
    """The least value of each parameter, as a server would send it."""
    parameters = yaml.safe_load(sweep)["parameters"]
    return {k: p.get("value", p.get("min")) or p["values"][0] for k, p in parameters.items()}


@pytest.mark.parametrize("name", ["grid", "bayes"])
def test_a_sweep_files_values_become_the_settings(tmp_path, name):
    values = suggestion((ROOT / f"sweeps/{name}.yaml").read_text())
    (config,) = compose(*(f"{k}={v}" for k, v in values.items()), f"hydra.run.dir={tmp_path}/run")
    settings = flatten(config.model_dump())
    assert values.items() <= (settings | {"optimizer": settings["optimizer.name"]}).items()


def test_a_misspelt_key_from_an_agent_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    with pytest.raises(ConfigError, match=r"Did you mean inner\.learning_rate"):
        compose("inner.learning_rte=1e-05", f"hydra.run.dir={tmp_path}/run")


def test_a_refused_job_of_a_sweep_keeps_its_reason_and_harms_no_earlier_run(tmp_path):
    arguments = [
        "train",
        "-m",
        "workers=0,-1",
        "wandb.mode=disabled",
        f"hydra.sweep.dir={tmp_path}",
    ]
    earlier = write(tmp_path / "0/run.json", "{}")
    with pytest.raises(SystemExit, match="1"):
        main(arguments)
    assert list(earlier.parent.iterdir()) == [earlier]
    state, reason = read_status(RunFolder(tmp_path / "1"))
    assert state == "failed" and "workers=-1 is not valid" in reason


def agent(server, cwd, sweep, **options):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options |= {"cwd": cwd, "PATH": path, **server.environment(cwd)}
    succeed(WANDB, "sweep", sweep, **options)
    succeed(WANDB, "agent", f"--count={len(server.suggestions)}", "team/shoal/abc", **options)
    assert server.elsewhere == []
    assert [f for f in cwd.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grid", "bayes"])
def test_the_real_agent_runs_a_shipped_sweep_file(tmp_path, name):
    file = ROOT / f"sweeps/{name}.yaml"
    values = suggestion(file.read_text())
    with Server() as server:
        server.suggestions = [values]
        agent(server, tmp_path, file)
    (folder,) = tmp_path.glob("outputs/*/*")
    ((name, logged),) = server.runs.items()
    assert (name, logged.fields["sweep"], logged.exit_code) == ("run1", "abc", 0)
    assert values.items() <= logged.config.items()
    used = flatten(yaml.safe_load((folder / "config.yaml").read_text()))
    assert values.items() <= (used | {"optimizer": used["optimizer.name"]}).items()
    goal = yaml.safe_load(server.sweep)["metric"]["name"]
    assert server.history(name)[-1][goal] == metrics(folder)[-1][goal]


@pytest.mark.slow
def test_the_real_agent_passes_every_kind_of_value_and_hears_of_failures(tmp_path):
    values = {"optimizer.shape": [3, 4], "optimizer": "spy", "inner.learning_rate": 1e-5}
    values |= {"model": "slp", "train.steps": 4}
    with Server() as server:
        server.suggestions = [{"optimizer": "sma", "optimizer.alpha": 7}, values]
        agent(server, tmp_path, ROOT / "sweeps/grid.yaml", **plant_spy(tmp_path))
    assert {name: run.exit_code for name, run in server.runs.items()} == {"run2": 1, "run1": 0}
    assert values.items() <= server.runs["run1"].config.items()
    assert [given[0] for given in seen(tmp_path, "live")] == [[3, 4]] * 2
    assert rates_used(tmp_path) == pytest.approx([1e-5] * 2)


@pytest.mark.slow
def test_a_sweep_trains_on_while_wandb_is_silent(tmp_path):
    arguments = [*SMALL, "seed=0,1", "wandb.mode=online", "wandb.timeout=3600", "hydra.sweep.dir=."]
    with Server() as server:
        server.outage = "silent"
        environment = {**os.environ, **server.environment(str(tmp_path))}
        with subprocess.Popen([*SHOAL, "train", "-m", *arguments], cwd=tmp_path, env=environment):
            trained = wait_until((tmp_path / "1/summary.json").exists, 150)
            server.outage = None
            server.closed.set()  # ends the requests that it was holding
    assert trained and [run.exit_code for run in server.runs.values()] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "state", "exit_code"),
    [(signal.SIGINT, "stopped", 255), (signal.SIGTERM, "stopped", 255), (9, "unfinished", 1)],
)
def test_a_signal_ends_the_whole_sweep_and_leaves_no_process(tmp_path, number, state, exit_code):
    arguments = ["seed=0,1", "model=slp", "train.steps=10000000", "hydra.sweep.dir=."]
    with subprocess.Popen([*SHOAL, "train", "-m", *arguments], cwd=tmp_path) as launcher:
        started = wait_until((tmp_path / "0/metrics.jsonl").exists, 120)
        processes = psutil.Process(launcher.pid).children(recursive=True)
        launcher.send_signal(number)
    assert started and launcher.returncode in (128 + number, -9)
    assert wait_until(lambda: not any(process.is_running() for process in processes), 30)
    assert read_status(RunFolder(tmp_path / "0")).state == state and not (tmp_path / "1").exists()
    assert [logged["exit_code"] for logged in offline_runs(tmp_path / "0")] == [exit_code]
    if number == signal.SIGINT:
        last = metrics(tmp_path / "0")[-1]["step"]
        succeed(*SHOAL, "train", "resume=0", f"train.steps={last + 50}", cwd=tmp_path)
        before, after = offline_runs(tmp_path / "0")
        assert (after["run_id"], after["exit_code"]) == (before["run_id"], 0)
        steps = [row["step"] for row in before["rows"] + after["rows"]]
        assert steps == [row["step"] for row in metrics(tmp_path / "0")]
