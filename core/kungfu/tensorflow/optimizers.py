"""KungFu's optimizers. Each returns the optimizer that it was given, distributed.

`name`, `use_locking`, `with_keras` and the options on fusing have nothing left to choose: the kind
of optimizer is detected, and a model always travels as one operation. Nor has `monitor`:
every collective is counted.
"""

from collections.abc import Callable
from typing import Any

import shoal
from kungfu.tensorflow.nccl import use_nccl


def SynchronousSGDOptimizer(
    optimizer: Any,
    nccl: bool = False,
    nccl_fusion: bool = False,
    hierarchical_nccl: bool = False,
    monitor: bool = False,
    name: str | None = None,
    use_locking: bool = False,
    with_keras: bool = False,
    reshape: bool = False,
) -> Any:
    from kungfu.tensorflow import reshaping

    if nccl or hierarchical_nccl:
        use_nccl()
    shoal.distribute(optimizer, "sync_sgd")
    if reshape:
        shoal.bypass_stragglers(optimizer)
    else:
        reshaping.follow_switch(optimizer)
    return optimizer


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


def MonitorGradientNoiseScaleOptimizer(
    optimizer: Any,
    device_batch_size: int,
    monitor_interval: int = 1,
    name: str | None = None,
    use_locking: bool = False,
    alpha: float = 0.9,
    verbose: bool = False,
) -> Any:
    report = _printing("Gradient Noise Scale:", "gradient_noise_scale") if verbose else None
    shoal.distribute(optimizer, "sync_sgd")
    shoal.measure(
        optimizer, monitor_interval, smoothing=alpha, batch_size=device_batch_size, report=report
    )
    return optimizer


def MonitorGradientVarianceOptimizer(
    optimizer: Any, monitor_interval: int = 1, name: str | None = None, use_locking: bool = False
) -> Any:
    shoal.distribute(optimizer, "sync_sgd")
    shoal.measure(optimizer, monitor_interval, report=_printing("Variance:", "gradient_variance"))
    return optimizer


def _printing(label: str, measurement: str) -> Callable[[dict[str, Any]], Any]:
    import tensorflow as tf

    def report(latest: dict[str, Any]) -> Any:
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise shoal.ConfigError(
                "XLA cannot print. Compile with jit_compile=False, or read the measurement through "
                "shoal.measure(shoal.distribute(optimizer))."
            )
        return tf.print(label, latest[measurement])

    return report
