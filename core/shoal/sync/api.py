"""The functions that users call on their optimizers and models. They import TensorFlow."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from shoal import plugins
from shoal.autograph import unconverted
from shoal.comm.bypass import BACKLOG, MIN_WAIT, PATIENCE, Bypass
from shoal.errors import ConfigError, is_count
from shoal.sync import living
from shoal.sync.algorithm import Algorithm

if TYPE_CHECKING:
    from shoal.sync.meter import Meter

Target = TypeVar("Target")


def distribute(
    target: Target, algorithm: str | Algorithm = "sync_sgd", accumulate: int = 1, **options: Any
) -> Target:
    """Make an optimizer or a compiled Keras model train on all workers, and return it.

    `algorithm` is a plugin's name, built with `options`, or an instance. Each update takes the mean
    gradient of `accumulate` batches. All workers start from rank 0's weights and optimizer state.
    """
    if not is_count(accumulate):
        raise ConfigError(f"accumulate is a whole number of batches from 1 up, not {accumulate!r}.")
    instance = plugins.resolve("optimizer", algorithm, options)

    import keras

    from shoal.sync import layers, loss_scaling, losses
    from shoal.sync import variables as tools
    from shoal.sync.driver import DrivenWorker
    from shoal.sync.model import DistributedModel, optimizers_of
    from shoal.sync.optimizer import Synchronizer

    model: Any = target if isinstance(target, keras.Model) else None
    if model is not None and not (model.compiled and optimizers_of(model)):
        raise ConfigError("Compile the model with an optimizer before shoal.distribute(model).")
    held = [target] if model is None else optimizers_of(model)
    settings = (algorithm, accumulate, options)
    for number, optimizer in enumerate(map(loss_scaling.innermost, held)):
        synchronizer = Synchronizer.of(optimizer)
        if synchronizer is None:
            own = copy.deepcopy(instance) if number else instance
            synchronizer = Synchronizer(optimizer, own, int(accumulate), settings)
        elif synchronizer.settings != settings:
            raise ConfigError(
                f"This optimizer is already distributed, with {synchronizer.settings}. Give the "
                "same arguments, or a new optimizer."
            )
        if model is not None:
            synchronizer.companions = lambda: model.weights
    loss_scaling.install()
    layers.install()
    losses.install()
    if model is not None:
        distributed = DistributedModel.of(model) or DistributedModel(model)
        distributed.reset()
        current = [replica.worker for s in distributed.synchronizers() for replica in s.replicas]
        for worker in DrivenWorker.training(tools.distinct(model.weights)):
            if worker not in current:  # an earlier optimizer's, whose layers may be frozen now
                worker.retire()
    return living.note(target)


def bypass_stragglers(
    target: Any, patience: float = PATIENCE, min_wait: float = MIN_WAIT, backlog: int = BACKLOG
) -> Bypass:
    """Leave late workers out of the updates of what `distribute` returned, under sync_sgd.

    A late worker makes all the updates that it has missed in its next call. The options are those
    of `Bypass`, and the result counts what was dropped. Call this before the first step.
    """
    from shoal.sync.model import DistributedModel
    from shoal.sync.targets import synchronizers_of

    first, *_ = synchronizers_of(target, "bypass_stragglers")
    if first.bypass is not None:
        raise ConfigError("This optimizer already bypasses stragglers: ask for that once.")
    bypass = Bypass(patience, min_wait, backlog, catches_up=True)
    if model := DistributedModel.of(target):
        model.check_bypass()
    first.bypass_stragglers(bypass)
    return bypass


@unconverted
def flush(target: Any) -> Any:
    """A collective: make an update from the batches accumulated so far, if there are any.

    In a session, it returns the op that does.
    """
    from shoal.sync import loss_scaling
    from shoal.sync.model import DistributedModel
    from shoal.sync.optimizer import Synchronizer

    owner = DistributedModel.of(target) or Synchronizer.of(loss_scaling.innermost(target))
    if owner is None:
        raise ConfigError("flush takes what shoal.distribute returned.")
    return owner.flush()


@unconverted
def broadcast_variables(variables: Iterable[Any], root: int = 0) -> Any:
    """A collective: give every rank `root`'s values. In a session, it returns the op that does."""
    from shoal.sync import variables as tools

    return tools.broadcast_variables(variables, root)


@unconverted
def average(model: Any) -> Any:
    """A collective: set a model, or a list of variables, to the trained model.

    That is the mean of the workers' replicas, unless the algorithm says otherwise. In a session,
    it returns the op that does.
    """
    import tensorflow as tf

    from shoal.sync import variables as tools
    from shoal.sync.consensus import Consensus, conclude

    if not tf.executing_eagerly():
        variables = tools.distinct(_weights(model))
        with tf.control_dependencies([op for op in conclude(variables) if op is not None]):
            return tf.group(tools.unify(variables))
    Consensus(_weights(model), _split_slots(model))
    return None


@contextmanager
def averaged(model: Any) -> Iterator[None]:
    """`average` for the length of a block, after which each worker has its own replica again."""
    from shoal.sync.consensus import Consensus

    consensus = Consensus(_weights(model), _split_slots(model))
    try:
        yield
    finally:
        consensus.restore()


def algorithm_state(target: Any, session: Any = None) -> dict[str, Any]:
    """What this worker needs to continue exactly, besides the weights and optimizer variables.

    It is NumPy arrays by name, and takes no collective. Give a session's optimizer its `session`.
    """
    from shoal.sync import snapshots

    return snapshots.read(target, session)


def restore_algorithm_state(target: Any, state: Mapping[str, Any], session: Any = None) -> None:
    """A collective: continue from the `algorithm_state` that each rank read.

    Restore each rank's weights and optimizer variables first. No broadcast will overwrite them.
    """
    from shoal.sync import snapshots

    snapshots.restore(target, state, session)


def measure(
    target: Any,
    gradients_every: int | None = 1,
    *,
    smoothing: float = 0.9,
    batch_size: float = 1,
    extra_mean: bool = False,
    report: Callable[[dict[str, Any]], Any] | None = None,
) -> "Meter":
    """Start measuring what `distribute` returned. The result's `read()` gives the measurements.

    The gradients' variance and noise scale are taken every `gradients_every` updates, from the
    mean that the algorithm takes, or with `extra_mean` from one of their own. That must be set
    before the first step; None leaves it as it is. `batch_size` stands in where `shoal.examples`
    is not declared. `report` is called inside the step with both as tensors, and may return an op.
    """
    from shoal.sync.meter import Meter
    from shoal.sync.noise import NoiseSettings
    from shoal.sync.targets import synchronizers_of

    synchronizers = synchronizers_of(target, "measure")
    if gradients_every is not None:
        settings = NoiseSettings(gradients_every, smoothing, batch_size, extra_mean, report)
        synchronizers[0].measure_gradients(settings)
    return living.note(Meter(synchronizers))


def whole_weights(model: Any) -> list[Any]:
    """A collective: `model.get_weights()`, with each split variable joined along the model axis."""
    from shoal.sync import splits

    return list(map(splits.gather, _weights(model)))


def alone() -> AbstractContextManager[None]:
    """A block in which a distributed model evaluates on this rank only, with no collective."""
    from shoal.sync import model

    return model.alone()


def _weights(model: Any) -> list[Any]:
    return list(getattr(model, "weights", getattr(model, "variables", model)))


def _split_slots(model: Any) -> list[Any]:
    """What a saved model holds of its optimizer, and must have joined."""
    from shoal.sync import splits

    return splits.partition(getattr(getattr(model, "optimizer", None), "variables", []))[1]
