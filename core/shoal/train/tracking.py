"""The job's one Weights & Biases run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoal import plugins
from shoal.errors import ConfigError
from shoal.train.config import Config, flatten


def choose_mode(configured: str) -> str:
    if configured != "auto":
        return configured
    return os.environ.get("WANDB_MODE") or (
        "online" if "WANDB_SWEEP_ID" in os.environ else "offline"
    )


@contextmanager
def wandb_run(config: Config, folder: Path) -> Iterator[Any]:
    """Yields the run, or None if W&B is disabled. An exception marks the run as failed."""
    mode = choose_mode(config.wandb.mode)
    if mode == "disabled":
        yield None
        return
    # wandb's own telemetry follows these variables, and not the arguments of init.
    os.environ["WANDB_MODE"] = mode
    if mode == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    os.environ.pop("WANDB_SERVICE", None)  # a parent's service, which may end before this job

    import wandb

    # Flat, with `optimizer` for the plugin's name: these are the keys that a sweep sets.
    logged = flatten(config.model_dump(exclude={"wandb"}))
    for group in plugins.KINDS:
        logged[group] = logged.pop(f"{group}.name")
    try:
        run = wandb.init(
            project=config.wandb.project or os.environ.get("WANDB_PROJECT", "shoal"),
            entity=config.wandb.entity,
            name=config.wandb.name,
            group=config.wandb.group,
            tags=config.wandb.tags or None,
            dir=folder,
            config=logged,
            settings=wandb.Settings(silent=True, console="off", x_disable_stats=mode == "offline"),
        )
    except wandb.Error as error:
        raise ConfigError(f"W&B did not start: {error} Or train with wandb.mode=offline.") from None
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)
        wandb.teardown()
