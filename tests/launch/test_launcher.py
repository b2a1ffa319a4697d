import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.commands import SHOAL, run, succeed, wait_until, write

# Each worker records its id and those of two children, one of which leaves its session.
FAMILY = """
import os, pathlib, signal, subprocess, sys, threading, time
import numpy as np
import shoal
children = [subprocess.Popen(["sleep", "100"], start_new_session=new) for new in (False, True)]
ids = [os.getpid(), os.getppid(), *(child.pid for child in children)]
pathlib.Path(f"draft{shoal.rank()}").write_text(" ".join(map(str, ids)))
os.rename(f"draft{shoal.rank()}", f"pids{shoal.rank()}")
"""


def survivors(folder):
    pids = [int(pid) for file in folder.glob("pids*") for pid in file.read_text().split()]
    assert pids
    alive = []
    for pid in pids:
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                alive.append(pid)
        except psutil.NoSuchProcess:
            pass
    return alive


def launch(folder, source, *options, workers=3):
    script = write(folder / "script.py", source)
    return [*SHOAL, "run", "-n", str(workers), *options, sys.executable, str(script)]


def test_workers_get_their_ranks_arguments_and_labelled_lines(tmp_path):
    source = """
        import sys, shoal
        print(shoal.rank(), "of", shoal.size(), shoal.all_reduce(1), sys.argv[1:])
        print("unfinished", end="", file=sys.stderr)
    """
    result = succeed(*launch(tmp_path, source, "--topology", "ring"), "-n", "a b;$c")
    assert sorted(result.stdout.splitlines()) == [
        f"[{r}] {r} of 3 3 ['-n', 'a b;$c']" for r in range(3)
    ]
    assert sorted(result.stderr.splitlines()) == [f"[{r}] unfinished" for r in range(3)]


@pytest.mark.parametrize("others", ["shoal.all_reduce(np.ones(10**6))", "time.sleep(100)"])
@pytest.mark.parametrize("joined", [pytest.param(False, marks=pytest.mark.wide), True])
@pytest.mark.parametrize(
    ("fault", "verdict", "traced"),
    [
        ("raise KeyError('lost')", "rank 1 raised KeyError: 'lost'", True),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by signal 9", False),
        ("os.kill(os.getpid(), signal.SIGSEGV)", "rank 1 was killed by signal 11", True),
        ("sys.exit(3)", "rank 1 exited with code 3", True),
        ("sys.exit(0)", "rank 1 exited early", True),
    ],
)
def test_a_failing_worker_ends_the_job_and_is_named(
    tmp_path, fault, verdict, traced, joined, others
):
    if fault == "sys.exit(0)":  # it is early only once somebody waits for it
        others = others.replace("100", "0.3") + "; shoal.barrier()"
    source = (
        FAMILY
        + f"""
def the_faulty_function():
    pathlib.Path("failed").write_text(str(time.time()))
    {fault}
if {joined}:
    shoal.barrier()
if shoal.rank() == 1:
    time.sleep(0.2)
    the_faulty_function()
{others}
"""
    )
    result = run(*launch(tmp_path, source), cwd=tmp_path)
    assert time.time() - float((tmp_path / "failed").read_text()) < 5
    assert result.returncode != 0
    assert f"shoal: {verdict}" in result.stderr
    assert ("the_faulty_function" in result.stderr) == traced
    assert not survivors(tmp_path)


def test_workers_that_will_not_end_are_killed(tmp_path):
    source = (
        FAMILY
        + """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
threading.Thread(target=time.sleep, args=[100]).start()
shoal.barrier()
if shoal.rank() == 1:
    pathlib.Path("failed").write_text(str(time.time()))
    raise ValueError("stuck at exit")
"""
    )
    result = run(*launch(tmp_path, source), cwd=tmp_path)
    assert time.time() - float((tmp_path / "failed").read_text()) < 5
    assert "rank 1 raised ValueError: stuck at exit" in result.stderr
    assert not survivors(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_launcher_leaves_nothing_behind(tmp_path, number):
    before = set(Path("/dev/shm").iterdir())
    command = launch(tmp_path, FAMILY + "while True: shoal.all_reduce(np.ones(10**5))")
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        assert wait_until(lambda: len(list(tmp_path.glob("pids*"))) == 3, 30)
        launcher.send_signal(number)
        assert launcher.wait(5) == (-9 if number == signal.SIGKILL else 128 + number)
        assert wait_until(lambda: not survivors(tmp_path), 5)
        assert "Traceback" not in launcher.stderr.read()
    assert set(Path("/dev/shm").iterdir()) <= before
    succeed(*launch(tmp_path, "import shoal; shoal.barrier()"))


@pytest.mark.parametrize("end", ["kill", "raise"])
def test_a_reader_that_stops_reading_does_not_stop_supervision(tmp_path, end):
    source = f"""
while shoal.rank() == 0:
    print("x" * 1000)
time.sleep({1 if end == "raise" else 100})
raise KeyError
"""
    command = launch(tmp_path, FAMILY + source, workers=2)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as launcher:
        assert wait_until(lambda: len(list(tmp_path.glob("pids*"))) == 2, 30)
        time.sleep(1)
        if end == "kill":
            launcher.kill()
        # The supervisor stays only to deliver the output of a job that failed by itself.
        assert wait_until(lambda: len(set(survivors(tmp_path))) == (end == "raise"), 5)
        assert ("rank 1 raised KeyError" in launcher.communicate()[1]) == (end == "raise")


@pytest.mark.parametrize(
    "leftover",
    [
        "pending = shoal.start_all_reduce(np.ones(3))",
        "threading.Thread(target=shoal.barrier, daemon=True).start()",
    ],
)
def test_an_unfinished_collective_does_not_hold_up_an_exit(tmp_path, leftover):
    source = f"time.sleep(100 * shoal.rank())\n{leftover}\ntime.sleep(0.2)\nraise SystemExit(3)"
    result = run(*launch(tmp_path, FAMILY + source, workers=2), cwd=tmp_path, timeout=20)
    assert (result.returncode, result.stderr) == (3, "shoal: rank 0 exited with code 3\n")


def test_ctrl_z_suspends_the_workers_too(tmp_path):
    command = launch(tmp_path, FAMILY + "time.sleep(100)", workers=1)
    with subprocess.Popen(command, cwd=tmp_path) as launcher:
        try:
            assert wait_until((tmp_path / "pids0").exists, 30)
            worker = psutil.Process(int((tmp_path / "pids0").read_text().split()[0]))
            launcher.send_signal(signal.SIGTSTP)
            for process in (worker, psutil.Process(launcher.pid)):
                assert wait_until(lambda p=process: p.status() == psutil.STATUS_STOPPED, 5)
            launcher.send_signal(signal.SIGCONT)
            assert wait_until(lambda: worker.status() != psutil.STATUS_STOPPED, 5)
        finally:
            launcher.kill()


def test_a_worker_that_finishes_first_is_no_failure(tmp_path):
    source = (
        FAMILY
        + """
shoal.barrier()
if shoal.rank() == 0:
    subprocess.run([sys.executable, "-c", "import shoal; raise ValueError"], capture_output=True)
    time.sleep(0.5)
    print("saved")
"""
    )
    assert succeed(*launch(tmp_path, source), cwd=tmp_path).stdout == "[0] saved\n"
    assert not survivors(tmp_path)


def test_a_silent_worker_is_named_at_the_timeout(tmp_path):
    source = "import shoal, time; time.sleep(100 * (shoal.rank() == 2)); shoal.barrier()"
    result = run(*launch(tmp_path, source, "--timeout", "2"))
    assert result.returncode == 1
    assert "has waited 2 s for rank 2 in collective 1, barrier" in result.stderr


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_cores_are_divided_among_workers(tmp_path, workers):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    source = "import os; print(os.environ['TF_NUM_INTRAOP_THREADS'], *os.sched_getaffinity(0))"
    command = ["env", "-u", "TF_NUM_INTRAOP_THREADS", "taskset", "-c", ",".join(map(str, cpus))]
    lines = succeed(*command, *launch(tmp_path, source, workers=workers)).stdout.splitlines()
    shares = sorted([int(word) for word in line.split("] ")[-1].split()] for line in lines)
    assert (
        shares == {1: [[2, *cpus]], 2: [[1, cpus[0]], [1, cpus[1]]], 3: [[1, *cpus]] * 3}[workers]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", "0", "true"], "1 to 1024 workers, not 0"),
        (["--topology", "rign", "true"], "Did you mean ring?"),
        (["--timeout", "-1", "true"], "positive number"),
        (["no-such-program"], "Cannot run no-such-program: No such file"),
        (["-np", "2", "train.py"], "python train.py"),
        ([], "Give the command"),
    ],
)
def test_a_bad_command_line_gets_one_line(arguments, message):
    result = run(*SHOAL, "run", *arguments)
    assert result.returncode == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
