"""A worker's place in its job, from the environment variables of whatever started it."""

import functools
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from shoal.errors import ConfigError

# Set by Shoal's launcher.
RANK = "SHOAL_RANK"
SIZE = "SHOAL_SIZE"
LOCAL_RANK = "SHOAL_LOCAL_RANK"
LOCAL_SIZE = "SHOAL_LOCAL_SIZE"
HOST = "SHOAL_HOST"  # the name by which the job knows this host
REGION = "SHOAL_REGION"  # the shared memory of a job on one host
REPORTS = "SHOAL_REPORTS"
NETWORK = "SHOAL_NETWORK"  # the settings of an emulated one, as JSON
RESTARTS = "SHOAL_RESTART_COUNT"

# Set by the launcher too, or by the user of another one.
TOPOLOGY = "SHOAL_TOPOLOGY"
TIMEOUT = "SHOAL_TIMEOUT"
HOST_TIMEOUT = "SHOAL_HOST_TIMEOUT"
START_TIMEOUT = "SHOAL_START_TIMEOUT"
WORKERS = "SHOAL_WORKERS"  # that an elastic loop starts with
ALL_GPUS = "SHOAL_ALL_GPUS"
SSH = "SHOAL_SSH"

DEFAULT_TIMEOUT = 1800.0
TF_CONFIG = "TF_CONFIG"

# For each launcher, the variables of the rank, the size, the local rank and the local size. One
# launcher may run under another, as mpiexec does under srun, so the innermost comes first.
VARIABLES = {
    "shoal": (RANK, SIZE, LOCAL_RANK, LOCAL_SIZE),
    "Open MPI's mpiexec": tuple(
        f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    ),
    "MPICH's mpiexec": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, but only srun makes a step.
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
}


class Placement(NamedTuple):
    starter: str | None = None  # a key of VARIABLES, or TF_CONFIG
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


class Tasks(NamedTuple):
    """What TF_CONFIG says."""

    addresses: list[tuple[str, int]]  # each task's host and port, by rank
    rank: int


_resized: tuple[int, int] | None = None  # the size and the local size, after a resize
_spare = False


def rank() -> int:
    """This worker's number, from 0. Without a launcher there is one worker."""
    return placement().rank


def size() -> int:
    """The number of workers."""
    return _resized[0] if _resized else placement().size


def local_rank() -> int:
    """This worker's number on its host."""
    return placement().local_rank


def local_size() -> int:
    """The number of workers on this host."""
    return _resized[1] if _resized else placement().local_size


def is_spare() -> bool:
    """Whether this process is warming up alone, and is not one of the workers."""
    return _spare


def set_size(workers: int, on_this_host: int) -> None:
    global _resized, _spare
    _resized, _spare = (workers, on_this_host), False


def set_spare() -> None:
    global _spare
    _spare = True


def placement(variables: Mapping[str, str] = os.environ) -> Placement:
    """It is read anew each time, because programs set TF_CONFIG after their imports."""
    for starter, names in VARIABLES.items():
        if all(name in variables for name in names):
            values = [variables[name] for name in names]
            if starter == "srun":
                values[3] = _tasks_per_node(values[3])[int(variables["SLURM_NODEID"])]
            found = Placement(starter, *map(int, values))
            if found.size > 1 or starter == "shoal":
                return found
            break  # a lone task, as of srun --pty, is free to start a job of its own
    if found_tasks := tasks(variables):
        addresses, own = found_tasks
        beside = [r for r, (name, _) in enumerate(addresses) if name == addresses[own][0]]
        return Placement(TF_CONFIG, own, len(addresses), beside.index(own), len(beside))
    if int(variables.get("PMI_SIZE", 1)) > 1:
        raise ConfigError(
            f"This is one of {variables['PMI_SIZE']} processes of a launcher that Shoal does not "
            "know. Use shoal run, srun, or the mpiexec of MPICH or Open MPI."
        )
    return Placement()


def is_foreign_rank() -> bool:
    """Whether something other than Shoal's launcher made this process one of several workers."""
    return placement().starter not in (None, "shoal")


def uses_mpi() -> bool:
    """Whether the workers find each other through MPI."""
    return placement().size > 1 and REGION not in os.environ


def host() -> tuple[str, str]:
    """This host's name for messages, and a key that is equal for workers that share memory."""
    name = os.environ.get(HOST) or os.uname().nodename
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    spaces = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "pid")]
    return name, " ".join([name, boot, *spaces])


def timeout() -> float:
    """Seconds that a worker waits for another."""
    return _seconds(TIMEOUT, DEFAULT_TIMEOUT)


def host_timeout() -> float:
    """Seconds after which a silent host counts as lost."""
    return _seconds(HOST_TIMEOUT, 60)


def start_timeout() -> float:
    """Seconds for all hosts to turn up."""
    return _seconds(START_TIMEOUT, 300)


def tasks(variables: Mapping[str, str] = os.environ) -> Tasks | None:
    """The tasks that train together, if TF_CONFIG makes this process one of several."""
    return _parse_tf_config(variables.get(TF_CONFIG, "").strip() or "{}")


@functools.cache
def _parse_tf_config(text: str) -> Tasks | None:
    try:
        config = json.loads(text)
        cluster, task = config.get("cluster", {}), config.get("task", {})
        if cluster.get("ps"):
            raise ValueError("Shoal has no parameter servers, so list them as workers")
        kinds = ("chief", "master", "worker")
        members = [(kind, i) for kind in kinds for i in range(len(cluster.get(kind, [])))]
        if len(members) < 2 or task.get("type") == "evaluator":
            return None
        if (own := (task.get("type"), int(task.get("index", 0)))) not in members:
            raise ValueError(f"its cluster has no task {json.dumps(task)}")
        return Tasks([_address(cluster[kind][i]) for kind, i in members], members.index(own))
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise ConfigError(
            f"Cannot use TF_CONFIG={text[:500]}: {error}. It looks like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from None


def _address(text: str) -> tuple[str, int]:
    name, _, port = text.strip().rpartition(":")
    if not name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"'{text}' is not HOST:PORT")
    return name, int(port)


def _tasks_per_node(text: str) -> list[str]:
    """Slurm writes 2,2,2,1 as 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [count for count, repeats in runs for _ in range(int(repeats or 1))]


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name) or default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ConfigError(f"{name} is a positive number of seconds, not '{text}'.")
    return seconds
