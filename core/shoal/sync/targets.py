"""Finds the algorithms in what `distribute` returned."""

from typing import Any

from shoal.errors import ConfigError
from shoal.sync import loss_scaling
from shoal.sync.model import DistributedModel
from shoal.sync.optimizer import Synchronizer


def synchronizers_of(target: Any, caller: str) -> list[Synchronizer]:
    if model := DistributedModel.of(target):
        return model.synchronizers()
    if synchronizer := Synchronizer.of(loss_scaling.innermost(target)):
        return [synchronizer]
    raise ConfigError(f"{caller} takes what shoal.distribute returned.")
