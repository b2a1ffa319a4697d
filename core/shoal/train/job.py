"""The launcher's side of `shoal train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal import environment, plugins
from shoal.comm.routing import prove_routes
from shoal.errors import WorkerError
from shoal.launch import hosts
from shoal.launch.job import Job
from shoal.launch.launcher import launch
from shoal.startup import collect_rarely
from shoal.train import composing, following, resuming
from shoal.train.config import check
from shoal.train.folder import RunFolder
from shoal.train.status import recording_status
from shoal.train.tracking import tracked


def train(arguments: Sequence[str]) -> None:
    """Run the jobs that these Hydra arguments describe."""

    def lead() -> None:
        composing.for_each_job(resuming.expand(arguments), _run)

    collect_rarely()
    if environment.is_foreign_rank():
        following.lead_or_follow(arguments, lead)
    else:
        lead()


def _run(settings: dict[str, Any], path: Path) -> None:
    config = check(settings)
    for kind in plugins.KINDS:
        for choice in config.choices(kind):
            plugins.check_option_names(plugins.find(kind, choice.name), choice.options)
    folder = RunFolder(path)
    # Workers get the resolved config: they cannot compose the same one, as ${now:} shows.
    command = [*following.WORKER, str(path), config.model_dump_json()]
    listed = hosts.listed(config.hosts, config.hostfile)
    job = Job(
        command,
        config.processes,
        timeout=following.timeout(config.timeout),
        label_output=False,
        log_folder=str(folder.logs),
        stop_grace=config.checkpoint.grace,
        restarts=config.restarts,
        # Rank 0 writes to the folder, so it runs here if it can.
        hosts=sorted(listed, key=lambda host: not hosts.is_this_host(host.name)),
        interface=config.interface,
    )
    config.network.check_job(job.cluster)
    prove_routes(config.create("topology"), job.cluster)
    with (
        resuming.claimed(folder, config),
        tracked(config.model_dump(), folder),
        recording_status(folder),
    ):
        try:
            following.note_launch()
            launch(job)
        except WorkerError as error:
            if error.refused and config.resume is None:
                folder.release_if_unused()
            raise
