"""Gives a worker of another launcher the share of its host that Shoal's would have given it."""

import contextlib
import os
from pathlib import Path

from shoal import environment
from shoal.errors import ConfigError
from shoal.launch import cores, gpus


def take_share() -> None:
    try:
        starter, _, size, local_rank, local_size = environment.placement()
    except ConfigError:  # the program may yet set TF_CONFIG, and hears of it when it asks
        return
    if starter in (None, "shoal"):
        return
    os.environ.update(gpus.MEMORY_GROWTH | dict(os.environ) | gpus.divide(local_size)[local_rank])
    own = cores.usable_cpus()
    whole = _cpus_of_launcher(environment.VARIABLES.get(starter, [starter])[0]) or own
    share = cores.divide(local_size, own, cores.cpu_quota())[local_rank]
    if set(own) != set(whole):  # the launcher has bound this worker, perhaps along with others
        threads = cores.divide(local_size, whole, cores.cpu_quota())[0].threads
        share = cores.Share(own, min(threads, len(own)))
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), share.cpus)
    os.environ.update(share.environment(size > local_size) | dict(os.environ))


def _cpus_of_launcher(variable: str) -> list[int]:
    """Those of the nearest ancestor that is not part of this worker, as a wrapping shell is."""
    import psutil  # not for every import of Shoal

    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.AccessDenied):
            if variable in ancestor.environ():
                continue
        return ancestor.cpu_affinity() or []
    return []
