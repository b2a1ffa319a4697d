"""The launcher's side of `shoal train`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal import plugins
from shoal.comm.group import prove_routes
from shoal.errors import WorkerError
from shoal.launch.job import Job, launch
from shoal.train import composing, resuming
from shoal.train.config import check
from shoal.train.folder import RunFolder
from shoal.train.status import recording_status
from shoal.train.tracking import tracked


def train(arguments: Sequence[str]) -> None:
    """Run the jobs that these Hydra arguments describe."""
    composing.for_each_job(resuming.expand(arguments), _run)


def _run(settings: dict[str, Any], path: Path) -> None:
    config = check(settings)
    for kind in plugins.KINDS:
        choice = getattr(config, kind)
        plugins.check_option_names(plugins.find(kind, choice.name), choice.options)
    folder = RunFolder(path)
    # Workers get the resolved config: they cannot compose the same one, as ${now:} shows.
    command = [
        sys.executable,
        "-P",
        "-m",
        "shoal.train.worker",
        str(path),
        config.model_dump_json(),
    ]
    job = Job(
        command,
        config.workers,
        timeout=config.timeout,
        label_output=False,
        log_folder=str(folder.logs),
    )
    prove_routes(config.create("topology"), config.workers)
    with (
        resuming.claimed(folder, config),
        tracked(config.model_dump(), folder),
        recording_status(folder),
    ):
        try:
            launch(job)
        except WorkerError as error:
            if error.refused and config.resume is None:
                folder.release_if_unused()
            raise
