"""The real W&B client, following a run folder that the test writes as a job would."""

import json
import signal
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from shoal.errors import ConfigError, WorkerError
from shoal.train.folder import RunFolder
from shoal.train.status import read_status, recording_status
from shoal.train.tracker import Tail
from shoal.train.tracking import Identity, awaiting_trackers, tracked
from support.commands import run, succeed, wait_until
from support.runs import WANDB, offline_runs
from support.wandb_server import KEY, Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server() as server:
        for name, value in server.environment(tmp_path).items():
            monkeypatch.setenv(name, str(value))
        yield server
    assert server.elsewhere == []


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path / "a run")
    folder.path.mkdir()
    folder.create({})
    yield folder
    assert [
        f for f in folder.path.rglob("*") if f.is_file() and KEY.encode() in f.read_bytes()
    ] == []


def settings(mode, timeout=60):
    unset = dict.fromkeys(["project", "entity", "name", "group"])
    options = {"mode": mode, "tags": [], "timeout": timeout, **unset}
    return {"optimizer": {"name": "sma", "alpha": 0.1}, "wandb": options}


@contextmanager
def job(folder, mode, timeout=60):
    with awaiting_trackers(), tracked(settings(mode, timeout), folder), recording_status(folder):
        yield
        folder.write_summary({"steps": 30})


def train(folder, *steps):
    for step in steps:
        folder.append_metrics({"step": step, "train_loss": 1 / step})


def steps(rows):
    return [row["_step"] for row in rows]


def uploaded(server):
    return [step for name in list(server.runs) for step in steps(server.history(name))]


def interrupt_and_resume(folder, mode):
    """The checkpoint is from step 10, so step 20 is made twice."""
    with suppress(SystemExit), job(folder, mode):
        train(folder, 10, 20)
        sys.exit(143)
    assert read_status(folder).state == "stopped"
    with job(folder, "auto"):
        folder.metrics.unlink()
        train(folder, 10, 20, 30)


def test_a_resumed_online_run_is_the_same_run(server, folder):
    interrupt_and_resume(folder, "online")
    ((name, logged),) = server.runs.items()
    assert name == Identity.load(folder).id
    assert (uploaded(server), logged.exit_code) == ([10, 20, 30], 0)
    assert (logged.config["optimizer"], logged.config["optimizer.alpha"]) == ("sma", 0.1)


@pytest.mark.slow
def test_a_resumed_offline_run_uploads_as_one(server, folder):
    interrupt_and_resume(folder, "offline")
    assert [part["exit_code"] for part in offline_runs(folder.path)] == [255, 0]
    assert not server.runs
    succeed(WANDB, "sync", *sorted(folder.path.glob("wandb/offline-run-*")))
    (logged,) = server.runs.values()
    assert (uploaded(server), logged.exit_code) == ([10, 20, 30], 0)


def test_an_outage_from_the_start_leaves_the_whole_run_offline(server, folder, capfd):
    server.outage = "silent"
    with job(folder, "online", timeout=0.5):
        train(folder, 10, 20, 30)
    (kept,) = offline_runs(folder.path)
    assert (steps(kept["rows"]), kept["exit_code"]) == ([10, 20, 30], 0)
    assert f"wandb sync '{folder.path}/wandb'/offline-run-*" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["silent", "error"])
@pytest.mark.parametrize("last_sent", [0, 10, 30])
def test_what_an_outage_kept_back_can_be_uploaded_later(server, folder, outage, last_sent):
    before = set(psutil.Process().children(recursive=True))
    with job(folder, "online", timeout=4):
        train(folder, *range(10, last_sent + 1, 10))
        assert wait_until(lambda: len(uploaded(server)) == last_sent // 10, 60)
        helpers = set(psutil.Process().children(recursive=True)) - before
        server.outage = outage
        train(folder, *range(last_sent + 10, 31, 10))
    assert [p for p in helpers if p.is_running() and p.status() != "zombie"] == []
    server.outage = None
    succeed(WANDB, "sync", *folder.path.glob("wandb/offline-run-*"))
    (logged,) = server.runs.values()
    assert (uploaded(server), logged.exit_code) == ([10, 20, 30], 0)


@pytest.mark.slow
def test_an_outage_in_a_resumed_run_repeats_no_row(server, folder):
    with job(folder, "online"):
        train(folder, 10)
    with job(folder, "online", timeout=4):
        train(folder, 20)
        assert wait_until(lambda: 20 in uploaded(server), 60)
        server.outage = "error"
        train(folder, 30)
    server.outage = None
    succeed(WANDB, "sync", *folder.path.glob("wandb/offline-run-*"))
    assert uploaded(server) == [10, 20, 30]


@pytest.mark.slow
def test_an_outage_that_ends_loses_nothing(server, folder):
    with job(folder, "online"):
        train(folder, 10)
        assert wait_until(lambda: uploaded(server), 60)
        server.outage = "error"
        train(folder, 20)
        assert not wait_until(lambda: 20 in uploaded(server), 1)
        server.outage = None
        train(folder, 30)
    assert uploaded(server) == [10, 20, 30] and not offline_runs(folder.path)


@pytest.mark.slow
def test_with_no_key_the_run_is_kept_offline_and_says_why(server, folder, monkeypatch, capfd):
    monkeypatch.delenv("WANDB_API_KEY")
    with suppress(WorkerError), job(folder, "online"):
        train(folder, 10)
        raise WorkerError("rank 0 was killed", 137)
    assert [kept["exit_code"] for kept in offline_runs(folder.path)] == [1]
    assert "wandb login" in capfd.readouterr().err


@pytest.mark.slow
def test_the_stop_button_signals_the_launcher(server, folder):
    received = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    server.stop = True
    try:
        with job(folder, "online"):
            train(folder, 10)
            assert wait_until(lambda: received, 60)
    finally:
        signal.signal(signal.SIGTERM, previous)


@pytest.mark.slow
def test_a_killed_launcher_leaves_a_failed_run_and_no_process(folder):
    source = f"""if True:
        import os, pathlib, psutil
        from shoal.train import folder, tracking
        folder = folder.RunFolder(pathlib.Path({str(folder.path)!r}))
        with tracking.tracked({settings("offline")}, folder):
            folder.append_metrics({{"step": 1}})
            print(psutil.Process().children()[0].pid, flush=True)
            os.kill(os.getpid(), 9)
    """
    tracker = int(run(sys.executable, "-c", source).stdout)  # which waits for the output's end
    assert wait_until(lambda: not psutil.pid_exists(tracker), 10)
    assert [kept["exit_code"] for kept in offline_runs(folder.path)] == [1]


def test_a_resume_that_is_refused_leaves_a_finished_run_finished(folder):
    train(folder, 10)
    folder.write_summary({})
    with pytest.raises(WorkerError), recording_status(folder):
        raise WorkerError("the checkpoint is damaged", 1, refused=True)
    assert read_status(folder) == ("finished", None)


def test_a_damaged_identity_is_refused_by_name(folder):
    Identity.path(folder).parent.mkdir()
    Identity.path(folder).write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match=r"shoal\.json is damaged, or from a newer"):
        Identity.load(folder)


def test_the_tail_gives_each_step_once_through_half_rows_and_restarts(tmp_path):
    file = tmp_path / "metrics.jsonl"
    tail = Tail(file, after=1)

    def after_writing(*numbers, padding="", end=""):
        lines = [json.dumps({"step": step, "padding": padding}) + "\n" for step in numbers]
        file.write_text("".join(lines) + end)
        return [row["step"] for row in tail.rows()]

    assert list(tail.rows()) == []
    assert after_writing(1, 2, end='{"step": 3') == [2]
    assert after_writing(1, 2, 3, 4) == [3, 4]
    assert after_writing(1, 2) == []
    assert after_writing(1, 2, 3, 4, 5) == [5]
    assert after_writing(1, 2, 3, 4, 5, 6, 7, padding="longer rows") == [6, 7]
