"""The MPI transport on one machine, whose ranks take each other to be on different hosts."""

import json
import os
import signal
import sys
import time

import numpy as np
import pytest

import shoal
from shoal import plugins
from support.commands import run, write
from support.mpi import BOTH_MPIS, MPICH, on_hosts
from support.pool import Pool

ONES = np.ones(6, np.float32)


@pytest.fixture
def own_cluster():
    pools = []

    def start(hosts):
        pools.append(Pool(len(hosts), launcher=on_hosts(hosts)))
        return pools[-1]

    yield start
    for pool in pools:
        pool.close()


def data(rank, length):
    return np.random.default_rng(rank).integers(-50, 50, length).astype(np.float32)


def test_topologies_see_the_hosts(cluster):
    assert cluster.run(lambda: shoal.world().cluster.hosts) == [(0, 1, 0)] * 3


def test_every_topology_gives_numpys_results(cluster):
    def check():
        rank = shoal.rank()
        for length in (0, 5, 700_001):
            rows = np.stack([data(other, length) for other in range(3)])
            for name in [*plugins.names("topology"), "auto"]:
                shoal.set_topology(name)
                assert (shoal.all_reduce(rows[rank]) == rows.sum(0)).all(), name
                assert (shoal.broadcast(rows[rank], 1) == rows[1]).all(), name
                assert (shoal.all_gather(rows[rank]) == rows).all(), name

    cluster.run(check)


def test_the_other_collectives_cross_hosts(cluster):
    def check():
        rank = shoal.rank()
        rows = np.stack([data(other, 600_000) for other in range(3)])
        own, blocks = rows[rank], rows.reshape(3, 3, -1)
        assert (shoal.all_reduce(own, wire="bfloat16") == rows.sum(0)).all()
        assert (shoal.reduce_scatter(own) == blocks.sum(0)[rank]).all()
        assert (shoal.all_to_all(own) == blocks[:, rank].ravel()).all()
        assert (shoal.exchange(own, (rank + 1) % 3, (rank - 1) % 3) == rows[rank - 1]).all()
        assert (shoal.mix(own, 0) == (own + rows[rank - 1]) / 2).all()
        if rank > 0:
            pair = shoal.world().subgroup([1, 2])
            assert (shoal.all_reduce(own, group=pair) == rows[1:].sum(0)).all()

    cluster.run(check)


def test_a_sender_far_ahead_of_its_receiver_waits_for_it(cluster):
    def check():
        long = np.arange(12_000_000, dtype=np.int32)  # three times the staging memory
        if shoal.rank() == 0:
            for value in [*map(np.array, range(500)), long]:
                shoal.send(value, 1)
        elif shoal.rank() == 1:
            time.sleep(0.3)
            assert [shoal.receive(np.array(0), 0) for _ in range(500)] == list(range(500))
            assert (shoal.receive(long, 0) == long).all()

    cluster.run(check)


def test_native_hands_weighted_means_to_mpi_and_replicas_get_the_same_bits(cluster):
    def reduce():
        rank, group = shoal.rank(), shoal.world()
        x = np.random.default_rng(rank).random(5_000_001, np.float32)
        values = [
            np.full(3, np.nan) if rank == 2 else np.full(3, rank + 1.0),
            x,
            x[:9].astype("f2"),
        ]
        shoal.set_topology("native")
        before = group.bytes_sent
        means = shoal.all_reduce(values, "mean", weight=[1, 3, 0][rank])
        total = shoal.all_reduce(x)
        sent = group.bytes_sent - before
        pair = rank and shoal.all_reduce(float(rank), group=group.subgroup([2, 1]))
        shoal.set_topology("auto")
        return x, means, total, sent, pair

    xs, means, totals, sent, pairs = zip(*cluster.run(reduce), strict=True)
    expected = (xs[0] + 3 * xs[1].astype(float)) / 4
    assert means[0][0].tolist() == [1.75] * 3
    assert np.abs(means[0][1] - expected).max() < 1e-6
    assert np.abs(means[0][2] - expected[:9]).max() < 1e-3
    assert np.abs(totals[0] - np.sum(xs, 0, float)).max() < 1e-6
    assert len({b"".join(map(bytes, [*m, t])) for m, t in zip(means, totals, strict=True)}) == 1
    assert sent == (0, 0, 0)  # through Shoal's own transport
    assert pairs == (0, 3, 3)


def test_a_rank_waits_for_another_host_asleep(cluster):
    def processor_time():
        shoal.barrier()
        start = time.process_time()
        if shoal.rank() == 1:
            time.sleep(1)
        shoal.barrier()
        return time.process_time() - start

    assert max(cluster.run(processor_time)) < 0.3


def test_the_timeline_has_every_rank_on_one_clock(tmp_path):
    ahead = "unshare --time --monotonic 5000 --fork"
    if run(*ahead.split(), "true").returncode:
        ahead = ""  # then the clocks agree, and only the handing in is tested
    script = write(
        tmp_path / "record.py",
        """
        import shoal
        with shoal.timeline("timeline.json"), shoal.span("whole"):
            for _ in range(3):
                shoal.barrier()
        """,
    )
    wrapper = f'[ $SHOAL_HOST = a ] && exec "$@"; exec {ahead} "$@"'
    result = run(*on_hosts("abb"), "sh", "-c", wrapper, "-", sys.executable, script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    events = json.loads((tmp_path / "timeline.json").read_text())
    assert sorted(event["pid"] for event in events if event["name"] == "whole") == [0, 1, 2]
    barriers = [event for event in events if event["name"] == "barrier"]
    assert sorted(event["pid"] for event in barriers) == [0] * 3 + [1] * 3 + [2] * 3
    starts = [event["ts"] for event in barriers]
    assert max(starts) - min(starts) < 10e6


@pytest.mark.parametrize(
    ("odd_call", "message"),
    [
        (lambda: shoal.all_reduce(ONES[:5]), "rank 1 called all_reduce(sum) of 5 float32 elements"),
        pytest.param(
            lambda: shoal.all_reduce(np.ones(10**7, "f4")),
            "of 10000000 float32",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_mismatch_between_hosts_names_both_sides(own_cluster, odd_call, message):
    def attempt():
        with pytest.raises(shoal.CollectiveError) as caught:
            odd_call() if shoal.rank() == 1 else shoal.all_reduce(ONES)
        return str(caught.value)

    for error in own_cluster("ab").run(attempt):
        assert "rank 0 called all_reduce(sum) of 6 float32 elements" in error
        assert message in error


def test_hosts_that_all_wait_to_receive_notice(own_cluster):
    def attempt():
        with pytest.raises(shoal.CollectiveError, match="ranks disagree"):
            shoal.receive(ONES, 1 - shoal.rank())

    own_cluster("ab").run(attempt)


def job(folder, body, hosts="ab", mpiexec=MPICH, before="", **environment):
    source = f"{before}\nimport os, signal, sys, time, shoal\nrank = shoal.rank()\n{body}"
    script = write(folder / "job.py", source)
    return run(*on_hosts(hosts, mpiexec), sys.executable, script, timeout=90, **environment)


# As srun does by default, this leaves the others running when a worker fails.
PATIENT = [*MPICH, "-disable-auto-cleanup"]


@pytest.mark.parametrize("mpiexec", BOTH_MPIS)
@pytest.mark.parametrize(
    "before", ["", pytest.param("from mpi4py import MPI", marks=pytest.mark.slow)]
)
def test_workers_that_finish_apart_exit_cleanly(tmp_path, mpiexec, before):
    body = "shoal.barrier(); time.sleep(0.3 * (rank == 1)); print('end', end='')"
    result = job(tmp_path, body, "aab", mpiexec, before)
    assert (result.returncode, result.stdout, result.stderr) == (0, "end" * 3, "")


def test_a_worker_that_exits_early_is_named(tmp_path):
    result = job(tmp_path, "shoal.barrier(); rank or shoal.barrier()")
    assert result.returncode != 0
    assert "rank 1 exited while rank 0 was waiting for it in collective 2" in result.stderr


def test_a_silent_host_is_named(tmp_path):
    body = "shoal.barrier(); rank and os.kill(os.getpid(), signal.SIGSTOP); shoal.barrier()"
    result = job(tmp_path, body, SHOAL_HOST_TIMEOUT=1)
    assert result.returncode != 0
    assert "host a has heard nothing from host b (rank 1) for 1 s" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "from mpi4py import MPI"])
def test_an_exception_ends_a_job_whose_other_workers_sleep(tmp_path, before):
    result = job(tmp_path, "shoal.barrier(); 1 / rank; time.sleep(600)", "aab", before=before)
    assert result.returncode != 0 and "ZeroDivisionError" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "message"),
    [
        ("sys.exit(3)", "rank 1 on host a exited with code 3"),
        ("1 / 0", "rank 1 on host a raised ZeroDivisionError"),
        (f"os.kill(os.getpid(), {signal.SIGKILL:d})", "rank 1 on host a has died"),
    ],
)
def test_workers_end_themselves_where_the_launcher_does_not(tmp_path, end, message):
    # The worker is a child, so that mpiexec does not see it end.
    body = f"""
if child := os.fork():
    os.waitpid(child, 0)
    time.sleep(600 if rank == 1 else 1)
    os._exit(1)
shoal.barrier()
if rank == 1:
    {end}
time.sleep(600)"""
    result = job(tmp_path, body, "aab", PATIENT)
    assert f"ends: {message}" in result.stderr


@pytest.mark.slow
def test_a_worker_that_never_joins_ends_the_job_at_the_time_limit(tmp_path):
    result = job(tmp_path, "time.sleep(600 * rank); shoal.barrier()", SHOAL_START_TIMEOUT=1)
    assert result.returncode != 0
    assert "rank 0 on host a has waited 1 s for all 2 workers" in result.stderr


@pytest.mark.slow
def test_a_worker_that_has_finished_still_answers_fetches(tmp_path):
    body = """
import tensorflow as tf
from shoal import ops
from shoal.comm.store import Store
store = Store(shoal.world(), [4])
ops.publish(store, [tf.fill([1], rank + 5.0)])
shoal.barrier()
if rank == 0:
    time.sleep(5)
    print(ops.fetch(store, [tf.zeros(1)], 1, 0, 1)[0][0].numpy())"""
    result = job(tmp_path, body)
    assert (result.returncode, result.stdout) == (0, "[6.]\n")


LAUNCHED = {"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 2}
FOREIGN = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in zip(
        ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"), LAUNCHED.values(), strict=True
    )
}


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({**LAUNCHED, "MPI4PY_LIBMPI": os.devnull}, "pip install 'shoal[mpi]'"),
        (FOREIGN, "the launcher and the MPI library do not belong together"),
    ],
)
def test_a_missing_or_foreign_mpi_is_refused(environment, message):
    result = run(sys.executable, "-c", "import shoal; shoal.barrier()", **environment)
    assert result.returncode == 1 and message in result.stderr
