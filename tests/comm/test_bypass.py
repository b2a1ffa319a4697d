"""Bare all-reduces that leave out late workers."""

import subprocess
import sys
import time

import numpy as np
import pytest

import shoal
from support.commands import SHOAL
from support.mpi import needs_one_host, on_hosts
from support.pool import Pool, RemoteError
from support.stragglers import hold

NEVER_LATE = 60  # seconds
one_host = needs_one_host("stragglers are bypassed on one host only")


def data(rank, call):
    """The calls differ in size, so that the kept results do too."""
    return np.random.default_rng([rank, call]).integers(0, 1000, 1 + call % 5 * 9001) * 1.0


def check_against_contributors(outcomes, op):
    results, absences, dropped = outcomes[0]
    ranks = range(len(outcomes))
    for call, result in enumerate(results):
        parts = [data(rank, call) for rank in ranks if rank not in absences.get(call, [])]
        np.testing.assert_allclose(result, getattr(np, op)(parts, axis=0), rtol=1e-15)
        for theirs, *_ in outcomes:
            np.testing.assert_array_equal(theirs[call], result)
    assert all(theirs[1:] == (absences, dropped) for theirs in outcomes)
    assert dropped == [sum(rank in absent for absent in absences.values()) for rank in ranks]
    return absences


def reduce_without(late, op, folder):
    bypass, results = shoal.Bypass(), []
    for call in range(12):
        if call == 1 and shoal.rank() == late:
            hold(folder / "done")
        results.append(bypass.all_reduce(data(shoal.rank(), call), op))
    (folder / "done").touch()
    assert shoal.all_reduce(1) == shoal.size()
    return results, bypass.absences, bypass.dropped


@one_host
@pytest.mark.parametrize(
    ("size", "late", "op"), [(2, 0, "mean"), (2, 1, "sum"), (3, 0, "sum"), (3, 2, "mean")]
)
def test_nobody_waits_for_a_late_worker_which_gets_each_result(workers, tmp_path, size, late, op):
    outcomes = workers(size).run(reduce_without, late, op, tmp_path)
    absences = check_against_contributors(outcomes, op)
    assert 0 not in absences
    assert all(late in absences[call] for call in range(1, 12))


def reduce_at_random_times():
    bypass, results = shoal.Bypass(min_wait=0, backlog=5), []
    for call, pause in enumerate(np.random.default_rng(shoal.rank()).random(150)):
        time.sleep(0.01 * (pause < 0.1))
        results.append(bypass.all_reduce(data(shoal.rank(), call), "max"))
        if call % 37 == 0:
            assert shoal.all_reduce(call) == call * shoal.size()
    return results, bypass.absences, bypass.dropped


@one_host
@pytest.mark.parametrize("size", [3, 4])
def test_all_agree_on_who_contributed_whoever_is_late(workers, size):
    assert check_against_contributors(workers(size).run(reduce_at_random_times), "max")


def fill_backlog(folder):
    bypass = shoal.Bypass(backlog=4)
    for call in range(8):
        if call == 1 and shoal.rank() == 1:
            hold(folder / "4")
            time.sleep(0.2)
            assert not (folder / "5").exists()
        bypass.all_reduce(1.0)
        (folder / str(call)).touch()


@one_host
def test_the_others_wait_once_the_backlog_is_full(workers, tmp_path):
    workers(2).run(fill_backlog, tmp_path)


def recover(folder):
    bypass = shoal.Bypass()
    for call in range(60):
        if call == 1 and shoal.rank() == 1:
            hold(folder / "3")
        time.sleep(0.005)
        bypass.all_reduce(1.0)
        (folder / str(call)).touch()
    return bypass.dropped[1]


@one_host
def test_a_worker_that_is_no_longer_slow_rejoins(workers, tmp_path):
    assert 3 <= workers(2).run(recover, tmp_path)[0] < 59


def reduce_in_time():
    bypass, x = shoal.Bypass(min_wait=NEVER_LATE), np.random.default_rng(shoal.rank()).random(999)
    weight = shoal.rank() + 1.0
    for _ in range(3):
        result = bypass.all_reduce(x, "mean", weight=weight)
        np.testing.assert_array_equal(result, shoal.all_reduce(x, "mean", weight=weight))
    return bypass.dropped


@one_host
def test_with_nobody_late_it_is_the_ordinary_all_reduce(workers):
    assert workers(3).run(reduce_in_time) == [[0, 0, 0]] * 3


def misbehave(fault, folder):
    bypass = shoal.Bypass(backlog=3)
    bypass.all_reduce(1.0)
    if shoal.rank() == 0:
        for _ in range(1 if fault == "shape" else 9):
            bypass.all_reduce(1.0)
        (folder / "done").touch()
    elif fault == "shape":
        hold(folder / "done")
        bypass.all_reduce(np.ones(2))
    else:
        shoal.barrier()


@one_host
@pytest.mark.parametrize(
    ("fault", "message"),
    [("shape", "disagree on the shapes"), ("barrier", "rank 1 went on to another collective")],
)
def test_workers_that_disagree_get_an_error(own_workers, tmp_path, fault, message):
    with pytest.raises(RemoteError, match=message):
        own_workers(2).run(misbehave, fault, tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(0)", "rank 1 exited"),
        pytest.param("time.sleep(99)", "has waited 2 s for rank 1", marks=pytest.mark.slow),
    ],
)
def test_a_dead_or_silent_worker_is_an_error(fault, message):
    program = (
        "import os, time, shoal\n"
        "bypass = shoal.Bypass()\n"
        "for _ in range(1000):\n"
        "    bypass.all_reduce(1.0)\n"
        f"    shoal.rank() == 1 and {fault}\n"
    )
    command = [*SHOAL, "run", "-n", "3", "--timeout", "2", sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    "settings", [{"patience": -1}, {"min_wait": float("nan")}, {"backlog": 0}, {"backlog": 2.5}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(shoal.ConfigError, match=next(iter(settings))):
        shoal.Bypass(**settings)


def test_several_hosts_are_refused():
    with pytest.raises(RemoteError, match="on one host only, and this job has 2"):
        Pool(2, launcher=on_hosts("ab")).run(lambda: shoal.Bypass().rounds)
