import json
import sys
from pathlib import Path

import pytest

from support.commands import ROOT, SHOAL, run, succeed, write
from support.runs import metrics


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
@pytest.mark.timeout(1200)
def test_training_that_is_killed_and_frozen_20_times_ends_with_the_same_weights(tmp_path):
    result = succeed(sys.executable, ROOT / "scripts/soak.py", tmp_path, timeout=1100)
    assert result.stderr.count("shoal: restart") == 20
    assert "was killed" in result.stderr and "has been frozen" in result.stderr
    whole, broken = (tmp_path / name for name in ("whole", "broken"))
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (whole, broken)]
    assert summaries[0]["weights_sha256"] == summaries[1]["weights_sha256"]
    assert [row["step"] for row in metrics(whole)] == [row["step"] for row in metrics(broken)]
    assert len(list(broken.glob("wandb/offline-run-*"))) == 1
