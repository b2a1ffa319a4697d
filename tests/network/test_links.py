"""The data path between hosts made of network namespaces."""

import signal
import sys
import time

import numpy as np
import pytest

import shoal
from support.commands import wait_until, write
from support.mpi import MPICH, needs_open_mpi, open_mpi_on
from support.namespaces import DEVICE
from support.pool import Pool

pytestmark = pytest.mark.slow

LENGTH = 5_000_000
OVER_UCX = ["env", "MPIR_CVAR_CH4_NETMOD=ucx", "UCX_TLS=tcp,self", *MPICH]
MPIS = [
    pytest.param(MPICH, id="mpich"),
    pytest.param(OVER_UCX, id="mpich_over_ucx"),
    pytest.param(open_mpi_on(DEVICE), id="open_mpi", marks=needs_open_mpi),
]


def on_slots(hosts, mpiexec, slots):
    places = ",".join(f"{name}:{count}" for name, count in zip(hosts.names, slots, strict=True))
    return [*mpiexec, "-host", places, "-n", str(sum(slots))]


def reduce(topology):
    shoal.set_topology(topology)
    pattern, size = np.arange(LENGTH, dtype=np.float32) % 1001, shoal.size()
    assert (shoal.all_reduce(pattern + shoal.rank()) == pattern * size + sum(range(size))).all()
    shoal.barrier()


@pytest.mark.parametrize("mpiexec", MPIS)
@pytest.mark.parametrize("slots", [(2, 2), (3, 1, 2)], ids=str)
def test_auto_takes_the_data_over_each_link_once_for_each_host(make_hosts, mpiexec, slots):
    hosts = make_hosts(len(slots))
    environment = {**hosts.environment, "OMPI_MCA_mca_base_env_list": "PYTHONPATH;MPI4PY_LIBMPI"}
    pool = Pool(sum(slots), environment, [*hosts.on(0), *on_slots(hosts, mpiexec, slots)])

    def copies_sent(topology):
        before = [hosts.traffic(host)[0] for host in range(len(slots))]
        pool.run(reduce, topology)
        return [(hosts.traffic(host)[0] - sent) / 4 / LENGTH for host, sent in enumerate(before)]

    try:
        numbers = tuple(host for host, count in enumerate(slots) for _ in range(count))
        assert pool.run(lambda: shoal.world().cluster.hosts)[0] == numbers
        least = 2 * (len(slots) - 1) / len(slots)  # that an all-reduce between the hosts can send
        for copies in copies_sent("auto"):
            assert 0.99 * least < copies < 1.1 * least
        assert sum(copies_sent("clique")) > 1.5 * least * len(slots)
        assert sum(copies_sent("native")) > 0.99 * least * len(slots)
    finally:
        pool.close()


@pytest.mark.parametrize("activity", ["shoal.all_reduce(data)", "time.sleep(600)"])
@pytest.mark.parametrize("topology", ["auto", "native"])
def test_workers_on_both_sides_of_a_cut_link_end(make_hosts, tmp_path, topology, activity):
    script = write(
        tmp_path / "job.py",
        f"""
        import os, time, numpy, shoal
        data = numpy.zeros({LENGTH}, "f")
        shoal.barrier()
        os.dup2(os.open(f"rank{{shoal.rank()}}", os.O_WRONLY | os.O_CREAT), 2)
        while True:
            {activity}
        """,
    )
    hosts = make_hosts(2)
    command = [*on_slots(hosts, MPICH, (2, 2)), sys.executable, script]
    launcher = hosts.start(0, *command, cwd=tmp_path, SHOAL_HOST_TIMEOUT=3, SHOAL_TOPOLOGY=topology)
    try:
        assert wait_until(lambda: len(list(tmp_path.glob("rank*"))) == 4, 60)
        workers = [p for p in hosts.processes() if p.cmdline() == [sys.executable, str(script)]]
        assert len(workers) == 4
        time.sleep(0.5)
        hosts.cut(1)
        assert wait_until(lambda: not set(workers) & set(hosts.processes()), 30)
    finally:
        launcher.send_signal(signal.SIGKILL)
    said = [(tmp_path / f"rank{rank}").read_text() for rank in range(4)]
    assert "host host0 has heard nothing from host host1 (ranks 2, 3) for 3 s" in said[0] + said[1]
    assert "host host1 has heard nothing from host host0 (ranks 0, 1) for 3 s" in said[2] + said[3]


def test_a_link_that_is_full_of_data_still_carries_heartbeats(make_hosts):
    hosts = make_hosts(2)
    hosts.limit(3e7)  # so the sum takes over 5 s
    program = f"import numpy, shoal; assert shoal.all_reduce(numpy.ones({LENGTH}, 'f')).min() == 4"
    command = [*on_slots(hosts, MPICH, (2, 2)), sys.executable, "-c", program]
    result = hosts.run(0, *command, SHOAL_HOST_TIMEOUT=3)
    assert result.returncode == 0, result.stderr
