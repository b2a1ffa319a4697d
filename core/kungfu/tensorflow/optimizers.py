"""KungFu's optimizers. Each returns the optimizer that it was given, distributed.

`name`, `use_locking`, `with_keras` and the options on fusing have nothing left to choose: the kind
of optimizer is detected, and a model always travels as one operation.
"""

from typing import Any

import shoal


def SynchronousSGDOptimizer(
    optimizer: Any,
    nccl: bool = False,
    nccl_fusion: bool = False,
    hierarchical_nccl: bool = False,
    monitor: bool = False,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    absent = {"nccl": nccl, "hierarchical_nccl": hierarchical_nccl, "monitor": monitor}
    for option, wanted in absent.items():
        if wanted:
            raise shoal.ConfigError(f"Shoal does not have KungFu's {option}=True: leave it out.")
    return shoal.distribute(optimizer, "sync_sgd")


def SynchronousAveragingOptimizer(
    optimizer: Any,
    name: str | None = None,
    alpha: float = 0.1,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    return shoal.distribute(optimizer, "sma", alpha=alpha)


def PairAveragingOptimizer(
    optimizer: Any,
    fuse_requests: bool = True,
    fused_model_name: str | None = None,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    return shoal.distribute(optimizer, "pair_averaging")


def AdaptiveSGDOptimizer(
    optimizer: Any,
    change_step: int,
    alpha: float = 0.1,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
) -> Any:
    return shoal.distribute(optimizer, "adaptive_sgd", change_step=change_step, alpha=alpha)
