"""`shoal train` as one rank of mpiexec, srun or TF_CONFIG.

Rank 0 alone reads the command line and owns the run. Its worker tells the others what to do.
"""

import contextlib
import sys
import time
from collections.abc import Callable, Sequence

from shoal import environment
from shoal.errors import ConfigError, ShoalError, WorkerError
from shoal.launch.job import Job
from shoal.launch.launcher import launch

WORKER = [sys.executable, "-P", "-m", "shoal.train.worker"]
_FOLLOWERS_GRACE = 3600.0  # they end when rank 0 does, which has the run's own limit
# Seconds for rank 0 to record how the run ended, as mpiexec kills it when another rank fails.
_COURTESY = 10.0
_launched = False


def lead_or_follow(arguments: Sequence[str], lead: Callable[[], None]) -> None:
    if {"-m", "--multirun", "hydra.mode=multirun"} & {word.lower() for word in arguments}:
        raise one_run_only()
    if environment.rank() > 0:
        _follow()
        return
    try:
        lead()
    except ShoalError as error:
        if _launched:
            raise
        print(f"shoal: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    finally:
        if not _launched:  # the others are waiting to hear from this rank's worker
            with contextlib.suppress(WorkerError):
                launch(_bare_worker())


def _follow() -> None:
    try:
        launch(_bare_worker())
    except WorkerError as error:
        print(f"shoal: {error}", file=sys.stderr)
        time.sleep(0 if error.refused else _COURTESY)
        raise SystemExit(error.exit_code) from None
    except SystemExit:
        time.sleep(_COURTESY)
        raise


def note_launch() -> None:
    global _launched
    if _launched and environment.is_foreign_rank():
        raise one_run_only()
    _launched = True


def timeout(configured: float) -> float:
    """Followers need it before they can hear from rank 0, so it comes from their environment."""
    if not environment.is_foreign_rank():
        return configured
    if configured not in (environment.DEFAULT_TIMEOUT, environment.timeout()):
        raise ConfigError(
            f"Under {environment.placement().starter}, timeout={configured:g} would not reach "
            f"every worker. Set {environment.TIMEOUT}={configured:g} in the environment."
        )
    return environment.timeout()


def one_run_only() -> ConfigError:
    return ConfigError(
        f"The workers of {environment.placement().starter} can do one run, not a multirun. Start "
        "each run by itself, or start shoal train once, with -m and hosts=."
    )


def _bare_worker() -> Job:
    size, seconds = environment.size(), environment.timeout()
    return Job(WORKER, size, timeout=seconds, label_output=False, stop_grace=_FOLLOWERS_GRACE)
