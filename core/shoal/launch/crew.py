"""Starts the workers of one host, each with its rank, cores, GPU and way to the others."""

import os
from collections.abc import Callable, Iterator, Sequence

from shoal import environment
from shoal.launch import cores, gpus
from shoal.launch.hosts import ranks
from shoal.launch.job import Orders
from shoal.launch.output import Forwarder, Relay
from shoal.launch.process import WorkerProcess
from shoal.launch.rendezvous import Rendezvous, network_variables
from shoal.native import native

_DEFAULTS = {
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "1",  # warnings and errors
    **gpus.MEMORY_GROWTH,
}


def start_workers(
    orders: Orders,
    rendezvous: Rendezvous | None,
    relays: Callable[[int], Sequence[Relay | Forwarder]],
) -> Iterator[WorkerProcess]:
    job, cpus = orders.job, cores.usable_cpus()
    defaults, inherited = dict(_DEFAULTS), dict(os.environ)
    inherited.pop(environment.REGION, None)
    fixed = {
        environment.TOPOLOGY: job.topology,
        environment.TIMEOUT: str(job.timeout),
        environment.HOST_TIMEOUT: str(job.host_timeout),
        environment.RESTARTS: str(orders.restart),
    }
    if job.initial:
        fixed[environment.WORKERS] = str(job.initial)
    region = None
    if foreign := environment.is_foreign_rank():
        own: Sequence[int] = [environment.rank()]
    elif rendezvous:
        own = ranks(job.hosts, orders.index)
        defaults |= network_variables(job.hosts, job.interface)
        fixed[environment.HOST] = job.hosts[orders.index].name
    else:
        own = range(job.workers)
        region = native.Region(job.workers, len(cpus), job.timeout)
        defaults["NCCL_SOCKET_IFNAME"] = "lo"
        fixed[environment.REGION] = region.path
    networked = environment.size() > environment.local_size() if foreign else len(own) < job.workers
    shares = cores.divide(len(own), cpus, cores.cpu_quota())
    for local, (rank, share, gpu) in enumerate(
        zip(own, shares, gpus.divide(len(own)), strict=True)
    ):
        variables = defaults | share.environment(networked) | inherited | fixed | gpu
        manager = inherited_manager()
        if not foreign:
            place = map(str, (rank, job.workers, local, len(own)))
            variables |= dict(zip(environment.VARIABLES["shoal"], place, strict=True))
        if rendezvous:
            slot = rendezvous.slots[rank]
            manager = slot.manager
            variables |= slot.variables | {"PMI_FD": str(manager)}
        own_stdout = not job.label_output and orders.folder is None
        yield WorkerProcess(
            job, rank, share.cpus, variables, relays(rank), region, manager, own_stdout
        )


def inherited_manager() -> int | None:
    """The connection that mpiexec or srun gave this process, which its worker needs."""
    if environment.is_foreign_rank() and "PMI_FD" in os.environ:
        return int(os.environ["PMI_FD"])
    return None
