import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.commands import SHOAL, run, succeed, wait_until, write


def restartable(source, restarts=3):
    start = (
        "import os, signal, shoal; n = int(os.environ['SHOAL_RESTART_COUNT']); shoal.barrier()\n"
    )
    return [*SHOAL, "run", "--restarts", restarts, sys.executable, "-c", start + source]


def test_a_killed_or_frozen_worker_restarts_the_job():
    source = """
if shoal.rank() == 1 and n < 2:
    os.kill(os.getpid(), [signal.SIGKILL, signal.SIGSTOP][n])
print(n, shoal.all_reduce(1))
"""
    result = succeed(*restartable(source), SHOAL_HOST_TIMEOUT=0.3)
    assert sorted(result.stdout.splitlines()) == ["[0] 2 2", "[1] 2 2"]
    assert result.stderr.splitlines() == [
        "shoal: rank 1 was killed by signal 9 (Killed)",
        "shoal: restart 1 of 3, with 2 workers",
        "shoal: rank 1 has been frozen for 0.3 s",
        "shoal: restart 2 of 3, with 2 workers",
    ]


@pytest.mark.parametrize(
    ("fault", "restarts", "code", "verdict"),
    [
        ("raise KeyError('bug')", 5, 1, "raised KeyError: 'bug'\nIt failed in the same way"),
        ("os.kill(os.getpid(), 9)", 1, 137, "signal 9 (Killed)\nThe job has used all its restarts"),
    ],
)
def test_a_fault_that_repeats_stops_with_its_cause(fault, restarts, code, verdict):
    result = run(*restartable(f"if shoal.rank() == n: {fault}", restarts))
    assert result.returncode == code and verdict in result.stderr
    assert result.stderr.count("shoal: restart") == 1


def test_kungfu_run_restarts_with_the_epochs_that_are_left(tmp_path):
    source = """
        import os, sys, shoal
        from kungfu.cmd import *
        for epoch in range(int(sys.argv[2])):
            monitor_batch_begin(), shoal.barrier(), monitor_batch_end()
            if epoch == 3 and shoal.rank() == 1:
                os.abort()
            monitor_epoch_end()
        monitor_train_end()
        print(*sys.argv[1:])
    """
    command = [Path(sys.executable).with_name("kungfu-run"), "-np", 2, "-auto-recover", "10s"]
    program = [sys.executable, write(tmp_path / "program.py", source), "--n-epochs", 5]
    lines = succeed(*command, *program, cwd=tmp_path).stdout.splitlines()
    assert sorted(lines) == [f"[{rank}] --n-epochs 2 --restart 1" for rank in range(2)]


@pytest.mark.slow
def test_training_that_is_killed_and_frozen_ends_with_the_same_weights(tmp_path):
    settings = ["model=slp", "train.steps=1500", "checkpoint.every=100", "wandb.mode=offline"]
    succeed(*SHOAL, "train", *settings, "hydra.run.dir=whole", cwd=tmp_path)
    metrics = tmp_path / "broken/metrics.jsonl"
    command = [*SHOAL, "train", *settings, "hydra.run.dir=broken", "restarts=2"]
    variables = {**os.environ, "SHOAL_HOST_TIMEOUT": "1"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True
    ) as job:
        for rows, rank, number in [(25, "0", signal.SIGKILL), (75, "1", signal.SIGSTOP)]:
            assert wait_until(
                lambda rows=rows: metrics.exists() and metrics.read_text().count("\n") > rows, 90
            )
            family = psutil.Process(job.pid).children(recursive=True)
            next(p for p in family if p.environ().get("SHOAL_RANK") == rank).send_signal(number)
        assert job.communicate(timeout=90)[1].count("shoal: restart") == 2
    assert job.returncode == 0
    whole, broken = (tmp_path / name for name in ("whole", "broken"))
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (whole, broken)]
    assert summaries[0]["weights_sha256"] == summaries[1]["weights_sha256"]
    steps = [
        [json.loads(row)["step"] for row in (folder / "metrics.jsonl").read_text().splitlines()]
        for folder in (whole, broken)
    ]
    assert steps[0] == steps[1]
    assert len(list(broken.glob("wandb/offline-run-*"))) == 1
