"""Joining a job whose workers are MPI ranks.

mpi4py finds the MPI library and starts it. After that, native code makes every call.
"""

import ctypes
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple

from shoal import environment
from shoal.comm.topology import Cluster
from shoal.errors import CollectiveError, InstallationError
from shoal.native import native

_HANDLES = ("COMM_SELF", "BYTE", "FLOAT", "DOUBLE", "SUM")
_SITE_MPI = (
    "To use a site's own MPI, set MPI4PY_LIBMPI to its libmpi.so and start the job with its "
    "launcher."
)


class Membership(NamedTuple):
    network: native.Network
    cluster: Cluster  # of the real hosts
    process: int


_membership: Membership | None = None


def describe() -> str:
    """The MPI library that a job would use. It does not start MPI."""
    name, version = _load().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def membership() -> Membership | None:
    """None unless this process has joined through MPI."""
    return _membership


def hosts_of(processes: Iterable[int]) -> list[int]:
    """The number of each one's real host."""
    return [_membership.cluster.hosts[process] if _membership else 0 for process in processes]


def join() -> Membership:
    """A collective of all workers. The process stays in the job until it exits."""
    global _membership
    if _membership is None:
        from shoal.launch.usher import take_seat  # it also runs as a program

        _load()
        take_seat()
        with _time_limit():
            _membership = _connect(_start())
        _report_exceptions(_membership.network)
    if _membership.process != os.getpid():
        raise CollectiveError(
            f"process {os.getpid()} cannot be rank {environment.rank()}, because process "
            f"{_membership.process} is: only one process of each worker may call collectives"
        )
    return _membership


@contextmanager
def _time_limit() -> Iterator[None]:
    # Shoal's own launcher has seen every host turn up, so a missing worker is only a slow one.
    launched = environment.placement().starter == "shoal"
    seconds = environment.timeout() if launched else environment.start_timeout()
    watchdog = native.Watchdog(
        seconds,
        f"rank {environment.rank()} on host {environment.host()[0]} has waited {seconds:g} s for "
        f"all {environment.size()} workers to reach their first collective. A host is missing or "
        "out of reach, or a worker has exited or is slow. If that is normal, raise "
        f"{environment.TIMEOUT if launched else environment.START_TIMEOUT}.",
    )
    try:
        yield
    finally:
        watchdog.cancel()


def _load() -> Any:
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            # Native code finalizes MPI, and only after a clean exit.
            mpi4py.rc(initialize=False, finalize=False)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InstallationError(
            f"Workers on several hosts, or under mpiexec or srun, need MPI, and it does not load "
            f"({str(error).splitlines()[0]}). Install it on every host: pip install 'shoal[mpi]'. "
            f"{_SITE_MPI}"
        ) from None
    return MPI


def _start() -> Any:
    mpi, place = _load(), environment.placement()
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    found = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    if found != (place.rank, place.size):
        raise InstallationError(
            f"{place.starter} started this process as rank {place.rank} of {place.size}, but "
            f"{describe()} makes it rank {found[0]} of {found[1]}: the launcher and the MPI "
            f"library do not belong together. Use the library's own mpiexec, or under srun its "
            f"--mpi option (pmi2 for MPICH, pmix for Open MPI). {_SITE_MPI}"
        )
    if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
        raise InstallationError(
            f"{describe()} was built or started without MPI_THREAD_MULTIPLE, which Shoal needs."
        )
    return mpi


def _connect(mpi: Any) -> Membership:
    world = mpi.COMM_WORLD.Dup()  # the program may use MPI too
    world.Set_errhandler(mpi.ERRORS_RETURN)
    host_timeout = environment.host_timeout()
    places = world.allgather(environment.host())
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    cluster = Cluster(tuple(numbers[place] for place in places))
    names = [name for name, _ in numbers]
    names = [f"{name}#{k}" if names.count(name) > 1 else name for k, name in enumerate(names)]

    leader = places.index(places[world.rank])
    own = None
    if world.rank == leader:
        own = native.Network.create_region(world.size, environment.timeout())
    paths = world.allgather(own and own.path)
    region = own or native.Region.open(paths[leader])
    world.Barrier()

    constants = {name: getattr(mpi, name).handle for name in _HANDLES}
    constants.update(COMM_WORLD=world.handle, ANY_SOURCE=mpi.ANY_SOURCE, IN_PLACE=int(mpi.IN_PLACE))
    binding = (
        mpi.__file__,
        mpi._sizeof(mpi.Comm),
        {name: ctypes.c_int64(value).value for name, value in constants.items()},
    )
    hosts = [names[host] for host in cluster.hosts]
    network = native.Network(*binding, region, world.rank, hosts, host_timeout)
    return Membership(network, cluster, os.getpid())


def _report_exceptions(network: native.Network) -> None:
    show = sys.excepthook

    def on_exception(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        show(kind, error, trace)
        network.give_up(f"raised {traceback.format_exception_only(error)[0].strip()}")

    sys.excepthook = on_exception
