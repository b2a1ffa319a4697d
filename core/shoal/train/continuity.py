"""Which settings a run may change when it is resumed, and still be the same run."""

from collections.abc import Mapping
from typing import Any

from shoal.errors import ConfigError
from shoal.train.config import Config, flatten

# Keys, and whole sections.
CHANGEABLE = (
    "checkpoint",
    "dataset.path",
    "dataset.test_path",
    "hostfile",
    "hosts",
    "interface",
    "max_workers",
    "measure",
    "network",
    "policy",
    "restarts",
    "resume",
    "tensorboard",
    "timeout",
    "topology",
    "train.accumulate",
    "train.batch_size",
    "train.epochs",
    "train.evaluate_every",
    "train.global_batch_size",
    "train.jit_compile",
    "train.log_every",
    "train.predict",
    "train.steps",
    "wandb",
    "workers",
)


def check_same_run(stored: Mapping[str, Any], config: Config, source: str) -> None:
    before, now = flatten(stored), flatten(config.model_dump(mode="json"))
    # Another key that was not stored is newer than the run. These are added with a plus sign.
    added = [key for key in now if key.startswith("inner.")]
    for key in [*before, *added]:
        fixed = not any(f"{key}.".startswith(f"{free}.") for free in CHANGEABLE)
        if fixed and before.get(key) != now.get(key):
            name = key.removesuffix(".name")
            old, new = ("null" if v is None else v for v in (before.get(key), now.get(key)))
            raise ConfigError(
                f"{source} has {name}={old}, and {name}={new} would make it another run. "
                "Keep the setting, or start a new run."
            )
