"""Starts MPI ranks on this machine that take each other to be on the hosts that a test names."""

import os
import shutil
import sys
from pathlib import Path

import pytest

MPICH = [str(Path(sys.executable).with_name("mpiexec"))]


def open_mpi_on(interface):
    """Debian's Open MPI, over TCP."""
    return [
        *("env", "MPI4PY_LIBMPI=libmpi.so.40", "mpiexec.openmpi"),
        *("--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", interface),
    ]


OPEN_MPI = open_mpi_on("lo")
needs_open_mpi = pytest.mark.skipif(
    not shutil.which("mpiexec.openmpi"), reason="Debian's openmpi-bin is not installed"
)
BOTH_MPIS = [
    pytest.param(MPICH, id="mpich"),
    pytest.param(OPEN_MPI, id="open_mpi", marks=[needs_open_mpi, pytest.mark.slow]),
]


def needs_one_host(reason):
    """For a test whose pool TEST_OVER_MPI would spread over several."""
    return pytest.mark.skipif(bool(os.getenv("TEST_OVER_MPI")), reason=reason)


def on_hosts(hosts, mpiexec=MPICH):
    """The start of a command line. Each letter of `hosts` is a rank's host."""
    script = 'rank=${PMI_RANK:-$OMPI_COMM_WORLD_RANK}; SHOAL_HOST=${0:$rank:1} exec "$@"'
    return [*mpiexec, "-n", str(len(hosts)), "bash", "-c", script, hosts]
