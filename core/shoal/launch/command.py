"""`shoal run`"""

import argparse
import math
import os
from collections.abc import Callable

from shoal import environment, plugins
from shoal.comm.routing import prove_routes
from shoal.errors import ConfigError
from shoal.launch import hosts
from shoal.launch.job import Job
from shoal.launch.launcher import launch


def run(options: argparse.Namespace) -> None:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    listed = hosts.listed(options.hosts, options.hostfile)
    most, workers = options.max_workers, options.workers
    if workers is None:
        workers = min(hosts.default_workers(listed), math.inf if most is None else most)
    if most is not None and most < workers:
        raise ConfigError(f"--max-workers {most} is below -n {workers}: it counts those too.")
    job = Job(
        command,
        workers if most is None else most,
        options.topology,
        environment.timeout() if options.timeout is None else options.timeout,
        restarts=options.restarts,
        initial=None if most is None else workers,
        hosts=listed,
        interface=options.interface,
    )
    if options.network:
        from shoal.comm import conditions  # pydantic is slow to import

        network = conditions.parse(options.network)
        network.check_job(job.cluster)
        os.environ[environment.NETWORK] = network.model_dump_json()
    run_job(job)


def run_job(job: Job, before_restart: Callable[[Job], Job] | None = None) -> None:
    """Launch a job, after checking its topology here so that a mistake is reported once."""
    prove_routes(plugins.create("topology", job.topology), job.cluster)
    launch(job, before_restart)
